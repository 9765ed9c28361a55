"""Bounces of local processes in a crowd, starting from the usual soft limit on descriptors."""

from tests.benchmarks.results import Figure, Row, deployed
from tests.end_to_end.crowds import ROOMY, bounce


def watchers(runs):
    yield from _rows("Bounce 20 local tasks with 2,000 watchers", runs, 20, 2000)


def local_tasks(runs):
    yield from _rows("Bounce 1,200 local tasks", runs, 1200, 0)


def _rows(work, runs, instances, watching):
    outcomes = []
    for _ in range(runs):
        with deployed(config=ROOMY, descriptors="1024:") as deployment:
            outcomes.append(bounce(deployment, instances, watching))
        assert not outcomes[-1].refusals, outcomes[-1].refusals[0]
    yield Row(work, Figure([outcome.seconds for outcome in outcomes], "s"))
    lowest = min(outcome.lowest for outcome in outcomes)
    yield Row(f"{work}: fewest in service", Figure([lowest], "tasks"), at_least=instances)
