"""Guarded pods as tasks: what has been asked of each, and what the record is told of it."""

from dataclasses import dataclass

from changeover import api
from changeover.cluster.drivers.interface import ended
from changeover.cluster.drivers.kubernetes.guard.objects import Workload
from changeover.cluster.drivers.kubernetes.guard.pods import Pod, Setback
from changeover.cluster.drivers.kubernetes.informer import Key
from changeover.cluster.drivers.kubernetes.nodes import Node
from changeover.specs.guarded import GUARD
from changeover.specs.tasks import MAX_INSTANCES, MAX_TASK_ID
from changeover.specs.units import set_time

Task = api.Task


@dataclass(slots=True, eq=False)
class Guarded:
    """One workload that asks to be guarded."""

    app: str
    workload: Workload
    tasks: dict[str, "GuardedPod"]  # By the pod's uid.
    reported: api.GuardedWorkload | None = None
    # From the guard loop's last order.
    waiting_for: str = ""
    is_refused: bool = False
    next_waiting_event_at: int = 0


@dataclass(slots=True, eq=False)
class GuardedPod:
    """One pod of a guarded workload that has a node."""

    task_id: str
    owner: Guarded
    pod: Pod
    # What is wanted. None where we have not been told.
    evict_until: int | None = None
    deletion_asked_at: int | None = None  # By its controller, in a rollout.
    wants_hold: bool | None = None
    is_killed: bool = False
    # What is known.
    was_ready: bool = False
    ready_since: int | None = None
    held_since: int | None = None
    hold_refusal: Setback | None = None
    eviction_refusals: int = 0
    refusal: str = ""  # The latest of those.
    removal_is_sent: bool = False
    is_news: bool = True  # The record may not have its status.

    @property
    def key(self) -> Key:
        return self.pod.namespace, self.pod.name

    def see(self, pod: Pod, now: int) -> None:
        if pod.ready_since is None:
            self.ready_since = None
        elif self.ready_since is None or pod.ready_since != self.pod.ready_since:
            # Our own clock is finer than the pod's, but is of use only if we saw it turn ready.
            is_witnessed = pod.ready_since != self.pod.ready_since
            self.ready_since = now if is_witnessed else min(pod.ready_since, now)
            self.was_ready = True
        self.held_since = (self.held_since or now) if pod.is_held else None
        self.is_news |= pod != self.pod
        self.pod = pod

    def status(self, node: Node | None, now: int) -> api.TaskStatus:
        pod = self.pod
        status = api.TaskStatus(
            task_id=self.task_id,
            state=Task.STATE_STARTING,
            address=pod.address,
            message=self.refusal,
        )
        adoption = status.adoption  # With no `used`: its node's capacity already allows for it.
        adoption.app, adoption.owner, adoption.host = self.owner.app, GUARD, pod.node
        adoption.slot = min(pod.ordinal, MAX_INSTANCES)
        if self.evict_until is not None:
            status.eviction_requested = now < self.evict_until
        if node is None or node.is_silent:
            status.state, status.message = Task.STATE_UNREACHABLE, "its host is unreachable"
        elif pod.is_deleted:
            status.state, status.health = Task.STATE_RUNNING, Task.HEALTH_UNKNOWN
            status.message = "its pod is being deleted"
        elif self.ready_since is not None:
            status.state, status.health = Task.STATE_RUNNING, Task.HEALTH_HEALTHY
            set_time(status.healthy_time, self.ready_since)
        elif pod.is_running or self.was_ready:
            # The kubelet has applied the probe's own threshold, so this is confirmed.
            status.state = Task.STATE_RUNNING
            status.health = Task.HEALTH_FAILING if self.was_ready else Task.HEALTH_UNKNOWN
            status.message = self.refusal or "its pod is not ready"
        return status

    def final_status(self, why: str) -> api.TaskStatus:
        # Only GONE can be taken back, as it must be if the pod is guarded again.
        was_killed = self.is_killed and (self.removal_is_sent or self.pod.is_deleted)
        reason = Task.END_REASON_KILLED if was_killed else Task.END_REASON_GONE
        status = ended(self.task_id, reason, why)
        status.eviction_requested = False
        return status


def task_id_of(pod: Pod) -> str:
    """With part of its uid, because a StatefulSet uses a name again."""
    return f"{pod.namespace}.{pod.name}"[: MAX_TASK_ID - 9] + f".{pod.uid[:8]}"
