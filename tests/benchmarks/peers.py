"""changeover beside a real Kubernetes, whose client rate limits are raised out of the way."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from changeover import api
from changeover.load.callers import call_all
from tests.benchmarks import calls
from tests.benchmarks.results import Figure, Row, deployed
from tests.benchmarks.rolling import REPLICAS, START_SECONDS
from tests.on_kubernetes.cluster import NAMESPACE, Kubernetes, RefusedError, holds
from tests.on_kubernetes.kubelets import IMAGE

QPS = 5000
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
DEPLOYMENTS = f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments"
BUDGETS = f"/apis/policy/v1/namespaces/{NAMESPACE}/poddisruptionbudgets"
TASKS = calls.APPS * calls.INSTANCES
NODES_TO_BIND_ON, DRY_RUNS, EVICTIONS = 1000, 3000, 200
PATIENCE = 900
SERVE = f"trap exit TERM; sleep {START_SECONDS}; httpd -f -p 8080 & wait"


def pod_spec(app, one_per_host=False, **container):
    requests = {"requests": {"cpu": "100m", "memory": "64Mi"}}
    spec = {"containers": [{"name": "main", "image": IMAGE, "resources": requests, **container}]}
    if one_per_host:
        alike = {"matchLabels": {"app": app}}
        apart = [{"labelSelector": alike, "topologyKey": "kubernetes.io/hostname"}]
        spec["affinity"] = {
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}
        }
    return spec


def deployment_of(app, replicas, spec):
    template = {"metadata": {"labels": {"app": app}}, "spec": spec}
    one_at_a_time = {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": app}}, "template": template}
    return {"metadata": {"name": app}, "spec": {**spec, "strategy": one_at_a_time}}


def create_pods(kubernetes, apps_and_specs):
    def create(numbered):
        number, (app, spec) = numbered
        metadata = {"name": f"{app}-{number}", "labels": {"app": app}}
        return kubernetes.call("POST", PODS, {"metadata": metadata, "spec": spec})

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(create, enumerate(apps_and_specs)))


def delete_pods(kubernetes):
    kubernetes.call("DELETE", f"{PODS}?gracePeriodSeconds=0", parse=False)


@contextlib.contextmanager
def times_of_binding(kubernetes):
    """By the API server's word. The block ends once every pod is bound."""
    times, done = [], threading.Event()

    def note(pods):
        times.extend([time.perf_counter()] * (len(pods) - len(times)))
        if len(pods) >= TASKS:
            done.set()

    with kubernetes.watching(f"{PODS}?fieldSelector=spec.nodeName%21%3D", note):
        yield times
        assert done.wait(PATIENCE), f"only {len(times)} pods were bound"


@contextlib.contextmanager
def on(kubernetes, token):
    kubeconfig = str(kubernetes.write_kubeconfig("changeover", token))
    settings = {"kubeconfig_file": kubeconfig, "endpoints_delay": "0s"}
    with deployed(config={"clusters": [{"driver": "kubernetes", "kubernetes": settings}]}) as site:
        clusters = site.client.cluster.ListClusters
        kubernetes.until(lambda: clusters(api.ListClustersRequest()).clusters[0].connected)
        yield site.client


def scheduler_rate(kubernetes, one_per_host):
    """From its first binding to its last, with the pods made and its caches filled beforehand."""
    apps = [f"app-{number}" for number in range(calls.APPS) for _ in range(calls.INSTANCES)]
    create_pods(kubernetes, [(app, pod_spec(app, one_per_host)) for app in apps])
    with times_of_binding(kubernetes) as times:
        kubernetes.start_scheduler(QPS)
    kubernetes.stop("kube-scheduler")
    delete_pods(kubernetes)
    return (TASKS - 1) / (times[-1] - times[0])


def placement(runs):
    with Kubernetes(controller_qps=QPS) as kubernetes:
        kubernetes.admit_changeover()
        kubernetes.stop("kube-controller-manager")  # It would only take cpu from the scheduler.
        kubernetes.add_bare_nodes(calls.HOSTS)
        theirs = {
            apart: Figure([scheduler_rate(kubernetes, apart) for _ in range(runs)], "/s")
            for apart in (False, True)
        }
    for apart, rates in theirs.items():
        ours = calls.placement_rates(runs, apart)
        yield Row(calls.placing(apart), ours, 100, other=rates, other_is="kube-scheduler")


def seconds_to_bind(by_changeover):
    with Kubernetes(controller_qps=QPS) as kubernetes, contextlib.ExitStack() as stack:
        token = kubernetes.admit_changeover()
        kubernetes.add_bare_nodes(NODES_TO_BIND_ON)
        if by_changeover:
            client = stack.enter_context(on(kubernetes, token))
        else:
            kubernetes.start_scheduler(QPS)
            kubernetes.until(kubernetes.scheduler_is_ready)

        def apply(app):
            if by_changeover:
                task = {"image": IMAGE, "resources": {"cpus": 0.1, "memory_bytes": 2**26}}
                client.apply(api.AppSpec(name=app, instances=calls.INSTANCES, task=task))
            else:
                kubernetes.call(
                    "POST", DEPLOYMENTS, deployment_of(app, calls.INSTANCES, pod_spec(app))
                )

        with times_of_binding(kubernetes) as times:
            began = time.perf_counter()
            call_all(apply, [f"app-{number}" for number in range(calls.APPS)], calls.CALLERS)
        return times[-1] - began


