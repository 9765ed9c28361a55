"""Reservations and volumes, ours and other people's."""

import asyncio
import json

import pytest

from changeover import api
from tests.mesos import ledger
from tests.mesos.world import MesosWorld
from tests.simulation.world import failure

DATA = {"volumes": [{"path": "data", "size": "100MiB"}, {"path": "wal", "size": "1000000B"}]}


async def delete(world):
    await world.bounce.DeleteApp(api.DeleteAppRequest(name="web"))


async def test_volumes_outlast_bounces_and_go_with_their_reservation():
    async with MesosWorld(1, offers={"reservation_grace": "1m"}) as world:
        whole, destroyed = world.agents[0].total.copy(), []
        world.mesos.volume_destroyed = destroyed.append
        await world.deploy(resources={"cpus": 1, "disk": "10MiB"}, **DATA)
        await world.deploy(resources={"cpus": 1.5, "memory": "100000001B"}, **DATA)
        await world.restart("cluster")
        await world.deploy(resources={"cpus": 0.5}, **DATA)
        first, *others = (ledger.volumes(task.resources) for task in world.mesos.launched)
        assert (sorted(first.values()), others) == (["data", "wal"], [first, first])
        assert (await world.hosts())["a1"].capacity.cpus == 4

        await delete(world)
        await asyncio.sleep(50)
        assert not destroyed
        await world.until(lambda: world.agents[0].total == whole)
        assert sorted(destroyed) == sorted(first)


async def test_an_offer_from_before_a_task_ended_does_not_hide_its_reservation():
    settings = {"reservation_grace": "0s", "refuse_for": "0s", "hold_forever": True}
    async with MesosWorld(1, offers=settings) as world:
        whole = world.agents[0].total.copy()
        await world.deploy(**DATA)
        await world.restart("offers")  # Which looks round, and holds what it is offered.
        await world.until(lambda: world.mesos.offers)
        await delete(world)
        await world.until(lambda: world.agents[0].total == whole)


async def test_static_reservations_are_used_first_and_other_frameworks_are_left_alone():
    world = MesosWorld(0)
    agent = world.add_agent("a1", cpus=1)
    marathon = [{"labels": {"labels": [{"key": "a", "value": "b"}]}, "role": "changeover"}]
    theirs = ledger.Kind("cpus", json.dumps([marathon[0] | {"type": "DYNAMIC"}]))
    agent.total += ledger.of(role="changeover", cpus=2) + ledger.of(role="other", cpus=8)
    agent.total[theirs] = 16_000
    async with world:
        await world.deploy(resources={"cpus": 2.5})
        assert (await world.hosts())["a1"].capacity.cpus == 3
        assert world.live()[0].resources == (
            ledger.of(role="changeover", cpus=2)
            + ledger.of([(await world.tasks())[0].ports[0]], cpus=0.5, mem=64)
        )


@pytest.mark.parametrize("forbidden", ["RESERVE", "CREATE"])
async def test_a_refused_reservation_is_explained_and_pins_nothing(forbidden):
    async with MesosWorld(1) as world:
        world.mesos.forbidden_operations.add(forbidden)
        asked = await world.apply(**DATA)
        await world.says("web", f"Not authorized to {forbidden.lower()}")
        world.mesos.forbidden_operations.clear()
        await world.done(asked)
        assert len(ledger.volumes(world.live()[0].resources)) == 2


async def test_a_refused_destruction_is_reported_and_tried_again():
    async with MesosWorld(1, offers={"reservation_grace": "0s"}) as world:
        whole = world.agents[0].total.copy()
        await world.deploy(**DATA)
        world.mesos.forbidden_operations.add("DESTROY")
        await delete(world)
        [event] = await world.until(lambda: world.events("offers", "reservation.rejected"))
        assert "Not authorized to destroy" in event.message
        world.mesos.forbidden_operations.clear()
        await world.until(lambda: world.agents[0].total == whole)


async def test_a_volume_that_someone_destroyed_is_not_made_again_empty():
    async with MesosWorld(1) as world:
        await world.deploy(**DATA)
        await world.done(await world.scale(0))
        world.agents[0].total = ledger.without(world.agents[0].total, disk="{}")
        await world.scale(1)
        await world.says("web", "its volume data is missing")
        assert len(world.mesos.launched) == 1


async def test_a_task_never_starts_without_its_volume():
    async with MesosWorld(1, role="*") as world:
        error = await failure(world.apply(volumes=[{"path": "var/data", "size": "1MiB"}]))
        assert "has a slash" in error.message
        await world.apply(volumes=[{"path": "data", "size": "1MiB"}])
        await world.says("web", "set mesos.role")
        assert not world.mesos.launched


@pytest.mark.parametrize("static", [("cpus", "mem", "disk"), ("disk",), ("cpus", "mem")])
async def test_volumes_live_on_statically_reserved_resources(static):
    world = MesosWorld(0, offers={"reservation_grace": "1m"})
    amounts = {"cpus": 4, "mem": 4096, "disk": 1024}
    agent = world.add_agent("a1", **dict.fromkeys(static, 0))
    agent.total += ledger.of(role="changeover", **{name: amounts[name] for name in static})
    whole, destroyed = agent.total.copy(), []
    world.mesos.volume_destroyed = destroyed.append
    async with world:
        for build in "123":
            await world.deploy(build=build, resources={"cpus": 3, "disk": "10MiB"}, **DATA)
            await asyncio.sleep(40)
            assert (await world.hosts())["a1"].capacity.cpus == 4
            await world.restart("cluster")
        first, *others = (task.resources for task in world.mesos.launched)
        assert sorted(ledger.volumes(first).values()) == ["data", "wal"]
        assert ledger.without(first, reservations="[]")[ledger.Kind("cpus")] == 3000
        for other in others:
            assert ledger.volumes(other) == ledger.volumes(first)
            assert ledger.without(other, reservations="[]")[ledger.Kind("cpus")] == 3000

        await delete(world)
        await world.until(lambda: agent.total == whole, within=180)
        assert sorted(destroyed) == sorted(ledger.volumes(first))
