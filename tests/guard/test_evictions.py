"""Evictions of guarded pods: the replacement first where one can run, and always the gate."""

import asyncio

import pytest

from changeover import api
from tests.guard.manifests import budget, claim, deployment, stateful_set
from tests.guard.server import CHANGEOVER
from tests.guard.world import GuardWorld
from tests.simulation.world import read


async def drain(world, *nodes, within=120):
    await asyncio.wait_for(world.kubectl_drain(*nodes), within)
    await world.until(world.is_settled)


@pytest.mark.parametrize(
    "limit", [None, {"minAvailable": 1}, {"maxUnavailable": 0}, {"maxUnavailable": 1}]
)
async def test_a_lone_pod_is_replaced_before_it_goes_whatever_its_budget(limit):
    async with GuardWorld() as world:
        await world.install(deployment(), *([budget(**limit)] if limit else []))
        [node] = world.nodes_of()
        await drain(world, node)

        assert (world.fewest_ready["web"], world.most_pods["web"]) == (1, 2)
        assert [(each.user, each.is_eviction) for each in world.removals] == [(CHANGEOVER, True)]
        story = [event["reason"] for event in world.server.events() if event["reason"] != "Waiting"]
        assert story == ["EvictionRequested", "Held", "Evicted"]
        ours = [event.type for event in await world.events("bounce") if event.app == "shop.web"]
        assert ours == ["guard.began", "guard.replacing", "guard.moved"]


async def test_the_old_pod_waits_out_min_uptime_and_the_refusal_says_so():
    async with GuardWorld() as world:
        await world.install(deployment(sla="{min_uptime: 30s}"))
        [pod] = world.ready()
        world.cordon(pod["spec"]["nodeName"])
        assert "its replacement starts first" in world.evict(pod)
        await asyncio.sleep(31)
        assert "another task reaches min_uptime (30s) at" in world.evict(pod)
        await asyncio.sleep(2)  # Nobody asks again, as the descheduler would not.
        assert pod not in world.ready()
        assert world.fewest_ready["web"] == 1


async def test_pods_that_were_ready_before_the_label_keep_their_uptime():
    async with GuardWorld() as world:
        world.server.label(False)
        world.put(deployment(replicas=2, minReadySeconds=600))
        await asyncio.sleep(700)
        assert await world.status() is None
        world.server.label(True)
        status = await world.until(world.status, within=1)
        assert (status.available, status.workload.policy.min_uptime.seconds) == (2, 600)


async def test_a_lower_floor_is_no_reason_not_to_replace_first():
    async with GuardWorld() as world:
        await world.install(deployment(replicas=6, sla="{count: 2}"))
        await drain(world, "n1")
        assert (world.fewest_ready["web"], world.most_pods["web"]) == (6, 8)


@pytest.mark.parametrize(
    ("manifests", "why"),
    [
        ([stateful_set("web")], "a StatefulSet never runs two copies"),
        ([deployment(replicas=3, strategy={"type": "Recreate"})], "its strategy is Recreate"),
        (
            [
                claim("data", "ReadWriteOnce"),
                deployment(
                    replicas=3,
                    pod={
                        "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]
                    },
                ),
            ],
            "its claim data takes a single writer",
        ),
    ],
)
async def test_where_no_second_copy_can_run_pods_go_one_at_a_time(manifests, why):
    async with GuardWorld(nodes=4) as world:
        await world.install(*manifests)
        assert f"only pass the gate, as {why}" in await world.explain("shop.web")
        await drain(world, "n1", "n2", "n3")
        assert world.fewest_ready["web"] == 2
        assert not world.server.called("POST", "holds")


async def test_a_stateful_set_goes_zone_by_zone():
    async with GuardWorld(nodes=3) as world:
        await world.install(stateful_set(replicas=6, sla="{one_at_a_time: zone, min_uptime: 5s}"))
        for pod in world.ready("db"):
            assert world.evict(pod)
        await world.until(lambda: len(world.removals) == 6)
        nodes = [each.pod["spec"]["nodeName"] for each in world.removals]
        assert nodes[0::2] == nodes[1::2]
        assert world.fewest_ready["db"] == 4


async def test_a_freeze_holds_the_old_pod_until_it_is_lifted():
    async with GuardWorld() as world:
        await world.install(deployment())
        await world.sla.SetFreeze(api.SetFreezeRequest(frozen=True, reason="sale"))
        async with world.draining(*world.nodes_of()) as draining:
            await asyncio.sleep(400)
            assert "froze all removals" in world.evict(world.server.held_pods()[0])
            await world.sla.SetFreeze(api.SetFreezeRequest(frozen=False))
            await asyncio.wait_for(draining, 10)


