"""Kubernetes' own controllers, scheduler and kubelets, as far as guarding meets them."""

import asyncio
import copy
import math
from collections import Counter
from datetime import UTC, datetime

from changeover.cluster.drivers.kubernetes.api_client import ApiError
from tests.guard.manifests import NAMESPACE, controller_of, is_ready

REVISION = "deployment.kubernetes.io/revision"
ACCOUNT = "system:serviceaccount:kube-system:{}-controller"
_PLURALS = ("deployments", "replicasets", "statefulsets", "holds")


def version_of(found):
    metadata = found["spec"].get("template", found)["metadata"]
    return metadata["labels"]["version"]


def _as_owner(kind, found):
    name, uid = found["metadata"]["name"], found["metadata"]["uid"]
    return [{"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": uid, "controller": True}]


class Controllers:
    def __init__(self, server, now):
        self.start_seconds = 2
        self.pods_per_node = 100
        self.broken_versions = set()  # Their pods never turn ready.
        self.ready_at = {}  # By uid.
        self.is_scaling_down = False  # While it makes a deletion that is no part of a rollout.
        self.refused_scale_downs = {}  # Since when, by controller.
        self._server, self._now = server, now
        self._loop = asyncio.get_running_loop()
        self._is_due, self._made = False, 0
        self._retry_at, self._failures = {}, Counter()
        server.on_put.append(self._see)

    def _see(self, kind, found):
        if kind == "events":
            return
        # A change to a controller or to one of its pods ends its back-off.
        for name in (found["metadata"]["name"], controller_of(found).get("name")):
            self._retry_at.pop(name, None)
        self.wake()

    def wake(self):
        if not self._is_due:
            self._is_due = True
            self._loop.call_later(0.02, self._sync)

    def _sync(self):
        self._is_due = False
        self._collect_garbage()
        for kind, sync in (
            ("deployments", self._sync_deployment),
            ("replicasets", self._sync_replica_set),
            ("statefulsets", self._sync_stateful_set),
            ("pods", self._schedule),
        ):
            for found in list(self._server.all(kind).values()):
                sync(found)

    def _active(self, controller):
        return [
            pod
            for pod in self._server.all("pods").values()
            if controller_of(pod).get("uid") == controller["metadata"]["uid"]
            and "deletionTimestamp" not in pod["metadata"]
        ]

    def _collect_garbage(self):
        server = self._server
        alive = {o["metadata"]["uid"] for kind in _PLURALS for o in server.all(kind).values()}
        for kind in ("replicasets", "holds", "pods"):
            for name, found in list(server.all(kind).items()):
                owners = found["metadata"].get("ownerReferences", [])
                left = [owner for owner in owners if owner["uid"] in alive]
                if owners and not left and kind == "pods":
                    server.delete_as("generic-garbage-collector", name)
                elif owners and not left:
                    server.remove(kind, name)
                elif left != owners:
                    server.change(kind, name, metadata={"ownerReferences": left})
                elif left and not controller_of(found):  # Its ReplicaSet adopts it.
                    adopted = [left[0] | {"controller": True}]
                    server.change(kind, name, metadata={"ownerReferences": adopted})

    # Deployments

    def _replica_sets(self, deployment_uid):
        """The newest last."""
        every = self._server.all("replicasets").values()
        sets = [each for each in every if controller_of(each)["uid"] == deployment_uid]
        return sorted(sets, key=lambda each: int(each["metadata"]["annotations"][REVISION]))

    def _sync_deployment(self, deployment):
        spec, sets = deployment["spec"], self._replica_sets(deployment["metadata"]["uid"])
        old = [each for each in sets if version_of(each) != version_of(deployment)]
        is_recreated = spec.get("strategy", {}).get("type") == "Recreate"
        if is_recreated or not spec["replicas"]:
            for each in old:
                self._scale(each, 0)
            if is_recreated and any(map(self._active, old)):
                return
        new = self._newest(deployment, sets)
        size, total = spec["replicas"], sum(each["spec"]["replicas"] for each in (*old, new))
        room = max(size + math.ceil(size / 4) - total, 0)
        self._scale(new, min(new["spec"]["replicas"] + room, size))

        def available(replica_set):
            return sum(map(is_ready, self._active(replica_set)))

        least, total = size - size // 4, sum(each["spec"]["replicas"] for each in (*old, new))
        spare = total - least - max(new["spec"]["replicas"] - available(new), 0)
        for each in old:
            fewer = max(min(spare, each["spec"]["replicas"]), 0)
            self._scale(each, each["spec"]["replicas"] - fewer)
            spare -= fewer

    def _newest(self, deployment, sets):
        name = f"{deployment['metadata']['name']}-{version_of(deployment)}"
        if not sets or sets[-1]["metadata"]["name"] != name:
            revision = 1 + (int(sets[-1]["metadata"]["annotations"][REVISION]) if sets else 0)
            owners = _as_owner("Deployment", deployment)
            fresh = {
                "metadata": {"name": name, "namespace": NAMESPACE, "ownerReferences": owners},
                "spec": {"replicas": 0, "template": copy.deepcopy(deployment["spec"]["template"])},
            }
            found = self._server.all("replicasets").get(name, fresh)
            found["metadata"]["annotations"] = {REVISION: str(revision)}
            self._server.put("replicasets", found)
        return self._server.all("replicasets")[name]

    def _scale(self, replica_set, replicas):
        if replica_set["spec"]["replicas"] != replicas:
            name = replica_set["metadata"]["name"]
            self._server.change("replicasets", name, spec={"replicas": replicas})

    def _sync_replica_set(self, replica_set):
        pods, name = self._active(replica_set), replica_set["metadata"]["name"]
        for _ in range(replica_set["spec"]["replicas"] - len(pods)):
            self._made += 1
            self._create(f"{name}-{self._made}", "ReplicaSet", replica_set)
        pods.sort(key=lambda pod: (is_ready(pod), -self.ready_at.get(pod["metadata"]["uid"], 0)))
        is_newest = self._replica_sets(controller_of(replica_set)["uid"])[-1] is replica_set
        surplus = pods[: max(len(pods) - replica_set["spec"]["replicas"], 0)]
        self._delete("replicaset", name, surplus, is_scale_down=is_newest)

    # StatefulSets

    def _sync_stateful_set(self, found):
        name, size, version = (
            found["metadata"]["name"],
            found["spec"]["replicas"],
            version_of(found),
        )
        names, pods = [f"{name}-{ordinal}" for ordinal in range(size)], self._active(found)
        for missing in [each for each in names if each not in self._server.all("pods")]:
            self._create(missing, "StatefulSet", found)
        surplus = [pod for pod in pods if pod["metadata"]["name"] not in names]
        outdated = [pod for pod in pods if version_of(pod) != version]
        outdated.sort(key=lambda pod: pod["metadata"]["name"])
        is_whole = sum(map(is_ready, pods)) == size
        self._delete("statefulset", name, surplus or outdated[-1:] * is_whole, bool(surplus))
        if found.get("status", {}).get("updateRevision") != version:
            self._server.change("statefulsets", name, status={"updateRevision": version})

    # Pods

    def _create(self, name, kind, controller):
        labels = controller["spec"]["template"]["metadata"]["labels"]
        metadata = {
            "name": name,
            "namespace": NAMESPACE,
            "labels": {**labels, "controller-revision-hash": labels["version"]},
            "ownerReferences": _as_owner(kind, controller),
        }
        self._server.put("pods", {"metadata": metadata, "spec": {}, "status": {"phase": "Pending"}})

    def _delete(self, account, controller, pods, is_scale_down):
        if self._retry_at.get(controller, 0) > self._loop.time():
            return
        was_refused, self.is_scaling_down = False, is_scale_down
        for pod in pods:
            try:
                self._server.delete_as(ACCOUNT.format(account), pod["metadata"]["name"])
            except ApiError:
                was_refused = True
        self.is_scaling_down = False
        if was_refused and is_scale_down:
            self.refused_scale_downs.setdefault(controller, self._loop.time())
        else:
            self.refused_scale_downs.pop(controller, None)
        self._failures[controller] = (self._failures[controller] + 1) * was_refused
        if was_refused:  # The real ones begin at 5 ms, and get this far within seconds.
            wait = min(10 * 2 ** self._failures[controller], 1000)
            self._retry_at[controller] = self._loop.time() + wait
            self._loop.call_later(wait + 0.01, self.wake)

    def _schedule(self, pod):
        if pod["spec"].get("nodeName") or "deletionTimestamp" in pod["metadata"]:
            return
        server, name = self._server, pod["metadata"]["name"]
        load = Counter(each["spec"].get("nodeName") for each in server.all("pods").values())
        nodes = [
            node
            for node, found in server.all("nodes").items()
            if not found["spec"].get("unschedulable") and load[node] < self.pods_per_node
        ]
        if nodes:
            status = {"phase": "Running", "conditions": [self._condition("PodScheduled", True)]}
            server.change(
                "pods", name, spec={"nodeName": min(nodes, key=load.__getitem__)}, status=status
            )
            if version_of(pod) not in self.broken_versions:
                self._loop.call_later(self.start_seconds, self.set_ready, pod, True)
        elif "conditions" not in pod["status"]:
            why = {"reason": "Unschedulable", "message": "0 nodes are available"}
            conditions = [self._condition("PodScheduled", False) | why]
            server.change("pods", name, status={"conditions": conditions})

    def set_ready(self, pod, is_up):
        name = pod["metadata"]["name"]
        if self._server.all("pods").get(name) is pod:
            self.ready_at[pod["metadata"]["uid"]] = self._loop.time()
            self._server.change(
                "pods", name, status={"conditions": [self._condition("Ready", is_up)]}
            )

    def _condition(self, kind, holds):
        time = datetime.fromtimestamp(self._now() // 10**9, UTC).isoformat()
        return {"type": kind, "status": str(holds), "lastTransitionTime": time}
