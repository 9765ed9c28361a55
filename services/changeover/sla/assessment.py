"""The gate's one entry. Real requests, checks and previews are all judged by `objection`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from changeover import api
from changeover.fastcore import NEVER, TaskFacts
from changeover.internal.v1.config_pb2 import SlaConfig
from changeover.runtime.mirror import ClusterMirror
from changeover.sla import rules
from changeover.sla.brake import Brake
from changeover.sla.budgets import BudgetIndex
from changeover.sla.ledger import Ledger, is_granted
from changeover.sla.rules import AppAvailability, BudgetUse, Candidate
from changeover.specs.policies import available_at, cutoff, freezes_on, record_floor
from changeover.specs.predicates import attribute_of
from changeover.specs.units import nanos

_NO_POLICY = api.SlaPolicy()


class Removal(NamedTuple):
    """One task that someone asks to remove, in earnest or in a preview."""

    permit: api.Permit  # As it is asked for.
    task: TaskFacts | None  # None if it exists only in a preview.
    app: AppAvailability | None  # None if no policy covers it.
    candidate: Candidate
    is_replaced: bool = False  # A preview's word that its slot has another, available task.


class Assessment:
    """One look at the apps, for judging a batch of removals in turn.

    It changes nothing outside itself, and is valid only until the next await.
    """

    def __init__(
        self,
        ledger: Ledger,
        mirror: ClusterMirror,
        brake: Brake,
        budgets: BudgetIndex,
        config: SlaConfig,
        health_kills: Mapping[str, Sequence[int]],
        now: int,
        after: int,
        calendar_time: int,
    ) -> None:
        self.now = now + after
        self._real_now = now
        self._calendar_time = calendar_time  # A preview may let tasks warm up without it passing.
        self._ledger = ledger
        self._mirror = mirror
        self._brake = brake
        self._budgets = budgets
        self._uses: dict[str, BudgetUse] = {}
        self._config = config
        self._health_kills = health_kills
        self._apps: dict[str, AppAvailability] = {}
        self._under_fallback: dict[str, AppAvailability] = {}
        self._permits: dict[str, list[api.Permit]] = {}
        self._needed: dict[str, set[str]] = {}  # Tasks under a permit that must serve on for now.

    # Apps

    def availability(self, app: str) -> AppAvailability | None:
        if app not in self._apps and app in self._ledger.records:
            self._apps[app] = self._count(self._ledger.records[app])
        return self._apps.get(app)

    def use_of(self, budget: api.Budget) -> BudgetUse:
        if (name := budget.name) not in self._uses:
            for short in self._budgets.short_apps(name, self._real_now):
                self.availability(short)
            # Any of those that were looked at may have been supposed, or spent from.
            apps = {app: each for app, each in self._apps.items() if self._budgets.has(name, app)}
            size = self._budgets.size_of(name, {a: each.size for a, each in apps.items()})
            unavailable = sum(each.shortfall for each in apps.values())
            self._uses[name] = BudgetUse(budget, size, apps, unavailable)
        return self._uses[name]

    def suppose(self, supposed: api.SupposedApp) -> AppAvailability | None:
        """From here on, judge the app as being in this state."""
        name = supposed.record.app or supposed.app
        record = supposed.record if supposed.HasField("record") else self._ledger.records.get(name)
        if record is None and supposed.HasField("fallback_policy"):
            record = self._fallback_record(name, supposed.fallback_policy)
        if record is None:
            return None
        zone = supposed.open_zone if supposed.HasField("open_zone") else None
        app = self._apps[name] = AppAvailability(record, record_floor(record), supposed.available)
        self._count_zones(app, supposed.unavailable_by_host, zone)
        self._uses.clear()
        return app

    # Removals

    def real(self, task: TaskFacts, permit: api.Permit) -> Removal:
        app = self._covering(task, permit)
        policy = app.policy if app else _NO_POLICY
        candidate = Candidate(
            permit.cause,
            available=self._mirror.table.is_available(task.id, cutoff(policy, self.now)),
            free=task.is_free_to_remove,
            failing=task.health == api.Task.HEALTH_FAILING and task.was_healthy,
            zone=self._zone_of(task.host, policy),
        )
        return Removal(permit, task, app, candidate)

    def supposed(
        self, removal: api.SupposedRemoval, name: str, holder: str, app: AppAvailability | None
    ) -> Removal:
        permit = api.Permit(task_id=removal.task_id, app=name, holder=holder, cause=removal.cause)
        if removal.forced:
            permit.force.SetInParent()
        task = self._mirror.live_task(removal.task_id)
        if task and self._ledger.is_stranger(task):
            app = None
        zone = self._zone_of(removal.host, app.policy) if app else ""
        candidate = Candidate(removal.cause, removal.available, removal.free, False, zone)
        return Removal(permit, task, app, candidate, removal.replaced)

    def objection(self, removal: Removal) -> api.Blocker | None:
        """Why the task may not go, leaving its coordinator aside."""
        permit, task, app, candidate, is_replaced = removal
        if task and (blocker := self._mirror.disconnection(task.cluster)):
            return blocker
        if permit.HasField("force"):
            return None
        if app is None:
            return self._uncovered(permit)
        if task and (blocker := self._brake.objection(task, permit.cause, self.now, is_replaced)):
            return blocker
        budgets = list(map(self.use_of, self._ledger.budgets_of(app.name)))
        calendar = self._calendar(app.name)
        return rules.judge(candidate, app, budgets, calendar, self._config.health_kill_percentage)

    def spend(self, removal: Removal) -> None:
        """Count the task as gone, for the removals that follow."""
        if app := removal.app:
            name, shortfall = app.name, app.shortfall
            app.spend(removal.candidate)
            self._permits.pop(name, None)
            for budget in self._ledger.budgets_of(name):
                if budget.name in self._uses and self._apps.get(name) is app:
                    self._uses[budget.name].note_spent(app, shortfall)
            if removal.candidate.failing:
                app.health_kills_until.append(self.now + nanos(self._config.health_kill_window))

    def objection_to_holder(self, permit: api.Permit) -> api.Blocker | None:
        """What stops this caller from having the task's permit, whatever the SLA says."""
        held = self._ledger.permits.get(permit.task_id)
        if held and held.state == api.Permit.STATE_RELEASING:
            message = f"{permit.task_id} is being put back in service"
        elif held and held.holder != permit.holder and not permit.HasField("force"):
            has = "holds the permit for" if is_granted(held) else "is already waiting to kill"
            message = f"{held.holder} {has} {permit.task_id}; `changeover permits` can release it"
        else:
            return None
        holder = api.PermitHolder(task_id=held.task_id, holder=held.holder, cause=held.cause)
        return api.Blocker(
            kind=api.Blocker.KIND_HELD, app=permit.app, message=message, holders=[holder]
        )

    def objection_to_withdrawal(self, task: TaskFacts, permit: api.Permit) -> api.Blocker | None:
        """An outage can come between a grant and its withdrawal, and much can change meanwhile."""
        if blocker := self._mirror.disconnection(task.cluster):
            return blocker
        app = self._covering(task, permit)
        if app is None or task.is_withdrawn or permit.HasField("force"):
            return None
        calendar = self._calendar(task.app)
        if calendar.freezes or app.record.paused or app.has_windows:
            candidate = self.real(task, permit).candidate
            if blocker := rules.hold(candidate, app, calendar):
                return blocker
        if app.available >= app.floor:
            return None
        if task.app not in self._needed:
            serving = [each.task_id for each in app.permits() if self._can_be_spared(each)]
            self._needed[task.app] = set(serving[app.available - app.floor :])
        return rules.below_floor(app) if task.id in self._needed[task.app] else None

    def objection_to_kill(self, permit: api.Permit, is_free: bool) -> api.Blocker | None:
        """Of a task that is withdrawn already. Only a freeze still holds it."""
        if not self._ledger.freezes or permit.HasField("force"):
            return None
        record = self._ledger.records.get(permit.app, api.AppRecord())
        return rules.frozen(permit.cause, is_free, record, self._calendar(permit.app))

    def _calendar(self, app: str) -> rules.Calendar:
        now, freezes = self._calendar_time, self._ledger.freezes
        return rules.Calendar(now, freezes_on(app, freezes, now) if freezes else ())

    def _covering(self, task: TaskFacts, permit: api.Permit) -> AppAvailability | None:
        if task.app in self._ledger.records:
            return None if self._ledger.is_stranger(task) else self.availability(task.app)
        if not permit.HasField("fallback_policy"):
            return None
        app = self._under_fallback.get(task.app)
        if app is None or app.policy != permit.fallback_policy:
            record = self._fallback_record(task.app, permit.fallback_policy)
            app = self._under_fallback[task.app] = self._count(record)
        return app

    def _fallback_record(self, app: str, policy: api.SlaPolicy) -> api.AppRecord:
        size = max(self._ledger.fallback_size(app), len(self._mirror.table.task_ids(app)))
        return api.AppRecord(app=app, size=size, policy=policy)

    def _uncovered(self, permit: api.Permit) -> api.Blocker:
        if record := self._ledger.records.get(permit.app):
            message = (
                f"{permit.task_id} has the name of {record.owner}'s app {permit.app}, but is not "
                "one of its tasks, so it goes only by force"
            )
        else:
            message = f"{permit.app} has no SLA record, so its tasks go only by force"
        return api.Blocker(kind=api.Blocker.KIND_UNKNOWN, app=permit.app, message=message)

    def _can_be_spared(self, permit: api.Permit) -> bool:
        task = self._mirror.live_task(permit.task_id)
        is_pending = permit.state == api.Permit.STATE_GRANTED and not permit.HasField("force")
        return bool(task and is_pending and not (task.is_withdrawn or task.is_free_to_remove))

    def _granted(self, app: str) -> list[api.Permit]:
        if app not in self._permits:  # Thousands of refusals in a row may each ask.
            self._permits[app] = self._ledger.granted(app)
        return self._permits[app]

    def _count(self, record: api.AppRecord) -> AppAvailability:
        table, since = self._mirror.table, cutoff(record.policy, self.now)
        app = AppAvailability(record, record_floor(record), table.available(record.app, since))
        app.permits = partial(self._granted, record.app)
        if (warming := table.next_warming(record.app, since)) != NEVER:
            app.next_available_at = available_at(record.policy, warming)
        app.health_kills_until = [t for t in self._health_kills.get(record.app, ()) if t > self.now]
        if record.policy.one_at_a_time:
            self._count_zones(app, table.unavailable_by_host(record.app, since), None)
        return app

    def _count_zones(
        self, app: AppAvailability, unavailable: Mapping[str, int], zone: api.OpenZone | None
    ) -> None:
        if zone := zone or self._ledger.open_zones.get(app.name):
            app.open_zone, app.spent_in_zone = zone.zone, min(zone.spent, app.shortfall)
        for host, count in unavailable.items():
            app.unavailable_by_zone[self._zone_of(host, app.policy)] += count

    def _zone_of(self, host: str, policy: api.SlaPolicy) -> str:
        if not policy.one_at_a_time:
            return ""
        known = self._mirror.hosts.get(host)
        # A host without the attribute is a zone of its own, not one with all the others.
        return (known and attribute_of(known, policy.one_at_a_time)) or f"(none, on {host})"


def coordinator_for(removal: Removal) -> api.Coordinator | None:
    """Whom to ask, once nothing else objects."""
    is_running = removal.task is None or removal.task.state == api.Task.STATE_RUNNING
    if removal.app is None or removal.permit.HasField("force") or not is_running:
        return None
    policy = removal.app.policy
    return policy.coordinator if policy.HasField("coordinator") else None


def no_such_task(permit: api.Permit) -> api.Blocker:
    message = f"there is no live task {permit.task_id!r}"
    return api.Blocker(kind=api.Blocker.KIND_UNKNOWN, app=permit.app, message=message)
