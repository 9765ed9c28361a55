"""Maintenance runs over real processes, with the operator's command run by the real CLI."""

import shlex
import subprocess
import sys
import time

import pytest

from tests.end_to_end.deployment import BIN, Deployment, until
from tests.end_to_end.haproxy import app, running, steady_load

HOSTS = ["host-1", "host-2", "host-3", "host-4"]

# Prints its host, and then each task that the operating system shows there meanwhile.
# Its arguments are values that only this deployment's tasks have in their environment.
LOOK = """
import os, sys, time, psutil
print(host := os.environ["CHANGEOVER_HOST"])
for _ in range(5):
    for process in psutil.process_iter(["environ"]):
        env = process.info["environ"] or {}
        if env.get("CHANGEOVER_HOST") == host and set(sys.argv[1:]) & set(env.values()):
            print(env["CHANGEOVER_TASK_ID"])
    time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("maintenance")) as deployment:
        yield deployment


def states(deployment, run):
    hosts = deployment.json("maintenance", "show", run)["hosts"]
    return {each["host"]: each["state"].removeprefix("STATE_").lower() for each in hosts}


def test_every_host_is_patched_during_a_deploy_and_no_request_fails(deployment):
    def both_apps(build):
        behind_haproxy = app(deployment, haproxy, build, 4, through="admin")
        return behind_haproxy, deployment.web(build, "api", **stops_first)

    with running(deployment) as haproxy:
        stops_first = {"instances": 4, "sla": {"count": 3}, "bounce": {"max_surge": 0}}
        deployment.run("apply", *both_apps("v1"), "--wait")
        began = time.time_ns()
        markers = [str(deployment.journal), str(haproxy.folder / "release")]
        look = [sys.executable, "-c", LOOK, *markers]
        seen = subprocess.check_output(look, env={"CHANGEOVER_HOST": "host-1"}, text=True).split()
        assert set(seen) == {"host-1", *(t.id for t in deployment.client.tasks(host="host-1"))}
        assert len(set(seen)) > 1
        patch = f"{shlex.join(look)} >> patched"
        with steady_load(haproxy) as answers:
            deployment.run("maintain", "--all", "--max-parallel", "2", "--name", "patch")
            deployment.run("apply", *both_apps("v2"))
            output = deployment.run("maintenance", "resume", "patch", "--run", patch)
            deployment.run("apply", *both_apps("v2"), "--wait")

    assert "finished, 4 of 4 hosts done" in output
    assert sorted((deployment.folder / "patched").read_text().split()) == HOSTS
    assert set(answers) == {"v1", "v2"}
    assert deployment.lowest_serving(since=began) == 3
    deployment.run("delete", "api", "--wait")


def test_a_command_that_fails_or_hangs_stops_the_run_until_it_is_retried(deployment):
    start = ("maintain", "host-1", "host-2", "--name", "bad")
    retry = ("maintenance", "resume", "bad", "--retry")
    complaint = deployment.run(*start, "--run", "exit 3", status=1)
    assert "host-1 failed, and stays closed: the command exited with status 3" in complaint
    until(lambda: "ChangeoverMaintenanceFailed" in deployment.run("alerts", "--json"))
    complaint = deployment.run(*retry, "--run", "sleep 600", "--run-timeout", "200ms", status=1)
    assert "the command took longer than 200ms" in complaint
    assert states(deployment, "bad") == {"host-1": "failed", "host-2": "pending"}

    assert "host-2 | on host-2" in deployment.run(*retry, "--run", 'echo "on $CHANGEOVER_HOST"')


def test_a_killed_runners_host_stays_its_own_and_the_run_is_picked_up_by_hand(deployment):
    begun, release = deployment.folder / "begun", deployment.folder / "release"
    command = "touch begun; for _ in $(seq 900); do [ -e release ] && break; sleep 0.1; done"
    with subprocess.Popen(
        [BIN / "changeover", "maintain", "host-1", "host-2", "--name", "lost", "--run", command],
        env=deployment.environment,
        cwd=deployment.folder,
        stdout=subprocess.DEVNULL,
    ) as runner:
        until(begun.exists)
        runner.kill()
    release.touch()
    assert "waiting for the work on host-1" in deployment.run(
        "maintenance", "next", "lost", status=1
    )

    deployment.run("maintenance", "done", "lost", "host-1")
    assert deployment.run("maintenance", "next", "lost", "--wait") == "host-2\n"
    deployment.run("maintenance", "done", "lost", "host-2")
    assert deployment.run("maintenance", "next", "lost", "--wait") == ""
