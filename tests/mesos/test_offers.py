"""Asking for offers, waiting for the right ones, and giving them back."""

import asyncio
from collections import Counter

import pytest

from tests.mesos.world import MesosWorld


def layout(world):
    return sorted(Counter(task.agent.hostname for task in world.live()).values())


@pytest.mark.parametrize("offers", [{}, {"hold_forever": True}])
@pytest.mark.parametrize("used_up", [0, 1, 2])
async def test_six_tasks_are_spread_whatever_offers_were_left_over(used_up, offers):
    async with MesosWorld(3, offers=offers) as world:
        await asyncio.sleep(20)
        if used_up:
            await world.deploy("other", instances=used_up)
        await world.deploy(instances=6)
        assert layout(world) == [2, 2, 2]
        await world.deploy(build="2", instances=6)
        assert layout(world) == [2, 2, 2]


async def test_room_that_is_never_offered_holds_a_launch_up_only_briefly():
    world = MesosWorld(3)
    offer = world.mesos._offer
    world.mesos._offer = lambda to, agent: offer(to, agent) if agent.hostname == "a1" else None
    async with world:
        await world.done(await world.apply(instances=6), within=15)
        assert layout(world) == [6]


async def test_a_wait_for_room_that_mesos_withholds_points_to_the_quota():
    world = MesosWorld(3)
    world.mesos._offer = lambda *_: None
    async with world:
        await world.apply()
        await world.says("web", "check the role's quota")


async def test_no_offer_is_held_ten_seconds_after_the_work_is_done():
    async with MesosWorld(3) as world:
        await world.until(lambda: world.mesos.offers)
        await asyncio.sleep(9)
        assert not world.mesos.offers
        await world.deploy()
        for _ in range(12):
            await asyncio.sleep(10)
            assert not world.mesos.offers
