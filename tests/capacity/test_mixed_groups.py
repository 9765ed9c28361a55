"""Groups with a mixed-instances policy, whose mix the cloud mends by itself, with no drain."""

import asyncio
from collections import Counter
from dataclasses import replace

import pytest

from changeover import api
from changeover.capacity.cloud import ON_DEMAND, SPOT, Launching
from tests.capacity.cloud import TYPE, ZONES, group_of, set_spot, settled, spot_world
from tests.capacity.steps import ready_to_move, said

either_order = pytest.mark.parametrize("launches_first", [False, True])


def mixed(market, **fields):
    return Launching(market, [TYPE], converts_itself=True, **fields)


def spec_of(cloud):
    return cloud.groups["workers"].spec


def protection(cloud):
    return spec_of(cloud).protects_all, sum(each.is_protected for each in cloud.instances())


@either_order
async def test_there_and_back_every_host_is_drained_and_few_are_launched(launches_first):
    async with spot_world() as (world, cloud):
        cloud.launches_first = launches_first
        await ready_to_move(world, cloud, mixed=True)
        for market, wanted in ((SPOT, 4), (ON_DEMAND, 0)):
            cloud.launched.clear()
            await set_spot(world, enabled=market == SPOT)
            await settled(world, market)
            assert (cloud.markets()["spot"], cloud.sizes()) == (wanted, (4, 4, 4))
            assert len(cloud.launched) <= 4 + launches_first
            assert (protection(cloud), world.lowest["web"]) == ((False, 0), 4)


@either_order
async def test_a_host_that_must_stay_does_not_make_the_cloud_launch_for_ever(launches_first):
    async with spot_world() as (world, cloud):
        cloud.launches_first = launches_first
        await ready_to_move(world, cloud, {"instances": 2}, size=2, mixed=True)
        cloud.set_protected(kept := cloud.instances()[0])
        await set_spot(world, enabled=True)
        await asyncio.sleep(1200)
        assert len(cloud.launched) <= 3
        await said(world, "its owner has protected it")
        await set_spot(world, enabled=False)
        await settled(world, ON_DEMAND)
        assert [each.id for each in cloud.instances() if each.is_protected] == [kept.id]


@either_order
async def test_evening_out_zones_leaves_the_on_demand_base(launches_first):
    async with spot_world() as (world, cloud):
        cloud.launches_first = launches_first
        cloud.add_group(zones=ZONES[:1], launching=mixed(SPOT, on_demand_base=1))
        await world.deploy(instances=4)
        cloud.groups["workers"].spec = replace(spec_of(cloud), zones=ZONES)
        await asyncio.sleep(600)
        assert Counter(each.zone for each in cloud.instances()) == dict.fromkeys(ZONES, 2)
        assert [each.market for each in cloud.launched] == [SPOT] * 2


@either_order
@pytest.mark.parametrize("own_price", [0.05, None])
async def test_the_owners_price_cap_and_split_are_put_back(launches_first, own_price):
    async with spot_world(capacity={"advice": {"max_price": 0.25}}) as (world, cloud):
        cloud.launches_first = launches_first
        own = mixed(api.MARKET_UNSPECIFIED, split=30, max_price=own_price)
        await set_spot(world, dry_run=True)
        cloud.add_group(size=2, launching=own)
        await world.deploy(instances=2)
        await set_spot(world, dry_run=False)
        await settled(world, SPOT)
        assert spec_of(cloud).launching.max_price == 0.25
        await world.restart("capacity")
        await world.until(lambda: group_of(world))
        await set_spot(world, enabled=False)
        await settled(world, ON_DEMAND)
        assert spec_of(cloud).launching.max_price == own_price
        await set_spot(world, enabled=True)
        await settled(world, SPOT)

        await set_spot(world, remove_groups=["workers"])
        await asyncio.sleep(300)
        assert spec_of(cloud).launching == own
        if not launches_first:  # Otherwise the cloud's own launch has let a drain mend the mix.
            await said(world, "stay protected from scale-in")
            await world.bounce.DeleteApp(api.DeleteAppRequest(name="web"))
            await asyncio.sleep(30)
            await cloud.protect("workers", [each.id for each in cloud.instances()], False)
        await world.until(lambda: world.events("capacity", "spot.released"), within=600)
        assert (protection(cloud), cloud.markets()) == ((False, 0), {"spot": 1, "on_demand": 1})
