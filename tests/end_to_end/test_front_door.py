"""One real deployment, behind mutual TLS and on a disk that is small enough to fill."""

import contextlib
import os
import shutil
import ssl
import subprocess
import time
from dataclasses import astuple, replace
from functools import partial

import pytest

from changeover import api
from changeover.cli.main import run
from changeover.client import Client, ServiceError, Tls
from changeover.internal.v1.config_pb2 import Config, ReplicaConfig
from changeover.runtime.config.home import SetupError
from changeover.runtime.config.tls import check_exposure
from changeover.runtime.wire import MAX_MESSAGE_BYTES
from tests.end_to_end.certificates import Authority
from tests.end_to_end.deployment import Deployment, require, until
from tests.end_to_end.restoring import restore_an_old_backup
from tests.end_to_end.viewer import Viewer


@contextlib.contextmanager
def small_disk(folder):
    """Says whether there is one: it takes root."""
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=24m,mode=700", "changeover-test", folder]
    is_mounted = subprocess.run(mount, capture_output=True).returncode == 0
    try:
        yield is_mounted
    finally:
        if is_mounted:
            subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("door")
    authority = Authority(folder, "ca")
    config = {"tls": {**vars(authority.issue("services")), "mutual": True}}
    with small_disk(folder / "home") as is_small, Deployment(folder, config=config) as started:
        started.authority, started.has_small_disk = authority, is_small
        started.run("apply", started.web("first", instances=2), "--wait")
        yield started


def test_the_page_asks_for_a_certificate_as_the_services_do(deployment):
    ours = deployment.authority.issue("viewer")
    tls = ssl.create_default_context(cafile=ours.ca_file)
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    with pytest.raises((ssl.SSLError, ConnectionError)):
        Viewer(deployment.page, tls).request("GET", "/")
    tls.load_cert_chain(ours.certificate_file, ours.key_file)
    assert "web" in Viewer(deployment.page, tls).sign_in(deployment.token).first("apps")["rows"]


def test_only_a_caller_with_a_certificate_from_the_authority_gets_in(deployment, tmp_path):
    ours, strangers = deployment.authority.issue("user"), Authority(tmp_path, "other").issue("user")
    for tls, health in (
        (ours, "serving"),
        (None, "unreachable"),
        (Tls(ours.ca_file), "unreachable"),
        (Tls(ours.ca_file, strangers.certificate_file, strangers.key_file), "unreachable"),
        (Tls(strangers.ca_file, ours.certificate_file, ours.key_file), "unreachable"),
    ):
        with Client(deployment.addresses, deployment.token, tls=tls) as client:
            assert client.health("bounce") == health
    grpcurl = [require("grpcurl"), "-cacert", ours.ca_file, "-cert", ours.certificate_file]
    grpcurl += ["-key", ours.key_file, deployment.addresses["cluster"], "list"]
    assert b"changeover.v1.AccessService" in subprocess.check_output(grpcurl)


def test_a_named_token_from_its_issue_to_its_revocation(deployment, tmp_path):
    tls = deployment.authority.issue("board")
    elsewhere = Deployment(tmp_path)
    elsewhere.environment |= {
        "CHANGEOVER_ADDRESS": deployment.addresses["cluster"],
        "CHANGEOVER_TOKEN": deployment.run("tokens", "issue", "board", "--role", "read-only"),
        "CHANGEOVER_TLS_CERTIFICATE_FILE": tls.certificate_file,
        "CHANGEOVER_TLS_KEY_FILE": tls.key_file,
    }
    trust = ("--tls-ca-file", tls.ca_file)
    assert "needs the role admin or operator" in elsewhere.run("delete", "web", *trust, status=1)
    assert "audit.denied DeleteApp needs" in deployment.run("events", "--audit")
    deployment.run("tokens", "revoke", "board")
    assert "revoked" in elsewhere.run("hosts", *trust, status=1)


def test_a_request_past_the_size_limit_is_refused(deployment):
    with pytest.raises(ServiceError, match="larger than max") as caught:
        deployment.client.bounce.GetApp(api.GetAppRequest(name="x" * MAX_MESSAGE_BYTES))
    assert caught.value.reason == "RESOURCE_EXHAUSTED"


