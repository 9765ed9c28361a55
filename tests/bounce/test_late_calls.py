"""A request that arrives again, long after it was answered, must not undo what came between."""

import asyncio

import pytest

from changeover import api
from changeover.runtime.rpc import request_ids
from tests.simulation.network import DELIVER_LATE, DELIVER_TWICE, LOSE_REQUEST
from tests.simulation.world import World, app_spec


def once(world, method, fault):
    faults = [fault]
    world.network.fault = lambda called: faults.pop() if called == method and faults else None


async def test_an_apply_that_changed_nothing_does_not_undo_a_later_one():
    async with World() as world:
        await world.deploy()
        request = api.ApplyAppRequest(spec=app_spec(), request_id="cron")
        await world.bounce.ApplyApp(request)
        newer = await world.deploy(build="2")
        await world.restart("bounce")
        assert (await world.bounce.ApplyApp(request)).app.version == newer.version


async def test_a_repeated_apply_or_delete_leaves_a_deleted_app_deleted():
    async with World() as world:
        apply = api.ApplyAppRequest(spec=app_spec(), request_id="1")
        delete = api.DeleteAppRequest(name="web", request_id="2")
        await world.done((await world.bounce.ApplyApp(apply)).app)
        await world.done((await world.bounce.DeleteApp(delete)).app)
        assert (await world.bounce.ApplyApp(apply)).app.deleting
        assert (await world.bounce.DeleteApp(delete)).app.deleting
        assert not (await world.bounce.ListApps(api.ListAppsRequest())).apps


async def test_a_repeated_drain_or_freeze_does_not_undo_its_lifting():
    async with World() as world:
        freeze = api.SetFreezeRequest(frozen=True, request_id="1")
        await world.drain("h1", request_id="1")
        await world.sla.SetFreeze(freeze)
        await world.bounce.UndrainHosts(api.UndrainHostsRequest(hosts=["h1"], request_id="1"))
        await world.sla.SetFreeze(api.SetFreezeRequest(frozen=False))
        assert not await world.drain("h1", request_id="1")
        assert not (await world.sla.SetFreeze(freeze)).HasField("freeze")


async def test_only_so_many_request_ids_are_kept(monkeypatch):
    monkeypatch.setattr(request_ids, "KEPT_REQUEST_IDS", 2)
    async with World() as world:
        for request_id in "abc":
            await world.sla.SetFreeze(api.SetFreezeRequest(request_id=request_id))
        assert sorted(world.databases["sla"].read("receipt")) == ["freeze/b", "freeze/c"]


@pytest.mark.parametrize("method", ["PlaceTasks", "AcceptOffers"])
@pytest.mark.parametrize("fault", [DELIVER_LATE, DELIVER_TWICE])
async def test_a_late_launch_leaks_no_task_of_an_app_that_is_gone(method, fault):
    async with World() as world:
        world.network.lateness = 2 * 3600  # By then the record has forgotten the task's id.
        once(world, method, fault)
        await world.deploy()
        await world.done((await world.bounce.DeleteApp(api.DeleteAppRequest(name="web"))).app)
        await world.restart("cluster", "offers")
        await asyncio.sleep(world.network.lateness + 5)
        assert len(world.engine.launches("web")) == 1
        assert not await world.tasks()


async def test_a_late_report_does_not_overwrite_a_newer_one():
    async with World() as world:
        await world.deploy(instances=3)
        once(world, "ReportEngine", DELIVER_TWICE)
        for reachable in (False, True):
            world.engine.set_reachable("h1", reachable)
            await asyncio.sleep(1)
        await asyncio.sleep(world.network.lateness)
        assert {task.state for task in await world.tasks()} == {api.Task.STATE_RUNNING}


async def test_a_withdrawal_that_an_outage_delayed_waits_if_the_app_has_since_fallen():
    async with World() as world:
        settings = {"instances": 5, "sla": {"count": 3}, "bounce": {"max_surge": 0}}
        await world.deploy(**settings)
        world.network.fault = lambda method: LOSE_REQUEST if method == "OrderTasks" else None
        await world.apply(build="2", env={"START": 60}, **settings)
        await asyncio.sleep(5)
        permits = (await world.sla.ListPermits(api.ListPermitsRequest())).permits
        granted = {p.task_id for p in permits if p.state == api.Permit.STATE_GRANTED}
        assert len(granted) == 2
        world.engine.crash(next(p for p in world.engine.live() if p.task.id not in granted))
        await asyncio.sleep(1)
        world.network.fault = lambda _: None

        await world.says("web", "must keep 3")
        await asyncio.sleep(30)
        assert len(world.engine.kills("web")) == 1
        await world.steady(within=600)
        assert world.lowest["web"] == 3


async def test_a_withdrawal_that_an_outage_delayed_waits_for_a_freeze():
    async with World() as world:
        await world.deploy()
        world.network.fault = lambda method: LOSE_REQUEST if method == "OrderTasks" else None
        await world.apply(build="2")
        await asyncio.sleep(5)
        await world.sla.SetFreeze(api.SetFreezeRequest(frozen=True))
        world.network.fault = lambda _: None
        await world.says("web", "froze all removals")
        assert not any(task.HasField("withdrawal") for task in await world.tasks())
        await world.sla.SetFreeze(api.SetFreezeRequest(frozen=False))
        await world.steady(within=5)
