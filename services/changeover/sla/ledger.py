"""Everything that the SLA service stores, with its indexes."""

from collections.abc import Callable, Iterable

from changeover import api
from changeover.fastcore import Flag, TaskFacts
from changeover.internal.v1.state_pb2 import Counter, FallbackSize
from changeover.runtime.clock import Clock
from changeover.runtime.rpc.watch import Feed
from changeover.runtime.storage.store import Store
from changeover.specs.units import HOUR, MINUTE, nanos, timestamp

NO_TASK = ""  # On the feed, for a change to a freeze.

_WAITING = api.Permit.STATE_WAITING
_FALLBACK_SIZE_KEPT = HOUR  # After its last use. An app that stays smaller has been scaled down.


def is_granted(permit: api.Permit) -> bool:
    """Its task counts as gone. That lasts through a release, until the task is back in service."""
    return permit.state != _WAITING


def is_for_holder_to_stop(permit: api.Permit) -> bool:
    """The cluster's record shows nothing of such a permit."""
    return not permit.kill and is_granted(permit)


class Ledger:
    """App records, budgets, permits and freezes. Every change goes to the store."""

    def __init__(self, store: Store, epoch: int, clock: Clock) -> None:
        self.feed = Feed[str](clock, pause_seconds=0.05)  # For WatchGate, by task id.
        self.deletion_listeners: list[Callable[[str], None]] = []  # Of each app's record.
        self._store = store
        self._clock = clock
        self._fallback_sizes = store.load("fallback_size", FallbackSize)
        self.records = store.load("record", api.AppRecord)
        self._sole_owners = {a: r.owner for a, r in self.records.items() if r.own_tasks_only}
        self.budgets = store.load("budget", api.Budget)
        self.open_zones = store.load("zone", api.OpenZone)
        # By app. The one on all apps has the empty name.
        self.freezes = {each.app: each for each in store.load("freeze", api.Freeze).values()}
        self.permits: dict[str, api.Permit] = {}
        self._by_app: dict[str, dict[str, api.Permit]] = {}
        self._budgets_by_app: dict[str, list[api.Budget]] = {}
        # Orders to the cluster service must outrank earlier ones even if this store was lost.
        stored = store.load("counter", Counter).get("sequence", Counter())
        self._sequence = Counter(value=max(stored.value, epoch * 1000))
        for permit in sorted(store.load("permit", api.Permit).values(), key=lambda p: p.sequence):
            self._index(permit)
        self.for_holders_to_stop = {
            task_id: permit
            for task_id, permit in self.permits.items()
            if is_for_holder_to_stop(permit)
        }
        self._index_budgets()
        self._retire_ownerless_records()

    def flags_of(self, task: TaskFacts) -> int | None:
        if self.is_stranger(task):
            return None
        permit = self.permits.get(task.id)
        return Flag.DRAINING if permit and is_granted(permit) else 0

    def is_stranger(self, task: TaskFacts) -> bool:
        """It has an app's name, but that app's record does not cover it."""
        return self._sole_owners.get(task.app, task.owner) != task.owner

    def put_record(self, record: api.AppRecord) -> None:
        self.records[record.app] = record
        self._sole_owners.pop(record.app, None)
        if record.own_tasks_only:
            self._sole_owners[record.app] = record.owner
        self._store.put("record", record.app, record)

    def delete_record(self, app: str) -> None:
        self.records.pop(app, None)
        self._sole_owners.pop(app, None)
        self._store.delete("record", app)
        self.set_open_zone(app, "", 0)
        for listener in self.deletion_listeners:
            listener(app)

    def fallback_size(self, app: str) -> int:
        known = self._fallback_sizes.get(app)
        return known.size if known and not self._has_lapsed(app) else 0

    def use_fallback_size(self, app: str, live: int) -> None:
        """It never shrinks while in use, or a percentage would let every task go, one by one."""
        size, now = max(self.fallback_size(app), live), self._clock()
        known = self._fallback_sizes.get(app, FallbackSize())
        if size == known.size and now - nanos(known.use_time) < MINUTE:
            return
        self._fallback_sizes[app] = FallbackSize(size=size, use_time=timestamp(now))
        self._store.put("fallback_size", app, self._fallback_sizes[app])
        for lapsed in list(filter(self._has_lapsed, self._fallback_sizes)):
            del self._fallback_sizes[lapsed]
            self._store.delete("fallback_size", lapsed)

    def _has_lapsed(self, app: str) -> bool:
        unused_for = self._clock() - nanos(self._fallback_sizes[app].use_time)
        return unused_for > _FALLBACK_SIZE_KEPT and app not in self._by_app

    def _retire_ownerless_records(self) -> None:
        """The first release kept a fallback policy as a record, which outlived its removals."""
        for record in [record for record in self.records.values() if not record.owner]:
            self.delete_record(record.app)
            self.use_fallback_size(record.app, record.size)
            for permit in list(self._by_app.get(record.app, {}).values()):
                permit.fallback_policy.CopyFrom(record.policy)
                self.put_permit(permit)

    def set_budget(self, name: str, budget: api.Budget | None) -> None:
        self.budgets.pop(name, None)
        if budget is not None:
            self.budgets[name] = budget
        self._store.put("budget", name, budget)
        self._index_budgets()

    def budgets_of(self, app: str) -> list[api.Budget]:
        return self._budgets_by_app.get(app, [])

    def set_freeze(self, app: str, freeze: api.Freeze | None) -> None:
        self.freezes.pop(app, None)
        if freeze is not None:
            self.freezes[app] = freeze
        self._store.put("freeze", f"app/{app}" if app else "all", freeze)
        self.feed.touch(NO_TASK)

    def set_open_zone(self, app: str, zone: str, spent: int) -> None:
        wanted = api.OpenZone(zone=zone, spent=spent) if spent else None
        if self.open_zones.get(app) != wanted:
            self.open_zones.pop(app, None)
            if wanted is not None:
                self.open_zones[app] = wanted
            self._store.put("zone", app, wanted)

    def next_sequence(self) -> int:
        self._sequence.value += 1
        self._store.put("counter", "sequence", self._sequence)
        return self._sequence.value

    def put_permit(self, permit: api.Permit) -> None:
        task_id, is_listed = permit.task_id, is_for_holder_to_stop(permit)
        if self.permits.get(task_id) is not permit:
            self._index(permit)
        self._store.put("permit", task_id, permit)
        if is_listed != (task_id in self.for_holders_to_stop):
            self._publish(permit, is_listed)

    def drop_permit(self, permit: api.Permit) -> None:
        task_id, app = permit.task_id, permit.app
        del self.permits[task_id], self._by_app[app][task_id]
        if not self._by_app[app]:
            del self._by_app[app]
        self._store.delete("permit", task_id)
        if task_id in self.for_holders_to_stop:
            self._publish(permit, False)

    def apps_with_permits(self) -> Iterable[str]:
        return self._by_app

    def waiting(self, app: str) -> list[api.Permit]:
        """In the order in which they were asked for."""
        return [permit for permit in self._by_app.get(app, {}).values() if not is_granted(permit)]

    def granted(self, app: str) -> list[api.Permit]:
        return list(filter(is_granted, self._by_app.get(app, {}).values()))

    def _publish(self, permit: api.Permit, is_listed: bool) -> None:
        if is_listed:
            self.for_holders_to_stop[permit.task_id] = permit
        else:
            del self.for_holders_to_stop[permit.task_id]
        self.feed.touch(permit.task_id)

    def _index(self, permit: api.Permit) -> None:
        task_id = permit.task_id
        self.permits[task_id] = self._by_app.setdefault(permit.app, {})[task_id] = permit

    def _index_budgets(self) -> None:
        self._budgets_by_app = {}
        for _, budget in sorted(self.budgets.items()):
            for app in budget.apps:
                self._budgets_by_app.setdefault(app, []).append(budget)
