"""Whether one task may go. Pure: real requests, checks and previews all come through here."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from changeover import api
from changeover.specs.policies import describe_cause, freeze_blocker, window_blocker
from changeover.specs.predicates import copy_of
from changeover.specs.text import listed
from changeover.specs.units import format_duration, format_time, nanos, percent_of, timestamp

_MOST_HOLDERS = 10
_NO_MOVES = (api.CAUSE_SCALE_DOWN, api.CAUSE_DELETE)


class Candidate(NamedTuple):
    """What the rules need to know of the task to be removed."""

    cause: api.Cause.ValueType
    available: bool
    free: bool  # Never yet healthy, unreachable or confirmed failing.
    failing: bool  # It once served, and is now confirmed failing.
    zone: str  # Its host's value of the policy's `one_at_a_time`.


@dataclass
class AppAvailability:
    """What the gate knows of one app. Removals spend from it, so that each sees those before."""

    record: api.AppRecord
    floor: int
    available: int
    # The zone in which the app is being taken below its size, and by how many tasks so far.
    open_zone: str = ""
    spent_in_zone: int = 0
    unavailable_by_zone: Counter[str] = field(default_factory=Counter)
    next_available_at: int | None = None
    # When each recent kill of a failing task stops counting against the rate limit.
    health_kills_until: list[int] = field(default_factory=list)
    permits: Callable[[], Sequence[api.Permit]] = list

    def __post_init__(self) -> None:
        # Each removal asks for these, and a message is slow to answer.
        self.name, self.size, self.policy = self.record.app, self.record.size, self.record.policy
        self.zone_attribute, self.has_windows = self.policy.one_at_a_time, bool(self.policy.windows)

    @property
    def shortfall(self) -> int:
        return max(self.size - self.available, 0)

    def costs(self, task: Candidate) -> bool:
        """It may be serving, confirmed or not, and the app would be short without it."""
        return not task.free and self.available - task.available < self.size

    def spend(self, task: Candidate) -> None:
        if self.zone_attribute and self.costs(task):
            self.open_zone, self.spent_in_zone = task.zone, self.spent_in_zone + 1
            self.unavailable_by_zone[task.zone] -= not task.available
        self.available -= task.available


class Calendar(NamedTuple):
    """What decides whether this is a time for removing an app's tasks."""

    now: int
    freezes: Sequence[api.Freeze]  # Those in force on the app.


@dataclass
class BudgetUse:
    """What the gate knows of one budget. Like an app's availability, removals spend from it."""

    budget: api.Budget
    size: int  # Of all its apps.
    short: dict[str, AppAvailability]  # At least those that are below their size.
    unavailable: int
    refusal: api.Blocker | None = None  # Worded once, however many apps wait.

    def note_spent(self, app: AppAvailability, shortfall_before: int) -> None:
        self.unavailable += app.shortfall - shortfall_before
        self.short[app.name], self.refusal = app, None


def judge(
    task: Candidate,
    app: AppAvailability,
    budgets: Sequence[BudgetUse],
    calendar: Calendar,
    health_kill_percentage: float,
) -> api.Blocker | None:
    blocker = hold(task, app, calendar)
    if blocker is None and task.failing:
        blocker = _rate_limit(app, health_kill_percentage)
    if blocker is None and not task.free:
        blocker = _floor(task, app) or _zone(task, app)
        for use in budgets:
            blocker = blocker or _budget(task, app, use)
    if blocker:
        blocker.app = app.name
    return blocker


def frozen(
    cause: api.Cause.ValueType, is_free: bool, record: api.AppRecord, calendar: Calendar
) -> api.Blocker | None:
    if is_free and cause == api.CAUSE_HEALTH:
        return None
    for freeze in calendar.freezes:
        if cause != api.CAUSE_ROLLOUT or nanos(record.passed_freeze_time) < nanos(freeze.time):
            return freeze_blocker(freeze)
    return None


