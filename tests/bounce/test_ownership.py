"""Nobody acts on another's task, record or drain because the names match."""

import asyncio

from changeover import api
from tests.maintenance.runs import Patching
from tests.simulation import network
from tests.simulation.world import World, failure

EVERYTHING_MAY_GO = api.SlaPolicy(percentage=0)


async def undrain(world, *hosts, **fields):
    await world.bounce.UndrainHosts(api.UndrainHostsRequest(hosts=hosts, **fields))


async def place(world, task_id, app):
    group = api.TaskGroup(app=app, owner="theirs", spec={"command": "x"}, tasks=[{"id": task_id}])
    return (await world.offers.PlaceTasks(api.PlaceTasksRequest(groups=[group]))).groups[0]


async def run_db(world, *hosts):
    for number, host in enumerate(hosts):
        world.engine.adopt(f"db.{number}", "db", host)
    await world.until(lambda: world.tasks("db"))


async def test_a_fallback_policy_ends_with_its_drain():
    async with World(hosts=2) as world:
        await run_db(world, "h1", "h2", "h2", "h2")
        await world.drain("h1", fallback_policy=EVERYTHING_MAY_GO)
        await world.drained("h1")
        await undrain(world, "h1")
        await world.drain("h2")
        await asyncio.sleep(600)
        assert len(world.engine.serving("db")) == 3
        assert "db has no SLA record" in await world.explain("h2")
        assert not (await world.sla.ListAppRecords(api.ListAppRecordsRequest())).records


async def test_a_fallback_policy_does_not_reach_another_drain_that_runs_meanwhile():
    async with World(hosts=2) as world:
        await run_db(world, "h1", "h2", "h2")
        await world.drain("h2")
        await world.drain("h1", fallback_policy=EVERYTHING_MAY_GO)
        await world.drained("h1")
        await asyncio.sleep(600)
        assert world.engine.layout("db") == {"h2": 2}


async def test_a_run_holds_to_its_fallback_policy_and_refuses_a_bad_one():
    async with World(hosts=2) as world:
        await run_db(world, "h1", "h2")
        error = await failure(Patching(world).start(fallback_policy={"percentage": 101}))
        assert "fallback_policy.percentage" in error.message
        for terms, is_blocked in (({}, True), ({"fallback_policy": {"percentage": 50}}, False)):
            request = api.PlanRunRequest(run_spec={"hosts": ["h1"], **terms})
            assert bool((await world.maintenance.PlanRun(request)).blockers) == is_blocked

        run = await Patching(world).start(fallback_policy={"percentage": 50})
        async with run.runner():
            await asyncio.sleep(300)
        assert await run.states() == {"h1": "done", "h2": "draining"}
        assert world.engine.layout("db") == {"h2": 1}


async def test_a_fallback_percentage_is_not_worn_down_host_by_host():
    async with World(hosts=4) as world:
        await run_db(world, "h1", "h2", "h3", "h4")
        for host in ("h1", "h2", "h3"):
            await world.drain(host, fallback_policy=api.SlaPolicy(percentage=50))
            await asyncio.sleep(60)
            await world.restart("sla")
        await asyncio.sleep(3700)
        assert world.engine.layout("db") == {"h3": 1, "h4": 1}


async def test_a_fallback_record_that_an_earlier_release_stored_is_retired():
    world = World(hosts=2)
    record = api.AppRecord(app="db", size=3, policy=EVERYTHING_MAY_GO, version=1)
    world.databases["sla"].rows["record", "db"] = record.SerializeToString()
    async with world:
        await run_db(world, "h1", "h1", "h1")
        await world.drain("h1")
        await asyncio.sleep(60)
        assert not world.engine.kills("db")
        assert ("record", "db") not in world.databases["sla"].rows


