"""Adds a point to an app's timeline whenever its availability changes, and marks what happened."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from changeover import api
from changeover.bounce.apps.edits import sla_record
from changeover.bounce.gate_watch import GateWatch
from changeover.bounce.guard.statuses import GuardStatuses
from changeover.bounce.registry import AppRegistry
from changeover.bounce.timeline.store import Timelines
from changeover.fastcore import NEVER, TaskFacts, TaskTable
from changeover.runtime.environment import Environment
from changeover.runtime.mirror import Changes
from changeover.runtime.work_queue import WorkQueue
from changeover.specs.guarded import guard_record
from changeover.specs.policies import available_at, cutoff, record_floor
from changeover.specs.units import MINUTE

_MARKED_EVENTS = {
    "rollout.started": api.TimelineMark.KIND_DEPLOY,
    "rollout.rolling_back": api.TimelineMark.KIND_ROLLBACK,
    "host.draining": api.TimelineMark.KIND_DRAIN,
    "guard.replacing": api.TimelineMark.KIND_DRAIN,
    "alert.firing": api.TimelineMark.KIND_ALERT,
}
_LONGEST_MARK = 300
_PATIENCE_FOR_PROBES = MINUTE


class _Terms(NamedTuple):
    """What an app's tasks are measured against."""

    cluster: str
    policy: api.SlaPolicy
    floor: int
    size: int


class _Reading(NamedTuple):
    by_version: dict[str, int]
    floor: int
    size: int


class Recorder:
    """Counts as each update of the mirror arrives. A loop would miss a dip between its turns."""

    def __init__(
        self,
        env: Environment,
        timelines: Timelines,
        apps: AppRegistry,
        guarded: GuardStatuses,
        gate: GateWatch,
    ) -> None:
        self._env = env
        self._timelines = timelines
        self._apps = apps
        self._guarded = guarded
        self._mirror = apps.mirror
        self._terms: dict[str, _Terms] = {}
        self._latest: dict[str, _Reading] = {}  # Of the apps that are in sight.
        self._probes_due: dict[str, int] = {}  # Of those that are coming back into sight.
        self._later = WorkQueue(env.clock)
        apps.state_listeners.append(self._follow_app)
        guarded.listeners.append(self._follow_app)
        apps.mirror.listeners.append(self._follow_cluster)
        gate.listeners.append(self._follow_gate)
        env.events.listeners.append(self._follow_event)

    def knows(self, app: str) -> bool:
        return app in self._apps.states or app in self._guarded.by_app

    async def run(self) -> None:
        """For what time alone changes, as when a task reaches `min_uptime`."""
        while True:
            self._read_all(await self._later.due())

    def _follow_app(self, app: str) -> None:
        self._terms.pop(app, None)
        self._read_all([app])

    def _follow_gate(self, permits: Sequence[api.Permit]) -> None:
        self._read_all(permit.app for permit in permits)

    def _follow_cluster(self, changes: Changes) -> None:
        for app in changes.workloads:
            self._terms.pop(app, None)
        self._read_all([*changes.workloads, *changes.apps])
        if changes.connection:
            self._read_all([*self._apps.states, *self._timelines.apps])

    def _follow_event(self, event: api.Event) -> None:
        if kind := _MARKED_EVENTS.get(event.type):
            apps = [event.app] if event.app else [t.app for t in self._mirror.tasks_on(event.host)]
            for app in filter(self.knows, dict.fromkeys(apps)):
                mark = api.TimelineMark(kind=kind, message=event.message[:_LONGEST_MARK])
                self._timelines.add_mark(app, mark)

    def _read_all(self, apps: Iterable[str]) -> None:
        for app in dict.fromkeys(apps):
            with self._env.containing_bugs(app=app):
                self._read(app)

    def _read(self, app: str) -> None:
        terms = self._terms.get(app) or self._find_terms(app)
        if terms is None or self._mirror.disconnection(terms.cluster):
            self._latest.pop(app, None)
            self._probes_due.pop(app, None)
            if not self.knows(app) and self._guarded.is_current(app):
                self._timelines.forget(app)
            return
        table, before = self._mirror.table, self._latest.get(app)
        if before is None and self._awaits_probes(app):
            return
        since = cutoff(terms.policy, self._env.clock())
        by_version = _available_by_version(table, app, since, before.by_version if before else ())
        reading = self._latest[app] = _Reading(by_version, terms.floor, terms.size)
        if reading != before:
            point = api.TimelinePoint(
                available=sum(by_version.values()),
                available_by_version=by_version,
                floor=terms.floor,
                size=terms.size,
                follows_gap=before is None and self._timelines.has_points(app),
            )
            self._timelines.add_point(app, point)
        if (warming := table.next_warming(app, since)) != NEVER:
            self._later.at(app, available_at(terms.policy, warming))

    def _awaits_probes(self, app: str) -> bool:
        """A cluster forgets its tasks' health while it is away. Not knowing yet is no dip."""
        now = self._env.clock()
        due = self._probes_due.pop(app, now + _PATIENCE_FOR_PROBES)
        if now >= due or not any(map(_is_unprobed, self._mirror.tasks_of(app))):
            return False
        self._probes_due[app] = due
        self._later.at(app, due)
        return True

    def _find_terms(self, app: str) -> _Terms | None:
        if state := self._apps.states.get(app):
            cluster, record = state.app.spec.cluster, sla_record(state.app)
        elif workload := self._mirror.workloads.get(app):
            cluster, record = workload.cluster, guard_record(workload)
        else:
            return None
        self._terms[app] = _Terms(cluster, record.policy, record_floor(record), record.size)
        return self._terms[app]


def _is_unprobed(task: TaskFacts) -> bool:
    is_running = task.state == api.Task.STATE_RUNNING and not task.is_withdrawn
    return is_running and task.was_healthy and task.health == api.Task.HEALTH_UNKNOWN


def _available_by_version(
    table: TaskTable, app: str, since: int, likely: Iterable[str]
) -> dict[str, int]:
    """The compiled tallies of the likely versions will do, unless they leave some task out."""
    counts = {
        version: count for version in likely if (count := table.tally(app, version, since).new)
    }
    if sum(counts.values()) == table.available(app, since):
        return counts
    tasks = table.tasks(app).values()
    return Counter(task.version for task in tasks if table.is_available(task.id, since))
