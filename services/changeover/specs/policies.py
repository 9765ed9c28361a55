"""SLA policies: their defaults, their limits, and the floor that they set."""

from collections.abc import Mapping
from typing import NamedTuple

from changeover import api
from changeover.specs.addresses import is_http_url
from changeover.specs.predicates import copy_of
from changeover.specs.tasks import MAX_INSTANCES, default
from changeover.specs.units import MILLISECOND, MINUTE, format_time, nanos, percent_of, timestamp
from changeover.specs.validation import Problems
from changeover.specs.windows import check_windows, closed_until


class PolicyFloor(NamedTuple):
    tasks: int
    clamped: bool


MAX_BUDGET_APPS = 10_000

_CAUSES: dict[int, str] = {
    api.CAUSE_ROLLOUT: "a rollout",
    api.CAUSE_DRAIN: "a drain",
    api.CAUSE_SCALE_DOWN: "a scale-down",
    api.CAUSE_DELETE: "a deletion",
    api.CAUSE_HEALTH: "failed health",
    api.CAUSE_REPLACE: "a replacement",
}


def has_rule(policy: api.SlaPolicy) -> bool:
    return (
        policy.HasField("count")
        or policy.HasField("percentage")
        or policy.HasField("coordinator")
        or bool(policy.one_at_a_time)
    )


def policy_floor(policy: api.SlaPolicy, size: int) -> PolicyFloor:
    if size < policy.exempt_below:
        return PolicyFloor(0, clamped=False)
    asked = max(policy.count, percent_of(policy.percentage, size))
    if policy.always_allow_one and asked > max(size - 1, 0):
        return PolicyFloor(max(size - 1, 0), clamped=True)
    return PolicyFloor(asked, clamped=False)


def record_floor(record: api.AppRecord) -> int:
    if not record.HasField("floor") and not has_rule(record.policy):
        return record.size
    return max(record.floor, policy_floor(record.policy, record.size).tasks)


def cutoff(policy: api.SlaPolicy, now: int) -> int:
    """The latest time since which a task must have been healthy, to be available now."""
    return now - nanos(policy.min_uptime) - 1


def available_at(policy: api.SlaPolicy, healthy_since: int) -> int:
    return healthy_since + nanos(policy.min_uptime) + 1


def freeze_blocker(freeze: api.Freeze) -> api.Blocker:
    what = f"removals of {freeze.app}" if freeze.app else "all removals"
    message = f"{freeze.actor} froze {what} at {format_time(nanos(freeze.time))}"
    blocker = api.Blocker(kind=api.Blocker.KIND_FROZEN, app=freeze.app)
    if freeze.HasField("until_time"):
        blocker.until_time.CopyFrom(freeze.until_time)
        message += f", until {format_time(nanos(freeze.until_time))}"
    why = f" ({freeze.reason})" if freeze.reason else ""
    option = f" --app {freeze.app}" if freeze.app else ""
    blocker.message = f"{message}{why}; `changeover unfreeze{option}` lifts that"
    return blocker


def freezes_in(answer: api.GetFreezeResponse | api.WatchGateResponse) -> dict[str, api.Freeze]:
    """By app, with the one on all apps under the empty name."""
    on_all = [answer.freeze] if answer.HasField("freeze") else []
    return {freeze.app: copy_of(freeze) for freeze in (*on_all, *answer.app_freezes)}


def freezes_on(app: str, freezes: Mapping[str, api.Freeze], now: int) -> list[api.Freeze]:
    """Those in force."""
    found = (freezes[name] for name in dict.fromkeys(("", app)) if name in freezes)
    return [each for each in found if not 0 < nanos(each.until_time) <= now]


def window_blocker(app: str, policy: api.SlaPolicy, now: int) -> api.Blocker | None:
    if (opening := closed_until(policy.windows, now)) is None:
        return None
    message = (
        f"{app} is moved only in its windows ({'; '.join(policy.windows)}), and the next opens "
        f"at {format_time(opening)}"
    )
    return api.Blocker(
        kind=api.Blocker.KIND_WINDOW, app=app, message=message, until_time=timestamp(opening)
    )


def complete_policy(policy: api.SlaPolicy, size: int | None, problems: Problems) -> None:
    """Fill in the defaults, in place, and report what is wrong or can never hold at this size."""
    problems.between("count", policy.count, 0, MAX_INSTANCES)
    problems.between("exempt_below", policy.exempt_below, 0, MAX_INSTANCES)
    problems.duration("min_uptime", policy.min_uptime)
    problems.text("one_at_a_time", policy.one_at_a_time, 512)
    check_windows(policy.windows, problems)
    if problems.between("percentage", policy.percentage, 0, 100) and size is not None:
        problems.require(
            size < 0 or policy_floor(policy, size).tasks <= size,
            "count",
            f"a floor of {policy.count} can never hold with {size} instances; lower the count",
        )
    if policy.HasField("coordinator"):
        _complete_coordinator(policy.coordinator, problems.under("coordinator"))


def complete_record(record: api.AppRecord, problems: Problems) -> None:
    problems.name("app", record.app)
    problems.name("owner", record.owner)
    if problems.between("size", record.size, 0, MAX_INSTANCES):
        problems.between("floor", record.floor, 0, record.size)
    problems.time("passed_freeze_time", record.passed_freeze_time)
    problems.duration("drain_delay", record.drain_delay)
    complete_policy(record.policy, record.size, problems.under("policy"))


def check_budget(budget: api.Budget, problems: Problems) -> None:
    problems.name("name", budget.name)
    problems.require(budget.apps, "apps", "must name at least one app")
    problems.require(len(set(budget.apps)) == len(budget.apps), "apps", "must not repeat an app")
    most = MAX_BUDGET_APPS
    problems.require(len(budget.apps) <= most, "apps", f"must be at most {most:,}")
    for index, app in enumerate(budget.apps[:most]):
        problems.name(f"apps[{index}]", app)
    problems.between("max_unavailable", budget.max_unavailable, 0, 10**9)


def check_force(force: api.Force, problems: Problems) -> None:
    problems.require(force.reason.strip(), "reason", "is required to force a removal")
    problems.text("reason", force.reason, 1024)
    problems.text("actor", force.actor, 256)


def _complete_coordinator(coordinator: api.Coordinator, problems: Problems) -> None:
    coordinator.status_key = coordinator.status_key or "drain"
    coordinator.role = coordinator.role or "changeover"
    coordinator.environment = coordinator.environment or "prod"
    default(coordinator, "timeout", MINUTE)
    default(coordinator, "retry_after", MINUTE)
    problems.require(is_http_url(coordinator.url), "url", "must be an http or https URL")
    problems.text("url", coordinator.url, 2048)
    problems.name("role", coordinator.role)
    problems.name("environment", coordinator.environment)
    problems.duration("timeout", coordinator.timeout, least=10 * MILLISECOND)
    problems.duration("retry_after", coordinator.retry_after, least=10 * MILLISECOND)


def describe_cause(cause: int) -> str:
    """What a removal is for. Another scheduler need not say."""
    return _CAUSES.get(cause, "an unstated cause")
