"""What surrounds every call."""

import asyncio
import functools

import pytest

from changeover import api
from changeover.runtime.errors import NOT_LEADER, Code, ServiceError
from changeover.runtime.rpc.watch import Feed
from changeover.runtime.storage.store import Store
from changeover.runtime.wire import CALLER_KEY, bearer
from changeover.specs.units import MINUTE
from changeover.v1.sla_service_pb2_grpc import SlaServiceStub
from tests.simulation.network import MemoryDatabase
from tests.simulation.world import TOKEN, World, failure


async def test_every_call_needs_the_token_and_a_readable_request():
    async with World() as world:
        for dispatcher in world.network.dispatchers.values():
            for path, method in dispatcher.methods.items():
                caller = "admin" if "admin" in method.roles else method.roles[0]
                for metadata, code in (
                    ([], Code.UNAUTHENTICATED),
                    ([bearer("wrong")], Code.UNAUTHENTICATED),
                    ([bearer(world.token_of(caller))], Code.INVALID_ARGUMENT),
                ):
                    arguments = (path, b"\xff", metadata)
                    call = (
                        anext(dispatcher.stream(*arguments))
                        if method.streams
                        else dispatcher.call(*arguments)
                    )
                    assert (await failure(call)).code == code


async def test_a_call_from_an_earlier_life_of_its_caller_is_refused_even_after_a_restart():
    async with World() as world:

        @functools.cache
        def life(epoch):
            channel = world.channel("sla", bearer(TOKEN), (CALLER_KEY, f"theirs/{epoch}"))
            return SlaServiceStub(channel)

        def call(epoch):
            return life(epoch).SetFreeze(api.SetFreezeRequest())

        await call(2)
        await world.restart("sla")
        assert (await failure(call(1))).reason == "STALE_EPOCH"
        await call(2)


async def test_a_peers_word_on_its_own_leader_is_not_passed_on_as_ours():
    async with World() as world:
        await world.deploy()

        async def stand_by(*_):
            raise ServiceError(Code.UNAVAILABLE, "a standby", NOT_LEADER, leader="cluster:1")

        world.network.dispatchers["cluster"].call = stand_by
        group = {"app": "a", "owner": "me", "spec": {"command": "true"}, "tasks": [{"id": "a.1"}]}
        error = await failure(world.offers.PlaceTasks(api.PlaceTasksRequest(groups=[group])))
        assert (error.is_transient, error.is_misdirected, error.leader) == (True, False, "")


async def test_a_deposed_leader_is_told_so_even_with_nothing_to_store():
    store = Store(MemoryDatabase(), leads=lambda: False)
    assert (await failure(store.commit())).reason == NOT_LEADER
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(store.settle(), 60)


async def test_a_write_is_refused_while_the_disk_is_full_and_reads_go_on():
    async with World() as world:
        await world.deploy()
        world.databases["bounce"].is_full = True
        assert "the disk is full" in (await failure(world.scale(2))).message
        assert (await failure(world.scale(3))).reason == "STORE_UNAVAILABLE"
        assert (await world.app()).spec.instances != 3


async def test_a_watcher_gets_one_message_for_many_changes_and_a_stalled_one_is_cut_off():
    now = 0
    feed = Feed(lambda: now)

    def render(part):
        names = map(str, part.keys)
        return api.WatchAppsResponse(removed_names=names, snapshot=part.snapshot, more=part.more)

    reader, stalled = (feed.watch(lambda: range(2500), render) for _ in range(2))
    for watch in (reader, stalled):
        parts = [await anext(watch), await anext(watch)]
        assert [(len(p.removed_names), p.snapshot, p.more) for p in parts] == [
            (2000, True, True),
            (500, True, False),
        ]
    assert (await anext(reader)).removed_names == []  # A heartbeat.

    now = MINUTE
    waiting = asyncio.create_task(anext(reader))
    await asyncio.sleep(0)
    for change in range(2000):
        feed.touch(change % 2)
    assert (await waiting).removed_names == ["0", "1"]
    assert (await failure(anext(stalled))).reason == "SLOW_WATCHER"


async def test_ended_tasks_leave_the_record_after_an_hour():
    async with World() as world:
        await world.deploy()
        await world.deploy(build="2")
        everything = api.ListTasksRequest(show_ended=True)
        assert len((await world.cluster.ListTasks(everything)).tasks) == 2
        await asyncio.sleep(3700)
        assert len((await world.cluster.ListTasks(everything)).tasks) == 1
        assert len(world.databases["cluster"].read("spec")) == 1
