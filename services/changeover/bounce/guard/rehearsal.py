"""Guarded workloads' part in a rehearsal: the real step, with their controllers supposed."""

from collections.abc import Iterator, Mapping, Sequence

from changeover import api
from changeover.bounce.guard.snapshot import View, guarded_tasks, snapshot_of
from changeover.bounce.guard.step import Step, next_step, with_outlook
from changeover.bounce.queries.supposed_cluster import SupposedCluster
from changeover.fastcore import NEVER, TaskFacts
from changeover.specs.guarded import GUARD
from changeover.specs.predicates import copy_of
from changeover.specs.units import timestamp


class SupposedWorkloads:
    """Their scheduler is not ours to ask, so a new pod is supposed to fit if any host is open."""

    def __init__(
        self,
        workloads: Sequence[api.GuardedWorkload],
        cluster: SupposedCluster,
        hosts: Mapping[str, api.Host],
        drains: Mapping[str, api.Drain],
    ) -> None:
        self.by_app = {workload.app: copy_of(workload) for workload in workloads}
        self._cluster = cluster
        self._view = View(cluster.table, cluster.is_draining, lambda _: True, drains)
        self._open_hosts = [h for h in hosts.values() if not (h.cordoned or h.unreachable)]
        self._started = 0

    def step(self, app: str, now: int) -> Step:
        return next_step(snapshot_of(self.by_app[app], self._view, now))

    def let_time_pass(self) -> None:
        for app in self.by_app:
            for task in guarded_tasks(self._cluster.table, app):
                if task.health == api.Task.HEALTH_HEALTHY or not task.was_healthy:
                    self._cluster.make_available(task.id)

    def start(self, now: int) -> Iterator[TaskFacts]:
        """Holds what the step says to, and starts what the controller then lacks."""
        for app, workload in self.by_app.items():
            tasks, holds = guarded_tasks(self._cluster.table, app), self.step(app, now).holds
            del workload.held_tasks[:]
            for task_id in holds:
                workload.held_tasks.add(task_id=task_id, patience_time=timestamp(NEVER))
            if not self._has_open_host(workload):
                workload.start_trouble = "a new pod would find no node open"
            if workload.start_trouble:
                continue
            slots = {task.slot for task in tasks}
            vacant = (slot for slot in range(workload.size) if slot not in slots)
            for _ in range(workload.size - len(tasks) + len(holds)):
                self._started += 1
                task = api.Task(
                    id=f"{app}.new.{self._started}",
                    app=app,
                    owner=GUARD,
                    slot=next(vacant, 0) if workload.kind == "StatefulSet" else 0,
                    state=api.Task.STATE_STARTING,
                )
                yield self._cluster.write(task)

    def blockers(self, app: str, refusals: Sequence[api.Blocker], now: int) -> list[api.Blocker]:
        outlooks = [with_outlook(refusal, self.by_app[app]) for refusal in refusals]
        return outlooks + self.step(app, now).blockers

    def _has_open_host(self, workload: api.GuardedWorkload) -> bool:
        return any(
            host.cluster == workload.cluster and host.name not in self._view.drains
            for host in self._open_hosts
        )
