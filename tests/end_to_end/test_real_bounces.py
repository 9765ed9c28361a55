"""Real services and real tasks. The floor is proved by what the tasks themselves logged."""

import json
import os
import random
import signal
import time
import urllib.request

import psutil
import pytest

from changeover.runtime.wire import SERVICES
from tests.end_to_end.deployment import Deployment, until


def greetings(deployment, app="web"):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    addresses = deployment.run("endpoints", app).split()
    return [opener.open(f"http://{address}/").read().decode() for address in addresses]


def is_replaced(deployment, service, pid):
    running = deployment.home.running(service)
    return running and running.pid != pid and deployment.client.health(service) == "serving"


def running_tasks(deployment):
    """By the operating system's word."""
    environments = (p.info["environ"] or {} for p in psutil.process_iter(["environ"]))
    ours = (each for each in environments if each.get("JOURNAL") == str(deployment.journal))
    return {each["CHANGEOVER_TASK_ID"] for each in ours}


def test_the_demo_fails_no_request_and_leaves_nothing_behind(tmp_path):
    nothing_running = Deployment(tmp_path)
    nothing_running.environment["TMPDIR"] = str(tmp_path)
    figures = nothing_running.json("demo")

    assert figures["requests_sent"] > 0
    assert figures["requests_failed"] == 0
    assert figures["requests_failed_by_canary"] > 0
    assert figures["lowest_availability"] >= figures["floor"]
    assert not list(tmp_path.iterdir())
    commands = (" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
    assert not [command for command in commands if str(tmp_path) in command]


def test_nine_of_ten_keep_serving_through_a_bounce_and_two_drains_at_once(tmp_path):
    settings = {"instances": 10, "sla": {"count": 9}, "bounce": {"max_surge": 0}}
    with Deployment(tmp_path, "--hosts", "5") as deployment:
        deployment.run("apply", deployment.web("v1", **settings), "--wait")
        began = time.time_ns()
        deployment.run("freeze")  # So that all three are certainly under way together.
        deployment.run("apply", deployment.web("v2", **settings))
        deployment.run("drain", "host-1", "host-2")
        until(lambda: "froze all removals" in deployment.run("explain", "host-1"))
        deployment.run("unfreeze")
        deployment.run("drain", "host-1", "host-2", "--wait")
        deployment.run("apply", deployment.web("v2", **settings), "--wait")

        assert deployment.lowest_serving(since=began) == 9
        assert greetings(deployment) == ["v2"] * 10
        assert len(deployment.journal_entries("serving")) == 20
        assert not {task.host for task in deployment.client.tasks()} & {"host-1", "host-2"}


def test_the_only_instance_is_drained_with_no_gap(tmp_path):
    with Deployment(tmp_path) as deployment:
        deployment.run("apply", deployment.web("v1"), "--wait")
        began, [task] = time.time_ns(), deployment.client.tasks()
        assert "verdict: finishes in 2 steps" in deployment.run("drain", task.host, "--dry-run")
        deployment.run("drain", task.host, "--wait")

        assert deployment.journal_entries("stopping") == [task.id]
        assert deployment.lowest_serving(since=began) == 1


@pytest.mark.parametrize("seed", range(int(os.environ.get("CRASH_SEEDS", 1))))
def test_a_bounce_finishes_though_each_service_is_killed_at_some_moment_of_it(tmp_path, seed):
    chance, size = random.Random(seed), 8
    settings = {"instances": size, "bounce": {"max_surge": 1}, "drain": {"delay": "200ms"}}
    with Deployment(tmp_path) as deployment:
        deployment.run("apply", deployment.web("v1", **settings), "--wait")
        began = time.time_ns()
        deployment.run("apply", deployment.web("v2", **settings))
        for started, name in enumerate(chance.sample(SERVICES, len(SERVICES)), start=size + 1):
            until(lambda started=started: len(deployment.journal_entries("serving")) >= started)
            time.sleep(chance.uniform(0, 0.4))  # Anywhere in the replacing of one task.
            pid = deployment.home.running(name).pid
            os.kill(pid, signal.SIGKILL)
            until(lambda name=name, pid=pid: is_replaced(deployment, name, pid))
        deployment.run("apply", deployment.web("v2", **settings), "--wait")

        assert deployment.lowest_serving(since=began) == size
        assert greetings(deployment) == ["v2"] * size
        served, stopped = map(deployment.journal_entries, ("serving", "stopping"))
        assert len(served) == len(set(served)) == 2 * size
        assert sorted(stopped) == sorted(served[:size])
        assert running_tasks(deployment) == {task.id for task in deployment.client.tasks()}


def test_a_volume_outlives_bounces_and_restarts_and_goes_only_after_the_grace_period(tmp_path):
    def app(build):
        command = f"echo {build} >> data/file; exec sleep 600"
        check = {"command": f"grep {build} data/file"}
        volumes = [{"path": "data", "size": "1MiB"}]
        return deployment.write(
            "db.json", {"name": "db", "command": command, "health_check": check, "volumes": volumes}
        )

    def restart_everything(grace):
        deployment.client.close()
        deployment.up.terminate()
        deployment.up.communicate()
        deployment.write("config.json", {"offers": {"reservation_grace": grace}})
        deployment.start()

    with Deployment(tmp_path, config={"offers": {"reservation_grace": "1h"}}) as deployment:
        deployment.run("apply", app("one"), "--wait")
        deployment.run("apply", app("two"), "--wait")
        restart_everything(grace="1h")
        deployment.run("apply", app("three"), "--wait")
        [file] = deployment.home.path.glob("clusters/local/volumes/*/data/file")
        assert file.read_text().split() == ["one", "two", "three"]

        deployment.run("delete", "db", "--wait")
        [status] = json.loads(deployment.run("reservations", "--json"))
        assert (status["verdict"], file.exists()) == ("VERDICT_RELEASED", True)
        restart_everything(grace="1s")
        until(lambda: not file.parent.parent.exists())
        until(lambda: "reservation.destroyed" in deployment.run("events", "db"))
