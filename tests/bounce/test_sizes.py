"""Scaling: what keeps an app's size, what a scale-up waits for, and which tasks a removal takes."""

import asyncio
from collections import Counter

import pytest

from changeover import api
from tests.simulation.world import World, app_spec

BY_ZONE = [["zone", "GROUP_BY", 3]]


def zones(count=3, hosts=1, **settings):
    return {
        f"{zone}{n}": {"zone": zone, **settings}
        for zone in "abc"[:count]
        for n in range(1, hosts + 1)
    }


def by_zone(processes):
    return Counter(process.task.host[0] for process in processes)


async def test_a_spec_that_names_no_size_keeps_the_one_that_the_app_has():
    async with World() as world:
        await world.deploy()
        await world.done(await world.scale(5))
        spec = app_spec(build="2", instances=5, sla={"count": 4})
        spec.ClearField("instances")
        await world.done((await world.bounce.ApplyApp(api.ApplyAppRequest(spec=spec))).app)
        assert world.builds() == ["2"] * 5

        await world.apply(build="2", instances=3)
        assert (await world.events("bounce", "app.scaled"))[-1].message == "scaled from 5 to 3"


async def test_a_group_that_is_scaled_up_from_nothing_starts_in_order():
    async with World() as world:
        await world.deploy("db", instances=0, env={"START": "30"})
        await world.deploy(instances=0, dependencies=["db"])
        await world.scale(2)
        await world.says("web", "web depends on db, which is scaled to 0")
        await world.scale(2, "db")
        await world.says("web", "web depends on db, which is still scaling up")
        await world.restart("bounce")
        await world.until(lambda: world.engine.live("web"))
        assert len(world.engine.serving("db")) == 2


async def test_a_running_app_grows_after_its_dependency_but_is_repaired_meanwhile():
    async with World() as world:
        await world.deploy("db", env={"START": "30"})
        await world.deploy(instances=2, dependencies=["db"])
        await world.scale(2, "db")
        await world.scale(4)
        world.engine.crash(world.engine.live("web")[0])
        await asyncio.sleep(20)
        assert len(world.engine.serving("web")) == 2
        await world.steady(within=15)


async def test_a_dependencys_paused_rollout_does_not_keep_an_app_from_growing():
    async with World() as world:
        await world.deploy("db")
        await world.deploy(dependencies=["db"])
        await world.apply("db", build="2", env={"START": "30"})
        await world.steer("pause", "db")
        await world.done(await world.scale(3), within=5)


async def test_scaling_down_takes_from_the_fullest_hosts_even_with_no_constraint():
    async with World(hosts=1) as world:
        await world.deploy(instances=3)
        world.engine.add_host("h2")
        world.engine.add_host("h3")
        await asyncio.sleep(1)
        await world.deploy(instances=9)
        await world.deploy(instances=3)
        assert world.engine.layout("web") == {"h1": 1, "h2": 1, "h3": 1}


async def test_a_bounce_that_stops_first_takes_from_each_zone():
    async with World({"a1": {"zone": "a"}}) as world:
        settings = {"constraints": [["zone", "GROUP_BY"]], "sla": {"count": 4}}
        await world.deploy(instances=4, **settings)
        world.engine.add_host("b1", zone="b")
        await asyncio.sleep(1)
        await world.deploy(instances=8, **settings)
        await world.apply(
            build="2", env={"START": "60"}, bounce={"max_surge": 0}, instances=8, **settings
        )
        await asyncio.sleep(10)
        assert by_zone(world.engine.serving("web")) == {"a": 2, "b": 2}


async def _drained(world):
    await world.drain("c1")


async def _removed(world):
    world.engine.remove_host("c1")


async def _cordoned(world):
    world.engine.hosts["c1"].cordoned = True
    world.engine._report().hosts.append(world.engine.hosts["c1"])


async def _full(world):
    await world.deploy("hog", resources={"cpus": 7.8}, constraints=[["zone", "IS", "c"]])


@pytest.mark.parametrize("makes_offers", [False, True])
@pytest.mark.parametrize("closed", [_drained, _removed, _cordoned, _full])
async def test_group_by_does_not_wait_for_a_zone_that_can_take_no_task(closed, makes_offers):
    async with World(zones(), makes_offers=makes_offers) as world:
        await world.deploy(instances=3, constraints=BY_ZONE)
        await closed(world)
        await world.scale(12)
        await world.until(lambda: len(world.engine.serving("web")) == 12)
        counts = by_zone((await world.steady()) and world.engine.live("web"))
        assert abs(counts["a"] - counts["b"]) <= 1


async def test_group_by_does_not_count_a_zone_that_another_constraint_excludes():
    async with World(zones()) as world:
        await world.deploy(instances=4, constraints=[*BY_ZONE, ["zone", "UNLIKE", "c"]])
        assert by_zone(world.engine.live("web")) == {"a": 2, "b": 2}


async def test_a_zone_that_is_full_of_the_apps_own_old_tasks_keeps_its_share():
    hosts = zones(2) | {"c1": {"zone": "c", "cpus": 2}}
    async with World(hosts) as world:
        settings = {"instances": 6, "resources": {"cpus": 1}, "constraints": BY_ZONE}
        await world.deploy(sla={"count": 4}, **settings)
        await world.deploy(build="2", sla={"count": 4}, **settings)
        assert by_zone(world.engine.live("web")) == {"a": 2, "b": 2, "c": 2}


@pytest.mark.parametrize(("excludes", "most_live", "within"), [(False, 5, 260), (True, 8, 70)])
async def test_tasks_that_are_slow_to_exit_may_be_left_out_of_the_surge(
    excludes, most_live, within
):
    bounce = {"max_surge": 1, "surge_excludes_stopping": excludes}
    settings = {"instances": 4, "env": {"STOP": "60"}, "kill_grace": "2m", "bounce": bounce}
    async with World() as world:
        await world.deploy(**settings)
        await world.done(await world.apply(build="2", **settings), within)
        assert (world.lowest["web"], world.most_live["web"]) == (4, most_live)
