"""The search for a service's leader, which every caller shares."""

import grpc
import pytest

from changeover.runtime.errors import NOT_LEADER, Code, ServiceError
from changeover.runtime.rpc.route import Attempts, Route


class CallError(grpc.RpcError):
    def __init__(self, code, reason="", leader=""):
        status = ServiceError(code, "no", reason, leader=leader).to_status()
        self.code, self.details = lambda: code, lambda: status.details
        self.trailing_metadata = lambda: status.trailing_metadata


def standby(leader):
    return CallError(Code.UNAVAILABLE, NOT_LEADER, leader)


def call(route, failures, has_begun=False):
    attempts = Attempts(route)
    while True:
        with attempts as address:
            if has_begun:
                attempts.answered()
            if address in failures:
                raise failures.pop(address)
            return address


def test_a_call_passes_the_unreachable_and_goes_where_a_standby_points():
    route = Route("sla", "a,b,c")
    assert call(route, {"a": CallError(Code.UNAVAILABLE), "b": standby("d")}) == "d"
    assert call(route, {}) == "d"


def test_standbys_that_point_at_each_other_end_the_search():
    with pytest.raises(ServiceError) as caught:
        call(Route("sla", "a,b"), {"a": standby("b"), "b": standby("a")})
    assert caught.value.reason == NOT_LEADER


@pytest.mark.parametrize(
    ("failure", "has_begun", "next_address"),
    [
        (CallError(Code.NOT_FOUND), False, "a"),
        (CallError(Code.DEADLINE_EXCEEDED), False, "b"),
        (standby("b"), True, "b"),
    ],
)
def test_a_refusal_a_timeout_and_a_begun_stream_are_not_repeated(failure, has_begun, next_address):
    route = Route("sla", "a,b")
    with pytest.raises(ServiceError):
        call(route, {"a": failure}, has_begun)
    assert route.address == next_address
