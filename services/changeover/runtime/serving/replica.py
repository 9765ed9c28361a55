"""One process of a service: a standby until it may write, and then its leader for a term.

Each term builds the service afresh from the database, as a restart would, and nothing of it
outlives the term.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from random import Random
from typing import Any, TypeVar

import structlog
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from changeover.internal.v1.config_pb2 import Config
from changeover.runtime.clock import system_clock
from changeover.runtime.config.home import Home, SetupError
from changeover.runtime.config.loading import addresses_of
from changeover.runtime.config.tls import Tls
from changeover.runtime.definition import Service, ServiceDefinition
from changeover.runtime.environment import Environment
from changeover.runtime.errors import NOT_LEADER, Code, ServiceError
from changeover.runtime.rpc.peers import GrpcTransport
from changeover.runtime.rpc.watch import MAX_LAG, too_slow
from changeover.runtime.serving.dispatch import Dispatcher
from changeover.runtime.serving.stalls import Stalls
from changeover.runtime.storage.interface import Backend, Lease
from changeover.runtime.storage.store import StorageError
from changeover.runtime.storage.worker import Worker
from changeover.runtime.wire import Metadata
from changeover.specs.units import SECOND

T = TypeVar("T")


_STANDBY_SECONDS = 0.5
_FLUSH_SECONDS = 5


@dataclass
class _Term:
    env: Environment
    dispatcher: Dispatcher
    is_held: Callable[[], bool]
    calls: set[asyncio.Task[Any] | None] = field(default_factory=set)


class Replica(Collector):
    """Answers calls while it leads, and otherwise says who does."""

    def __init__(
        self,
        definition: ServiceDefinition,
        address: str,
        config: Config,
        home: Home,
        backend: Backend,
        set_serving: Callable[[bool], Awaitable[None]],
    ) -> None:
        self._definition = definition
        self._name = definition.name
        self._address = address
        self._config = config
        self._home = home
        self._backend = backend
        self._set_serving = set_serving
        self.stalls = Stalls()
        self._term: _Term | None = None
        self._trouble = ""  # With the database.
        self._log = structlog.get_logger(service=definition.name)

    # Calls

    async def call(self, path: str, payload: bytes, metadata: Metadata) -> bytes:
        return await self._within_term(lambda t: t.dispatcher.call(path, payload, metadata))

    async def stream(
        self,
        path: str,
        payload: bytes,
        metadata: Metadata,
        send: Callable[[bytes], Awaitable[None]],
    ) -> None:
        async def pump(term: _Term) -> None:
            async with contextlib.aclosing(term.dispatcher.stream(path, payload, metadata)) as all_:
                async for response in all_:
                    if not term.is_held():
                        return
                    try:
                        async with asyncio.timeout(MAX_LAG / SECOND):
                            await send(response)
                    except TimeoutError:  # Or it would hold all its unsent messages for ever.
                        raise too_slow() from None

        await self._within_term(pump)

    async def _within_term(self, work: Callable[[_Term], Awaitable[T]]) -> T:
        """What a leader knows is worth nothing once another may lead, so reads end with it too."""
        if (term := self._term) and term.is_held():
            term.calls.add(task := asyncio.current_task())
            try:
                result = await work(term)
                if term.is_held():
                    return result
            except ServiceError:
                if term.is_held():
                    raise
            except asyncio.CancelledError:
                if term is self._term:
                    raise
            finally:
                term.calls.discard(task)
        leader = self._backend.leader
        if leader and leader != self._address:
            message = f"is a standby; the leader is at {leader}"
        elif self._trouble:
            message = f"cannot use its database: {self._trouble}"
        else:
            message = "does not lead, and knows of no leader yet"
        message = f"the {self._name} service at {self._address} {message}"
        raise ServiceError(Code.UNAVAILABLE, message, NOT_LEADER, leader=leader)

    def collect(self) -> Iterator[Metric]:
        term = self._term
        yield GaugeMetricFamily("changeover_leader", "1 on the replica that leads.", bool(term))
        yield from self.stalls.collect()
        if term:
            yield from term.env.metrics.collect()

    # Terms

    async def run(self) -> None:
        worker = Worker()
        try:
            lease = await worker.run(self._backend.claim, self._address)
            if not self._backend.elects:
                if lease is None:
                    raise StorageError("another process is writing it; replicas need PostgreSQL")
                await self._lead(lease)
        except StorageError as error:
            raise SetupError(f"the {self._name} service cannot open its store: {error}") from None
        last_news = None
        while True:
            try:
                if lease := lease or await worker.run(self._backend.claim, self._address):
                    self._trouble, last_news = "", None
                    await self._lead(lease)
                self._trouble = ""
            except StorageError as error:
                self._trouble = str(error)
            if last_news != (news := (self._backend.leader, self._trouble)):
                report = self._log.error if self._trouble else self._log.info
                report("standing by", leader=self._backend.leader, trouble=self._trouble)
            lease, last_news = None, news
            await asyncio.sleep(_STANDBY_SECONDS)

    async def flush(self) -> None:
        """Before a clean stop."""
        if self._term:
            with contextlib.suppress(ServiceError, TimeoutError):
                await asyncio.wait_for(self._term.env.store.commit(), _FLUSH_SECONDS)

    async def _lead(self, lease: Lease) -> None:
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.callback(lease.close)
            transports: dict[str, GrpcTransport] = {}

            def connect(peer: str) -> GrpcTransport:
                if peer not in transports:
                    addresses, tls = addresses_of(self._config, peer), Tls.of(self._config)
                    transports[peer] = GrpcTransport(peer, addresses, tls, lease.is_held)
                    cleanup.push_async_callback(transports[peer].close)
                return transports[peer]

            env = Environment(
                self._name,
                self._config,
                self._home,
                system_clock,
                Random(),
                lease,
                connect,
                leads=lease.is_held,
            )
            service = self._definition.build(env)
            if service.load:
                await service.load()
            term = _Term(env, Dispatcher(env, self._definition, service), lease.is_held)
            async with asyncio.TaskGroup() as group:
                work = [
                    group.create_task(term.dispatcher.run()),
                    group.create_task(self._open(term, service)),
                ]
                try:
                    self._log.warning("no longer leading", reason=await lease.lost())
                finally:
                    self._term = None
                    for task in filter(None, (*work, *term.calls)):
                        task.cancel()
                await self._set_serving(False)

    async def _open(self, term: _Term, service: Service) -> None:
        await term.env.store.settle()  # Its epoch is stored, so no later term can have less.
        self._term = term
        self._log.info("leading", epoch=term.env.epoch)
        while True:
            await self._set_serving(ready := service.is_ready())
            while service.is_ready() == ready:
                await asyncio.sleep(1 if ready else 0.05)
