"""Deploys, bounces, scaling and repair, with all four services on virtual time."""

import asyncio
import itertools

import pytest

from changeover import api
from changeover.client import Code, NotDoneError
from tests.simulation.network import DELIVER_LATE, LOSE_REPLY, LOSE_REQUEST
from tests.simulation.world import World, app_spec, failure


@pytest.mark.parametrize("makes_offers", [False, True])
async def test_a_bounce_replaces_first_and_stays_inside_its_surge(makes_offers):
    settings = {"instances": 6, "bounce": {"max_surge": 2}, "sla": {"count": 5, "min_uptime": "2s"}}
    async with World(makes_offers=makes_offers) as world:
        await world.deploy(**settings)
        await world.done(await world.apply(build="2", **settings))

        assert world.builds() == ["2"] * 6
        assert (world.lowest["web"], world.most_live["web"]) == (6, 8)
        assert sorted(task.slot for task in await world.tasks()) == list(range(6))
        assert len(world.engine.launches("web")) == 12


@pytest.mark.parametrize(
    ("fields", "lowest", "most_live"),
    [
        ({"bounce": {"method": "crossover"}}, 4, 8),
        ({"bounce": {"max_surge": "25%"}}, 4, 5),
        ({"bounce": {"max_surge": 0, "margin_factor": 0.5}}, 2, 4),
        ({"bounce": {"max_surge": 0, "margin_factor": 0.5}, "sla": {"count": 3}}, 3, 4),
        ({"bounce": {"max_surge": 0}, "sla": {"percentage": 70}}, 3, 4),
        ({"bounce": {"max_surge": 0}, "sla": {"count": 4, "always_allow_one": True}}, 3, 4),
        ({"bounce": {"max_surge": 0}, "sla": {"count": 4, "exempt_below": 5}}, 0, 4),
        ({"bounce": {"method": "upthendown"}}, 4, 8),
        ({"bounce": {"method": "downthenup"}}, 0, 4),
        ({"bounce": {"method": "brutal"}}, 0, 8),
        ({"bounce": {"method": "brutal"}, "sla": {"count": 3}}, 3, 8),
    ],
)
async def test_each_method_keeps_its_floor_and_its_surge(fields, lowest, most_live):
    async with World() as world:
        await world.deploy(instances=4, **fields)
        await world.done(await world.apply(build="2", instances=4, **fields))

        assert world.builds() == ["2"] * 4
        assert (world.lowest["web"], world.most_live["web"]) == (lowest, most_live)


async def test_upthendown_stops_nothing_until_every_new_task_is_up():
    async with World() as world:
        await world.deploy(instances=3)
        world.engine.cursed_hosts.add("h1")
        await world.apply(
            build="2",
            instances=3,
            bounce={"method": "upthendown", "max_failures": 99},
            constraints=[["hostname", "MAX_PER", 2]],
        )
        await asyncio.sleep(30)
        assert len(world.engine.serving("web")) == 5
        assert not world.engine.kills("web")

        world.engine.cursed_hosts.clear()
        await world.steady()
        assert world.builds() == ["2"] * 3


async def test_downthenup_waits_until_the_old_tasks_have_really_ended():
    async with World() as world:
        await world.deploy(instances=2, env={"STOP": 20})
        await world.apply(build="2", instances=2, bounce={"method": "downthenup"})
        await asyncio.sleep(19)
        assert world.builds() == ["1", "1"]
        await world.steady()
        assert world.builds() == ["2", "2"]


async def test_down_stops_the_old_version_and_starts_nothing():
    async with World() as world:
        await world.deploy(instances=2)
        await world.done(await world.apply(build="2", instances=2, bounce={"method": "down"}))
        assert world.builds() == []


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"bounce": {"max_surge": 0}}, "max_surge is 0"),
        ({"bounce": {"method": "downthenup"}, "sla": {"count": 1}}, "its SLA keeps 1"),
        (
            {"bounce": {"max_surge": 0}, "sla": {"count": 1}, "resources": {"cpus": 99}},
            "lack of cpus",
        ),
        ({"sla": {"count": 1}, "constraints": [["rack", "IS", "r1"]]}, r"\[rack IS r1\] refused 3"),
    ],
)
async def test_a_bounce_that_cannot_finish_says_so_at_once_and_stops_nothing(fields, reason):
    async with World() as world:
        await world.deploy(instances=3)
        with pytest.raises(NotDoneError, match=reason):
            await world.done(await world.apply(build="2", instances=3, **fields), within=1)
        assert not world.engine.kills("web")


