import asyncio

import pytest

from changeover import api
from tests.simulation.world import World

FAILING, HEALTHY = api.Task.HEALTH_FAILING, api.Task.HEALTH_HEALTHY
NO_ROOM_TO_RUN_AHEAD = [
    {"bounce": {"max_surge": 0}},
    {"volumes": [{"path": "data", "size": "1MiB"}]},
]


async def deploy_apps(world, count, **fields):
    for app in await asyncio.gather(*(world.apply(f"app{n}", **fields) for n in range(count))):
        await world.done(app)
    return world.engine.live()


def killed(processes):
    return [process.task.id for process in processes if process.signalled_at is not None]


def blind_to_new_tasks(world):
    def never_pass():
        for process in world.engine.live():
            for timer in process.timers if process.env.get("FAULT") != "crash" else ():
                timer.cancel()

    world.engine.observers.append(never_pass)


async def alerts(world, kind):
    return [event for event in await world.events("bounce", kind) if event.app]


async def test_a_blind_checker_is_not_a_mass_failure():
    async with World(hosts=10) as world:
        originals = await deploy_apps(world, 20, instances=2)
        blind_to_new_tasks(world)
        for health in (api.Task.HEALTH_SUSPECT, FAILING):
            for process in originals:
                world.engine.set_health(process, health)
                await asyncio.sleep(0.1)
        await asyncio.sleep(120)

        assert "40 of 40 tasks on cluster main are failing" in await world.explain("app7")
        assert await world.firing() == {"MassFailure", "AppBelowFloor"}
        assert len(await alerts(world, "alert.firing")) == 40
        assert world.metric("sla", "changeover_sla_mass_failures") == 1

        for process in reversed(world.engine.live()):  # The originals are probed last.
            world.engine.set_health(process, HEALTHY)
            await asyncio.sleep(0.5)
        for number in range(20):
            await world.steady(f"app{number}")
        assert world.engine.live() == originals
        await asyncio.sleep(30)
        assert len(await alerts(world, "alert.resolved")) == 40


async def test_tasks_that_really_failed_together_go_once_their_replacements_are_proven():
    async with World() as world:
        originals = await deploy_apps(world, 3, instances=2)
        for process in originals:
            world.engine.set_health(process, FAILING)
        await asyncio.sleep(110)
        assert not killed(originals)
        await world.until(lambda: not any(process.is_live for process in originals))


async def test_losing_sight_of_every_host_for_long_kills_nothing():
    async with World() as world:
        originals = await deploy_apps(world, 2, instances=3, lost_after="10s")
        for reachable in (False, True):
            for host in world.engine.hosts:
                world.engine.set_reachable(host, reachable)
            await asyncio.sleep(300)
        assert world.engine.live() == originals


async def test_the_recovery_outlasts_a_restart_of_the_gate():
    async with World() as world:
        originals = await deploy_apps(world, 3, instances=2, bounce={"max_surge": 0})
        for processes, health in ((originals, FAILING), (originals[1:], HEALTHY)):
            for process in processes:
                world.engine.set_health(process, health)
            await asyncio.sleep(5)
        await world.restart("sla")
        await asyncio.sleep(100)
        assert not killed(originals)
        await world.until(lambda: killed(originals) == [originals[0].task.id], within=30)


async def test_a_minority_of_failing_tasks_is_replaced_as_usual():
    async with World() as world:
        failing = (await deploy_apps(world, 6, instances=2))[:6]
        for process in failing:
            world.engine.set_health(process, FAILING)
        await world.until(lambda: len(killed(failing)) == 6, within=30)
        assert not await world.events("sla", "sla.mass_failure")


@pytest.mark.parametrize("settings", NO_ROOM_TO_RUN_AHEAD)
async def test_a_fix_can_be_deployed_while_the_brake_is_on(settings):
    async with World() as world:
        originals = await deploy_apps(world, 4, instances=3, **settings)
        for process in originals:
            world.engine.set_health(process, FAILING)
        await world.says("app0", "so their checks are in doubt")
        await world.done(await world.apply("app0", "fixed", instances=3, **settings), within=300)
        assert world.builds("app0") == ["fixed"] * 3
        assert len(killed(originals)) == 3


@pytest.mark.parametrize("settings", NO_ROOM_TO_RUN_AHEAD)
@pytest.mark.parametrize("change", [{}, {"env": {"FAULT": "crash"}}, {"resources": {"cpus": 9}}])
async def test_a_deploy_while_the_checks_are_blind_costs_one_task(settings, change):
    async with World() as world:
        originals = await deploy_apps(world, 4, instances=3, **settings)
        blind_to_new_tasks(world)
        for process in originals:
            world.engine.set_health(process, FAILING)
        await world.says("app0", "so their checks are in doubt")
        await world.apply("app0", "2", instances=3, **settings, **change)
        await asyncio.sleep(1800)
        assert len(killed(originals)) == 1


async def test_an_operator_can_replace_a_task_that_the_brake_spares():
    async with World() as world:
        first, *others = await deploy_apps(world, 3, instances=2, bounce={"max_surge": 0})
        for process in (first, *others):
            world.engine.set_health(process, FAILING)
        await world.says(first.task.app, "`changeover replace TASK` overrides")
        await world.bounce.ReplaceTask(api.ReplaceTaskRequest(task_id=first.task.id))
        await world.until(lambda: not first.is_live, within=5)
        assert not killed(others)
