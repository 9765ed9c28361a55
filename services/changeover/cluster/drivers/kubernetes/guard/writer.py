"""Every write that guarding makes to a pod or a Hold. Each is safe to repeat.

None touches a workload or a pod's spec, so there is nothing for an autoscaler or GitOps to undo.
"""

from changeover.cluster.drivers.kubernetes import names
from changeover.cluster.drivers.kubernetes.api_client import ApiClient, ApiError
from changeover.cluster.drivers.kubernetes.guard.objects import Workload
from changeover.cluster.drivers.kubernetes.guard.pods import (
    HOLD,
    HOLD_VERSION,
    SAFE_TO_EVICT,
    SAFE_TO_EVICT_IS_OURS,
    Pod,
    hold_name,
)
from changeover.specs.pods import OUR_PREFIX, Json

ALL_HOLDS = f"/apis/{HOLD_VERSION}/holds"


class GuardWriter:
    def __init__(self, server: ApiClient) -> None:
        self._server = server

    async def hold(self, pod: Pod, deployment: Workload) -> None:
        """The ReplicaSet stops counting the pod, and so starts another.

        It stays an owner, so that deleting the Hold frees the pod and does not delete it.
        """
        hold = (await self._make_hold(pod, deployment))["metadata"]
        as_owner = {"apiVersion": HOLD_VERSION, "kind": HOLD, "name": hold["name"]}
        owners = [
            {"uid": pod.replica_set_uid, "controller": False},
            {"uid": hold["uid"], "controller": True, **as_owner},
        ]
        # cluster-autoscaler will not move a pod whose controller is of an unknown kind.
        marks = {} if pod.has_safe_to_evict else {SAFE_TO_EVICT: "true", SAFE_TO_EVICT_IS_OURS: ""}
        await self._patch(pod, ownerReferences=owners, annotations=marks)

    async def release(self, pod: Pod) -> None:
        """As the garbage collector and the ReplicaSet would once the Hold had gone, but at once."""
        owners = [
            {"uid": pod.controller.uid, "$patch": "delete"},
            {"uid": pod.replica_set_uid, "controller": True},
        ]
        await self._patch(pod, ownerReferences=owners)

    async def unmark(self, pod: Pod) -> None:
        await self._patch(pod, annotations={SAFE_TO_EVICT: None, SAFE_TO_EVICT_IS_OURS: None})

    async def delete_hold(self, namespace: str, name: str) -> None:
        """Not by the name in a pod's owner reference, which is unchecked text."""
        await self._server.delete(f"{_holds_in(namespace)}/{name}")

    async def nudge(self, pod: Pod, now: int) -> None:
        """A refused controller backs off for up to 1000 s, unless one of its pods changes."""
        await self._patch(pod, annotations={f"{OUR_PREFIX}nudged": str(now)})

    async def evict(self, pod: Pod) -> None:
        await self._server.evict(pod.namespace, pod.name, pod.uid)

    async def delete(self, pod: Pod) -> None:
        path = names.path_of(pod.namespace, "pods", pod.name)
        await self._server.delete(path, {"preconditions": {"uid": pod.uid}})

    async def _make_hold(self, pod: Pod, deployment: Workload) -> Json:
        name, uid = deployment.metadata.name, deployment.metadata.uid
        owner = {"apiVersion": "apps/v1", "kind": deployment.kind, "name": name, "uid": uid}
        hold = {
            "apiVersion": HOLD_VERSION,
            "kind": HOLD,
            "metadata": {"name": hold_name(name, pod), "ownerReferences": [owner]},
            # A budget adds up its pods' controllers' scales, and this pod is not one more replica.
            "spec": {"replicas": 0, "pod": pod.name},
        }
        try:
            return await self._server.call("POST", _holds_in(pod.namespace), hold)
        except ApiError as error:
            if error.reason != "AlreadyExists":
                raise
        return await self._server.call("GET", f"{_holds_in(pod.namespace)}/{hold_name(name, pod)}")

    async def _patch(self, pod: Pod, **metadata: object) -> None:
        """Owners merge by uid, so if the pod's have changed, the result is refused as invalid."""
        path = names.path_of(pod.namespace, "pods", pod.name)
        await self._server.call("PATCH", path, {"metadata": {"uid": pod.uid, **metadata}})


def _holds_in(namespace: str) -> str:
    return f"/apis/{HOLD_VERSION}/namespaces/{namespace}/holds"
