"""The day of availability that TimelineService keeps for each app."""

import asyncio
from itertools import pairwise
from random import Random

from changeover import api
from changeover.bounce.timeline.thinning import MOST_POINTS, Point, thinned
from changeover.runtime.errors import Code
from changeover.specs.units import DAY, MILLISECOND, SECOND, nanos, timestamp
from tests.guard.manifests import deployment
from tests.guard.world import GuardWorld
from tests.simulation.world import World, failure

Mark = api.TimelineMark


async def timeline(world, app="web", since=0):
    request = api.GetTimelineRequest(app=app, start_time=timestamp(since))
    return await world.timelines.GetTimeline(request)


def stored(world, kind):
    return world.databases["bounce"].read(f"timeline_{kind}")


async def blink(world, seconds=0.01):
    """One task is out of service for that long."""
    process = world.engine.live("web")[0]
    world.engine.set_health(process, api.Task.HEALTH_SUSPECT)
    await asyncio.sleep(seconds)
    world.engine.set_health(process, api.Task.HEALTH_HEALTHY)
    await asyncio.sleep(seconds)


async def test_a_bounce_shows_one_version_giving_way_to_the_next_above_the_floor():
    async with World() as world:
        fields = {"instances": 6, "sla": {"count": 5}, "bounce": {"max_surge": 0}}
        old = await world.deploy(**fields)
        began = world.now()
        new = await world.done(await world.apply(build="2", **fields))
        points = (await timeline(world, since=began)).points

        assert points[0].available_by_version == {old.version: 6}
        assert points[-1].available_by_version == {new.version: 6}
        assert any(len(point.available_by_version) == 2 for point in points)
        assert min(point.available for point in points) == world.lowest["web"] == 5
        for point in points:
            assert sum(point.available_by_version.values()) == point.available
            assert (point.floor, point.size, point.follows_gap) == (5, 6, False)


async def test_a_task_counts_from_the_moment_that_it_reaches_min_uptime():
    async with World() as world:
        await world.deploy(instances=1, sla={"min_uptime": "30s"})
        [task], point = await world.tasks(), (await timeline(world)).points[-1]
        assert point.available == 1
        assert 0 < nanos(point.time) - nanos(task.healthy_time) - 30 * SECOND < 10 * MILLISECOND


async def test_a_dip_of_a_hundredth_of_a_second_is_kept():
    async with World() as world:
        await world.deploy(instances=3)
        began = world.now()
        await blink(world)
        _, dip, after = (await timeline(world, since=began)).points
        assert (dip.available, dip.floor, after.available) == (2, 3, 3)
        assert nanos(after.time) - nanos(dip.time) < 20 * MILLISECOND


async def test_deploys_rollbacks_drains_and_alerts_are_marked_on_the_apps_that_they_touch():
    async with World() as world:
        await world.deploy("web", instances=3)
        await world.deploy("other", instances=1)
        await world.deploy("web", build="2", instances=3)
        await world.done((await world.bounce.RollBackApp(api.RollBackAppRequest(name="web"))).app)
        [elsewhere] = await world.tasks("other")
        host = next(each.host for each in await world.tasks("web") if each.host != elsewhere.host)
        await world.drain(host, reason="new disks")
        await world.drained(host)
        await world.bounce.ReportDeployFailure(
            api.ReportDeployFailureRequest(name="web", message="a bad file")
        )
        await world.until(world.firing)

        marks = (await timeline(world)).marks
        kinds = [Mark.KIND_DEPLOY, Mark.KIND_DEPLOY, Mark.KIND_ROLLBACK, Mark.KIND_DRAIN]
        assert [mark.kind for mark in marks] == [*kinds, Mark.KIND_ALERT]
        assert marks[3].message == f"{host} is draining: new disks"
        assert [mark.kind for mark in (await timeline(world, "other")).marks] == [Mark.KIND_DEPLOY]


