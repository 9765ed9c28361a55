"""Moving a group between markets, one host at a time."""

import asyncio
from collections import Counter
from dataclasses import replace

import pytest

from changeover import api
from changeover.capacity.cloud import ON_DEMAND, SPOT, Launching
from tests.capacity.cloud import TYPE, ZONES, group_of, host_of, set_spot, settled, spot_world
from tests.capacity.steps import ONE_EACH, no_drains, ready_to_move, said, swap_in


@pytest.mark.parametrize("mixed", [False, True])
async def test_moving_to_spot_replaces_each_host_once(mixed):
    async with spot_world() as (world, cloud):
        slow = ONE_EACH | {"drain": {"delay": "35s"}}  # Which outlasts several looks.
        await ready_to_move(world, cloud, slow, mixed=mixed)
        most_draining = 0

        def observe():
            nonlocal most_draining
            drains = world.environments["bounce"].store.load("drain", api.Drain).values()
            count = sum(drain.state == api.Drain.STATE_DRAINING for drain in drains)
            most_draining = max(most_draining, count)

        world.engine.observers.append(observe)
        await set_spot(world, enabled=True)
        group = await settled(world, SPOT)

        assert [instance.market for instance in cloud.launched] == [SPOT] * 4
        assert cloud.markets() == {"spot": 4, "on_demand": 0}
        assert cloud.sizes() == (4, 4, 4)
        assert Counter(instance.zone for instance in cloud.instances()) == dict.fromkeys(ZONES, 2)
        assert not any(instance.is_protected for instance in cloud.instances())
        assert world.lowest["web"] == 4
        assert len(world.engine.launches("web")) == 8
        assert most_draining == 1
        assert (group.cost.price, group.cost.saving) == (0.12, 0.28)
        labels = {"group": "workers", "reason": "market", "outcome": "finished"}
        assert world.metric("capacity", "changeover_capacity_swaps_total", **labels) == 4
        assert world.metric("capacity", "changeover_capacity_spot_instances", group="workers") == 4
        await no_drains(world)


async def test_uneven_zones_are_evened_out_with_a_drain():
    async with spot_world() as (world, cloud):
        cloud.add_group(size=3, market=SPOT, zones=ZONES[:1])
        await world.deploy(instances=3)
        cloud.groups["workers"].spec = replace(cloud.groups["workers"].spec, zones=ZONES)
        await set_spot(world, enabled=True)
        await world.until(lambda: cloud.launched)
        await settled(world, SPOT)
        await asyncio.sleep(120)
        assert [instance.zone for instance in cloud.launched] == [ZONES[1]]
        assert cloud.sizes() == (3, 3, 3)
        assert world.lowest["web"] == 3


async def test_a_zone_with_no_capacity_does_not_set_hosts_going_round():
    async with spot_world() as (world, cloud):
        cloud.full_zones = ["us-east-1c"]
        cloud.add_group(size=3, market=SPOT, zones=[*ZONES, "us-east-1c"])
        before = cloud.instances()
        await set_spot(world, enabled=True)
        await said(world, "in a zone that was not its emptiest")
        await asyncio.sleep(300)
        assert (cloud.instances(), len(cloud.launched)) == (before, 1)


async def test_a_replacement_counts_only_once_it_takes_tasks():
    async with spot_world() as (world, cloud):
        await ready_to_move(world, cloud, {"instances": 1}, size=1)
        add_host, engine = world.engine.add_host, world.engine

        def add_tainted_host(name, **attributes):
            add_host(name, **attributes)
            engine.hosts[name].taints.add(key="no-network", effect="NoSchedule")
            engine.set_reachable(name, True)

        engine.add_host = add_tainted_host
        await set_spot(world, enabled=True)
        await said(world, "is kept from tasks by no-network")
        assert (await group_of(world)).swaps[0].state == api.Swap.STATE_REPLACING
        add_host(host_of(cloud.launched[0]))
        await settled(world, SPOT)


async def test_several_at_a_time_and_back_when_switched_off():
    async with spot_world(capacity={"swaps": {"max_parallel": 2}}) as (world, cloud):
        await ready_to_move(world, cloud)
        await set_spot(world, enabled=True)
        await settled(world, SPOT)
        await set_spot(world, enabled=False)
        await settled(world, ON_DEMAND)

        assert [instance.market for instance in cloud.launched] == [SPOT] * 4 + [ON_DEMAND] * 4
        assert max(call[2] or 0 for call in cloud.calls if call[0] == "resize") == 6
        assert cloud.sizes() == (4, 4, 4)
        assert world.lowest["web"] == 4