async def test_stopping_first_picks_the_tasks_whose_room_is_needed():
    async with World({"h1": {"cpus": 1, "disk": "ssd"}, "h2": {"cpus": 1}}) as world:
        await world.deploy(
            instances=1, resources={"cpus": 1}, constraints=[["hostname", "IS", "h1"]]
        )
        settings = {"instances": 2, "resources": {"cpus": 1}, "sla": {"count": 1}}
        await world.deploy(**settings)
        await world.apply(build="2", constraints=[["disk", "IS", "ssd"]], **settings)
        await world.until(lambda: "2" in world.builds())
        assert world.lowest["web"] == 1


async def test_room_that_another_bounce_has_borrowed_is_waited_for():
    async with World({"h1": {"cpus": 3}}) as world:
        for name in "ab":
            await world.deploy(name, resources={"cpus": 1})
        asked = [await world.apply(name, "2", resources={"cpus": 1}) for name in "ab"]
        for app in reversed(asked):
            await world.done(app)
        assert world.lowest == {"a": 1, "b": 1}


async def test_scaling_and_policy_changes_do_not_bounce():
    async with World() as world:
        first = await world.deploy(instances=2)
        await world.done(await world.scale(5))
        last = await world.done(
            await world.apply(instances=3, sla={"count": 2}, drain={"delay": "1s"})
        )

        assert (last.version, last.rollout.number) == (first.version, 1)
        assert (len(world.engine.launches("web")), len(world.engine.kills("web"))) == (5, 2)


async def test_scaling_down_removes_the_unhappy_first_and_renumbers_the_rest():
    async with World() as world:
        await world.deploy(instances=4)
        [sick] = [process for process in world.engine.live() if process.task.slot == 0]
        world.engine.set_health(sick, api.Task.HEALTH_SUSPECT)
        await asyncio.sleep(1)
        await world.done(await world.scale(3))

        assert world.engine.kills("web") == [sick]
        assert sorted(task.slot for task in await world.tasks()) == [0, 1, 2]
        assert len(world.engine.launches("web")) == 4


async def test_scaling_below_a_count_floor_is_refused():
    async with World() as world:
        await world.deploy(instances=4, sla={"count": 3})
        error = await failure(world.scale(2))
        assert error.code == Code.INVALID_ARGUMENT
        assert "a floor of 3 can never hold with 2 instances" in error.message
        assert (await world.app()).spec.instances == 4


async def test_a_revert_puts_draining_tasks_back_in_service():
    settings = {"instances": 2, "drain": {"delay": "1m"}}
    async with World() as world:
        await world.deploy(**settings)
        originals = world.engine.live()
        await world.apply(build="2", **settings)
        await world.says("web", "2 tasks of web to drain")
        await world.done(await world.apply(build="1", **settings))

        assert world.engine.live() == originals
        assert len(world.engine.launches("web")) == 4


async def test_the_drain_delay_lies_between_leaving_the_endpoints_and_the_signal():
    async with World() as world:
        await world.deploy(drain={"delay": "7s"})
        [old] = world.engine.live()
        await world.apply(build="2", drain={"delay": "7s"})
        async for update in world.cluster.WatchEndpoints(api.WatchEndpointsRequest(app="web")):
            assert update.endpoints
            if old.task.id not in [endpoint.task_id for endpoint in update.endpoints]:
                break
        withdrawn_at = asyncio.get_running_loop().time()
        await world.steady()
        assert 7 <= old.signalled_at - withdrawn_at < 7.1


async def test_a_newer_version_overtakes_one_that_never_turns_healthy():
    async with World() as world:
        await world.deploy(instances=3)
        await world.apply(build="2", instances=3, env={"FAULT": "never_healthy"})
        await asyncio.sleep(5)
        await world.done(await world.apply(build="3", instances=3), within=10)
        assert world.builds() == ["3"] * 3
        assert (world.lowest["web"], world.most_live["web"]) == (3, 6)


