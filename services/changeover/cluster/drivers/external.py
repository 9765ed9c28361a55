"""The driver for an engine that another program connects to us over gRPC."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from changeover import api
from changeover.cluster.drivers.interface import Reporter
from changeover.runtime.clock import wait_for_event
from changeover.runtime.errors import Code, ServiceError
from changeover.runtime.rpc.watch import HEARTBEAT
from changeover.specs.request_limits import MAX_PART_BYTES

_MAX_UNSENT_OPERATIONS = 200_000


@dataclass
class _Session:
    reporter: Reporter
    unsent: list[api.Operation] = field(default_factory=list)
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    ended_because: str = ""


def _take_some(operations: list[api.Operation]) -> list[api.Operation]:
    sizes = itertools.accumulate(operation.ByteSize() for operation in operations)
    fitting = sum(1 for _ in itertools.takewhile(lambda size: size <= MAX_PART_BYTES, sizes))
    taken = operations[: max(fitting, 1)]
    del operations[: len(taken)]
    return taken


class ExternalDriver:
    """Streams operations to whichever integration is attached."""

    name = "external"
    runs_images = True  # That is for the integration to say, by failing the task.

    def __init__(self, makes_offers: bool) -> None:
        self.makes_offers = makes_offers
        self._session: _Session | None = None

    async def run(self, reporter: Reporter) -> None:
        """The integration does the connecting."""

    def submit(self, operations: Sequence[api.Operation]) -> None:
        if session := self._session:
            session.unsent += operations
            session.woken.set()
            if len(session.unsent) > _MAX_UNSENT_OPERATIONS:
                self.detach("the integration fell too far behind")

    async def read_log(self, task_id: str, offset: int | None, max_bytes: int) -> None:
        return None

    async def attach(self, reporter: Reporter) -> AsyncIterator[api.AttachEngineResponse]:
        self.detach("another integration has attached to the cluster")
        session = self._session = _Session(reporter)
        reporter.connected()
        try:
            while not session.ended_because:
                session.woken.clear()
                yield api.AttachEngineResponse(operations=_take_some(session.unsent))
                if not session.unsent:
                    await wait_for_event(session.woken, HEARTBEAT)
            raise ServiceError(Code.ABORTED, session.ended_because, "DETACHED")
        finally:
            self._end(session, "the stream ended")

    def detach(self, reason: str) -> None:
        if self._session:
            self._end(self._session, reason)

    def _end(self, session: _Session, reason: str) -> None:
        if self._session is session:
            self._session = None
            session.ended_because = reason
            session.unsent.clear()
            session.woken.set()
            session.reporter.disconnected()
