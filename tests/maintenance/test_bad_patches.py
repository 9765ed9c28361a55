"""Hosts that fail, vanish or are replaced, and runners that die."""

import asyncio

import pytest

from changeover import api
from changeover.specs.units import MINUTE, duration
from tests.maintenance.runs import Patching
from tests.runtime.test_safe_restore import copied, restore
from tests.simulation.world import World, failure


async def test_a_failed_command_stops_the_run_and_the_host_stays_closed_until_it_is_redone():
    async with World(hosts=4) as world:
        await world.deploy(instances=4)
        patching = await Patching(world).start(max_parallel=2)
        each = await patching.take()
        await patching.finish(each, "FAILED")
        await patching.reaches("STOPPED")
        assert await patching.closed() == {each.host}
        assert await world.firing() == {"MaintenanceFailed"}
        await world.says(each.host, "as it failed in the run patch")

        await patching.steer("RETRY")
        await patching.steer("PAUSE")
        assert await patching.closed() == {each.host}
        await patching.steer("RESUME")
        assert (await patching.complete()).hosts_done == 4
        assert not await patching.closed()
        assert not await world.firing()


async def test_below_max_failures_it_goes_on_and_alerts_until_the_host_is_undrained():
    async with World() as world:
        patching = await Patching(world).start(max_failures=2)
        await patching.finish(await patching.take(), "FAILED")
        run = await patching.complete()
        assert (run.hosts_done, run.hosts_failed) == (2, 1)
        assert await world.firing() == {"MaintenanceFailed"}
        await world.bounce.UndrainHosts(api.UndrainHostsRequest(hosts=["h1"]))
        assert not await patching.closed()
        assert not await world.firing()


async def test_no_host_is_closed_whose_app_has_spent_its_slack_on_a_failed_one():
    async with World() as world:
        await world.deploy("db", instances=3, volumes=[{"path": "data", "size": "1GiB"}])
        patching = await Patching(world).start(max_failures=2)
        await patching.finish(await patching.take(), "FAILED")
        await patching.says("h3 is passed over for now: 1 of its tasks would have to stop first")
        assert [event.host for event in await world.events("bounce", "run.host_draining")] == ["h1"]

        await patching.steer("RETRY")
        assert (await patching.complete()).hosts_done == 3
        assert world.lowest["db"] == 2


@pytest.mark.parametrize("is_removed", [False, True])
async def test_a_host_that_does_not_return_stops_the_run(is_removed):
    async with World() as world:
        patching = await Patching(world).start(return_timeout=duration(5 * MINUTE))
        each = await patching.take()
        world.engine.remove_host("h1") if is_removed else world.engine.set_reachable("h1", False)
        await asyncio.sleep(1)
        await patching.finish(each)
        await asyncio.sleep(290)
        assert await patching.states() == {"h1": "returning", "h2": "pending", "h3": "pending"}
        await patching.reaches("STOPPED", within=15)
        await patching.says("h1 failed, and stays closed: it was not back within 5m")


async def test_a_reimaged_host_is_the_same_host_and_a_replaced_one_is_done():
    async with World(hosts=4) as world:
        await world.deploy(instances=4)
        patching = await Patching(world).start()
        each = await patching.take()
        world.engine.remove_host("h1")
        await asyncio.sleep(30)
        world.engine.add_host("h1")
        assert await patching.closed() == {"h1"}
        await patching.finish(each)

        each = await patching.take()
        world.engine.remove_host("h2")
        await asyncio.sleep(1)
        await patching.finish(each)
        world.engine.add_host("new")
        world.engine.remove_host("h4")
        run = await patching.complete()
        assert (run.hosts_done, patching.taken) == (4, ["h1", "h2", "h3"])
        assert [each.replaced_by for each in run.hosts] == ["", "new", "", ""]
        assert not (await world.bounce.ListDrains(api.ListDrainsRequest())).drains


@pytest.mark.parametrize("more", [{}, {"volumes": [{"path": "data", "size": "1GiB"}]}])
async def test_tasks_that_fail_on_a_reopened_host_stop_the_patch_from_spreading(more):
    async with World(hosts=4) as world:
        await world.deploy(instances=4, **more)
        patching = await Patching(world).start()
        async with patching.runner(patch=world.engine.cursed_hosts.add):
            await patching.reaches("STOPPED")
            await asyncio.sleep(300)
        assert patching.taken == ["h1"]
        assert await patching.closed() == {"h1"}
        assert "MaintenanceFailed" in await world.firing()
        assert len(world.engine.serving("web")) == world.lowest["web"] == 4 - bool(more)


async def test_a_bad_deploy_is_not_blamed_on_the_patch():
    async with World(hosts=4) as world:
        await world.deploy(instances=4)
        patching = await Patching(world).start()
        await patching.finish(await patching.take())
        await world.apply(build="2", instances=4, env={"FAULT": "crash"})
        assert (await patching.complete()).hosts_done == 4


async def test_a_dead_runners_host_goes_to_no_other_until_an_operator_says_so():
    async with World() as world:
        patching = await Patching(world).start()
        lost = await patching.take(lease=duration(MINUTE), runner="laptop", request_id="first")
        again = await patching.try_to_take(
            lease=duration(MINUTE), runner="laptop", request_id="first"
        )
        assert again == lost
        await world.restart("bounce")
        await patching.says("laptop has h1, and has fallen silent")
        await patching.steer("RESUME")
        assert not await patching.try_to_take()
        assert (await patching.run()).stuck
        assert await world.firing() == {"MaintenanceStuck"}

        await patching.steer("RETRY")
        each = await patching.take()
        assert each.host == "h1"
        assert (await failure(patching.finish(lost))).reason == "NOT_HANDED_OVER"
        await patching.finish(each)
        await patching.complete()
        assert not await world.firing()


async def test_runners_that_ask_at_once_get_different_hosts():
    async with World(hosts=4) as world:
        patching = await Patching(world).start(max_parallel=2)
        await asyncio.sleep(1)
        answers = await asyncio.gather(*(patching.try_to_take() for _ in range(8)))
        assert sorted(each.host for each in answers if each) == ["h1", "h2"]


async def test_a_restored_run_is_paused_and_hands_nothing_over():
    async with World(hosts=4) as world:
        await world.deploy(instances=4)
        patching = await Patching(world).start(max_parallel=2)
        each = await patching.take()
        await asyncio.sleep(10)
        backup = copied(world)
        await patching.finish(each)
        await patching.complete()
        await world.steady()
        kills = len(world.engine.kills("web"))

        await restore(world, backup)
        await patching.reaches("PAUSED")
        assert sorted((await patching.states()).values()) == ["failed", *["pending"] * 3]
        assert not await patching.try_to_take()
        assert len(world.engine.kills("web")) == kills
