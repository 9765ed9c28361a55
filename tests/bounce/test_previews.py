"""A preview says what then happens. The simulator tries the same on many more states."""

import asyncio

import pytest

from changeover import api
from changeover.specs.units import MINUTE, duration
from tests.simulation.world import World, app_spec

ZONES = {"a1": {"zone": "a"}, "a2": {"zone": "a"}, "b1": {"zone": "b"}, "b2": {"zone": "b"}}


async def dry_run(world, *hosts, **terms):
    return (await world.bounce.PlanDrain(api.PlanDrainRequest(hosts=hosts, **terms))).forecast


async def plan(world, **fields):
    return (await world.bounce.PlanApp(api.PlanAppRequest(spec=app_spec(**fields)))).forecast


async def both_ways(world, *hosts, **terms):
    """The dry run's forecast, once the drain has borne it out."""
    forecast = await dry_run(world, *hosts, **terms)
    await world.drain(*hosts, **terms)
    await asyncio.sleep(1800)
    states = {(await world.drain_of(host)).state for host in hosts}
    assert forecast.finishes == (states == {api.Drain.STATE_DRAINED})
    assert forecast.finishes != bool(forecast.blockers)
    return forecast


def kinds(forecast):
    return {blocker.kind for blocker in forecast.blockers}


@pytest.mark.parametrize(("host", "finishes"), [("a2", True), ("b1", False)])
async def test_a_host_that_is_down_counts_against_its_own_zone(host, finishes):
    async with World(ZONES) as world:
        sla, unique = {"count": 2, "one_at_a_time": "zone"}, [["hostname", "UNIQUE"]]
        await world.deploy(instances=4, constraints=unique, sla=sla, lost_after="10h")
        world.engine.set_reachable("a1", False)
        await asyncio.sleep(5)
        assert (await both_ways(world, host)).finishes == finishes


@pytest.mark.parametrize(("surge", "finishes"), [(0, False), (6, True)])
async def test_the_brake_holds_a_drain_unless_replacements_can_prove_the_checks(surge, finishes):
    async with World(hosts=3) as world:
        for name in ("web", "api"):
            await world.deploy(name, instances=6, bounce={"max_surge": surge}, sla={"count": 1})
        for health in (api.Task.HEALTH_SUSPECT, api.Task.HEALTH_FAILING):
            for process in world.engine.live():
                world.engine.set_health(process, health)
            await asyncio.sleep(0.3)
        forecast = await both_ways(world, "h1")
        assert forecast.finishes == finishes
        assert finishes or api.Blocker.KIND_MASS_FAILURE in kinds(forecast)


async def test_a_deadline_ends_a_blocked_drain_and_the_forced_tasks_are_named():
    async with World(hosts=1) as world:
        await world.deploy()
        [task] = await world.tasks()
        assert not (await dry_run(world, "h1")).finishes
        forecast = await both_ways(world, "h1", deadline=duration(10 * MINUTE))
        assert forecast.estimate.seconds == 600
        assert f"1 task would go by force, whatever the SLA: {task.id}" in forecast.caveats


@pytest.mark.parametrize(("percentage", "finishes"), [(None, False), (75, False), (50, True)])
async def test_other_schedulers_tasks_are_judged_by_the_fallback(percentage, finishes):
    async with World(hosts=3) as world:
        for number, host in enumerate(["h1", "h2", "h3", "h3"]):
            world.engine.adopt(f"db.{number}", "db", host)
        await asyncio.sleep(1)
        policy = None if percentage is None else api.SlaPolicy(percentage=percentage)
        forecast = await both_ways(world, "h1", "h2", max_parallel=1, fallback_policy=policy)
        assert forecast.finishes == finishes


async def test_a_freeze_holds_even_a_task_that_is_withdrawn_already():
    async with World(hosts=2) as world:
        await world.deploy(drain={"delay": "1m"})
        [task] = await world.tasks()
        await world.drain(task.host)
        await asyncio.sleep(10)
        await world.sla.SetFreeze(api.SetFreezeRequest(frozen=True))
        assert api.Blocker.KIND_FROZEN in kinds(await both_ways(world, task.host))


async def test_a_budget_that_another_apps_rollout_is_using_comes_back():
    async with World(hosts=2) as world:
        settings = {"instances": 4, "bounce": {"max_surge": 0}, "sla": {"count": 1}}
        await world.deploy("web", **settings)
        await world.deploy("api", **settings)
        budget = api.Budget(name="both", apps=["web", "api"], max_unavailable=1)
        await world.sla.SetBudget(api.SetBudgetRequest(budget=budget))
        await world.apply("api", build="2", env={"START": "60"}, **settings)
        await asyncio.sleep(5)
        forecast = await plan(world, build="2", **settings)
        assert forecast.finishes
        assert {step.app for step in forecast.steps} == {"web"}


async def test_a_long_rollout_is_foreseen_to_finish_without_playing_all_of_it():
    hosts = {f"h{n}": {"cpus": 10} for n in range(6)}
    async with World(hosts) as world:
        settings = {"instances": 520, "bounce": {"max_surge": 1}}
        await world.deploy(**settings)
        world.network.calls.clear()
        forecast = await plan(world, build="2", **settings)
        assert (forecast.finishes, len(forecast.steps) + forecast.omitted_steps) == (True, 1040)
        assert 520 <= forecast.estimate.seconds <= 540
        assert len(world.network.calls) < 200

        # The first hundreds of these would fit, one by one. All of them do not.
        forecast = await plan(world, build="2", resources={"cpus": 0.12}, **settings)
        assert (forecast.finishes, kinds(forecast)) == (False, {api.Blocker.KIND_NO_ROOM})


async def test_a_preview_names_what_it_cannot_check_on_a_shared_cluster():
    async with World(hosts=2) as world:
        world.engine._report().features.CopyFrom(api.Features(pods=True, evacuations=True))
        await asyncio.sleep(1)
        assert "admission webhooks" in " ".join((await plan(world)).caveats)
        assert "disruption budgets" in " ".join((await dry_run(world, "h1")).caveats)


async def test_the_gate_the_status_and_the_metric_agree_on_how_many_are_available():
    async with World() as world:
        await world.deploy(instances=3, sla={"count": 2})
        task = (await world.tasks())[0]

        async def all_say(count):
            record = await world.sla.GetAppRecord(api.GetAppRecordRequest(app="web"))
            status, metric = (await world.app()).status, "changeover_app_available"
            numbers = {
                record.available,
                status.available,
                world.metric("bounce", metric, app="web"),
            }
            return numbers == {count} and f"with {count} of 3" in await world.explain("web")

        removals = [{"app": "web", "removals": [{"task_id": task.id}]}]
        await world.sla.AcquirePermits(api.AcquirePermitsRequest(holder="a-script", apps=removals))
        await world.until(lambda: all_say(2), within=1)
        assert f"permits are held on {task.id} by a-script" in await world.explain("web")
        await world.restart("bounce", "sla")
        await world.until(lambda: all_say(2), within=2)
        await world.sla.ReleasePermits(api.ReleasePermitsRequest(task_ids=[task.id]))
        await world.until(lambda: all_say(3), within=1)
        assert len(world.engine.launches("web")) == 3
