"""The hacheck and http drain methods, against stand-ins; and balancers that misbehave."""

import asyncio
import contextlib
import time

import pytest
from aiohttp import web

from changeover import api
from changeover.bounce.traffic.http_drain import Hacheck
from changeover.client import NotDoneError
from tests.simulation.world import World

pytestmark = pytest.mark.real_time

QUICK = {"env": {"START": 0.01, "STOP": 0.01}}


class Balancer:
    """Speaks hacheck's protocol, a plain one for the http method, and HAProxy's statistics."""

    def __init__(self, world):
        self.world = world
        self.down = {}  # By registration and port: since when.
        self.posts = []
        self.is_refusing = False
        self.says_since = True
        self.is_safe = False
        self.listed = set()

    async def answer(self, request):
        kind, *key = request.path.strip("/").split("/")
        key = tuple(key[:2])
        if request.method == "POST":
            form = dict(await request.post())
            self.posts.append((request.raw_path, form))
            if self.is_refusing:
                return web.Response(status=403, text="remote spool changes are not enabled")
            if form.get("status") == "down" or kind == "drain":
                self.down[key] = self.world.now() / 1e9
            else:
                self.down.pop(key, None)
            return web.Response()
        if kind == ";csv;norefresh":
            rows = [f"web,host_127.0.0.1:{port},UP 2/3" for port in self.listed]
            return web.Response(
                text="\n".join(["# pxname,svname,status", "other,127.0.0.1:31000,UP", *rows])
            )
        if kind != "spool":
            return web.Response(
                status=204 if key in self.down and (kind == "draining" or self.is_safe) else 409
            )
        if key not in self.down:
            return web.Response()
        since = f" since {self.down[key]:f}" if self.says_since else ""
        return web.Response(status=503, text=f"Service {key[0]} in down state{since}: a reason")


@contextlib.asynccontextmanager
async def balanced():
    async with World(hosts=0) as world:
        world.engine.add_host("h1")
        world.engine.hosts["h1"].address = "127.0.0.1"
        world.engine.set_reachable("h1", True)
        balancer = Balancer(world)
        runner = web.ServerRunner(web.Server(balancer.answer))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        balancer.port = runner.addresses[0][1]
        try:
            yield world, balancer
        finally:
            await runner.cleanup()


def hacheck(balancer, **fields):
    return {
        "method": "hacheck",
        "delay": "50ms",
        "hacheck": {"port": balancer.port, "expiration": "1h"},
        **fields,
    }


def http(balancer, **fields):
    def call(verb, method, codes):
        url = f"http://{{host}}:{balancer.port}/{verb}/{{service}}.{{nerve_ns}}/{{port}}"
        return {"url_format": url, "method": method, "success_codes": codes}

    calls = {
        "drain": call("drain", "POST", 200),
        "stop_draining": call("undrain", "post", "200-299"),
        "is_draining": call("draining", "GET", "201,203-205"),
        "is_safe_to_kill": call("safe", "GET", 204),
    }
    return {"method": "http", "http": calls, **fields}


@pytest.mark.parametrize("says_since", [True, False])
async def test_hacheck_takes_every_registration_down_for_the_delay_before_the_signal(says_since):
    async with balanced() as (world, balancer):
        balancer.says_since, balancer.is_refusing = says_since, True
        drain = hacheck(balancer, registrations=["web.main", "web.canary"], delay="300ms")
        await world.deploy(drain=drain, **QUICK)
        [old] = world.engine.live()
        asked = await world.apply(build="2", drain=drain, **QUICK)
        await world.says("web", "status 403: 'remote spool changes are not enabled'")
        balancer.is_refusing, accepted_from = False, time.monotonic()
        await world.done(asked)

        assert old.signalled_at - accepted_from > (0.3 if says_since else 0)
        downs = {path: form for path, form in balancer.posts if form["status"] == "down"}
        assert set(downs) == {
            f"/spool/web.{name}/{old.task.ports[0]}/status" for name in ("main", "canary")
        }
        for form in downs.values():
            assert 3400 < float(form["expiration"]) - world.now() / 1e9 <= 3600
        await world.until(lambda: not balancer.down)


async def test_the_http_method_waits_until_it_is_told_that_killing_is_safe():
    async with balanced() as (world, balancer):
        await world.deploy("shop.main", drain=http(balancer), **QUICK)
        [old] = world.engine.live()
        asked = await world.apply("shop.main", "2", drain=http(balancer), **QUICK)
        await world.says("shop.main", "it is not safe to kill yet")
        assert (list(balancer.down), old.signalled_at) == (
            [("shop.main", str(old.task.ports[0]))],
            None,
        )

        balancer.is_safe = True
        await world.done(asked)


