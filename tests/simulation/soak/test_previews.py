"""Whatever state a story has left, `plan` and `drain --dry-run` say what then happens."""

from collections import Counter

from changeover.sla.assessment import Assessment
from tests.simulation.soak.previews import run_to_a_preview


def test_previews_agree_with_what_then_happens():
    verdicts = Counter()
    for seed in range(32):
        checker = run_to_a_preview(seed)
        assert checker.violations == [], f"seed {seed}"
        verdicts.update(line.split()[2] for line in checker.trace if " verdict: " in line)
    assert min(verdicts["finishes"], verdicts["blocked"]) >= 5


def test_a_preview_that_goes_round_the_gate_is_caught(monkeypatch):
    supposed = Assessment.supposed

    def as_if_forced(self, removal, *rest):
        removal.forced = True
        return supposed(self, removal, *rest)

    monkeypatch.setattr(Assessment, "supposed", as_if_forced)
    seeds = (*range(35, 100), *range(35))  # From one that has shown it.
    found = (each for seed in seeds for each in run_to_a_preview(seed).violations)
    assert any(violation.startswith("the preview was wrong") for violation in found)
