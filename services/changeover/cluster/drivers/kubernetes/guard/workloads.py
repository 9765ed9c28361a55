"""The guarded workloads: each is reviewed when anything about it changes, and then reported."""

from collections import Counter

from changeover import api
from changeover.cluster.drivers.kubernetes.guard.events import Events
from changeover.cluster.drivers.kubernetes.guard.inventory import Inventory
from changeover.cluster.drivers.kubernetes.guard.judgement import app_name, judge
from changeover.cluster.drivers.kubernetes.guard.mover import Mover
from changeover.cluster.drivers.kubernetes.guard.pods import Family, Pod, Setback
from changeover.cluster.drivers.kubernetes.guard.tasks import Guarded, GuardedPod, task_id_of
from changeover.cluster.drivers.kubernetes.guard.writer import GuardWriter
from changeover.cluster.drivers.kubernetes.informer import Key
from changeover.cluster.drivers.kubernetes.nodes import Nodes
from changeover.internal.v1.kubernetes_pb2 import GuardConfig
from changeover.runtime.environment import Environment
from changeover.runtime.work_queue import WorkQueue
from changeover.specs.guarded import GUARD_HEARTBEAT
from changeover.specs.units import nanos, timestamp

# With no word from the guard loop for this long, nothing is refused any more.
_FAIL_OPEN_AFTER = 6 * GUARD_HEARTBEAT


