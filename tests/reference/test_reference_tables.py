"""What PaaSTA and Aurora decided, replayed through the running services. See README.md."""

import json
import os
from decimal import Decimal
from pathlib import Path

import pytest

from changeover import api
from changeover.client import Code, ServiceError
from changeover.specs.text import word
from changeover.specs.units import MILLISECOND, SECOND, duration, timestamp
from tests.end_to_end.deployment import Deployment

NOW = 1_800_000_000 * SECOND
AURORA_ENDED = ("FAILED", "FINISHED", "KILLED", "LOST", "INIT")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("reference")) as deployment:
        yield deployment.client


def ns(seconds):
    return int(Decimal(str(seconds)) * SECOND)


def bounce(client, row):
    request = api.DecideBounceRequest(
        method=f"METHOD_{row['method'].upper()}",
        instances=row["instances"],
        margin_factor=row["margin_factor"],
        new_version_started=row["new_app_running"],
        happy_new=row["happy_new"],
        old={kind: row[f"old_{kind}"] for kind in ("happy", "unhappy", "at_risk")},
    )
    try:
        decision = client.bounce.DecideBounce(request)
    except ServiceError as error:
        fields = [violation.field for violation in error.violations]
        if (error.code, fields) != (Code.INVALID_ARGUMENT, ["margin_factor"]):
            raise
        return {"error": "invalid_margin"}
    drain = {
        f"drain_{kind}": getattr(decision.drain, kind) for kind in ("happy", "unhappy", "at_risk")
    }
    return {"create_app": decision.start_new_version, "drain": sum(drain.values()), **drain}


def categorize(client, row):
    states = {"TASK_RUNNING": "STATE_RUNNING", "TASK_UNREACHABLE": "STATE_UNREACHABLE"}
    probes = {"not_draining": "UNSPECIFIED", "draining": "DRAINING", "raises": "FAILED"}
    uptime, least = row["uptime_s"], row["min_task_uptime"]
    task = api.ObservedTask(
        state=states.get(row["task_state"], "STATE_STARTING"),
        start_time=None if uptime is None else timestamp(NOW - ns(uptime)),
        health_results=map(bool, row["health_results"]),
        drain_probe=f"DRAIN_PROBE_{probes[row['drain_probe']]}",
        host_draining=row["host_draining"],
    )
    request = api.CategorizeTasksRequest(
        tasks=[task],
        has_health_checks=row["health_checks_defined"] > 0,
        min_uptime=None if least is None else duration(ns(least)),
        time=timestamp(NOW),
    )
    [answer] = client.bounce.CategorizeTasks(request).tasks
    category = word(api.CategorizedTask.Category, answer.category).replace(" ", "_")
    return {"happy": answer.happy, "category": category, "error_logged": bool(answer.warning)}


def sla(client, row):
    policy = api.SlaPolicy(
        **{row["policy"]: row["value"]},
        min_uptime=duration(ns(row["duration_s"])),
        always_allow_one=True,
        exempt_below=row["min_instances"],
    )
    request = api.EvaluatePolicyRequest(
        policy=policy,
        preemptible=row["preemptible"] or row["revocable"],
        force=row["force"],
        time=timestamp(NOW),
    )
    for peers in row["peers"]:
        other = "STATE_ENDED" if peers["state"] in AURORA_ENDED else "STATE_STARTING"
        ages = peers["running_ago_ms"]
        request.peers.add(
            count=peers["n"],
            state="STATE_RUNNING" if peers["state"] == "RUNNING" else other,
            healthy_time=timestamp(NOW - min(ages) * MILLISECOND) if ages else None,
        )
    return {"allowed": client.sla.EvaluatePolicy(request).allowed}


@pytest.mark.parametrize("replay", [bounce, categorize, sla])
def test_reference_tables(client, replay):
    folder = Path(os.environ.get("CHANGEOVER_REFERENCE_DIR") or Path(__file__).parent)
    lines = (folder / f"{replay.__name__}.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines if line.strip()]
    assert rows
    answers = [(row["id"], replay(client, row), row.get("corrected", row["out"])) for row in rows]
    assert [answer for answer in answers if answer[1] != answer[2]] == []
