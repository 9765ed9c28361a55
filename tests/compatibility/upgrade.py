"""Today's services, woken on a release's store with the tasks and the cloud that it left."""

import asyncio
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from google.protobuf.json_format import ParseDict

from changeover import api
from changeover.capacity.cloud import Instance, Launching, Life
from changeover.runtime.config.home import Home
from changeover.runtime.config.loading import complete_config, read_config
from changeover.runtime.storage.backends import backend_of
from changeover.runtime.wire import CALLER_KEY, SERVICES, bearer
from changeover.specs.validation import Problems
from changeover.v1.cluster_service_pb2_grpc import ClusterServiceStub
from tests.capacity.cloud import BRISK, MemoryCloud
from tests.compatibility.story import answers
from tests.end_to_end.deployment import require
from tests.simulation.engine import Engine, Process
from tests.simulation.world import TOKEN, World

_DOWNTIME_SECONDS = 30
# These are worked out afresh, or count writes.
_NOT_STORED = ("status", "blocker", "blockers", "revision", "abandoned")


def postgres_program(name):
    debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    return debian[-1] if debian else require(name)


def config_for(store, folder):
    file = folder / "config.json"
    file.write_text(json.dumps({"store": store}))
    return file


class _OnVirtualTime:
    """A real database, for whose writes virtual time stands still."""

    def __init__(self, lease, thread):
        self.read, self._write, self._thread = lease.read, lease.write, thread

    async def write(self, changes):
        self._thread.submit(asyncio.run, self._write(changes)).result()
        await asyncio.sleep(0.001)


@contextlib.asynccontextmanager
async def upgraded(release, config_file):
    """Yields the world and its cloud. Tasks that were starting wait for `finish_starting`."""
    ending = release.story()
    await asyncio.sleep(ending["seconds"] + _DOWNTIME_SECONDS)
    complete_config(config := read_config(config_file), Problems())
    config.lease.seconds = 600
    world = World(0, seed=1, capacity=BRISK)
    world.make_engine = lambda *_: _engine(world, ending["engine"])
    cloud = _cloud(world, ending["group"])
    with contextlib.ExitStack() as cleanup:
        thread = cleanup.enter_context(ThreadPoolExecutor(1))
        for service in SERVICES:
            lease = backend_of(service, config, Home(config_file.parent)).claim("127.0.0.1:7400")
            cleanup.callback(lease.close)
            world.databases[service] = _OnVirtualTime(lease, thread)
        async with world:
            await asyncio.sleep(3)
            yield world, cloud
    assert not cloud.violations


def finish_starting(world):
    for process in world.engine.live():
        if process.health == api.Task.HEALTH_UNKNOWN:
            world.engine.set_health(process, api.Task.HEALTH_HEALTHY)


def _engine(world, facts):
    channel = world.channel("cluster", bearer(TOKEN), (CALLER_KEY, "engine/2"))
    engine = Engine(ClusterServiceStub(channel), "main", False)
    engine.hosts = {host["name"]: ParseDict(host, api.Host()) for host in facts["hosts"]}
    for host, held in facts["reservations"].items():
        engine.reservations[host] = {r["id"]: ParseDict(r, api.Reservation()) for r in held}
    for each in facts["processes"]:
        task = ParseDict(each["task"], api.Task())
        health = api.Task.HEALTH_HEALTHY if each["is_serving"] else api.Task.HEALTH_UNKNOWN
        engine.processes[task.id] = Process(task, each["env"], api.Task.STATE_RUNNING, health)
    return engine


def _cloud(world, facts):
    cloud = MemoryCloud(world)
    cloud.add_group(size=0)
    group = cloud.groups["workers"]
    group.spec = replace(group.spec, launching=Launching(**facts["launching"]), **facts["settings"])
    for each in facts["instances"]:
        group.instances[each["id"]] = Instance(**each | {"life": Life[each["life"]]})
    cloud._count = len(group.instances)
    return cloud


async def losses(world, release, kinds=None):
    """Whatever the release said of its state that is no longer said. Additions are welcome."""
    before, now = release.story()["answers"], await answers(world)
    # A record with no owner stood in for a drain's fallback policy, and is not itself promised.
    before["records"] = {app: each for app, each in before["records"].items() if "owner" in each}
    for record in before["records"].values():
        if record["owner"] == "bounce":  # It counts writes, and bounce writes what is new to it.
            del record["version"]
    return [loss for kind in kinds or before for loss in _lost(before[kind], now[kind], kind)]


def _lost(before, now, path):
    if isinstance(before, dict) and isinstance(now, dict):
        for key in before.keys() - _NOT_STORED:
            yield from _lost(before[key], now.get(key), f"{path}.{key}")
    elif isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        for index, (old, new) in enumerate(zip(before, now, strict=True)):
            yield from _lost(old, new, f"{path}[{index}]")
    elif before != now:
        yield f"{path} was {before!r}, and is {now!r}"