class Workloads:
    """Turns the inventory into reports, and keeps what is asked of each guarded pod current."""

    def __init__(
        self,
        env: Environment,
        config: GuardConfig,
        prefix: list[str],
        nodes: Nodes,
        writer: GuardWriter,
        events: Events,
    ) -> None:
        """`prefix` goes before the namespace in each app's name."""
        self.to_review = WorkQueue(env.clock)  # As NAMESPACE/NAME.
        self.inventory = Inventory(config.namespaces, self.review_soon)
        self.by_app: dict[str, Guarded] = {}
        self.by_pod: dict[Key, GuardedPod] = {}
        self.by_task_id: dict[str, GuardedPod] = {}
        self.mover = Mover(env, writer, events, self.inventory, self.by_pod, self.task_changed)
        self.heard_at = env.clock()  # From the guard loop.
        self.cluster_warnings: list[str] = []
        self._clock = env.clock
        self._patience = nanos(config.surge_patience)
        self._prefix = prefix
        self._nodes = nodes
        self._events = events

    @property
    def is_attended(self) -> bool:
        return self._clock() < self.heard_at + _FAIL_OPEN_AFTER

    def review_soon(self, key: Key) -> None:
        self.to_review.soon("/".join(key))

    def task_changed(self, task: GuardedPod) -> None:
        task.is_news = True
        self.review_soon(_key_of(task.owner))

    def start_afresh(self) -> list[Key]:
        """Every task is news again. Returns all that there is to review."""
        for task in self.by_task_id.values():
            task.is_news = True
        return sorted({*self.inventory.all_keys(), *map(_key_of, self.by_app.values())})

    def review(self, key: Key, report: api.Report) -> None:
        """Adds whatever has changed to the report."""
        app, candidates = app_name(*self._prefix, *key), self.inventory.workloads(key)
        guarded = self.by_app.get(app)
        if not candidates:
            if guarded:
                self._drop_tasks(guarded, keep=set(), report=report)
                del self.by_app[app]
                report.removed_workloads.append(app)
            for pod in self.inventory.held_pods(key):
                self.mover.review((pod.namespace, pod.name))
            return
        family = self.inventory.family(candidates[0])
        if guarded is None:
            guarded = self.by_app[app] = Guarded(app, family.workload, {})
            self._wake_controller(family)
        guarded.workload = family.workload
        self._follow_pods(guarded, family, report)
        judged = self._judged(guarded, family)
        judged.warnings.extend(f"the {w.kind} of this name is not guarded" for w in candidates[1:])
        self._announce(guarded, judged)
        if judged != guarded.reported:
            guarded.reported = judged
            report.workloads.append(judged)

    def _wake_controller(self, family: Family) -> None:
        """It may be backing off from a refusal that we gave before a restart."""
        pods = (pod for pod in family.pods if not pod.is_deleted and family.room_to_delete(pod))
        for pod in {pod.controller: pod for pod in pods}.values():
            self.mover.nudge((pod.namespace, pod.name))

    # Pods

    def _follow_pods(self, guarded: Guarded, family: Family, report: api.Report) -> None:
        now = self._clock()
        pods = [] if guarded.is_refused else [p for p in family.pods if _is_task(p, guarded)]
        self._drop_tasks(guarded, {pod.uid for pod in pods}, report)
        for pod in pods:
            task = guarded.tasks.get(pod.uid) or self._add_task(guarded, pod)
            if pod is not task.pod or task.is_news:
                self._see(task, pod, now)
            if task.evict_until and task.evict_until <= now:
                task.evict_until, task.is_news = 0, True
            elif task.evict_until:
                self._review_at(guarded, task.evict_until)
            if task.is_news:
                task.is_news = False
                report.tasks.append(task.status(self._nodes.by_name.get(pod.node), now))

    def _see(self, task: GuardedPod, pod: Pod, now: int) -> None:
        workload = task.owner.workload
        if pod.is_held and not task.pod.is_held:
            message = f"Holding pod {pod.name} in service while its replacement starts"
            self._events.normal(workload, "Held", message)
        elif task.pod.is_held and not pod.is_held and not pod.is_deleted:
            self._events.normal(workload, "Released", f"Gave pod {pod.name} back")
        task.see(pod, now)
        if task.wants_hold not in (None, pod.is_held):
            self.mover.review(task.key)

    def _add_task(self, guarded: Guarded, pod: Pod) -> GuardedPod:
        task = guarded.tasks[pod.uid] = GuardedPod(task_id_of(pod), guarded, pod)
        self.by_pod[task.key] = self.by_task_id[task.task_id] = task
        return task

    def _drop_tasks(self, guarded: Guarded, keep: set[str], report: api.Report) -> None:
        for uid in [uid for uid in guarded.tasks if uid not in keep]:
            task = guarded.tasks.pop(uid)
            if self.by_task_id.get(task.task_id) is not task:
                continue  # Another workload has adopted its pod.
            del self.by_task_id[task.task_id]
            if self.by_pod.get(task.key) is task:
                del self.by_pod[task.key]
            pod = self.inventory.pods.get(task.key)
            if pod is None or pod.uid != uid or pod.is_deleted:
                report.tasks.append(task.final_status("its pod was deleted"))
                continue
            report.tasks.append(task.final_status("its pod is no longer guarded"))
            if task.deletion_asked_at is not None:
                self.mover.nudge(task.key)
            if pod.is_held:
                message = f"Giving pod {pod.name} back, as it is no longer guarded"
                self._events.normal(guarded.workload, "Released", message)
                self.mover.review(task.key)

    # The workload as a whole

    def _judged(self, guarded: Guarded, family: Family) -> api.GuardedWorkload:
        namespace = self.inventory.namespaces[family.workload.metadata.namespace]
        refusals = [
            t.hold_refusal for t in guarded.tasks.values() if t.hold_refusal and t.wants_hold
        ]
        setback = min([*family.setbacks(), *refusals], default=None)
        judged = judge(family.workload, namespace, self._lack_of_room(guarded, setback))
        judged.app, judged.start_trouble = guarded.app, setback.message if setback else ""
        judged.warnings.extend(self.cluster_warnings)
        judged.outdated_task_ids.extend(task.task_id for task in self._outdated(guarded, family))
        patience = self._patience + nanos(judged.policy.min_uptime)
        for task in guarded.tasks.values():
            if task.held_since is not None:
                judged.held_tasks.add(
                    task_id=task.task_id,
                    hold_time=timestamp(task.held_since),
                    patience_time=timestamp(task.held_since + patience),
                )
        return judged

    def _lack_of_room(self, guarded: Guarded, setback: Setback | None) -> str:
        """A pod that cannot be scheduled may only mean that a node is on its way, so we wait."""
        if setback is None:
            return ""
        if self._clock() < setback.since + self._patience:
            self._review_at(guarded, setback.since + self._patience)
            return ""
        return setback.message

    def _outdated(self, guarded: Guarded, family: Family) -> list[GuardedPod]:
        """A controller may pick other pods each time it retries, so not every request stands."""
        asked = [task for task in guarded.tasks.values() if task.deletion_asked_at is not None]
        asked.sort(key=lambda task: (not task.is_killed, task.deletion_asked_at))
        outdated, taken = [], Counter[str]()
        for task in asked:
            if task.pod.is_deleted:
                continue
            room = family.room_to_delete(task.pod)
            if not room or family.may_delete_freely(task.pod) or not self.is_attended:
                # If it does still want the pod gone, it need not wait out its back-off to say so.
                task.deletion_asked_at = None
                self.mover.nudge(task.key)
            elif taken[task.pod.controller.name] < room:
                taken[task.pod.controller.name] += 1
                outdated.append(task)
        if outdated:
            self._review_at(guarded, self.heard_at + _FAIL_OPEN_AFTER)
        return outdated

    def _announce(self, guarded: Guarded, judged: api.GuardedWorkload) -> None:
        before = guarded.reported or api.GuardedWorkload()
        for warning in judged.warnings:
            if warning not in before.warnings and warning not in self.cluster_warnings:
                self._events.warning(guarded.workload, "InvalidSetting", warning)
        has_given_up = judged.method == judged.METHOD_REPLACE_FIRST and judged.no_surge_reason
        if has_given_up and not before.no_surge_reason:
            message = f"Pods now only pass the gate, as {judged.no_surge_reason}"
            self._events.warning(guarded.workload, "NoRoom", message)

    def _review_at(self, guarded: Guarded, when: int) -> None:
        self.to_review.at("/".join(_key_of(guarded)), when)


def _key_of(guarded: Guarded) -> Key:
    return guarded.workload.metadata.namespace, guarded.workload.metadata.name


def _is_task(pod: Pod, guarded: Guarded) -> bool:
    """One that the gate let go counts until it has really ended. Any other ends when deleted."""
    known = guarded.tasks.get(pod.uid)
    return bool(pod.node) and (not pod.is_deleted or bool(known and known.is_killed))