async def test_the_on_demand_base_and_the_hosts_that_must_stay_are_kept():
    async with spot_world() as (world, cloud):
        app = {"instances": 1, "volumes": [{"path": "data", "size": "1GiB"}]}
        await ready_to_move(world, cloud, app, size=4)
        [stateful] = world.engine.layout("web")
        protected, drained, _ = (i for i in cloud.instances() if host_of(i) != stateful)
        cloud.set_protected(protected)
        await world.drain(host_of(drained), reason="to look at its disk")
        await set_spot(world, enabled=True)
        await world.until(lambda: world.events("capacity", "spot.swap_finished"))
        await asyncio.sleep(120)
        await said(world, "stays: it holds a volume")
        await said(world, "stays: its owner has protected it")
        await said(world, "stays: an operator has closed it")

        assert cloud.markets() == {"spot": 1, "on_demand": 3}
        assert [i.id for i in cloud.instances() if i.is_protected] == [protected.id]
        assert (await world.drain_of(host_of(drained))).reason == "to look at its disk"

        launching = Launching(ON_DEMAND, [TYPE], converts_itself=True, on_demand_base=2)
        cloud.add_group("mixed", size=3, launching=launching)
        await set_spot(world, add_groups=["mixed"])
        await settled(world, SPOT, "mixed")
        assert cloud.markets("mixed") == {"spot": 1, "on_demand": 2}


async def test_a_host_that_is_given_a_volume_in_mid_swap_is_not_terminated():
    async with spot_world() as (world, cloud):
        await ready_to_move(world, cloud, {"instances": 1}, size=1)
        before, cloud.join_seconds = cloud.instances(), 60
        await set_spot(world, enabled=True)
        await world.until(lambda: cloud.launched)
        await world.deploy("db", instances=1, volumes=[{"path": "data", "size": "1GiB"}])
        await asyncio.sleep(180)
        [event] = await world.events("capacity", "spot.swap_abandoned")
        assert event.message.endswith("it holds a volume")
        assert (cloud.instances(), cloud.sizes()) == (before, (1, 1, 1))


async def test_young_instances_wait_and_swaps_keep_their_distance():
    async with spot_world(capacity={"swaps": {"min_age": "62m", "gap": "2m"}}) as (world, cloud):
        await ready_to_move(world, cloud, {"instances": 1}, size=2)
        await set_spot(world, enabled=True)
        await said(world, "is not 1h2m old yet")
        assert not cloud.launched
        await settled(world, SPOT)
        events = await world.events("capacity")
        _, ended, began, _ = (e.time.seconds for e in events if e.type.startswith("spot.swap_"))
        assert began - ended >= 120


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"joins": False}, "no replacement became a ready host in 2m"),
        ({"ignores_market": True}, "which is not spot"),
    ],
)
async def test_a_useless_replacement_is_taken_away_and_not_tried_again_at_once(fault, reason):
    async with spot_world(capacity={"swaps": {"join_timeout": "2m"}}) as (world, cloud):
        await ready_to_move(world, cloud)
        before = cloud.instances()
        vars(cloud).update(fault)
        await set_spot(world, enabled=True)
        await said(world, reason)
        await asyncio.sleep(120)

        assert len(cloud.launched) == 1
        assert cloud.instances() == before
        assert cloud.sizes() == (4, 4, 4)
        assert len(world.engine.launches("web")) == 4


async def test_a_drain_that_cannot_finish_is_given_up_and_forces_nothing():
    async with spot_world(capacity={"swaps": {"drain_timeout": "2m"}}) as (world, cloud):
        await ready_to_move(world, cloud)
        before = cloud.instances()
        for number, instance in enumerate(before):  # With no SLA record, so they may never go.
            world.engine.adopt(f"job-{number}", "jobs", host_of(instance))
        await set_spot(world, enabled=True)
        await said(world, "to drain: jobs")
        await said(world, "its drain did not finish in 2m")
        await no_drains(world)

        assert cloud.instances() == before
        assert cloud.sizes() == (4, 4, 4)
        assert len(world.engine.live("jobs")) == 4
        assert world.lowest["web"] == 4


