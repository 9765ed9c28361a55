"""What our drains do to other people's pods: each eviction is previewed, and recorded."""

import asyncio

import pytest

from changeover import api
from changeover.cli.apps.files import say_forecast
from tests.kubernetes.pretend import KubernetesWorld, foreign_pod
from tests.maintenance.runs import Patching

OWNED = [{"kind": "ReplicaSet", "controller": True}]


async def dry_run(world, **terms):
    return (await world.bounce.PlanDrain(api.PlanDrainRequest(hosts=["n1"], **terms))).forecast


async def test_a_dry_run_names_each_eviction_and_what_it_would_lose_and_a_drain_records_it(capsys):
    async with KubernetesWorld() as world:
        server, bare = world.server, foreign_pod("bare", "n1", "10m")
        bare["spec"]["volumes"] = [{"name": "scratch", "emptyDir": {}}]
        server.put("pods", bare)
        server.put("pods", foreign_pod("elsewhere", "n2"))
        for number in range(30):
            server.put("pods", foreign_pod(f"web-{number}", "n1", "10m", ownerReferences=OWNED))
        await asyncio.sleep(1)

        forecast = await dry_run(world)
        first, *others = forecast.evictions
        assert (forecast.finishes, len(others), len(world.pods())) == (True, 30, 32)
        assert (first.host, first.name) == ("n1", "shop/bare")
        assert first.loss == "nothing will replace it, and the data in its emptyDir is deleted"
        assert not any(each.loss or each.refusal for each in others)
        say_forecast(forecast)
        assert "evict: shop/bare from n1; nothing will replace it" in capsys.readouterr().out

        await world.drain("n1")
        await world.drained("n1")
        events = await world.events("cluster", "workload.evicted")
        assert len(events) == 31
        assert events[0].message == f"shop/bare was evicted from n1; {first.loss}"


async def test_a_dry_run_is_blocked_by_a_budget_that_refuses():
    async with KubernetesWorld() as world:
        world.server.put("pods", foreign_pod("db", "n1", ownerReferences=OWNED))
        world.server.budgets["db"] = "The disruption budget db needs 1 healthy pods"
        await asyncio.sleep(1)
        forecast = await dry_run(world)
        [blocker] = forecast.blockers
        assert not forecast.finishes
        assert blocker.message == f"shop/db is not evicted: {world.server.budgets['db']}"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("karpenter.sh/do-not-disrupt", "true"),
        ("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"),
    ],
)
async def test_a_pod_that_asks_not_to_be_disrupted_holds_a_drain_that_does_not_insist(key, value):
    async with KubernetesWorld() as world:
        world.server.put("pods", foreign_pod("job", "n1", annotations={key: value}))
        await asyncio.sleep(1)
        assert key in (await dry_run(world)).blockers[0].message
        assert (await dry_run(world, evict_protected=True)).finishes

        await world.drain("n1", deadline={"seconds": 5})
        await asyncio.sleep(60)
        await world.says("n1", f"shop/job is not evicted: it has {key}={value}")
        await world.drain("n1", evict_protected=True)
        await world.drained("n1")

        await world.bounce.UndrainHosts(api.UndrainHostsRequest(hosts=["n1"]))
        world.server.put("pods", foreign_pod("job", "n1", annotations={key: value}))
        await world.drain("n1")
        await world.says("n1", "--evict-protected")


@pytest.mark.parametrize("insists", [False, True])
async def test_a_run_evicts_a_protected_pod_only_if_it_is_told_to(insists):
    async with KubernetesWorld() as world:
        marks = {"karpenter.sh/do-not-disrupt": "true"}
        world.server.put("pods", foreign_pod("job", "n1", annotations=marks))
        await asyncio.sleep(1)
        spec = {"hosts": ["n1"], "evict_protected": insists}
        plan = await world.maintenance.PlanRun(api.PlanRunRequest(run_spec=spec))
        assert bool(plan.blockers) != insists

        run = await Patching(world).start(**spec)
        await (run.complete() if insists else run.says("--evict-protected"))
        assert len(await world.events("cluster", "workload.evicted")) == insists


async def test_a_pod_that_comes_back_past_the_cordon_is_evicted_once():
    async with KubernetesWorld() as world:
        server = world.server

        def respawn():
            pod = foreign_pod(f"operator-{len(server.called('POST', '/eviction'))}", "n1", "1m")
            pod["spec"]["tolerations"] = [{"operator": "Exists"}]
            server.put("pods", pod)

        respawn()
        server.after = lambda _, path: (
            path.endswith("/eviction") and len(world.pods()) < 9 and respawn()
        )
        await asyncio.sleep(1)
        await world.drain("n1")
        await world.drained("n1")
        assert world.pods() == ["operator-1"]
        [event] = await world.events("cluster", "workload.left")
        assert "shop/operator-1 tolerates the cordon" in event.message


async def test_an_uncordon_that_is_reverted_is_recorded():
    async with KubernetesWorld() as world:
        await world.drain("n1")
        await world.drained("n1")
        assert not await world.events("cluster", "host.cordoned_again")
        world.server.change("nodes", "n1", spec={"unschedulable": None})
        [event] = await world.until(lambda: world.events("cluster", "host.cordoned_again"))
        assert "`changeover undrain n1`" in event.message
