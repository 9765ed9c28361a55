"""What the driver sees of guarding: watches and operations go in, and verdicts and reports out."""

import asyncio
from collections.abc import Callable
from functools import partial

import msgspec

from changeover import api
from changeover.cluster.drivers.interface import ended
from changeover.cluster.drivers.kubernetes import names
from changeover.cluster.drivers.kubernetes.api_client import ApiClient, ApiError
from changeover.cluster.drivers.kubernetes.guard.deletions import ExpectedDeletions
from changeover.cluster.drivers.kubernetes.guard.events import Events
from changeover.cluster.drivers.kubernetes.guard.objects import COLLECTIONS
from changeover.cluster.drivers.kubernetes.guard.pods import Pod, pod_of
from changeover.cluster.drivers.kubernetes.guard.tasks import GuardedPod
from changeover.cluster.drivers.kubernetes.guard.workloads import Workloads
from changeover.cluster.drivers.kubernetes.guard.writer import ALL_HOLDS, GuardWriter
from changeover.cluster.drivers.kubernetes.informer import Informer, Key, Watch
from changeover.cluster.drivers.kubernetes.nodes import Nodes
from changeover.cluster.drivers.kubernetes.webhook import Request
from changeover.internal.v1.config_pb2 import ClusterConfig
from changeover.runtime.environment import Environment
from changeover.specs.pods import Json
from changeover.specs.units import SECOND, nanos

# Only these two delete pods in a rollout. Everyone else's deletions are never held.
_CONTROLLERS = ("replicaset-controller", "statefulset-controller")
_CONTROLLER_USERS = [f"system:serviceaccount:kube-system:{name}" for name in _CONTROLLERS]
_BETWEEN_WAITING_EVENTS = 15 * SECOND
_WORKLOADS_PER_STEP = 100


