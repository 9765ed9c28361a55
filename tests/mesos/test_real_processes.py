"""The services as processes, on the stand-in master as a process, with tasks as processes."""

import sys
import time

import pytest

from changeover import api
from tests.cluster.contract import Cluster, DriverContract
from tests.end_to_end.deployment import Deployment
from tests.mesos.master import running_master


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with running_master(agents=2) as url:
        clusters = [{"driver": "mesos", "mesos": {"masters": [url]}}, {"driver": "local"}]
        config = {"clusters": clusters, "offers": {"reservation_grace": "0s"}}
        with Deployment(tmp_path_factory.mktemp("mesos"), config=config) as deployment:
            yield deployment


@pytest.fixture
def cluster(deployment):
    with Cluster(deployment.client, "mesos") as cluster:
        yield cluster


class TestContract(DriverContract):
    pass


def test_command_and_tcp_checks_pass_and_a_volume_keeps_its_data(cluster):
    volumes, often = [{"path": "data", "size_bytes": 2**20}], {"interval": {"nanos": 10**8}}
    serve = f"exec {sys.executable} -m http.server --bind 127.0.0.1 $PORT"
    command = f"echo $CHANGEOVER_TASK_ID > data/file; {serve}"
    first = cluster.run(command=command, volumes=volumes, health_check={"tcp": True, **often})
    cluster.kill(first.id)

    check = {"command": f"grep {first.id} data/file && test $PORT", **often}
    assert cluster.run(volumes=volumes, health_check=check).reservation_id == first.reservation_id


@pytest.mark.parametrize(
    "ready", [{"command": "test -e ready"}, {"http": "/ready", "statuses": [200]}]
)
def test_readiness_is_apart_from_liveness_whoever_makes_the_check(cluster, tmp_path, ready):
    often = {"interval": {"nanos": 10**8}, "max_failures": 1}
    folder = tmp_path / "it's here"
    folder.mkdir()
    for name in ("alive", "ready"):
        (folder / name).touch()
    task = cluster.run(
        command=f"exec {sys.executable} -m http.server $PORT --bind 127.0.0.1",
        working_dir=str(folder),
        health_checks=[{"tcp": True, **often}, {"http": "/alive", **often}],
        readiness_checks=[{**ready, **often}],
    )
    (folder / "ready").unlink()
    unready = cluster.once(task.id, lambda task: task.unready)
    assert unready.health == api.Task.HEALTH_SUSPECT
    assert unready.message.startswith("readiness check: ")
    (folder / "ready").touch()
    assert not cluster.healthy(task.id).unready
    (folder / "alive").unlink()
    failing = cluster.once(task.id, lambda task: task.health == api.Task.HEALTH_FAILING)
    assert failing.message == "health check 2: HTTP status 404"


def test_an_app_moves_to_another_cluster_without_going_below_its_floor(deployment):
    settings = {"instances": 3, "sla": {"count": 3}, "bounce": {"max_surge": 1}}
    deployment.run("apply", deployment.web("v1", cluster="mesos", **settings), "--wait")
    began, before = time.time_ns(), deployment.client.tasks("web")
    deployment.run("apply", deployment.web("v1", cluster="local", **settings), "--wait")

    assert {task.host for task in before} == {"agent1.example", "agent2.example"}
    assert [task.cluster for task in deployment.client.tasks("web")] == ["local"] * 3
    assert sorted(deployment.journal_entries("stopping")) == sorted(task.id for task in before)
    assert deployment.lowest_serving(since=began) == 3


def test_one_off_tasks_pass_on_their_exit_statuses(deployment):
    def file(greeting, command):
        return deployment.web(greeting, "shop", before_rollout={"command": command})

    deployment.run("apply", file("v1", "true"), "--wait")
    said = deployment.run("apply", file("v2", "exit 3"), "--wait", status=1)
    assert "exited with status 3" in said
    deployment.run("run", "shop", "--", "sh", "-c", 'test "$GREETING" = v1 && exit 7', status=7)
    deployment.run("delete", "shop", "--wait")
