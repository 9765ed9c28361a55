"""Canaries on real processes, judged by real HAProxy and by real Prometheus."""

import contextlib
import http.client
import http.server
import json
import subprocess
import sys
import threading

import prometheus_client
import pytest

from changeover import api
from tests.canaries import flaky_app
from tests.end_to_end.deployment import Deployment, free_port, require, until
from tests.end_to_end.haproxy import explanation, running

STEPS = [{"instances": 1, "hold": "1s"}, {"instances": "50%", "hold": "0s"}]


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("canaries")) as deployment:
        yield deployment


def app(deployment, build, fails_every, canary, **more):
    fields = {
        "name": "web",
        "instances": 2,
        "args": [sys.executable, "-I", "-S", flaky_app.__file__],
        "env": {"BUILD": build, "FAILS_EVERY": fails_every},
        "health_check": {"http": "/health", "timeout": "30s"},
        "canary": {"steps": STEPS, "interval": "500ms", **canary},
    }
    return deployment.write("web.json", fields | more)


@contextlib.contextmanager
def load(ports):
    """Calls each port in turn, and serves what it saw as metrics. Yields the port of those."""
    registry, done = prometheus_client.CollectorRegistry(), threading.Event()
    answers = prometheus_client.Counter("answers", "", ["version", "code"], registry=registry)

    def call():
        for _ in range(50_000):
            if done.wait(0.01):
                return
            for port in ports():
                connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
                errors = (OSError, http.client.HTTPException)
                with contextlib.suppress(*errors), contextlib.closing(connection):
                    connection.request("GET", "/")
                    response = connection.getresponse()
                    answers.labels(response.read().decode(), response.status).inc()

    server, _ = prometheus_client.start_http_server(0, "127.0.0.1", registry)
    (caller := threading.Thread(target=call)).start()
    try:
        yield server.server_port
    finally:
        done.set()
        caller.join()
        server.shutdown()
        server.server_close()


