"""Room as the real API server, scheduler and kubelets see it."""

import base64
import contextlib
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from changeover import api
from changeover.specs.pods import amounts_in
from tests.on_kubernetes.cluster import NAMESPACE
from tests.on_kubernetes.kubelets import IMAGE, Kubelet
from tests.on_kubernetes.witnesses import PODS, History

ZONE = "topology.kubernetes.io/zone"
QUICK = {"kill_grace": "1s", "sla": {"count": 0}}


@pytest.fixture
def create(site):
    """Makes an object for the length of the test."""
    made = []

    def create(kind, name, namespace=None, version="v1", **fields):
        metadata = {"name": name, **({"namespace": namespace} if namespace else {})}
        made.append({"apiVersion": version, "kind": kind, "metadata": metadata, **fields})
        site.kubernetes.apply(made[-1])

    yield create
    everything = json.dumps({"apiVersion": "v1", "kind": "List", "items": made})
    site.kubectl("delete", "--ignore-not-found", "--wait=false", "-f", "-", stdin=everything)


def fill(site, create, node, leaving, **spec):
    """With someone else's pod, all but so many thousandths of a cpu."""
    allocatable = site.kubernetes.get(f"/api/v1/nodes/{node}")["status"]["allocatable"]
    requests = {"cpu": f"{amounts_in(allocatable)['cpus'] - leaving}m"}
    container = {"name": "a", "image": IMAGE, "resources": {"requests": requests}}
    spec |= {"nodeName": node, "containers": [container], "terminationGracePeriodSeconds": 0}
    create("Pod", f"filler-{node}", "default", spec=spec)
    site.until(
        lambda: any(h.name == node and h.capacity.cpus == leaving / 1000 for h in site.hosts())
    )


def cordon(site, *nodes):
    site.kubectl("cordon", *nodes)
    site.until(lambda: all(host.cordoned for host in site.hosts() if host.name in nodes))


def placeholders(site):
    return site.kubernetes.get(f"{PODS}?labelSelector=changeover/placeholder")["items"]


def lost_tasks(site):
    tasks = site.deployment.client.tasks("web", show_ended=True)
    return {task.id: task for task in tasks if task.end_reason == api.Task.END_REASON_OFFER_LOST}


class Injector(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        sidecar = {"name": "proxy", "image": IMAGE, "resources": {"requests": {"cpu": "100m"}}}
        patch = json.dumps([{"op": "add", "path": "/spec/containers/-", "value": sidecar}])
        response = {"uid": review.pop("request")["uid"], "allowed": True, "patchType": "JSONPatch"}
        review["response"] = response | {"patch": base64.b64encode(patch.encode()).decode()}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(review).encode())


