"""What the client adds to every call: the token, a deadline, retries and readable errors."""

import random
import time
import uuid
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import cache
from typing import Any

import grpc
from grpc_health.v1 import health_pb2

from changeover.runtime.errors import Code, ServiceError
from changeover.runtime.rpc.route import Attempts, Route
from changeover.runtime.wire import Metadata
from changeover.specs.predicates import copy_of

_HEALTH = "/grpc.health.v1.Health/Check"
_FIRST_WAIT = 0.05
_LONGEST_WAIT = 0.5


@dataclass(frozen=True)
class Patience:
    """How long the client waits before it gives a call up."""

    timeout: float = 60  # For one try of a call, in seconds.
    retry_for: float = 10  # How long a service may stay unavailable.


class Backoff:
    """Spaces out the tries of one call, with waits that grow and are jittered."""

    def __init__(self, patience: float) -> None:
        self._give_up_at = time.monotonic() + patience
        self._wait = _FIRST_WAIT

    def pause(self) -> bool:
        """Wait before another try, or return False if there is no time for one."""
        if time.monotonic() + self._wait > self._give_up_at:
            return False
        time.sleep(self._wait * random.uniform(0.5, 1))
        self._wait = min(2 * self._wait, _LONGEST_WAIT)
        return True


class ClientChannel:
    """As much of a channel as a generated stub needs, to whichever replica leads."""

    def __init__(
        self,
        route: Route,
        connect: Callable[[str], grpc.Channel],
        metadata: Metadata,
        patience: Patience,
    ) -> None:
        self._route = route
        self._connect = connect
        self._channels: dict[str, Any] = {address: connect(address) for address in route.replicas}
        self._metadata = tuple(metadata)
        self._patience = patience

    def unary_unary(self, path: str, **options: Any) -> Callable[..., Any]:
        options.pop("_registered_method", None)
        method_at = cache(lambda address: self._channel(address).unary_unary(path, **options))

        def call_the_leader(request: Any, timeout: float) -> Any:
            attempts = Attempts(self._route)
            while True:
                with attempts as address:
                    return method_at(address)(request, timeout=timeout, metadata=self._metadata)

        def call(request: Any, timeout: float | None = None) -> Any:
            # Every call is safe to repeat, by its nature or by this id.
            if getattr(request, "request_id", None) == "":
                request = copy_of(request)
                request.request_id = uuid.uuid4().hex
            backoff = Backoff(self._patience.retry_for)
            while True:
                try:
                    return call_the_leader(request, timeout or self._patience.timeout)
                except ServiceError as error:
                    if error.code != Code.UNAVAILABLE or not backoff.pause():
                        raise

        return call

    def unary_stream(self, path: str, **options: Any) -> Callable[..., Generator[Any]]:
        options.pop("_registered_method", None)

        def stream(request: Any, timeout: float | None = None) -> Generator[Any]:
            attempts = Attempts(self._route)
            while True:
                with attempts as address:
                    method = self._channel(address).unary_stream(path, **options)
                    call = method(request, timeout=timeout, metadata=self._metadata)
                    try:
                        for message in call:
                            attempts.answered()
                            yield message
                        return
                    finally:
                        call.cancel()

        return stream

    def health(self) -> dict[str, str]:
        """Of each replica, by address."""
        checks = {
            address: self._channel(address).unary_unary(_HEALTH).future(b"", timeout=2)
            for address in self._route.replicas
        }
        return {address: _health_from(check) for address, check in checks.items()}

    def close(self) -> None:
        for channel in list(self._channels.values()):
            channel.close()

    def _channel(self, address: str) -> Any:
        if address not in self._channels:  # A standby has named a leader that we were not given.
            self._channels[address] = self._connect(address)
        return self._channels[address]


def _health_from(check: Any) -> str:
    try:
        reply = health_pb2.HealthCheckResponse.FromString(check.result())
    except grpc.RpcError:
        return "unreachable"
    return "serving" if reply.status == reply.SERVING else "not serving"
