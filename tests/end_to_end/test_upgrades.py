"""The promises to each release that take real processes to check."""

import pytest

from changeover import api
from changeover.cli import running
from tests.compatibility import local_task
from tests.compatibility.json_output import Tour, json_keys
from tests.compatibility.release import RELEASES
from tests.end_to_end.deployment import Deployment, until

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=str)


@pytest.fixture(scope="module")
def printed_keys(tmp_path_factory):
    return json_keys(tmp_path_factory.mktemp("tour"))


def test_no_key_has_gone_from_what_commands_print_as_json(release, printed_keys):
    assert release.gone_from("json-keys.txt", printed_keys) == []


def test_a_planted_break_of_json_is_caught(release, printed_keys, tmp_path, monkeypatch):
    usual, tour = running.say_json, Tour()
    monkeypatch.setenv("CHANGEOVER_HOME", str(tmp_path))
    monkeypatch.setattr(running, "say_json", lambda value: usual({"services": "none"}))
    tour.run("down")
    others = {key for key in printed_keys if not key.startswith("down:")}
    lost = release.gone_from("json-keys.txt", others | tour.keys)
    assert lost == ["down: .services number", "down: .tasks number"]


@pytest.fixture
def survivor(release, tmp_path):
    """A task of the release that is running still: its id, and its shim."""
    task_id, shim = local_task.unpack_and_start(release.read("local-task.tar.gz"), tmp_path)
    yield task_id, shim
    shim.terminate()
    shim.wait()


def tasks_after_the_upgrade(deployment):
    deployment.run("apply", deployment.write("app.json", local_task.APP), "--wait")
    until(lambda: "started" in deployment.run("logs", "survivor"))
    return [task.id for task in deployment.client.tasks(show_ended=True)]


def test_a_local_task_of_the_release_is_adopted_read_and_stopped(survivor, tmp_path):
    task_id, shim = survivor
    with Deployment(tmp_path) as deployment:
        assert tasks_after_the_upgrade(deployment) == [task_id]
        assert shim.poll() is None

        deployment.run("restart", "survivor", "--wait")
        ended = deployment.client.cluster.GetTask(api.GetTaskRequest(task_id=task_id)).task
        assert ended.end_reason == api.Task.END_REASON_KILLED
        assert "stopping" in deployment.run("logs", task_id)
        assert shim.wait() == 0


def test_a_planted_change_to_a_tasks_folder_is_caught(survivor, tmp_path):
    [control] = tmp_path.glob("home/clusters/*/tasks/*/control")
    control.rename(control.with_name("control.fifo"))
    with Deployment(tmp_path) as deployment:
        assert tasks_after_the_upgrade(deployment) != [survivor[0]]
