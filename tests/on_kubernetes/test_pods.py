"""What an app file becomes, by the kubelet's word."""

import json
from urllib.request import urlopen

from changeover import api
from tests.on_kubernetes.cluster import EXAMPLES, NAMESPACE
from tests.on_kubernetes.kubelets import IMAGE
from tests.on_kubernetes.witnesses import PODS

SIDECAR = {"name": "sidecar", "image": IMAGE}


def test_secrets_templates_taints_and_logs(site):
    site.kubectl("-n", NAMESPACE, "create", "secret", "generic", "db", "--from-literal=word=sesame")
    site.kubectl("taint", "node", "--all", "team=db:NoSchedule")
    site.until(lambda: all(host.taints for host in site.hosts()))
    fields = {
        "instances": 1,
        "command": 'echo "$WORD $PRICE $(echo sum) $PORT"; exec httpd -f -p $PORT',
        "env": {"PRICE": "$$5$(PORT)"},
        "secret_env": {"WORD": {"secret": "db", "key": "word"}},
        "health_check": {"tcp": True},
        "kill_grace": "1s",
    }
    site.apply("one", **fields)
    site.says("web", "the taint team=db:NoSchedule refused 3 hosts")

    sidecar = SIDECAR | {"resources": {"requests": {"cpu": "20m"}}}
    template = {"tolerations": [{"key": "team", "value": "db"}], "containers": [sidecar]}
    site.deploy("one", pod_template={"spec": template}, **fields)
    site.kubectl("taint", "node", "--all", "team-")
    [pod] = site.pods()
    assert [c["resources"]["requests"]["cpu"] for c in pod["spec"]["containers"]] == ["30m", "20m"]
    assert site.run("endpoints", "web").strip() == f"{pod['status']['podIP']}:8080"
    assert site.run("logs", pod["metadata"]["name"]) == "sesame $$5$(PORT) sum 8080\n"

    read, task_id = site.deployment.client.cluster.ReadLog, pod["metadata"]["name"]
    first = read(api.ReadLogRequest(task_id=task_id, offset=0))
    second = read(api.ReadLogRequest(task_id=task_id, offset=first.next_offset))
    assert (first.data[:6], second.data, second.next_offset) == (b"sesame", b"", first.next_offset)


def test_a_version_that_crashes_is_rolled_back_and_its_log_is_kept(site):
    site.deploy("one", instances=1)
    site.apply("two", instances=1, command="echo out of luck; exit 3")
    site.until(lambda: "rolled back" in site.run("history", "web"))
    assert "exited with status 3" in site.run("history", "web")
    site.until(lambda: "out of luck" in site.run("logs", "web"))


def test_a_pod_that_the_kubelet_has_no_room_for_is_not_the_apps_failure(site):
    # Admission gives the sidecar a request that placement could not have known of.
    limits = {"limits": [{"type": "Container", "defaultRequest": {"cpu": "5000"}}]}
    metadata = {"name": "greedy", "namespace": NAMESPACE}
    site.kubernetes.apply(
        {"apiVersion": "v1", "kind": "LimitRange", "metadata": metadata, "spec": limits}
    )
    fields = {"instances": 1, "kill_grace": "1s", "bounce": {"max_failures": 1}}
    fields["pod_template"] = {"spec": {"containers": [SIDECAR]}}
    failures = site.run("events").count("task.failed")
    site.apply("one", **fields)

    def lost():
        tasks = site.deployment.client.tasks("web", show_ended=True)
        return [task for task in tasks if task.end_reason == api.Task.END_REASON_OFFER_LOST]

    assert "OutOfcpu" in site.until(lost)[0].message
    site.says("web", "lack of cpus refused 3 hosts")
    site.kubectl("-n", NAMESPACE, "delete", "limitrange", "greedy")
    site.deploy("two", **fields)  # The first version's needs are remembered for a minute.
    assert site.run("events").count("task.failed") == failures


def test_a_task_whose_check_fails_is_replaced_and_so_is_one_that_someone_deletes(site):
    check = {"command": "test ! -e /ill", "interval": "1s", "timeout": "2s", "max_failures": 1}
    site.deploy("one", instances=1, health_check=check)
    [ill] = (pod["metadata"]["name"] for pod in site.pods())
    site.kubectl("-n", NAMESPACE, "exec", ill, "--", "touch", "/ill")
    site.until(lambda: ill not in json.dumps(site.pods()))
    task = site.deployment.client.cluster.GetTask(api.GetTaskRequest(task_id=ill)).task
    assert task.withdrawal.cause == api.CAUSE_HEALTH

    site.says("web", "waiting for nothing")
    [second] = site.pods()
    site.kubectl("-n", NAMESPACE, "delete", "pod", second["metadata"]["name"])
    site.until(site.pods)
    site.says("web", "waiting for nothing")


def test_the_api_server_accepts_the_shipped_manifests(site):
    restricted = "pod-security.kubernetes.io/warn=restricted"
    site.kubectl("label", "namespace", "changeover", restricted)
    strictly = ("--dry-run=server", "--warnings-as-errors")
    site.kubectl("apply", *strictly, "-f", EXAMPLES / "changeover.yaml")


def test_the_kubelet_says_why_a_pod_is_not_ready_and_an_init_container_has_its_log(site):
    def apply(**fields):
        site.apply("one", instances=1, kill_grace="1s", **fields)

    mounts = [{"name": "main", "volumeMounts": [{"name": "keys", "mountPath": "/keys"}]}]
    volumes = [{"name": "keys", "secret": {"secretName": "keys"}}]
    apply(pod_template={"spec": {"containers": mounts, "volumes": volumes}})
    site.says("web", 'secret "keys" not found')

    apply(health_check={"http": "/missing", "interval": "2s"})
    site.says("web", "statuscode: 404")

    setup = {"name": "setup", "image": IMAGE, "command": ["sh", "-c", "echo no such table; exit 1"]}
    apply(pod_template={"spec": {"initContainers": [setup]}})
    site.says("web", "container setup: exited with status 1")
    site.until(lambda: "no such table" in site.run("logs", "web"))


def test_a_pod_serves_on_after_its_deletion(site):
    site.deploy("one", instances=1, serve_after_deletion="15s", kill_grace="1s")
    [pod] = site.pods()
    path = f"{PODS}/{pod['metadata']['name']}"
    site.run("scale", "web", "0")
    grace = site.until(
        lambda: site.kubernetes.get(path)["metadata"].get("deletionGracePeriodSeconds")
    )
    site.until(
        lambda: (
            "Killing"
            in site.kubectl(
                "-n",
                NAMESPACE,
                "get",
                "events",
                "--field-selector",
                f"involvedObject.name={pod['metadata']['name']}",
            )
        )
    )
    with urlopen(f"http://{pod['status']['podIP']}:8080", timeout=30) as reply:
        assert (grace, reply.read().split()) == (16, [b"one"])
