"""Guarding, under the chart's own RBAC and webhook, judged by the API server's record."""

import contextlib
import http.server
import json
import os
import signal
import threading
from datetime import datetime

import pytest

from changeover import api
from changeover.runtime.wire import SERVICES
from tests.guard.manifests import NAMESPACE, budget, deployment, stateful_set
from tests.on_kubernetes.chart import Installation
from tests.on_kubernetes.kubelets import IMAGE
from tests.on_kubernetes.shop import names, server, service, sleeper
from tests.on_kubernetes.witnesses import is_serving, traffic

ZONE = "topology.kubernetes.io/zone"


@pytest.fixture(scope="module")
def installation(kubernetes, tmp_path_factory):
    for node, zone in zip(kubernetes.nodes, "abc", strict=True):
        kubernetes.kubectl("label", "node", node, f"{ZONE}={zone}")
    folder = tmp_path_factory.mktemp("guard")
    with Installation(kubernetes, folder, appsNamespace="guard-apps") as installation:
        yield installation
    kubernetes.kubectl("label", "nodes", "--all", f"{ZONE}-")


def test_guard_drains_lone_pods_with_an_endpoint_at_every_moment_and_fails_no_request(shop):
    # The sleep is long enough for the test's own stand-in for kube-proxy, on a very busy machine.
    pods = {"plain": server(), "sleepy": server(pre_stop=5), "budgeted": server(pre_stop=5)}
    workloads = [deployment(name, pod=pod) for name, pod in pods.items()]
    shop.apply_on("node-1", *workloads, *map(service, pods), budget("budgeted", minAvailable=1))
    shop.wait_until_available(**dict.fromkeys(pods, 1))
    with contextlib.ExitStack() as watching:
        histories = {name: watching.enter_context(shop.history(name)) for name in pods}
        shop.until(lambda: all(history.published for history in histories.values()))
        answers = [watching.enter_context(traffic(histories[n])) for n in ("sleepy", "budgeted")]
        shop.kubectl("drain", "node-1", "--timeout=3m")
        shop.wait_until_settled(**dict.fromkeys(pods, 1))

    for history in histories.values():
        assert min(history.endpoints[history.endpoints.index(1) :]) == 1
        assert (min(history.serving), len(history.pods)) == (1, 2)
    assert [set(each) for each in answers] == [{"hello"}, {"hello"}]
    shop.until(lambda: "Evicted" in shop.kubectl("describe", "deployment/plain"))
    story = shop.kubectl("describe", "deployment/plain")
    assert story.index("EvictionRequested") < story.index("Held") < story.index("Evicted")
    assert shop.kubectl("get", "deployments", "-ojsonpath={..metadata.generation}") == "1 1 1"


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


def available_after(deleted, others, min_uptime):
    metadata = deleted["metadata"]
    when = seconds(metadata["deletionTimestamp"]) - metadata["deletionGracePeriodSeconds"]
    ready = (c for pod in filter(is_serving, others) for c in pod["status"]["conditions"])
    times = [seconds(c["lastTransitionTime"]) for c in ready if c["type"] == "Ready"]
    return sum(when - time >= min_uptime for time in times)


def test_guard_keeps_nine_of_ten_available_through_a_rollout_and_a_drain(shop):
    web = deployment(replicas=10, sla="{percentage: 90, min_uptime: 4s}", pod=sleeper())
    shop.apply(web, budget(minAvailable=9))
    shop.wait_until_available(web=10)
    with shop.history("web") as history:
        web["spec"]["template"]["metadata"]["labels"]["version"] = "2"
        shop.apply(web)
        assert "evicting pod" in shop.kubectl("drain", "node-1", "--timeout=4m")
        shop.kubectl("rollout", "status", "deployment/web", "--timeout=4m")
        shop.wait_until_settled(web=10)

    assert len(history.deletions) >= 10
    assert min(available_after(*deletion, min_uptime=4) for deletion in history.deletions) >= 9
    assert min(history.serving) >= 9
    assert {pod["metadata"]["labels"]["version"] for pod in shop.pods()} == {"2"}
    assert "node-1" not in {pod["spec"]["nodeName"] for pod in shop.pods()}