def hold(task: Candidate, app: AppAvailability, calendar: Calendar) -> api.Blocker | None:
    record = app.record
    if blocker := frozen(task.cause, task.free, record, calendar):
        return blocker
    if record.paused and task.cause == api.CAUSE_ROLLOUT:
        message = f"the rollout of {record.app} is paused"
        return api.Blocker(kind=api.Blocker.KIND_PAUSED, message=message)
    if not app.has_windows or task.free or task.cause in _NO_MOVES:
        return None
    is_going_back = record.going_back and task.cause == api.CAUSE_ROLLOUT
    return None if is_going_back else window_blocker(record.app, record.policy, calendar.now)


def _rate_limit(app: AppAvailability, percentage: float) -> api.Blocker | None:
    allowed = max(percent_of(percentage, app.size), 1)
    if len(app.health_kills_until) < allowed:
        return None
    return api.Blocker(
        kind=api.Blocker.KIND_RATE_LIMIT,
        message=f"failing tasks of {app.name} are killed at most {allowed} at a time",
        until_time=timestamp(app.health_kills_until[-allowed]),
    )


def _floor(task: Candidate, app: AppAvailability) -> api.Blocker | None:
    return None if app.available - task.available >= app.floor else below_floor(app)


def below_floor(app: AppAvailability) -> api.Blocker:
    blocker = api.Blocker(
        kind=api.Blocker.KIND_FLOOR,
        message=f"{app.name} has {app.available} available and must keep {app.floor}",
        available=app.available,
        required=app.floor,
    )
    return _with_outlook(blocker, [app])


def _zone(task: Candidate, app: AppAvailability) -> api.Blocker | None:
    attribute = app.zone_attribute
    if not attribute or not app.costs(task):
        return None
    if app.spent_in_zone and app.open_zone != task.zone:
        where = f"in {attribute} {app.open_zone!r}"
    elif app.shortfall > app.spent_in_zone + app.unavailable_by_zone[task.zone]:
        where = f"outside {attribute} {task.zone!r}"
    else:
        return None
    message = (
        f"{app.name} may be short in one {attribute} at a time, and has {app.available} of "
        f"{app.size} available with tasks down {where}"
    )
    return _with_outlook(api.Blocker(kind=api.Blocker.KIND_ZONE, message=message), [app])


def _budget(task: Candidate, app: AppAvailability, use: BudgetUse) -> api.Blocker | None:
    if not app.costs(task) or use.unavailable + task.available <= use.budget.max_unavailable:
        return None
    use.refusal = use.refusal or _spent_budget(use)
    return copy_of(use.refusal)


def _spent_budget(use: BudgetUse) -> api.Blocker:
    budget, size, unavailable = use.budget, use.size, use.unavailable
    short = [member for _, member in sorted(use.short.items()) if member.shortfall]
    whose = listed([f"{member.shortfall} of {member.name}" for member in short])
    blocker = api.Blocker(
        kind=api.Blocker.KIND_BUDGET,
        message=f"budget {budget.name} allows {budget.max_unavailable} unavailable"
        + (f", and {whose} already {'is' if unavailable == 1 else 'are'}" if short else ""),
        stuck=budget.max_unavailable == 0,
        budget=budget.name,
        available=size - unavailable,
        required=size - budget.max_unavailable,
    )
    return _with_outlook(blocker, short)


def _with_outlook(blocker: api.Blocker, apps: Sequence[AppAvailability]) -> api.Blocker:
    """Add who holds the permits, and when time alone will make another task available."""
    permits = [permit for app in apps for permit in app.permits()[:_MOST_HOLDERS]]
    for permit in permits[:_MOST_HOLDERS]:
        blocker.holders.add(task_id=permit.task_id, holder=permit.holder, cause=permit.cause)
    if permits:
        held = [f"{p.task_id} by {p.holder} for {describe_cause(p.cause)}" for p in permits[:3]]
        more = sum(len(app.permits()) for app in apps) - len(held)
        blocker.message += f"; permits are held on {listed(held)}"
        blocker.message += f" and {more} more" if more else ""
    if warming := [
        (app.next_available_at, i) for i, app in enumerate(apps) if app.next_available_at
    ]:
        when, index = min(warming)
        uptime = format_duration(nanos(apps[index].policy.min_uptime))
        blocker.until_time.CopyFrom(timestamp(when))
        blocker.message += f"; another task reaches min_uptime ({uptime}) at {format_time(when)}"
    return blocker
