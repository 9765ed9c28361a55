"""Puts the removals of a rehearsal's round into a question for the gate."""

from collections.abc import Iterable, Mapping, Sequence

from changeover import api
from changeover.bounce import OWNER
from changeover.bounce.maintenance import drain_step
from changeover.bounce.planning.planner import Removal
from changeover.bounce.queries.supposed_cluster import SupposedCluster
from changeover.fastcore import NEVER, TaskFacts
from changeover.specs.units import DAY, duration, timestamp

_EVENTUALLY = duration(365 * DAY)  # Whatever only needs time has had it.


class SupposedRemovals:
    """The gate cannot see a supposed cluster, so this request tells it each app's facts."""

    def __init__(
        self, cluster: SupposedCluster, open_zones: Mapping[str, api.OpenZone], now: int
    ) -> None:
        self.request = api.PreviewRemovalsRequest(
            holder=OWNER, after=_EVENTUALLY, calendar_time=timestamp(now)
        )
        self._cluster = cluster
        self._open_zones = open_zones
        self._now = now

    def add_drained(self, task_ids: Iterable[str], drains: Mapping[str, api.Drain]) -> None:
        """Of these tasks, which other schedulers own, those that a drain would ask for."""
        by_app: dict[str, list[TaskFacts]] = {}
        for task in filter(None, map(self._cluster.tasks.get, task_ids)):
            drain = drains.get(task.host)
            is_asked_for = drain and drain.state == api.Drain.STATE_DRAINING
            by_app.setdefault(task.app, [])
            if is_asked_for and not task.is_condemned:
                by_app[task.app].append(task)
        for name, tasks in by_app.items():
            their_drains = [drains[task.host] for task in tasks]
            removals = [
                Removal(task.id, api.CAUSE_DRAIN, drain_step.force_of(drain, self._now))
                for task, drain in zip(tasks, their_drains, strict=True)
            ]
            supposed = self.add(name, removals)
            if guarded := next((d for d in their_drains if d.HasField("fallback_policy")), None):
                supposed.fallback_policy.CopyFrom(guarded.fallback_policy)

    def add(self, name: str, removals: Sequence[Removal]) -> api.SupposedApp:
        table, tasks = self._cluster.table, self._cluster.table.tasks(name)
        supposed = self.request.apps.add(
            app=name,
            available=table.available(name, NEVER - 1),
            unavailable_by_host=table.unavailable_by_host(name, NEVER - 1),
            open_zone=self._open_zones.get(name),
        )
        asked = {removal.task_id: removal for removal in removals}
        for task in tasks.values():  # The gate goes on with these, whether we ask again or not.
            if task.is_withdrawn and not task.is_condemned:
                force = api.Force() if task.is_forced else None
                asked.setdefault(task.id, Removal(task.id, task.cause, force))
        served: dict[int, set[str]] = {}
        for task in tasks.values():
            if table.is_available(task.id, NEVER - 1):
                served.setdefault(task.slot, set()).add(task.id)
        for task_id, cause, force in asked.values():
            task = self._cluster.tasks[task_id]
            in_slot = served.get(task.slot, set())
            supposed.removals.add(
                task_id=task_id,
                host=task.host,
                cause=cause,
                available=task_id in in_slot,
                free=task.is_free_to_remove,
                withdrawn=task.is_withdrawn,
                replaced=bool(in_slot - {task_id}),
                forced=force is not None,
            )
        return supposed