def binding(runs):
    ours, theirs = zip(*(map(seconds_to_bind, (True, False)) for _ in range(runs)), strict=True)
    yield Row(
        f"From apply to {TASKS:,} pods bound on {NODES_TO_BIND_ON:,} nodes",
        Figure(list(ours), "s"),
        at_least=1,
        other=Figure(list(theirs), "s"),
        other_is="Deployments",
        times_faster=True,
    )


def eviction_rates(kubernetes, app, nodes):
    """Dry runs, then real evictions, of ready pods under one budget that allows them all."""
    specs = [pod_spec(app) | {"nodeName": nodes[n % len(nodes)]} for n in range(EVICTIONS + 1)]
    pods = create_pods(kubernetes, [(app, spec) for spec in specs])
    call_all(kubernetes.play_kubelet, pods, calls.CALLERS)
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"app": app}}}
    kubernetes.call("POST", BUDGETS, {"metadata": {"name": app}, "spec": budget})
    kubernetes.until(
        lambda: kubernetes.get(f"{BUDGETS}/{app}")["status"]["disruptionsAllowed"] == EVICTIONS
    )

    def evict(number, query=""):
        name = pods[number % EVICTIONS]["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                return kubernetes.call("POST", f"{PODS}/{name}/eviction{query}", eviction, False)
            except RefusedError as error:  # Callers that lose the race for the budget try again.
                if error.code not in (409, 429, 500) or time.monotonic() > deadline:
                    raise

    dry = call_all(lambda number: evict(number, "?dryRun=All"), range(DRY_RUNS), calls.CALLERS)
    granted = call_all(evict, range(EVICTIONS), calls.CALLERS)
    delete_pods(kubernetes)
    return dry.per_second, granted.per_second


def gate(runs):
    with Kubernetes(controller_qps=QPS) as kubernetes:
        kubernetes.admit_changeover()
        nodes = kubernetes.add_bare_nodes(100)
        rates = [eviction_rates(kubernetes, f"app-{number}", nodes) for number in range(runs)]
    dry, granted = (Figure(list(samples), "/s") for samples in zip(*rates, strict=True))
    checks = Figure([calls.check_rate() for _ in range(runs)], "/s")
    permits = Figure([calls.permit_rate() for _ in range(runs)], "/s")
    callers = f"{calls.CALLERS} callers"
    yield Row(f"SLA checks, {callers}", checks, 7, other=dry, other_is="dry-run evictions")
    yield Row(
        f"Permits synced to disk, {callers}", permits, 70, other=granted, other_is="evictions"
    )


def seconds_to_roll(kubernetes, build, apply):
    """Until every pod that is not on its way out is of this build, and ready."""
    done = threading.Event()

    def is_new(pod):
        env = pod["spec"]["containers"][0]["env"]
        return {"name": "BUILD", "value": str(build)} in env and holds(pod, "Ready")

    def note(pods):
        staying = [pod for pod in pods.values() if "deletionTimestamp" not in pod["metadata"]]
        if len(staying) == REPLICAS and all(map(is_new, staying)):
            done.set()

    with kubernetes.watching(PODS, note):
        began = time.perf_counter()
        apply(str(build))
        assert done.wait(PATIENCE), "the rollout did not finish"
        seconds = time.perf_counter() - began
    kubernetes.until(lambda: len(kubernetes.get(PODS)["items"]) == REPLICAS)
    return seconds


def rolling(runs):
    def apply_deployment(build):
        probe = {"tcpSocket": {"port": 8080}, "periodSeconds": 1}
        env = [{"name": "BUILD", "value": build}]
        spec = pod_spec("web", command=["sh", "-c", SERVE], env=env, readinessProbe=probe)
        method, path = ("POST", DEPLOYMENTS) if build == "0" else ("PUT", f"{DEPLOYMENTS}/web")
        kubernetes.call(method, path, deployment_of("web", REPLICAS, spec))

    def apply_app(like_for_like, build):
        check = {"tcp": True, "interval": {"seconds": 1}}
        task = {"image": IMAGE, "command": SERVE, "env": {"BUILD": build}, "health_check": check}
        surge = {"max_surge": {"count": 1}, "surge_excludes_stopping": like_for_like}
        client.apply(api.AppSpec(name="web", instances=REPLICAS, task=task, bounce=surge))

    with Kubernetes(kubelets=3, scheduler_qps=QPS, controller_qps=QPS) as kubernetes:
        token = kubernetes.admit_changeover()
        theirs = [seconds_to_roll(kubernetes, n, apply_deployment) for n in range(runs + 1)]
        kubernetes.call("DELETE", f"{DEPLOYMENTS}/web")
        kubernetes.until(lambda: not kubernetes.get(PODS)["items"])
        with on(kubernetes, token) as client:
            seconds_to_roll(kubernetes, 0, partial(apply_app, False))
            ours = {
                like: [
                    seconds_to_roll(kubernetes, f"{like}-{n}", partial(apply_app, like))
                    for n in range(runs)
                ]
                for like in (True, False)
            }
    theirs = Figure(theirs[1:], "s")
    for like, work, target in (
        (True, f"Roll {REPLICAS} pods one at a time, {START_SECONDS} s start", 1),
        (False, "… counting stopping pods toward the surge, as is the default", None),
    ):
        yield Row(work, Figure(ours[like], "s"), target, None, theirs, "a Deployment", True)
