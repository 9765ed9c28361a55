"""The hot calls, through gRPC, against all the services with the sim driver."""

import asyncio
import subprocess
import sys
import time
from pathlib import Path

import grpc
import uvloop

from changeover import api
from changeover.load.scheduler import OWNER, Scheduler, idle_task
from changeover.runtime.wire import bearer
from tests.benchmarks.results import Figure, Row, simulated
from tests.end_to_end.deployment import until

HOSTS, APPS, INSTANCES = 5000, 30, 100
CALLERS, CHECKS, PERMITS = 8, 10_000, 2000


def placing(one_per_host):
    return f"Place {APPS * INSTANCES:,} tasks on {HOSTS:,} hosts" + ", one per host" * one_per_host


def wait_until_empty(client):
    until(lambda: not client.cluster.ListTasks(api.ListTasksRequest(page_size=1)).tasks)
    until(lambda: not client.sla.ListPermits(api.ListPermitsRequest(page_size=1)).permits)


def placement_rates(runs, one_per_host):
    task, rates = idle_task(), []
    if one_per_host:
        task.constraints.add(attribute="hostname", operator="OPERATOR_UNIQUE")
    with simulated(HOSTS) as deployment:
        client = deployment.client
        until(lambda: client.offers.ListOffers(api.ListOffersRequest(page_size=1)).offers)
        for _ in range(runs):
            with Scheduler(client, "", task) as scheduler:
                rates.append(scheduler.place(APPS, INSTANCES).per_second)
            wait_until_empty(client)
    return Figure(rates, "/s")


async def rate_of(address, path, requests, metadata=()):
    """By a grpc.aio client, since a threaded one would itself be the limit. Also the replies."""
    waiting, replies = iter(requests), []

    async def caller():
        for request in waiting:
            replies.append(await call(request, metadata=metadata))

    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        await channel.channel_ready()
        call, began = channel.unary_unary(path), time.perf_counter()
        await asyncio.gather(*(caller() for _ in range(CALLERS)))
        return len(replies) / (time.perf_counter() - began), replies


def gate_rate(method, instances, floor, requests_for):
    with simulated(100) as deployment, Scheduler(deployment.client, "", idle_task()) as scheduler:
        requests = requests_for(*scheduler.guarded_app(instances, floor))
        rate, replies = uvloop.run(
            rate_of(
                deployment.addresses["sla"],
                f"/changeover.v1.SlaService/{method}",
                [request.SerializeToString() for request in requests],
                [bearer(deployment.token)],
            )
        )
    reply_type = getattr(api, f"{method}Response")
    assert all(reply_type.FromString(reply).verdicts[0].allowed for reply in replies)
    return rate


def check_rate():
    def requests_for(_, task_ids):
        return [api.CheckRemovalsRequest(task_ids=[task_ids[n % INSTANCES]]) for n in range(CHECKS)]

    return gate_rate("CheckRemovals", INSTANCES, INSTANCES - 1, requests_for)


def permit_rate():
    def requests_for(app, task_ids):
        removals = ({"app": app, "removals": [{"task_id": name}]} for name in task_ids[1:])
        return [api.AcquirePermitsRequest(holder=OWNER, apps=[each]) for each in removals]

    return gate_rate("AcquirePermits", PERMITS + 1, 1, requests_for)


def bare_rate():
    command = [sys.executable, Path(__file__).with_name("bare_server.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        address = f"127.0.0.1:{int(server.stdout.readline())}"
        return uvloop.run(rate_of(address, "/Bare/Nothing", [b""] * CHECKS))[0]


def placement(runs):
    for one_per_host in (False, True):
        yield Row(placing(one_per_host), placement_rates(runs, one_per_host))


def gate(runs):
    ours, bare = zip(*((check_rate(), bare_rate()) for _ in range(runs)), strict=True)
    yield Row(
        f"SLA checks, {CALLERS} callers",
        Figure(list(ours), "/s"),
        at_least=0.6,
        other=Figure(list(bare), "/s"),
        other_is="empty grpc.aio calls",
    )
    permits = Figure([permit_rate() for _ in range(runs)], "/s")
    yield Row(f"Permits synced to disk, {CALLERS} callers", permits)
