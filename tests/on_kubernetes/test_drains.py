"""`kubectl drain`, and our own."""

import pytest

from changeover import api
from tests.on_kubernetes.cluster import RefusedError, holds
from tests.on_kubernetes.kubelets import IMAGE
from tests.on_kubernetes.witnesses import History, traffic


def test_kubectl_drain_during_a_bounce_keeps_the_floor_and_fails_no_request(site):
    site.deploy("one")
    with History(site.kubernetes, "web") as history:
        site.until(lambda: len(history.published) == 4)
        with traffic(history) as answers:
            site.apply("two")
            site.until(lambda: len(history.pods) > 4)
            output = site.kubectl("drain", "node-1", "--timeout=5m")
            assert "evicting pod" in output
            site.deploy("two")

    assert set(answers) == {"one", "two"}
    assert (min(history.serving), max(history.live)) == (4, 6)
    assert "node-1" not in site.nodes_in_use()
    assert len(history.unpublished_at) >= 4
    for name, revision in history.unpublished_at.items():
        assert revision < history.deleted_at[name]


def test_kubectl_drain_moves_a_lone_task_and_a_cordon_alone_does_not(site):
    site.deploy("one", instances=1)
    [node], [pod] = site.nodes_in_use(), site.pods()
    with History(site.kubernetes, "web") as history:
        site.kubectl("cordon", node)
        with pytest.raises(RefusedError, match="changeover is replacing this pod") as refusal:
            site.evict(pod, "?dryRun=All")
        assert refusal.value.code == 429
        site.says(node, "is cordoned, with 1 task.\n")

        site.kubectl("drain", node, "--timeout=5m")
    assert (min(history.serving), len(history.pods)) == (1, 2)
    assert node not in site.nodes_in_use()


def test_an_eviction_that_has_to_wait_is_called_off_by_an_uncordon(site):
    site.deploy("one", instances=1)
    [node], [pod] = site.nodes_in_use(), site.pods()
    site.kubectl("cordon", *site.kubernetes.nodes)
    site.until(lambda: all(host.cordoned for host in site.hosts()))
    with pytest.raises(RefusedError):
        site.evict(pod)
    site.says(node, "a cordon refused 3 hosts")

    site.kubectl("uncordon", node)
    site.says("web", "waiting for nothing")
    assert [each["metadata"]["uid"] for each in site.pods()] == [pod["metadata"]["uid"]]


def test_our_drain_waits_for_other_pods_budgets_and_lifts_only_its_own_cordon(site):
    kubernetes = site.kubernetes
    site.kubectl("cordon", "node-2", "node-3")
    kubernetes.apply(workload("Deployment", "shop"), workload("DaemonSet", "agent"), BUDGET)
    site.kubectl("rollout", "status", "deployment/shop", "daemonset/agent")
    site.deploy("one", instances=1)
    site.kubectl("uncordon", "node-2")

    plan = api.PlanDrainRequest(hosts=["node-1"])
    [eviction] = site.deployment.client.bounce.PlanDrain(plan).forecast.evictions
    assert "The disruption budget shop needs 1" in eviction.refusal

    site.run("drain", "node-1", "node-3")
    site.says("node-1", "The disruption budget shop needs 1 healthy pods and has 1 currently")
    site.until(lambda: site.nodes_in_use() == ["node-2"])
    site.says("node-3", "is drained")
    drains = site.deployment.client.bounce.ListDrains(api.ListDrainsRequest()).drains
    assert [drain.state for drain in drains] == [api.Drain.STATE_DRAINING, api.Drain.STATE_DRAINED]

    site.kubectl("scale", "deployment/shop", "--replicas=2")
    site.run("drain", "node-1", "--wait", "--timeout", "5m")
    # A pod that has finished takes a moment more to be removed.
    running = "spec.nodeName=node-1,status.phase!=Succeeded,status.phase!=Failed"
    [left] = kubernetes.get(f"/api/v1/pods?fieldSelector={running}")["items"]
    assert (left["metadata"]["labels"]["app"], holds(left, "Ready")) == ("agent", True)

    site.until(lambda: f"{eviction.name} was evicted from node-1" in site.run("events", "--json"))

    [allowed] = site.deployment.client.bounce.PlanDrain(
        api.PlanDrainRequest(hosts=["node-2"])
    ).forecast.evictions[:1]
    pod = kubernetes.get("/api/v1/namespaces/{}/pods/{}".format(*allowed.name.split("/")))
    assert "deletionTimestamp" not in pod["metadata"]

    site.run("undrain", "node-1", "node-3")
    site.until(lambda: not kubernetes.get("/api/v1/nodes/node-1")["spec"].get("unschedulable"))
    assert kubernetes.get("/api/v1/nodes/node-3")["spec"]["unschedulable"]
    site.kubectl("delete", "deployment/shop", "daemonset/agent", "pdb/shop", "--cascade=foreground")


def workload(kind, name):
    pod = {"containers": [{"name": name, "image": IMAGE}], "terminationGracePeriodSeconds": 1}
    template = {"metadata": {"labels": {"app": name}}, "spec": pod}
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


BUDGET = {
    "apiVersion": "policy/v1",
    "kind": "PodDisruptionBudget",
    "metadata": {"name": "shop"},
    "spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": "shop"}}},
}
