"""Runs the `sh` blocks of the manual's walk-throughs, as pasted but for the port numbers."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from changeover.runtime.wire import DEFAULT_PORT, SERVICES
from tests.end_to_end.deployment import ROOT, Deployment, require

VARYING = (
    r"\b[0-9a-f]{12}\b",  # A task's id.
    r"host-\d",
    r"[\d-]{10}T[\d:]{8}Z",
    r"\b(\d+[ms])+\b",
    r"\d+ tasks?",
)


def shell(script, deployment):
    """What it prints, as a terminal would show it."""
    for offset, name in enumerate(SERVICES):
        script = script.replace(f"127.0.0.1:{DEFAULT_PORT + offset}", deployment.addresses[name])
    path = deployment.environment["PATH"]
    if "grpcurl" in script:
        path = f"{Path(require('grpcurl')).parent}:{path}"
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script],
        cwd=deployment.folder,
        env={**deployment.environment, "PATH": path, "COLUMNS": "80"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def follow(page, deployment, after=""):
    text = (ROOT / page).read_text().partition(after or "\n")[2]
    (deployment.folder / "examples").symlink_to(ROOT / "examples")
    return shell("\n".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)), deployment)


def follow_and_compare(page, deployment):
    """Each `sh` block must print the lines of the `text` block that follows it, in that order."""
    (deployment.folder / "examples").symlink_to(ROOT / "examples")
    blocks = r"```sh\n(.*?)```\s*(?:```text\n(.*?)```)?"
    steps = re.findall(blocks, (ROOT / page).read_text(), re.DOTALL)
    assert any(shown for _, shown in steps)
    for script, shown in steps:
        output = shell(script, deployment)
        printed = iter(stable_lines(output))
        for line in stable_lines(shown):
            assert line == "…" or line in printed, f"{script}printed:\n{output}"


def stable_lines(text):
    """Without what differs from run to run, which includes any number in a table."""
    for line in text.splitlines():
        line = re.sub("|".join(VARYING), "#", line)
        if "  " in line.strip():
            line = re.sub(r"\b\d+\b", "#", line)
        yield " ".join(line.split())


def test_the_tutorial(tmp_path):
    with Deployment(tmp_path) as deployment:
        follow_and_compare("docs/tutorial.md", deployment)


def test_the_api_from_node(tmp_path):
    require("node")
    if not (ROOT / "examples/node/node_modules").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("`npm ci` has not been run")
    with Deployment(tmp_path) as deployment:
        follow_and_compare("docs/api.md", deployment)


def test_the_readme(tmp_path):
    with Deployment(tmp_path) as deployment:
        output = follow("README.md", deployment, after="changeover up")
    assert "host-2: drained" in output
    assert '"phase": "PHASE_STEADY"' in output
    assert '"allowed": true' in output


def test_maintenance_runs(tmp_path):
    with Deployment(tmp_path) as deployment:
        output = follow("docs/maintenance.md", deployment)
    assert "host-4 | patching host-4" in output
    assert "host-4: returning" in output


def test_an_integration_by_hand(tmp_path):
    with Deployment(tmp_path, "--config", ROOT / "examples/external.yaml") as deployment:
        output = follow("docs/integrations.md", deployment)
    assert output.index('"id": "offer-small"') < output.index('"id": "offer-big"')
    assert re.search(r'"accept": \{\s+"offer_id": "offer-big"', output)
    assert '"state": "STATE_RUNNING"' in output


def test_another_scheduler_with_no_bounce_service(tmp_path):
    with Deployment(tmp_path) as deployment:
        # Stopped rather than killed, or `up` would bring it back.
        bounce = deployment.home.running("bounce").pid
        os.kill(bounce, signal.SIGSTOP)
        try:
            output = follow("docs/schedulers.md", deployment)
        finally:
            os.kill(bounce, signal.SIGCONT)
    assert output.count('"allowed": true') == 1
    assert "jobs has 2 available and must keep 2" in output
    assert '"kind": "KIND_PAUSED"' in output
    assert '"end_reason": "END_REASON_KILLED"' in output
