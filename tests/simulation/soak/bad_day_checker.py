"""The checker's rules on going back and on alerts. They too take only the product's messages."""

import math
from collections import Counter, defaultdict

from changeover.internal.v1.state_pb2 import AppState
from changeover.v1.alert_service_pb2 import Alert
from changeover.v1.app_pb2 import Rollout

DOWN_AFTER = 10  # The config's `alerts.down_after`, in seconds.
_IN_DOUBT = 30  # A launch that was planned this long ago may still be repeated.
_TO_NOTICE = 10
_HELD = (Rollout.STATE_PAUSED, Rollout.STATE_AWAITING_PULSE)
_GIVEN_UP = (Rollout.STATE_ABORTED, Rollout.STATE_FAILED)


class GoingBack:
    """Going back is never held, what was rejected stays out, and nothing begins in a freeze."""

    def __init__(self, checker, clock):
        self.may_pass_freeze = set()  # Apps whose rollback someone has told to.
        self._checker, self._clock = checker, clock
        self._is_frozen = False
        self._rollouts = {}  # By app: the last that was seen, in short.
        self._rejected_at = {}  # By app and build.
        self._good = defaultdict(set)  # By app: the builds that have been fully rolled out.
        self._must_not_begin = {}  # By app: a version.

    def freeze_is(self, frozen):
        """As the operator knows it: on once that is confirmed, and off once that is asked for."""
        self._is_frozen = frozen
        if not frozen:
            self._must_not_begin.clear()

    def applied(self, app, build):
        self._rejected_at.pop((app, build), None)

    def launched(self, task, build):
        since = self._rejected_at.get((task.app, build), math.inf)
        details = f"{task.id} runs build {build}"
        self._checker.require(
            self._clock() < since + _IN_DOUBT, "rejected version started", details
        )
        is_held = self._must_not_begin.get(task.app) == task.version
        self._checker.require(not is_held, "began in a freeze", task.id)

    def app_stored(self, name, body):
        if body is None:
            self._good.pop(name, None)
            return
        state = AppState.FromString(body)
        app, rollout = state.app, state.app.rollout
        builds = {version: each.task.env["BUILD"] for version, each in state.versions.items()}
        if app.stable_version:
            self._good[name].add(builds[app.stable_version])
        is_held = rollout.state in _HELD and rollout.rollback_version
        self._checker.require(not is_held, "going back was held", name)

        seen = (app.uid, rollout.number, rollout.rollback_version, rollout.state in _GIVEN_UP)
        before, self._rollouts[name] = self._rollouts.get(name, ()), seen
        if seen == before:
            return
        self._must_not_begin.pop(name, None)
        if rollout.rollback_version:
            if builds[rollout.to_version] != builds[app.version]:
                self._rejected_at.setdefault((name, builds[rollout.to_version]), self._clock())
        elif rollout.state in _GIVEN_UP:
            good = [build for build in self._good[name] if (name, build) not in self._rejected_at]
            if good and builds[app.version] not in self._good[name]:
                self._rejected_at.setdefault((name, builds[app.version]), self._clock())
        elif self._is_frozen and app.stable_version and not self._has_run(state):
            self._must_not_begin[name] = app.version

    def _has_run(self, state):
        earlier = (each.to_version for each in state.history)
        return state.app.version in (state.app.stable_version, *earlier)


class Silence:
    """Lasting trouble raises an alert, once; and when all is well, none fires."""

    def __init__(self, checker, clock):
        self._checker, self._clock = checker, clock
        self._firing = {}
        self._times_fired = Counter()
        self._troubled_since = {}  # By app, or by None for the cluster.
        self._failures = defaultdict(dict)  # By app, slot and version, then by task: when.

    def alert_stored(self, key, body):
        alert = Alert.FromString(body or b"")
        if not alert.name or alert.HasField("end_time"):
            self._firing.pop(key, None)
        elif key not in self._firing:
            self._checker.note(f"firing: {alert.name} {alert.app}{alert.host}")
            self._firing[key] = alert
            self._times_fired[alert.name, alert.app] += 1

    def task_failed(self, life):
        self._failures[life.app, life.slot, life.version].setdefault(life.id, self._clock())

    def begin_watch(self):
        self._times_fired.clear()
        self._failures.clear()  # Any deploy until now has begun the count afresh.

    def look(self, short_apps, is_connected):
        """Called every few seconds, while the services themselves are well."""
        now = self._clock()
        looping = {
            app
            for (app, _, _), by_task in self._failures.items()
            if len(times := [*by_task.values()]) >= 4
            if now - times[-4] < 120 and now - times[-1] < 25
        }
        troubled = {*short_apps, *looping} if is_connected else {None}
        self._troubled_since = {each: self._troubled_since.get(each, now) for each in troubled}
        alerted = {alert.app or None for alert in self._firing.values() if not alert.host}
        for subject, since in self._troubled_since.items():
            warm_up = self._checker.terms[subject].min_uptime if subject else 0
            is_overdue = now - since > DOWN_AFTER + warm_up + _TO_NOTICE
            details = f"{subject or 'the cluster'} has been in trouble since {since:.0f}"
            self._checker.require(
                subject in alerted or not is_overdue, "silent in trouble", details
            )

    def require_no_flapping(self, name, app=""):
        times = self._times_fired[name, app]
        self._checker.require(times <= 1, "an alert flapped", f"{name} {app} fired {times} times")

    def left_firing(self):
        """That of a failed deploy lasts until another succeeds."""
        names = (alert.name for alert in self._firing.values())
        return [name for name in names if name != "ChangeoverDeployFailed"]
