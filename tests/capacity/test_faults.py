"""A swap ends the same, whichever call fails and wherever the service dies."""

import asyncio
import itertools
from random import Random

import pytest

from changeover.capacity.cloud import SPOT
from tests.capacity.cloud import WRITES, group_of, set_spot, settled, spot_world
from tests.capacity.steps import no_drains, ready_to_move
from tests.simulation.network import DELIVER_LATE, LOSE_REPLY, LOSE_REQUEST

BOUNCE_WRITES = ("DrainHosts", "UndrainHosts")


async def swap_with_a_fault(step, fault, dies_after):
    """Fail the step-th write: to the cloud, to bounce or to the store. False if there was none."""
    async with spot_world(capacity={"busy_interval": "2s", "interval": "5s"}) as (world, cloud):
        cloud.join_seconds = 3
        await ready_to_move(world, cloud, {"instances": 1}, size=1)
        await set_spot(world, enabled=True)
        steps, crashes = itertools.count(), []
        database = world.databases["capacity"]
        write = database.write

        def strike(seconds):
            async def crash():
                await asyncio.sleep(seconds)
                await world.restart("capacity", down_for=4)

            if next(steps) != step:
                return None
            crashes.append(asyncio.create_task(asyncio.sleep(0) if dies_after is None else crash()))
            return fault

        async def write_or_die(changes):
            if dies_after is not None:
                strike(0.001 * dies_after)
            await write(changes)

        # Each is timed to fall before the call takes effect, or between that and its reply.
        cloud.fault = lambda name, *_: strike(0.03 * (dies_after or 0)) if name in WRITES else None
        world.network.fault = lambda name: (
            strike(0.0007 * (dies_after or 0)) if name in BOUNCE_WRITES else None
        )
        database.write = write_or_die
        await settled(world, SPOT, within=300)
        await no_drains(world)
        await asyncio.gather(*crashes)
        await settled(world, SPOT, within=300)

        assert cloud.instances()[0].id == cloud.launched[0].id
        assert (len(cloud.launched), cloud.sizes()) == (1, (1, 1, 1))
        assert not cloud.instances()[0].is_protected
        assert (world.lowest["web"], len(world.engine.launches("web"))) == (1, 2)
        return bool(crashes)


@pytest.mark.parametrize(
    ("fault", "dies_after"), [(LOSE_REQUEST, None), (LOSE_REPLY, None), (None, 0), (None, 1)]
)
async def test_a_swap_survives_a_fault_at_every_step(fault, dies_after):
    step = 0
    while await swap_with_a_fault(step, fault, dies_after):
        step += 1
    assert step >= 9


async def test_nothing_is_done_that_could_not_be_stored_first():
    async with spot_world() as (world, cloud):
        await ready_to_move(world, cloud, {"instances": 1}, size=1)
        await set_spot(world, enabled=True)
        world.databases["capacity"].is_full, before = True, cloud.writes()
        await asyncio.sleep(30)
        assert cloud.writes() == before
        assert "state cannot be stored" in (await group_of(world)).error
        world.databases["capacity"].is_full = False
        await settled(world, SPOT)


@pytest.mark.parametrize("seed", range(4))
async def test_random_faults_and_changes_of_mind(seed):
    random = Random(seed)
    config = {"swaps": {"max_parallel": 1 + seed % 2}, "advice": {"cool_down": "2m"}}
    async with spot_world(capacity=config, seed=seed) as (world, cloud):
        app = {"instances": 4, "sla": {"count": 3}, "drain": {"delay": "5s"}}
        cloud.launches_first = seed % 4 == 3
        await ready_to_move(world, cloud, app, mixed=seed % 4 > 1)
        await set_spot(world, enabled=True)
        cloud.fault = lambda *_: random.choice([LOSE_REQUEST, LOSE_REPLY, 3, *[None] * 15])
        faults = [LOSE_REQUEST, LOSE_REPLY, DELIVER_LATE, *[None] * 10]
        world.network.fault = lambda name: random.choice(faults) if name in BOUNCE_WRITES else None
        for _ in range(12):
            await asyncio.sleep(random.uniform(0, 60))
            match random.choice(["restart", "restart", "switch", "hint", "market"]):
                case "restart":
                    await world.restart(random.choice(["capacity", "capacity", "bounce"]))
                case "switch":
                    await set_spot(world, enabled=random.random() < 0.5)
                case "hint":
                    cloud.hint(random.choice(cloud.instances()))
                case "market":
                    cloud.has_spot = not cloud.has_spot
        cloud.has_spot = True
        await set_spot(world, enabled=True)
        await settled(world, SPOT)

        assert cloud.markets() == {"spot": 4, "on_demand": 0}
        assert cloud.sizes() == (4, 4, 4)
        assert not any(instance.is_protected for instance in cloud.instances())
        assert world.lowest["web"] >= 3
        await no_drains(world)
