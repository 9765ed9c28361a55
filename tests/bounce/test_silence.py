"""Silence means healthy: each trouble raises one alert, which lasts as long as its cause."""

import asyncio

import pytest

from changeover import api
from tests.simulation.world import World

UNIQUE = {"instances": 2, "constraints": [["hostname", "UNIQUE"]]}


async def counts(world):
    return [len(await world.events("bounce", f"alert.{what}")) for what in ("firing", "resolved")]


async def until_firing(world, wanted, within):
    async def are_firing():
        return await world.firing() == wanted

    await world.until(are_firing, within)


async def keep_crashing(world, every):
    while True:
        await asyncio.sleep(every)
        for process in world.engine.serving("web")[:1]:
            world.engine.crash(process)


@pytest.mark.parametrize("sla", [{}, {"count": 0}])
async def test_an_app_that_is_down_raises_an_alert_that_outlives_restarts_and_edits(sla):
    async with World(hosts=2) as world:
        await world.deploy(instances=2, lost_after="1h", sla=sla)
        for host in ("h1", "h2"):
            world.engine.set_reachable(host, False)
        await asyncio.sleep(50)
        assert not await world.firing()
        await until_firing(world, {"AppBelowFloor"}, within=15)
        [alert] = (await world.alerts.ListAlerts(api.ListAlertsRequest(app="web"))).alerts
        assert "web has 0 of 2 available" in alert.message

        await world.restart("bounce")
        await asyncio.sleep(40)
        await world.restart("cluster", down_for=40)
        await world.until(lambda: world.apply(instances=2, lost_after="2h", sla=sla))
        await asyncio.sleep(120)
        assert await counts(world) == [1, 0]
        for host in ("h1", "h2"):
            world.engine.set_reachable(host, True)
        await until_firing(world, set(), within=35)


async def test_ordinary_work_raises_none():
    async with World() as world:
        slow = {"env": {"START": "300"}, "health_check": {"tcp": True, "grace_period": "10m"}}
        await world.done(await world.apply(instances=2, **slow), within=400)
        await world.done(await world.scale(4), within=400)
        await world.deploy(build="2", instances=4, bounce={"max_surge": 0}, sla={"count": 2})
        await world.drain("h1")
        world.engine.crash(world.engine.live("web")[0])
        await world.restart("cluster", down_for=20)
        await asyncio.sleep(300)
        assert not await world.events("bounce", "alert.firing")


@pytest.mark.parametrize("every", [5, 200])
async def test_a_crash_loop_after_the_rollout_is_one_alert_and_is_never_steady(every):
    async with World() as world:
        await world.deploy(backoff={"max": "5s"})
        crashing = asyncio.create_task(keep_crashing(world, every))
        await until_firing(world, {"AppCrashLooping"}, within=5 * every)
        for _ in range(40):
            await asyncio.sleep(every / 10)
            assert (await world.app()).status.phase == api.AppStatus.PHASE_CHANGING
        assert "tasks of web keep failing in 1 slot" in await world.explain("web")
        assert world.metric("bounce", "changeover_app_crash_looping", app="web") == 1
        assert await counts(world) == [1, 0]

        crashing.cancel()
        await until_firing(world, set(), within=2 * every + 100)
        await world.steady()


async def test_a_crash_loop_of_the_stable_version_is_heard_of_while_a_canary_holds():
    async with World() as world:
        settings = {"canary": {"steps": [{"instances": 1, "hold": "manual"}]}}
        await world.deploy(instances=4, **settings)
        app = await world.apply(build="2", instances=4, **settings)
        await asyncio.sleep(10)
        [canary] = [p.task for p in world.engine.serving("web") if p.task.version == app.version]
        slot = (canary.slot + 1) % 4
        for _ in range(3):
            assert not await world.firing()
            [victim] = [p for p in world.engine.serving("web") if p.task.slot == slot]
            world.engine.crash(victim)
            await asyncio.sleep(10)
        assert await world.firing() == {"AppCrashLooping"}
        await until_firing(world, set(), within=120)
        assert (await world.app()).rollout.state == api.Rollout.STATE_ACTIVE


async def test_crashes_that_are_far_apart_are_no_loop():
    async with World() as world:
        await world.deploy()
        for _ in range(4):
            world.engine.crash(world.engine.live("web")[0])
            await asyncio.sleep(620)
        assert not await world.events("bounce", "alert.firing")


@pytest.mark.parametrize("gone", ["engine", "cluster"])
async def test_a_cluster_that_stays_disconnected_is_one_alert_and_not_one_for_each_app(gone):
    async with World() as world:
        await world.deploy("web")
        await world.deploy("api")
        await world.kill(gone)
        await until_firing(world, {"ClusterDisconnected"}, within=70)
        assert world.metric("bounce", "changeover_cluster_connected", cluster="main") == 0
        await world.restart("bounce")
        await asyncio.sleep(300)
        assert await counts(world) == [1, 0]
        world.start(gone)
        await until_firing(world, set(), within=40)


async def test_an_app_with_data_stays_in_alarm_when_its_host_is_deleted():
    async with World() as world:
        await world.deploy(instances=3, volumes=[{"path": "data", "size": "1GiB"}])
        await world.drain("h1")
        await until_firing(world, {"AppStuck", "DrainStuck"}, within=5)
        world.engine.remove_host("h1")
        await asyncio.sleep(1200)
        assert await world.firing() == {"AppStuck"}
        assert await counts(world) == [2, 1]


async def test_an_app_that_stays_short_above_its_floor_is_stuck_in_the_end():
    async with World(alerts={"stuck_after": "2m", "sensu": "off"}) as world:
        await world.deploy(instances=3, volumes=[{"path": "data", "size": "1GiB"}])
        world.engine.remove_host("h1")
        await until_firing(world, {"AppStuck"}, within=130)


async def test_looking_again_at_a_stuck_app_does_not_make_its_alerts_flap():
    async with World(hosts=2) as world:
        await world.deploy(**UNIQUE)
        await world.apply(build="2", bounce={"progress_deadline": "10h"}, **UNIQUE)
        await world.drain("h2")
        await until_firing(world, {"AppStuck", "DrainStuck"}, within=5)
        for turn in range(20):
            world.engine.hosts["h2"].capacity.memory_bytes += 2**20 * (-1) ** turn
            world.engine._report().hosts.append(world.engine.hosts["h2"])
            await asyncio.sleep(30)
        assert await counts(world) == [2, 0]
        assert len(await world.events("bounce", "app.stuck")) == 1

        world.engine.add_host("h3")
        world.engine.add_host("h4")
        await until_firing(world, set(), within=5)


async def test_the_metrics_give_the_wanted_size_and_the_rollouts_state():
    async with World() as world:
        await world.deploy(env={"START": "20"}, instances=3)
        await world.deploy(build="2", instances=3)
        state = "changeover_app_rollout_state"
        assert world.metric("bounce", "changeover_app_instances", app="web") == 3
        assert world.metric("bounce", state, app="web", state="rolled_forward") == 1
        await world.bounce.RollBackApp(api.RollBackAppRequest(name="web"))
        assert world.metric("bounce", state, app="web", state="rolling_back") == 1
        assert world.metric("bounce", state, app="web", state="rolled_forward") == 0
