"""Deleting an app with data can be taken back for as long as the data is kept."""

import asyncio

from changeover import api
from changeover.runtime.errors import Code
from tests.simulation.world import World, app_spec, failure

DB = {"instances": 2, "volumes": [{"path": "data", "size": "1GiB"}]}
BRIEF = {"offers": {"reservation_grace": "2m"}}


async def delete(world):
    return (await world.bounce.DeleteApp(api.DeleteAppRequest(name="db"))).app


async def undelete(world, **fields):
    return (await world.bounce.UndeleteApp(api.UndeleteAppRequest(name="db", **fields))).app


def data(world):
    return {process.task.slot: process.task.reservation_id for process in world.engine.live("db")}


async def test_an_undeleted_app_returns_to_its_data_and_keeps_it():
    async with World(**BRIEF) as world:
        first, before = await world.deploy("db", **DB), data(world)
        await world.done(await delete(world))
        await world.restart("bounce", "offers", down_for=30)
        again = await world.done(await world.until(lambda: undelete(world, request_id="oops")))
        assert (again.uid, again.version, data(world)) == (first.uid, first.version, before)
        assert (await undelete(world, request_id="oops")).uid == first.uid

        await asyncio.sleep(300)
        assert not await world.events("offers", "reservation.destroyed")
        assert (await failure(undelete(world))).code == Code.ALREADY_EXISTS


async def test_a_deletion_is_called_off_while_tasks_are_still_draining():
    async with World() as world:
        await world.deploy("db", drain={"delay": "1m"}, **DB)
        await delete(world)
        await asyncio.sleep(5)
        await world.done(await undelete(world), within=5)
        assert (len(world.engine.launches("db")), world.engine.kills("db")) == (2, [])


async def test_it_is_too_late_once_the_grace_period_is_over():
    async with World(**BRIEF) as world:
        await world.deploy("db", **DB)
        await world.done(await delete(world))
        await asyncio.sleep(121)
        assert (await failure(undelete(world))).code == Code.NOT_FOUND
        assert not any(kind == "deleted_app" for kind, _ in world.databases["bounce"].rows)


async def test_applying_the_file_again_warns_and_the_old_data_can_still_be_had():
    async with World() as world:
        first, before = await world.deploy("db", **DB), data(world)
        await world.done(await delete(world))
        applied = await world.bounce.ApplyApp(api.ApplyAppRequest(spec=app_spec("db", **DB)))
        [warning] = applied.warnings
        assert f"`changeover undelete db --uid {first.uid}`" in warning
        await world.done(applied.app)
        assert (await failure(undelete(world, uid=first.uid))).code == Code.ALREADY_EXISTS

        await world.done(await delete(world))
        assert first.uid in (await failure(undelete(world))).message
        await world.done(await undelete(world, uid=first.uid))
        assert data(world) == before
