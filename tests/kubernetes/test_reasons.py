"""Whatever holds a pod up, someone says so."""

import asyncio

from changeover import api
from changeover.cluster.drivers.kubernetes.api_client import ApiError
from changeover.cluster.drivers.kubernetes.webhook import Request
from tests.kubernetes.pretend import NAMESPACE, KubernetesWorld

NO_SECRET = 'MountVolume.SetUp failed for volume "keys" : secret "keys" not found'


async def test_a_pod_that_loses_its_app_label_is_replaced():
    async with KubernetesWorld() as world:
        await world.deploy()
        [name] = world.pods()
        world.server.change("pods", name, metadata={"labels": {"changeover/app": None}})
        await world.until(lambda: name not in world.pods())
        await world.steady()
        [event] = await world.events("bounce", "task.failed")
        assert "label changeover/app was changed" in event.message


async def test_a_pod_that_is_not_ready_has_the_kubelets_latest_warning():
    async with KubernetesWorld() as world:
        server = world.server
        server.plays_kubelet = False
        await world.apply()
        [name] = await world.until(world.pods)
        server.warn(name, "FailedMount", NO_SECRET)
        await world.says("web", f"FailedMount: {NO_SECRET}")

        server.set_ready(name, False)
        await world.says("web", "its pod is not ready")
        server.warn(name, "Unhealthy", "Readiness probe failed: statuscode: 404")
        await world.says("web", "statuscode: 404")

        server.plays_kubelet = True
        server.set_ready(name)
        await world.steady()
        assert (await world.task(name)).message == ""


async def test_the_log_of_a_pod_that_never_began_is_that_of_its_init_container():
    async with KubernetesWorld() as world:
        server = world.server
        server.plays_kubelet = False
        await world.apply()
        [name] = await world.until(world.pods)
        status = {
            "phase": "Failed",
            "initContainerStatuses": [{"name": "setup", "state": {"terminated": {"exitCode": 1}}}],
            "containerStatuses": [{"name": "main", "state": {"waiting": {}}}],
        }
        server.change("pods", name, status=status)
        server.logs[name, "setup"] = b"no such table\n"
        await asyncio.sleep(0.1)
        log = await world.cluster.ReadLog(api.ReadLogRequest(task_id=name))
        assert log.data == b"no such table\n"


async def test_a_refused_eviction_names_the_node():
    async with KubernetesWorld(nodes=1) as world:
        await world.deploy()
        refusal = world.driver.judge(Request(True, NAMESPACE, *world.pods()))
        assert "`changeover explain n1`" in refusal


async def test_a_cluster_whose_nodes_are_anothers_says_so():
    async with KubernetesWorld(twin="second") as world:
        owner = (await world.until(lambda: world.host("n1"))).cluster
        await world.apply(cluster="second" if owner == "kubernetes" else "kubernetes")
        await world.says("web", f"cluster {owner} has hosts of the same names")
        assert len(await world.events("cluster", "cluster.hosts_ignored")) == 1


async def test_the_rights_of_an_earlier_release_are_enough():
    def forbid(method, path):
        if path.endswith(("/events", "/resourcequotas")) or "/persistentvolumes/" in path:
            raise ApiError(403, "forbidden")

    async with KubernetesWorld() as world:
        world.server.before = forbid
        await world.restart("cluster")
        await world.deploy(volumes=[{"path": "data", "size": "1GiB"}])
        await asyncio.sleep(600)
        assert len(world.server.called("GET", "/events")) < 25
