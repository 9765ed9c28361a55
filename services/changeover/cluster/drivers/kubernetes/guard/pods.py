"""What guarding reads of pods and ReplicaSets, and what their controllers want deleted. Pure."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from changeover.cluster.drivers.kubernetes.guard.objects import DEPLOYMENT, STATEFUL_SET, Workload
from changeover.cluster.drivers.kubernetes.pod_status import has_finished
from changeover.specs.pods import OUR_PREFIX, Json
from changeover.specs.units import SECOND

HOLD, HOLD_VERSION, REPLICA_SET = "Hold", "guard.changeover.dev/v1", "ReplicaSet"
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
SAFE_TO_EVICT_IS_OURS = f"{OUR_PREFIX}added-safe-to-evict"


class Owner(NamedTuple):
    kind: str
    name: str
    uid: str


class Setback(NamedTuple):
    """Why a new pod cannot run, and since when."""

    since: int
    message: str


@dataclass(frozen=True, slots=True)
class Pod:
    """A pod of a ReplicaSet or a StatefulSet that has not finished."""

    namespace: str
    name: str
    uid: str
    node: str
    address: str
    controller: Owner  # A Hold, while it is held.
    replica_set_uid: str  # Held or not.
    revision: str  # A StatefulSet's.
    is_running: bool
    is_deleted: bool
    ready_since: int | None
    unschedulable: Setback | None
    has_safe_to_evict: bool
    safe_to_evict_is_ours: bool

    @property
    def is_held(self) -> bool:
        return self.controller.kind == HOLD

    @property
    def ordinal(self) -> int:
        last = self.name.rpartition("-")[2]
        return int(last) if self.controller.kind == STATEFUL_SET and last.isdecimal() else 0


@dataclass(frozen=True, slots=True)
class ReplicaSet:
    """A ReplicaSet that belongs to a Deployment."""

    name: str
    deployment: str
    revision: int
    replicas: int
    cannot_create: Setback | None


def pod_of(found: Json) -> Pod | None:
    metadata, status = found["metadata"], found.get("status", {})
    controller = _controller_of(metadata)
    if not controller or controller.kind == DEPLOYMENT or has_finished(found):
        return None
    conditions = {each["type"]: each for each in status.get("conditions", ())}
    ready, scheduled = conditions.get("Ready", {}), conditions.get("PodScheduled", {})
    is_unschedulable = scheduled.get("reason") == "Unschedulable"
    owners, annotations = metadata["ownerReferences"], metadata.get("annotations", {})
    return Pod(
        namespace=metadata["namespace"],
        name=metadata["name"],
        uid=metadata["uid"],
        node=found["spec"].get("nodeName", ""),
        address=status.get("podIP", ""),
        controller=controller,
        replica_set_uid=next((each["uid"] for each in owners if each["kind"] == REPLICA_SET), ""),
        revision=metadata.get("labels", {}).get("controller-revision-hash", ""),
        is_running=status.get("phase") == "Running",
        is_deleted="deletionTimestamp" in metadata,
        ready_since=_since(ready) if ready.get("status") == "True" else None,
        unschedulable=_setback(scheduled, "cannot be scheduled") if is_unschedulable else None,
        has_safe_to_evict=SAFE_TO_EVICT in annotations,
        safe_to_evict_is_ours=SAFE_TO_EVICT_IS_OURS in annotations,
    )


def replica_set_of(found: Json) -> ReplicaSet | None:
    metadata = found["metadata"]
    controller = _controller_of(metadata)
    if not controller or controller.kind != DEPLOYMENT:
        return None
    revision = metadata.get("annotations", {}).get("deployment.kubernetes.io/revision", "")
    conditions = found.get("status", {}).get("conditions", ())
    failure = next((each for each in conditions if each.get("reason") == "FailedCreate"), None)
    return ReplicaSet(
        name=metadata["name"],
        deployment=controller.name,
        revision=int(revision[:18]) if revision.isdecimal() else 0,
        replicas=found["spec"].get("replicas", 1),
        cannot_create=_setback(failure, "cannot be created") if failure else None,
    )


def hold_name(deployment: str, pod: Pod) -> str:
    """It names the Deployment, because a held pod can outlive its ReplicaSet."""
    return f"{deployment}.{pod.uid[:8]}"


def deployment_holding(hold: str) -> str:
    return hold.rpartition(".")[0]


def _controller_of(metadata: Json) -> Owner | None:
    """None unless it is a Hold or one of Kubernetes' own, as others borrow their kinds' names."""
    for each in metadata.get("ownerReferences", ()):
        is_known = each["apiVersion"] == (HOLD_VERSION if each["kind"] == HOLD else "apps/v1")
        if each.get("controller") and is_known and each["kind"] != "DaemonSet":
            return Owner(each["kind"], each["name"], each["uid"])
    return None


def _since(condition: Json) -> int:
    """Kubernetes drops the fraction of a second, so this is the latest that it can have been."""
    time = condition.get("lastTransitionTime")
    return (int(datetime.fromisoformat(time).timestamp()) + 1) * SECOND if time else 2**62


def _setback(condition: Json, what: str) -> Setback:
    return Setback(_since(condition), f"a new pod {what} ({condition.get('message', '')[:300]})")


@dataclass(frozen=True)
class Family:
    """A workload with its ReplicaSets and pods, each as last seen.

    They come by separate watches, so a controller may act on a change that has not arrived yet.
    A deletion is therefore a scale-down only where what has arrived proves it.
    """

    workload: Workload
    replica_sets: Sequence[ReplicaSet]
    pods: Sequence[Pod]

    def may_delete_freely(self, pod: Pod) -> bool:
        """Whether its controller, in deleting this pod, does something that no gate may hold."""
        workload = self.workload
        if workload.kind == STATEFUL_SET:
            return not 0 <= pod.ordinal - workload.spec.ordinals.start < workload.size
        if workload.is_recreated or not workload.size:
            return True
        newest = max(self.replica_sets, key=lambda each: each.revision, default=None)
        if newest is None or newest.name != pod.controller.name:
            return False
        return self._active(newest) > min(newest.replicas, workload.size)

    def room_to_delete(self, pod: Pod) -> int:
        """How many pods, of those with this one's controller, a rollout wants deleted at most."""
        workload = self.workload
        if workload.kind == STATEFUL_SET:
            strategy = workload.spec.update_strategy
            is_reached = (
                pod.ordinal - workload.spec.ordinals.start >= strategy.rolling_update.partition
            )
            is_outdated = pod.revision != workload.status.update_revision
            return (
                workload.size if strategy.type != "OnDelete" and is_reached and is_outdated else 0
            )
        for replica_set in self.replica_sets:
            if replica_set.name == pod.controller.name:
                return max(self._active(replica_set) - replica_set.replicas, 0)
        return 0

    def setbacks(self) -> list[Setback]:
        of_pods = [pod.unschedulable for pod in self.pods if not (pod.node or pod.is_deleted)]
        of_sets = [each.cannot_create for each in self.replica_sets if each.replicas]
        return [each for each in (*of_pods, *of_sets) if each]

    def _active(self, replica_set: ReplicaSet) -> int:
        return self._active_by_controller[replica_set.name]

    @cached_property
    def _active_by_controller(self) -> Counter[str]:
        return Counter(pod.controller.name for pod in self.pods if not pod.is_deleted)
