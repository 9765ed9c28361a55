"""Answers stay under the 4 MiB that most gRPC clients accept, however large the items."""

from changeover import api
from changeover.runtime.rpc.paging import every_page
from tests.simulation.world import World

NAMES = [f"app{number:02}" for number in range(75)]


async def test_pages_and_watches_of_large_apps_are_cut_by_bytes():
    async with World() as world:
        for name in NAMES:
            await world.apply(name, instances=0, env={"BULK": "x" * 60_000})
        pages = [each async for each in every_page(world.bounce.ListApps, api.ListAppsRequest())]
        parts = []
        async for part in world.bounce.WatchApps(api.WatchAppsRequest()):
            parts.append(part)
            if not part.more:
                break
        assert all(part.snapshot for part in parts)
        for messages in (pages, parts):
            assert [app.spec.name for each in messages for app in each.apps] == NAMES
            assert max(each.ByteSize() for each in messages) < 1.1 * 2**20