async def test_a_crashing_task_is_replaced_with_a_growing_back_off():
    async with World(hosts=1) as world:
        await world.deploy(backoff={"initial": "2s", "factor": 2, "max": "8s"})
        world.engine.cursed_hosts.add("h1")
        world.engine.crash(world.engine.live()[0])
        await world.until(lambda: len(world.engine.launches("web")) == 6)

        starts = [p.task.create_time.ToMilliseconds() / 1000 for p in world.engine.launches("web")]
        gaps = [later - earlier - 0.5 for earlier, later in itertools.pairwise(starts[1:])]
        assert gaps == pytest.approx([4, 8, 8, 8], abs=0.1)


async def test_a_task_that_crashes_after_a_good_run_is_replaced_at_once():
    async with World() as world:
        await world.deploy(backoff={"initial": "1m"})
        await asyncio.sleep(120)
        world.engine.crash(world.engine.live()[0])
        await world.until(lambda: world.engine.serving("web"), within=2)


async def test_only_confirmed_failures_are_killed_and_only_a_few_at_a_time():
    async with World() as world:
        await world.deploy(instances=10)
        unknown, suspect, *failing = world.engine.live()
        world.engine.set_health(unknown, api.Task.HEALTH_UNKNOWN)
        world.engine.set_health(suspect, api.Task.HEALTH_SUSPECT)
        for process in failing:
            world.engine.set_health(process, api.Task.HEALTH_FAILING)
        await asyncio.sleep(9)
        assert len(world.engine.kills("web")) == 2
        await asyncio.sleep(60)
        assert world.engine.kills("web") == failing
        assert len(world.engine.serving("web")) == 8


async def test_a_lost_task_is_replaced_after_lost_after_and_killed_if_it_returns():
    async with World() as world:
        await world.deploy(lost_after="1m", bounce={"max_surge": 0})
        [lost] = world.engine.live()
        world.engine.set_reachable(lost.task.host, False)
        await asyncio.sleep(59)
        assert len(world.engine.launches("web")) == 1
        await world.steady(within=5)
        assert len(world.engine.serving("web")) == 1

        world.engine.set_reachable(lost.task.host, True)
        await world.until(lambda: not lost.is_live, within=2)
        assert len(world.engine.live()) == 1


async def test_an_old_version_that_keeps_failing_does_not_keep_out_a_new_one_that_stumbled():
    async with World() as world:
        settings = {"instances": 3, "sla": {"count": 2}}
        await world.deploy(env={"FAULT": "turns_bad", "BAD_AFTER": "2"}, **settings)
        await asyncio.sleep(5)
        app = await world.apply(build="2", **settings)

        def new_ones():
            return [p for p in world.engine.live("web") if p.task.version == app.version]

        await world.until(new_ones)
        world.engine.crash(new_ones()[0])
        await world.done(app, within=120)
        assert world.builds("web") == ["2"] * 3


async def test_the_old_version_refills_the_floor_while_the_new_one_fails():
    settings = {"instances": 3, "bounce": {"max_surge": 1, "max_failures": 999}}
    async with World() as world:
        await world.deploy(**settings)
        await world.apply(build="2", env={"FAULT": "crash"}, **settings)
        await asyncio.sleep(5)
        world.engine.crash(world.engine.serving("web")[0])
        await world.until(lambda: len(world.engine.serving("web")) == 3, within=20)
        assert world.most_live["web"] == 4


async def test_restart_bounces_and_a_later_apply_of_the_same_file_does_not():
    async with World() as world:
        await world.deploy(instances=2)
        request = api.RestartAppRequest(name="web", request_id="once")
        await world.bounce.RestartApp(request)
        await world.done((await world.bounce.RestartApp(request)).app)
        await world.done(await world.apply(instances=2))
        assert (len(world.engine.launches("web")), world.lowest["web"]) == (4, 2)


async def test_deleting_goes_through_the_gate_and_frees_the_name():
    async with World() as world:
        first = await world.deploy(instances=3, sla={"count": 3})
        await world.sla.SetFreeze(api.SetFreezeRequest(frozen=True, reason="an incident"))
        asked = (await world.bounce.DeleteApp(api.DeleteAppRequest(name="web"))).app
        await world.says("web", "tester froze all removals")
        assert (await failure(world.apply())).reason == "DELETING"
        assert not world.engine.kills("web")

        await world.sla.SetFreeze(api.SetFreezeRequest(frozen=False))
        await world.done(asked)
        assert not world.engine.live()
        assert not (await world.sla.ListAppRecords(api.ListAppRecordsRequest())).records
        assert (await world.deploy()).uid != first.uid


