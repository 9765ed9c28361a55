"""Going back is never held, is as fast as the floor allows, and what was rejected stays out."""

import asyncio

import pytest

from changeover import api
from changeover.internal.v1.state_pb2 import AppState
from tests.simulation.world import World, failure

SLOW = {"START": "20"}


async def roll_back(world, name="web", **fields):
    return (await world.bounce.RollBackApp(api.RollBackAppRequest(name=name, **fields))).app


async def restart(world):
    return (await world.bounce.RestartApp(api.RestartAppRequest(name="web"))).app


async def freeze(world, frozen=True):
    await world.sla.SetFreeze(api.SetFreezeRequest(frozen=frozen, reason="the holidays"))


def launched(world, build):
    return sum(process.env["BUILD"] == build for process in world.engine.launches("web"))


def serving(world, build):
    return sum(process.env["BUILD"] == build for process in world.engine.serving("web"))


async def get_half_way(world, **settings):
    """Two of four tasks are at build 2, and the next is starting."""
    settings = {"instances": 4, "bounce": {"max_surge": 1}, **settings}
    good = await world.deploy(**settings)
    await world.apply(build="2", env=SLOW, **settings)
    await world.until(lambda: launched(world, "2") == 3)
    return good


async def test_a_rollback_needs_no_pulse():
    async with World() as world:
        await world.deploy()
        await world.apply(build="2", bounce={"pulse_timeout": "10s"})
        await world.steer("pulse")
        await world.steady()
        await asyncio.sleep(60)
        await world.done(await roll_back(world), within=5)
        assert world.builds() == ["1"]


async def test_applying_the_version_that_ran_before_needs_no_pulse_either():
    async with World() as world:
        await get_half_way(world)
        await world.done(await world.apply(instances=4, bounce={"pulse_timeout": "10s"}), within=5)


async def test_a_pause_holds_no_rollback_whether_it_comes_before_or_after():
    async with World() as world:
        await get_half_way(world)
        await world.steer("pause")
        asked = await roll_back(world)
        assert (await world.steer("pause")).app.rollout.state == api.Rollout.STATE_ACTIVE
        await world.done(asked, within=10)


async def test_a_rollback_that_an_earlier_release_left_paused_goes_on():
    async with World() as world:
        await get_half_way(world)
        await roll_back(world)
        await world.kill("bounce")
        rows = world.databases["bounce"].rows
        state = AppState.FromString(rows["app", "web"])
        state.app.rollout.state = api.Rollout.STATE_PAUSED
        rows["app", "web"] = state.SerializeToString()
        world.start("bounce")
        await world.until(lambda: world.builds() == ["1"] * 4, within=10)


async def test_a_rollback_waits_for_no_dependency():
    async with World() as world:
        await world.deploy("db")
        await world.deploy(dependencies=["db"])
        await world.deploy(build="2", dependencies=["db"])
        await world.apply("db", build="2", env={"START": "500"})
        await world.scale(2, "db")
        await world.scale(2)
        await world.done(await roll_back(world), within=5)
        assert world.builds() == ["1", "1"]


@pytest.mark.parametrize("method", ["crossover", "upthendown"])
async def test_the_rejected_version_goes_down_to_the_floor_at_once(method):
    surge = 1 if method == "crossover" else 10
    settings = {
        "instances": 10,
        "sla": {"count": 6},
        "bounce": {"max_surge": surge, "method": method},
    }
    async with World() as world:
        await world.deploy(env=SLOW, **settings)
        await world.deploy(build="2", **settings)
        asked = await roll_back(world)
        await asyncio.sleep(2)
        assert (serving(world, "2"), serving(world, "1")) == (6, 0)
        await world.done(asked, within=45)  # Two waves, where one task at a time would take ten.
        assert world.lowest["web"] == 6


async def test_asking_for_a_rollback_again_goes_no_further_back():
    async with World() as world:
        await world.deploy(build="0")
        good = await world.deploy(env=SLOW)
        await world.deploy(build="2")
        await roll_back(world)
        assert (await world.done(await roll_back(world))).version == good.version


async def test_a_freeze_keeps_a_rollout_from_beginning_but_not_an_app_from_healing():
    async with World() as world:
        await world.deploy(instances=2)
        await freeze(world)
        asked = await world.apply(build="2", instances=2, bounce={"progress_deadline": "10s"})
        world.engine.crash(world.engine.live("web")[0])
        await world.says("web", "no rollout begins under a freeze: tester froze")
        await world.restart("bounce", "sla", down_for=5)
        await asyncio.sleep(300)
        assert world.builds() == ["1", "1"]
        await world.deploy("new-app")  # It replaces nothing.

        await freeze(world, False)
        await world.done(asked, within=5)


