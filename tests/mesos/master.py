"""A stand-in for a Mesos master and its agents, as the recordings show them to behave.

    python -m tests.mesos.master --port 5050 --agents 3

runs tasks as processes of this machine, until it is interrupted. A test gets the same with
`with running_master(agents=3) as url`, and a cluster on it with
`{"driver": "mesos", "mesos": {"masters": [url]}}`.
"""

import argparse
import asyncio
import base64
import contextlib
import json
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from functools import partial
from pathlib import Path

from aiohttp import web

from tests.end_to_end.ports import claim_ports
from tests.mesos import ledger
from tests.mesos.executors import Process
from tests.mesos.mesos import Mesos

_HEARTBEAT_SECONDS = 15
_INVALID = "Failed to validate scheduler::Call: "
_UNREADABLE = "Failed to convert JSON into Call protobuf: "
_BODY_IS_OPTIONAL = ("REVIVE", "SUPPRESS", "TEARDOWN")


class Master:
    """One HTTP server. Several may share a Mesos, and all but its leader redirect."""

    def __init__(self, mesos, port=5050, host="127.0.0.1", logins=None, tls=None):
        self.mesos, self.host, self.port = mesos, host, port
        self.logins, self._tls = logins, tls
        self.requests = []  # Each call with its headers.
        self.operator_status = 200
        self.is_silent = False
        self.on_call = None  # If set, it is awaited with each call and a function that takes it.

    @property
    def url(self):
        return f"{'https' if self._tls else 'http'}://{self.host}:{self.port}"

    async def start(self):
        app = web.Application(client_max_size=2**28)
        app.router.add_route("*", "/api/v1/scheduler", self._scheduler)
        app.router.add_post("/api/v1", self._operator)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await self._runner.setup()
        self._server = await asyncio.get_running_loop().create_server(
            self._runner.server, self.host, self.port, ssl=self._tls
        )
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def stop(self):
        """As by `kill -9`: streams end with no final chunk."""
        self._server.close()
        for connection in self._runner.server.connections:
            connection.force_close()
        await asyncio.sleep(0.001)

    async def _admit(self, request):
        """Returns the caller's principal, if it must have one."""
        body = await request.read()
        with contextlib.suppress(ValueError):
            self.requests.append((json.loads(body), request.headers))
        login = request.headers.get("Authorization", "").removeprefix("Basic ")
        principal, _, secret = base64.b64decode(login).decode().partition(":")
        if self.logins and self.logins.get(principal) != secret:
            raise web.HTTPUnauthorized(text="401 Unauthorized.")
        if (leader := self.mesos.leader) is None:
            raise web.HTTPServiceUnavailable(text="No leader elected")
        if leader is not self:
            location = f"//{leader.host}:{leader.port}/master{request.path}"
            raise web.HTTPTemporaryRedirect(location, text="")
        return principal if self.logins else None

    async def _scheduler(self, request):
        principal = await self._admit(request)
        call = await _read_call(request)
        if call["type"] == "SUBSCRIBE":
            return await self._subscribe(request, call, principal)

        def take():
            framework = self._caller(request, call, principal)
            name = call["type"].lower()
            getattr(self.mesos, f"on_{name}")(framework, call.get(name, {}))

        if self.on_call:
            await self.on_call(call, take)
        else:
            take()
        return web.Response(status=202)

    def _caller(self, request, call, principal):
        framework = self.mesos.frameworks.get(call["framework_id"]["value"])
        _require(framework and framework.is_known, "Framework cannot be found")
        _require_principal(principal, framework.info)
        if not framework.stream:
            raise web.HTTPForbidden(text="Framework is not subscribed")
        stream_id = request.headers.get("Mesos-Stream-Id")
        _require(stream_id, "All non-subscribe calls should include the 'Mesos-Stream-Id' header")
        _require(
            stream_id == framework.stream_id,
            f"The stream ID '{stream_id}' included in this request didn't match the stream ID "
            f"currently associated with framework ID {framework.id}",
        )
        return framework

    async def _subscribe(self, request, call, principal):
        info, stream, framework = call["subscribe"]["framework_info"], asyncio.Queue(), None
        _require(
            info.get("id") == call.get("framework_id"),
            f"{_INVALID}'framework_id' differs from 'subscribe.framework_info.id'",
        )
        _require_principal(principal, info, _INVALID)
        if request.headers.get("Accept") not in (None, "*/*", "application/json"):
            text = "Expecting 'Accept' to allow 'application/x-protobuf' or 'application/json'"
            raise web.HTTPNotAcceptable(text=text)
        _require(
            "Mesos-Stream-Id" not in request.headers,
            "Subscribe calls should not include the 'Mesos-Stream-Id' header",
        )
        if objection := self.mesos.objection(info):
            stream.put_nowait({"type": "ERROR", "error": {"message": objection}})
            stream.put_nowait(None)
        else:
            framework = self.mesos.subscribe(call["subscribe"], stream)
        stream_id = framework.stream_id if framework else str(uuid.uuid4())
        headers = {"Content-Type": "application/json", "Mesos-Stream-Id": stream_id}
        response, beating = web.StreamResponse(headers=headers), asyncio.create_task(_beat(stream))
        try:
            await response.prepare(request)
            while event := await stream.get():
                record = json.dumps(event, ensure_ascii=False).encode()
                if not self.is_silent:
                    await response.write(b"%d\n%b" % (len(record), record))
        except ConnectionError:
            pass
        finally:
            beating.cancel()
            if framework and framework.stream is stream:
                self.mesos.disconnect(framework)
        return response

    async def _operator(self, request):
        await self._admit(request)
        if self.operator_status != 200:
            return web.Response(status=self.operator_status)
        call, mesos = await request.json(), self.mesos
        body = call.get(call["type"].lower())
        match call["type"]:
            case "GET_AGENTS":
                agents = {
                    "agents": [a.listing() for a in mesos.agents if a.state == "registered"],
                    "recovered_agents": [a.info() for a in mesos.agents if a.state == "recovered"],
                }
                return web.json_response({"type": "GET_AGENTS", "get_agents": agents})
            case "UPDATE_MAINTENANCE_SCHEDULE":
                mesos.schedule(body["schedule"]["windows"])
            case "START_MAINTENANCE":
                for agent in mesos.agents:
                    if {"hostname": agent.hostname, "ip": "127.0.0.1"} in body["machines"]:
                        mesos.lose_agent(agent, "down")
            case "MARK_AGENT_GONE":
                [agent] = [a for a in mesos.agents if a.id == body["agent_id"]["value"]]
                mesos.lose_agent(agent, "gone")
            case _:
                raise web.HTTPNotImplemented
        return web.Response()


