"""Every write to one of our pods. Each is safe to repeat."""

import asyncio

from changeover.cluster.drivers.kubernetes import names
from changeover.cluster.drivers.kubernetes.api_client import ApiClient, ApiError
from changeover.cluster.drivers.kubernetes.pod_status import note_on
from changeover.internal.v1.kubernetes_pb2 import KubernetesConfig
from changeover.specs.pods import Json

_WARNING = (
    "changeover's pods name this as their owner, so deleting it deletes them all. "
    "To keep them, use `kubectl delete --cascade=orphan`."
)


class PodWriter:
    def __init__(self, server: ApiClient, cluster: str, config: KubernetesConfig) -> None:
        self._server = server
        self._cluster = cluster
        self._config = config
        self._owner_uid = ""
        self._finding_owner = asyncio.Lock()

    async def find(self, name: str) -> str:
        """The uid of our pod of that name, straight from the server; or nothing."""
        pod = await self._server.find(self._path("pods", name))
        return str(pod["metadata"]["uid"]) if pod and note_on(pod, self._cluster) else ""

    async def create(self, pod: Json) -> str:
        """Returns the pod's uid."""
        owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": names.OWNER, "controller": True}
        pod["metadata"]["ownerReferences"] = [owner | {"uid": await self._owner()}]
        made = await self._server.call("POST", self._path("pods"), pod, fieldValidation="Strict")
        return str(made["metadata"]["uid"])

    async def set_gate(self, name: str, uid: str, serving: bool) -> None:
        condition = {"type": names.SERVING_GATE, "status": str(serving)}
        patch = {"metadata": {"uid": uid}, "status": {"conditions": [condition]}}
        await self._server.call("PATCH", self._path("pods", name, "status"), patch)

    async def delete(self, name: str, uid: str, grace_seconds: int | None = None) -> None:
        options: Json = {"preconditions": {"uid": uid}, "gracePeriodSeconds": grace_seconds}
        await self._server.delete(self._path("pods", name), options)

    def doubt_owner(self) -> None:
        """If it has been deleted, so would be every new pod that named it."""
        self._owner_uid = ""

    async def _owner(self) -> str:
        async with self._finding_owner:
            if not self._owner_uid:
                found = await self._server.find(self._path("configmaps", names.OWNER))
                self._owner_uid = (found or await self._make_owner())["metadata"]["uid"]
            return self._owner_uid

    async def _make_owner(self) -> Json:
        owner = {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": names.OWNER, "labels": names.labels_of(self._cluster)},
            "data": {"README": _WARNING},
        }
        try:
            return await self._server.call("POST", self._path("configmaps"), owner)
        except ApiError as error:
            if error.reason != "AlreadyExists":
                raise
            return await self._server.call("GET", self._path("configmaps", names.OWNER))

    def _path(self, *parts: str) -> str:
        return names.path_of(self._config.namespace, *parts)
