"""Notices, hints, and spot that cannot be had."""

import asyncio
import json

import pytest

from changeover import api
from changeover.capacity.aws.eventbridge import Notice, read_notice
from changeover.capacity.cloud import ON_DEMAND, SPOT
from changeover.specs.units import MINUTE, SECOND, nanos
from tests.capacity.cloud import (
    HINT,
    INTERRUPTION,
    ZONES,
    event,
    group_of,
    host_of,
    set_spot,
    settled,
    spot_world,
)
from tests.capacity.steps import no_drains, said
from tests.simulation.network import LOSE_REQUEST

SLOW = {"instances": 1, "env": {"START": "40"}, "drain": {"delay": "20s"}, "kill_grace": "5s"}


async def one_on_spot(world, cloud, app=SLOW):
    """One task on a spot host, and a spare host."""
    cloud.add_group(size=1, market=SPOT)
    await world.deploy(**app)
    world.engine.add_host("spare")
    await set_spot(world, enabled=True)
    await settled(world, SPOT)
    return cloud.instances()[0], world.engine.live("web")[0]


def messages(world, kind):
    return world.metric("capacity", "changeover_capacity_messages_total", kind=kind)


@pytest.mark.parametrize("cloud_hangs", [False, True])
async def test_a_notice_starts_the_replacement_at_once(cloud_hangs):
    async with spot_world() as (world, cloud):
        instance, old = await one_on_spot(world, cloud)
        cloud.fault = lambda name, *_: 50 if cloud_hangs and name == "describe" else None
        cloud.interrupt(instance)
        await world.until(lambda: world.engine.live("web", "spare"), within=1)
        await world.until(lambda: not old.is_live, within=70)
        cloud.fault = lambda *_: None
        await world.until(lambda: world.events("capacity", "spot.swap_finished"))
        await settled(world, SPOT)

        assert world.lowest["web"] == 1
        assert (len(cloud.launched), cloud.sizes()) == (1, (1, 1, 1))
        await no_drains(world)


async def test_the_old_task_leaves_in_time_if_its_replacement_is_never_healthy():
    async with spot_world() as (world, cloud):
        instance, old = await one_on_spot(world, cloud)
        cloud.joins = False
        world.engine.cursed_hosts.add("spare")
        noticed = world.now()
        cloud.send(event(INTERRUPTION, instance.id, noticed))
        await asyncio.sleep(30)
        await world.restart("capacity", "bounce")
        await world.until(lambda: not old.is_live, within=90)

        task = (await world.cluster.GetTask(api.GetTaskRequest(task_id=old.task.id))).task
        assert (nanos(task.withdrawal.time) - noticed) / SECOND == pytest.approx(95, abs=1)
        assert (nanos(task.kill_time) - noticed) / SECOND == pytest.approx(115, abs=1)


async def test_a_host_that_is_taken_before_it_is_empty_is_replaced_once():
    async with spot_world() as (world, cloud):
        instance, _ = await one_on_spot(world, cloud, SLOW | {"drain": {"delay": "10m"}})
        cloud.interrupt(instance)
        await world.until(lambda: world.events("capacity", "spot.swap_finished"), 300)
        await asyncio.sleep(120)
        assert (len(cloud.launched), cloud.sizes()) == (1, (1, 1, 1))
        await no_drains(world)


async def test_an_operators_drain_gets_the_deadline_and_stays_theirs():
    async with spot_world() as (world, cloud):
        instance, _ = await one_on_spot(world, cloud)
        await world.drain(host_of(instance), reason="kernel", deadline={"seconds": 110})
        cloud.interrupt(instance)
        noticed = world.now()
        await asyncio.sleep(240)
        drain = await world.drain_of(host_of(instance))
        assert drain.reason == "kernel"
        assert (nanos(drain.deadline_time) - noticed) / SECOND == pytest.approx(95, abs=1)


async def test_duplicate_late_foreign_and_broken_messages_are_harmless():
    async with spot_world() as (world, cloud):
        instance, _ = await one_on_spot(world, cloud)
        now = world.now()
        for body in (
            event(INTERRUPTION, instance.id, now - 3 * MINUTE),
            event(HINT, instance.id, now - 21 * MINUTE),
            event(INTERRUPTION, "i-0f0f0f", now),
            event("EC2 Instance State-change Notification", instance.id, now),
            "<html>",
        ):
            cloud.send(body)
        await asyncio.sleep(30)
        assert (cloud.queue, cloud.launched) == ({}, [])
        assert await world.drain_of(host_of(instance)) == api.Drain()
        assert [messages(world, kind) for kind in ("late", "other", "malformed")] == [2, 1, 1]

        cloud.fault = lambda name, *_: LOSE_REQUEST if name == "acknowledge" else None
        cloud.interrupt(instance)
        await asyncio.sleep(25)
        deadline = (await world.drain_of(host_of(instance))).deadline_time
        cloud.hint(instance)
        cloud.interrupt(instance)
        await asyncio.sleep(15)
        assert (await world.drain_of(host_of(instance))).deadline_time == deadline
        cloud.fault = lambda *_: None
        await asyncio.sleep(200)
        assert messages(world, "duplicate") >= 3
        assert (len(cloud.launched), cloud.sizes(), cloud.queue) == (1, (1, 1, 1), {})
        assert len(await world.events("capacity", "spot.interrupted")) == 1


