"""Tasks as pods, and nodes and pods as hosts and statuses."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from changeover import api
from changeover.cluster.drivers.kubernetes import names, webhook
from changeover.cluster.drivers.kubernetes.manifests import pod_for
from changeover.cluster.drivers.kubernetes.nodes import Nodes, node_of, tenant_of
from changeover.cluster.drivers.kubernetes.pod_status import health_of, note_on, sighting_of
from changeover.internal.v1.kubernetes_pb2 import KubernetesConfig
from changeover.specs.clusters import own_ports
from changeover.specs.pods import amounts_in, requests_of
from changeover.specs.units import SECOND
from tests.kubernetes.pretend import node
from tests.simulation.world import app_spec

Task = api.Task


def pod_of(config=None, **fields):
    spec = app_spec(**{"image": "web:1", **fields}).task
    task = Task(id="web.1", app="web", version="v", cluster="k", host="n1", ports=own_ports(spec))
    pod = pod_for(api.Assignment(task=task, spec=spec), config or KubernetesConfig())
    pod["metadata"]["uid"] = "uid"
    return pod


def asking(cpu, **fields):
    return {"name": "c", "resources": {"requests": {"cpu": cpu}}, **fields}


@pytest.mark.parametrize(
    ("name", "quantity", "expected"),
    [
        ("cpu", "250m", {"cpus": 250}),
        ("cpu", "0.1", {"cpus": 100}),
        ("cpu", "1500u", {"cpus": 2}),
        ("memory", "1.5Gi", {"memory": 3 * 2**29}),
        ("memory", "129e6", {"memory": 129_000_000}),
        ("memory", "0.01E", {"memory": 10**16}),
        ("memory", "1e999999999", {"memory": 2**56}),
        ("ephemeral-storage", "2k", {"disk": 2000}),
        ("nvidia.com/gpu", "2", {"gpus": 2000}),
    ],
)
def test_quantities(name, quantity, expected):
    assert amounts_in({name: quantity}) == expected


@pytest.mark.parametrize(
    ("spec", "cpus"),
    [
        ({"containers": [asking("1"), asking("2")], "initContainers": [asking("2")]}, 3),
        ({"containers": [asking("1")], "initContainers": [asking("4")]}, 4),
        ({"containers": [asking("1")], "overhead": {"cpu": "1"}}, 2),
        ({"containers": [asking("1")], "resources": {"requests": {"cpu": "6"}}}, 6),
        ({"initContainers": [asking("1", restartPolicy="Always"), asking("4")]}, 5),
        ({"initContainers": [asking("4"), asking("1", restartPolicy="Always")]}, 4),
    ],
)
def test_a_pod_takes_the_most_that_it_ever_needs(spec, cpus):
    assert requests_of(spec)["cpus"] == cpus * 1000


@given(st.text("aZ0._-", max_size=199).map("w".__add__))
def test_every_task_id_has_a_legal_name_of_its_own(task_id):
    name = names.object_name(task_id)
    assert len(name) <= 63
    assert all(re.fullmatch(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?", part) for part in name.split("."))
    assert name != names.object_name(f"{task_id}_")
    assert re.fullmatch(r"\w([\w.-]{0,61}[^\W_])?", names.label_value(task_id))


def test_a_marathon_container_keeps_its_ports_mounts_and_variables():
    container = {
        "network": "bridge",
        "ports": [{"port": 80}, {"port": 53, "protocol": "udp"}],
        "mounts": [{"host_path": "/etc/a", "container_path": "/a", "read_only": True}],
    }
    resources = {"ports": 2, "port_names": ["http", "Not_Legal"], "gpus": 1}
    pod = pod_of(container=container, resources=resources, marathon_variables=True)["spec"]
    [main] = pod["containers"]
    variables = {each["name"]: each.get("value") or each["valueFrom"] for each in main["env"]}
    assert main["ports"] == [
        {"name": "http", "containerPort": 80},
        {"name": "port1", "containerPort": 53, "protocol": "UDP"},
    ]
    assert variables["HOST"] == {"fieldRef": {"fieldPath": "status.podIP"}}
    mounts = {each["mountPath"]: each["readOnly"] for each in main["volumeMounts"]}
    assert mounts == {variables["MESOS_SANDBOX"]: False, "/a": True}
    assert main["resources"]["limits"] == {"nvidia.com/gpu": "1000m"}


def test_a_template_adds_to_the_pod_which_requests_exactly_the_tasks_resources():
    main = {"name": "main", "workingDir": "/srv", "resources": {"limits": {"memory": "1Gi"}}}
    spec = {"serviceAccountName": "web", "containers": [asking("30m"), main]}
    pod = pod_of(pod_template={"metadata": {"labels": {"team": "a"}}, "spec": spec})
    assert [each["name"] for each in pod["spec"]["containers"]] == ["main", "c"]
    assert (pod["metadata"]["labels"]["team"], pod["spec"]["serviceAccountName"]) == ("a", "web")
    assert requests_of(pod["spec"]) == {"cpus": 100, "memory": 64 * 2**20}
    assert tenant_of(pod, note_on(pod, "k")) is None

    pod["spec"]["containers"].append(asking("1"))  # As a service mesh would.
    assert tenant_of(pod, note_on(pod, "k")).takes == {"cpus": 1000}


def test_nothing_in_a_pod_lets_kubernetes_stop_it_unasked():
    pod = pod_of(kill_grace="0s")["spec"]
    [main] = pod["containers"]
    assert "livenessProbe" not in main
    assert main["startupProbe"]["failureThreshold"] > 10**9
    assert pod["terminationGracePeriodSeconds"] == 1
    assert [each.get("tolerationSeconds") for each in pod["tolerations"]] == [None, None]


def test_only_a_pod_that_we_made_is_ours():
    pod = pod_of()
    assert note_on(pod, "k").id == "web.1"
    assert note_on(pod, "another") is None
    assert note_on({"metadata": pod["metadata"] | {"name": "web.1-debug"}}, "k") is None
    assert note_on({"metadata": pod["metadata"] | {"annotations": {}}}, "k") is None
    notes = pod["metadata"]["annotations"]
    notes[names.TASK_ANNOTATION] = notes[names.TASK_ANNOTATION].replace('"slot":0', '"slot":-1')
    assert note_on(pod, "k") is None


def test_a_node_becomes_a_host():
    taints = [
        {"key": "a", "effect": "PreferNoSchedule"},
        {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"},
    ]
    found, nodes = node("n1", ready="False", unschedulable=True, taints=taints), Nodes()
    found["metadata"]["labels"] = {"topology.kubernetes.io/zone": "a", "pool": "batch"}
    nodes.by_name["n1"] = node_of(found)
    host = nodes.host("n1")
    assert (host.attributes["zone"], host.attributes["pool"]) == ("a", "batch")
    assert (host.cordoned, host.unreachable) == (True, False)
    assert [taint.key for taint in host.taints] == ["node.kubernetes.io/not-ready"]


def seen(**status):
    pod = pod_of() | {"status": status}
    return sighting_of(pod, note_on(pod, "k"))


@pytest.mark.parametrize(
    ("status", "reason"),
    [
        ({}, Task.END_REASON_EXITED),
        ({"reason": "OutOfmemory"}, Task.END_REASON_OFFER_LOST),
        ({"reason": "Evicted", "message": "Pod was rejected: disk"}, Task.END_REASON_OFFER_LOST),
        ({"reason": "Evicted", "message": "The node was low on memory"}, Task.END_REASON_GONE),
    ],
)
def test_only_an_exit_counts_against_the_app(status, reason):
    assert seen(phase="Failed", **status).end_reason == reason


def test_a_pod_whose_sidecar_outlives_it_is_failing():
    dead = {"name": "main", "state": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}}
    pod = seen(phase="Running", containerStatuses=[dead, {"name": "c", "state": {"running": {}}}])
    assert health_of(pod, True, 0, 0)[:2] == (
        Task.HEALTH_FAILING,
        "exited with status 137 (OOMKilled)",
    )


def test_a_pod_has_its_grace_period_and_its_failures_to_become_ready():
    pod = seen(phase="Running")
    assert health_of(pod, False, 0, 89 * SECOND).health == Task.HEALTH_UNKNOWN
    assert health_of(pod, False, 0, 90 * SECOND).health == Task.HEALTH_FAILING


@pytest.mark.parametrize(
    ("fields", "is_dry_run"),
    [
        ({}, False),
        ({"dryRun": True}, True),
        ({"object": {"deleteOptions": {"dryRun": ["All"]}}}, True),
    ],
)
def test_the_webhook_refuses_as_a_budget_would(fields, is_dry_run):
    request = {"uid": "u", "subResource": "eviction", "namespace": "n", "name": "p", **fields}
    response = webhook.answer({"request": request}, repr)["response"]
    assert (response["uid"], response["allowed"], response["status"]["code"]) == ("u", False, 429)
    assert response["status"]["message"] == repr(
        webhook.Request(True, "n", "p", "", "someone", is_dry_run)
    )
    assert webhook.answer({"request": request}, lambda *_: "")["response"]["allowed"]


def test_a_node_names_its_cloud_instance():
    nodes = Nodes()
    nodes.by_name["n1"] = node_of(node("n1", providerID="aws:///us-east-1a/i-0abc"))
    nodes.by_name["n2"] = node_of(node("n2"))
    assert nodes.host("n1").attributes["provider_id"] == "aws:///us-east-1a/i-0abc"
    assert "provider_id" not in nodes.host("n2").attributes


def test_the_exit_of_a_sidecar_does_not_hide_that_of_the_task():
    def exited(name, status):
        return [{"name": name, "state": {"terminated": {"exitCode": status}}}]

    statuses = {"initContainerStatuses": exited("a", 143), "containerStatuses": exited("main", 3)}
    assert seen(phase="Failed", **statuses).message == "exited with status 3"


def test_every_container_serves_on_after_deletion_and_then_has_its_whole_grace():
    own = {"preStop": {"exec": {"command": ["quit"]}}}
    template = {"spec": {"containers": [asking("1m"), asking("1m", name="d", lifecycle=own)]}}
    pod = pod_of(serve_after_deletion="20s", pod_template=template)["spec"]
    sleep = {"preStop": {"sleep": {"seconds": 20}}}
    assert [each["lifecycle"] for each in pod["containers"]] == [sleep, sleep, own]
    assert pod["terminationGracePeriodSeconds"] == 30

    [main] = pod_of(serve_after_deletion="20s", kill_signal="SIGQUIT")["spec"]["containers"]
    script = main["lifecycle"]["preStop"]["exec"]["command"][-1]
    assert script == "sleep 20; kill -s QUIT 1 && exec sleep 10"


@pytest.mark.parametrize(
    ("has_webhook", "fields", "expected"),
    [
        (True, {}, "true"),
        (False, {}, None),
        (True, {"volumes": [{"path": "data", "size": "1GiB"}]}, None),
        (
            True,
            {"pod_template": {"metadata": {"annotations": {names.SAFE_TO_EVICT: "false"}}}},
            "false",
        ),
    ],
)
def test_an_autoscaler_may_evict_a_pod_that_the_webhook_guards(has_webhook, fields, expected):
    config = KubernetesConfig(webhook={} if has_webhook else None)
    assert pod_of(config, **fields)["metadata"]["annotations"].get(names.SAFE_TO_EVICT) == expected
