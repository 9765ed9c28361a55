"""A one-off task runs once, apart from its app's tasks, whatever happens meanwhile."""

import asyncio

import pytest

from changeover import api
from changeover.runtime.wire import SERVICES
from changeover.specs.units import MINUTE, duration
from tests.canaries.story import builds, holding, outcome, settings
from tests.simulation.world import World, app_spec, failure

ONE_OFF = "web.one-off"


def before(seconds=30, status=0, **more):
    return {"before_rollout": {"command": f"sleep {seconds}; exit {status}", **more}}


def runs(world):
    return [process.env["BUILD"] for process in world.engine.launches(ONE_OFF)]


async def start(world, command="sleep 60; exit 3", **fields):
    request = api.StartOneOffRequest(name="web", command=command, **fields)
    one_off = (await world.one_offs.StartOneOff(request)).one_off
    await world.until(lambda: world.engine.live(ONE_OFF))
    return one_off


async def ended(world, one_off, within=300):
    async def has_ended():
        found = (await world.one_offs.GetOneOff(api.GetOneOffRequest(id=one_off.id))).one_off
        return found.HasField("end_time") and found

    return await world.until(has_ended, within)


async def test_it_runs_once_for_each_version_before_any_of_its_tasks_and_before_a_canary():
    async with World() as world:
        first = await world.apply(**settings(), **before())
        await asyncio.sleep(25)
        assert (runs(world), builds(world)) == (["1"], {})
        assert "changeover logs web.one-off." in await world.explain("web")
        await world.done(first)
        await world.apply(build="2", **settings(), **before())
        await asyncio.sleep(25)
        world.engine.crash(world.engine.live("web")[0])
        await asyncio.sleep(4)
        assert builds(world) == {"1": 4}
        await holding(world)
        await world.bounce.RollBackApp(api.RollBackAppRequest(name="web"))
        await world.done((await world.bounce.RestartApp(api.RestartAppRequest(name="web"))).app)
        await world.done(await world.apply(build="2", allow_rolled_back=True, **before()))
        assert runs(world) == ["1", "2"]


@pytest.mark.parametrize(
    ("command", "says"),
    [(before(status=3), "exited with status 3"), (before(600, timeout="1m"), "timed out after 1m")],
)
async def test_a_failure_or_a_timeout_stops_the_rollout(command, says):
    async with World() as world:
        await world.deploy()
        await world.apply(build="2", **command)
        kind, message = await outcome(world)
        assert (kind, says in message) == ("FAILED", True)
        assert len(world.engine.launches("web")) == 1
        assert not world.engine.live(ONE_OFF)
        assert await world.firing() == {"DeployFailed"}


async def test_a_first_deploy_that_failed_starts_nothing_until_it_is_tried_again():
    async with World() as world:
        await world.apply(**before(status=1))
        assert (await outcome(world))[0] == "FAILED"
        await world.scale(2)
        assert (await outcome(world))[0] == "BLOCKED"
        assert not world.engine.launches("web")
        await world.done(await world.apply(**before()))


async def test_a_long_one_is_no_lack_of_progress():
    async with World() as world:
        asked = await world.apply(**before(3000, timeout="1h"))
        await asyncio.sleep(2900)
        assert not await world.firing()
        await world.done(asked, within=200)


@pytest.mark.parametrize("service", SERVICES[:4])
@pytest.mark.parametrize("after", [0, 0.002, 0.004, 0.008, 10])
async def test_a_restart_neither_repeats_it_nor_loses_its_result(service, after):
    async with World() as world:
        asked = await world.apply(**before())
        await asyncio.sleep(after)
        await world.restart(service, down_for=40)
        await world.done(asked)
        assert runs(world) == ["1"]


async def test_a_newer_version_waits_for_the_one_that_is_running_and_a_freeze_holds_both():
    async with World() as world:
        await world.deploy()
        await world.sla.SetFreeze(api.SetFreezeRequest(frozen=True, reason="the sale"))
        await world.apply(build="2", **before(status=1))
        await asyncio.sleep(60)
        assert not runs(world)
        await world.sla.SetFreeze(api.SetFreezeRequest(frozen=False))
        await world.until(lambda: runs(world))
        asked = await world.apply(build="3", **before())
        await asyncio.sleep(20)
        assert runs(world) == ["2"]
        await world.done(asked)
        assert (runs(world), world.engine.kills(ONE_OFF)) == (["2", "3"], [])


