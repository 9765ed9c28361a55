"""A canary step keeps the right number of each version, whatever happens meanwhile."""

import asyncio

import pytest

from changeover import api
from changeover.runtime.wire import SERVICES
from tests.canaries.story import (
    MANUAL,
    begin,
    builds,
    holding,
    outcome,
    process_of,
    promote,
    settings,
)
from tests.simulation.world import World, app_spec, failure

HALF = {"instances": "50%", "hold": "manual"}
VOLUMES = [{"path": "data", "size": "1MiB"}]
# Settings, and how many stable tasks then stand beside two canaries, at four instances.
SHAPES = [
    ({}, 4),
    ({"bounce": {"max_surge": 1}}, 3),
    ({"bounce": {"max_surge": 0}, "sla": {"count": 3}}, 2),
    ({"bounce": {"method": "upthendown"}}, 4),
    ({"bounce": {"method": "brutal"}}, 4),
    ({"volumes": VOLUMES}, 2),
]


async def test_steps_end_by_time_or_by_promotion_and_the_first_deploy_has_none():
    async with World() as world:
        asked = await begin(world, {"instances": 1, "hold": "5m"}, HALF)
        await asyncio.sleep(280)
        assert builds(world) == {"1": 4, "2": 1}
        assert "canary step 1 of 2: 1 of 1 task" in await world.explain("web")
        await holding(world, step=2)
        await asyncio.sleep(3 * 3600)
        assert builds(world) == {"1": 4, "2": 2}
        assert (await world.app()).rollout.state == api.Rollout.STATE_ACTIVE
        assert not await world.firing()
        await promote(world)
        await world.done(asked)
        assert (builds(world), world.lowest["web"]) == ({"2": 4}, 4)
        assert (await failure(promote(world))).reason == "NO_CANARY"


async def test_promoting_all_skips_the_later_steps_and_a_repeated_request_skips_none():
    async with World() as world:
        await begin(world, MANUAL, HALF, HALF)
        for _ in range(2):
            assert (await promote(world, request_id="once")).rollout.canary.step == 2
        await world.done(await promote(world, all=True))
        assert builds(world) == {"2": 4}


@pytest.mark.parametrize(("shape", "stable"), SHAPES)
async def test_a_hold_survives_crashes_restarts_and_drains(shape, stable):
    async with World(4) as world:
        asked = await begin(world, HALF, **shape)
        wanted = {"1": stable, "2": 2}
        assert builds(world) == wanted
        for build in "12":
            world.engine.crash(process_of(world, build))
            await asyncio.sleep(100)
            assert builds(world) == wanted
        launches = len(world.engine.launches("web"))
        await world.restart(*SERVICES)
        await asyncio.sleep(30)
        assert len(world.engine.launches("web")) == launches
        world.watch("web")
        for build in "" if "volumes" in shape else "12":
            await world.drain(host := process_of(world, build).task.host)
            await world.drained(host)
            await asyncio.sleep(30)
            assert builds(world) == wanted
        assert world.lowest["web"] >= (4 if stable > 2 else 3)
        await promote(world)
        await world.done(asked)


@pytest.mark.parametrize(("shape", "stable"), SHAPES)
@pytest.mark.parametrize("way", ["abort", "rollback"])
async def test_giving_up_takes_the_canaries_away_and_nothing_else(shape, stable, way):
    async with World() as world:
        asked = await begin(world, HALF, **shape)
        survivors = {p.task.id for p in world.engine.live("web") if p.env["BUILD"] == "1"}
        if way == "abort":
            await world.steer("abort")
        else:
            await world.bounce.RollBackApp(api.RollBackAppRequest(name="web"))
        await world.steady()
        assert builds(world) == {"1": 4}
        assert survivors <= {process.task.id for process in world.engine.live("web")}
        assert sorted(task.slot for task in await world.tasks("web")) == [0, 1, 2, 3]
        assert (await outcome(world, asked))[0] == (await outcome(world))[0] == "FAILED"


async def test_a_share_follows_the_size():
    async with World() as world:
        await begin(world, HALF)
        for size, canaries in ((8, 4), (3, 2), (1, 1), (4, 2)):
            await world.scale(size)
            await asyncio.sleep(30)
            assert builds(world) == {"1": size, "2": canaries}


async def test_a_step_at_every_instance_still_holds():
    async with World() as world:
        step = {"instances": "100%", "hold": "manual"}
        await begin(world, step, bounce={"max_surge": 0}, sla={"count": 2})
        assert builds(world) == {"2": 4}
        assert (await world.app()).rollout.state == api.Rollout.STATE_ACTIVE


