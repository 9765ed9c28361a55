"""Limits of an app's canary settings, and the numbers that follow from them.

No default is stored: each is applied where the setting is read.
"""

import math

from changeover import api
from changeover.specs import promql
from changeover.specs.addresses import is_http_url
from changeover.specs.tasks import MAX_INSTANCES
from changeover.specs.text import word
from changeover.specs.units import MILLISECOND, SECOND, nanos, percent_of
from changeover.specs.validation import Problems

_MOST_STEPS, _MOST_CHECKS = 20, 10
_CHECK_VARIABLES = ("app", "canary_version", "stable_version")
_NEVER_SIDE_BY_SIDE = (api.BounceSettings.METHOD_DOWNTHENUP, api.BounceSettings.METHOD_DOWN)


def canaries_in(step: api.CanaryStep, instances: int) -> int:
    return min(step.count or percent_of(step.percentage, instances), instances)


def is_judged(canary: api.CanarySettings) -> bool:
    return canary.HasField("compare_errors") or bool(canary.checks)


def interval_of(canary: api.CanarySettings) -> int:
    usual = 30 if canary.compare_errors.HasField("prometheus") else 5
    return nanos(canary.interval) or usual * SECOND


def min_requests_of(canary: api.CanarySettings) -> int:
    return canary.compare_errors.min_requests or 100


def check_canary(spec: api.AppSpec, problems: Problems) -> None:
    canary = spec.canary
    problems.require(0 < len(canary.steps) <= _MOST_STEPS, "steps", f"must be 1 to {_MOST_STEPS}")
    problems.require(
        len(canary.checks) <= _MOST_CHECKS, "checks", f"must be at most {_MOST_CHECKS}"
    )
    if spec.bounce.method in _NEVER_SIDE_BY_SIDE:
        method = word(api.BounceSettings.Method, spec.bounce.method)
        problems.add("", f"needs two versions side by side, which the method {method} never has")
    if canary.HasField("interval"):
        problems.duration("interval", canary.interval, least=100 * MILLISECOND)
    for index, step in enumerate(canary.steps[:_MOST_STEPS]):
        _check_step(step, problems.under(f"steps[{index}]"))
    if canary.HasField("compare_errors"):
        _check_comparison(spec, problems.under("compare_errors"))
    for index, check in enumerate(canary.checks[:_MOST_CHECKS]):
        _check_check(check, problems.under(f"checks[{index}]"))


def _check_step(step: api.CanaryStep, problems: Problems) -> None:
    has_size = 0 < step.count <= MAX_INSTANCES or 0 < step.percentage <= 100
    problems.require(has_size, "", "needs `instances`: a count from 1, or a share up to 100%")
    if step.HasField("hold"):
        problems.duration("hold", step.hold)
    else:
        problems.require(step.manual, "hold", "is required: a duration, or `manual`")


def _check_comparison(spec: api.AppSpec, problems: Problems) -> None:
    compare = spec.canary.compare_errors
    if compare.HasField("min_requests"):
        problems.between("min_requests", compare.min_requests, 1, 10**9)
    if compare.HasField("prometheus"):
        _check_url(compare.prometheus.url, "prometheus.url", problems)
        for name in ("requests", "errors"):
            query, field = getattr(compare.prometheus, name), f"prometheus.{name}"
            used = promql.check(query, (*_CHECK_VARIABLES, "version"), field, problems)
            problems.require("version" in used, field, "must pick one version by $version")
    elif problems.require(compare.haproxy, "", "needs `haproxy: true` or `prometheus`"):
        has_haproxy = spec.drain.method == api.DrainSettings.METHOD_HAPROXY
        problems.require(has_haproxy, "haproxy", "needs `drain.method: haproxy`")


def _check_check(check: api.CanaryCheck, problems: Problems) -> None:
    bounds = [name for name in ("min", "max") if check.HasField(name)]
    if check.HasField("http"):
        _check_url(check.http, "http", problems)
        is_bare = not (bounds or check.HasField("max_failures"))
        problems.require(is_bare, "http", "gives a verdict, so takes no min, max or max_failures")
    elif problems.require(check.HasField("prometheus"), "", "needs `prometheus` or `http`"):
        _check_url(check.prometheus.url, "prometheus.url", problems)
        promql.check(check.prometheus.query, _CHECK_VARIABLES, "prometheus.query", problems)
        problems.require(bounds, "", "needs `min` or `max`")
        for name in bounds:
            problems.require(math.isfinite(getattr(check, name)), name, "must be a finite number")
        problems.require(len(bounds) < 2 or check.min <= check.max, "min", "is above `max`")
        if check.HasField("max_failures"):
            problems.between("max_failures", check.max_failures, 1, 10**6)


def _check_url(url: str, field: str, problems: Problems) -> None:
    problems.text(field, url, 2048)
    problems.require(is_http_url(url), field, "must be an http or https URL")
