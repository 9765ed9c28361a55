"""Release 0.1.0 itself starts tasks on an engine, and today's code takes them over."""

import pytest

from changeover import api
from tests.end_to_end.deployment import RELEASE, Deployment, until
from tests.mesos.master import running_master
from tests.on_kubernetes.cluster import NAMESPACE, Kubernetes
from tests.on_kubernetes.kubelets import IMAGE
from tests.on_kubernetes.site import example
from tests.on_kubernetes.witnesses import PODS

pytestmark = pytest.mark.timeout(600)

WAIT = ("--wait", "--timeout", "3m")
DIARY = {
    "name": "diary",
    "command": "echo $CHANGEOVER_TASK_ID >> data/diary; exec sleep 600",
    "volumes": [{"path": "data", "size": "1MiB"}],
    "kill_grace": "1s",
}


def ids(tasks):
    return sorted(task.id for task in tasks)


def upgrade(deployment, files):
    """Returns the release's tasks, once today's code has them all and has applied `files` again."""
    deployment.run("apply", *files, *WAIT)
    before = deployment.client.tasks()
    deployment.upgrade()

    def healthy():
        return [t for t in deployment.client.tasks() if t.health == api.Task.HEALTH_HEALTHY]

    until(lambda: len(healthy()) == len(before))
    deployment.run("apply", *files, *WAIT)
    assert ids(deployment.client.tasks(show_ended=True)) == ids(before)
    return before


def check_that_they_can_be_replaced(deployment, before, read_diary):
    for app in ("web", "diary"):
        deployment.run("restart", app, *WAIT)
    for task in before:
        ended = deployment.client.cluster.GetTask(api.GetTaskRequest(task_id=task.id)).task
        assert ended.end_reason == api.Task.END_REASON_KILLED
    writers = [task.id for task in (*before, *deployment.client.tasks()) if task.app == "diary"]
    assert len(writers) == 2
    until(lambda: read_diary().split() == writers)


def test_the_releases_pods_run_on(tmp_path):
    with Kubernetes(kubelets=2, scheduler_qps=50) as kubernetes:
        disk = {
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce"],
            "hostPath": {"path": str(tmp_path / "volume"), "type": "DirectoryOrCreate"},
        }
        volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk"}}
        kubernetes.apply({**volume, "spec": disk})
        kubeconfig = kubernetes.write_kubeconfig("changeover", kubernetes.admit_changeover())
        cluster = {"driver": "kubernetes", "kubernetes": {"kubeconfig_file": str(kubeconfig)}}

        def containers():
            pods = kubernetes.get(PODS)["items"]
            assert not any("deletionTimestamp" in pod["metadata"] for pod in pods)
            return {s["containerID"] for pod in pods for s in pod["status"]["containerStatuses"]}

        with Deployment(tmp_path, config={"clusters": [cluster]}, programs=RELEASE) as deployment:
            apps = (example("web.yaml"), DIARY)
            files = [deployment.write(f"{a['name']}.json", a | {"image": IMAGE}) for a in apps]
            deployment.run("apply", *files, *WAIT)
            started = containers()
            before = upgrade(deployment, files)
            assert containers() == started
            assert len(deployment.run("endpoints", "web").split()) == 4

            check_that_they_can_be_replaced(
                deployment, before, (tmp_path / "volume/diary").read_text
            )
            claims = kubernetes.get(f"/api/v1/namespaces/{NAMESPACE}/persistentvolumeclaims")
            assert len(claims["items"]) == 1


def test_the_releases_tasks_on_mesos_run_on(tmp_path):
    copy = tmp_path / "copy"
    command = f"echo $CHANGEOVER_TASK_ID >> data/diary; cp data/diary {copy}; exec sleep 600"
    with running_master(agents=2) as url:
        config = {"clusters": [{"driver": "mesos", "mesos": {"masters": [url]}}]}
        with Deployment(tmp_path, config=config, programs=RELEASE) as deployment:
            diary = deployment.write("diary.json", DIARY | {"command": command})
            before = upgrade(deployment, [deployment.web("v1", instances=3), diary])
            assert len(deployment.journal_entries("serving")) == 3
            assert deployment.journal_entries("stopping") == []

            check_that_they_can_be_replaced(deployment, before, copy.read_text)
