"""Controllers' own deletions: a rollout is held to the floor, and nothing else is held at all."""

import asyncio
import copy

import pytest

from changeover import api
from changeover.cluster.drivers.kubernetes.webhook import Request
from tests.guard.controllers import ACCOUNT, version_of
from tests.guard.manifests import budget, deployment, stateful_set
from tests.guard.world import GuardWorld


def fewest_warm(world, name, seconds):
    """After each removal: the pods left that had been ready for this long."""
    counts, loop = [], asyncio.get_running_loop()

    def count(removal):
        others = [pod for pod in world.ready(name) if pod is not removal.pod]
        times = [world.controllers.ready_at[pod["metadata"]["uid"]] for pod in others]
        counts.append(sum(loop.time() - time >= seconds for time in times))

    world.server.on_removal.append(count)
    return counts


@pytest.mark.parametrize(("is_guarded", "fewest"), [(True, 9), (False, 0)])
async def test_a_rollout_and_a_drain_share_one_floor(is_guarded, fewest):
    async with GuardWorld() as world:
        web = deployment(replicas=10, sla="{percentage: 90, min_uptime: 15s}")
        await world.install(web, budget(minAvailable=9))
        world.server.label(is_guarded)
        warm = fewest_warm(world, "web", 15)
        world.roll_out("2")
        await asyncio.wait_for(world.kubectl_drain("n1"), 120)
        await world.until(world.is_settled, within=60)
        assert min(warm) == fewest


async def test_a_watch_that_lags_does_not_let_a_rollout_pass_for_a_scale_down():
    for late in ("deployments", "replicasets", "pods"):
        async with GuardWorld() as world:
            await world.install(deployment(replicas=8))
            world.server.lag = lambda kind, late=late: 0.3 * (kind == late)
            world.roll_out("2")
            await world.until(world.is_settled)
            assert world.fewest_ready["web"] == 8


async def test_a_stateful_sets_rollout_waits_out_min_uptime_and_never_its_back_off():
    async with GuardWorld() as world:
        await world.install(stateful_set(sla="{min_uptime: 30s}"))
        warm = fewest_warm(world, "db", 30)
        world.roll_out("2", "db")
        await world.until(world.is_settled, within=72)
        assert warm == [2, 2, 2]
        assert len(world.server.events("Deleted")) == 3


@pytest.mark.parametrize("manifest", [deployment("web", 6), stateful_set("web", 6)])
@pytest.mark.parametrize("lag", [0, 0.5])
async def test_a_scale_down_is_not_held_even_in_a_freeze(manifest, lag):
    async with GuardWorld() as world:
        await world.install(copy.deepcopy(manifest))
        world.edit("web", metadata={"annotations": {"changeover/sla": "{count: 5}"}})
        await world.sla.SetFreeze(api.SetFreezeRequest(frozen=True))
        world.server.lag = lambda kind: lag * (kind != "pods")
        for size in (2, 0):
            world.edit("web", spec={"replicas": size})
            await world.until(world.is_settled, within=1 + 4 * lag)
            await asyncio.sleep(2)
            assert (await world.status()).floor == size


@pytest.mark.parametrize(
    "manifests",
    [
        [deployment("web", 3, strategy={"type": "Recreate"})],
        [stateful_set("web", 1), budget(minAvailable=1)],
    ],
)
async def test_a_rollout_that_cannot_surge_is_not_stalled_by_a_default_floor(manifests):
    async with GuardWorld() as world:
        await world.install(*manifests)
        world.roll_out("2")
        await world.until(world.is_settled, within=10)


async def test_a_floor_that_can_never_be_kept_holds_the_rollout_and_says_so():
    async with GuardWorld() as world:
        await world.install(stateful_set(sla="{percentage: 90}"))
        world.roll_out("2", "db")
        await world.says("shop.db", "has 3 available and must keep 3; no replacement starts first")
        assert (await world.status("db")).blockers[0].stuck


@pytest.mark.parametrize("manifest", [deployment("web", 4), stateful_set("web")])
async def test_a_rollback_calls_off_the_deletions_that_were_waiting(manifest):
    async with GuardWorld() as world:
        await world.install(manifest)
        before = world.ready()
        await world.sla.SetFreeze(api.SetFreezeRequest(frozen=True))
        world.controllers.broken_versions.add("2")
        world.roll_out("2")
        await world.says("shop.web", "froze all removals")
        world.roll_out("1")
        await asyncio.sleep(1)
        await world.sla.SetFreeze(api.SetFreezeRequest(frozen=False))
        await asyncio.sleep(30)
        assert world.ready() == before
        assert world.is_settled()


async def test_a_fix_rolls_out_over_pods_that_have_all_failed():
    async with GuardWorld() as world:
        await world.install(deployment(replicas=4))
        for pod in world.ready():
            world.controllers.set_ready(pod, False)
        world.roll_out("2")
        await world.until(world.is_settled, within=20)
        assert {version_of(pod) for pod in world.ready()} == {"2"}


async def test_a_scale_down_that_comes_with_a_rollout_is_free_only_down_to_the_new_size():
    async with GuardWorld() as world:
        await world.install(deployment(replicas=7))
        # The controller deletes four pods at once, while its ReplicaSet still seems the newest.
        world.server.lag = lambda kind: 0.1 * (kind in ("pods", "replicasets"))
        world.roll_out("2")
        world.edit("web", spec={"replicas": 4})
        await asyncio.sleep(0.05)
        assert len(world.ready()) == 4
        await world.until(world.is_settled, within=30)
        assert world.fewest_ready["web"] == 4


async def test_a_deletion_that_was_allowed_and_never_came_leaves_the_pod_guarded():
    async with GuardWorld() as world:
        await world.install(deployment(replicas=2, strategy={"type": "Recreate"}))
        pod = world.ready()[0]
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        assert not world.server.judge(
            Request(False, "shop", name, uid, ACCOUNT.format("replicaset"))
        )
        await asyncio.sleep(1)
        assert (await world.status()).available == 1
        await asyncio.sleep(5)
        assert (await world.status()).available == 2
        assert world.evict(pod)
