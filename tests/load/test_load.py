import pytest

from changeover import api
from changeover.fastcore import TaskFacts
from changeover.load.availability import Headcount
from changeover.load.callers import call_all
from tests.end_to_end.deployment import Deployment, until

CLUSTERS = [{"driver": "sim", "hosts": 5, "start_time": "20ms"}, {"driver": "local"}]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("load"), config={"clusters": CLUSTERS}) as deployment:
        yield deployment


@pytest.fixture
def deployment(running):
    yield running
    client = running.client
    until(lambda: not client.tasks())
    until(lambda: not client.sla.ListAppRecords(api.ListAppRecordsRequest()).records)
    until(lambda: not client.bounce.ListApps(api.ListAppsRequest()).apps)


def test_each_measurement_does_its_work_and_leaves_nothing_behind(deployment):
    assert deployment.json("load", "place", "--apps", "2", "--instances", "5")["tasks"] == 10
    assert deployment.json("load", "check", "--instances", "3", "--calls", "20")["calls"] == 20
    assert "7 permits in" in deployment.run("load", "permits", "--calls", "7")
    flags = ("--apps", "2", "--instances", "4", "--surge", "0", "--floor", "75")
    bounce = deployment.json("load", "bounce", *flags)
    assert (bounce["tasks"], bounce["floor"], bounce["lowest"]) == (8, 3, 3)


def test_work_that_does_not_fit_gives_the_reason_and_no_figure(deployment):
    said = deployment.run("load", "place", "--instances", "6", "--one-per-host", status=1)
    assert "hostname UNIQUE" in said


def test_real_tasks_are_started_only_when_asked_for(deployment):
    flags = ("load", "place", "--cluster", "local", "--apps", "1", "--instances", "1")
    assert "--real-tasks" in deployment.run(*flags, status=2)
    assert "placed 1 task" in deployment.run(*flags, "--real-tasks")


def test_a_task_is_in_service_while_it_is_healthy_and_not_withdrawn():
    def task(name, health="HEALTH_HEALTHY", **fields):
        task = api.Task(id=name, app=name.partition(".")[0], health=health, **fields)
        return TaskFacts(task.SerializeToString())

    headcount = Headcount(["a", "b"])
    assert headcount.take(map(task, ["a.1", "a.2", "b.1", "b.2", "other.1"])) == 2
    assert headcount.take([task("a.1", withdrawal={"holder": "x"}), task("a.3")]) == 2
    assert headcount.take([task("b.1", "HEALTH_SUSPECT")]) == 1
    assert headcount.take([task("b.2", withdrawal={"holder": "x"})]) == 0


def test_a_failed_call_ends_the_measurement():
    with pytest.raises(ZeroDivisionError):
        call_all(lambda number: 1 / number, range(100), callers=4)
