"""A quick fixed set of seeds for guarded workloads, and proof that their referee can fail."""

import pytest

from changeover.cluster.drivers.kubernetes.guard.mover import Mover
from changeover.cluster.drivers.kubernetes.guard.pods import Family
from changeover.sla import rules
from tests.simulation.soak.guarded import run_guarded


@pytest.mark.parametrize("seed", range(10))
def test_every_floor_holds_and_no_pod_is_left_astray(seed):
    assert run_guarded(seed).violations == []


async def _nothing(*_):
    pass


@pytest.mark.parametrize(
    ("where", "name", "fault", "breaks"),
    [
        (Family, "may_delete_freely", lambda *_: True, "floor broken"),
        (Family, "may_delete_freely", lambda *_: False, "a scale-down was held"),
        (rules, "frozen", lambda *_: None, "removed in a freeze"),
        (Mover, "_sweep_holds", _nothing, "the run failed"),
    ],
)
def test_a_fault_planted_in_the_product_is_caught(where, name, fault, breaks, monkeypatch):
    monkeypatch.setattr(where, name, fault)
    found = (violation for seed in range(30) for violation in run_guarded(seed).violations)
    assert any(violation.startswith(breaks) for violation in found)
