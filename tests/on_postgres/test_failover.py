"""Real replicas that are killed, frozen and cut off from their database, around real tasks."""

import itertools
import signal
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from changeover import api
from changeover.client import Client, Code, ServiceError
from changeover.runtime.wire import SERVICES, bearer
from changeover.v1.sla_service_pb2_grpc import SlaServiceStub
from tests.end_to_end.deployment import until
from tests.on_postgres.replicated import Replicated

PROMISED_SECONDS = 10
WORST_SECONDS = 30  # On a busy machine, and still too soon for any call to have timed out.
SIZE, FLOOR = 4, 3
VERSIONS = (f"v{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def shared(server, tmp_path_factory):
    with Replicated(tmp_path_factory.mktemp("replicas"), server.new_database()) as deployment:
        deployment.client.wait_for_app(bounce(deployment), timeout=120)
        yield deployment


@pytest.fixture
def deployment(shared):
    shared.revive()
    return shared


@pytest.fixture(scope="module")
def failover_times():
    """By signal. The promise is judged by medians, which a machine's odd stall does not move."""
    yield (times := defaultdict(list))
    assert all(statistics.median(each) < PROMISED_SECONDS for each in times.values()), times


def bounce(deployment):
    """With no surge, each step spends the whole budget."""
    settings = {"bounce": {"max_surge": 0}, "sla": {"count": FLOOR}, "drain": {"delay": "300ms"}}
    deployment.run("apply", deployment.web(next(VERSIONS), instances=SIZE, **settings))
    return deployment.client.bounce.GetApp(api.GetAppRequest(name="web")).app


def directly(deployment, address, call, request):
    """As a client in any language would, with none of ours."""
    with grpc.insecure_channel(address) as channel:
        method = getattr(SlaServiceStub(channel), call)
        return method(request, metadata=[bearer(deployment.token)], timeout=90, wait_for_ready=True)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize(
    "services", [["cluster"], ["offers"], ["sla"], ["bounce"], SERVICES], ids="+".join
)
def test_a_bounce_goes_on_inside_its_budget_when_leaders_are_lost(
    deployment, failover_times, services, number
):
    client, began = deployment.client, time.time_ns()
    started_before = len(deployment.journal_entries("serving"))
    app = bounce(deployment)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(client.wait_for_app, app, timeout=120)  # Its watch must move too.
        until(lambda: len(deployment.journal_entries("serving")) > started_before)
        leaders = deployment.signal_leaders(services, number)
        lost_at = time.monotonic()

        # A plan needs all four services, and a write needs the lease.
        def is_working():
            try:
                forecast = client.bounce.PlanApp(api.PlanAppRequest(spec=app.spec)).forecast
                client.sla.SetFreeze(api.SetFreezeRequest(frozen=False))
                client.offers.PreviewPlacement(api.PreviewPlacementRequest())
                client.cluster.SetMaintenance(api.SetMaintenanceRequest())
                client.bounce.ScaleApp(api.ScaleAppRequest(name="web", instances=SIZE))
            except ServiceError as error:
                assert error.is_transient  # noqa: PT017
                return False
            return forecast.finishes

        until(is_working)
        resumed_after = time.monotonic() - lost_at
        for address in leaders:  # Woken in mid-bounce, with all that they were about to do.
            deployment.processes[address].send_signal(signal.SIGCONT)
        waiting.result()

    print(f"resumed after {resumed_after:.1f} s")
    failover_times[number].append(resumed_after)
    assert resumed_after < WORST_SECONDS
    assert deployment.lowest_serving(began) == FLOOR
    started = deployment.journal_entries("serving")
    assert len(started) - started_before == SIZE
    running = set(started) - set(deployment.journal_entries("stopping"))
    assert running == {task.id for task in client.tasks("web")}


def test_a_woken_leader_answers_nothing_from_memory_and_spends_nothing(deployment):
    client = deployment.client
    first, second = (task.id for task in client.tasks("web")[:2])

    def permit(task_id):
        removals = [{"app": "web", "removals": [{"task_id": task_id}]}]
        return api.AcquirePermitsRequest(holder="test", apps=removals)

    [old] = deployment.signal_leaders(["sla"], signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        # These wait in the frozen leader's socket, where the budget still looks unspent.
        queued = [
            threads.submit(directly, deployment, old, "AcquirePermits", permit(second)),
            threads.submit(directly, deployment, old, "ListPermits", api.ListPermitsRequest()),
        ]
        until(lambda: client.sla.AcquirePermits(permit(first)).verdicts[0].allowed)
        deployment.processes[old].send_signal(signal.SIGCONT)
        for call in queued:
            assert reason_of(call.exception()).reason == "NOT_LEADER"

    assert deployment.leader_and_standby("sla")[1] == old
    assert [p.task_id for p in client.sla.ListPermits(api.ListPermitsRequest()).permits] == [first]
    assert not client.sla.AcquirePermits(permit(second)).verdicts[0].allowed
    client.sla.ReleasePermits(api.ReleasePermitsRequest(task_ids=[first]))


def reason_of(failure):
    assert failure.code() == Code.UNAVAILABLE
    rpc_status.from_call(failure).details[0].Unpack(info := error_details_pb2.ErrorInfo())
    return info


def test_a_standby_names_the_leader_and_our_client_goes_there(deployment):
    leader, standby = deployment.leader_and_standby("sla")

    def named():
        with pytest.raises(grpc.RpcError) as caught:
            directly(deployment, standby, "GetFreeze", api.GetFreezeRequest())
        return reason_of(caught.value).metadata.get("leader") == leader and caught.value

    assert f"is a standby; the leader is at {leader}" in until(named).details()
    with deployment.only(standby) as client:
        assert client.sla.GetAppRecord(api.GetAppRecordRequest(app="web")).floor == FLOOR
    assert {"service": "sla", "address": leader, "health": "serving"} in deployment.json("replicas")
    assert "pick one with --replica" in deployment.run(
        "serve", "sla", "--config", deployment.config, status=2
    )


def test_tokens_and_revocations_outlive_the_leaders_that_heard_of_them(deployment):
    kept, revoked = (
        deployment.run("tokens", "issue", name, "--role", "read-only").strip() for name in "ab"
    )
    deployment.run("tokens", "revoke", "b")
    deployment.signal_leaders(["cluster", "bounce"], signal.SIGTERM)
    with Client(deployment.addresses, kept, retry_for=60) as client:
        assert client.bounce.ListApps(api.ListAppsRequest()).apps
    with (
        Client(deployment.addresses, revoked, retry_for=60) as client,
        pytest.raises(ServiceError, match="revoked"),
    ):
        client.bounce.ListApps(api.ListAppsRequest())


def test_a_lost_database_refuses_writes_kills_nothing_and_is_taken_up_again(deployment, server):
    client, began = deployment.client, time.time_ns()
    deployment.run("freeze")
    app = bounce(deployment)
    stopped = deployment.journal_entries("stopping")
    server.crash()
    try:
        with Client(deployment.addresses, deployment.token, retry_for=0) as impatient:

            def refusal():
                with pytest.raises(ServiceError) as caught:
                    impatient.sla.SetFreeze(api.SetFreezeRequest(frozen=False))
                assert caught.value.code == Code.UNAVAILABLE
                return caught.value.message

            until(lambda: "cannot use its database" in refusal())
        until(lambda: all(client.health(name) == "not serving" for name in SERVICES))
        assert deployment.journal_entries("stopping") == stopped
    finally:
        server.start()

    assert client.sla.GetFreeze(api.GetFreezeRequest()).HasField("freeze")
    deployment.run("unfreeze")
    client.wait_for_app(app, timeout=120)
    assert deployment.lowest_serving(began) == FLOOR
    assert all(process.poll() is None for process in deployment.processes.values())
