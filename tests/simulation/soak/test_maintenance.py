"""A quick fixed set of seeds with a maintenance run, and proof that its rules can be broken."""

import pytest

from changeover.bounce.maintenance.runs.book import RunBook
from changeover.bounce.maintenance.runs.handover import HandoverServicer
from changeover.bounce.maintenance.runs.store import Runs
from changeover.sla import rules
from tests.simulation.soak.maintenance import run_with_maintenance


@pytest.mark.parametrize("seed", range(4))
def test_a_run_keeps_its_rules_under_faults_and_then_ends(seed):
    assert run_with_maintenance(seed).violations == []


def _in_state(name):
    return lambda _, book, each, now: each.state == getattr(each, f"STATE_{name}")


def _also_while_at_work(self, book, each, now, is_ready=HandoverServicer._is_ready):
    return each.state == each.STATE_WORKING or is_ready(self, book, each, now)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("where", "name", "fault", "breaks", "hint"),
    [
        (HandoverServicer, "_is_ready", _in_state("DRAINING"), "patched while tasks ran", 0),
        (HandoverServicer, "_is_ready", _also_while_at_work, "handed to two runners", 0),
        (RunBook, "most_at_a_time", 99, "too many hosts out", 1),
        (Runs, "_count_failure", lambda *_: None, "a bad patch spread", 3),
        (RunBook, "host_time", 1, "begun too late", 0),
        (rules, "window_blocker", lambda *_: None, "moved outside its window", 0),
    ],
)
def test_a_fault_planted_in_the_product_is_caught(where, name, fault, breaks, hint, monkeypatch):
    monkeypatch.setattr(where, name, fault)
    # A change to the product reshuffles what a seed does, so the hint is only where to begin.
    seeds = range(hint, hint + 60)
    found = (violation for seed in seeds for violation in run_with_maintenance(seed).violations)
    assert any(violation.startswith(breaks) for violation in found)
