"""Turns the conditions that hold into alerts that fire and resolve, and stores those."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from changeover import api
from changeover.bounce.alerts.conditions import RESOLVE_AFTER, Condition
from changeover.fastcore import NEVER
from changeover.runtime.environment import Environment
from changeover.specs.units import nanos, timestamp


def subject_of(alert: api.Alert) -> str:
    """An app's name holds no slash."""
    if alert.run:
        return f"run/{alert.run}"
    return alert.app or (f"host/{alert.host}" if alert.host else f"cluster/{alert.cluster}")


@dataclass
class _Subject:
    """One app, host, run or cluster. All by the alert's name."""

    firing: dict[str, api.Alert] = field(default_factory=dict)
    due: dict[str, int] = field(
        default_factory=dict
    )  # When a condition will have held long enough.
    left: dict[str, int] = field(default_factory=dict)
    quiet_since: dict[str, int] = field(default_factory=dict)


class FiringAlerts:
    """An alert resolves when its cause has gone, and not when something else changes."""

    def __init__(self, env: Environment) -> None:
        self.stored = env.store.load("alert", api.Alert)  # Firing, or ended and not yet heard of.
        self.listeners: list[Callable[[], None]] = []
        self._env = env
        self._subjects: dict[str, _Subject] = {}
        for alert in self.firing():
            subject = self._subjects.setdefault(subject_of(alert), _Subject())
            subject.firing[alert.name] = alert
            subject.due[alert.name] = 0  # It has waited long enough, in an earlier life.

    def firing(self) -> Iterator[api.Alert]:
        return (alert for alert in list(self.stored.values()) if not alert.HasField("end_time"))

    def update(self, name: str, conditions: Iterable[Condition], resolves: bool = True) -> int:
        """Given all that hold of one subject. Returns when to look again, if nothing changes."""
        subject, now = self._subjects.setdefault(name, _Subject()), self._env.clock()
        conditions = list(conditions)
        progressed = _follow_waits(subject, conditions, now)
        wanted, times = dict[str, api.Alert](), [NEVER]
        for alert, after, _ in conditions:
            if after is None:
                if alert.name in subject.firing and alert.name not in progressed:
                    wanted.setdefault(alert.name, alert)
            elif not after or subject.due[alert.name] <= now:
                wanted[alert.name] = alert
            elif alert.name in subject.firing and alert.name in RESOLVE_AFTER:
                wanted[alert.name] = alert  # It is back before it was resolved.
            else:
                times.append(subject.due[alert.name])
        for alert in wanted.values():
            self._fire(subject, alert)
        gone = [kind for kind in subject.firing if kind not in wanted and resolves]
        subject.quiet_since = {kind: subject.quiet_since.get(kind, now) for kind in gone}
        for kind, since in list(subject.quiet_since.items()):
            if (due := since + RESOLVE_AFTER.get(kind, 0)) <= now:
                self._resolve(subject, kind)
            else:
                times.append(due)
        if subject == _Subject():
            del self._subjects[name]
        return min(times)

    def announce(self, alert: api.Alert) -> None:
        """Good news, which has ended as soon as it is told."""
        alert.end_time.CopyFrom(timestamp(self._env.clock()))
        self._store(alert)

    def forget_ended(self, before: int) -> None:
        for key, alert in list(self.stored.items()):
            if 0 < nanos(alert.end_time) < before:
                del self.stored[key]
                self._env.store.delete("alert", key)

    def _fire(self, subject: _Subject, alert: api.Alert) -> None:
        known = subject.firing.get(alert.name)
        if known and key_of(known) == key_of(alert):
            known.message = alert.message or known.message
            return
        if known:  # It is for another team now, and to a receiver that is another alert.
            alert.message = alert.message or known.message
            self._resolve(subject, alert.name)
        alert.start_time.CopyFrom(timestamp(self._env.clock()))
        subject.firing[alert.name] = alert
        self._env.events.record("alert.firing", alert.message, app=alert.app, host=alert.host)
        self._store(alert)

    def _resolve(self, subject: _Subject, kind: str) -> None:
        alert = subject.firing.pop(kind)
        subject.quiet_since.pop(kind, None)
        message = f"{alert.name} is resolved"
        self._env.events.record("alert.resolved", message, app=alert.app, host=alert.host)
        self.announce(alert)

    def _store(self, alert: api.Alert) -> None:
        self.stored[key_of(alert)] = alert
        self._env.store.put("alert", key_of(alert), alert)
        for listener in self.listeners:
            listener()


def key_of(alert: api.Alert) -> str:
    """Everything that Alertmanager would take for a different alert."""
    routing = (alert.cluster, alert.monitoring.team, str(alert.monitoring.page))
    return "/".join((alert.app, alert.host or alert.run, alert.name, *routing))


def _follow_waits(subject: _Subject, conditions: list[Condition], now: int) -> set[str]:
    """Begin the wait of each new condition. Returns the alerts whose work has made progress."""
    left = {each.alert.name: each.left for each in conditions if each.left is not None}
    progressed = {kind for kind in left if left[kind] < subject.left.get(kind, 0)}
    subject.left = left
    waiting = {kind: due for kind, due in subject.due.items() if kind not in progressed}
    subject.due = {
        alert.name: waiting.get(alert.name, now + after) for alert, after, _ in conditions if after
    }
    return progressed
