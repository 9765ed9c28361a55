"""The sequential test, the counters that feed it, and the checks' bounds."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from changeover import api
from changeover.bounce.analysis import checks, sequential
from changeover.bounce.analysis.counters import Meter, Reading
from changeover.bounce.analysis.sequential import Look, Traffic
from tests.canaries import trials

Evidence = api.Evidence


def counted(*looks):
    counts = api.ErrorCounts()
    for canary, stable in looks:
        counts = sequential.add(counts, Look(Traffic(*canary), Traffic(*stable)))
    return counts


def result(*looks):
    counts = counted(*looks)
    return sequential.judge(counts, 100, sequential.is_worse(counts)).result


@given(st.integers(1, 10**6), st.integers(1, 10**6))
def test_an_error_that_falls_by_chance_leaves_the_mean_ratio_at_one(canary, stable):
    """This is what makes the test valid however often it looks."""
    share = canary / (canary + stable)
    on_canary = counted(((canary, 1), (stable, 0))).log_ratios
    on_stable = counted(((canary, 0), (stable, 1))).log_ratios
    for a, b in zip(on_canary, on_stable, strict=True):
        assert share * math.exp(a) + (1 - share) * math.exp(b) == pytest.approx(1)


def test_results():
    assert result(((100, 20), (900, 18))) == Evidence.RESULT_FAILED
    assert result(((10**9, 10**9), (10**9, 0))) == Evidence.RESULT_FAILED
    assert result(((100, 2), (900, 18))) == Evidence.RESULT_PASSING
    assert result(((100, 100), (900, 900))) == Evidence.RESULT_PASSING
    assert result() == result(((99, 0), (900, 0))) == Evidence.RESULT_UNDECIDED
    assert result(((500, 0), (0, 0))) == Evidence.RESULT_UNDECIDED
    assert result(((100, 2), (900, 0))) == Evidence.RESULT_UNDECIDED
    assert result(((100, 2), (900, 0)), ((900, 0), (8100, 0))) == Evidence.RESULT_PASSING


def test_one_error_never_fails_a_canary_however_small_its_share():
    assert not sequential.is_worse(counted(((1, 1), (10**9, 0))))


def test_an_outage_while_the_canary_has_more_of_the_traffic_is_not_its_fault():
    assert result(((10, 0), (9990, 0)), ((500, 250), (500, 250))) == Evidence.RESULT_PASSING


def test_an_outage_that_is_scraped_from_the_canary_first_is_not_its_fault_either():
    calm, early, both = ((100, 0), (900, 0)), ((100, 50), (900, 0)), ((100, 100), (900, 900))
    assert sequential.is_worse(counted(calm, early))
    assert not sequential.is_still_worse(counted(calm), counted(calm, early))
    assert not sequential.is_still_worse(counted(calm, early), counted(calm, early, both))
    assert sequential.is_still_worse(counted(calm, early), counted(calm, early, early))


def test_a_reset_a_reload_or_a_new_server_adds_no_errors():
    meter = Meter()

    def read(canary, stable, generation="", **more):
        servers = {name: Traffic(*counters) for name, counters in more.items()}
        return meter.read(
            Reading({"c": Traffic(*canary), **servers}, {"s": Traffic(*stable)}, generation)
        )

    assert read((50, 40), (900, 9)) == Look()
    assert read((60, 41), (990, 9)) == Look(Traffic(10, 1), Traffic(90, 0))
    assert read((70, 45), (5, 0)) == Look()
    assert read((99, 90), (50, 0), "reloaded") == Look()
    assert read((100, 90), (59, 0), "reloaded", new=(9, 9)) == Look(Traffic(1, 0), Traffic(9, 0))


@pytest.mark.parametrize("name", trials.GOOD)
def test_good_canaries_are_seldom_stopped(name):
    test, rule = trials.compare(trials.GOOD[name], runs=40)
    assert test.stopped <= 1 / 40 < rule.stopped


def test_a_bad_canary_is_stopped_after_a_few_errors():
    test, rule = trials.compare(trials.BAD, runs=40)
    assert test.stopped == 1
    assert test.median_errors <= 10 < rule.median_errors


@pytest.mark.parametrize(
    ("values", "before", "expected", "after"),
    [
        ([0, 0.5], 2, "PASSING", 0),
        ([], 2, "UNDECIDED", 2),
        ([0.1, math.nan], 0, "UNDECIDED", 0),
        ([0.1, 0.6], 0, "UNDECIDED", 1),
        ([math.nan, math.inf], 2, "FAILED", 3),
        ([-1], 2, "FAILED", 3),
    ],
)
def test_bounds(values, before, expected, after):
    found = checks.of_values(api.CanaryCheck(min=0, max=0.5), values, before)
    assert (Evidence.Result.Name(found.result), found.failures) == (f"RESULT_{expected}", after)