async def test_a_rollback_passes_a_freeze_only_when_told_to_and_that_is_on_record():
    async with World() as world:
        await world.deploy(instances=2)
        await world.deploy(build="2", instances=2)
        await world.deploy("api")
        await freeze(world)
        await world.bounce.ReplaceTask(
            api.ReplaceTaskRequest(task_id=(await world.tasks("api"))[0].id)
        )
        await roll_back(world)
        await world.says("web", "`changeover rollback web --despite-freeze` passes it")
        assert serving(world, "2") == 2

        await world.done(await roll_back(world, despite_freeze=True), within=5)
        [event] = await world.events("bounce", "rollout.despite_freeze")
        assert (event.actor, world.lowest["web"]) == ("tester", 2)
        assert not world.engine.kills("api")
        await world.apply(build="3", instances=2)
        await asyncio.sleep(60)
        assert world.builds() == ["1", "1"]


async def test_leave_to_pass_one_freeze_does_not_pass_the_next():
    async with World() as world:
        await world.deploy(env=SLOW)
        await world.deploy(build="2")
        await freeze(world)
        await roll_back(world, despite_freeze=True)
        await freeze(world, False)
        await freeze(world)
        await asyncio.sleep(60)
        assert world.builds() == ["1", "2"]


async def _restart(world):
    await restart(world)


async def _scale_up(world):
    await world.scale(6)


async def _drain_every_task(world):
    world.engine.add_host("spare")
    await world.drain("h1", "h2", "h3")


async def _crash_every_task(world):
    for process in world.engine.live():
        world.engine.crash(process)


async def _replace_every_task(world):
    for task in await world.tasks():
        await world.bounce.ReplaceTask(api.ReplaceTaskRequest(task_id=task.id))


@pytest.mark.parametrize(
    "then", [_restart, _scale_up, _drain_every_task, _crash_every_task, _replace_every_task]
)
@pytest.mark.parametrize("how", ["aborted", "its rollback aborted"])
async def test_a_rejected_version_does_not_start_again(how, then):
    async with World() as world:
        if how == "aborted":
            await get_half_way(world)
            await world.steer("pause")
        else:
            await world.deploy(instances=4, env=SLOW)
            await world.deploy(build="2", instances=4)
            await roll_back(world)
        await world.steer("abort")
        await world.steady()
        before = launched(world, "2")
        await then(world)
        await world.steady()
        assert launched(world, "2") == before
        assert launched(world, "1") > 4


async def test_after_an_abort_the_status_names_what_runs_and_a_restart_ships_the_good_version():
    async with World() as world:
        good = await get_half_way(world)
        await world.steer("abort")
        aborted = await world.steady()
        assert aborted.status.available_by_version == {good.version: 2, aborted.version: 2}
        assert f"{good.version} (2)" in await world.explain("web")

        app = await world.done(await restart(world))
        assert (world.builds(), app.spec.task) == (["1"] * 4, good.spec.task)
        await world.deploy(build="2", env=SLOW, instances=4)  # Applying it is asking for it.


async def test_a_restart_does_not_lift_a_pause():
    async with World() as world:
        await get_half_way(world)
        await world.steer("pause")
        await restart(world)
        await asyncio.sleep(300)
        assert serving(world, "1") == 2


async def test_a_deploy_that_fails_in_mid_rollback_returns_to_the_good_version_not_the_rejected():
    async with World() as world:
        good = await world.deploy(env=SLOW)
        await world.deploy(build="2")
        await roll_back(world)
        await world.apply(build="3", env={"FAULT": "crash"})
        await asyncio.sleep(5)
        assert (await world.steady()).version == good.version
        assert (await failure(world.apply(build="2"))).reason == "ROLLED_BACK_VERSION"


async def test_aborting_a_rollback_to_a_version_that_never_ran_keeps_that_one_out_too():
    async with World() as world:
        await world.deploy()
        untried = await world.apply(build="2", env={"START": "500"})
        await world.deploy(build="1")
        await roll_back(world, version=untried.version, reason="a hunch")
        assert (await world.steer("abort")).app.rollout.reason == "a hunch"
        await world.done(await restart(world))
        assert world.builds() == ["1"]
