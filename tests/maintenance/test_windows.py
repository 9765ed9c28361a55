"""Windows by the wall clock, and what they and freezes hold at the gate."""

import asyncio
from datetime import datetime, timedelta
from random import Random
from zoneinfo import ZoneInfo

import pytest

from changeover import api
from changeover.client import Code
from changeover.specs.units import HOUR, MINUTE, SECOND, format_time, nanos, timestamp
from changeover.specs.windows import closed_until, ever_overlap, next_span, parse_window
from tests.simulation.world import World, failure

# The world begins on a Friday, at 08:00 UTC.
AT_TEN = {"windows": ["Fri 10:00-11:00 UTC"]}


def at(text):
    return int(datetime.fromisoformat(text).timestamp()) * SECOND


@pytest.mark.parametrize(
    ("window", "now", "opens", "closes"),
    [
        ("Mon-Fri 01:00-05:00 Europe/Berlin", "2027-01-15T08:00Z", "01-18T00:00", "01-18T04:00"),
        ("mon-fri 1:00 - 5:00 Europe/Berlin", "2027-07-16T08:00Z", "07-18T23:00", "07-19T03:00"),
        ("Friday 22:00-04:00 UTC", "2027-01-16T01:00Z", "01-16T01:00", "01-16T04:00"),
        ("Sat, Sun 00:00-24:00 UTC", "2027-01-15T08:00Z", "01-16T00:00", "01-18T00:00"),
        ("Sat-Mon 00:00-24:00 UTC", "2027-01-15T08:00Z", "01-16T00:00", "01-19T00:00"),
        # In Berlin, 02:00 becomes 03:00 on 28 March, and 03:00 becomes 02:00 on 31 October.
        ("01:00-05:00 Europe/Berlin", "2027-03-27T12:00Z", "03-28T00:00", "03-28T03:00"),
        ("01:00-02:30 Europe/Berlin", "2027-03-27T12:00Z", "03-28T00:00", "03-28T01:00"),
        ("02:30-04:00 Europe/Berlin", "2027-03-27T12:00Z", "03-28T01:00", "03-28T02:00"),
        ("Sun 02:10-02:50 Europe/Berlin", "2027-03-21T12:00Z", "04-04T00:10", "04-04T00:50"),
        ("01:00-05:00 Europe/Berlin", "2027-10-30T12:00Z", "10-30T23:00", "10-31T04:00"),
        ("02:10-02:50 Europe/Berlin", "2027-10-31T00:55Z", "11-01T01:10", "11-01T01:50"),
    ],
)
def test_a_window_follows_the_wall_clock(window, now, opens, closes):
    assert [format_time(each)[5:16] for each in next_span([window], at(now))] == [opens, closes]


