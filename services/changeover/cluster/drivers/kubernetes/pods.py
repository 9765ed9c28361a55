"""Our pods: what is wanted of each beside what is seen, and the next call that it needs."""

from dataclasses import dataclass

from changeover import api
from changeover.cluster.drivers.interface import ended
from changeover.cluster.drivers.kubernetes import names
from changeover.cluster.drivers.kubernetes.endpoints import Endpoints
from changeover.cluster.drivers.kubernetes.launcher import Launcher
from changeover.cluster.drivers.kubernetes.nodes import Nodes
from changeover.cluster.drivers.kubernetes.pod_status import Finding, PodStatus, health_of
from changeover.cluster.drivers.kubernetes.probes import whole_seconds
from changeover.cluster.drivers.kubernetes.workers import Workers
from changeover.cluster.drivers.kubernetes.writer import PodWriter
from changeover.internal.v1.kubernetes_pb2 import KubernetesConfig
from changeover.runtime.environment import Environment
from changeover.runtime.work_queue import WorkQueue
from changeover.specs.clusters import POD_SLOTS
from changeover.specs.pods import Json
from changeover.specs.predicates import copy_of
from changeover.specs.resources import Room
from changeover.specs.units import HOUR, MILLISECOND, nanos

Task = api.Task

# A finished pod is kept for its log until its task is forgotten; or this long, if we miss that.
_KEEP_FINISHED = 2 * HOUR
_LAUNCH_AGAIN = 500 * MILLISECOND
_KILL_FOLLOWS_WITHIN = 250 * MILLISECOND


@dataclass(slots=True)
class _Pod:
    task_id: str
    node: str = ""
    # What is wanted. None where we have not been told.
    launch: api.Assignment | None = None  # Until the pod is known to exist, or is refused.
    reservation_id: str = ""
    serving: bool | None = None
    kill_grace: int | None = None  # Seconds.
    withdrawn_at: int = 0
    killed_at: int = 0
    evict_until: int | None = None
    # What is known.
    is_on_record: bool = False
    launch_is_in_doubt: bool = False
    uid: str = ""
    seen: PodStatus | None = None
    warning: str = ""  # The kubelet's latest, since the pod last started or became ready.
    was_ready: bool = False
    unready_since: int | None = None
    unpublished_at: int = 0
    deletion_is_sent: bool = False
    discard_at: int | None = None  # Set once it has finished.


