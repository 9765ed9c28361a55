"""Defaults and limits of an app, and the numbers that follow from its settings."""

import math
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter

from changeover import api
from changeover.specs.canaries import check_canary
from changeover.specs.checks import checks_of
from changeover.specs.policies import complete_policy, has_rule
from changeover.specs.tasks import (
    DEFAULT_GRACE_PERIOD,
    MAX_INSTANCES,
    MAX_TEXT,
    complete_task_spec,
    default,
)
from changeover.specs.traffic import check_server_options, complete_drain
from changeover.specs.units import MILLISECOND, MINUTE, SECOND, exact, nanos, percent_of
from changeover.specs.validation import Problems, invalid

MAX_DEPENDENCIES = 1000

_HELD_BY_SLA_ALONE = (
    api.BounceSettings.METHOD_BRUTAL,
    api.BounceSettings.METHOD_DOWNTHENUP,
    api.BounceSettings.METHOD_DOWN,
)


def surge_of(spec: api.AppSpec) -> int:
    surge = spec.bounce.max_surge
    return surge.count or percent_of(surge.percentage, spec.instances)


def slow_start_of(spec: api.AppSpec) -> int:
    """How long a task may take to start, if its checks allow longer than usual. Otherwise 0."""
    longest = max((nanos(check.grace_period) for check in checks_of(spec.task)), default=0)
    return longest if longest > DEFAULT_GRACE_PERIOD else 0


def margin_of(margin_factor: float, instances: int) -> int:
    return math.ceil(exact(margin_factor) * instances)


def own_floor(spec: api.AppSpec) -> int:
    """The floor that the bounce settings add to the SLA policy's."""
    if spec.bounce.method in _HELD_BY_SLA_ALONE:
        return 0
    if spec.bounce.HasField("margin_factor"):
        return margin_of(spec.bounce.margin_factor, spec.instances)
    if has_rule(spec.sla):
        return 0
    return max(spec.instances - 1, 0) if spec.task.volumes else spec.instances


def describe_versions(status: api.AppStatus) -> str:
    """What a failed or aborted rollout has left in service, the commonest first."""
    counts = sorted(status.available_by_version.items(), key=lambda item: (-item[1], item[0]))
    if len(counts) > 1:
        return " + ".join(f"{version} ({count})" for version, count in counts)
    return counts[0][0] if counts else "nothing"


def check_margin_factor(margin_factor: float, problems: Problems) -> None:
    problems.require(
        0 < margin_factor <= 1,
        "margin_factor",
        f"must be above 0 and at most 1, not {margin_factor}",
    )


def before_rollout_timeout(settings: api.BeforeRollout) -> int:
    return nanos(settings.timeout) or 10 * MINUTE


def check_one_off(asked: api.BeforeRollout | api.StartOneOffRequest, problems: Problems) -> None:
    problems.require(asked.command.strip(), "command", "is required")
    problems.text("command", asked.command, MAX_TEXT)
    if asked.HasField("timeout"):
        problems.duration("timeout", asked.timeout, least=SECOND)


def check_monitoring(monitoring: api.Monitoring, problems: Problems) -> None:
    problems.require(monitoring.ByteSize() <= 8192, "", "must be at most 8 KiB")


def groups_of(app: str) -> list[str]:
    """The names by which a dependency can stand for it: `a.b.c`, `a.b` and `a`."""
    parts = app.split(".")
    return [".".join(parts[:length]) for length in range(len(parts), 0, -1)]


def in_dependency_order(specs: Iterable[api.AppSpec]) -> list[str]:
    by_name = {spec.name: spec for spec in specs}
    members: dict[str, list[str]] = {}
    for name in by_name:
        for group in groups_of(name):
            members.setdefault(group, []).append(name)
    sorter = TopologicalSorter[str](dict.fromkeys(by_name, ()))
    for name, spec in by_name.items():
        others = (other for wanted in spec.dependencies for other in members.get(wanted, ()))
        sorter.add(name, *(other for other in others if other != name))
    try:
        return list(sorter.static_order())
    except CycleError as error:
        circle = " -> ".join(reversed(error.args[1]))
        raise invalid("spec.dependencies", f"go round in a circle: {circle}") from None


def complete_app_spec(spec: api.AppSpec, problems: Problems) -> None:
    """Fill in the defaults, in place, and report what is wrong."""
    problems.name("name", spec.name)
    if spec.cluster:
        problems.name("cluster", spec.cluster)
    default(spec, "instances", 1)
    problems.between("instances", spec.instances, 0, MAX_INSTANCES)
    default(spec, "lost_after", 5 * MINUTE)
    problems.duration("lost_after", spec.lost_after)
    complete_task_spec(spec.task, problems.under("task"))
    complete_policy(spec.sla, spec.instances, problems.under("sla"))
    _complete_bounce(spec, problems.under("bounce"))

    complete_drain(spec, problems.under("drain"))
    check_server_options(spec.task, problems.under("task"))
    if spec.HasField("canary"):
        check_canary(spec, problems.under("canary"))
    if spec.HasField("before_rollout"):
        check_one_off(spec.before_rollout, problems.under("before_rollout"))
    most = MAX_DEPENDENCIES
    problems.require(len(spec.dependencies) <= most, "dependencies", f"must be at most {most:,}")
    for index, dependency in enumerate(spec.dependencies[:most]):
        problems.name(f"dependencies[{index}]", dependency)
        problems.require(dependency != spec.name, f"dependencies[{index}]", "is the app itself")
    check_monitoring(spec.monitoring, problems.under("monitoring"))

    default(spec.backoff, "initial", SECOND)
    default(spec.backoff, "factor", 2)
    default(spec.backoff, "max", 5 * MINUTE)
    problems.duration("backoff.initial", spec.backoff.initial, least=10 * MILLISECOND)
    problems.between("backoff.factor", spec.backoff.factor, 1, 100)
    problems.duration("backoff.max", spec.backoff.max, least=10 * MILLISECOND)


def _complete_bounce(spec: api.AppSpec, problems: Problems) -> None:
    bounce = spec.bounce
    bounce.method = bounce.method or api.BounceSettings.METHOD_CROSSOVER
    problems.enum("method", api.BounceSettings.Method, bounce.method)
    default(bounce, "auto_rollback", True)
    default(bounce, "max_failures", 3)
    default(bounce, "progress_deadline", 10 * MINUTE)
    problems.between("max_failures", bounce.max_failures, 1, 10**6)
    problems.duration("progress_deadline", bounce.progress_deadline, least=SECOND)
    if bounce.HasField("pulse_timeout"):
        problems.duration("pulse_timeout", bounce.pulse_timeout, least=SECOND)
    if bounce.HasField("margin_factor"):
        check_margin_factor(bounce.margin_factor, problems)

    if bounce.max_surge.WhichOneof("amount") is None:
        bounce.max_surge.percentage = 0 if spec.task.volumes else 100
    if not (
        problems.between("max_surge", bounce.max_surge.count, 0, MAX_INSTANCES)
        and problems.between("max_surge", bounce.max_surge.percentage, 0, 100)
    ):
        return
    if spec.task.volumes:
        problems.require(
            surge_of(spec) == 0, "max_surge", "must be 0: two tasks cannot share a volume"
        )
    if bounce.method == api.BounceSettings.METHOD_UPTHENDOWN:
        problems.require(
            surge_of(spec) >= spec.instances,
            "method",
            f"upthendown starts all {spec.instances} new tasks first, but max_surge allows "
            f"{surge_of(spec)}; use crossover",
        )