async def test_it_survives_a_restart_and_says_where_nothing_was_seen():
    async with World() as world:
        await world.deploy(instances=3)
        await blink(world)
        await asyncio.sleep(3)
        before = await timeline(world)
        for number, service in enumerate(("bounce", "cluster"), 1):
            await world.restart(service, down_for=5)
            await asyncio.sleep(5)
            after = await timeline(world)
            assert after.marks == before.marks
            assert after.points[:-number] == before.points[:]
            assert (after.points[-1].follows_gap, after.points[-1].available) == (True, 3)


async def test_a_flapping_app_stays_within_bounds_and_keeps_its_one_deep_dip():
    async with World() as world:
        await world.deploy(instances=3)
        await asyncio.sleep(60)
        began = world.now()
        for health in (api.Task.HEALTH_SUSPECT, api.Task.HEALTH_HEALTHY):
            for process in world.engine.live("web"):
                world.engine.set_health(process, health)
            await asyncio.sleep(0.01)
        for _ in range(MOST_POINTS):
            await blink(world, 0.1)
        await asyncio.sleep(3)

        assert len((await timeline(world)).points) == len(stored(world, "point")) <= MOST_POINTS
        assert min(point.available for point in (await timeline(world, since=began)).points) == 0


async def test_what_is_older_than_a_day_goes_but_for_the_point_still_in_force():
    async with World() as world:
        await world.deploy(instances=3)
        await blink(world)
        await asyncio.sleep(3)
        now = world.now
        for name in ("engine", "bounce", "sla", "offers", "capacity", "cluster"):
            await world.kill(name)
        world.now = lambda: now() + DAY + SECOND
        for name in ("cluster", "offers", "sla", "bounce", "engine"):
            world.start(name)
        await asyncio.sleep(5)

        found = await timeline(world)
        assert ([point.available for point in found.points], found.marks) == ([3, 3], [])
        assert len(stored(world, "point")) == 2


async def test_a_deleted_app_leaves_nothing_behind():
    async with World() as world:
        await world.deploy()
        await asyncio.sleep(3)
        assert stored(world, "point")
        await world.done((await world.bounce.DeleteApp(api.DeleteAppRequest(name="web"))).app)
        await asyncio.sleep(3)
        assert not stored(world, "point") | stored(world, "mark")
        assert (await failure(timeline(world))).code == Code.NOT_FOUND


async def test_a_guarded_workload_has_one_too_which_outlasts_its_services():
    async with GuardWorld() as world:
        await world.install(deployment())
        began = world.now()
        await asyncio.wait_for(world.kubectl_drain(*world.nodes_of()), 120)
        await world.until(world.is_settled)
        await asyncio.sleep(3)
        await world.restart("bounce", "cluster")
        await world.until(world.status)

        found = await timeline(world, "shop.web", began)
        assert [point.available for point in found.points][:3] == [1, 2, 1]
        assert {point.floor for point in found.points} == {1}
        assert [mark.kind for mark in found.marks] == [Mark.KIND_DRAIN]


def test_thinning_keeps_a_point_as_low_near_every_one_that_it_drops():
    random = Random(1)
    for _ in range(5):
        points, everything, time = [], [], 0
        for _ in range(3000):
            time += int(random.expovariate(1) ** 3 * 3 * SECOND) + 1
            point = Point(time, random.randrange(1000), random.choice([500, 900]), False, b"")
            everything.append(point)
            points.append(point)
            if len(points) > MOST_POINTS:
                points = thinned(points)
        assert len(points) <= MOST_POINTS
        assert points[-100:] == everything[-100:]
        assert all(first.time < second.time for first, second in pairwise(points))
        for point in everything[::7]:
            near = [each for each in points if abs(each.time - point.time) < time / 16]
            assert min(each.available for each in near) <= point.available
            assert min(e.available - e.floor for e in near) <= point.available - point.floor