class Pods:
    """Our pods, by name."""

    def __init__(
        self,
        env: Environment,
        config: KubernetesConfig,
        writer: PodWriter,
        launcher: Launcher,
        nodes: Nodes,
    ) -> None:
        self.workers = Workers(env, config.concurrent_requests, self._step)
        self.to_report = WorkQueue(env.clock)  # By the pod's name.
        self._clock = env.clock
        self._log = env.log
        self._config = config
        self._writer = writer
        self._launcher = launcher
        self._nodes = nodes
        self._endpoints = Endpoints()
        self._pods: dict[str, _Pod] = {}
        self._on_node: dict[str, set[str]] = {}
        self._final_statuses: dict[str, api.TaskStatus] = {}  # Of those that no longer exist.

    # What is wanted

    def launch(self, assignment: api.Assignment) -> None:
        name, pod = self._told_of(assignment.task)
        if not pod.uid:
            pod.launch = copy_of(assignment)
        self._changed(name)

    def reconcile(self, task: Task) -> None:
        name, pod = self._told_of(task)
        pod.was_ready |= task.HasField("first_healthy_time")
        if task.eviction_requested and pod.evict_until is None:
            self.request_eviction(name)
        self._changed(name)

    def set_serving(self, task_id: str, serving: bool) -> None:
        if pod := self._pods.get(name := names.object_name(task_id)):
            pod.serving, pod.withdrawn_at = serving, self._clock()
            self._changed(name)

    def kill(self, kill: api.Operation.Kill) -> None:
        name = names.object_name(kill.task_id)
        pod = self._entry(name, kill.task_id, kill.host)
        pod.serving, pod.kill_grace = False, whole_seconds(kill.grace)
        pod.killed_at = pod.killed_at or self._clock()
        self._changed(name)

    def forget(self, task_id: str) -> None:
        self._discard(names.object_name(task_id))

    def forget_users_of(self, reservation_id: str) -> None:
        """Kubernetes keeps a claim for as long as even a finished pod names it."""
        for name in [n for n, pod in self._pods.items() if pod.reservation_id == reservation_id]:
            self._discard(name)

    # Evictions

    def needs_gate(self, name: str) -> bool:
        """Whether evicting this pod would stop a task that the gate has not let go."""
        pod = self._pods.get(name)
        return pod is not None and pod.discard_at is None and not (pod.seen and pod.seen.is_deleted)

    def node_of(self, name: str) -> str:
        return self._pods[name].node

    def request_eviction(self, name: str) -> None:
        self._pods[name].evict_until = self._clock() + nanos(self._config.eviction_patience)
        self.to_report.soon(name)

    def node_changed(self, node: str, was_reopened: bool) -> None:
        for name in sorted(self._on_node.get(node, ())):
            if was_reopened and self._pods[name].evict_until:
                self._pods[name].evict_until = 0
            self._changed(name)

    # What is seen

    def see(self, name: str, seen: PodStatus | None) -> None:
        if seen is None:
            if name in self._pods and self._pods[name].seen:
                self._vanish(name)
            return
        pod = self._entry(name, seen.note.id, seen.node)
        if seen == pod.seen:
            return
        if seen.is_ready or (pod.seen and seen.is_running != pod.seen.is_running):
            pod.warning = ""
        pod.seen, pod.uid, pod.launch = seen, seen.uid, None
        pod.was_ready |= seen.containers_are_ready
        if seen.is_deleted and not pod.killed_at:
            self._writer.doubt_owner()
        if seen.end_reason and pod.discard_at is None:
            has_log = seen.end_reason != Task.END_REASON_OFFER_LOST and not pod.killed_at
            pod.discard_at = self._clock() + (_KEEP_FINISHED if has_log else 0)
        self._changed(name)

    def see_event(self, event: Json) -> None:
        """A pod's status does not say why a volume is not mounted, or why a probe fails."""
        about = event["involvedObject"]
        pod = self._pods.get(about.get("name", ""))
        if pod and pod.uid == about.get("uid"):
            pod.warning = f"{event.get('reason', '')}: {event.get('message', '').strip()}"
            self.to_report.soon(about["name"])

    def see_slice(self, name: str, found: Json | None) -> None:
        for left in self._endpoints.put_slice(name, found):
            if pod := self._pods.get(left):
                pod.unpublished_at = self._clock()
                self.workers.queue.soon(left)

    def container_with_log(self, name: str) -> str | None:
        seen = self._pods[name].seen if name in self._pods else None
        return seen.log_container if seen and self._is_in_reach(seen.node) else None

    def names(self) -> list[str]:
        return [*self._final_statuses, *self._pods]

    def status_of(self, name: str) -> api.TaskStatus | None:
        if name in self._final_statuses:
            return self._final_statuses.pop(name)
        pod = self._pods.get(name)
        if pod is None or not (pod.seen or pod.launch or pod.uid):
            return None
        if pod.seen and pod.seen.end_reason:
            return _end_of(pod)
        status = api.TaskStatus(task_id=pod.task_id, state=Task.STATE_STARTING)
        if pod.evict_until is not None:
            status.eviction_requested = self._clock() < pod.evict_until
            if status.eviction_requested:
                self.to_report.at(name, pod.evict_until)
        if pod.seen:
            status.address, status.message = pod.seen.address, pod.seen.message or pod.warning
            if pod.seen.exit_status is not None:
                status.exit_status = pod.seen.exit_status
            if not pod.is_on_record:
                status.adoption.CopyFrom(_adoption(pod.seen))
        if not self._is_in_reach(pod.node):
            status.state, status.message = Task.STATE_UNREACHABLE, "its host is unreachable"
        elif pod.seen and pod.seen.is_running:
            status.state = Task.STATE_RUNNING
            status.health, status.message, changes_at = self._health(pod, pod.seen)
            status.unready = pod.seen.fails_readiness
            if changes_at:
                self.to_report.at(name, changes_at)
        return status

    def _health(self, pod: _Pod, seen: PodStatus) -> Finding:
        now = self._clock()
        if not self._nodes.by_name[pod.node].is_ready:
            pod.unready_since = None
            return Finding(Task.HEALTH_UNKNOWN, "its node is not ready")
        pod.unready_since = None if seen.containers_are_ready else pod.unready_since or now
        finding = health_of(seen, pod.was_ready, pod.unready_since or now, now, pod.warning)
        if pod.killed_at and finding.health == Task.HEALTH_FAILING:
            return Finding(Task.HEALTH_UNKNOWN, finding.message)  # It is only doing as it was told.
        is_well = finding.health == Task.HEALTH_HEALTHY and not seen.fails_readiness
        if is_well and pod.serving and not seen.is_ready:
            return Finding(Task.HEALTH_UNKNOWN, "its pod is returning to service")
        return finding

    # The next call

    async def _step(self, name: str) -> None:
        pod = self._pods.get(name)
        if pod is None:
            return
        if pod.launch:
            await self._create(name, pod, pod.launch)
        elif pod.seen is None:
            # The watch may be behind, so only the server can say that there is no such pod.
            pod.uid = await self._writer.find(name)
            if not (pod.uid or pod.seen or pod.launch) and self._pods.get(name) is pod:
                self._vanish(name)
        elif pod.seen.is_deleted or pod.deletion_is_sent:
            return
        elif pod.discard_at is not None:
            await self._delete_at(pod.discard_at, name, pod)
        else:
            if pod.killed_at:
                await self._delete_at(self._time_to_signal(name, pod), name, pod)
            is_wrong = pod.seen.is_admitted and pod.serving not in (None, pod.seen.gate)
            if is_wrong and not pod.deletion_is_sent and not self._expects_kill(name, pod):
                await self._writer.set_gate(name, pod.uid, bool(pod.serving))

    def _expects_kill(self, name: str, pod: _Pod) -> bool:
        """Closing the gate delays a deletion by up to a second, at the kubelet. So one that takes
        the pod out of no Service is put off for a moment, in case the kill is close behind."""
        until = pod.withdrawn_at + _KILL_FOLLOWS_WITHIN
        if pod.serving or name in self._endpoints or self._clock() >= until:
            return False
        self.workers.queue.at(name, until)
        return True

    async def _create(self, name: str, pod: _Pod, assignment: api.Assignment) -> None:
        # A launch in doubt is seen through even if it is killed, or its pod could appear later.
        if pod.killed_at and not pod.launch_is_in_doubt:
            self._end(name, ended(pod.task_id, Task.END_REASON_KILLED))
            return
        was_in_doubt, pod.launch_is_in_doubt = pod.launch_is_in_doubt, True
        waited = self._clock() - nanos(assignment.task.create_time)
        outcome = await self._launcher.attempt(assignment, waited)
        if outcome.uid:
            pod.uid = outcome.uid
        elif was_in_doubt or outcome.name_is_taken:
            pod.uid = await self._writer.find(name)
        if not (pod.uid or outcome.refusal):
            pod.launch_is_in_doubt = was_in_doubt
            self.workers.queue.after(name, _LAUNCH_AGAIN)
            return
        pod.launch = None
        if not (pod.uid or pod.seen) and self._pods.get(name) is pod:
            self._end(name, ended(pod.task_id, outcome.end_reason, outcome.refusal))

    def _time_to_signal(self, name: str, pod: _Pod) -> int:
        if not self._is_in_reach(pod.node):
            return 0
        if name in self._endpoints:
            return pod.killed_at + nanos(self._config.endpoints_timeout)
        # Proxies learn of the change a moment after we do.
        return pod.unpublished_at + nanos(self._config.endpoints_delay)

    async def _delete_at(self, when: int, name: str, pod: _Pod) -> None:
        if self._clock() < when:
            self.workers.queue.at(name, when)
            return
        if name in self._endpoints and pod.discard_at is None:
            self._log.warning("stopping a pod that is still in an EndpointSlice", pod=name)
        grace = pod.kill_grace
        if grace and pod.seen:
            grace += pod.seen.note.serves_after_deletion
        await self._writer.delete(name, pod.uid, grace)
        pod.deletion_is_sent = True

    # Bookkeeping

    def _told_of(self, task: Task) -> tuple[str, _Pod]:
        pod = self._entry(name := names.object_name(task.id), task.id, task.host)
        pod.is_on_record, pod.reservation_id = True, task.reservation_id
        pod.serving = not (task.HasField("withdrawal") or pod.killed_at)
        return name, pod

    def _entry(self, name: str, task_id: str, node: str) -> _Pod:
        if name not in self._pods:
            self._pods[name] = _Pod(task_id, node)
            self._on_node.setdefault(node, set()).add(name)
        return self._pods[name]

    def _changed(self, name: str) -> None:
        self.to_report.soon(name)
        self.workers.queue.soon(name)

    def _discard(self, name: str) -> None:
        if name in self._pods and self._pods[name].discard_at is not None:
            self._pods[name].discard_at = 0
            self.workers.queue.soon(name)

    def _vanish(self, name: str) -> None:
        self._end(name, _end_of(self._pods[name]))

    def _end(self, name: str, status: api.TaskStatus) -> None:
        pod = self._pods.pop(name)
        self._on_node[pod.node].discard(name)
        if not self._on_node[pod.node]:
            del self._on_node[pod.node]
        self._final_statuses[name] = status
        self.workers.queue.cancel(name)
        self.to_report.cancel(name)
        self.to_report.soon(name)

    def _is_in_reach(self, node: str) -> bool:
        return node in self._nodes.by_name and not self._nodes.by_name[node].is_silent


def _end_of(pod: _Pod) -> api.TaskStatus:
    seen = pod.seen
    if seen is None:  # GONE, even if it was killed: only that can be taken back if it turns up.
        return ended(pod.task_id, Task.END_REASON_GONE, "it has no pod")
    if pod.killed_at:
        return ended(pod.task_id, Task.END_REASON_KILLED, seen.message, seen.exit_status)
    if seen.is_deleted or not seen.end_reason:
        return ended(pod.task_id, Task.END_REASON_GONE, "its pod was deleted")
    return ended(pod.task_id, seen.end_reason, seen.message, seen.exit_status)


def _adoption(seen: PodStatus) -> api.Adoption:
    note = seen.note
    used = Room({**note.amounts, POD_SLOTS: 1000}).capacity()
    return api.Adoption(
        app=note.app,
        host=seen.node,
        slot=note.slot,
        ports=note.ports,
        used=used,
        owner=note.owner or "",
    )
