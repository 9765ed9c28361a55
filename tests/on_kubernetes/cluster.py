"""A real Kubernetes, for tests and benchmarks. Use it inside `tests/on_kubernetes/run`.

with Kubernetes(kubelets=3) as kubernetes: ...       # Nodes that run real pods.
with Kubernetes(scheduler_qps=5000) as kubernetes:   # Or the control plane alone,
    kubernetes.add_bare_nodes(1000)                  # with nodes that run nothing.
"""

import contextlib
import http.client
import json
import os
import secrets
import select
import shutil
import socket
import ssl
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode

from tests.end_to_end.deployment import ROOT, free_port, until
from tests.on_kubernetes.kubelets import Kubelet, write_image

EXAMPLES = ROOT / "examples/kubernetes"
NAMESPACE = "changeover-apps"


class RefusedError(Exception):
    def __init__(self, code, body):
        super().__init__(f"HTTP status {code}: {body}")
        self.code = code


class Kubernetes:
    def __init__(self, kubelets=0, scheduler_qps=None, controller_qps=200):
        """kube-scheduler runs only if it is given a rate."""
        assert "TEST_CLUSTER_TOOLS" in os.environ, "run this under tests/on_kubernetes/run"
        self.tools = Path(os.environ["TEST_CLUSTER_TOOLS"])
        self.folder = Path(tempfile.mkdtemp(dir=os.environ["TEST_CLUSTER_SCRATCH"]))
        self.certificate, self.key = self.folder / "tls.crt", self.folder / "tls.key"
        self.port, self.scheduler_port, self._etcd = free_port(), free_port(), free_port()
        self.nodes = [f"node-{number}" for number in range(1, kubelets + 1)]
        self.processes = {}
        self._scheduler_qps, self._controller_qps = scheduler_qps, controller_qps
        self._token = secrets.token_hex()
        self._local = threading.local()

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)
            cleanup.callback(lambda: [self.stop(name) for name in reversed(list(self.processes))])
            self._start_control_plane()
            self._start_kubelets(cleanup)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    # Processes

    def start(self, name, *command, **options):
        with (self.folder / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options
            )

    def stop(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def until(self, condition, within=180):
        """Fails at once, with its log, if a part of the cluster has died."""

        def look():
            for name, process in self.processes.items():
                log = self.folder / f"{name}.log"
                assert process.poll() is None, f"{name} has ended:\n{log.read_text()[-3000:]}"
            with contextlib.suppress(RefusedError, OSError, http.client.HTTPException):
                return condition()
            return None

        return until(look, within)

    def start_api_server(self, *flags):
        self._start_program(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{self._etcd}",
            "--etcd-compaction-interval=0",
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            f"--secure-port={self.port}",
            "--endpoint-reconciler-type=none",
            *(f"--tls-cert-file={self.certificate}", f"--tls-private-key-file={self.key}"),
            *(f"--token-auth-file={self.folder / 'tokens'}", "--authorization-mode=RBAC"),
            "--service-account-issuer=test",
            f"--service-account-key-file={self.key}",
            f"--service-account-signing-key-file={self.key}",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--kubelet-preferred-address-types=InternalIP",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            *([] if self.nodes else ["--disable-admission-plugins=TaintNodesByCondition"]),
            *flags,
        )
        self.until(lambda: self.call("GET", "/readyz", parse=False))

    def _start_program(self, name, *flags):
        self.start(name, self.tools / "conda/bin" / name, *flags)

    def _start_control_plane(self):
        subprocess.run(
            [
                *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"),
                *("-addext", "subjectAltName=IP:127.0.0.1"),
                *("-keyout", self.key, "-out", self.certificate),
            ],
            check=True,
            capture_output=True,
        )
        self._tls = ssl.create_default_context(cafile=self.certificate)
        (self.folder / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")
        self.kubeconfig = self.write_kubeconfig("admin", self._token)
        etcd, peer = (f"http://127.0.0.1:{port}" for port in (self._etcd, free_port()))
        self._start_program(
            "etcd",
            f"--data-dir={self.folder / 'etcd'}",
            *(f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
            f"--listen-peer-urls={peer}",
        )
        self.start_api_server()
        self.start_controller_manager()
        if self._scheduler_qps:
            self.start_scheduler(self._scheduler_qps)
        self.until(lambda: self.get("/api/v1/namespaces/default/serviceaccounts/default"))

    def start_controller_manager(self):
        self._start_program(
            "kube-controller-manager",
            *(f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"),
            f"--root-ca-file={self.certificate}",
            # As in most clusters, each controller has a name of its own and only its own rights.
            *(
                "--use-service-account-credentials",
                f"--service-account-private-key-file={self.key}",
            ),
            f"--flex-volume-plugin-dir={self.folder / 'plugins'}",
            f"--kube-api-qps={self._controller_qps}",
            f"--kube-api-burst={2 * self._controller_qps}",
            # It would find that a node with no kubelet has fallen silent.
            "--controllers=*" if self.nodes else "--controllers=*,-node-lifecycle-controller",
        )

    def start_scheduler(self, qps):
        rates = {"qps": qps, "burst": 2 * qps}
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "leaderElection": {"leaderElect": False},
            "clientConnection": {"kubeconfig": str(self.kubeconfig), **rates},
        }
        self._start_program(
            "kube-scheduler",
            f"--config={self.write('scheduler.json', config)}",
            *("--bind-address=127.0.0.1", f"--secure-port={self.scheduler_port}"),
            "--authorization-always-allow-paths=/metrics,/readyz",
        )

    def scheduler_is_ready(self):
        port, tls = self.scheduler_port, ssl._create_unverified_context()  # It signs its own.
        with contextlib.closing(http.client.HTTPSConnection("127.0.0.1", port, context=tls)) as to:
            to.request("GET", "/readyz")
            return to.getresponse().status == 200

    def _start_kubelets(self, cleanup):
        image = write_image(self.tools, self.folder) if self.nodes else None
        for number, name in enumerate(self.nodes, 1):
            cleanup.enter_context(Kubelet(self, name, number, image))
        for name in self.nodes:
            self.until(lambda name=name: self._takes_pods(name))

    def _takes_pods(self, name):
        node = self.get(f"/api/v1/nodes/{name}")
        return holds(node, "Ready") and not node["spec"].get("taints")

    # Calls, as an administrator unless another token is given

    def call(self, method, path, body=None, parse=True, token=None):
        connection = self._local.connection = getattr(self._local, "connection", self._connect())
        if connection.sock and select.select([connection.sock], [], [], 0)[0]:
            connection.close()  # The server has hung up on it while it was idle.
        try:
            response = self._send(connection, method, path, body, token)
            data = response.read()
        except (OSError, http.client.HTTPException):
            connection.close()
            raise
        if response.status >= 300:
            raise RefusedError(response.status, data.decode())
        return json.loads(data) if parse else data

    def get(self, path):
        return self.call("GET", path)

    def kubectl(self, *arguments, stdin=None):
        done = subprocess.run(
            self.kubectl_command(*arguments), input=stdin, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def kubectl_command(self, *arguments):
        options = (f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder / 'cache'}")
        return [self.tools / "conda/bin/kubectl", *options, *arguments]

    def apply(self, *manifests):
        whole = {"apiVersion": "v1", "kind": "List", "items": manifests}
        self.kubectl("apply", "-f", "-", stdin=json.dumps(whole))

    @contextlib.contextmanager
    def watching(self, path, on_change):
        """Calls `on_change` with all the objects by name: at once, then after every change."""
        listed = self.get(path)
        objects = {each["metadata"]["name"]: each for each in listed["items"]}
        version, connection = listed["metadata"]["resourceVersion"], self._connect()
        is_over, joiner = threading.Event(), "&" if "?" in path else "?"
        on_change(objects)

        def follow(version):
            while not is_over.is_set():
                query = urlencode({"watch": 1, "resourceVersion": version, "timeoutSeconds": 5})
                with contextlib.suppress(OSError, http.client.HTTPException):
                    response = self._send(connection, "GET", f"{path}{joiner}{query}")
                    for line in response if response.status == 200 else ():
                        event = json.loads(line) if line.endswith(b"\n") else None
                        if event is None:
                            break
                        assert event["type"] != "ERROR", f"some changes were missed: {event}"
                        metadata = event["object"]["metadata"]
                        objects[metadata["name"]] = event["object"]
                        if event["type"] == "DELETED":
                            del objects[metadata["name"]]
                        version = metadata["resourceVersion"]
                        on_change(objects)
                connection.close()
                is_over.wait(0.05)

        with ThreadPoolExecutor(1) as pool:
            following = pool.submit(follow, version)
            try:
                yield objects
            finally:
                is_over.set()
                if stream := connection.sock:  # Wake the reader.
                    with contextlib.suppress(OSError):
                        socket.socket.shutdown(stream, socket.SHUT_RDWR)
            following.result()

    def _connect(self):
        return http.client.HTTPSConnection("127.0.0.1", self.port, context=self._tls, timeout=90)

    def _send(self, connection, method, path, body=None, token=None):
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {
            "Authorization": f"Bearer {token or self._token}",
            "Content-Type": f"application/{kind}",
        }
        connection.request(method, path, body and json.dumps(body), headers)
        return connection.getresponse()

    # Things to put in it

    def add_bare_nodes(self, count, cpus=32, memory="128Gi", pods=110):
        """No kubelet stands behind them, so their pods stay Pending until `play_kubelet`."""
        room = {"cpu": str(cpus), "memory": memory, "pods": str(pods)}
        ready = [{"type": "Ready", "status": "True"}]

        def add(name):
            metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
            status = {"capacity": room, "allocatable": room, "conditions": ready}
            self.call("POST", "/api/v1/nodes", {"metadata": metadata, "status": status})

        names = [f"bare-{number}" for number in range(1, count + 1)]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(add, names))
        return names

    def play_kubelet(self, pod):
        """Say that a pod on a bare node is running and ready."""
        path = "/api/v1/namespaces/{namespace}/pods/{name}/status".format(**pod["metadata"])
        conditions = [{"type": kind, "status": "True"} for kind in ("ContainersReady", "Ready")]
        self.call("PATCH", path, {"status": {"phase": "Running", "conditions": conditions}})

    def admit_changeover(self):
        """Apply the shipped RBAC. Returns a token for its service account, and no more rights."""
        self.kubectl("apply", "-f", EXAMPLES / "rbac.yaml")
        self.until(lambda: self.get(f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/default"))
        return self.kubectl("-n", "changeover", "create", "token", "changeover").strip()

    def write_kubeconfig(self, name, token):
        server = f"https://127.0.0.1:{self.port}"
        cluster = {"server": server, "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": name, "context": {"cluster": "test", "user": name}}],
        }
        return self.write(f"{name}.kubeconfig", config)

    def write(self, name, document):
        (self.folder / name).write_text(json.dumps(document))
        return self.folder / name


def holds(found, condition):
    conditions = found["status"].get("conditions", ())
    return any(each["type"] == condition and each["status"] == "True" for each in conditions)
