"""Whatever interrupts a move, every pod is given back, and nothing is refused for ever."""

import asyncio

import pytest

from changeover import api
from changeover.cluster.drivers.kubernetes.guard import guard
from changeover.cluster.drivers.kubernetes.guard.pods import HOLD_VERSION
from tests.guard.manifests import budget, controller_of, deployment, stateful_set
from tests.guard.world import GuardWorld


async def begin_a_move(world):
    """Returns the pod, once it is held and its replacement is warming up."""
    await world.install(deployment(sla="{min_uptime: 10m}"), within=700)
    [pod] = world.ready()
    world.cordon(pod["spec"]["nodeName"])
    assert world.evict(pod)
    await world.until(lambda: len(world.ready()) == 2)
    return pod


def opt_out(world):
    world.edit("web", metadata={"annotations": {"changeover/guard": "disabled"}})


def uninstall(world):
    world.server.has_crd = False
    for name in list(world.server.all("holds")):
        world.server.remove("holds", name)


@pytest.mark.parametrize(
    ("interruption", "within"),
    [
        (lambda world: world.cordon("n1", "n2", "n3", closed=False), 2),
        (lambda world: world.server.label(False), 2),
        (opt_out, 2),
        (uninstall, 2),
        (lambda world: None, 310),  # Nobody asks again.
    ],
    ids=["uncordon", "unlabel", "opt out", "uninstall", "silence"],
)
async def test_a_move_that_is_called_off_leaves_the_old_pod_as_it_was(interruption, within):
    async with GuardWorld() as world:
        pod = await begin_a_move(world)
        interruption(world)
        await world.until(lambda: len(world.ready()) == 1, within)
        assert world.ready() == [pod]
        assert [owner["kind"] for owner in pod["metadata"]["ownerReferences"]] == ["ReplicaSet"]
        await world.until(world.is_settled, within=310)


@pytest.mark.parametrize(
    "change",
    [
        lambda world: world.edit("web", spec={"replicas": 0}),
        lambda world: world.server.remove("deployments", "web"),
    ],
    ids=["scaled to zero", "deleted"],
)
async def test_a_held_pod_goes_with_its_workload_even_in_a_freeze(change):
    async with GuardWorld() as world:
        await begin_a_move(world)
        await world.sla.SetFreeze(api.SetFreezeRequest(frozen=True))
        change(world)
        await world.until(world.is_settled, within=3)


async def test_a_hold_that_a_crash_left_unused_is_swept():
    async with GuardWorld() as world:
        await world.install(deployment())
        for name in (world.pods()[0], "long-gone"):
            hold = {"metadata": {"name": f"web.{name}", "namespace": "shop"}, "spec": {"pod": name}}
            world.server.put("holds", hold)
        await world.until(world.is_settled, within=1)


@pytest.mark.parametrize("service", ["cluster", "sla", "bounce"])
@pytest.mark.parametrize("after", [0, 0.004, 0.01, 1, 2.03, 2.1])
async def test_a_move_that_was_asked_for_once_survives_kill_9(service, after):
    async with GuardWorld() as world:
        await world.install(deployment())
        [pod] = world.ready()
        world.cordon(pod["spec"]["nodeName"])
        world.evict(pod)
        await world.until(lambda: world.server.all("holds"))
        await asyncio.sleep(after)
        await world.restart(service)
        await world.until(lambda: world.is_settled() and pod not in world.ready(), within=15)
        assert (world.fewest_ready["web"], world.most_pods["web"]) == (1, 2)


async def test_a_restart_gives_back_no_pod_of_a_workload_that_it_has_yet_to_review(monkeypatch):
    monkeypatch.setattr(guard, "_WORKLOADS_PER_STEP", 1)
    async with GuardWorld() as world:
        pod = await begin_a_move(world)
        world.put(*(deployment(f"app-{number}", replicas=0) for number in range(40)))
        holds = {name: hold["metadata"]["uid"] for name, hold in world.server.all("holds").items()}
        owners = []
        world.server.on_put.append(lambda *_: owners.append(controller_of(pod)["apiVersion"]))
        await world.restart("cluster")
        await asyncio.sleep(10)
        assert set(owners) == {HOLD_VERSION}
        assert {
            n: hold["metadata"]["uid"] for n, hold in world.server.all("holds").items()
        } == holds


