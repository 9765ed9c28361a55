"""What a run must know of the hosts and the apps on them, kept up with the mirror."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from changeover import api
from changeover.bounce.apps.edits import sla_record
from changeover.bounce.gate_watch import GateWatch
from changeover.bounce.maintenance.drain_step import FAILED_IN_RUN, RUNS
from changeover.bounce.maintenance.drains import Drains
from changeover.bounce.maintenance.runs.choice import ANY, Limit, Needs
from changeover.bounce.registry import AppRegistry
from changeover.fastcore import TaskFacts
from changeover.runtime.environment import Environment
from changeover.runtime.mirror import Changes
from changeover.runtime.rpc.paging import every_page
from changeover.specs.apps import surge_of
from changeover.specs.guarded import GUARD, guard_record
from changeover.specs.policies import record_floor, window_blocker
from changeover.specs.predicates import is_draining
from changeover.specs.units import MINUTE, SECOND

Blocker = api.Blocker

_EARLY = 10 * MINUTE  # A task that fails later than this says little about its host.
_BUDGETS_KEPT = 5 * SECOND


class _Load(NamedTuple):
    """What is on one host. Amounts are by cluster and resource."""

    apps: Counter[str]
    used: dict[tuple[str, str], int]
    spare: dict[tuple[str, str], int]  # Nothing, if it takes no tasks.


class Fleet:
    """Each host's load is worked out again only once something on it has changed."""

    def __init__(
        self, env: Environment, apps: AppRegistry, drains: Drains, gate: GateWatch
    ) -> None:
        self.apps, self.mirror, self.drains, self.gate = apps, apps.mirror, drains, gate
        self.spare = Counter[tuple[str, str]]()
        self.budgets: dict[str, list[api.Budget]] = {}  # By app.
        self.loads: dict[str, _Load] = {}
        self._clock = env.clock
        self._sla = env.peers.sla()
        self._stale: set[str] = set()
        self._budgets_at = 0
        apps.mirror.listeners.append(self._follow)
        drains.listeners.append(self._stale.add)

    async def refresh_budgets(self) -> None:
        if self._clock() < self._budgets_at + _BUDGETS_KEPT:
            return
        by_app = defaultdict[str, list[api.Budget]](list)
        async for page in every_page(self._sla.ListBudgets, api.ListBudgetsRequest()):
            for usage in page.budgets:
                for app in usage.budget.apps:
                    by_app[app].append(usage.budget)
        self.budgets, self._budgets_at = by_app, self._clock()

    def look(self, failed: Iterable[api.RunHost] = ()) -> "Look":
        """The pinned tasks of `failed` hosts are down for as long as those stay closed."""
        while self._stale:
            name = self._stale.pop()
            if before := self.loads.pop(name, None):
                self.spare.subtract(before.spare)
            if host := self.mirror.hosts.get(name):
                self.loads[name] = self._load_of(host)
                self.spare.update(self.loads[name].spare)
        closed = (each for each in failed if each.host in self.drains.by_host)
        return Look(
            self, self._clock(), Counter(app for each in closed for app in each.pinned_apps)
        )

    def record_of(self, app: str) -> api.AppRecord | None:
        if state := self.apps.states.get(app):
            return sla_record(state.app)
        return guard_record(self.mirror.workloads[app]) if app in self.mirror.workloads else None

    def is_pinned(self, app: str) -> bool:
        return app in self.apps.states and bool(self.apps.states[app].app.spec.task.volumes)

    def pinned_on(self, host: str) -> list[str]:
        """An app's name for each of its tasks."""
        tasks = filter(self.apps.owns, self.drains.left_on(host))
        return [task.app for task in tasks if self.is_pinned(task.app)]

    def missing_from(self, host: str, pinned: Sequence[str]) -> list[str]:
        back = Counter(task.app for task in self.mirror.tasks_on(host) if _is_healthy(task))
        missing = Counter(pinned) - back
        return [app for app in missing if self.is_pinned(app) and not self.apps.is_steady(app)]

    def blames_host(self, task: TaskFacts) -> bool:
        """It has failed early, though its version is known to work."""
        has_failed = task.end_reason == api.Task.END_REASON_EXITED or is_failing(task)
        if not has_failed or task.is_withdrawn or not (self.apps.owns(task) or task.owner == GUARD):
            return False
        if task.was_healthy and (task.ended_at or self._clock()) - task.first_healthy_at > _EARLY:
            return False
        if (
            self.is_pinned(task.app)
            and self.apps.states[task.app].app.stable_version == task.version
        ):
            return True
        others = (other for other in self.mirror.tasks_of(task.app) if other.host != task.host)
        return any(other.version == task.version and _is_healthy(other) for other in others)

    def _load_of(self, host: api.Host) -> _Load:
        tasks = self.drains.left_on(host.name)
        uses = [task.record().used for task in tasks]
        used = _amounts(host.cluster, uses)
        is_closed = host.unreachable or host.cordoned or host.name in self.drains.by_host
        capacity = {} if is_closed or is_draining(host) else _amounts(host.cluster, [host.capacity])
        spare = {key: max(amount - used[key], 0) for key, amount in capacity.items()}
        apps = Counter(task.app for task in tasks if self.apps.owns(task) or task.owner == GUARD)
        return _Load(apps, used, spare)

    def _follow(self, changes: Changes) -> None:
        self._stale.update(changes.hosts, (task.host for task in changes.tasks))


