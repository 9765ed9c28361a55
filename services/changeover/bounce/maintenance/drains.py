"""The stored drains, and who is told when one changes."""

import re
from collections.abc import Callable, Sequence

from changeover import api
from changeover.bounce.maintenance import drain_step
from changeover.fastcore import TaskFacts
from changeover.runtime.environment import Environment
from changeover.runtime.mirror import ClusterMirror
from changeover.runtime.rpc.watch import Feed
from changeover.specs.text import word

Drain = api.Drain

# How the first release marked the capacity service's drains.
_OWNER_IN_REASON = re.compile(r"capacity: group (?P<group>.+) is giving up (?P<instance>\S+)")


class Drains:
    """Every host that is scheduled for maintenance, being emptied, or empty and closed."""

    def __init__(self, env: Environment, mirror: ClusterMirror) -> None:
        self.by_host = env.store.load("drain", Drain)
        self.awaiting_run: set[str] = set()  # Hosts whose turn in a run is yet to come.
        self.feed = Feed[str](env.clock)
        # Each is given a host: when its mode may have to change, and when its status changes.
        self.listeners: list[Callable[[str], None]] = []
        self.status_listeners: list[Callable[[str], None]] = []
        self._env = env
        self._mirror = mirror
        for drain in self.by_host.values():
            marked = drain.actor == "capacity" and _OWNER_IN_REASON.fullmatch(drain.reason)
            if marked and not drain.HasField("owner"):
                drain.owner.CopyFrom(api.DrainOwner(name="capacity", labels=marked.groupdict()))

    def left_on(self, host: str) -> list[TaskFacts]:
        return [task for task in self._mirror.tasks_on(host) if not task.is_written_off]

    def request(self, asked: Drain, hosts: Sequence[str]) -> None:
        """Schedule or queue the hosts as one batch."""
        for each in drain_step.batch_of(asked, hosts):
            known = self.by_host.get(each.host)
            drain = drain_step.requested(known, each, self._env.clock())
            if known is None or known.state == Drain.STATE_SCHEDULED:
                self.enter(drain, drain.state)
            else:
                self._save(drain)

    def enter(self, drain: Drain, state: Drain.State.ValueType) -> None:
        drain.state = state
        drain.ClearField("blockers")
        drain.tasks_left = len(self.left_on(drain.host))
        self._save(drain)
        name, because = word(Drain.State, state), f": {drain.reason}" if drain.reason else ""
        message = f"{drain.host} is {name}{because}"
        self._env.events.record(f"host.{name}", message, host=drain.host, actor=drain.actor)

    def end(self, host: str, actor: str) -> None:
        if self.by_host.pop(host, None):
            self._env.store.delete("drain", host)
            message = f"{host} is back in service"
            self._env.events.record("host.undrained", message, host=host, actor=actor)
            self._changed(host)

    def set_awaiting_run(self, host: str, awaits: bool) -> None:
        if awaits != (host in self.awaiting_run):
            (self.awaiting_run.add if awaits else self.awaiting_run.discard)(host)
            for listener in self.listeners:
                listener(host)

    def publish(self, drain: Drain, blockers: Sequence[api.Blocker]) -> None:
        """What it is waiting for, which is not worth storing."""
        left = len(self.left_on(drain.host))
        if (drain.tasks_left, list(drain.blockers)) != (left, blockers):
            drain.tasks_left = left
            del drain.blockers[:]
            drain.blockers.extend(blockers)
            self._status_changed(drain.host)

    def _save(self, drain: Drain) -> None:
        self.by_host[drain.host] = drain
        self._env.store.put("drain", drain.host, drain)
        self._changed(drain.host)

    def _changed(self, host: str) -> None:
        self._status_changed(host)
        for listener in self.listeners:
            listener(host)

    def _status_changed(self, host: str) -> None:
        self.feed.touch(host)
        for listener in self.status_listeners:
            listener(host)
