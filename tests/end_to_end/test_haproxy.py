"""Bounces and drains behind real HAProxy, whose frontend has the backend's name."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from changeover import api
from tests.end_to_end.deployment import Deployment, until
from tests.end_to_end.haproxy import app, explanation, running, signalled, steady_load
from tests.simulation.world import read


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("haproxy")) as deployment:
        yield deployment


@pytest.fixture
def haproxy(deployment):
    with running(deployment) as haproxy:
        yield haproxy


def test_a_bounce_and_a_host_drain_fail_no_request(deployment, haproxy):
    deployment.run("apply", app(deployment, haproxy, "v1", 4, through="admin"), "--wait")
    with steady_load(haproxy) as answers:
        deployment.run("apply", app(deployment, haproxy, "v2", 4, through="admin"), "--wait")
        deployment.run("drain", "host-1", "--wait")
    deployment.run("undrain", "host-1")
    assert set(answers) == {"v1", "v2"}


def test_traffic_leaves_before_the_stop_signal(deployment, haproxy):
    """After https://github.com/kubernetes/kubernetes/issues/89263."""
    deployment.run("apply", app(deployment, haproxy, "v1"), "--wait")
    old = {task.id for task in deployment.client.tasks("web")}
    with ThreadPoolExecutor(1) as threads, steady_load(haproxy) as answers:
        try:
            long_request = threads.submit(haproxy.get, "/hold")
            [marker] = until(lambda: list(haproxy.folder.glob("holding.*")))
            busy = marker.name.removeprefix("holding.")
            haproxy.applies_changes.clear()
            deployment.run("apply", app(deployment, haproxy, "v2"))
            until(lambda: "no answer within 5s" in explanation(deployment))
            assert haproxy.changes
            assert not signalled(deployment, old)

            haproxy.applies_changes.set()
            until(
                lambda: (
                    signalled(deployment, old) and "it has 1 connection" in explanation(deployment)
                )
            )
            assert signalled(deployment, old) == old - {busy}
        finally:
            (haproxy.folder / "release").touch()
        assert long_request.result() == "v1"
        deployment.run("apply", app(deployment, haproxy, "v2"), "--wait")
    assert set(answers) == {"v1", "v2"}


def test_nothing_that_a_refusing_balancer_still_routes_to_is_stopped(deployment, haproxy):
    deployment.run("apply", app(deployment, haproxy, "v1", 3), "--wait")
    old = {task.id for task in deployment.client.tasks("web")}
    with steady_load(haproxy) as answers:
        haproxy.refuses = True
        deployment.run("apply", app(deployment, haproxy, "v2"))
        until(
            lambda: (
                len(haproxy.changes) > 5 and "`add server` was refused" in explanation(deployment)
            )
        )
        until(lambda: "`set server` was refused: Permission denied" in explanation(deployment))
        assert not signalled(deployment, old)

        haproxy.refuses = False
        deployment.run("apply", app(deployment, haproxy, "v2"), "--wait")
    assert set(answers) <= {"v1", "v2"}
    assert haproxy.get() == "v2"


def test_the_backend_is_repaired_after_a_restart_and_an_operators_drain_is_kept(
    deployment, haproxy
):
    deployment.run("apply", app(deployment, haproxy, "v1"), "--wait")
    first, second = (task.id for task in deployment.client.tasks("web"))
    haproxy.stop()
    until(lambda: "has not admitted 2 tasks" in explanation(deployment))
    haproxy.start()
    until(lambda: "waiting for nothing" in explanation(deployment))
    assert haproxy.get() == "v1"

    haproxy.ask(f"set server web/{first} state drain\n".encode())
    until(lambda: "it is DRAIN" in explanation(deployment))
    assert (haproxy.servers()[first], haproxy.servers()[second][:2]) == ("DRAIN", "UP")


def test_a_client_that_sticks_to_a_task_has_left_it_before_it_is_stopped(deployment):
    with running(deployment, "stick-table type ip size 1k", "stick on src") as haproxy:
        deployment.run("apply", app(deployment, haproxy, "v1"), "--wait")
        with steady_load(haproxy) as answers:
            slowly = app(deployment, haproxy, "v2", drain={"delay": "1h"})
            deployment.run("apply", slowly)
            until(lambda: list(haproxy.servers().values()).count("DRAIN") == 2)
            until(lambda: "clients that stick to it may use it until" in explanation(deployment))
            assert haproxy.get() == "v1"
            deployment.run("apply", app(deployment, haproxy, "v2"), "--wait")
        assert set(answers) <= {"v1", "v2"}
        assert haproxy.get() == "v2"


def test_server_options_roll_out_and_back_with_their_version(deployment, haproxy):
    proxied = {"env": {"EXPECTS_PROXY": "1"}, "health_check": None}
    deployment.run("apply", app(deployment, haproxy, "v1"), "--wait")
    with steady_load(haproxy) as answers:
        mistyped = app(deployment, haproxy, "v2", haproxy_server_options="sned-proxy", **proxied)
        deployment.run("apply", mistyped)
        until(lambda: "`add server` was refused: unknown keyword" in explanation(deployment))
        options = "send-proxy port {port0} check-send-proxy"
        right = app(deployment, haproxy, "v2", haproxy_server_options=options, **proxied)
        deployment.run("apply", right, "--wait")
        assert haproxy.get() == "v2"
        deployment.run("rollback", "web", "--wait")
    assert set(answers) == {"v1", "v2"}
    assert haproxy.get() == "v1"


