"""A guarded namespace of ordinary workloads, as a platform team has one."""

import json

import pytest

from changeover import api
from tests.guard.manifests import NAMESPACE, controller_of, deployment
from tests.on_kubernetes.cluster import RefusedError
from tests.on_kubernetes.kubelets import IMAGE
from tests.on_kubernetes.witnesses import History, is_serving, pods_of

PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
GATE = "test.invalid/let-in"
_SERVE = "mkdir /www; echo hello > /www/index.html; trap exit TERM; httpd -f -p 8080 -h /www & wait"


def server(pre_stop=0):
    """A pod's spec. It takes two seconds to start, and stops the moment it is told to."""
    container = {
        "name": "main",
        "image": IMAGE,
        "command": ["sh", "-c", f"sleep 2; {_SERVE}"],
        "readinessProbe": {"httpGet": {"port": 8080}, "periodSeconds": 1, "timeoutSeconds": 20},
    }
    if pre_stop:
        container["lifecycle"] = {"preStop": {"sleep": {"seconds": pre_stop}}}
    return {"containers": [container]}


def sleeper(is_gated=False):
    """A pod's spec. If gated, it is ready only once a test lets it in."""
    pod = {"containers": [{"name": "main", "image": IMAGE}], "terminationGracePeriodSeconds": 1}
    return pod | {"readinessGates": [{"conditionType": GATE}] if is_gated else []}


def service(name):
    spec = {"selector": {"app": name}, "ports": [{"port": 80, "targetPort": 8080}]}
    metadata = {"name": name, "namespace": NAMESPACE}
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}


def names(pods):
    return [pod["metadata"]["name"] for pod in pods]


class Shop:
    def __init__(self, installation):
        self.installation, self.kubernetes = installation, installation.kubernetes
        self.run, self.until = installation.run, self.kubernetes.until

    def kubectl(self, *arguments, **options):
        return self.kubernetes.kubectl("-n", NAMESPACE, *arguments, **options)

    def label(self, is_guarded):
        label = "changeover/guard=enabled" if is_guarded else "changeover/guard-"
        self.kubectl("label", "--overwrite", "namespace", NAMESPACE, label)

    def apply(self, *manifests):
        whole = json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
        self.kubectl("apply", "--server-side", "--field-manager=gitops", "-f", "-", stdin=whole)

    def apply_on(self, node, *manifests):
        """Returns once every pod is on that node."""
        others = [each for each in self.kubernetes.nodes if each != node]
        self.kubectl("cordon", *others)
        self.apply(*manifests)
        wanted = sum(each["spec"].get("replicas", 0) for each in manifests)
        self.until(lambda: sum("nodeName" in pod["spec"] for pod in self.pods()) == wanted)
        self.kubectl("uncordon", *others)

    def pods(self, name=None):
        pods = self.kubernetes.get(PODS)["items"]
        return pods_of(name, pods, "app") if name else pods

    def history(self, name):
        return History(self.kubernetes, name, NAMESPACE, "app")

    def status(self, name):
        listed = self.installation.client.guard.ListGuardedWorkloads(
            api.ListGuardedWorkloadsRequest()
        )
        found = (s for s in listed.workloads if s.workload.app == f"{NAMESPACE}.{name}")
        return next(found, api.GuardStatus())

    def wait_until_available(self, **sizes):
        self.until(lambda: all(self.status(n).available == size for n, size in sizes.items()))

    def says(self, name, text):
        self.until(lambda: any(text in blocker.message for blocker in self.status(name).blockers))

    def let_in(self, name, count):
        """Once there are that many pods running."""

        def running():
            return [pod for pod in self.pods(name) if pod["status"]["phase"] == "Running"]

        self.until(lambda: len(running()) == count)
        for pod in running():
            patch = {"status": {"conditions": [{"type": GATE, "status": "True"}]}}
            self.kubernetes.call("PATCH", f"{PODS}/{pod['metadata']['name']}/status", patch)

    def ask_to_evict(self, pod):
        """Once, as the descheduler does. Returns changeover's refusal."""
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        with pytest.raises(RefusedError, match="changeover will remove this pod") as refusal:
            self.kubernetes.call("POST", f"{PODS}/{name}/eviction", eviction)
        assert refusal.value.code == 429
        return str(refusal.value)

    def begin_a_move(self):
        """Returns the held pod. Its replacement is not ready until it is let in."""
        self.apply(deployment(pod=sleeper(is_gated=True)))
        self.let_in("web", 1)
        self.wait_until_available(web=1)
        [pod] = self.pods("web")
        self.kubectl("cordon", pod["spec"]["nodeName"])
        self.ask_to_evict(pod)
        self.until(lambda: self.held() and len(self.pods("web")) == 2)
        return pod

    def held(self):
        return [pod for pod in self.pods() if controller_of(pod).get("kind") == "Hold"]

    def wait_until_settled(self, **sizes):
        """Just these pods are left, each ready and its own controller's alone, and no Hold."""

        def is_settled():
            pods = self.pods()
            owners = [[o["kind"] for o in pod["metadata"]["ownerReferences"]] for pod in pods]
            return (
                sorted(pod["metadata"]["labels"]["app"] for pod in pods)
                == sorted(name for name, size in sizes.items() for _ in range(size))
                and all(is_serving(pod) and controller_of(pod) for pod in pods)
                and all(kinds in (["ReplicaSet"], ["StatefulSet"]) for kinds in owners)
                and not self.installation.holds()
            )

        self.until(is_settled)

    def freeze(self, frozen):
        self.installation.client.sla.SetFreeze(api.SetFreezeRequest(frozen=frozen))

    def clear(self):
        for group, plurals in (
            ("/apis/apps/v1", ("deployments", "statefulsets")),
            ("/apis/policy/v1", ("poddisruptionbudgets",)),
            ("/api/v1", ("services", "events")),
        ):
            for plural in plurals:
                self.kubernetes.call("DELETE", f"{group}/namespaces/{NAMESPACE}/{plural}")
        self.kubectl("uncordon", *self.kubernetes.nodes)
        self.freeze(False)
        self.until(lambda: not self.pods())
