"""Each task is started once, under the id that was stored for it, however many there are."""

import asyncio

import pytest

from changeover.bounce.reconcile import loop
from changeover.internal.v1.state_pb2 import AppLaunches, Launch
from changeover.offers import launcher
from tests.simulation.network import LOSE_REPLY, LOSE_REQUEST
from tests.simulation.world import World


async def test_launches_that_the_first_release_stored_one_by_one_keep_their_ids():
    async with World() as world:
        world.network.fault = lambda method: LOSE_REQUEST if method == "PlaceTasks" else None
        app, rows = await world.apply(instances=3), world.databases["bounce"].rows
        await world.until(lambda: ("launches", "web") in rows)
        await world.kill("bounce")
        stored = AppLaunches.FromString(rows.pop(("launches", "web")))
        for slot, version in zip(stored.slots, stored.versions, strict=True):
            launch = Launch(task_id=f"web.old{slot}", app="web", version=version, slot=slot)
            rows["launch", launch.task_id] = launch.SerializeToString()
        world.network.fault = lambda method: None
        world.start("bounce")

        await world.done(app)
        launched = sorted(process.task.id for process in world.engine.launches("web"))
        assert launched == ["web.old0", "web.old1", "web.old2"]
        await asyncio.sleep(1)
        assert not [key for key in rows if key[0].startswith("launch")]


@pytest.mark.parametrize("makes_offers", [False, True])
@pytest.mark.parametrize("fault", [None, LOSE_REQUEST, LOSE_REPLY])
async def test_a_large_app_is_launched_in_parts_and_none_twice(fault, makes_offers, monkeypatch):
    monkeypatch.setattr(loop, "_TASKS_PER_PASS", 8)
    monkeypatch.setattr(launcher, "_TASKS_PER_CALL", 3)
    async with World(6, makes_offers=makes_offers) as world:
        faults = [None, fault]
        world.network.fault = lambda method: (
            faults.pop(0) if method == "AcceptOffers" and faults else None
        )
        await world.deploy(instances=20, resources={"cpus": 0.1})
        slots = sorted(process.task.slot for process in world.engine.launches("web"))
        assert slots == list(range(20))
        assert world.network.calls.count("PlaceTasks") >= 3
        assert world.network.calls.count("AcceptOffers") >= 6
