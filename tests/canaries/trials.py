"""Made-up traffic, judged by the product's test and by a fixed threshold. All of it is seeded."""

import statistics
from collections.abc import Callable
from math import log, log1p
from random import Random
from typing import NamedTuple

from changeover import api
from changeover.bounce.analysis import sequential
from changeover.bounce.analysis.sequential import Look, Traffic

SECONDS, INTERVAL, SHARE = 600, 5, 0.1


class Scenario(NamedTuple):
    per_second: float
    canary_rate: Callable[[int], float]  # Of errors, by the time.
    stable_rate: Callable[[int], float]


def steady(rate):
    return lambda _: rate


def outage(second):
    return 0.3 if 200 <= second < 400 else 0.001


GOOD = {
    "5 requests a second, 0.5% errors": Scenario(5, steady(0.005), steady(0.005)),
    "100 a second, a steady 2%": Scenario(100, steady(0.02), steady(0.02)),
    "100 a second, an outage on both sides": Scenario(100, outage, outage),
}
BAD = Scenario(100, steady(0.05), steady(0.001))


def _successes(random, tries, chance):
    """A binomial draw, by skipping from one success to the next."""
    count, position = 0, 0
    while (position := position + 1 + int(log(1 - random.random()) / log1p(-chance))) <= tries:
        count += 1
    return count


def looks(scenario, random):
    for second in range(0, SECONDS, INTERVAL):
        requests = int(scenario.per_second * INTERVAL)
        canary = _successes(random, requests, SHARE)
        stable = requests - canary
        yield Look(
            Traffic(canary, _successes(random, canary, scenario.canary_rate(second))),
            Traffic(stable, _successes(random, stable, scenario.stable_rate(second))),
        )


def by_the_test(run):
    """How many requests the canary had failed when it was stopped. None if it never was."""
    counts = api.ErrorCounts()
    for look in run:
        if sequential.is_worse(counts := sequential.add(counts, look)):
            return counts.canary_errors
    return None


def by_the_rule(run):
    """Likewise for the rule: under 99% success in three one-minute checks."""
    per_minute, failed_checks, errors = 60 // INTERVAL, 0, 0
    for start in range(0, len(run), per_minute):
        minute = [look.canary for look in run[start : start + per_minute]]
        errors += (failed := sum(each.errors for each in minute))
        failed_checks += failed > 0.01 * sum(each.requests for each in minute)
        if failed_checks == 3:
            return errors
    return None


class Result(NamedTuple):
    stopped: float  # The share of the runs.
    median_errors: float | None


def compare(scenario, runs):
    """The test's result and the rule's, on the same runs."""
    random, found = Random(0), ([], [])
    for _ in range(runs):
        run = list(looks(scenario, random))
        for stops, judge in zip(found, (by_the_test, by_the_rule), strict=True):
            if (errors := judge(run)) is not None:
                stops.append(errors)
    return [Result(len(s) / runs, statistics.median(s) if s else None) for s in found]
