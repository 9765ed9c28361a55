"""The guard over a large cluster: a real control plane and the chart, on nodes with no kubelet."""

import asyncio
import contextlib
import http.client
import itertools
import json
import multiprocessing
import os
import ssl
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import structlog

from changeover.cli.views.guard import guarded_workloads
from changeover.cluster.drivers.kubernetes import webhook
from changeover.internal.v1.kubernetes_pb2 import EvictionWebhookConfig
from tests.benchmarks.peers import PATIENCE, QPS
from tests.benchmarks.results import Figure, Row
from tests.benchmarks.scale import longest_stall_milliseconds, peak_gibibytes
from tests.end_to_end.deployment import free_port
from tests.guard.manifests import budget, deployment
from tests.on_kubernetes import chart
from tests.on_kubernetes.cluster import Kubernetes
from tests.on_kubernetes.shop import server

DEPLOYMENTS, REPLICAS, NAMESPACES, NODES = 2000, 10, 20, 200
# Each run drains one node. Meanwhile replacements turn ready, and the webhook is asked, this often.
READY_PER_SECOND, QUESTIONS_PER_SECOND = 10, 100
PROCESSES = multiprocessing.get_context("forkserver")


def owned_by(owner, name, labels):
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {"controller": True}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    return {"name": name, "labels": labels, "ownerReferences": [reference]}


def fill(kubernetes, nodes):
    """Makes what the controllers and the scheduler would have, in a fraction of the calls."""

    def add(number):
        name, namespace = f"app-{number}", f"team-{number % NAMESPACES}"

        def create(group, plural, body):
            return kubernetes.call("POST", f"{group}/namespaces/{namespace}/{plural}", body)

        manifest = deployment(name, REPLICAS, pod=server(), namespace=namespace)
        made = create("/apis/apps/v1", "deployments", manifest)
        if number % 2:
            limit = budget(name, namespace=namespace, maxUnavailable=1)
            create("/apis/policy/v1", "poddisruptionbudgets", limit)
        template = made["spec"]["template"]
        labels = template["metadata"]["labels"]
        labels["pod-template-hash"] = "1"
        spec = {"replicas": REPLICAS, "selector": {"matchLabels": labels}, "template": template}
        body = {"metadata": owned_by(made, f"{name}-1", labels), "spec": spec}
        replica_set = create("/apis/apps/v1", "replicasets", body)
        for replica in range(REPLICAS):
            spec = template["spec"] | {"nodeName": nodes[(number * REPLICAS + replica) % NODES]}
            metadata = owned_by(replica_set, f"{name}-1-{replica}", labels)
            kubernetes.play_kubelet(create("/api/v1", "pods", {"metadata": metadata, "spec": spec}))

    for number in range(NAMESPACES):
        metadata = {"name": f"team-{number}", "labels": {"changeover/guard": "enabled"}}
        kubernetes.call("POST", "/api/v1/namespaces", {"metadata": metadata})
        kubernetes.until(
            lambda n=number: kubernetes.get(f"/api/v1/namespaces/team-{n}/serviceaccounts/default")
        )
    kubernetes.stop("kube-controller-manager")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(DEPLOYMENTS)))
    kubernetes.start_controller_manager()
    for number in range(NAMESPACES):
        path = f"/apis/apps/v1/namespaces/team-{number}/deployments"
        while any(
            d["status"].get("availableReplicas") != REPLICAS for d in kubernetes.get(path)["items"]
        ):
            time.sleep(2)


def serve_an_idle_webhook(address, port, folder):
    """The same server with nothing behind it, which shows how late the machine runs any process."""
    files = {"certificate_file": str(folder / "tls.crt"), "key_file": str(folder / "tls.key")}
    config = EvictionWebhookConfig(listen=f"{address}:{port}", **files)
    env = SimpleNamespace(log=structlog.get_logger())
    asyncio.run(webhook.serve(env, config, {webhook.GUARD_PATH: lambda _: "no"}))


def connect(address, port, authority):
    connection = http.client.HTTPConnection(address, port)
    connection.connect()
    tls, name = (
        ssl.create_default_context(cafile=authority),
        f"{chart.RELEASE}.{chart.NAMESPACE}.svc",
    )
    connection.sock = tls.wrap_socket(connection.sock, server_hostname=name)
    return connection


def ask_the_webhooks(address, idle_port, authority, pods, is_over, results):
    """As the API server does, on one connection. It is a process of its own, to be timed alone."""
    milliseconds = {connect(address, port, authority): [] for port in (443, idle_port)}
    for pod in itertools.cycle(pods):
        request = {key: pod["metadata"][key] for key in ("namespace", "name", "uid")}
        review = json.dumps({"request": request | {"subResource": "eviction"}}).encode()
        for connection, times in milliseconds.items():
            time.sleep(0.5 / QUESTIONS_PER_SECOND)
            began = time.perf_counter()
            connection.request("POST", webhook.GUARD_PATH, review)
            assert "allowed" in json.load(connection.getresponse())["response"]
            times.append(1000 * (time.perf_counter() - began))
        if is_over.is_set():
            break
    results.put([statistics.quantiles(times, n=100)[98] for times in milliseconds.values()])


