"""Agents that the master lists but is not in touch with."""

import asyncio

import pytest

from changeover import api
from tests.mesos.world import MesosWorld

CHECKED = {"health_check": {"tcp": True, "interval": "1s"}}
SIX = {"instances": 6, "sla": {"count": 5}, **CHECKED}


async def endpoint_hosts(world):
    watch = world.cluster.WatchEndpoints(api.WatchEndpointsRequest(app="web"))
    first = await anext(watch)
    await watch.aclose()
    return sorted(endpoint.host for endpoint in first.endpoints)


@pytest.mark.parametrize("ago", [0, 3, 20])
async def test_a_bounce_does_not_count_the_tasks_of_an_agent_that_has_just_died(ago):
    async with MesosWorld(3) as world:
        await world.deploy(**SIX)
        world.kill_machine(world.agents[0])
        await asyncio.sleep(ago)
        await world.done(await world.apply(build="2", lost_after="1m", **SIX), within=300)
        assert world.lowest["web"] == 4  # What the death left.
        assert len(world.serving()) == 6


async def test_a_permit_is_refused_the_moment_after_an_agent_has_died():
    async with MesosWorld(3) as world:
        await world.deploy(**SIX)
        alive = next(task for task in await world.tasks() if task.host == "a2")
        world.kill_machine(world.agents[0])
        asked = api.AcquirePermitsRequest(
            holder="me", apps=[{"app": "web", "removals": [{"task_id": alive.id}]}]
        )
        [verdict] = (await world.sla.AcquirePermits(asked)).verdicts
        assert verdict.blocker.kind == api.Blocker.KIND_FLOOR


async def test_a_dead_agents_tasks_leave_the_endpoints_and_stay_out_when_mesos_calls_them_healthy():
    async with MesosWorld(3) as world:
        await world.deploy(**SIX)
        world.kill_machine(world.agents[0])
        await asyncio.sleep(20)
        assert await endpoint_hosts(world) == ["a2", "a2", "a3", "a3"]
        assert "lost its connection to the master" in await world.said("host.silent")
        await world.restart("cluster")  # Which reconciles every task.
        await asyncio.sleep(5)
        assert await endpoint_hosts(world) == ["a2", "a2", "a3", "a3"]


@pytest.mark.parametrize(("away", "least_endpoints"), [(7, 6), (40, 4)])
async def test_an_agent_that_restarts_keeps_its_tasks(away, least_endpoints):
    async with MesosWorld(3) as world:
        await world.deploy(**SIX)
        world.mesos.disconnect_agent(world.agents[0])
        await asyncio.sleep(away)
        assert (await world.app()).status.available == 4
        assert len(await endpoint_hosts(world)) == least_endpoints
        world.mesos.return_agent(world.agents[0])
        await world.once(world.app, lambda app: app.status.available == 6)
        assert len(world.mesos.launched) == len(world.serving()) == 6


async def test_a_deactivated_agent_is_only_cordoned():
    async with MesosWorld(3) as world:
        await world.deploy(**SIX)
        world.agents[0].is_deactivated = True
        await asyncio.sleep(60)
        host = (await world.hosts())["a1"]
        assert (host.cordoned, host.unreachable) == (True, False)
        assert (await world.app()).status.available == 6


async def test_an_agent_that_dies_during_an_election_is_unreachable_and_its_tasks_are_replaced():
    async with MesosWorld(3, ports=(5050, 5051)) as world:
        await world.deploy(lost_after="10s", **SIX)
        dead, *others = world.agents
        world.kill_machine(dead)
        await world.mesos.leader.stop()
        world.mesos.elect(world.masters[0])
        for agent in others:
            world.mesos.return_agent(agent)
        await world.says("web", "cannot be reached", within=45)
        assert "a1: its agent has not joined the new master" in await world.said("host.silent")
        await world.until(lambda: len(world.serving()) == 6, within=30)
        assert dead.state == "recovered"
