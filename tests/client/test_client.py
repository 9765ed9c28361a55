"""The client against a channel whose every reply is scripted."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import grpc_testing
import pytest

from changeover import api
from changeover.client import Client, Code, NotDoneError, ServiceError
from changeover.runtime.wire import addresses_from
from changeover.specs.validation import Violation
from changeover.v1.bounce_service_pb2 import DESCRIPTOR

BOUNCE = DESCRIPTOR.services_by_name["BounceService"]
ASKED = api.App(spec={"name": "web"}, uid="u", revision=2, version="v2")


class Server:
    def __init__(self, threads, **settings):
        self.channel = grpc_testing.channel([BOUNCE], grpc_testing.strict_real_time())
        self.threads = threads
        self.client = Client(
            addresses_from("there:7400"),
            "secret",
            actor="Zoë",
            connect=lambda _: self.channel,
            **settings,
        )

    def call(self, method):
        return self.channel.take_unary_unary(BOUNCE.methods_by_name[method])

    def watch(self):
        return self.channel.take_unary_stream(BOUNCE.methods_by_name["WatchApps"])[2]


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as threads:
        yield threads


def update(phase, revision=2, **fields):
    app = api.App(status={"phase": f"PHASE_{phase}", "observed_revision": revision, **fields})
    app.MergeFrom(ASKED)
    return api.WatchAppsResponse(snapshot=True, apps=[app])


def test_an_unavailable_service_is_retried_under_the_same_request_id(threads):
    server = Server(threads, retry_for=600)
    result = threads.submit(server.client.apply, ASKED.spec)
    ids = set()
    for code in (Code.UNAVAILABLE, Code.UNAVAILABLE, Code.OK):
        metadata, request, call = server.call("ApplyApp")
        ids.add(request.request_id)
        call.terminate(api.ApplyAppResponse(app=ASKED), (), code, "")

    assert result.result() == ASKED
    assert len(ids) == 1
    assert "" not in ids
    assert {("authorization", "Bearer secret"), ("changeover-actor", "Zo%C3%AB")} <= set(metadata)


@pytest.mark.parametrize(
    ("code", "retry_for", "message"),
    [
        (Code.UNAVAILABLE, 0, "cannot reach the bounce service at there:7403"),
        (Code.DEADLINE_EXCEEDED, 600, "the bounce service at there:7403 did not answer in time"),
    ],
)
def test_a_failure_of_the_connection_is_put_in_plain_words(threads, code, retry_for, message):
    server = Server(threads, retry_for=retry_for)
    result = threads.submit(server.client.apply, ASKED.spec)
    server.call("ApplyApp")[2].terminate(None, (), code, "ipv4: subchannel in TRANSIENT_FAILURE")
    assert (result.exception().code, str(result.exception())) == (code, message)


def test_a_refusal_is_not_retried_and_keeps_its_details(threads):
    server = Server(threads, retry_for=600)
    violations = [Violation("spec.name", "is required")]
    status = ServiceError(Code.INVALID_ARGUMENT, "no", "A_REASON", violations).to_status()
    result = threads.submit(server.client.apply, ASKED.spec)
    server.call("ApplyApp")[2].terminate(
        None, status.trailing_metadata, status.code, status.details
    )

    error = result.exception()
    assert (error.message, error.reason, error.violations) == ("no", "A_REASON", violations)


def test_a_call_goes_past_a_dead_replica_to_the_leader_that_a_standby_names(threads):
    channels = defaultdict(lambda: grpc_testing.channel([BOUNCE], grpc_testing.strict_real_time()))
    unlisted = channels["c:7403"]
    client = Client(
        addresses_from("a:7400,b:7400"), "secret", connect=channels.__getitem__, retry_for=0
    )
    hint = ServiceError(Code.UNAVAILABLE, "a standby", "NOT_LEADER", leader="c:7403").to_status()

    def take(channel):
        return channel.take_unary_unary(BOUNCE.methods_by_name["ApplyApp"])[2]

    result = threads.submit(lambda: [client.apply(ASKED.spec) for _ in range(2)])
    take(channels["a:7403"]).terminate(None, (), Code.UNAVAILABLE, "connection refused")
    take(channels["b:7403"]).terminate(None, hint.trailing_metadata, hint.code, hint.details)
    for _ in range(2):  # The second call goes straight there.
        take(unlisted).terminate(api.ApplyAppResponse(app=ASKED), (), Code.OK, "")
    assert result.result() == [ASKED, ASKED]


def test_a_wait_outlasts_a_restart_and_ignores_a_status_from_before_its_write(threads):
    server = Server(threads)
    heard = threading.Event()
    result = threads.submit(server.client.wait_for_apps, [ASKED], None, lambda _: heard.set())
    first = server.watch()
    first.send_response(update("STEADY", revision=1))
    first.send_response(update("CHANGING"))
    heard.wait()
    first.terminate((), Code.UNAVAILABLE, "")
    server.watch().send_response(update("STEADY"))
    assert result.result() is None


def test_a_wait_that_times_out_says_what_it_was_waiting_for(threads):
    server = Server(threads)
    heard = threading.Event()
    result = threads.submit(server.client.wait_for_apps, [ASKED], 600, lambda _: heard.set())
    watch = server.watch()
    watch.send_response(update("CHANGING", blockers=[{"message": "a slow start"}]))
    heard.wait()
    watch.terminate((), Code.DEADLINE_EXCEEDED, "")
    with pytest.raises(
        NotDoneError, match="timed out waiting for web; the work goes on\n  a slow start"
    ):
        result.result()


def test_pages_are_followed_to_the_end(threads):
    server = Server(threads)
    result = threads.submit(
        list, server.client.pages(server.client.bounce.ListApps, api.ListAppsRequest())
    )
    for sent, token in (("", "next"), ("next", "")):
        _, request, call = server.call("ListApps")
        assert request.page_token == sent
        call.terminate(api.ListAppsResponse(apps=[ASKED], next_page_token=token), (), Code.OK, "")
    assert len(result.result()) == 2
