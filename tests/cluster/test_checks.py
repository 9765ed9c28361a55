"""Health and readiness checks of real processes, against real servers."""

import asyncio
import contextlib

import aiohttp
import grpc
import pytest
from aiohttp import web
from grpc_health.v1 import health, health_pb2_grpc

from changeover import api
from changeover.cluster.drivers.checks.network import probe
from changeover.cluster.drivers.checks.prober import Prober
from changeover.cluster.drivers.checks.verdicts import TaskHealth
from changeover.specs.predicates import is_endpoint
from tests.cluster.local import QUICKLY, local, once, start
from tests.simulation.world import app_spec

pytestmark = pytest.mark.real_time

Task = api.Task
SLEEP = "exec sleep 600"


def exists(name, **settings):
    return {"command": f"test -e {name}", "interval": "20ms", **settings}


async def test_a_command_check_takes_a_task_through_every_health():
    async with local() as world:
        folder = await start(
            world, "exec sleep 600", health_check={"command": "test -e well", **QUICKLY}
        )
        await once(
            world,
            health=Task.HEALTH_UNKNOWN,
            message="health check: the command exited with status 1",
        )
        (folder / "work/well").touch()
        first = await once(world, health=Task.HEALTH_HEALTHY)
        (folder / "work/well").unlink()
        await once(world, health=Task.HEALTH_FAILING)
        (folder / "work/well").touch()
        again = await once(world, health=Task.HEALTH_HEALTHY)
        assert again.first_healthy_time == first.healthy_time != again.healthy_time


@pytest.mark.parametrize(
    ("check", "reply", "message"),
    [
        ({"tcp": True}, b"", ""),
        ({"http": "/up?a=%20"}, b"HTTP/1.0 204 Fine\r\n\r\n", ""),
        ({"https": "/"}, b"HTTP/1.0 200 OK\r\n\r\n", "health check: no valid TLS handshake"),
        ({"http": "/"}, b"HTTP/1.0 503 Busy\r\n\r\n", "health check: HTTP status 503"),
        ({"http": "/"}, b"nonsense\r\n\r\n", "health check: no valid HTTP reply"),
        ({"http": "/", "timeout": "50ms"}, None, "health check: no answer within 50ms"),
        ({"command": "sleep 600", "timeout": "50ms"}, None, "health check: no answer within 50ms"),
    ],
)
async def test_what_each_probe_makes_of_a_reply(check, reply, message):
    async def answer(reader, writer):
        with contextlib.closing(writer):
            await reader.read(1000 if reply is not None else -1)
            writer.write(reply or b"")

    async with local() as world:
        await start(world, "exec sleep 600", health_check={**check, **QUICKLY, "grace_period": 0})
        task = await once(world, state=Task.STATE_RUNNING, health=Task.HEALTH_FAILING)
        async with await asyncio.start_server(answer, "127.0.0.1", task.ports[0]):
            await once(
                world,
                message=message,
                health=Task.HEALTH_FAILING if message else Task.HEALTH_HEALTHY,
            )


async def test_every_check_must_pass_and_the_one_that_does_not_is_named():
    async with local() as world:
        checks = [exists("a", max_failures=2), exists("b", max_failures=2)]
        work = await start(world, f"touch a; {SLEEP}", health_checks=checks) / "work"
        task = await once(world, message="health check 2: the command exited with status 1")
        assert not task.HasField("first_healthy_time")
        (work / "b").touch()
        await once(world, health=Task.HEALTH_HEALTHY)
        (work / "a").unlink()
        assert (await once(world, health=Task.HEALTH_FAILING)).message.startswith("health check 1")


