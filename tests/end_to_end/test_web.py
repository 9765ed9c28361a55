"""The page's server, as a browser meets it: who gets in, what is shared, and what is refused."""

import contextlib
import json
import re
import socket
import ssl
import subprocess
import urllib.request

import pytest

from changeover import api
from changeover.cli import main
from changeover.web.listener import listen
from tests.end_to_end.certificates import Authority
from tests.end_to_end.deployment import BIN, Deployment, until
from tests.end_to_end.viewer import Viewer
from tests.simulation.world import app_spec


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("web"), "--driver", "sim") as started:
        started.client.wait_for_app(started.client.apply(app_spec(env={"PASSWORD": "hunter2"})))
        yield started


@pytest.fixture
def viewer(deployment):
    return Viewer(deployment.page).sign_in(deployment.token)


def status_of(response):
    with response:
        return response.status


def signed_in_as(deployment, name):
    request = api.IssueTokenRequest(name=name, role=api.ROLE_READ_ONLY)
    return Viewer(deployment.page).sign_in(deployment.client.access.IssueToken(request).secret)


@contextlib.contextmanager
def web_command(deployment, *arguments):
    command = [BIN / "changeover", "web", "--listen", "127.0.0.1:0", *arguments]
    with subprocess.Popen(
        command, env=deployment.environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()
    assert process.returncode == 0


def test_the_page_comes_with_a_strict_policy_and_its_cookie_is_kept_from_scripts(viewer):
    with viewer.request("GET", "/") as response:
        policy = response.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    assert {"HttpOnly", "SameSite=Strict"} <= set(viewer.cookie.split("; "))
    assert status_of(viewer.request("GET", "/../server.py")) == 404


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "elsewhere.example", "Origin": "http://elsewhere.example"}, 421),
        ({"Origin": "http://elsewhere.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": None}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Content-Type": "text/plain"}, 403),
        ({"Cookie": None}, 401),
        ({"Changeover-Session-Key": None}, 401),
        ({"Changeover-Session-Key": "é"}, 401),
    ],
)
def test_only_the_page_itself_can_use_a_session(viewer, headers, status):
    assert status_of(viewer.post("call/PlanDrain", {"hosts": ["host-1"]}, headers)) == status


@pytest.mark.parametrize(
    ("path", "fields", "status"),
    [
        ("sign-in", {"token": "wrong"}, 401),
        ("sign-in", {"token": "two\nlines"}, 400),
        ("sign-in", [], 400),
        ("watch", {"topics": ["nothing"]}, 400),
        ("watch", {"topics": ["tasks/\ud800"]}, 400),
        ("watch", {"topics": "apps"}, 400),
        ("call/DrainHosts", {"hosts": 7}, 400),
        ("call/DrainHosts", {"hosts": ["nowhere"]}, 404),
        ("call/ApplyApp", {}, 404),
    ],
)
def test_bad_input_gets_a_message(viewer, path, fields, status):
    with viewer.post(path, fields) as response:
        assert (response.status, bool(json.load(response)["message"])) == (status, True)


def test_no_secret_reaches_the_browser_even_with_the_admins_token(deployment, viewer):
    for topic in ("apps", "history/web", "tasks/web", "events/web", "timeline/web"):
        news = viewer.first(topic)
        assert news["rows"]
        assert "hunter2" not in json.dumps(news)
    with viewer.post("call/SteerRollout", {"name": "web", "action": "ACTION_PULSE"}) as response:
        assert (response.status, json.load(response)) == (200, {})


def test_viewers_share_one_watch_which_outlasts_the_token_that_opened_it(deployment):
    def ended_watches():
        with urllib.request.urlopen(f"http://{deployment.home.running('bounce').metrics}") as reply:
            metrics = reply.read().decode()
        found = re.findall(r'_total{code="UNAUTHENTICATED",method="WatchDrains"} (\d+)', metrics)
        return sum(map(int, found))

    names = ["first", "second", "third"]
    streams = [signed_in_as(deployment, name).watch("drains") for name in names]
    for stream in streams:
        assert any(json.loads(line)["news"] for line in stream)
    for name in names[1::-1]:  # Had each a watch of its own, both would be cut off.
        deployment.client.access.RevokeToken(api.RevokeTokenRequest(name=name))
        list(streams[names.index(name)])
    assert until(ended_watches) == 1

    deployment.client.bounce.DrainHosts(api.DrainHostsRequest(hosts=["host-4"]))
    assert any(b"host-4" in line for line in streams[2])


def test_signing_out_ends_the_session_on_the_server(viewer):
    assert status_of(viewer.post("sign-out", {})) == 200
    assert status_of(viewer.post("watch", {"topics": ["apps"]})) == 401


def test_the_web_command_serves_over_tls_and_under_other_names(deployment, tmp_path):
    files = Authority(tmp_path, "ca").issue("page")
    arguments = [
        "--https-certificate-file",
        files.certificate_file,
        "--https-key-file",
        files.key_file,
    ]
    arguments += ["--host-name", "127.0.0.1", "--host-name", "Ops.example"]
    with web_command(deployment, *arguments) as url:
        tls = ssl.create_default_context(cafile=files.ca_file)
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        viewer = Viewer(url, tls).sign_in(deployment.token)
        assert "Secure" in viewer.cookie.split("; ")
        assert list(viewer.first("apps")["rows"]) == ["web"]
        assert status_of(viewer.request("GET", "/", headers={"Host": "ops.example"})) == 200


def test_the_web_command_refuses_plaintext_beyond_loopback(deployment, monkeypatch, capsys):
    # It is stopped before it opens any socket, whatever the guard does.
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it would listen"))
    monkeypatch.setenv("CHANGEOVER_HOME", str(deployment.home.path))
    assert main.run(["web", "--listen", "0.0.0.0:0"]) == 1
    assert "beyond loopback" in capsys.readouterr().err


def test_the_web_command_refuses_a_port_in_use(deployment):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert "cannot listen" in deployment.run("web", "--listen", address, status=1)
        with (listener := listen(address, or_any_port=True)).socket:
            assert address not in listener.url
