"""Chooses which of a service's replicas to call, and follows a call to the one that leads."""

from collections.abc import Sequence
from typing import Any

import grpc

from changeover.runtime.errors import Code, ServiceError

_SHARED_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # A restarted service should be found again within a moment, not after gRPC's two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # The token must not go to a web proxy that the environment happens to name.
    ("grpc.enable_http_proxy", 0),
    ("grpc.http2.max_pings_without_data", 0),
)
_ALONE = (("grpc.keepalive_time_ms", 20_000), ("grpc.http2.ping_timeout_ms", 20_000))
# The kernel keeps a frozen process's connections open, and accepts new ones for it. Only pings
# show it up. gRPC answers them outside Python, so a leader that is merely busy passes.
_WITH_STANDBYS = (
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.keepalive_timeout_ms", 2000),
    ("grpc.http2.ping_timeout_ms", 2000),
    ("grpc.min_reconnect_backoff_ms", 2000),  # In truth, the time allowed for connecting.
    # Ping and reconnect between calls too. Otherwise, when one machine takes several leaders with
    # it, a caller would spend those seconds on each in turn.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.lb_policy_name", "round_robin"),
)


class Route:
    """The addresses of a service's replicas, and the one that is believed to lead."""

    def __init__(self, service: str, addresses: str) -> None:
        """Several addresses are separated by commas."""
        self.service = service
        self.replicas = addresses.split(",")
        self.address = self.replicas[0]

    @property
    def channel_options(self) -> Sequence[tuple[str, object]]:
        return (*_SHARED_OPTIONS, *(_WITH_STANDBYS if len(self.replicas) > 1 else _ALONE))


class Attempts:
    """One call's search for the leader. It does no I/O, so blocking and async callers share it.

        attempts = Attempts(route)
        while True:
            with attempts as address:
                return call(address)

    A gRPC failure that another replica may cure is swallowed, so the loop goes round to that one.
    Any other leaves the block as a ServiceError.
    """

    def __init__(self, route: Route) -> None:
        self._route = route
        self._tried = [route.address]
        self._may_repeat = True

    def answered(self) -> None:
        """Say that a stream has begun, and so cannot start over without its reader knowing."""
        self._may_repeat = False

    def __enter__(self) -> str:
        return self._tried[-1]

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> bool:
        if not isinstance(failure, grpc.RpcError):
            return False
        error = self._translate(failure)
        other = self._next_address(error)
        if other:
            self._route.address = other  # Later calls start there, even if this one ends here.
        if not (other and error.is_misdirected and self._may_repeat):
            raise error from None
        self._tried.append(other)
        return True

    def _translate(self, failure: Any) -> ServiceError:
        source = f"the {self._route.service} service at {self._tried[-1]}"
        return ServiceError.from_status(
            failure.code(), failure.details() or "", failure.trailing_metadata(), source
        )

    def _next_address(self, error: ServiceError) -> str | None:
        may_be_elsewhere = error.is_misdirected or error.code == Code.DEADLINE_EXCEEDED
        if not may_be_elsewhere or len(self._tried) > len(self._route.replicas):
            return None
        candidates = (error.leader, *self._route.replicas)
        return next((each for each in candidates if each and each not in self._tried), None)