def test_guard_takes_a_stateful_set_zone_by_zone(shop):
    alike = {"labelSelector": {"matchLabels": {"app": "db"}}, "whenUnsatisfiable": "DoNotSchedule"}
    pod = sleeper() | {"topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": ZONE, **alike}]}
    sla = "{one_at_a_time: zone}"
    shop.apply(stateful_set(replicas=6, sla=sla, pod=pod, podManagementPolicy="Parallel"))
    shop.wait_until_available(db=6)
    nodes = {pod["metadata"]["name"]: pod["spec"]["nodeName"] for pod in shop.pods()}
    with shop.history("db") as history:
        shop.freeze(True)  # So that all six have been asked for before the first goes.
        for pod in shop.pods():
            shop.ask_to_evict(pod)
        shop.until(lambda: len(shop.status("db").moves) == 6)
        shop.freeze(False)
        shop.until(lambda: len(history.deletions) == 6)
        shop.wait_until_settled(db=6)

    for deleted, others in history.deletions:
        down = nodes.keys() - {pod["metadata"]["name"] for pod in others if is_serving(pod)}
        assert {nodes[name] for name in down} == {deleted["spec"]["nodeName"]}
    assert min(history.serving) == 4


@contextlib.contextmanager
def coordinator(answers, questions):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            questions.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"drain": answers[-1]}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}/"
        finally:
            listener.shutdown()


def test_guard_holds_a_stateful_sets_rollout_while_its_coordinator_says_no(shop):
    answers, questions = [False], []
    with coordinator(answers, questions) as url:
        sla = json.dumps({"coordinator": {"url": url, "retry_after": "200ms"}})
        db = stateful_set(replicas=2, sla=sla, pod=sleeper(), podManagementPolicy="Parallel")
        shop.apply(db)
        shop.wait_until_available(db=2)
        with shop.history("db") as history:
            db["spec"]["template"]["metadata"]["labels"]["version"] = "2"
            shop.apply(db)
            shop.ask_to_evict(shop.pods()[0])
            shop.until(lambda: len(questions) >= 6 and len(shop.status("db").moves) == 2)
            shop.until(lambda: "the coordinator of shop.db" in shop.ask_to_evict(shop.pods()[0]))
            assert not history.deletions
            answers.append(True)
            shop.until(lambda: len(history.deletions) == 2)
            shop.wait_until_settled(db=2)
    assert {pod["metadata"]["labels"]["version"] for pod in shop.pods()} == {"2"}


def test_guard_leaves_no_stray_after_scaling_or_an_apply_in_mid_move(shop):
    pod = shop.begin_a_move()
    shop.says("web", "a replacement for")
    for command in (["guard"], ["status"], ["status", "shop.web"], ["explain", "shop.web"]):
        assert "so shop.web has 1 available for a size of 1" in shop.run(*command)
    [move] = shop.installation.json("guard")[0]["moves"]
    assert (move["host"], move["stage"]) == (pod["spec"]["nodeName"], "STAGE_REPLACING")
    shop.until(lambda: "guard.replacing" in shop.run("events", "shop.web"))
    shop.apply(deployment(replicas=3, pod=sleeper(is_gated=True)))
    shop.until(lambda: len(shop.pods()) == 4)
    shop.apply(deployment(replicas=2, pod=sleeper(is_gated=True)))
    shop.until(lambda: len(shop.pods()) == 3)
    assert names(shop.held()) == names([pod])
    shop.let_in("web", 3)
    shop.wait_until_settled(web=2)
    assert names([pod])[0] not in names(shop.pods())

    shop.freeze(True)
    shop.ask_to_evict(shop.pods()[0])
    shop.until(shop.held)
    for size in (1, 0):
        shop.kubectl("scale", "deployment/web", f"--replicas={size}")
        shop.until(lambda size=size: len(shop.pods()) == 2 * size)
    shop.wait_until_settled()


def test_guard_gives_the_pod_back_on_an_uncordon_and_when_the_label_goes(shop):
    pod = shop.begin_a_move()
    shop.kubectl("uncordon", pod["spec"]["nodeName"])
    shop.wait_until_settled(web=1)
    shop.ask_to_evict(pod)
    shop.until(shop.held)
    shop.label(False)
    shop.wait_until_settled(web=1)
    assert names(shop.pods()) == names([pod])
    shop.until(lambda: "annotations" not in shop.pods()[0]["metadata"])


