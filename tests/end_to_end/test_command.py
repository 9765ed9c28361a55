"""The command, against one running deployment."""

import json
import os
import pty
import re
import stat
import subprocess
import urllib.request

import pytest

from changeover.runtime.wire import SERVICES
from tests.end_to_end.deployment import BIN, Deployment, require, until

SLEEPER = {"command": "exec sleep 600", "health_check": {"command": "true"}}


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("command")) as deployment:
        yield deployment


def test_an_apps_whole_life(deployment):
    run, file = deployment.run, deployment.write("life.json", {"name": "life", **SLEEPER})
    assert "verdict: finishes in 1 step" in run("plan", file)
    progress = run("apply", file, "--wait")
    assert re.search(
        r"^\S+Z life: new 1/1, old 0, unhappy 0, draining 0, at risk 0; available 1, floor 1$",
        progress,
        re.M,
    )
    assert run("apply", "-", stdin=run("render", file)) == "life: unchanged\n"
    run("scale", "life", "2", "--wait")
    run(
        "apply",
        "-",
        "--wait",
        stdin=json.dumps({"name": "life", "instances": 2, "env": {"NEW": 1}, **SLEEPER}),
    )
    run("restart", "life", "--wait")
    run("rollback", "life", "--wait", "--reason", "a test")
    assert "a test" in run("history", "life")

    first = deployment.json("status", "life")["tasks"][0]["id"]
    run("replace", first, "--force", "--reason", "it is slow", "--wait")
    assert "it is slow" in run("events", "life")
    assert "It is waiting for nothing" in run("explain", "life")
    assert len(deployment.json("endpoints", "life")) == 2
    assert "has finished" in run("pulse", "life")
    assert "no rollout under way" in run("pause", "life", status=1)
    run("delete", "life", "--wait")
    assert "there is no app 'life'" in run("status", "life", status=2)


def test_steering_on_a_bad_day(deployment):
    run = deployment.run

    def apply(*options, **fields):
        return run("apply", "-", *options, stdin=json.dumps({"name": "day", **SLEEPER, **fields}))

    apply("--wait", instances=3)
    good = deployment.json("status", "day")["app"]["version"]
    assert apply() == "day: unchanged\n"
    assert apply(instances=2) == "day: scaling from 3 to 2, with no bounce\n"

    apply(health_check={"command": "false"})
    run("abort", "day")
    until(lambda: f"day: version {good} on cluster local, aborted" in run("status", "day"))

    apply("--wait", env={"NEW": 1})
    run("freeze")
    assert "--despite-freeze passes that" in run("rollback", "day", "--timeout", "1s", status=1)
    assert "which no pause holds" in run("pause", "day")
    run("rollback", "day", "--despite-freeze", "--wait")
    run("unfreeze")
    assert re.search(rf"  (?!{good})\w+ +rolled back +- +{good} ", run("history", "day"))
    until(lambda: run("alerts", "day") == "no alert is firing\n")
    run("alerts", "dya", status=2)

    apply(command="exit 3", bounce={"max_failures": 1})
    until(lambda: "DeployFailed  day" in run("alerts"))
    assert [alert["app"] for alert in deployment.json("status")["alerts"]] == ["day"]
    run("delete", "day", "--wait")


def test_deleting_data_asks_on_a_terminal_and_can_be_undone(deployment):
    run = deployment.run
    app = {**SLEEPER, "name": "data", "volumes": [{"path": "data", "size": "1MiB"}]}
    app["command"] = "echo a run >> data/runs; echo $(wc -l < data/runs) runs; exec sleep 600"
    run("apply", "-", "--wait", stdin=json.dumps(app))

    def delete_at_a_terminal(answer):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        command = [BIN / "changeover", "delete", "data", "--wait"]
        result = subprocess.run(
            command, stdin=terminal, env=deployment.environment, capture_output=True
        )
        os.close(keyboard)
        os.close(terminal)
        assert b"will be destroyed. Delete it?" in result.stderr
        return result.returncode

    assert delete_at_a_terminal(b"\n") == 1
    assert not deployment.json("status", "data")["app"]["deleting"]
    assert delete_at_a_terminal(b"y\n") == 0
    run("undelete", "data", "--wait")
    until(lambda: "2 runs" in run("logs", "data"))
    run("delete", "data", "--wait")


def test_looking(deployment):
    def health():
        return {each["name"]: each["health"] for each in deployment.json("status")["services"]}

    until(lambda: health() == dict.fromkeys(SERVICES, "serving"))
    assert [usage["host"]["name"] for usage in deployment.json("hosts")] == [
        f"host-{n}" for n in (1, 2, 3, 4)
    ]
    assert deployment.run("offers").count("standing:host-") == 4
    assert "scheduled to drain at 2100-01-01T00:00:00Z" in deployment.run(
        "schedule", "host-4", "--at", "2100-01-01T01:00+01:00"
    )
    assert "host-4  local    scheduled" in deployment.run("hosts")
    deployment.run("undrain", "host-4")
    assert deployment.run("permits") == "no permits\n"