async def _beat(stream):
    while True:
        stream.put_nowait({"type": "HEARTBEAT"})
        await asyncio.sleep(_HEARTBEAT_SECONDS)


async def _read_call(request):
    if request.method != "POST":
        text = "405 Method Not Allowed. Expecting one of { 'POST' }, but received "
        text += f"'{request.method}'."
        raise web.HTTPMethodNotAllowed(request.method, ["POST"], text=text)
    _require("Content-Type" in request.headers, "Expecting 'Content-Type' to be present")
    if request.headers["Content-Type"] != "application/json":
        text = "Expecting 'Content-Type' of application/json or application/x-protobuf"
        raise web.HTTPUnsupportedMediaType(text=text)
    try:
        call = await request.json()
    except ValueError:
        raise web.HTTPBadRequest(text="Failed to parse body into JSON") from None
    name = call.get("type", "").lower()
    is_known = name == "subscribe" or hasattr(Mesos, f"on_{name}")
    _require(is_known, f"{_INVALID}Expecting 'type' to be present")
    _require(
        not isinstance(call.get("framework_id"), str),
        f"{_UNREADABLE}Not expecting a JSON string for field 'framework_id'",
    )
    for field, is_optional in (
        ("framework_id", name == "subscribe"),
        (name, call["type"] in _BODY_IS_OPTIONAL),
    ):
        _require(field in call or is_optional, f"{_INVALID}Expecting '{field}' to be present")
    if name == "kill":
        _require("task_id" in call[name], f"{_UNREADABLE}Missing required fields: kill.task_id")
    if name.startswith("acknowledge"):
        _require(len(base64.b64decode(call[name]["uuid"])) == 16, f"{_INVALID}Not a valid UUID")
    return call


def _require(holds, text):
    if not holds:
        raise web.HTTPBadRequest(text=text)


def _require_principal(principal, info, prefix=""):
    _require(
        principal in (None, info.get("principal")),
        f"{prefix}Authenticated principal '{principal}' does not match principal "
        f"'{info.get('principal')}' set in `FrameworkInfo`",
    )


@contextlib.asynccontextmanager
async def real_master(agents, port=0):
    """A master whose tasks are processes. They end when it does."""
    with contextlib.ExitStack() as held:
        folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="mesos-")))
        mesos = Mesos(partial(Process, folder))
        mesos.volume_destroyed = lambda name: shutil.rmtree(folder / "volumes" / name, True)
        for number in range(1, agents + 1):
            total = ledger.of(cpus=4, mem=4096, disk=10240, ports=claim_ports(held))
            pool = {"name": "pool", "type": "TEXT", "text": {"value": "default"}}
            mesos.add_agent(f"agent{number}.example", total, attributes=[pool])
        mesos.leader = await Master(mesos, port).start()
        allocating = asyncio.create_task(mesos.keep_allocating(0.1))
        try:
            yield mesos.leader
        finally:
            await mesos.leader.stop()
            running = [allocating, *(task.running for task in mesos.launched)]
            for each in running:
                each.cancel()
            await asyncio.wait(running)
            await asyncio.sleep(0.1)  # For the processes to be reaped.


@contextlib.contextmanager
def running_master(agents=3):
    """In a process of its own. Gives its URL."""
    command = [sys.executable, "-m", "tests.mesos.master", "--port", "0", "--agents", str(agents)]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


async def main():
    parser = argparse.ArgumentParser(description="A stand-in for a Mesos master and its agents.")
    parser.add_argument("--port", type=int, default=5050, help="0 picks a free one")
    parser.add_argument("--agents", type=int, default=3)
    options, stop = parser.parse_args(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with real_master(options.agents, options.port) as master:
        print(f"ready on {master.url}", flush=True)
        await stop.wait()


if __name__ == "__main__":
    asyncio.run(main())
