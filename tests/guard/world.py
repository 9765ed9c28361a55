"""The real services and the real driver, on virtual time, guarding a pretend Kubernetes."""

import asyncio
import contextlib

import pytest

from changeover import api
from changeover.cluster.drivers.kubernetes import webhook
from changeover.cluster.drivers.kubernetes.api_client import ApiError
from changeover.v1.guard_service_pb2_grpc import GuardServiceStub
from tests.guard.controllers import Controllers, version_of
from tests.guard.manifests import NAMESPACE, is_ready
from tests.guard.server import Server
from tests.kubernetes.pretend import KubernetesWorld


class GuardWorld(KubernetesWorld):
    def __init__(self, nodes=3, seed=0, **guard):
        files = {"certificate_file": "unused", "key_file": "unused"}
        super().__init__(nodes, Server(), seed, webhook=files, guard=guard)
        self.guard = GuardServiceStub(self.channel("bounce"))
        self.controllers = Controllers(self.server, self.now)
        self.fewest_ready, self.most_pods, self.removals = {}, {}, []
        self.server.on_put.append(self._count)
        self.server.on_removal.append(self.removals.append)
        for index, name in enumerate(self.server.all("nodes")):
            labels = {"topology.kubernetes.io/zone": "abc"[index % 3]}
            self.server.change("nodes", name, metadata={"labels": labels})

    async def __aenter__(self):
        self._patch = pytest.MonkeyPatch()
        self._patch.setattr(webhook, "serve", self._serve_webhook)
        return await super().__aenter__()

    async def __aexit__(self, *error):
        self._patch.undo()
        await super().__aexit__(*error)

    async def _serve_webhook(self, _env, _config, judges):
        self.server.judge = judges[webhook.GUARD_PATH]
        try:
            await asyncio.Event().wait()
        finally:
            self.server.judge = None

    def _count(self, kind, _):
        if kind == "pods":
            for name in self.fewest_ready:
                self.fewest_ready[name] = min(self.fewest_ready[name], len(self.ready(name)))
                self.most_pods[name] = max(self.most_pods[name], len(self.server.pods_of(name)))

    # What is true

    def workloads(self):
        return {**self.server.all("deployments"), **self.server.all("statefulsets")}

    def ready(self, name="web"):
        return list(filter(is_ready, self.server.pods_of(name)))

    def nodes_of(self, name="web"):
        return sorted(pod["spec"].get("nodeName", "") for pod in self.server.pods_of(name))

    def is_settled(self):
        """Each workload has just the pods that it asks for, and nothing of ours is left behind."""
        wanted = [
            (n, version_of(w))
            for n, w in self.workloads().items()
            for _ in range(w["spec"]["replicas"])
        ]
        pods = self.server.all("pods").values()
        found = [(pod["metadata"]["labels"]["app"], version_of(pod)) for pod in pods]
        is_marked = any("safe-to-evict" in str(pod["metadata"].get("annotations")) for pod in pods)
        is_clean = not (self.server.all("holds") or self.server.held_pods() or is_marked)
        return sorted(found) == sorted(wanted) and all(map(is_ready, pods)) and is_clean

    async def status(self, name="web"):
        listed = await self.guard.ListGuardedWorkloads(api.ListGuardedWorkloadsRequest())
        found = (each for each in listed.workloads if each.workload.app == f"{NAMESPACE}.{name}")
        return next(found, None)

    # What people do

    def put(self, *manifests):
        for manifest in manifests:
            self.server.put(f"{manifest['kind'].lower()}s", manifest)

    async def install(self, *manifests, within=120):
        """Returns once every pod is available, and from then on counts them."""
        self.put(*manifests)

        async def is_available():
            found = {name: await self.status(name) for name in self.workloads()}
            return all(s and s.available == s.workload.size for s in found.values())

        await self.until(self.is_settled)
        await self.until(is_available, within)
        for name in self.workloads():
            self.fewest_ready[name] = self.most_pods[name] = len(self.ready(name))

    def edit(self, name, **patch):
        self.server.change(f"{self.workloads()[name]['kind'].lower()}s", name, **patch)

    def roll_out(self, version, name="web"):
        self.edit(name, spec={"template": {"metadata": {"labels": {"version": version}}}})

    def cordon(self, *nodes, closed=True):
        for node in nodes:
            self.server.change("nodes", node, spec={"unschedulable": closed})

    def evict(self, pod):
        """Returns the refusal, if there is one."""
        try:
            self.server.evict_as("ada", pod["metadata"]["name"])
        except ApiError as error:
            return str(error)
        return ""

    async def kubectl_drain(self, *nodes):
        self.cordon(*nodes)
        pods = self.server.all("pods")
        while left := [pod for pod in pods.values() if pod["spec"].get("nodeName") in nodes]:
            for pod in left:
                self.evict(pod)
            await asyncio.sleep(5)

    @contextlib.asynccontextmanager
    async def draining(self, *nodes):
        """`kubectl drain` in the background, until the block ends."""
        drain = asyncio.create_task(self.kubectl_drain(*nodes))
        try:
            yield drain
        finally:
            drain.cancel()