def drain(kubernetes, installation, idle_port, node):
    """Returns both webhooks' times, and how long each old pod outlasted a ready replacement."""
    on_node = f"/api/v1/pods?fieldSelector=spec.nodeName%3D{node}"
    pending = "/api/v1/pods?fieldSelector=status.phase%3DPending"
    replacements, ready_at, gone_at = {}, {}, {}

    def note(pods):
        for pod in pods.values():
            if "deletionTimestamp" in pod["metadata"]:
                gone_at.setdefault(pod["metadata"]["labels"]["app"], time.perf_counter())

    def note_new(pending):
        placed = (pod for pod in pending.values() if "nodeName" in pod["spec"])
        replacements.update((pod["metadata"]["uid"], pod) for pod in placed)

    pods = kubernetes.get(on_node)["items"]
    is_over, results = PROCESSES.Event(), PROCESSES.Queue()
    arguments = (
        installation.address,
        idle_port,
        installation.folder / "ca.crt",
        pods,
        is_over,
        results,
    )
    asker = PROCESSES.Process(target=ask_the_webhooks, args=arguments)
    with kubernetes.watching(on_node, note), kubernetes.watching(pending, note_new):
        asker.start()
        try:
            kubernetes.until(lambda: len(replacements) == len(pods), PATIENCE)
            for pod in list(replacements.values()):
                ready_at[pod["metadata"]["labels"]["app"]] = time.perf_counter()
                kubernetes.play_kubelet(pod)
                time.sleep(1 / READY_PER_SECOND)
            kubernetes.until(lambda: len(gone_at) == len(pods), PATIENCE)
        finally:
            is_over.set()
    milliseconds = results.get(timeout=PATIENCE)
    asker.join()
    for pod in pods:  # As its kubelet would.
        path = "/api/v1/namespaces/{namespace}/pods/{name}".format(**pod["metadata"])
        kubernetes.call("DELETE", f"{path}?gracePeriodSeconds=0")
    waits = [gone_at[app] - ready_at[app] for app in ready_at]
    assert min(waits) > 0, "a pod went before its replacement was ready"
    return milliseconds, waits


@contextlib.contextmanager
def apart_from_the_control_plane(kubernetes):
    """It gets half of the cores, and all else the rest, as it has machines of its own in use."""
    cores = sorted(os.sched_getaffinity(0))
    control_plane = {process.pid for process in kubernetes.processes.values()}

    def assign(theirs, ours):
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                for thread in process.threads():
                    with contextlib.suppress(ProcessLookupError):
                        given = theirs if process.pid in control_plane else ours
                        os.sched_setaffinity(thread.id, given)

    assign(cores[: len(cores) // 2], cores[len(cores) // 2 :])
    try:
        yield
    finally:
        assign(cores, cores)


def rows_of(drains, layout):
    ours, idles = (Figure([times[which] for times, _ in drains], "ms") for which in (0, 1))
    longest = Figure([max(waits) for _, waits in drains], "s")
    yield Row(f"{layout}: the webhook's answer in a drain, 99th percentile", ours, at_most=20)
    yield Row("… and meanwhile, that of the same server with nothing to do", idles)
    yield Row("… from a ready replacement to its old pod's eviction, longest", longest, at_most=1)


def guard(runs):
    with Kubernetes(controller_qps=QPS) as kubernetes, tempfile.TemporaryDirectory() as folder:
        nodes = kubernetes.add_bare_nodes(NODES + 10)
        fill(kubernetes, nodes)
        kubernetes.kubectl("cordon", *nodes[: 2 * runs])
        kubernetes.start_scheduler(QPS)
        kubernetes.until(kubernetes.scheduler_is_ready)
        installation = chart.Installation(kubernetes, Path(folder), guardOnly=True)
        began = time.perf_counter()
        idle_port = free_port()
        arguments = (installation.address, idle_port, installation.folder)
        idle = PROCESSES.Process(target=serve_an_idle_webhook, args=arguments, daemon=True)
        with installation:
            idle.start()

            def is_following():
                time.sleep(0.5)
                statuses = guarded_workloads(installation.client)
                return sum(status.available for status in statuses) == DEPLOYMENTS * REPLICAS

            kubernetes.until(is_following, PATIENCE)
            to_start = time.perf_counter() - began
            stall = longest_stall_milliseconds(installation)
            drain_one = partial(drain, kubernetes, installation, idle_port)
            shared = list(map(drain_one, nodes[:runs]))
            with apart_from_the_control_plane(kubernetes):
                apart = list(map(drain_one, nodes[runs : 2 * runs]))
            memory = peak_gibibytes(installation)
            idle.kill()
    size = f"{DEPLOYMENTS:,} Deployments and {DEPLOYMENTS * REPLICAS:,} pods"
    yield Row(f"Guarding {size}: from starting until all are followed", Figure([to_start], "s"))
    yield Row("… the longest stall meanwhile", Figure([stall], "ms"), at_most=250)
    yield Row("All services' peak memory", Figure([memory], "GiB"), at_most=1.5)
    yield from rows_of(apart, "Apart from the control plane")
    yield from rows_of(shared, "On the control plane's cores")