def test_one_bad_app_among_several_changes_nothing_and_is_given_its_line(deployment):
    text = "name: fine\ncommand: sleep 600\n---\nname: odd\ncommand: sleep 600\ncluster: locl\n"
    assert deployment.run("apply", "-", stdin=text, status=2) == (
        "error: <stdin>:6: cluster: there is no cluster 'locl'; did you mean 'local'?\n"
    )
    deployment.run("status", "fine", status=2)


def test_a_wait_ends_at_once_if_blocked_and_at_its_timeout_otherwise(deployment):
    file = deployment.write("big.json", {"name": "big", **SLEEPER, "resources": {"cpus": 99}})
    assert "lack of cpus refused 4 hosts" in deployment.run("apply", file, "--wait", status=1)
    assert "cannot finish" in deployment.run("plan", file, status=1)

    file = deployment.write(
        "big.json", {"name": "big", **SLEEPER, "health_check": {"command": "false"}}
    )
    assert "timed out" in deployment.run("apply", file, "--wait", "--timeout", "1s", status=1)
    deployment.run("delete", "big", "--wait")


def test_a_tasks_output_cannot_steer_the_terminal(deployment):
    app = {"name": "noisy", **SLEEPER, "command": r"printf '\033[2Jhi \377\n'; exec sleep 600"}
    deployment.run("apply", deployment.write("noisy.json", app), "--wait")
    assert until(lambda: deployment.run("logs", "noisy")).endswith(" | \\x1b[2Jhi \ufffd\n")
    deployment.run("delete", "noisy", "--wait")


def test_events_can_be_followed(deployment):
    command = [BIN / "changeover", "events", "--follow", "--json"]
    with subprocess.Popen(command, env=deployment.environment, stdout=subprocess.PIPE) as follower:
        follower.stdout.readline()
        deployment.run("apply", "-", stdin="{budget: shared, apps: [a, b], max_unavailable: 1}")
        assert any(json.loads(line)["type"] == "budget.set" for line in follower.stdout)
        follower.terminate()
    assert deployment.json("budgets")[0]["budget"]["apps"] == ["a", "b"]
    deployment.run("budgets", "delete", "shared")


def test_a_remote_deployment_is_reached_by_address_and_token(deployment, tmp_path):
    elsewhere = Deployment(tmp_path)
    assert "start it with `changeover up`" in elsewhere.run("hosts", status=1)
    address = ("--address", deployment.addresses["cluster"])
    assert "host-1" in elsewhere.run(*address, "hosts", "--token-file", deployment.home.token_file)
    elsewhere.environment["CHANGEOVER_TOKEN"] = "wrong"
    assert "the token is missing or wrong" in elsewhere.run("hosts", *address, status=1)
    assert stat.S_IMODE(deployment.home.token_file.stat().st_mode) == 0o600


def test_a_second_start_is_refused(deployment, tmp_path):
    assert "another `changeover up` is running" in deployment.run("up", "--port", "0", status=1)
    assert "another sla service is running" in deployment.run("serve", "sla", status=1)
    port = deployment.addresses["cluster"].rpartition(":")[2]
    assert "is it in use?" in Deployment(tmp_path).run("up", "--port", port, status=1)


@pytest.mark.parametrize("service", SERVICES)
def test_each_port_has_reflection_health_and_a_lock_and_each_service_has_metrics_and_logs(
    deployment, service
):
    def grpcurl(*arguments, options=()):
        command = [
            require("grpcurl"),
            "-plaintext",
            *options,
            deployment.addresses[service],
            *arguments,
        ]
        return subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ).stdout

    name = f"changeover.v1.{service.title().removesuffix('s')}Service"
    token = ("-H", f"authorization: Bearer {deployment.run('token').strip()}")
    assert name in grpcurl("list")
    assert "SERVING" in grpcurl(
        "grpc.health.v1.Health/Check", options=("-d", f'{{"service": "{name}"}}')
    )
    assert "Unauthenticated" in grpcurl("changeover.v1.EventService/ListEvents")
    refusal = grpcurl(
        "changeover.v1.EventService/ListEvents", options=(*token, "-d", '{"page_size": -1}')
    )
    assert '"field": "page_size"' in refusal
    assert "// " in grpcurl(
        "describe", name, options=("-protoset", deployment.run("protoset").strip())
    )

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    metrics = (
        opener.open(f"http://{deployment.home.running(service).metrics}/metrics").read().decode()
    )
    assert 'changeover_rpc_calls_total{code="UNAUTHENTICATED",method="ListEvents"} 1' in metrics
    lines = (deployment.home.path / f"logs/{service}.log").read_text().splitlines()
    assert "listening" in [json.loads(line)["message"] for line in lines]