async def test_a_task_that_only_shares_an_apps_name_is_neither_killed_nor_counted():
    async with World(hosts=2) as world:
        await world.deploy(instances=2)
        await place(world, "theirs.a", "web")
        world.engine.adopt("a-deployments-pod", "web", "h1")
        await asyncio.sleep(10)
        at_the_gate = await world.sla.GetAppRecord(api.GetAppRecordRequest(app="web"))
        assert at_the_gate.available == (await world.steady()).status.available == 2
        request = api.ReplaceTaskRequest(task_id="theirs.a")
        assert (await failure(world.bounce.ReplaceTask(request))).reason == "OTHER_OWNER"

        await world.deploy(build="2", instances=2)
        await world.drain("h1", fallback_policy=EVERYTHING_MAY_GO)
        await world.says("h1", "a-deployments-pod has the name of bounce's app web, but is not")
        await undrain(world, "h1")
        await world.done((await world.bounce.DeleteApp(api.DeleteAppRequest(name="web"))).app)
        assert {p.task.id for p in world.engine.live()} == {"theirs.a", "a-deployments-pod"}
        assert (await failure(world.apply())).reason == "OTHER_OWNER"


async def test_an_app_whose_record_is_anothers_waits_quietly_and_can_be_deleted():
    async with World(hosts=2) as world:
        record = api.AppRecord(app="web", owner="theirs")
        await world.sla.SetAppRecord(api.SetAppRecordRequest(record=record))
        await world.apply()
        await world.says("web", "belongs to the scheduler theirs")
        world.network.calls.clear()
        await asyncio.sleep(600)
        assert world.network.calls.count("ListAppRecords") <= 11

        await world.done((await world.bounce.DeleteApp(api.DeleteAppRequest(name="web"))).app, 5)
        kept = await world.sla.GetAppRecord(api.GetAppRecordRequest(app="web"))
        assert kept.record.owner == "theirs"


async def test_a_program_ends_only_its_own_drains_and_an_operator_can_take_one_over():
    owner = api.DrainOwner(name="patcher", labels={"ticket": "7"})
    async with World(hosts=3) as world:
        await world.drain("h1", reason="the disk is failing")
        await world.drain("h1", "h2", "h3", owner=owner, reason="patching")
        await world.drain("h3", reason="mine now")
        assert (await world.drain_of("h1")).reason == "the disk is failing"
        assert (await world.drain_of("h2")).owner == owner
        await undrain(world, "h1", "h2", "h3", owner="patcher")
        drains = (await world.bounce.ListDrains(api.ListDrainsRequest())).drains
        assert [(drain.host, drain.HasField("owner")) for drain in drains] == [
            ("h1", False),
            ("h3", False),
        ]


async def test_a_reason_does_not_make_a_drain_the_capacity_services():
    async with World(hosts=1) as world:
        await world.drain("h1", reason="capacity: group workers is giving up i-1")
        await world.restart("bounce")
        assert not (await world.until(lambda: world.drain_of("h1"))).HasField("owner")


async def rejoin(world, host):
    world.engine.remove_host(host)
    await asyncio.sleep(5)
    await world.restart("cluster")
    await asyncio.sleep(5)
    world.engine.add_host(host)
    await asyncio.sleep(5)


async def test_a_drained_host_that_rejoins_stays_closed_until_it_is_undrained():
    async with World(hosts=1) as world:
        await world.drain("h1")
        await world.drained("h1")
        await world.apply(bounce={"progress_deadline": "10h"})
        await world.kill("bounce")  # So nobody is there to close it again.
        await rejoin(world, "h1")
        assert not (await place(world, "jobs.a", "jobs")).placed
        world.start("bounce")
        await asyncio.sleep(60)
        assert not world.engine.live()
        await undrain(world, "h1")
        await world.steady()


async def test_a_host_that_is_undrained_while_away_rejoins_open():
    async with World(hosts=1) as world:
        await world.drain("h1")
        await world.drained("h1")
        world.engine.remove_host("h1")
        await asyncio.sleep(5)
        lost = [network.LOSE_REQUEST]
        world.network.fault = lambda call: lost.pop() if call == "SetMaintenance" and lost else None
        await undrain(world, "h1")
        await asyncio.sleep(5)
        await world.kill("bounce")
        world.engine.add_host("h1")
        await asyncio.sleep(5)
        assert (await place(world, "jobs.a", "jobs")).placed
