"""Notices when so much seems to fail at once that the fault is more likely in the looking."""

from collections import Counter
from dataclasses import dataclass, field

from changeover import api
from changeover.fastcore import NEVER, TaskFacts
from changeover.internal.v1 import state_pb2
from changeover.runtime.environment import Environment
from changeover.runtime.mirror import Changes, ClusterMirror
from changeover.specs.guarded import GUARD
from changeover.specs.units import MINUTE, format_time, timestamp

# Fewer than these are no crowd, whatever their share.
_FEWEST_TASKS = 5
_FEWEST_APPS = 2
# Probes come back one by one, so the brake outlasts the trouble.
_RECOVERY = 2 * MINUTE

_BAD_HEALTH = (api.Task.HEALTH_SUSPECT, api.Task.HEALTH_FAILING)
_UNREACHABLE = api.Task.STATE_UNREACHABLE
_ASKED_FOR_BY_NAME = (api.CAUSE_DELETE, api.CAUSE_REPLACE)


@dataclass
class _Census:
    """One cluster's tasks that are in service and have been healthy."""

    served: set[str] = field(default_factory=set)
    troubled: dict[str, str] = field(default_factory=dict)  # Each one's app.
    troubled_apps: Counter[str] = field(default_factory=Counter)
    braked_until: int = 0

    def count(self, task: TaskFacts, is_live: bool) -> None:
        if self.troubled and (app := self.troubled.pop(task.id, None)):
            self.troubled_apps[app] -= 1
            if not self.troubled_apps[app]:
                del self.troubled_apps[app]
        # Nothing kills a guarded pod for its health, and thousands would drown out our own tasks.
        if not is_live or task.is_withdrawn or not task.was_healthy or task.owner == GUARD:
            self.served.discard(task.id)
            return
        self.served.add(task.id)
        if _is_troubled(task):
            self.troubled[task.id] = task.app
            self.troubled_apps[task.app] += 1

    def is_mass_failure(self, percentage: float) -> bool:
        return (
            len(self.troubled) >= _FEWEST_TASKS
            and len(self.troubled_apps) >= _FEWEST_APPS
            and 100 * len(self.troubled) > percentage * len(self.served)
        )


class Brake:
    """Spares failing tasks on a cluster for as long as most of its tasks seem to fail."""

    def __init__(self, env: Environment, mirror: ClusterMirror) -> None:
        self._env = env
        self._mirror = mirror
        # A brake that was on comes off only after a recovery, whatever happened while we were away.
        self._censuses = {
            cluster: _Census(braked_until=until.value)
            for cluster, until in env.store.load("brake", state_pb2.Counter).items()
        }
        self._healthy_since: dict[str, dict[int, dict[str, int]]] = {}  # By app, slot and task.
        mirror.listeners.append(self._follow)

    def clusters_held(self) -> int:
        now = self._env.clock()
        return sum(census.braked_until > now for census in list(self._censuses.values()))

    def objection(
        self, task: TaskFacts, cause: api.Cause.ValueType, now: int, is_replaced: bool
    ) -> api.Blocker | None:
        census = self._censuses.get(task.cluster)
        if census is None or census.braked_until <= now or cause in _ASKED_FOR_BY_NAME:
            return None
        # A task that has just recovered may still have a kill waiting that its owner will cancel.
        if task.id not in (census.served if cause == api.CAUSE_HEALTH else census.troubled):
            return None
        until = min(census.braked_until, self._replaced_at(task))
        if until <= now or is_replaced:
            return None
        message = (
            f"{len(census.troubled)} of {len(census.served)} tasks on cluster {task.cluster} are "
            "failing or unreachable at once, so their checks are in doubt and none is killed"
            if census.braked_until == NEVER
            else f"cluster {task.cluster} is recovering from a mass failure, so no failing task "
            f"is killed until {format_time(census.braked_until)}"
        )
        return api.Blocker(
            kind=api.Blocker.KIND_MASS_FAILURE,
            app=task.app,
            message=f"{message}; `changeover replace TASK` overrides that",
            until_time=None if until == NEVER else timestamp(until),
        )

    def _replaced_at(self, task: TaskFacts) -> int:
        """A replacement that keeps passing the same check shows that the check can be believed."""
        if task.app not in self._healthy_since:
            by_slot = self._healthy_since[task.app] = {}
            for other in self._mirror.tasks_of(task.app):
                if other.health == api.Task.HEALTH_HEALTHY and not other.is_withdrawn:
                    by_slot.setdefault(other.slot, {})[other.id] = other.healthy_at
        in_slot = self._healthy_since[task.app].get(task.slot, {})
        return min(
            (at + _RECOVERY for name, at in in_slot.items() if name != task.id), default=NEVER
        )

    def _follow(self, changes: Changes) -> None:
        self._healthy_since.clear()
        for task in changes.tasks:
            if task.cluster not in self._censuses:
                self._censuses[task.cluster] = _Census()
            self._censuses[task.cluster].count(task, self._mirror.live_task(task.id) is not None)
        for cluster, census in self._censuses.items():
            is_bad = census.is_mass_failure(self._env.config.sla.mass_failure_percentage)
            if is_bad == (census.braked_until == NEVER):
                continue
            census.braked_until = NEVER if is_bad else self._env.clock() + _RECOVERY
            self._env.store.put("brake", cluster, state_pb2.Counter(value=census.braked_until))
            share = f"{len(census.troubled)} of {len(census.served)} tasks on cluster {cluster}"
            self._env.events.record(
                "sla.mass_failure" if is_bad else "sla.mass_failure_over",
                f"{share} are failing or unreachable",
            )


def _is_troubled(task: TaskFacts) -> bool:
    return task.health in _BAD_HEALTH or task.state == _UNREACHABLE