@contextlib.contextmanager
def injecting(kubernetes, create):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(kubernetes.certificate, kubernetes.key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Injector) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever).start()
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
        hook = {
            "name": "mesh.example.com",
            "rules": [rule | {"operations": ["CREATE"]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": NAMESPACE}},
            "clientConfig": {
                "url": f"https://127.0.0.1:{server.server_port}/",
                "caBundle": base64.b64encode(kubernetes.certificate.read_bytes()).decode(),
            },
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        }
        trial = {"metadata": {"name": "a"}, "spec": {"containers": [{"name": "a", "image": IMAGE}]}}
        try:
            version = "admissionregistration.k8s.io/v1"
            create("MutatingWebhookConfiguration", "mesh", version=version, webhooks=[hook])
            kubernetes.until(
                lambda: "proxy" in str(kubernetes.call("POST", f"{PODS}?dryRun=All", trial))
            )
            yield
        finally:
            server.shutdown()


def test_a_pod_with_an_injected_sidecar_is_turned_away_once_and_then_goes_where_it_fits(
    site, create
):
    cordon(site, "node-3")
    fill(site, create, "node-1", leaving=100)
    before = lost_tasks(site)
    with injecting(site.kubernetes, create):
        site.deploy("meshed", instances=2, **QUICK)
    [lost] = (task for name, task in lost_tasks(site).items() if name not in before)
    assert (lost.host, "OutOfcpu" in lost.message) == ("node-1", True)
    assert site.nodes_in_use() == ["node-2"]


def test_under_a_full_quota_a_deploy_stops_first_and_keeps_its_floor(site, create):
    fields = {"instances": 2, "kill_grace": "1s", "sla": {"count": 1}}
    create("ResourceQuota", "compute", NAMESPACE, spec={"hard": {"requests.cpu": "100m"}})
    site.until(lambda: "used" in str(site.kubectl("-n", NAMESPACE, "get", "quota", "-ojson")))
    site.deploy("one", **fields)
    with History(site.kubernetes, "web") as history:
        site.deploy("two", **fields)
    assert (min(history.serving), max(history.live), len(history.pods)) == (1, 2, 4)

    site.run("scale", "web", "3")
    site.says("web", "the quota compute has too little left of cpus")
    assert not placeholders(site)


def test_a_placeholder_is_unschedulable_until_room_appears_and_then_goes(site, create):
    cordon(site, *site.kubernetes.nodes)
    site.apply("one", instances=1, constraints=[["hostname", "UNIQUE"]], **QUICK)
    site.until(lambda: "'reason': 'Unschedulable'" in str(placeholders(site)))
    [container] = placeholders(site)[0]["spec"]["containers"]
    assert container["resources"]["requests"]["cpu"] == "50m"

    site.kubectl("uncordon", "node-2")
    site.says("web", "waiting for nothing")
    assert site.nodes_in_use() == ["node-2"]
    site.until(lambda: not placeholders(site))


def test_a_placeholder_takes_the_room_of_a_pod_that_only_keeps_headroom(site, create):
    cordon(site, "node-2", "node-3")
    create("PriorityClass", "headroom", version="scheduling.k8s.io/v1", value=-10)
    fill(site, create, "node-1", leaving=0, priorityClassName="headroom")
    site.apply("one", instances=1, **QUICK)
    site.says("web", "waiting for nothing")
    assert site.nodes_in_use() == ["node-1"]
    site.until(lambda: not placeholders(site))


def test_a_volume_keeps_its_data_when_its_node_is_deleted_and_replaced(site, create):
    kubernetes = site.kubernetes
    (kubernetes.folder / "shared").mkdir()  # Every node sees it, as it would a network disk.
    term = {"matchExpressions": [{"key": ZONE, "operator": "In", "values": ["a"]}]}
    disk = {
        "capacity": {"storage": "100Ti"},
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": "ours",
        "local": {"path": str(kubernetes.folder / "shared")},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
    }
    create("PersistentVolume", "shared", spec=disk)
    fields = {
        "instances": 1,
        "command": "echo $CHANGEOVER_HOST >> data/diary; exec httpd -f -p $PORT",
        "health_check": {"tcp": True},
        "volumes": [{"path": "data", "size": "100TiB"}],
        "bounce": {},
    }
    cordon(site, *kubernetes.nodes)
    with contextlib.ExitStack() as doomed:
        doomed.callback(site.kubectl, "delete", "node", "doomed")
        doomed.enter_context(Kubelet(kubernetes, "doomed", 9, kubernetes.folder / "image.tar"))
        site.until(lambda: any(h.name == "doomed" and not h.taints for h in site.hosts()))
        site.kubectl("label", "node", "doomed", f"{ZONE}=a")
        site.deploy("one", **fields, **QUICK)
        site.until(lambda: any(host.volume_affinities for host in site.hosts()))
    # As the garbage collector would, a minute later.
    site.kubectl("-n", NAMESPACE, "delete", "pods", "--all", "--force")
    site.kubectl("uncordon", *kubernetes.nodes)
    site.says("web", "the reach of its volume refused 3 hosts")

    site.kubectl("label", "node", "node-2", f"{ZONE}=a")
    site.says("web", "waiting for nothing")
    site.kubectl("label", "node", "node-2", f"{ZONE}-")
    assert (kubernetes.folder / "shared/diary").read_text().split() == ["doomed", "node-2"]
    assert [host.name for host in site.hosts()] == kubernetes.nodes
    site.clear()
    site.kubectl("-n", NAMESPACE, "delete", "persistentvolumeclaims", "--all")
