"""Maintenance runs: their order, their limits, and what blocks them."""

import asyncio

import pytest

from changeover import api
from changeover.client import Code
from changeover.specs.units import MINUTE, duration, format_time, nanos
from tests.maintenance.runs import Patching
from tests.simulation.world import World, failure

DATA = {"volumes": [{"path": "data", "size": "1GiB"}]}
WINDOWS = ["Fri 09:10-09:20 Europe/Berlin", "Fri 08:30-08:40 UTC"]
APART = {"constraints": [["hostname", "UNIQUE"]]}


async def test_every_host_is_patched_and_only_the_first_ones_tasks_move_twice():
    async with World(hosts=10) as world:
        await world.deploy(instances=50, resources={"cpus": 1})
        patching = await Patching(world).start()
        run = await patching.complete()

        assert sorted(patching.taken) == sorted(world.engine.hosts)
        assert (run.hosts_done, world.lowest["web"], len(world.engine.kills("web"))) == (10, 50, 55)
        listed = (await world.cluster.ListHosts(api.ListHostsRequest())).hosts
        assert {usage.host.maintenance.ByteSize() for usage in listed} == {0}
        assert not await world.firing()


async def test_it_closes_no_more_hosts_than_there_is_room_for():
    async with World(hosts=6) as world:
        await world.deploy(
            instances=30, resources={"cpus": 1}
        )  # 18 cpus are spare: two hosts, and not three.
        patching = await Patching(world).start(max_parallel_percentage=100)
        await patching.complete()
        assert (max(map(len, patching.together)), world.lowest["web"]) == (2, 30)
        assert not await world.events("bounce", "run.host_passed_over")


async def test_hosts_that_turn_out_to_be_too_many_are_reopened():
    async with World(hosts=4) as world:
        await world.deploy(instances=4, sla={"count": 3}, **APART)
        patching = await Patching(world).start(max_parallel=4)
        await patching.complete()
        assert (len(patching.taken), world.lowest["web"]) == (4, 3)


async def test_one_zone_at_a_time_among_the_hosts_picked_by_attribute():
    hosts = {f"h{n}": {"zone": "ab"[n % 2], "pool": "web" if n < 6 else "db"} for n in range(8)}
    async with World(hosts) as world:
        await world.deploy(instances=8)
        spec = {"attributes": {"pool": "web"}, "one_at_a_time": "zone", "max_parallel": 2}
        patching = await Patching(world).start(**spec)
        await patching.complete()
        zones = [{hosts[host]["zone"] for host in each} for each in patching.together]
        assert zones == [{"a"}] * 3 + [{"b"}] * 3


async def test_pinned_tasks_stop_within_their_floor_and_budget_and_return_with_their_host():
    async with World(hosts=6) as world:
        await world.deploy("db", instances=3, **DATA)
        await world.deploy("index", instances=3, **DATA)
        budget = api.Budget(name="storage", apps=["db", "index"], max_unavailable=2)
        await world.sla.SetBudget(api.SetBudgetRequest(budget=budget))
        before = world.engine.layout("db"), world.engine.layout("index")
        patching = await Patching(world).start(max_parallel=6)
        await patching.complete()

        assert (world.engine.layout("db"), world.engine.layout("index")) == before
        assert world.lowest == {"db": 2, "index": 2}
        assert max(map(len, patching.together)) > 1
        assert not await world.events("bounce", "run.host_passed_over")
        assert not await world.events("bounce", "alert.firing")


async def test_a_blocked_host_is_passed_over_with_its_reason_and_taken_up_again():
    async with World() as world:
        await world.deploy(constraints=[["hostname", "IS", "h1"]])
        patching = await Patching(world).start()
        async with patching.runner():
            await patching.says("h1 is passed over for now: no room")
            await world.until(lambda: len(patching.taken) == 2)
            await asyncio.sleep(600)
            assert (await patching.run()).stuck
            assert not await patching.closed()
            assert await world.firing() == {"MaintenanceStuck"}

            await world.deploy(build="2")
            await patching.reaches("FINISHED", within=2000)
        assert patching.taken == ["h2", "h3", "h1"]
        assert not await world.firing()


async def test_a_drain_that_stands_still_is_passed_over():
    async with World() as world:
        world.engine.adopt("job.1", "job", "h1")
        patching = await Patching(world).start(drain_patience=duration(MINUTE))
        assert (await patching.take()).host == "h2"
        await patching.says("its drain stood still for 1m: job has no SLA record")
        assert await patching.closed() == {"h2"}


@pytest.mark.parametrize("action", ["CANCEL", "PAUSE"])
async def test_only_a_host_that_was_handed_over_stays_closed_and_it_is_seen_through(action):
    async with World(hosts=4) as world:
        await world.deploy(instances=4)
        patching = await Patching(world).start(max_parallel=2)
        each = await patching.take()
        await patching.steer(action)
        assert await patching.closed() == {each.host}
        assert not await patching.try_to_take()
        await world.restart("bounce")
        await patching.finish(each)
        await asyncio.sleep(1)
        assert not await patching.closed()