async def test_on_a_full_cluster_a_canary_takes_a_stable_tasks_place_and_nothing_is_stuck():
    async with World({"h1": {"cpus": 4}}) as world:
        await begin(world, resources={"cpus": 1}, sla={"count": 3})
        await asyncio.sleep(1800)
        assert builds(world) == {"1": 3, "2": 1}
        assert (await world.app()).status.phase == api.AppStatus.PHASE_CHANGING
        assert not await world.firing()


async def test_a_newer_version_or_a_restart_starts_the_steps_again():
    async with World() as world:
        await begin(world, MANUAL, HALF)
        await promote(world)
        await holding(world, step=2)
        await world.apply(build="3", **settings(MANUAL, HALF))
        await holding(world, step=1)
        assert builds(world) == {"1": 4, "3": 1}
        await world.bounce.RestartApp(api.RestartAppRequest(name="web"))
        await holding(world, step=1)
        assert builds(world) == {"1": 4, "3": 1}


async def test_a_restart_of_the_stable_version_and_a_rollback_skip_the_steps():
    async with World() as world:
        await begin(world)
        await world.done(await promote(world))
        await world.done((await world.bounce.RestartApp(api.RestartAppRequest(name="web"))).app)
        await world.bounce.RollBackApp(api.RollBackAppRequest(name="web"))
        assert await outcome(world) == ("SUCCEEDED", "")
        assert builds(world) == {"1": 4}


@pytest.mark.parametrize("fault", ["crash", "never_healthy"])
async def test_a_canary_that_never_comes_up_is_rolled_back(fault):
    async with World() as world:
        await world.deploy(**settings())
        await world.apply(build="2", env={"FAULT": fault}, **settings())
        kind, message = await outcome(world)
        assert (kind, builds(world), world.most_live["web"]) == ("FAILED", {"1": 4}, 5)
        assert "was rolled back" in message


async def test_a_freeze_or_a_pause_keeps_a_timed_hold_from_ending():
    async with World() as world:
        asked = await begin(world, {"instances": 1, "hold": "1m"})
        await world.sla.SetFreeze(api.SetFreezeRequest(frozen=True, reason="the sale"))
        await asyncio.sleep(120)
        assert "the sale" in await world.explain("web")
        await world.steer("pause")
        await world.sla.SetFreeze(api.SetFreezeRequest(frozen=False))
        await asyncio.sleep(120)
        assert builds(world) == {"1": 4, "2": 1}
        await world.steer("resume")
        await world.done(asked)


async def test_taking_the_steps_out_of_the_file_ends_them():
    async with World() as world:
        await begin(world)
        await world.done(await world.apply(build="2", instances=4))


async def test_a_plan_shows_the_steps_and_the_time_that_they_hold():
    async with World() as world:
        fields = settings({"instances": 1, "hold": "5m"}, HALF)
        await world.deploy(**fields)
        request = api.PlanAppRequest(spec=app_spec(build="2", **fields))
        forecast = (await world.bounce.PlanApp(request)).forecast
        assert forecast.finishes
        assert 300 <= forecast.estimate.seconds < 320
        starts = [step.round for step in forecast.steps if step.action == step.ACTION_START]
        assert [starts.count(each) for each in sorted(set(starts))] == [1, 1, 2]
        assert "canary step 2 holds at 2 tasks of the new version until" in forecast.caveats[1]


async def test_a_wait_tells_success_from_being_blocked_overtaken_or_deleted():
    async with World() as world:
        first = await world.apply()
        assert await outcome(world, first) == ("SUCCEEDED", "")
        await world.apply(build="2", resources={"cpus": 100})
        assert (await outcome(world))[0] == "BLOCKED"
        await world.apply(build="3")
        assert "changed again" in (await outcome(world, first))[1]
        deletion = (await world.bounce.DeleteApp(api.DeleteAppRequest(name="web"))).app
        assert await outcome(world, deletion) == ("SUCCEEDED", "")
        assert await outcome(world, first) == ("FAILED", "web was deleted")


async def test_no_watcher_sees_a_new_step_beside_the_reason_of_the_last():
    async with World() as world:
        steps = settings({"instances": 1, "hold": "5s"}, HALF)
        await world.deploy(**steps)
        await world.apply(build="2", **steps)
        seen = set()
        watch = world.bounce.WatchApps(api.WatchAppsRequest())
        while (2, "canary step 2") not in seen:
            for app in (await anext(watch)).apps:
                reasons = [b.message for b in app.status.blockers if b.kind == b.KIND_CANARY]
                seen |= {(app.rollout.canary.step, reason[:13]) for reason in reasons}
        await watch.aclose()
        assert seen == {(1, "canary step 1"), (2, "canary step 2")}