async def test_a_plan_knows_whether_there_is_room_for_it():
    async with World({"h1": {"cpus": 2}}) as world:
        for instances, fits in ((2, False), (1, True)):
            fields = {"instances": instances, "resources": {"cpus": 1}, "sla": {"count": 1}}
            await world.deploy(**fields)
            spec = app_spec(build=str(fits), **fields, **before(timeout="1m"))
            forecast = (await world.bounce.PlanApp(api.PlanAppRequest(spec=spec))).forecast
            await world.bounce.ApplyApp(api.ApplyAppRequest(spec=spec))
            assert forecast.finishes == ((await outcome(world))[0] == "SUCCEEDED") == fits


async def test_one_by_hand_is_none_of_the_apps_tasks_and_a_repeated_request_runs_nothing():
    async with World() as world:
        await world.deploy(volumes=[{"path": "data", "size": "1MiB"}])
        one_off = await start(world, request_id="once")
        assert (await start(world, request_id="once")).id == one_off.id
        assert (await world.steady()).status.available == len(await world.tasks("web")) == 1
        assert (await ended(world, one_off)).exit_status == 3
        task = (await world.cluster.GetTask(api.GetTaskRequest(task_id=one_off.task_id))).task
        assert (task.exit_status, task.ports, runs(world)) == (3, [], ["1"])
        assert not await world.firing()


@pytest.mark.parametrize("deadline", [None, duration(MINUTE // 6)])
async def test_a_drain_waits_for_it_until_the_drains_deadline(deadline):
    async with World() as world:
        await world.deploy()
        one_off = await start(world)
        host = world.engine.live(ONE_OFF)[0].task.host
        terms = {"deadline": deadline, "fallback_policy": {"percentage": 0}}
        plan = await world.bounce.PlanDrain(api.PlanDrainRequest(hosts=[host], **terms))
        assert plan.forecast.finishes
        await world.drain(host, **terms)
        await world.says(host, "waiting for the one-off task")
        await world.drained(host)
        says = "was stopped by force" if deadline else "exited with status 3"
        assert (await ended(world, one_off)).message == says


@pytest.mark.parametrize(
    ("what", "says"),
    [
        ("cancel", "was cancelled by tester"),
        ("delete", "its app was deleted"),
        ("unreachable", "timed out after 2m; its host is unreachable"),
        ("removed", "ended with no exit status"),
    ],
)
async def test_one_that_is_cut_short_fails_and_is_not_run_again(what, says):
    async with World() as world:
        await world.deploy()
        one_off = await start(world, "sleep 600; exit 0", timeout=duration(2 * MINUTE))
        host = world.engine.live(ONE_OFF)[0].task.host
        if what == "cancel":
            await world.one_offs.CancelOneOff(api.CancelOneOffRequest(id=one_off.id))
        elif what == "delete":
            await world.bounce.DeleteApp(api.DeleteAppRequest(name="web"))
        elif what == "unreachable":
            world.engine.set_reachable(host, False)
        else:
            world.engine.remove_host(host)
        found = await ended(world, one_off)
        assert (found.state, says in found.message) == (found.STATE_FAILED, True)
        assert runs(world) == ["1"]
        assert what == "unreachable" or not world.engine.live(ONE_OFF)


async def test_a_cancellation_that_cannot_be_stored_stops_nothing_until_it_is():
    async with World() as world:
        await world.deploy()
        one_off = await start(world, "sleep 600; exit 0")
        await asyncio.sleep(5)
        world.databases["bounce"].is_full = True
        await failure(world.one_offs.CancelOneOff(api.CancelOneOffRequest(id=one_off.id)))
        await asyncio.sleep(10)
        assert world.engine.live(ONE_OFF)
        world.databases["bounce"].is_full = False
        assert "was cancelled" in (await ended(world, one_off)).message


async def test_a_launch_that_was_turned_away_is_made_again():
    async with World() as world:
        world.engine.turns_away = True
        asked = await world.apply(**before())
        await asyncio.sleep(10)
        world.engine.turns_away = False
        await world.done(asked)
        assert runs(world) == ["1"]