async def test_a_stale_revision_is_refused():
    async with World() as world:
        await world.deploy()
        request = api.ApplyAppRequest(spec=app_spec(build="2"), expected_revision=0)
        assert (await failure(world.bounce.ApplyApp(request))).code == Code.ABORTED
        request.expected_revision = 1
        assert (await world.bounce.ApplyApp(request)).app.revision == 2


@pytest.mark.parametrize("fault", [LOSE_REQUEST, LOSE_REPLY, DELIVER_LATE])
@pytest.mark.parametrize(
    "method", ["PlaceTasks", "AcceptOffers", "SetAppRecord", "KillTasks", "OrderTasks"]
)
async def test_a_lost_or_late_call_causes_no_extra_launch_or_kill(method, fault):
    settings = {"instances": 4, "bounce": {"max_surge": 1}}
    async with World() as world:
        await world.deploy(**settings)
        seen = iter(range(1000))
        world.network.fault = lambda name: fault if name == method and next(seen) % 3 == 0 else None
        await world.done(await world.apply(build="2", sla={"count": 4}, **settings))
        await asyncio.sleep(10)

        assert next(seen) > 0
        assert world.builds() == ["2"] * 4
        assert (len(world.engine.launches("web")), len(world.engine.kills("web"))) == (8, 4)
        assert (world.lowest["web"], world.most_live["web"]) == (4, 5)


@pytest.mark.parametrize("service", ["cluster", "offers", "sla", "bounce"])
async def test_a_full_disk_holds_a_bounce_until_there_is_room_again(service):
    async with World() as world:
        await world.deploy(instances=2, env={"START": 5})
        await world.apply(build="2", instances=2, env={"START": 5})
        await asyncio.sleep(1)
        world.databases[service].is_full = True
        await asyncio.sleep(30)
        if service in ("cluster", "sla"):
            assert not world.engine.kills("web")
        world.databases[service].is_full = False
        await world.steady()
        assert (world.builds(), world.lowest["web"]) == (["2", "2"], 2)


async def test_an_app_moves_between_clusters_inside_its_sla():
    clusters = [
        {"name": "main", "driver": "external", "standing_offers": True},
        {"name": "next", "driver": "sim", "hosts": 2, "start_time": "10s"},
    ]
    async with World(clusters=clusters) as world:
        await world.deploy(instances=2)
        asked = await world.apply(instances=2, cluster="next")
        await asyncio.sleep(9)
        assert not world.engine.kills("web")
        await world.done(asked)
        assert [task.cluster for task in await world.tasks()] == ["next", "next"]
        assert "did you mean 'next'" in (await failure(world.apply(cluster="nxt"))).message


async def test_launches_that_are_turned_away_slow_down_but_never_fail_the_rollout():
    async with World() as world:
        world.engine.turns_away = True
        asked = await world.apply()
        await asyncio.sleep(60)
        assert sum(operation.HasField("accept") for operation in world.engine.operations) < 20
        world.engine.turns_away = False
        await world.done(asked, within=12)


async def test_a_task_tries_another_host_after_failing_on_the_emptiest():
    async with World(hosts=2) as world:
        await world.deploy(instances=2)
        world.engine.cursed_hosts.add("h1")
        world.engine.crash(world.engine.live(host="h1")[0])
        await world.steady(within=10)
        assert world.engine.layout("web") == {"h2": 2}


async def test_a_zone_rule_on_an_attribute_that_no_host_has_is_refused():
    async with World({"h1": {"zone": "a"}}) as world:
        assert (
            "did you mean 'zone'"
            in (await failure(world.apply(sla={"one_at_a_time": "zoen"}))).message
        )


async def test_ports_come_in_the_order_in_which_they_were_asked_for():
    async with World() as world:
        await world.deploy(resources={"fixed_ports": [0, 31005], "ports": 1})
        [task] = await world.tasks()
        assert (task.ports[1], len(set(task.ports))) == (31005, 3)