async def test_an_unready_task_is_no_endpoint_even_across_a_restart_and_is_never_failing():
    ready = {"command": "echo >> probes; test -e ready", "interval": "20ms", "grace_period": 0}
    async with local() as world:
        fields = {"health_check": exists("alive"), "readiness_checks": [ready]}
        work = await start(world, f"touch alive; {SLEEP}", **fields) / "work"

        async def after_more_probes():
            (work / "probes").write_text("")
            await world.until(lambda: len((work / "probes").read_text()) > 4)
            return await once(world)

        await once(world, unready=True)
        assert (await after_more_probes()).health == Task.HEALTH_UNKNOWN
        (work / "ready").touch()
        assert is_endpoint(await once(world, health=Task.HEALTH_HEALTHY))

        (work / "ready").unlink()
        await once(world, unready=True)
        await world.cluster.MarkTraffic(api.MarkTrafficRequest())  # Answered once that is stored.
        await world.restart("cluster", down_for=0)
        assert not is_endpoint(await once(world))
        task = await after_more_probes()
        assert (task.health, is_endpoint(task)) == (Task.HEALTH_SUSPECT, False)
        assert task.message == "readiness check: the command exited with status 1"

        (work / "ready").touch()
        assert is_endpoint(await once(world, health=Task.HEALTH_HEALTHY))
        (work / "ready").unlink()
        (work / "alive").unlink()
        await once(world, health=Task.HEALTH_FAILING)


@pytest.mark.parametrize(
    ("check", "failure"),
    [
        ({"http": "/302?to=/200"}, ""),
        ({"http": "/302?to=/500"}, "HTTP status 500 after a redirect to /500"),
        ({"http": "/308?to=/301%3Fto=/404"}, "HTTP status 404 after a redirect to /404"),
        ({"http": "/302?to=http://localhost:PORT/500"}, ""),
        ({"http": "/302?to=http://localhost:PORT/200", "statuses": [200]}, "HTTP status 302"),
        ({"http": "/302?to=/500", "statuses": [302]}, ""),
        ({"http": "/302?to=http://%5B"}, "no valid HTTP reply"),
        ({"http": "/302?to=%23again"}, "stopped after 10 redirects"),
        ({"http": "/302"}, ""),
        ({"http": "/401", "statuses": [200, 401]}, ""),
        ({"http": "/204", "statuses": [200]}, "HTTP status 204"),
        ({"http": "/200?host=shop.test"}, "HTTP status 421"),
        ({"http": "/200?host=shop.test", "headers": {"host": "shop.test"}}, ""),
        ({"http": "/302?to=/200%3Fhost=shop.test", "headers": {"Host": "shop.test"}}, ""),
    ],
)
async def test_redirects_statuses_and_headers(check, failure):
    async def answer(request):
        if request.query.get("host", request.host) != request.host:
            return web.Response(status=421)
        to = request.query.get("to", "").replace("PORT", str(port))
        return web.Response(status=int(request.path[1:]), headers={"Location": to} if to else {})

    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        port = runner.addresses[0][1]
        async with aiohttp.ClientSession() as http:
            task = Task(address="127.0.0.1", ports=[port])
            assert (
                await probe(http, task, app_spec(health_check=check).task.health_check) == failure
            )
    finally:
        await runner.cleanup()


async def test_a_grpc_check_asks_about_its_service():
    async with local() as world:
        check = {"grpc": True, "grpc_service": "shop.Cart", **QUICKLY}
        await start(world, SLEEP, health_check=check)
        task = await once(world, message="health check: gRPC status UNAVAILABLE")
        server, statuses = grpc.aio.server(), health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(statuses, server)
        server.add_insecure_port(f"127.0.0.1:{task.ports[0]}")
        await server.start()
        try:
            await once(world, message="health check: gRPC status NOT_FOUND")
            await statuses.set("shop.Cart", "SERVING")
            await once(world, health=Task.HEALTH_HEALTHY)
            await statuses.set("shop.Cart", "NOT_SERVING")
            await once(world, health=Task.HEALTH_FAILING, message="health check: it is NOT_SERVING")
        finally:
            await server.stop(0)


async def test_checks_that_hang_keep_no_other_app_waiting():
    spec = app_spec(health_check={"tcp": True, "timeout": "1h"}).task
    async with Prober() as prober:

        async def first_verdict(app, probe):
            assignment = api.Assignment(task=Task(app=app), spec=spec)
            [tally] = TaskHealth(assignment).tallies
            await anext(prober.follow(assignment.task, tally, probe))
            return tally.verdict.health

        never = asyncio.Event().wait
        hanging = [asyncio.create_task(first_verdict("stuck", never)) for _ in range(260)]
        await asyncio.sleep(0)
        assert await first_verdict("well", lambda: asyncio.sleep(0, "")) == Task.HEALTH_HEALTHY
        for each in hanging:
            assert each.cancel()
        await asyncio.wait(hanging)
