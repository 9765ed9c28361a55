"""The test that compares a canary's errors, beside a fixed threshold, on the same seeded runs."""

from tests.benchmarks.results import Figure, Row
from tests.canaries import trials

RUNS = 2000


def canaries(_):
    """Nothing here depends on the machine, so it is run once."""
    for name, scenario in trials.GOOD.items():
        test, rule = trials.compare(scenario, RUNS)
        work = f"Good canaries rolled back: {name} (the rule: {rule.stopped:.1%})"
        yield Row(work, Figure([100 * test.stopped], "%"), at_most=1)
    test, rule = trials.compare(trials.BAD, RUNS)
    work = f"Requests failed by a bad canary until it is stopped (the rule: {rule.median_errors:g})"
    yield Row(work, Figure([test.median_errors], "requests"), at_most=10)
    yield Row("Bad canaries stopped", Figure([100 * test.stopped], "%"), at_least=100)