def test_a_full_disk_refuses_writes_kills_nothing_and_recovers_by_itself(deployment):
    if not deployment.has_small_disk:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("a tmpfs cannot be mounted")
    client, began = deployment.client, time.time_ns()
    deployment.run("freeze")
    for task in client.tasks():
        client.bounce.ReplaceTask(api.ReplaceTaskRequest(task_id=task.id))
    until(lambda: len(client.sla.ListPermits(api.ListPermitsRequest()).permits) == 2)
    processes = [deployment.home.running(name).pid for name in client.addresses]

    filler = deployment.home.path / "filler"
    with pytest.raises(OSError, match="No space left"):
        filler.write_bytes(bytes(25 * 2**20))
    with Client(deployment.addresses, deployment.token, tls=deployment.tls, retry_for=0) as hasty:
        # The write that meets the fault takes effect in memory. So unless another met it first, the
        # gate now grants kills that it cannot store.
        for _ in range(2):
            with pytest.raises(ServiceError, match="disk is full"):
                hasty.sla.SetFreeze(api.SetFreezeRequest(frozen=False))
        if not hasty.sla.GetFreeze(api.GetFreezeRequest()).HasField("freeze"):
            permits = partial(hasty.sla.ListPermits, api.ListPermitsRequest())
            until(lambda: any(each.state == each.STATE_GRANTED for each in permits().permits))
        for instances in (2, 0):
            with pytest.raises(ServiceError, match="disk is full"):
                hasty.bounce.ScaleApp(api.ScaleAppRequest(name="web", instances=instances))
        assert not any(task.HasField("withdrawal") for task in hasty.tasks())
    assert not deployment.journal_entries("stopping")

    filler.unlink()
    deployment.run("unfreeze")
    client.wait_for_app(client.bounce.GetApp(api.GetAppRequest(name="web")).app, timeout=90)
    assert len(deployment.journal_entries("stopping")) == len(client.tasks()) == 2
    assert deployment.lowest_serving(began) == 2
    assert [deployment.home.running(name).pid for name in client.addresses] == processes


def test_a_backup_is_restored_over_lost_state_around_tasks_that_it_never_knew(deployment):
    def stop():
        deployment.client.close()
        deployment.up.terminate()
        deployment.up.communicate()

    state = deployment.home.path / "state"
    restore_an_old_backup(deployment, stop, lambda: shutil.rmtree(state), deployment.start)


@pytest.mark.parametrize("field", ["listen", "metrics"])
@pytest.mark.parametrize("command", ["up", "serve sla"])
@pytest.mark.parametrize("address", ["0.0.0.0:1", "[::]:1", "192.0.2.1:1", "localhost.example:1"])
def test_listening_beyond_loopback_without_tls_takes_a_flag(
    command, field, address, tmp_path, monkeypatch, capsys
):
    def would_listen(*_):
        raise OSError("it would have listened")

    # Both commands are stopped before they open any socket, whatever the guard does.
    monkeypatch.setattr("changeover.cli.supervisor._can_listen", would_listen)
    monkeypatch.setattr("changeover.cli.supervisor.assign_ports", lambda *_: None)
    monkeypatch.setattr("changeover.runtime.serving.server._serve", would_listen)
    monkeypatch.setattr("changeover.runtime.serving.server._configure_log", lambda: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setenv("CHANGEOVER_HOME", str(tmp_path))
    config = Deployment(tmp_path).write("config.json", {"services": {"sla": {field: address}}})
    arguments = [*command.split(), "--config", config]

    assert run(arguments) == 1
    assert f"{address} is beyond loopback" in capsys.readouterr().err
    run([*arguments, "--allow-plaintext"])
    assert "it would have listened" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        (lambda ours, _: ours.issue("a", address="127.0.0.2"), "not valid for '127.0.0.1'"),
        (lambda ours, _: ours.issue("a", days=-1), "has expired"),
        (lambda ours, other: Tls(ours.file, *astuple(other.issue("a"))[1:]), "issuer"),
        (lambda ours, _: replace(ours.issue("a"), key_file=ours.issue("b").key_file), "and its"),
    ],
)
def test_a_certificate_that_peers_would_refuse_is_refused_at_the_start(flaw, message, tmp_path):
    config = Config(tls=vars(flaw(Authority(tmp_path, "ours"), Authority(tmp_path, "other"))))
    with pytest.raises(SetupError, match=message):
        check_exposure(config, ReplicaConfig(address="127.0.0.1:1"), allow_plaintext=False)
