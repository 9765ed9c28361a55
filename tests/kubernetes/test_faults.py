"""The driver among the real services, on virtual time, when things go wrong."""

import asyncio

import pytest

from changeover import api
from changeover.cluster.drivers.kubernetes.api_client import NO_ANSWER, ApiError
from changeover.cluster.drivers.kubernetes.webhook import Request
from tests.kubernetes.pretend import NAMESPACE, KubernetesWorld, foreign_pod, node

Task = api.Task
SILENT = {"conditions": [{"type": "Ready", "status": "Unknown"}]}
READY = {"conditions": [{"type": "Ready", "status": "True"}]}


def failing(error, method="POST", ending="/pods", times=1):
    left = [error] * times

    def hook(called, path):
        if called == method and path.endswith(ending) and left:
            raise left.pop()

    return hook


async def test_watches_resume_and_a_place_that_is_too_old_is_listed_again_in_pages():
    async with KubernetesWorld(nodes=5) as world:
        server = world.server
        await asyncio.sleep(100)
        assert (len(server.called("GET", "/nodes")), len(server.called("WATCH", "/nodes"))) == (
            3,
            4,
        )

        del server.all("nodes")["n5"]  # The event for it is lost in the compaction.
        server.put("configmaps", {"metadata": {"name": "something-else"}})
        server.oldest_version = 6
        await asyncio.sleep(60)
        assert (bool(await world.host("n4")), await world.host("n5")) == (True, None)
        await world.deploy()


async def test_a_launch_whose_answer_is_lost_makes_one_pod():
    async with KubernetesWorld() as world:
        world.server.plays_kubelet = False
        world.server.wake_watches = lambda: None  # The watch is behind, too.
        world.server.after = failing(ApiError(NO_ANSWER, "reset"))
        await world.apply()
        await asyncio.sleep(5)
        assert len(world.server.called("POST", "/pods")) == 2
        assert [task.id for task in await world.tasks()] == world.pods()


async def test_a_launch_in_doubt_that_is_killed_leaves_no_pod():
    async with KubernetesWorld() as world:
        world.server.before = failing(ApiError(500, "etcd timed out"), times=6)
        await world.apply()
        [task] = await world.until(world.tasks)
        await world.done(await world.scale(0))
        assert (await world.task(task.id)).end_reason == Task.END_REASON_KILLED
        assert (world.pods(), len(world.server.called("DELETE", "/pods"))) == ([], 1)


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ("violates PodSecurity", Task.END_REASON_EXITED),
        ("exceeded quota: cpu", Task.END_REASON_OFFER_LOST),
    ],
)
async def test_a_refused_pod_ends_its_task_with_the_reason(message, reason):
    async with KubernetesWorld() as world:
        # A quota is given a few seconds to catch up.
        world.server.before = failing(ApiError(403, message), times=7 if "quota" in message else 1)
        await world.deploy()
        tasks = (await world.cluster.ListTasks(api.ListTasksRequest(show_ended=True))).tasks
        assert [(t.end_reason, t.message) for t in tasks if t.end_reason] == [(reason, message)]


async def test_what_happened_during_an_outage_is_found_afterwards():
    async with KubernetesWorld() as world:
        await world.deploy(instances=2)
        lost, kept = world.pods()
        world.server.is_up = False
        world.server.remove("pods", lost)
        await world.says("web", "is not connected")
        assert "no current view" in world.driver.judge(Request(True, NAMESPACE, "any"))

        world.server.is_up = True
        await world.steady()
        assert (await world.task(lost)).end_reason == Task.END_REASON_GONE
        assert (len(world.pods()), kept in world.pods()) == (2, True)


@pytest.mark.parametrize(("leaves_after", "deleted_after"), [(10, 11), (None, 60)])
async def test_a_pod_is_deleted_only_once_it_has_left_its_slices(leaves_after, deleted_after):
    async with KubernetesWorld() as world:
        await world.deploy()
        world.server.publish(*world.pods())
        await world.scale(0)
        if leaves_after:
            asyncio.get_running_loop().call_later(leaves_after, world.server.publish)
        await asyncio.sleep(deleted_after - 0.1)
        assert not world.server.called("DELETE", "/pods")
        await world.until(lambda: world.server.called("DELETE", "/pods"), within=0.3)


async def test_a_pod_in_no_service_is_deleted_without_first_closing_its_gate():
    async with KubernetesWorld() as world:
        await world.deploy()
        opened = len(world.server.called("PATCH", "/status"))
        await world.done(await world.scale(0))
        assert (world.pods(), len(world.server.called("PATCH", "/status"))) == ([], opened)


async def test_a_withdrawal_closes_the_gate_across_a_restart_and_a_restore_opens_it():
    async with KubernetesWorld() as world:

        def gate():
            [pod] = world.server.all("pods").values()
            return next(c["status"] for c in pod["status"]["conditions"] if "serving" in c["type"])

        await world.deploy(drain={"delay": "5m"})
        world.server.before = failing(ApiError(500, "no"), "PATCH", "/status", times=3)
        await world.scale(0)
        await asyncio.sleep(0.2)
        await world.restart("cluster")
        assert gate() == "True"
        await world.until(lambda: gate() == "False")
        await world.done(await world.scale(1))
        assert (gate(), len(world.server.called("POST", "/pods"))) == ("True", 1)