async def test_a_hint_replaces_the_host_inside_every_sla():
    async with spot_world() as (world, cloud):
        instance, _ = await one_on_spot(world, cloud)
        cloud.hint(instance)
        await world.until(lambda: cloud.launched, within=5)
        assert (await world.drain_of(host_of(instance))).state == api.Drain.STATE_SCHEDULED
        await world.until(lambda: world.events("capacity", "spot.swap_finished"), 300)
        await settled(world, SPOT)
        assert (len(cloud.launched), cloud.sizes(), world.lowest["web"]) == (1, (1, 1, 1), 1)
        assert not [e for e in await world.events("sla") if "force" in e.type]


@pytest.mark.parametrize("min_age", ["0s", "2h"])
async def test_a_host_whose_hint_came_to_nothing_is_reopened(min_age):
    config = {"notices": {"hint_timeout": "2m"}, "swaps": {"min_age": min_age}}
    async with spot_world(capacity=config) as (world, cloud):
        instance, old = await one_on_spot(world, cloud)
        cloud.has_spot = min_age == "2h"  # Either way, no replacement comes.
        cloud.hint(instance)
        await asyncio.sleep(110)
        assert (await world.drain_of(host_of(instance))).state == api.Drain.STATE_SCHEDULED
        await asyncio.sleep(30)

        assert not (await world.drain_of(host_of(instance))).host
        assert (cloud.instances(), cloud.launched, cloud.sizes()) == ([instance], [], (1, 1, 1))
        assert old.is_serving


async def test_shortage_fallback_and_return():
    config = {"advice": {"cool_down": "15m"}, "interval": "2m"}
    async with spot_world(capacity=config) as (world, cloud):
        cloud.add_group(market=SPOT)
        await world.deploy(instances=4, sla={"count": 3})
        await set_spot(world, enabled=True)
        await settled(world, SPOT)
        cloud.has_spot = False
        first, second, *survivors = cloud.instances()
        cloud.interrupt(first)
        cloud.interrupt(second)
        await said(world, "no Spot capacity available")

        group = await settled(world, ON_DEMAND, within=300)
        assert "2 spot instances could not be had in 3m: There is no Spot" in group.advice_reason
        stand_ins = cloud.launched.copy()
        await asyncio.sleep(26 * 60)
        assert len(await world.events("capacity", "spot.fell_back")) == 2  # It did try again.
        assert [i.id for i in cloud.instances()] == [i.id for i in (*survivors, *stand_ins)]
        assert cloud.markets() == {"spot": 2, "on_demand": 2}

        cloud.has_spot = True
        until = nanos((await group_of(world)).cool_down_end_time)
        await settled(world, SPOT)
        assert [instance.market for instance in cloud.launched] == [ON_DEMAND] * 2 + [SPOT] * 2
        assert cloud.launched[2].launch_time >= until > 0
        assert (cloud.sizes(), world.lowest["web"]) == ((4, 4, 4), 4)


def test_a_notice_is_read_directly_or_through_a_topic():
    body = event(INTERRUPTION, "i-0abc", 1_700_000_000 * SECOND)
    wrapped = json.dumps({"Type": "Notification", "Message": body})
    assert read_notice(body) == read_notice(wrapped) == Notice("i-0abc", True, 17 * 10**17)
    assert read_notice(body.replace("aws.ec2", "someone.else")) is None


@pytest.mark.parametrize(
    "change",
    [
        {"time": None},
        {"time": "2030-01-01T00:00:00"},
        {"detail": []},
        {"detail": {"instance-id": 1}},
    ],
)
def test_a_malformed_notice_is_refused(change):
    with pytest.raises(ValueError, match=r"zone|instance|isoformat"):
        read_notice(json.dumps(json.loads(event(HINT, "i-0abc", 0)) | change))


async def test_notices_about_unknown_instances_are_looked_up_together_and_wake_only_their_group():
    names = [f"g{number}" for number in range(5)]
    async with spot_world(capacity={"groups": names, "interval": "1h"}) as (world, cloud):
        for name in names:
            cloud.add_group(name, size=1, market=SPOT, zones=ZONES[:1])
        await set_spot(world, enabled=True)
        await asyncio.sleep(60)
        cloud.calls.clear()
        for number in range(60):
            cloud.send(event(HINT, f"i-{0xFFF000 + number:017x}", world.now()))
            await asyncio.sleep(1)
        made = [call[0] for call in cloud.calls]
        assert (made.count("describe"), made.count("groups_of") <= 13) == (0, True)

        cloud.change("g3", desired=2, max_size=2)
        await asyncio.sleep(40)
        cloud.fault = lambda name, *_: LOSE_REQUEST if name == "groups_of" else None
        cloud.interrupt(new := cloud.launched[0])
        await asyncio.sleep(3)
        cloud.fault = lambda *_: None
        await world.drained(host_of(new), within=15)
        assert {call[1] for call in cloud.calls if call[0] == "describe"} == {"g3"}