def test_guard_leaves_no_stray_after_kill_9_of_each_service_at_each_step(shop):
    home, client = shop.installation.home, shop.installation.client

    def kill_each_service():
        for name in ("bounce", "sla", "cluster"):
            # The other two have no part in a move, so they may as well go with these.
            victims = {"sla": ["sla", "offers"], "bounce": ["bounce", "capacity"]}.get(name, [name])
            dead = {victim: home.running(victim).pid for victim in victims}
            for pid in dead.values():
                os.kill(pid, signal.SIGKILL)
            for victim, pid in dead.items():
                shop.until(lambda v=victim, pid=pid: (now := home.running(v)) and now.pid != pid)
            shop.until(lambda: all(client.health(each) == "serving" for each in SERVICES))

    # Until `idle` is let in, this budget refuses the last step.
    shop.apply(*(deployment(name, pod=sleeper(is_gated=True)) for name in ("web", "idle")))
    shop.apply(budget("both", ["web", "idle"], minAvailable=2))
    shop.let_in("web", 1)
    shop.wait_until_available(web=1)
    [pod] = shop.pods("web")
    with shop.history("web") as history:
        shop.freeze(True)
        os.kill(home.running("bounce").pid, signal.SIGSTOP)  # So that it dies with nothing held.
        shop.ask_to_evict(pod)
        shop.until(lambda: any(task.eviction_requested for task in client.tasks("shop.web")))
        kill_each_service()
        shop.says("web", "a replacement for")
        shop.until(shop.held)
        kill_each_service()
        shop.let_in("web", 2)
        shop.says("web", "froze all removals")
        kill_each_service()
        shop.freeze(False)
        shop.says("web", "is stopping: Cannot evict pod")
        kill_each_service()
        assert not history.deletions
        shop.let_in("idle", 1)
        shop.wait_until_settled(web=1, idle=1)
    assert (min(history.serving), len(history.pods), len(history.deletions)) == (1, 2, 1)
    assert names(shop.pods("web")) != names([pod])


def test_guard_shares_a_budget_with_our_own_app_in_our_own_drain(shop):
    shop.apply_on("node-1", deployment(pod=sleeper()), stateful_set(replicas=1, pod=sleeper()))
    shop.wait_until_available(web=1, db=1)
    app = {"name": "own", "image": IMAGE, "command": "exec sleep 600", "kill_grace": "1s"}
    shared = {"budget": "all", "apps": ["own", "shop.db"], "max_unavailable": 1}
    nowhere = {"constraints": [["hostname", "IS", "nowhere"]]}
    shop.run("apply", shop.installation.write("own.json", [shared, app | nowhere]))
    with shop.history("web") as history:
        assert "cannot finish" in shop.run("drain", "node-1", "--dry-run", status=1)
        shop.run("drain", "node-1")
        shop.says("db", "budget all allows 1 unavailable, and 1 of own already is")
        elsewhere = {"constraints": [["hostname", "IS", "node-2"]]}
        shop.run("apply", shop.installation.write("own.json", app | elsewhere))
        shop.run("drain", "node-1", "--wait", "--timeout", "3m")
        shop.wait_until_settled(web=1, db=1)
    assert min(history.serving) == 1
    assert "node-1" not in {pod["spec"]["nodeName"] for pod in shop.pods()}
    shop.run("undrain", "node-1")
    shop.installation.client.bounce.DeleteApp(api.DeleteAppRequest(name="own"))
    shop.until(lambda: not shop.installation.client.tasks("own"))


def test_guard_check_reads_a_cluster_and_counts_budgets_as_kubernetes_does(shop):
    limits = {
        "a": {"minAvailable": "34%"},
        "b": {"minAvailable": "51%"},
        "c": {"maxUnavailable": "1%"},
        "d": {"maxUnavailable": 0},
        "e": {},
    }
    shop.apply(*(deployment(name, 2, pod=sleeper()) for name in limits))
    shop.apply(*(budget(name, **limit) for name, limit in limits.items()))
    shop.wait_until_available(**dict.fromkeys(limits, 2))
    kubeconfig = str(shop.kubernetes.kubeconfig)
    checked = shop.installation.json("guard", "check", "--kubeconfig", kubeconfig)
    floors = {each["name"]: each["floor"] for each in checked if each["namespace"] == NAMESPACE}
    assert floors == {name: shop.status(name).floor for name in limits}

    def floors_by_kubernetes():
        budgets = json.loads(shop.kubectl("get", "pdb", "-ojson"))["items"]
        return {b["metadata"]["name"]: 2 - b["status"]["disruptionsAllowed"] for b in budgets}

    assert floors == {"a": 1, "b": 2, "c": 1, "d": 2, "e": 2}
    shop.until(lambda: floors_by_kubernetes() == floors)