@pytest.mark.parametrize("zone", ["America/New_York", "Australia/Lord_Howe", "Asia/Kathmandu"])
def test_it_is_open_just_when_a_clock_there_shows_its_hours(zone):
    random = Random(1)
    for _ in range(200):
        now = at("2027-01-01T00:00Z") + random.randrange(365 * 24 * 60) * MINUTE
        shown = datetime.fromtimestamp(now // SECOND, ZoneInfo(zone)).replace(tzinfo=None)
        since_opening = shown - timedelta(hours=18)
        is_open = since_opening.weekday() >= 4 and since_opening.hour < 12
        assert (closed_until([f"Fri-Sun 18:00-06:00 {zone}"], now) is None) == is_open


@pytest.mark.parametrize(
    ("window", "complaint"),
    [
        ("Mon 01:00-05:00", "expected a window such as"),
        ("Mon 01:00-01:00 UTC", "never open"),
        ("Mon 01:00-25:00 UTC", "not a time of day"),
        ("Mo-Fr 01:00-05:00 UTC", "not a day"),
        ("Mon- 01:00-05:00 UTC", "not a day"),
        ("01:00-05:00 Europe/Berln", "did you mean 'Europe/Berlin'"),
        ("01:00-05:00 ../../etc/passwd", "no time zone"),
    ],
)
def test_an_impossible_window_is_refused(window, complaint):
    with pytest.raises(ValueError, match=complaint):
        parse_window(window)


def test_windows_that_meet_only_in_summer_overlap():
    winter = at("2027-01-01T00:00Z")
    assert ever_overlap(["02:00-03:00 Europe/Berlin"], ["00:00-01:00 UTC"], winter)
    assert not ever_overlap(["03:00-04:00 Europe/Berlin"], ["00:00-01:00 UTC"], winter)


async def test_a_rollout_and_a_drain_wait_for_the_window_and_page_no_one():
    async with World() as world:
        await world.deploy(instances=3, sla=AT_TEN)
        await world.deploy("api", instances=3, sla=AT_TEN)
        plan = await world.bounce.PlanDrain(api.PlanDrainRequest(hosts=["h1"]))
        assert plan.forecast.finishes
        assert nanos(plan.forecast.estimate) == pytest.approx(2 * HOUR, abs=MINUTE)

        asked = await world.apply(build="2", instances=3, sla=AT_TEN)
        await world.says("web", "the next opens at 2027-01-15T10:00:00Z")
        assert world.builds() == ["1"] * 3
        await world.drain("h1")
        await asyncio.sleep(7100)
        assert not world.engine.kills("web") + world.engine.kills("api")
        assert not await world.firing()

        await world.done(asked, within=150)
        await world.drained("h1", within=5)


async def test_a_window_holds_no_rollback_no_scale_down_and_no_failing_task():
    async with World() as world:
        await world.deploy(instances=3)
        await world.deploy(build="2", instances=3)
        await world.deploy(build="2", instances=3, sla=AT_TEN)
        await world.done((await world.bounce.RollBackApp(api.RollBackAppRequest(name="web"))).app)
        assert world.builds() == ["1"] * 3

        await world.done(await world.scale(2))
        failing = world.engine.live("web")[0]
        world.engine.set_health(failing, api.Task.HEALTH_FAILING)
        await world.until(lambda: not failing.is_live)


async def freeze(world, seconds=None, **fields):
    until = timestamp(world.now() + seconds * SECOND) if seconds else None
    request = api.SetFreezeRequest(frozen=True, until_time=until, **fields)
    return (await world.sla.SetFreeze(request)).freeze


async def test_one_apps_freeze_holds_it_alone_and_ends_by_itself_across_a_restart():
    async with World() as world:
        await world.deploy()
        await world.deploy("api")
        await freeze(world, 600, app="web")
        asked = await world.apply(build="2")
        await world.deploy("api", build="2")
        await world.restart("sla")
        await world.says("web", "`changeover unfreeze --app web`")
        await asyncio.sleep(560)
        assert world.builds() == ["1"]

        await world.done(asked, within=60)
        assert not (await world.sla.GetFreeze(api.GetFreezeRequest())).app_freezes
        assert await world.events("sla", "sla.unfrozen")


async def test_a_freeze_is_never_shortened_and_bad_ones_are_refused():
    async with World() as world:
        assert (await failure(freeze(world, -1))).code == Code.INVALID_ARGUMENT
        assert (await failure(freeze(world, app="wbe"))).code == Code.NOT_FOUND
        long = await freeze(world, 600)
        assert await freeze(world, 60) == long
        assert not (await freeze(world)).HasField("until_time")
        assert not (await freeze(world, 60)).HasField("until_time")
        await asyncio.sleep(700)
        assert (await world.sla.GetFreeze(api.GetFreezeRequest())).HasField("freeze")


async def test_a_rollback_can_pass_both_freezes_at_once():
    async with World() as world:
        await world.deploy()
        await world.deploy(build="2")
        await freeze(world, app="web")
        await asyncio.sleep(1)
        await freeze(world)
        request = api.RollBackAppRequest(name="web", despite_freeze=True)
        await world.done((await world.bounce.RollBackApp(request)).app)
        assert world.builds() == ["1"]