async def test_a_revert_undrains_what_we_drained_even_after_a_restart_and_nothing_else():
    async with balanced() as (world, balancer):
        settings = {
            "instances": 2,
            "sla": {"count": 1},
            "drain": hacheck(balancer, delay="30m"),
            **QUICK,
        }
        await world.deploy(**settings)
        ours, theirs = (("web", str(process.task.ports[0])) for process in world.engine.live())
        balancer.down[theirs] = world.now() / 1e9
        await world.apply(build="2", **settings)
        await world.until(lambda: ours in balancer.down)
        await world.restart("bounce", down_for=0)
        await world.apply(build="1", **settings)

        await world.says("web", "someone else has drained it")
        await world.until(lambda: ours not in balancer.down)
        assert theirs in balancer.down


@pytest.mark.parametrize("kill_at_deadline", [False, True])
async def test_at_its_deadline_a_failing_drain_stops_the_rollout_unless_told_to_kill(
    kill_at_deadline,
):
    async with balanced() as (world, balancer):
        drain = http(balancer, deadline="100ms", kill_at_deadline=kill_at_deadline)
        await world.deploy(drain=drain, **QUICK)
        balancer.is_refusing = True
        asked = await world.apply(build="2", drain=drain, **QUICK)
        if kill_at_deadline:
            await world.done(asked)
            assert await world.events("bounce", "task.killed_undrained")
            return
        with pytest.raises(NotDoneError, match=r"HTTP status 403.*no more tasks are withdrawn"):
            await world.done(asked)
        assert not world.engine.kills("web")
        await world.until(lambda: world.events("bounce", "alert.firing"))

        balancer.is_refusing, balancer.is_safe = False, True
        await world.steady()


async def test_a_new_task_counts_only_once_the_haproxy_on_its_host_lists_it():
    async with balanced() as (world, balancer):
        await world.deploy(**QUICK)
        balancer.listed.add(world.engine.live()[0].task.ports[0])
        drain = {"check_haproxy": True, "haproxy_stats_port": balancer.port}
        asked = await world.apply(build="2", drain=drain, **QUICK)
        await world.says("web", "the HAProxy on h1 does not list it as up")
        record = await world.sla.GetAppRecord(api.GetAppRecordRequest(app="web"))
        assert (record.available, world.engine.kills("web")) == (1, [])

        balancer.listed.add(world.engine.live()[1].task.ports[0])
        await world.done(asked)
        await world.done(await world.apply(build="2", **QUICK))

        async def is_unmarked():
            return not (await world.tasks())[0].routing

        await world.until(is_unmarked)


async def test_a_task_with_no_port_has_nothing_to_drain():
    portless = {"resources": {"ports": 0}, "health_check": None, **QUICK}
    async with balanced() as (world, balancer):
        await world.deploy(drain=http(balancer), **portless)
        await world.deploy(build="2", drain=http(balancer), **portless)
        assert balancer.posts == []


@pytest.mark.parametrize(
    ("reply", "why"),
    [
        (b"SSH-2.0-OpenSSH\r\n", "it sent no statistics"),
        (b"# pxname,svname\nweb,BACKEND\n\n", "its statistics cannot be read"),
        (b'# pxname,svname\n"' + b"x" * 200_000 + b"\n\n", "its statistics cannot be read"),
        (b"# pxname,svname\nweb,BACK", "its statistics were cut short"),
    ],
    ids=["another program", "columns missing", "a huge field", "cut short"],
)
async def test_a_socket_that_talks_nonsense_holds_up_its_own_app_alone(reply, why):
    async def answer(reader, writer):
        with contextlib.closing(writer):
            await reader.readline()
            writer.write(reply)

    async with balanced() as (world, _), await asyncio.start_server(answer, "127.0.0.1") as server:
        sockets = [f"127.0.0.1:{server.sockets[0].getsockname()[1]}"]
        await world.apply(drain={"method": "haproxy", "haproxy": {"sockets": sockets}}, **QUICK)
        await world.says("web", why)
        await world.deploy("other", **QUICK)


async def test_an_exception_for_one_apps_balancer_holds_up_that_app_alone(monkeypatch):
    async def fail(*_):
        raise KeyError("surprise")

    async with balanced() as (world, balancer):
        monkeypatch.setattr(Hacheck, "is_draining", fail)
        asked = await world.apply(drain=hacheck(balancer), **QUICK)
        await world.says("web", "its balancer could not be followed: KeyError")
        await world.deploy("other", drain=http(balancer), **QUICK)
        monkeypatch.undo()
        await world.done(asked)
