"""Bounces of real processes among many watchers or many tasks, for tests and benchmarks."""

import asyncio
import itertools
from typing import NamedTuple

import grpc

from changeover import api
from changeover.load.availability import AvailabilityWatch
from changeover.load.fleet import Fleet
from changeover.runtime import descriptors
from changeover.runtime.wire import bearer
from changeover.v1.cluster_service_pb2_grpc import ClusterServiceStub

ROOMY = {
    "clusters": [
        {"driver": "local", "hosts": 4, "host_capacity": {"cpus": 100, "memory": "100GiB"}}
    ]
}

_TASK = """
trap 'echo -1 >> "$JOURNAL"; exit' TERM
echo +1 >> "$JOURNAL"; echo > up
sleep 86400 & wait
"""


class Outcome(NamedTuple):
    seconds: float
    lowest: int  # In service: the lower of the record's count, and the tasks' own.
    refusals: list[str]


def bounce(deployment, instances, watchers=0):
    """With the default floor, which is every instance. Each watcher has its own connection."""
    template = api.AppSpec(
        instances=instances,
        task={
            "command": _TASK,
            "env": {"JOURNAL": str(deployment.journal)},
            "health_check": {
                "command": "test -e up",
                "interval": {"seconds": 30},
                "timeout": {"seconds": 30},
            },
        },
        bounce={"max_surge": {"percentage": 25}},
    )
    with Fleet(deployment.client, template, 1) as fleet:
        fleet.deploy()
        with AvailabilityWatch(deployment.client, fleet.names) as availability:
            seconds, refusals = asyncio.run(_bounce_watched(deployment, fleet, watchers))
        changes = list(map(int, deployment.journal.read_text().split()))
    assert changes.count(1) == 2 * instances, "a task was started that should not have been needed"
    running = list(itertools.accumulate(changes))[instances - 1 :]
    return Outcome(seconds, min(availability.lowest, *running), refusals)


async def _bounce_watched(deployment, fleet, count):
    descriptors.raise_limit()
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    request, refusals = api.WatchEndpointsRequest(app=fleet.names[0]), []

    async def watch(answered):
        async with grpc.aio.insecure_channel(deployment.addresses["cluster"], options) as channel:
            try:
                stub = ClusterServiceStub(channel)
                async for _ in stub.WatchEndpoints(request, metadata=[bearer(deployment.token)]):
                    answered.set()
            except grpc.RpcError as error:
                refusals.append(error.details())
            answered.set()
            await asyncio.Event().wait()  # A careless client keeps its connection.

    async with asyncio.TaskGroup() as group:
        watchers = []
        for _ in range(count):
            answered = asyncio.Event()
            watchers.append(group.create_task(watch(answered)))
            await answered.wait()
        seconds = await asyncio.to_thread(fleet.deploy)
        for watcher in watchers:
            watcher.cancel()
    return seconds, refusals
