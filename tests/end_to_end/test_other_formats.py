"""One app in each of the other formats, deployed and bounced on real processes."""

import json
import shlex
import sys
import time

import pytest

from changeover.cli import demo_app
from tests.end_to_end.deployment import Deployment, until

SERVE = f"exec {shlex.join([sys.executable, '-I', '-S', demo_app.__file__])}"


@pytest.fixture
def deployment(tmp_path):
    with Deployment(tmp_path, config={"alerts": {"sensu": "off"}}) as deployment:
        yield deployment


def test_a_marathon_group(deployment):
    def group(greeting):
        def app(name, **fields):
            return {
                "id": name,
                "cmd": f'test "$MESOS_SANDBOX" -ef . && PORT=$PORT_MAIN_API {SERVE}',
                "cpus": 0.1,
                "env": {"GREETING": greeting, "JOURNAL": str(deployment.journal)},
                "portDefinitions": [{"port": 0}, {"port": 0, "name": "main-api"}],
                "healthChecks": [{"protocol": "MESOS_HTTP", "portIndex": 1}],
                "readinessChecks": [{"portName": "main-api"}],
                **fields,
            }

        return deployment.write(
            "shop.json", {"id": "/shop", "apps": [app("web", dependencies=["db"]), app("db")]}
        )

    deployment.run("apply", group("v1"), "--wait")
    began = time.time_ns()
    deployment.run("apply", group("v2"), "--wait")

    started = [task.rpartition(".")[0] for task in deployment.journal_entries("serving")]
    assert started == ["shop.db", "shop.web"] * 2
    assert deployment.lowest_serving(since=began) == 2


def test_paasta_instances_each_stand_alone(deployment):
    service = deployment.folder / "soa" / "shop"
    service.mkdir(parents=True)
    (service / "monitoring.yaml").write_text("team: search")
    main = {
        "cmd": SERVE,
        "instances": 2,
        "healthcheck_mode": "http",
        "env": {"GREETING": "hello", "JOURNAL": str(deployment.journal)},
    }
    instances = {"main": main, "broken": {**main, "bounce_method": "sideways"}, "later": main}
    (service / "marathon-west.yaml").write_text(json.dumps(instances))

    def mark_for_deployment(image):
        controls = {f"shop:west.{name}": {"desired_state": "start"} for name in ("main", "broken")}
        groups = {f"west.{name}": {"docker_image": image} for name in ("main", "broken")}
        (service / "deployments.json").write_text(
            json.dumps({"v2": {"deployments": groups, "controls": controls}})
        )

    apply = ("apply", "-d", "soa", "--cluster", "west", "--wait")
    mark_for_deployment("shop:one")
    assert "--without-images runs the command alone" in deployment.run(
        *apply, "shop.main", status=1
    )
    errors = deployment.run(
        *apply, "--without-images", "shop.broken", "shop.nope", "shop.main", status=1
    )
    assert "'sideways' is not one of" in errors
    assert "failed: shop.broken, shop.nope" in errors
    until(lambda: "alert.firing" in deployment.run("events", "shop.broken"))

    began = time.time_ns()
    mark_for_deployment("shop:two")
    deployment.run(*apply, "--without-images", "shop.later", "shop.main")
    assert [app["spec"]["name"] for app in deployment.json("status")["apps"]] == ["shop.main"]
    assert (
        len(deployment.journal_entries("stopping")) == deployment.lowest_serving(since=began) == 2
    )