async def test_an_operators_drain_is_used_and_left_in_place():
    async with World() as world:
        await world.drain("h1")
        await world.drained("h1")
        patching = await Patching(world).start()
        await patching.finish(await patching.take())
        each = await patching.take()
        await world.drain(each.host)
        await patching.finish(each)
        await patching.complete()
        assert await patching.closed() == {"h1", "h2"}


async def test_no_host_is_begun_that_would_outlast_the_window():
    async with World(hosts=4) as world:
        await world.deploy(instances=4)
        spec = {
            "windows": WINDOWS,
            "host_time": duration(4 * MINUTE),
        }
        plan = await world.maintenance.PlanRun(
            api.PlanRunRequest(run_spec={"all_hosts": True, **spec})
        )
        patching, ends = await Patching(world).start(**spec), []
        await patching.says("opens at 2027-01-15T08:10:00Z")
        assert nanos((await patching.run()).time_left) == pytest.approx(nanos(plan.estimate), 0.01)

        async with patching.runner(200, lambda _: ends.append(format_time(world.now())[11:15])):
            await asyncio.sleep(19 * 60)
            assert not await patching.closed()
            await asyncio.sleep(21 * 60)
        assert ends == ["08:1", "08:1", "08:3", "08:3"]
        assert not await world.events("bounce", "alert.firing")


async def test_an_apps_window_or_freeze_holds_only_its_own_hosts():
    async with World() as world:
        await world.deploy(sla={"windows": ["Fri 09:00-10:00 UTC"]})
        [host] = world.engine.layout("web")
        patching = await Patching(world).start()
        async with patching.runner(60):
            await asyncio.sleep(3000)
            assert set(patching.taken) == set(world.engine.hosts) - {host}
            await world.sla.SetFreeze(api.SetFreezeRequest(frozen=True, app="web"))
            await patching.says("froze removals of web")
            await asyncio.sleep(900)
            await world.sla.SetFreeze(api.SetFreezeRequest(frozen=False, app="web"))
            await patching.reaches("FINISHED", within=90)


async def test_under_a_freeze_no_host_is_handed_over():
    async with World() as world:
        patching = await Patching(world).start()
        await patching.says("waiting for a runner to take h1")
        await world.sla.SetFreeze(api.SetFreezeRequest(frozen=True))
        assert not await patching.try_to_take()
        await patching.says("froze all removals")


async def test_a_dry_run_gives_the_order_and_the_moves_of_the_real_one_and_what_blocks():
    async with World(hosts=6) as world:
        await world.deploy(instances=24, resources={"cpus": 1})
        request = api.PlanRunRequest(run_spec={"all_hosts": True, "max_parallel": 2})
        plan = await world.maintenance.PlanRun(request)
        assert not plan.blockers
        assert not world.engine.kills("web")
        patching = await Patching(world).start(max_parallel=2)
        await patching.complete()
        begun = await world.events("bounce", "run.host_draining")
        assert [host for wave in plan.waves for host in wave.hosts] == [e.host for e in begun]
        assert plan.moves == len(world.engine.kills("web")) == 32

        await world.deploy("db", sla={"count": 1}, **DATA)
        [blocker] = (await world.maintenance.PlanRun(request)).blockers
        assert blocker.stuck
        assert "1 of its tasks would have to stop first, and db can spare 0" in blocker.message


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ({"hosts": ["h9"]}, "h9"),
        ({"attributes": {"pool": "none"}}, "no host matches"),
        ({"hosts": ["h1"], "all_hosts": True}, "in one way"),
        ({"max_parallel": 0}, "max_parallel"),
        ({"max_parallel_percentage": float("nan")}, "max_parallel_percentage"),
        ({"one_at_a_time": "zoen"}, "h1 has no attribute 'zoen'"),
        ({"windows": ["01:00-01:05 UTC"]}, "none lasts the 10m"),
        ({"windows": ["Mon 01:00-05:00 UTC"]}, "never meet those of web"),
    ],
)
async def test_a_run_that_could_never_work_is_refused(spec, complaint):
    async with World() as world:
        await world.deploy(sla={"windows": ["Sun 01:00-05:00 UTC"]})
        error = await failure(Patching(world).start(**spec))
        assert error.code in (Code.INVALID_ARGUMENT, Code.NOT_FOUND)
        assert complaint in error.message


async def test_a_host_is_in_one_run_at_a_time_and_asking_again_changes_nothing():
    async with World() as world:
        first = await Patching(world).start()
        await first.start()
        assert (await failure(first.start(max_parallel=2))).reason == "RUN_EXISTS"
        assert (await failure(Patching(world, "other").start())).reason == "HOST_IN_RUN"
        await first.steer("CANCEL")
        assert not await first.closed()
        await (await Patching(world, "other").start()).complete()
