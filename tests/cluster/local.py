"""The cluster and offer services in this process, with the local driver and real tasks."""

import contextlib

import psutil

from changeover import api
from changeover.cluster.drivers.local.process import stop_all
from tests.end_to_end.ports import claim_ports
from tests.offers.scheduler import group, place
from tests.simulation.world import World

QUICKLY = {"interval": "20ms", "max_failures": 2}


@contextlib.asynccontextmanager
async def local(**settings):
    with contextlib.ExitStack() as held:
        # Worlds are seeded alike, so two that shared a range would give their tasks the same port.
        capacity = {"ports": list(claim_ports(held))}
        cluster = {"name": "local", "driver": "local", "hosts": 2, "host_capacity": capacity}
        async with World(0, services=("cluster", "offers"), clusters=[cluster | settings]) as world:
            try:
                yield world
            finally:
                await stop_all(world.home.path / "clusters")


async def start(world, command, name="t", health_check=None, **fields):
    [placement] = await place(
        world, group(name, command=command, health_check=health_check, **fields)
    )
    assert placement.placed
    return world.home.path / "clusters/local/tasks" / name


async def once(world, name="t", **wanted):
    async def look():
        task = (await world.cluster.GetTask(api.GetTaskRequest(task_id=name))).task
        return all(getattr(task, key) == value for key, value in wanted.items()) and task

    return await world.until(look)


async def log(world, **fields):
    return await world.cluster.ReadLog(api.ReadLogRequest(task_id="t", **fields))


async def kill(world, name="t"):
    order = api.TaskOrder(task_id=name, action=api.TaskOrder.ACTION_KILL)
    await world.cluster.OrderTasks(api.OrderTasksRequest(orders=[order]))


async def pid_in(world, file):
    return int(await world.until(lambda: file.exists() and file.read_text().strip()))


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
