"""Looks at each app, drain, run and cluster when it changes, and updates its alerts."""

from collections.abc import Iterator

from changeover import api
from changeover.bounce.alerts import conditions
from changeover.bounce.alerts.conditions import DEPLOY_FAILED, Condition
from changeover.bounce.alerts.firing import FiringAlerts, subject_of
from changeover.bounce.guard.statuses import GuardStatuses
from changeover.bounce.maintenance.drains import Drains
from changeover.bounce.maintenance.runs.status import described
from changeover.bounce.maintenance.runs.store import Runs
from changeover.bounce.registry import AppRegistry
from changeover.fastcore import NEVER
from changeover.internal.v1.state_pb2 import AppState
from changeover.runtime.environment import Environment
from changeover.runtime.mirror import Changes
from changeover.runtime.work_queue import WorkQueue
from changeover.specs.predicates import copy_of

_SUBJECTS_PER_STEP = 500


class AlertLoop:
    """It also keeps the failures that deploy tools report, of deploys that never reached us."""

    def __init__(
        self,
        env: Environment,
        firing: FiringAlerts,
        apps: AppRegistry,
        drains: Drains,
        guarded: GuardStatuses,
        runs: Runs,
    ) -> None:
        self._env = env
        self._config = env.config.alerts
        self._firing = firing
        self._apps = apps
        self._drains = drains
        self._guarded = guarded
        self._runs = runs
        self._mirror = apps.mirror
        self._reports = env.store.load("reported_failure", api.Alert)
        self._queue = WorkQueue(env.clock)  # Of subjects.
        self._stable_versions = {
            name: state.app.stable_version for name, state in apps.states.items()
        }
        self._clusters: set[str] = set()
        apps.listeners.append(self._queue.soon)
        guarded.listeners.append(self._queue.soon)
        drains.status_listeners.append(lambda host: self._queue.soon(f"host/{host}"))
        runs.listeners.append(lambda name: self._queue.soon(f"run/{name}"))
        apps.mirror.listeners.append(self._follow_cluster)

    def report(self, request: api.ReportDeployFailureRequest) -> None:
        known = self._apps.states.get(request.name, AppState()).app.spec
        self._reports[request.name] = api.Alert(
            name=DEPLOY_FAILED,
            app=request.name,
            cluster=known.cluster or request.cluster,
            message=request.message,
            monitoring=request.monitoring if request.monitoring.team else known.monitoring,
        )
        self._env.store.put("reported_failure", request.name, self._reports[request.name])
        self._queue.soon(request.name)

    def clear_report(self, app: str) -> None:
        if self._reports.pop(app, None):
            self._env.store.delete("reported_failure", app)
            self._queue.soon(app)

    async def run(self) -> None:
        subjects = (*self._reports, *map(subject_of, self._firing.firing()))
        for subject in (*subjects, *(f"host/{host}" for host in self._drains.by_host)):
            self._queue.soon(subject)
        for name in self._runs.books:
            self._queue.soon(f"run/{name}")
        self._follow_cluster(Changes(connection=True))
        while True:
            for subject in await self._queue.due(_SUBJECTS_PER_STEP):
                with self._env.containing_bugs(subject=subject):
                    if (when := self._review(subject)) != NEVER:
                        self._queue.at(subject, when)

    def _review(self, subject: str) -> int:
        kind, _, name = subject.rpartition("/")
        if kind == "cluster":
            blocker = self._mirror.disconnection(name) if name in self._clusters else None
            return self._firing.update(subject, conditions.of_cluster(name, blocker, self._config))
        if kind == "host":
            drain = self._drains.by_host.get(name, api.Drain())
            return self._firing.update(subject, conditions.of_drain(drain, self._config))
        if kind == "run":
            return self._review_run(subject, name)
        return self._review_app(name)

    def _review_run(self, subject: str, name: str) -> int:
        if (book := self._runs.books.get(name)) is None:
            return self._firing.update(subject, [])
        drains = self._drains.by_host
        run = described(book, drains, self._env.clock())
        closed = [
            host
            for host in book.failed
            if drains.get(host, api.Drain()).owner.labels.get("run") == name
        ]
        return self._firing.update(subject, conditions.of_run(run, closed, self._config))

    def _review_app(self, name: str) -> int:
        state, status = self._apps.states.get(name), self._apps.statuses.get(name)
        found = list(self._of_deploys(name, state))
        if state is None:
            is_seen = self._guarded.is_current(name)
            if is_seen and name in self._guarded.by_app:
                found += conditions.of_guarded(self._guarded.by_app[name], self._config)
            return self._firing.update(name, found, resolves=is_seen)
        # Without a view of its tasks nothing is learnt, good or bad. The cluster has the alert.
        disconnection = self._mirror.disconnection(state.app.spec.cluster)
        is_seen = status is not None and not (disconnection and not disconnection.stuck)
        if status and is_seen:
            found += conditions.of_app(state, status, self._config)
        return self._firing.update(name, found, resolves=is_seen)

    def _of_deploys(self, name: str, state: AppState | None) -> Iterator[Condition]:
        stable_before = self._stable_versions.pop(name, "")
        if name in self._reports:
            yield Condition(copy_of(self._reports[name]))
        if state is None:
            return
        spec, self._stable_versions[name] = state.app.spec, state.app.stable_version
        if state.deploy_failure and name not in self._reports:
            message = f"the deploy of {name} failed: {state.deploy_failure}"
            yield Condition(conditions.for_app(spec, DEPLOY_FAILED, message))
        elif stable_before != state.app.stable_version and spec.monitoring.team:
            self._firing.announce(conditions.for_app(spec, "ChangeoverDeployed", ""))

    def _follow_cluster(self, changes: Changes) -> None:
        if not changes.connection:
            return
        # Until the cluster service has been heard from, the config says what there should be.
        known = set(self._mirror.clusters) or {each.name for each in self._env.config.clusters}
        for name in sorted(known | self._clusters):
            self._queue.soon(f"cluster/{name}")
        self._clusters = known
        for name in (*self._apps.states, *map(subject_of, self._firing.firing())):
            self._queue.soon(name)
