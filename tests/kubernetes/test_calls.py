"""Credentials, throttling and logs, over real HTTP."""

import asyncio
import contextlib
import json
import ssl
import sys
from functools import partial

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from changeover.cluster.drivers.kubernetes.api_client import ApiClient, ApiError
from changeover.cluster.drivers.kubernetes.credentials import CredentialsError, load_credentials
from changeover.cluster.drivers.kubernetes.logs import read_log
from changeover.internal.v1.kubernetes_pb2 import KubernetesConfig

pytestmark = pytest.mark.real_time


def kubeconfig(folder, user, url="http://127.0.0.1:1"):
    config = {
        "current-context": "a",
        "clusters": [{"name": "a", "cluster": {"server": url}}],
        "users": [{"name": "a", "user": user}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    return KubernetesConfig(kubeconfig_file=str(folder / "kubeconfig"))


@contextlib.asynccontextmanager
async def serving(folder, answer, user=None):
    async def handle(request):
        return answer(request)

    async with RawTestServer(handle) as stand_in:
        config = kubeconfig(folder, user or {"token": "t"}, str(stand_in.make_url("")))
        async with ApiClient(partial(load_credentials, config)) as server:
            yield server


async def test_a_rotated_token_is_read_again(tmp_path):
    def answer(request):
        (tmp_path / "token").write_text("new\n")
        is_current = request.headers["Authorization"] == "Bearer new"
        return web.json_response({"ok": is_current}, status=200 if is_current else 401)

    (tmp_path / "token").write_text("old\n")
    async with serving(tmp_path, answer, {"tokenFile": "token"}) as server:
        assert await server.call("GET", "/") == {"ok": True}


async def test_a_plugin_supplies_the_token(tmp_path):
    script = "import json, os; print(json.dumps({'status': {'token': os.environ['WHO']}}))"
    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": sys.executable,
        "args": ["-c", script],
        "env": [{"name": "WHO", "value": "me"}],
    }
    credentials = await load_credentials(kubeconfig(tmp_path, {"exec": plugin}))
    assert credentials.headers == {"Authorization": "Bearer me"}


@pytest.mark.parametrize("key", ["as", "as-groups"])
async def test_impersonation_is_refused_rather_than_dropped(key, tmp_path):
    with pytest.raises(CredentialsError, match=f"`{key}` is not supported"):
        await load_credentials(kubeconfig(tmp_path, {"token": "t", key: "less-mighty"}))


async def test_an_older_authority_is_trusted_where_python_is_strict(tmp_path, monkeypatch):
    strict = ssl.create_default_context()
    strict.verify_flags |= ssl.VERIFY_X509_STRICT  # The default from Python 3.13 on.
    monkeypatch.setattr(f"{load_credentials.__module__}.verify_cluster", lambda *_: strict)
    tls = (await load_credentials(kubeconfig(tmp_path, {"token": "t"}))).tls
    assert not tls.verify_flags & ssl.VERIFY_X509_STRICT
    assert (tls.verify_mode, tls.check_hostname) == (ssl.CERT_REQUIRED, True)


async def test_a_broken_kubeconfig_is_reported_without_its_secrets(tmp_path):
    config = kubeconfig(tmp_path, {})
    (tmp_path / "kubeconfig").write_text("users: [{token: sesame")
    with pytest.raises(CredentialsError, match="cannot be read") as raised:
        await load_credentials(config)
    assert "sesame" not in str(raised.value)


async def test_being_throttled_holds_back_the_next_call_but_a_refused_eviction_does_not(tmp_path):
    arrivals, clock = [], asyncio.get_running_loop().time
    budget = {"message": "Cannot evict.", "details": {"causes": [{"message": "It needs 2."}]}}

    def answer(request):
        arrivals.append(clock())
        if request.path.endswith("/eviction"):
            return web.json_response(budget, status=429, headers={"Retry-After": "600"})
        if len(arrivals) == 2:
            return web.Response(text="Too many requests", status=429, headers={"Retry-After": "1"})
        return web.json_response({})

    async with serving(tmp_path, answer) as server:
        with pytest.raises(ApiError, match=r"Cannot evict\. It needs 2\."):
            await server.call("POST", "/pods/a/eviction", {})
        await server.call("GET", "/")
    _, throttled, repeated = arrivals
    assert repeated - throttled >= 0.99


async def test_a_line_may_be_of_any_length(tmp_path):
    line = b"x" * 2**21 + b"\n"
    async with (
        serving(tmp_path, lambda _: web.Response(body=line + b"end")) as server,
        server.lines("/") as lines,
    ):
        assert [each async for each in lines] == [line, b"end"]


async def test_a_log_is_read_from_its_end_or_onwards_with_nothing_lost_or_repeated(tmp_path):
    stamps = ("10:00:00.1Z", "10:00:00.25Z", "11:00:01+01:00")
    log = "".join(f"2026-01-01T{stamp} line {n}\n" for n, stamp in enumerate(stamps))
    async with serving(tmp_path, lambda _: web.Response(text=log)) as server:
        assert (await read_log(server, "/", "main", None, 15)).data == b"line 1\nline 2\n"
        parts, offset = [], 0
        for _ in range(4):
            part = await read_log(server, "/", "main", offset, 10)
            parts.append(part.data)
            offset = part.next_offset
    assert parts == [b"line 0\n", b"line 1\n", b"line 2\n", b""]