def test_servers_that_speak_tls_are_verified_and_outlast_a_reload(deployment, tmp_path):
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=web -keyout key -out ca.pem"
    subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
    authority, both = tmp_path / "ca.pem", tmp_path / "both.pem"
    both.write_text(authority.read_text() + (tmp_path / "key").read_text())
    verified = f"ssl verify required ca-file {authority}"

    def version(build):
        fields = {"env": {"CERTIFICATE": str(both)}, "haproxy_server_options": verified}
        fields["health_check"] = {"http": None, "tcp": True}
        return app(deployment, haproxy, build, through="master", in_file=True, **fields)

    # A server that is added at run time can use only the files that HAProxy has loaded.
    with running(deployment, f"default-server {verified}") as haproxy:
        deployment.run("apply", version("v1"), "--wait", "--timeout", "60s")
        with steady_load(haproxy) as answers:
            deployment.run("apply", version("v2"), "--wait", "--timeout", "60s")
        assert set(answers) <= {"v1", "v2"}
        haproxy.reload()
        assert haproxy.get() == "v2"


def test_a_health_page_may_take_as_long_as_the_apps_own_check_allows(deployment):
    with running(deployment, "option httpchk GET /slower") as haproxy:
        deployment.run("apply", app(deployment, haproxy, "v1"), "--wait", "--timeout", "90s")
        assert haproxy.get() == "v1"


def test_balance_random_reaches_every_task(deployment):
    with running(deployment, "balance random") as haproxy:
        deployment.run("apply", app(deployment, haproxy, "v1", 5), "--wait")
        reached = {haproxy.get("/task") for _ in range(300)}
        assert reached == {task.id for task in deployment.client.tasks("web")}


def test_reloads_fail_no_request_with_changeover_running_or_stopped(deployment, haproxy):
    def reload_three_times():
        for _ in range(3):
            haproxy.reload()
            assert {haproxy.get() for _ in range(10)} <= {"v1", "v2"}

    def version(build):
        return app(deployment, haproxy, build, 3, through="master", in_file=True)

    deployment.run("apply", version("v1"), "--wait")
    old = {task.id for task in deployment.client.tasks("web")}
    with steady_load(haproxy) as answers:
        reload_three_times()
        deployment.run("apply", version("v2"))
        for moment in (
            lambda: not haproxy.servers().keys() <= {*old, "someone-elses"},
            lambda: any(task_id not in haproxy.config.read_text() for task_id in old),
            lambda: signalled(deployment, old),
        ):
            until(moment)
            haproxy.reload()
        deployment.run("apply", version("v2"), "--wait")
        deployment.client.close()
        deployment.up.terminate()  # Which leaves the tasks running.
        deployment.up.communicate()
        try:
            reload_three_times()
        finally:
            deployment.start()
    assert set(answers) == {"v1", "v2"}


def test_a_request_that_the_process_before_a_reload_still_has_holds_its_task(deployment, haproxy):
    deployment.run("apply", app(deployment, haproxy, "v1", through="master"), "--wait")
    old = {task.id for task in deployment.client.tasks("web")}
    with ThreadPoolExecutor(1) as threads:
        try:
            long_request = threads.submit(haproxy.get, "/hold")
            [marker] = until(lambda: list(haproxy.folder.glob("holding.*")))
            haproxy.reload()
            deployment.run("apply", app(deployment, haproxy, "v2", through="master"))
            until(lambda: signalled(deployment, old))
            until(lambda: "it has 1 connection" in explanation(deployment))
            assert signalled(deployment, old) == old - {marker.name.removeprefix("holding.")}
        finally:
            (haproxy.folder / "release").touch()
        assert long_request.result() == "v1"


def test_an_unready_task_gets_no_traffic_and_is_not_replaced(deployment, haproxy):
    check = {"command": 'test ! -e "$RELEASE.$CHANGEOVER_TASK_ID"', "interval": "100ms"}
    file = app(deployment, haproxy, "v1", in_file=True, readiness_checks=[check])
    deployment.run("apply", file, "--wait")
    busy, other = (task.id for task in deployment.client.tasks("web"))
    (haproxy.folder / f"release.{busy}").touch()
    until(lambda: haproxy.servers()[busy] == "MAINT")
    assert busy not in haproxy.config.read_text()
    assert {haproxy.get("/task") for _ in range(4)} == {other}
    (haproxy.folder / f"release.{busy}").unlink()
    until(lambda: haproxy.get("/task") == busy and busy in haproxy.config.read_text())
    assert {task.id for task in deployment.client.tasks("web")} == {busy, other}


def test_plan_names_what_would_keep_every_task_out(deployment, haproxy):
    def plan(**settings):
        settings = {"sockets": [str(haproxy.folder / "admin")], **settings}
        file = app(deployment, haproxy, "v1", drain={"haproxy": settings})
        spec = read(json.loads(Path(file).read_text()))
        forecast = deployment.client.bounce.PlanApp(api.PlanAppRequest(spec=spec)).forecast
        assert forecast.finishes == (not forecast.blockers)
        return " ".join(blocker.message for blocker in forecast.blockers)

    assert "it has no backend wbe; did you mean 'web'?" in plan(backend="wbe")
    assert "no such file or directory" in plan(sockets=[str(haproxy.folder / "none")])
    assert "needs `level admin`" in plan(sockets=[str(haproxy.folder / "user")])
    assert "needs the line `# changeover: servers of web`" in plan(server_file=__file__)
    assert not plan(sockets=[str(haproxy.folder / "master")], server_file=str(haproxy.config))
    assert haproxy.servers() == {"someone-elses": "MAINT"}
    deployment.run("apply", app(deployment, haproxy, "v1"), "--wait")