class Guard:
    """Decides nothing about when a pod goes: it notes who asked, and does as it is ordered."""

    def __init__(
        self,
        env: Environment,
        cluster: ClusterConfig,
        server: ApiClient,
        nodes: Nodes,
        report: Callable[[api.Report], None],
    ) -> None:
        self._env = env
        self._server = server
        self._report = report
        self._eviction_patience = nanos(cluster.kubernetes.eviction_patience)
        self._events = Events(env, server)
        # Two clusters often have the same namespaces, and an app's name must be unique.
        first = next(each for each in env.config.clusters if each.kubernetes.HasField("guard"))
        prefix = [] if first.name == cluster.name else [cluster.name]
        self._workloads = Workloads(
            env, cluster.kubernetes.guard, prefix, nodes, GuardWriter(server), self._events
        )
        self._inventory, self._mover = self._workloads.inventory, self._workloads.mover
        self._deletions = ExpectedDeletions(env.clock, self._put_pod)
        self._is_connected = False

    def watches(self) -> list[Watch]:
        """Those that the driver must have current to be connected, besides its pods and nodes."""
        return [
            ("/api/v1/namespaces", self._inventory.see_namespace),
            ("/apis/apps/v1/replicasets", self._inventory.see_replica_set),
            *((path, partial(self._see, kind)) for kind, (path, _) in COLLECTIONS.items()),
        ]

    async def run(self) -> None:
        # Without the CRD no pod can be held, but each can still pass the gate.
        holds = Informer(self._server, ALL_HOLDS, self._mover.see_hold, lambda: None)
        async with asyncio.TaskGroup() as group:
            for part in (holds, self._mover.workers, self._events, self._deletions):
                group.create_task(part.run())
            group.create_task(self._check_users())
            while True:
                for path in await self._workloads.to_review.due():
                    self._review(path)
                    await asyncio.sleep(0)  # The webhook shares this loop, and must not wait.

    def _see(self, kind: str, key: Key, found: Json | None) -> None:
        try:
            self._inventory.see(kind, key, found)
        except msgspec.ValidationError as error:  # One odd object must not stop the others' guard.
            self._env.log.warning(f"a {kind} is ignored", name="/".join(key), reason=str(error))
            self._inventory.see(kind, key, None)

    def _review(self, path: str) -> None:
        if self._is_connected:
            namespace, _, name = path.partition("/")
            report = api.Report()
            self._workloads.review((namespace, name), report)
            self._report(report)

    async def _check_users(self) -> None:
        for name in _CONTROLLERS:
            path = names.path_of("kube-system", "serviceaccounts", name)
            try:
                is_missing = await self._server.find(path) is None
            except ApiError:
                continue  # It is only advice, and the watches report a server that is away.
            if is_missing:
                warning = f"rollouts may pass no gate, as kube-system has no account named {name}"
                self._env.log.warning(warning)
                self._workloads.cluster_warnings.append(warning)
                for key in self._inventory.all_keys():
                    self._workloads.review_soon(key)

    # From the driver

    async def connect(self) -> None:
        """Report every workload, a few at a time."""
        self._is_connected = True
        self._workloads.heard_at = self._env.clock()
        keys = self._workloads.start_afresh()
        for first in range(0, len(keys), _WORKLOADS_PER_STEP):
            report = api.Report()
            for key in keys[first : first + _WORKLOADS_PER_STEP]:
                self._workloads.review(key, report)
            self._report(report)
            await asyncio.sleep(0)
        # Any sooner, it would give back the held pods of workloads that are still to come.
        self._mover.set_connected(True)

    def disconnect(self) -> None:
        self._is_connected = False
        self._mover.set_connected(False)

    def see_pod(self, key: Key, found: Json | None) -> None:
        self._deletions.see_pod(key, pod_of(found) if found else None)

    def _put_pod(self, key: Key, pod: Pod | None) -> None:
        if pod != self._inventory.pods.get(key):
            self._inventory.put_pod(key, pod)
            self._mover.see_pod(key, pod)

    def node_reopened(self, node: str) -> None:
        for task in self._workloads.by_task_id.values():
            if task.evict_until and task.pod.node == node:
                task.evict_until = 0
                self._workloads.task_changed(task)

    def is_guarded(self, pod: Key) -> bool:
        return pod in self._workloads.by_pod

    # Operations

    def reconcile(self, known: api.Task) -> None:
        task = self._workloads.by_task_id.get(known.id)
        if task is None:
            status = ended(known.id, api.Task.END_REASON_GONE, "it has no guarded pod")
            status.eviction_requested = False
            self._report(api.Report(tasks=[status]))
            return
        task.was_ready |= known.HasField("first_healthy_time")
        if known.eviction_requested and task.evict_until is None:
            task.evict_until = self._env.clock() + self._eviction_patience
        self._workloads.task_changed(task)

    def kill(self, task_id: str) -> bool:
        """Returns whether the task is a guarded pod."""
        task = self._workloads.by_task_id.get(task_id)
        if task:
            task.is_killed = True
            self._mover.review(task.key)
        return task is not None

    def take_orders(self, orders: api.Operation.Guard) -> None:
        now = self._workloads.heard_at = self._env.clock()
        for order in orders.orders:
            guarded = self._workloads.by_app.get(order.app)
            if guarded is None:
                continue
            workload, to_hold = guarded.workload, set(order.hold_task_ids)
            for task in guarded.tasks.values():
                task.wants_hold = task.task_id in to_hold
                if task.wants_hold != task.pod.is_held:
                    self._mover.review(task.key)
            if order.refusal and not guarded.is_refused:
                self._events.warning(workload, "NotGuarded", order.refusal)
            is_new_wait = order.waiting_for not in ("", guarded.waiting_for)
            if is_new_wait and now >= guarded.next_waiting_event_at:
                guarded.next_waiting_event_at = now + _BETWEEN_WAITING_EVENTS
                self._events.normal(workload, "Waiting", order.waiting_for)
            guarded.waiting_for, guarded.is_refused = order.waiting_for, bool(order.refusal)
            self._workloads.review_soon((workload.metadata.namespace, workload.metadata.name))

    # The webhook

    def judge(self, request: Request) -> str:
        """Why this eviction or deletion must wait, or nothing. It answers from memory."""
        refusal = self._refusal(request)
        is_deleting = not (refusal or request.is_eviction or request.is_dry_run)
        pod = self._inventory.pods.get((request.namespace, request.name))
        if is_deleting and pod and pod.uid == request.uid:
            self._deletions.expect(pod)
        return refusal

    def _refusal(self, request: Request) -> str:
        task = self._workloads.by_pod.get((request.namespace, request.name))
        if task is None or request.uid not in ("", task.pod.uid) or not self._needs_gate(task):
            return ""
        if request.is_dry_run:  # kubectl would repeat it until its timeout.
            return ""
        if request.is_eviction:
            self._note_eviction(task, request.user)
        elif request.user in _CONTROLLER_USERS and self._is_rollout(task):
            self._note_deletion(task)
        else:
            return ""
        app, waiting_for = task.owner.app, task.owner.waiting_for
        awaited = f"waiting: {waiting_for}" if waiting_for else _first_step(task, request)
        return (
            f"changeover will remove this pod when its SLA allows ({awaited}); "
            f"see `changeover explain {app}`"
        )

    def _needs_gate(self, task: GuardedPod) -> bool:
        pod, reported = self._inventory.pods.get(task.key), task.owner.reported
        if pod is None or pod.uid != task.pod.uid or pod.is_deleted or task.is_killed:
            return False
        if not self._workloads.is_attended or reported is None:
            return False
        # An unready pod serves no one, but a coordinator may know of other work that it does.
        is_coordinated = (
            reported.policy.HasField("coordinator") and pod.is_running and task.was_ready
        )
        return pod.ready_since is not None or is_coordinated

    def _is_rollout(self, task: GuardedPod) -> bool:
        workload = task.owner.workload
        # Not as last reviewed, since a scale-down's deletions come right behind its news.
        current = self._inventory.workloads((workload.metadata.namespace, workload.metadata.name))
        pod = self._inventory.pods[task.key]
        return bool(current) and not self._inventory.family(current[0]).may_delete_freely(pod)

    def _note_eviction(self, task: GuardedPod, user: str) -> None:
        if not task.evict_until:
            message = f"{user} asked to evict pod {task.pod.name} from {task.pod.node}"
            if task.owner.reported and task.owner.reported.no_surge_reason:
                message += (
                    f"; no replacement starts first, as {task.owner.reported.no_surge_reason}"
                )
            self._events.normal(task.owner.workload, "EvictionRequested", message)
            self._workloads.task_changed(task)
        task.evict_until = self._env.clock() + self._eviction_patience

    def _note_deletion(self, task: GuardedPod) -> None:
        if task.deletion_asked_at is None:
            task.deletion_asked_at = self._env.clock()
            self._workloads.task_changed(task)


def _first_step(task: GuardedPod, request: Request) -> str:
    surges = request.is_eviction and task.owner.reported and not task.owner.reported.no_surge_reason
    return "its replacement starts first" if surges else "the gate is being asked"
