"""The shipped alerting rules, judged by promtool on what the bounce service really exports."""

import asyncio
import json
import subprocess

from tests.end_to_end.deployment import ROOT, require
from tests.simulation.world import World

RULES = ROOT / "examples/prometheus/rules.yaml"


def promtool(*arguments):
    result = subprocess.run([require("promtool"), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def series_of(world):
    for family in world.environments["bounce"].metrics.collect():
        for sample in family.samples:
            labels = ",".join(f"{key}={json.dumps(value)}" for key, value in sample.labels.items())
            yield {"series": f"{sample.name}{{{labels}}}", "values": f"{sample.value:.0f}+0x1500"}


async def test_the_rules_are_valid_and_fire_on_the_services_own_metrics(tmp_path):
    promtool("check", "rules", RULES)
    async with World(hosts=2) as world:
        await world.deploy("down", lost_after="1h", constraints=[["hostname", "IS", "h1"]])
        await world.deploy("idle", constraints=[["hostname", "IS", "h2"]])
        await world.apply("idle", build="2", bounce={"pulse_timeout": "1m"})
        await world.drain("h2")
        await world.deploy("fine", instances=0)
        world.engine.set_reachable("h1", False)
        await asyncio.sleep(90)
        series = list(series_of(world))

    firing = [
        'alertname="ChangeoverAppDown", app="down"',
        'alertname="ChangeoverNeedsAttention", app="idle"',
        'alertname="ChangeoverNeedsAttention", host="h2"',
        'alertname="ChangeoverRolloutForgotten", app="idle"',
    ]
    expectation = {
        "expr": 'count by (alertname, app, host) (ALERTS{alertstate="firing"})',
        "eval_time": "25h",
        "exp_samples": [{"labels": f"{{{labels}}}", "value": 1} for labels in firing],
    }
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [expectation]}
    (tmp_path / "test.json").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [case]}))
    promtool("test", "rules", tmp_path / "test.json")
