"""A quick fixed set of seeds, and proof that the checker can fail. `make soak` runs many more."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.end_to_end.deployment import ROOT
from tests.simulation.soak import checker, planted, story
from tests.simulation.soak.story import run


@pytest.mark.parametrize("seed", range(24))
def test_every_rule_holds_and_everything_converges(seed):
    assert run(seed).violations == []


@pytest.mark.timeout(900)
@pytest.mark.parametrize("fault", planted.FAULTS, ids=lambda fault: fault.plant.__name__)
def test_the_checker_catches_a_fault_planted_in_the_product(fault, monkeypatch):
    fault.plant(monkeypatch)
    monkeypatch.setattr(story, "PATIENCE", 30)  # A faulty product may never converge.
    # A change to the product reshuffles what a seed does, so the hint is only where to begin.
    seeds = (*range(fault.hint, 200), *range(fault.hint))
    assert any(story.breaks(seed, fault.breaks) for seed in seeds)


def test_a_seed_replays_exactly_in_another_process():
    command = [sys.executable, "-m", "tests.simulation.soak", "--replay", "7"]
    environment = {**os.environ, "PYTHONHASHSEED": "random"}
    replay = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    trace = run(7).trace
    assert len(trace) > 100
    assert replay.stdout.splitlines() == trace


def test_the_checker_takes_nothing_from_the_product_but_its_messages():
    sources = (path.read_text() for path in Path(checker.__file__).parent.glob("*checker.py"))
    tree = ast.parse("\n".join(sources))
    modules = [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    modules += [a.name for n in ast.walk(tree) if isinstance(n, ast.Import) for a in n.names]
    ours = [name for name in modules if name.partition(".")[0] in ("changeover", "tests")]
    assert ours
    assert all(name.endswith(("_pb2", "checker")) for name in ours)
