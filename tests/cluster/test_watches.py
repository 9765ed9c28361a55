import asyncio

import pytest

from changeover import api
from changeover.cluster import watches
from changeover.runtime.rpc import watch
from tests.simulation.world import World

HEALTHY, UNKNOWN = api.Task.HEALTH_HEALTHY, api.Task.HEALTH_UNKNOWN
SIM = [{"name": "main", "driver": "sim", "hosts": 3}]


@pytest.fixture
def many_tasks(monkeypatch):
    """Each counts as a hundred thousand would."""
    monkeypatch.setattr(watches, "_OPENING_SECONDS_PER_TASK", 2)


async def first_message(world):
    return await world.until(lambda: anext(world.cluster.WatchCluster(api.WatchClusterRequest())))


@pytest.mark.usefixtures("many_tasks")
async def test_after_a_restart_a_watch_begins_with_what_the_engine_says():
    async with World(clusters=SIM) as world:
        await world.deploy(instances=3)
        await world.restart("cluster")
        began = world.now()
        assert [task.health for task in (await first_message(world)).tasks] == [HEALTHY] * 3
        assert world.now() - began < 10**9


@pytest.mark.usefixtures("many_tasks")
async def test_a_watch_does_not_wait_for_ever_for_an_engine_that_is_away():
    async with World() as world:
        await world.deploy(instances=3)
        await world.kill("engine")
        await world.restart("cluster")
        began = world.now()
        assert [task.health for task in (await first_message(world)).tasks] == [UNKNOWN] * 3
        assert round((world.now() - began) / 10**9) == 6


async def test_a_snapshot_that_is_read_slowly_shows_one_moment(monkeypatch):
    monkeypatch.setattr(watch, "_KEYS_PER_MESSAGE", 2)
    async with World() as world:
        await world.deploy(instances=8)
        before = await world.tasks()
        stream = world.cluster.WatchCluster(api.WatchClusterRequest())
        parts = [await anext(stream)]
        for process in world.engine.live():
            world.engine.crash(process)
        await asyncio.sleep(0.5)
        while parts[-1].more:
            parts.append(await anext(stream))

        tasks = [task for part in parts for task in part.tasks]
        assert sorted(tasks, key=lambda task: task.id) == list(before)
        assert all(part.revision == parts[0].revision for part in parts)
        change = await anext(stream)
        assert change.revision.sequence > parts[0].revision.sequence
