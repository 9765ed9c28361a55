"""A volume goes wherever its node affinity allows, and nowhere else."""

import asyncio

import pytest

from changeover import api
from tests.kubernetes.managed import in_zone, managed

DATA = [{"path": "data", "size": "200GiB"}]  # More than a node's own disk.


async def deployed(world, **fields):
    await world.deploy(volumes=DATA, **fields)
    await asyncio.sleep(10)
    return list(world.server.all("persistentvolumeclaims"))


async def test_a_network_volume_outlives_its_node():
    async with managed("a") as world:
        server = world.server
        claims = await deployed(world)
        server.add_node("far", "b")
        server.delete_node("n1")
        await world.restart("cluster", "offers")
        await world.says("web", "the reach of its volume refused 1 host")
        assert "release" not in await world.explain("web")
        [placeholder] = await world.until(server.placeholders)
        assert list(placeholder["spec"]["affinity"]["nodeAffinity"].values()) == [in_zone("a")]

        server.add_node("n2", "a")
        await world.steady()
        [task] = await world.tasks()
        [held] = (await world.offers.ListReservations(api.ListReservationsRequest())).reservations
        assert (task.host, held.host, await world.host("n1")) == ("n2", "n2", None)
        assert list(server.all("persistentvolumeclaims")) == claims


async def test_a_drain_moves_a_network_volume_once_there_is_a_node_for_it():
    async with managed("a") as world:
        claims = await deployed(world)
        world.server.add_node("far", "b")
        await world.drain("n1")
        await world.says("web", "is pinned to n1")

        world.server.add_node("n2", "a")
        await world.drained("n1")
        await world.steady()
        assert [task.host for task in await world.tasks()] == ["n2"]
        assert list(world.server.all("persistentvolumeclaims")) == claims
        [old] = [
            u
            for u in (await world.cluster.ListHosts(api.ListHostsRequest())).hosts
            if u.host.name == "n1"
        ]
        assert old.free.cpus == 4


async def test_a_dry_run_shows_where_a_network_volume_would_go():
    async with managed("a") as world:
        await deployed(world)
        world.server.add_node("far", "b")
        world.server.add_node("n2", "a")
        await asyncio.sleep(1)
        forecast = (await world.bounce.PlanDrain(api.PlanDrainRequest(hosts=["n1"]))).forecast
        steps = [(step.action, step.host) for step in forecast.steps]
        assert steps == [(api.Step.ACTION_STOP, "n1"), (api.Step.ACTION_START, "n2")]
        assert forecast.finishes


async def test_a_network_volume_waits_for_a_silent_node_that_may_still_be_writing():
    async with managed("a") as world:
        await deployed(world)
        pods = world.pods()
        world.server.add_node("n2", "a")
        silent = {"conditions": [{"type": "Ready", "status": "Unknown"}]}
        world.server.change("nodes", "n1", status=silent)
        await asyncio.sleep(3600)
        assert world.pods() == pods


async def test_a_released_volume_is_destroyed_though_its_node_has_gone():
    async with managed("a") as world:
        await deployed(world)
        world.server.delete_node("n1")
        await world.bounce.DeleteApp(api.DeleteAppRequest(name="web"))
        await asyncio.sleep(3700)
        assert (world.server.all("persistentvolumeclaims"), await world.host("n1")) == ({}, None)


@pytest.mark.parametrize("why", ["it is a folder on the node", "it cannot be read"])
async def test_any_other_volume_stays_with_its_node(why):
    async with managed("a", forbidden=["persistentvolumes"]) as world:
        server = world.server
        [claim] = await deployed(world)
        if why == "it is a folder on the node":
            server.change(
                "persistentvolumes",
                claim,
                spec={"csi": None, "nodeAffinity": None, "hostPath": {"path": "/a"}},
            )
            server.forbidden.clear()
        await asyncio.sleep(600)
        server.add_node("n2", "a")
        server.delete_node("n1")
        await asyncio.sleep(600)
        await world.says("web", "has its data on n1")
        assert not world.pods()


@pytest.mark.parametrize("zone", ["c", None])
async def test_a_claim_in_the_template_is_placed_where_it_can_be_mounted(zone):
    volumes = [{"name": "shared", "persistentVolumeClaim": {"claimName": "mine"}}]
    async with managed("abc") as world:
        world.server.add_claim("mine", zone)
        await world.deploy(instances=3, pod_template={"spec": {"volumes": volumes}})
        assert len({task.host for task in await world.tasks()}) == 1
        assert len(world.server.called("POST", "/pods")) == 3


async def test_an_ephemeral_claim_is_told_its_node():
    volumes = [{"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": {}}}}]
    async with managed("a") as world:
        await world.deploy(pod_template={"spec": {"volumes": volumes}})
        [pod] = world.server.all("pods").values()
        metadata = pod["spec"]["volumes"][0]["ephemeral"]["volumeClaimTemplate"]["metadata"]
        assert metadata["annotations"] == {"volume.kubernetes.io/selected-node": "n1"}
