"""Guarded workloads in changeover's own drains, previews, explanations and metrics."""

import asyncio

import pytest

from changeover import api
from tests.guard.manifests import budget, deployment, stateful_set
from tests.guard.world import GuardWorld
from tests.simulation.world import failure


async def preview(world, *hosts, **fields):
    return (await world.bounce.PlanDrain(api.PlanDrainRequest(hosts=hosts, **fields))).forecast


async def test_our_drain_replaces_first_even_if_the_webhook_is_not_heard():
    async with GuardWorld() as world:
        await world.install(deployment(sla="{min_uptime: 30s}"))
        world.server.judge = None
        [node] = world.nodes_of()
        await world.drain(node)
        await world.says(node, "another task reaches min_uptime (30s)")
        assert world.metric("bounce", "changeover_guard_held", app="shop.web") == 1
        assert world.metric("bounce", "changeover_guard_floor", app="shop.web") == 1
        await world.drained(node)
        assert (world.fewest_ready["web"], world.most_pods["web"]) == (1, 2)
        [passed] = await world.events("sla", "sla.passed")
        assert passed.actor == "guard"


async def test_an_undrain_gives_the_pod_back():
    async with GuardWorld() as world:
        await world.install(deployment(sla="{min_uptime: 30s}"))
        [pod], [node] = world.ready(), world.nodes_of()
        await world.drain(node)
        await world.until(world.server.held_pods)
        await world.bounce.UndrainHosts(api.UndrainHostsRequest(hosts=[node]))
        await world.until(world.is_settled, within=2)
        assert world.ready() == [pod]


async def test_a_deadline_overrides_the_sla_but_not_a_disruption_budget():
    async with GuardWorld() as world:
        whole = "{count: 3}"
        sets = [stateful_set("db", sla=whole), stateful_set("queue", sla=whole)]
        await world.install(*sets, budget("queue", maxUnavailable=0))
        await world.drain("n1", deadline={"seconds": 60})
        await asyncio.sleep(58)
        assert not world.removals
        await asyncio.sleep(60)
        assert [each.pod["metadata"]["labels"]["app"] for each in world.removals] == ["db"]
        assert "the PodDisruptionBudget queue allows no eviction" in await world.explain("n1")


async def test_a_node_that_kubectl_drains_explains_what_it_waits_for():
    async with GuardWorld() as world:
        await world.install(deployment(sla="{min_uptime: 30s}"))
        [node] = world.nodes_of()
        assert "with 1 of 1 available, and a floor of 1 from its size" in await world.explain(
            "shop.web"
        )
        async with world.draining(node):
            await world.says(node, "so shop.web has 1 available for a size of 1")
        assert "did you mean 'shop.web'" in (await failure(world.explain("shop.wbe"))).message


@pytest.mark.parametrize("is_under_way", [False, True])
async def test_a_dry_run_foresees_the_steps_that_the_drain_takes(is_under_way):
    async with GuardWorld(nodes=4) as world:
        await world.install(
            deployment(replicas=4, sla="{min_uptime: 30s}"), stateful_set(replicas=4)
        )
        if is_under_way:
            await world.sla.SetFreeze(api.SetFreezeRequest(frozen=True))
            await world.drain("n1", "n2")
            await asyncio.sleep(5)
            assert "froze all removals" in (await preview(world, "n1", "n2")).blockers[0].message
            await world.sla.SetFreeze(api.SetFreezeRequest(frozen=False))
        forecast = await preview(world, "n1", "n2")
        await world.drain("n1", "n2")
        await world.drained("n1", "n2")

        assert forecast.finishes
        stops = [step for step in forecast.steps if step.action == api.Step.ACTION_STOP]
        assert {step.available for step in stops if step.app == "shop.db"} == {3}
        assert min(step.available for step in stops if step.app == "shop.web") == 4
        assert world.fewest_ready == {"web": 4, "db": 3}
        if not is_under_way:
            removed = sorted(each.pod["metadata"]["name"] for each in world.removals)
            assert sorted(step.task_id.split(".")[1] for step in stops) == removed
            assert (len(forecast.steps) >= 7, forecast.estimate.seconds) == (True, 30)


@pytest.mark.parametrize(
    ("manifests", "hosts", "why"),
    [
        ([stateful_set(), budget("db", minAvailable=3)], ["n1"], "allows no eviction"),
        ([stateful_set(sla="{count: 3}")], ["n1"], "no replacement starts first"),
        ([deployment(replicas=3)], ["n1", "n2", "n3"], "would find no node open"),
    ],
)
async def test_a_dry_run_says_why_a_drain_would_not_finish(manifests, hosts, why):
    async with GuardWorld() as world:
        await world.install(*manifests)
        forecast = await preview(world, *hosts)
        assert not forecast.finishes
        assert why in forecast.blockers[0].message
        assert not world.server.all("holds")


async def test_a_cluster_that_only_guards_refuses_apps():
    async with GuardWorld(only=True) as world:
        await world.install(deployment())
        assert "only guards workloads" in (await failure(world.apply())).message
        assert not world.server.called("GET", "endpointslices")


async def test_a_label_counts_only_in_the_namespaces_that_the_config_names():
    async with GuardWorld(namespaces=["other"]) as world:
        world.put(deployment())
        await world.until(world.is_settled)
        assert await world.status() is None
        assert not world.evict(world.ready()[0])


async def alerts(world):
    return {
        (a.name, a.app) for a in (await world.alerts.ListAlerts(api.ListAlertsRequest())).alerts
    }


async def test_a_workload_below_its_floor_raises_an_alert_that_outlasts_restarts():
    async with GuardWorld() as world:
        await world.install(deployment(replicas=4), stateful_set(replicas=4))
        pods = world.ready("web") + world.ready("db")
        for pod in pods:
            world.controllers.set_ready(pod, False)
        await world.until(lambda: alerts(world), within=900)
        await world.restart("cluster", "bounce", down_for=5)
        await asyncio.sleep(120)
        below = "ChangeoverAppBelowFloor"
        assert await alerts(world) == {(below, "shop.web"), (below, "shop.db")}
        assert not await world.events("bounce", "alert.resolved")
        assert not await world.events("sla", "sla.mass_failure")

        for pod in pods[:4]:
            world.controllers.set_ready(pod, True)
        world.server.remove("statefulsets", "db")
        await asyncio.sleep(40)
        assert not await alerts(world)


async def test_a_pod_that_stays_held_raises_an_alert_and_a_slow_rollout_does_not():
    async with GuardWorld() as world:
        await world.install(
            deployment(), stateful_set(replicas=6, sla="{min_uptime: 5m}"), within=400
        )
        world.controllers.broken_versions.add("1")
        world.roll_out("2", "db")
        [pod] = world.ready()
        for _ in range(30):
            world.evict(pod)
            await asyncio.sleep(60)
        assert [event.app for event in await world.events("bounce", "alert.firing")] == ["shop.web"]
        assert await alerts(world) == {("ChangeoverAppStuck", "shop.web")}
        await asyncio.sleep(300)
        assert not await alerts(world)