class Look:
    """The fleet as `choice` asks about it. It is valid only until the next await."""

    def __init__(self, fleet: Fleet, now: int, down: Counter[str]) -> None:
        self._fleet = fleet
        self._down = down
        self._now = now
        self._limits: dict[str, list[Limit]] = {}
        self._holds: dict[str, Blocker | None] = {}

    def apps_on(self, host: str) -> Counter[str]:
        return self._fleet.loads[host].apps if host in self._fleet.loads else Counter()

    def obstacle(self, each: api.RunHost) -> Blocker | None:
        mirror, drain = self._fleet.mirror, self._fleet.drains.by_host.get(each.host)
        if blocker := mirror.disconnection(each.cluster):
            return blocker
        if each.host not in mirror.hosts or mirror.hosts[each.host].unreachable:
            return Blocker(kind=Blocker.KIND_DISCONNECTED, message="it cannot be reached")
        # An operator's drain serves as well as our own. A program will want its host back.
        is_usable = not drain or drain.owner.name in ("", RUNS, FAILED_IN_RUN)
        if drain and not (is_usable and drain.state >= api.Drain.STATE_DRAINING):
            message = f"{drain.actor} has asked for a drain of it, which comes first"
            return Blocker(kind=Blocker.KIND_HELD, message=message)
        return next(filter(None, map(self._hold_on, self.apps_on(each.host))), None)

    def needs(self, each: api.RunHost) -> Needs:
        needs = Counter[Limit]()
        for app, count in (self.apps_on(each.host) | Counter(each.pinned_apps)).items():
            for limit in self._limits_of(app):
                needs[limit] += count
        if load := self._fleet.loads.get(each.host):
            for key, used in load.used.items():
                # A host that is out counts even once it is empty, so that the next is not alone.
                room = Limit(f"the spare {key[1]} of {key[0]}", self._fleet.spare[key])
                needs[room] = max(used + load.spare.get(key, 0), 1)
        return needs

    def _hold_on(self, app: str) -> Blocker | None:
        if app not in self._holds:
            record = self._fleet.record_of(app) or api.AppRecord()
            frozen = self._fleet.gate.frozen(app, self._now)
            self._holds[app] = frozen or window_blocker(app, record.policy, self._now)
        return self._holds[app]

    def _limits_of(self, app: str) -> list[Limit]:
        if app not in self._limits:
            self._limits[app] = self._work_out_limits(app)
        return self._limits[app]

    def _work_out_limits(self, app: str) -> list[Limit]:
        fleet = self._fleet
        if (record := fleet.record_of(app)) is None or not record.size:
            return []
        if state := fleet.apps.states.get(app):
            surge = surge_of(state.app.spec)
        else:
            workload = fleet.mirror.workloads[app]
            surge = record.size if workload.method == workload.METHOD_REPLACE_FIRST else 0
        if surge:
            return [Limit(f"the surge of {app}", surge)]
        spares = {app: max(record.size - record_floor(record) - self._down[app], 0)}
        for budget in fleet.budgets.get(app, ()):
            spent = sum(count for name, count in self._down.items() if name in budget.apps)
            spares[f"budget {budget.name}"] = max(budget.max_unavailable - spent, 0)
        # A host's pinned tasks are all down at once. Others can take turns.
        at_once = fleet.is_pinned(app)
        return [Limit(name, n, n if at_once or not n else ANY) for name, n in spares.items()]


def is_failing(task: TaskFacts | None) -> bool:
    return task is not None and task.is_live and task.health == api.Task.HEALTH_FAILING


def _is_healthy(task: TaskFacts) -> bool:
    return task.health == api.Task.HEALTH_HEALTHY


def _amounts(cluster: str, parts: Sequence[api.Capacity]) -> dict[tuple[str, str], int]:
    return {
        (cluster, "cpus"): round(1000 * sum(part.cpus for part in parts)),
        (cluster, "memory"): sum(part.memory_bytes for part in parts),
    }