async def test_other_schedulers_apps_can_be_given_a_policy():
    async with spot_world(capacity={"swaps": {"fallback_percentage": 0}}) as (world, cloud):
        await ready_to_move(world, cloud, {"instances": 1}, size=1)
        world.engine.adopt("job", "jobs", host_of(cloud.instances()[0]))
        await set_spot(world, enabled=True)
        await settled(world, SPOT, within=300)
        assert len(world.engine.kills("jobs")) == 1


@pytest.mark.parametrize("insists", [False, True])
async def test_a_swap_asks_for_protected_pods_to_be_evicted_only_if_it_is_told_to(insists):
    async with spot_world(capacity={"swaps": {"evict_protected": insists}}) as (world, cloud):
        await ready_to_move(world, cloud, {"instances": 1}, size=1)
        world.engine.adopt("job", "jobs", host_of(cloud.instances()[0]))  # It holds the drain.
        await set_spot(world, enabled=True)
        await said(world, "to drain: jobs")
        [drain] = (await world.bounce.ListDrains(api.ListDrainsRequest())).drains
        assert drain.evict_protected == insists


@pytest.mark.parametrize(
    ("change", "sizes"),
    [
        ({"desired": 7, "max_size": 9}, (2, 7, 9)),
        ({"desired": 2}, (2, 2, 4)),
        ({"max_size": 8}, (2, 4, 8)),
        ({"min_size": 5}, (5, 5, 5)),
    ],
)
async def test_sizes_that_the_owner_sets_during_a_swap_are_the_ones_kept(change, sizes):
    async with spot_world() as (world, cloud):
        await ready_to_move(world, cloud, {"instances": 4}, min_size=2)
        await set_spot(world, enabled=True)
        await world.until(lambda: cloud.launched)
        cloud.change(**change)
        await settled(world, SPOT)

        assert cloud.sizes() == sizes
        assert cloud.markets() == {"spot": sizes[1], "on_demand": 0}
        assert world.lowest["web"] == 4


@pytest.mark.parametrize("state", [api.Swap.STATE_REPLACING, api.Swap.STATE_DRAINING])
async def test_a_group_that_is_removed_in_mid_swap_is_put_back(state):
    async with spot_world() as (world, cloud):
        await ready_to_move(world, cloud, ONE_EACH | {"env": {"START": "30"}})
        before, spec = cloud.instances(), cloud.groups["workers"].spec
        await set_spot(world, enabled=True)
        await world.until(lambda: cloud.launched)
        await swap_in(world, state)
        await set_spot(world, remove_groups=["workers"])
        await world.restart("capacity")
        await world.until(lambda: world.events("capacity", "spot.released"), 600)

        assert cloud.instances() == before
        after = cloud.groups["workers"].spec
        assert after == replace(spec, launching=after.launching, rebalances_zones=True)
        assert world.lowest["web"] == 4
        await no_drains(world)
        calls = len(cloud.calls)
        await asyncio.sleep(120)
        assert [call for call in cloud.calls[calls:] if call != ("receive",)] == []


async def test_a_drain_that_an_operator_takes_over_is_theirs():
    async with spot_world() as (world, cloud):
        await ready_to_move(world, cloud, {"instances": 1, "env": {"START": "30"}}, size=1)
        await set_spot(world, enabled=True)
        swap = await swap_in(world, api.Swap.STATE_DRAINING)
        await world.says(swap.host, "draining")
        await world.drain(swap.host, reason="keep it for a look")
        await said(world, "an operator has taken over")
        await asyncio.sleep(120)

        assert swap.instance_id in [instance.id for instance in cloud.instances()]
        drain = await world.drain_of(swap.host)
        assert (drain.state, drain.reason) == (api.Drain.STATE_DRAINED, "keep it for a look")
        await world.bounce.UndrainHosts(api.UndrainHostsRequest(hosts=[swap.host]))
        await settled(world, SPOT)
        assert world.lowest["web"] == 1


async def test_a_termination_that_does_not_show_at_once_is_not_sent_again():
    async with spot_world() as (world, cloud):
        await ready_to_move(world, cloud, {"instances": 1}, size=2, min_size=0)
        cloud.stale_seconds = 15
        await set_spot(world, enabled=True)
        await settled(world, SPOT)
        assert [call[0] for call in cloud.calls].count("terminate") == 2
        assert cloud.sizes() == (0, 2, 2)
