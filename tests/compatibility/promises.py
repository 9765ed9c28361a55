"""What must hold when a release's state is opened, alike on SQLite and on PostgreSQL.

Each database's tests import these, and supply two config files: `stored` names a store that the
release wrote, and `empty` one with nothing in it.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from changeover import api
from changeover.capacity.cloud import SPOT
from changeover.cli import main
from changeover.runtime.errors import Code
from changeover.runtime.wire import bearer
from changeover.v1.bounce_service_pb2_grpc import BounceServiceStub
from tests.capacity.cloud import host_of, patiently
from tests.compatibility.story import apply_files, bad_build
from tests.compatibility.upgrade import finish_starting, losses, upgraded
from tests.simulation.world import failure

__all__ = [
    "test_a_backup_is_restored",
    "test_a_crashed_task_is_replaced",
    "test_no_task_is_restarted_and_what_was_under_way_goes_on",
    "test_nothing_is_lost",
    "test_the_same_file_gives_the_same_version",
]

_UNDER_WAY = {"rolling", "batch"}  # The rollout's app, and the one on the hosts being swapped.


def disturbed(world, release):
    """The apps of which a task has been started or stopped since the upgrade."""
    known = {each["task"]["id"] for each in release.story()["engine"]["processes"]}
    return {
        process.task.app
        for process in world.engine.processes.values()
        if process.task.id not in known or process.signalled_at is not None
    }


async def test_nothing_is_lost(release, stored):
    async with upgraded(release, stored) as (world, _):
        assert await losses(world, release) == []

        def as_holder_of(name):
            channel = world.channel("bounce", bearer(release.story()["secrets"][name]))
            return BounceServiceStub(channel)

        assert (await as_holder_of("viewer").ListApps(api.ListAppsRequest())).apps
        refusal = await failure(as_holder_of("revoked").ListApps(api.ListAppsRequest()))
        assert refusal.code == Code.UNAUTHENTICATED

        # Requests that the release carried out are known, and so is the build that it rejected.
        before = await world.app("veteran")
        await world.bounce.RestartApp(
            api.RestartAppRequest(name="veteran", request_id="restart-once")
        )
        await world.bounce.ScaleApp(
            api.ScaleAppRequest(name="veteran", instances=3, request_id="to-3")
        )
        assert (await world.app("veteran")).revision == before.revision
        refusal = await failure(world.bounce.ApplyApp(api.ApplyAppRequest(spec=bad_build())))
        assert refusal.code == Code.FAILED_PRECONDITION


async def test_no_task_is_restarted_and_what_was_under_way_goes_on(release, stored):
    async with upgraded(release, stored) as (world, cloud):
        leaving = release.story()["answers"]["swaps"]["workers"][0]["instance_id"]
        leaving = cloud.groups["workers"].instances[leaving]
        for app in _UNDER_WAY:
            world.watch(app)
        finish_starting(world)
        await world.steady("rolling", within=300)
        assert world.builds("rolling") == ["2"] * 4
        assert len(world.engine.launches("rolling")) == 7  # One old task had already gone.

        async def has_gone():
            is_closed = (await world.drain_of(host_of(leaving))).state
            return leaving.id not in cloud.groups["workers"].instances and not is_closed

        await patiently(world, has_gone, 900)
        assert cloud.markets()["spot"] >= 1
        assert all(instance.market == SPOT for instance in cloud.launched)
        assert disturbed(world, release) == _UNDER_WAY
        assert world.lowest == {"rolling": 4, "batch": 4}
        assert (await world.drain_of("x2")).state == api.Drain.STATE_DRAINING
        assert not world.engine.live(host="h4")

        await world.steer("resume", "paused")
        await world.steady("paused")
        assert world.builds("paused") == ["2"] * 4


async def test_the_same_file_gives_the_same_version(release, stored):
    recorded = release.story()["answers"]["apps"]
    async with upgraded(release, stored) as (world, _):
        versions = {app.spec.name: app.version for app in await apply_files(world, release)}
        changed = [name for name in versions if versions[name] != recorded[name]["version"]]
        assert not changed, "the same file gives another version"
        await asyncio.sleep(10)
        assert disturbed(world, release) <= _UNDER_WAY


async def test_a_crashed_task_is_replaced(release, stored):
    async with upgraded(release, stored) as (world, _):
        await _crash_one_of_each(world, release)


async def _crash_one_of_each(world, release):
    names = [each.name for each in release.entries() if isinstance(each, api.AppSpec)]
    for name in (*names, "veteran"):
        before = {process.task.id: process for process in world.engine.live(name)}
        world.engine.crash(crashed := next(iter(before.values())))
        await world.until(lambda n=name, b=before: len(world.engine.serving(n)) == len(b), 30)
        [new] = [p for p in world.engine.live(name) if p.task.id not in before]
        assert (new.task.version, new.env) == (crashed.task.version, crashed.env)
        assert new.task.reservation_id == crashed.task.reservation_id
        assert not world.engine.kills(name)


async def test_a_backup_is_restored(release, empty):
    arguments = ["restore", str(release.folder / "backup"), "--config", str(empty)]
    with ThreadPoolExecutor(1) as thread:  # The command runs an event loop of its own.
        assert thread.submit(main.run, arguments).result() == 0
    async with upgraded(release, empty) as (world, _):
        # A restore calls off removals on purpose: permits, and the swap with its drain.
        recorded = release.story()["answers"]
        [swap] = recorded["swaps"]["workers"]
        lost = await losses(world, release, recorded.keys() - {"permits", "spot", "swaps"})
        assert [loss for loss in lost if swap["host"] not in loss and "batch." not in loss] == []
        assert (await world.sla.GetFreeze(api.GetFreezeRequest())).HasField("freeze")
        assert disturbed(world, release) == set()
        await _crash_one_of_each(world, release)