async def test_unready_is_failing_only_after_a_while_and_never_on_a_node_in_trouble():
    async with KubernetesWorld(nodes=1) as world:
        await world.deploy()
        [name] = world.pods()
        world.server.set_ready(name, False)
        await asyncio.sleep(20)
        assert (await world.task(name)).health == Task.HEALTH_SUSPECT

        world.server.put("nodes", node("n1", ready="False"))
        await asyncio.sleep(600)
        assert (await world.task(name)).health == Task.HEALTH_UNKNOWN

        world.server.put("nodes", node("n1"))
        await asyncio.sleep(20)
        assert not world.server.called("DELETE", "/pods")
        await world.until(lambda: name not in world.pods(), within=10)


async def test_a_silent_nodes_tasks_are_unreachable_until_it_speaks():
    async with KubernetesWorld(nodes=1) as world:
        await world.deploy()
        [name] = world.pods()
        world.server.change("nodes", "n1", status=SILENT)
        await asyncio.sleep(60)
        await world.restart("cluster")
        await asyncio.sleep(60)
        assert (await world.task(name)).state == Task.STATE_UNREACHABLE
        world.server.change("nodes", "n1", status=READY)
        await world.steady()
        assert world.pods() == [name]


async def test_an_eviction_that_nobody_repeats_lapses_even_across_a_restart():
    async with KubernetesWorld(nodes=1, placeholders=False) as world:
        await world.deploy()
        [name] = world.pods()
        world.server.change("nodes", "n1", spec={"unschedulable": True})
        await world.says("n1", "cordoned")
        assert not world.driver.judge(Request(True, "shop", name))
        assert not world.driver.judge(Request(True, NAMESPACE, "someone-elses"))
        assert world.driver.judge(Request(True, NAMESPACE, name))
        await asyncio.sleep(1)
        await world.restart("cluster")
        await asyncio.sleep(290)
        assert (await world.task(name)).eviction_requested
        await world.steady(within=20)
        assert world.pods() == [name]


async def test_a_drain_waits_for_changeovers_own_pod_and_does_not_evict_it(monkeypatch):
    ours = foreign_pod("changeover-0", "n1")
    place = (ours["metadata"]["namespace"], "changeover-0")
    monkeypatch.setattr("changeover.cluster.drivers.kubernetes.evacuator.own_pod", lambda: place)
    async with KubernetesWorld(nodes=1) as world:
        world.server.put("pods", ours)
        await world.drain("n1")
        await world.says("n1", "changeover runs in it")
        assert not world.server.called("POST", "/eviction")
        world.server.remove("pods", "changeover-0")
        await world.drained("n1")


async def test_other_pods_take_room_and_are_evicted_only_by_a_drain():
    async with KubernetesWorld(nodes=1) as world:
        server, daemon = world.server, [{"kind": "DaemonSet", "controller": True}]
        server.put("pods", foreign_pod("db", "n1", "1500m"))
        server.put("pods", foreign_pod("agent", "n1", ownerReferences=daemon))
        server.put("pods", foreign_pod("job", "n1"))
        server.change("pods", "job", status={"phase": "Succeeded"})
        await asyncio.sleep(1)
        capacity = (await world.host("n1")).capacity
        assert (capacity.cpus, capacity.scalars["pods"]) == (1.5, 108)

        server.before = failing(ApiError(403, "nodes is forbidden"), "PATCH", "/n1", times=4)
        await world.drain("n1")
        await world.says("n1", "could not be closed to other workloads: nodes is forbidden")
        assert not server.called("POST", "/eviction")
        await world.drained("n1")
        assert (world.pods(), (await world.host("n1")).capacity.cpus) == (["agent", "job"], 3)

        server.is_up = False
        server.wake_watches()
        await world.bounce.UndrainHosts(api.UndrainHostsRequest(hosts=["n1"]))
        await world.restart("cluster")
        server.is_up = True
        await world.until(lambda: not server.all("nodes")["n1"]["spec"]["unschedulable"])


async def test_a_claim_that_has_gone_is_never_made_again_empty():
    async with KubernetesWorld(nodes=1) as world:
        server = world.server
        await world.deploy(volumes=[{"path": "data", "size": "1GiB"}])
        [claim] = server.all("persistentvolumeclaims")
        server.remove("nodes", "n1")
        server.remove("pods", *world.pods())
        await world.restart("cluster")
        await world.says("web", "which cannot be reached")

        server.remove("persistentvolumeclaims", claim)
        server.put("nodes", node("n1"))
        await world.says("web", f"{claim}, is gone")
        assert not server.all("persistentvolumeclaims")


async def test_a_finished_pod_is_kept_for_its_log_until_its_task_is_forgotten():
    async with KubernetesWorld() as world:
        await world.deploy()
        [name] = world.pods()
        world.server.change("pods", name, status={"phase": "Failed"})
        await asyncio.sleep(3500)
        assert name in world.pods()
        assert not world.driver.judge(Request(True, NAMESPACE, name))
        await world.until(lambda: name not in world.pods(), within=200)


async def test_a_kill_allows_for_the_time_that_a_pod_serves_after_its_deletion():
    async with KubernetesWorld() as world:
        await world.deploy(serve_after_deletion="20s", kill_grace="5s")
        [pod] = world.server.all("pods").values()
        await world.done(await world.scale(0))
        assert pod["metadata"]["deletionGracePeriodSeconds"] == 25
