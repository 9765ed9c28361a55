"""Old records, woken up in a world that has moved on."""

import asyncio

from changeover import api
from changeover.backup.safe_restore import call_off_removals
from changeover.runtime.wire import SERVICES
from tests.simulation.world import World


def copied(world):
    return {name: dict(database.rows) for name, database in world.databases.items()}


async def restore(world, stores):
    for name in SERVICES:
        await world.kill(name)
    call_off_removals(stores, "restored", world.now())
    for name in SERVICES:
        world.databases[name].rows = stores[name]
        world.start(name)
    await asyncio.sleep(90)


async def test_a_drain_that_was_called_off_forces_nothing_when_its_deadline_is_found_past():
    async with World(hosts=1) as world:
        await world.deploy(instances=2)
        await world.drain("h1", deadline={"seconds": 60})
        await asyncio.sleep(1)
        backup = copied(world)
        await world.bounce.UndrainHosts(api.UndrainHostsRequest(hosts=["h1"]))
        await asyncio.sleep(120)
        await restore(world, backup)
        assert not world.engine.kills("web")


async def test_a_forced_kill_that_was_called_off_stays_off_and_its_task_returns_to_service():
    async with World() as world:
        await world.deploy(instances=2, drain={"delay": "1m"})
        task = (await world.tasks())[0]
        removal = {"task_id": task.id, "force": {"reason": "a mistake"}}
        request = api.KillTasksRequest(holder="me", apps=[{"app": "web", "removals": [removal]}])
        await world.sla.KillTasks(request)
        await asyncio.sleep(0.01)
        backup = copied(world)
        await world.sla.ReleasePermits(api.ReleasePermitsRequest(task_ids=[task.id]))
        await world.steady()
        killed = len(world.engine.kills("web"))
        await restore(world, backup)
        assert len(world.engine.kills("web")) == killed
        assert not [each for each in await world.tasks() if each.HasField("withdrawal")]


async def test_an_app_that_has_grown_since_is_not_scaled_down_until_someone_unfreezes():
    async with World() as world:
        await world.deploy(instances=2)
        backup = copied(world)
        await world.done(await world.scale(5))
        await restore(world, copied(world) | {"bounce": backup["bounce"]})
        assert len(world.engine.serving("web")) == 5
        await world.says("web", "restore froze all removals")
        await world.sla.SetFreeze(api.SetFreezeRequest(frozen=False))
        await world.until(lambda: len(world.engine.live("web")) == 2)