async def test_a_rollout_resumes_at_once_after_a_restart_or_the_labels_removal():
    async with GuardWorld() as world:
        await world.install(stateful_set(sla="{min_uptime: 5m}"), within=400)
        world.roll_out("2", "db")
        await world.says("shop.db", "must keep 2")
        for _ in range(8):  # Each try doubles the controller's back-off.
            world.edit("db", metadata={})
            await asyncio.sleep(1)
        await world.restart("cluster")
        await asyncio.sleep(3)
        assert "must keep 2" in await world.explain("shop.db")
        world.server.label(False)
        await world.until(world.is_settled, within=10)


@pytest.mark.parametrize("service", ["sla", "bounce"])
async def test_it_fails_open_after_a_minute_without_a_service_and_closes_again(service):
    async with GuardWorld() as world:
        await world.install(deployment(replicas=4), stateful_set())
        await world.kill(service)
        world.roll_out("2")
        await asyncio.sleep(45)
        assert world.evict(world.ready("db")[0])
        await asyncio.sleep(16)
        assert not world.evict(world.ready("db")[0])
        await world.until(world.is_settled, within=30)
        world.start(service)
        await asyncio.sleep(11)
        assert world.evict(world.ready("db")[0])


async def test_a_workload_that_goes_while_changeover_is_down_leaves_no_record():
    async with GuardWorld() as world:
        await world.install(deployment(), stateful_set())
        for service in ("cluster", "bounce"):
            await world.kill(service)
        world.server.remove("deployments", "web")
        for service in ("cluster", "bounce"):
            world.start(service)
        await asyncio.sleep(5)
        records = (await world.sla.ListAppRecords(api.ListAppRecordsRequest())).records
        assert [(record.app, record.owner) for record in records] == [("shop.db", "guard")]
        assert {(task.app, task.owner) for task in await world.tasks()} == {("shop.db", "guard")}
        assert [event.app for event in await world.events("bounce", "guard.ended")] == ["shop.web"]


async def test_a_workload_whose_name_is_taken_is_left_alone_until_it_is_free():
    async with GuardWorld() as world:
        record = api.AppRecord(app="shop.web", owner="aurora", size=1)
        await world.sla.SetAppRecord(api.SetAppRecordRequest(record=record))
        world.put(deployment())
        await world.until(lambda: world.ready() and world.server.events("NotGuarded"))
        assert not await world.tasks()
        assert not world.evict(world.ready()[0])
        await world.sla.DeleteAppRecord(api.DeleteAppRecordRequest(app="shop.web", owner="aurora"))
        await asyncio.sleep(61)
        assert world.evict(world.ready()[0])


async def test_it_fails_open_when_the_gate_can_store_nothing():
    async with GuardWorld() as world:
        await world.install(stateful_set())
        world.databases["sla"].is_full = True
        await asyncio.wait_for(world.kubectl_drain("n1"), 80)
        assert [each.user for each in world.removals] == ["ada"]
        world.databases["sla"].is_full = False


async def test_a_held_pod_that_has_outlived_its_replica_set_goes_when_it_is_released():
    async with GuardWorld() as world:
        pod = await begin_a_move(world)
        hold = controller_of(pod)
        world.server.change("pods", pod["metadata"]["name"], metadata={"ownerReferences": [hold]})
        world.cordon("n1", "n2", "n3", closed=False)
        await world.until(world.is_settled, within=2)
        assert pod not in world.ready()


async def test_odd_objects_are_passed_over_and_their_text_never_becomes_a_path():
    async with GuardWorld() as world:
        await world.install(deployment(), budget(minAvailable="0" * 20 + "%"))
        [pod] = world.ready()
        owner = controller_of(pod) | {"apiVersion": HOLD_VERSION, "kind": "Hold", "name": "a/b.c"}
        world.server.change("pods", pod["metadata"]["name"], metadata={"ownerReferences": [owner]})
        await asyncio.sleep(5)
        assert (await world.status()).floor == 1
        assert not world.server.called("DELETE", "a/b")