@contextlib.contextmanager
def prometheus(folder, port, target):
    job = {"job_name": "load", "static_configs": [{"targets": [f"127.0.0.1:{target}"]}]}
    config = {"global": {"scrape_interval": "250ms"}, "scrape_configs": [job]}
    (folder / "prometheus.yml").write_text(json.dumps(config))
    command = [require("prometheus"), f"--web.listen-address=127.0.0.1:{port}", "--log.level=error"]
    command += [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    with subprocess.Popen(command) as process:
        try:
            yield
        finally:
            process.kill()


def assert_caught_at_the_first_step(deployment, file):
    said = deployment.run("apply", file, "--wait", status=1)
    assert "failed canary step 1 of 2: the canary failed" in said
    assert "and the stable version" in said
    assert "was rolled back" in deployment.run("wait", "web", status=1)
    assert "step 1 of 2" in deployment.run("history", "web")
    until(lambda: "ChangeoverDeployFailed" in json.dumps(deployment.json("alerts")))
    assert "--allow-rolled-back" in deployment.run("apply", file, status=1)


def test_haproxy_catches_a_bad_version_and_passes_a_good_one_through_reloads(deployment):
    with running(deployment) as haproxy, load(lambda: [haproxy.port] * 3):
        drain = {"method": "haproxy", "haproxy": {"sockets": [str(haproxy.folder / "master")]}}
        drain["haproxy"]["server_file"] = str(haproxy.config)

        def file(build, fails_every):
            canary = {"compare_errors": {"haproxy": True}}
            return app(deployment, build, fails_every, canary, drain=drain)

        def counted():
            web = deployment.client.bounce.GetApp(api.GetAppRequest(name="web")).app
            return web.rollout.canary.errors.canary_requests or web.rollout.canary.passed

        deployment.run("apply", file("old", 50), "--wait")
        assert_caught_at_the_first_step(deployment, file("bad", 5))
        deployment.run("apply", file("good", 50))
        until(counted)
        haproxy.reload()
        haproxy.ask(b"clear counters all\n")
        deployment.run("wait", "web")
        assert "passed canary step 2 of 2; the canary failed" in deployment.run("events", "web")


def test_prometheus_does_too_and_while_it_is_down_nothing_passes(deployment, tmp_path):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    counters = {
        "url": url,
        "requests": 'sum(answers_total{version="$version"})',
        "errors": 'sum(answers_total{version="$version", code=~"5.."})',
    }

    def file(build, fails_every, query='count(answers_total{version=~"$canary_version"})'):
        checks = [{"prometheus": {"url": url, "query": query}, "min": 1}]
        canary = {"compare_errors": {"prometheus": counters}, "checks": checks}
        return app(deployment, build, fails_every, canary)

    def ports():
        with contextlib.closing(deployment.client.endpoints("web")) as updates:
            return [endpoint.ports[0] for endpoint in next(updates)] * 3

    deployment.run("apply", file("old", 50), "--wait")
    with load(ports) as metrics:
        deployment.run("apply", file("good", 50))
        until(lambda: "check 1: Prometheus cannot be reached" in explanation(deployment))
        with prometheus(tmp_path, port, metrics):
            deployment.run("wait", "web")
            assert_caught_at_the_first_step(deployment, file("bad", 5))
            for query, says in (
                ("no_such_metric", "the query has no data"),
                ("0 / 0", "the query gave NaN"),
                ("sum(", "Prometheus refused the query"),
            ):
                deployment.run("apply", file("doubtful", 50, query))
                until(lambda says=says: f"check 1: {says}" in explanation(deployment))
                assert "canary step 1 of 2" in explanation(deployment)
            said = deployment.run("apply", file("doubtful", 50, "vector(0)"), "--wait", status=1)
            assert "check 1: 0 is below 1 (3 of 3 looks in a row)" in said
    deployment.run("delete", "web", "--wait")


def test_a_judge_is_asked_over_http_and_a_manual_hold_waits_for_promote(deployment):
    asked = []

    class Judge(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"verdict": "pass", "message": "all is well"}')

    with http.server.HTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        checks = [{"http": f"http://127.0.0.1:{server.server_port}/verdict"}]
        canary = {"steps": [{"instances": 1, "hold": "manual"}], "checks": checks}
        deployment.run("apply", app(deployment, "one", 50, canary), "--wait")
        file = app(deployment, "two", 50, canary)
        assert "canary step 1 holds at 1 task" in deployment.run("plan", file)
        deployment.run("apply", file)
        until(lambda: "the judge says pass: all is well" in explanation(deployment))
        assert "until `changeover promote web`" in deployment.run("status", "web")
        assert "timed out" in deployment.run("wait", "web", "--timeout", "1s", status=1)
        assert deployment.json("promote", "web", "--wait")["version"] == asked[0]["canary_version"]
        server.shutdown()


def test_one_off_tasks_pass_on_their_logs_and_exit_statuses(deployment):
    def file(greeting, command):
        return deployment.web(greeting, "shop", before_rollout={"command": command})

    deployment.run("apply", file("v1", 'echo "migrated $GREETING" >> "$JOURNAL"'), "--wait")
    assert deployment.journal.read_text().startswith("migrated v1\n")
    said = deployment.run(
        "apply", file("v2", "seq 5000; echo no table; exit 3"), "--wait", status=1
    )
    assert "exited with status 3; its log ends:\n  4992\n" in said
    assert said.endswith("  5000\n  no table\n")

    assert deployment.run("run", "shop", "--", "printf", "%s|", "a b", "$HOME") == "a b|$HOME|\n"
    assert deployment.run("run", "shop", "--", "printenv", "GREETING") == "v1\n"
    version = deployment.client.bounce.GetApp(api.GetAppRequest(name="shop")).app.version
    assert deployment.run("run", "shop", "--", "printenv", "CHANGEOVER_VERSION") == f"{version}\n"
    assert len(deployment.run("run", "shop", "--", "seq", "300000").split()) == 300_000
    deployment.run("run", "shop", "--", "sh", "-c", "exit 7", status=7)
    deployment.run("run", "shop", "--", "sh", "-c", "kill -9 $$", status=137)
    slow = ("run", "shop", "--kill-after", "1s", "--", "sleep", "600")
    assert "timed out after 1s" in deployment.run(*slow, status=1)

    deployment.run("apply", file("v3", "exec sleep 600"))
    until(lambda: "before_rollout  running" in deployment.run("one-offs", "--app", "shop"))
    deployment.run("one-offs", "cancel", deployment.json("one-offs")[-1]["id"])
    assert "was cancelled by" in deployment.run("wait", "shop", status=1)
