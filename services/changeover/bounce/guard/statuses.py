"""Where each guarded workload stands, and the events that its changes make."""

from collections.abc import Callable

from changeover import api
from changeover.bounce.guard.snapshot import guarded_tasks
from changeover.runtime.environment import Environment
from changeover.runtime.mirror import ClusterMirror
from changeover.specs.guarded import GUARD


class GuardStatuses:
    """Written by the guard loop alone. Nothing here is stored: a restart works it all out again."""

    def __init__(self, env: Environment, mirror: ClusterMirror) -> None:
        self.by_app: dict[str, api.GuardStatus] = {}
        self.listeners: list[Callable[[str], None]] = []  # Of any change to the app of that name.
        self._events = env.events
        self._mirror = mirror

    def publish(self, app: str, status: api.GuardStatus | None) -> None:
        before = self.by_app.pop(app, None)
        if status is not None:
            self.by_app[app] = status
        if status != before or status is None:  # Its alerts may have outlived a restart.
            self._announce(app, before or api.GuardStatus(), status or api.GuardStatus())
            for listener in self.listeners:
                listener(app)

    def is_current(self, app: str) -> bool:
        """Whether its status, or its having none, says how it stands now."""
        if status := self.by_app.get(app):
            return all(each.kind != api.Blocker.KIND_DISCONNECTED for each in status.blockers)
        is_guarded = app in self._mirror.workloads or guarded_tasks(self._mirror.table, app)
        return self._mirror.connected and not is_guarded

    def blockers_on(self, host: str) -> list[api.Blocker]:
        """Of the workloads that have a task leaving the host."""
        apps = dict.fromkeys(t.app for t in self._mirror.tasks_on(host) if t.owner == GUARD)
        statuses = (self.by_app[app] for app in apps if app in self.by_app)
        leaving = (each for each in statuses if any(move.host == host for move in each.moves))
        return [blocker for status in leaving for blocker in status.blockers]

    def _announce(self, app: str, before: api.GuardStatus, after: api.GuardStatus) -> None:
        for warning in after.workload.warnings:
            if warning not in before.workload.warnings:
                self._events.record("guard.warning", warning, app=app)
        stages = {move.task_id: move.stage for move in before.moves}
        for move in after.moves:
            if move.stage == api.Move.STAGE_REPLACING and move.task_id not in stages:
                self._record("guard.replacing", app, move, "is held while its replacement starts")
        under_way = {move.task_id for move in after.moves}
        for move in before.moves:
            if move.task_id in under_way or move.cause != api.CAUSE_DRAIN:
                continue
            task = self._mirror.live_task(move.task_id)
            if (task and not task.is_condemned) or not after.HasField("workload"):
                self._record("guard.called_off", app, move, "is no longer being moved")
            else:
                self._record("guard.moved", app, move, f"has left {move.host}")

    def _record(self, kind: str, app: str, move: api.Move, what: str) -> None:
        message = f"{move.task_id} {what}"
        self._events.record(kind, message, app=app, host=move.host, task_ids=[move.task_id])