async def test_a_budget_is_shared_between_guarded_workloads():
    async with GuardWorld(nodes=4) as world:
        await world.install(stateful_set("db"), stateful_set("queue"))
        shared = read({"budget": "data", "apps": ["shop.db", "shop.queue"], "max_unavailable": 1})
        await world.sla.SetBudget(api.SetBudgetRequest(budget=shared))
        both = []
        world.server.on_put.append(
            lambda *_: both.append(len(world.ready("db") + world.ready("queue")))
        )
        await drain(world, "n1", "n2")
        assert min(both) == 5


async def test_a_disruption_budget_over_two_workloads_has_the_last_word():
    async with GuardWorld(nodes=4) as world:
        world.controllers.start_seconds = 20
        shared = budget("data", ["db", "queue"], minAvailable=5)
        await world.install(stateful_set("db"), stateful_set("queue"), shared)
        assert (await world.status("db")).floor == 2
        for name in ("db", "queue"):
            world.evict(world.ready(name)[0])
        await asyncio.sleep(10)
        said = await world.explain("shop.db") + await world.explain("shop.queue")
        assert "is stopping: The disruption budget data needs 5" in said
        assert (len(world.removals), len(world.server.events("EvictionRefused"))) == (1, 1)
        await world.until(lambda: len(world.removals) == 2)


async def test_no_kill_is_ordered_that_a_disruption_budget_would_refuse_for_ever():
    async with GuardWorld() as world:
        await world.install(stateful_set(), budget("db", maxUnavailable=0))
        async with world.draining("n1") as draining:
            await world.says("shop.db", "the PodDisruptionBudget db allows no eviction")
            assert (await world.status("db")).blockers[0].stuck
            assert not (await world.sla.ListPermits(api.ListPermitsRequest())).permits
            world.put(budget("db", maxUnavailable=1))
            await asyncio.wait_for(draining, 10)


async def test_a_replacement_with_no_room_is_waited_for_and_then_the_pod_only_passes_the_gate():
    async with GuardWorld(nodes=2, surge_patience="1m") as world:
        world.controllers.pods_per_node = 1
        await world.install(deployment(replicas=2))
        async with world.draining("n1", "n2"):
            await world.says("shop.web", "a new pod cannot be scheduled (0 nodes are available)")
            await asyncio.sleep(55)
            assert not world.removals
            await asyncio.sleep(600)
            assert len(world.ready()) == 1
            assert "no replacement starts first, as a new pod" in await world.explain("shop.web")
            assert len(world.server.events("NoRoom")) == 1


async def test_without_the_crd_a_pod_still_passes_the_gate_in_the_end():
    async with GuardWorld(surge_patience="1m") as world:
        await world.install(deployment(replicas=2))
        world.server.has_crd = False
        await drain(world, "n1")
        assert (world.fewest_ready["web"], len(world.server.events("HoldFailed"))) == (1, 1)


async def test_a_replacement_that_never_turns_ready_costs_no_pod_below_the_floor():
    async with GuardWorld(surge_patience="1m") as world:
        await world.install(deployment(replicas=3, sla="{count: 2}"))
        world.controllers.broken_versions.add("1")
        async with world.draining("n1", "n2"):
            await asyncio.sleep(55)
            assert len(world.ready()) == 3
            await asyncio.sleep(600)
            assert world.fewest_ready["web"] == 2


async def test_an_unready_pod_and_a_dry_run_are_let_through():
    async with GuardWorld() as world:
        await world.install(deployment(replicas=2))
        sick, well = world.ready()
        world.controllers.set_ready(sick, False)
        await asyncio.sleep(0.1)
        assert not world.evict(sick)
        dry_run = {"dryRun": ["All"], "preconditions": {"uid": well["metadata"]["uid"]}}
        world.server.evict_as("ada", well["metadata"]["name"], dry_run)
        assert not world.server.events("EvictionRequested")


async def test_a_bad_annotation_gets_an_event_and_the_default_policy():
    async with GuardWorld() as world:
        await world.install(deployment(replicas=4, sla="{percentge: 50}"))
        [event] = world.server.events("InvalidSetting")
        assert event["type"] == "Warning"
        assert "percentge: unknown key; did you mean 'percentage'?" in event["message"]
        assert (await world.status()).floor == 4
        world.edit("web", metadata={"annotations": {"changeover/sla": "percentage: 50"}})
        await asyncio.sleep(1)
        assert (await world.status()).floor == 2
