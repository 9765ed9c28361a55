"""The screens that need Kubernetes or a cloud: the real services, around stand-ins for those."""

import asyncio
import contextlib
import queue
import threading
from types import SimpleNamespace

import pytest
from grpc_health.v1.health_pb2 import HealthCheckResponse
from playwright.sync_api import expect

from changeover import api
from changeover.capacity.cloud import SPOT
from changeover.runtime.wire import SERVICES
from changeover.web import upstream
from changeover.web.listener import listen
from changeover.web.server import serve
from tests.capacity.cloud import spot_world
from tests.guard.manifests import deployment
from tests.guard.world import GuardWorld
from tests.in_browser.browser import sign_in, visit
from tests.in_browser.review import review
from tests.simulation.world import TOKEN


class InMemory:
    """Takes the place of gRPC between the page's server and a world's services."""

    def __init__(self, world, service):
        self._world, self._service = world, service
        self._transport = world.network.connect(service)
        self.stream = self._transport.stream

    async def call(self, path, request, metadata, timeout):
        if "Health" not in path:
            return await self._transport.call(path, request, metadata, timeout)
        is_up = self._service in self._world.network.dispatchers
        return HealthCheckResponse(status="SERVING" if is_up else "NOT_SERVING").SerializeToString()

    async def close(self):
        pass


@contextlib.contextmanager
def served(opening):
    """A world on real time in a thread. Gives its page's URL, and a way to run things in it."""
    started, listener = queue.Queue(), listen("127.0.0.1:0")

    async def main():
        async with opening() as world:
            patch.setattr(upstream, "GrpcTransport", lambda name, *_, **__: InMemory(world, name))
            server = asyncio.create_task(serve(listener, dict.fromkeys(SERVICES, "here"), None))
            started.put((world, asyncio.get_running_loop(), server))
            await asyncio.wait([server])

    with pytest.MonkeyPatch.context() as patch:
        thread = threading.Thread(target=lambda: asyncio.run(main()))
        thread.start()
        world, loop, server = started.get(timeout=120)
        try:
            yield SimpleNamespace(
                url=listener.url,
                world=world,
                run=lambda work: asyncio.run_coroutine_threadsafe(work, loop).result(120),
            )
        finally:
            loop.call_soon_threadsafe(server.cancel)
            thread.join()


def test_a_guarded_workload_is_listed_and_shows_its_dip(blank):
    with served(GuardWorld) as here:
        world = here.world
        here.run(world.install(deployment(replicas=2)))
        page = sign_in(blank, here.url, TOKEN)
        expect(page.get_by_role("row", name="shop.web")).to_contain_text("guarded Deployment")
        visit(page, "/apps/shop.web")
        expect(page.locator(".verdict")).to_contain_text("The floor held")

        async def lose_a_pod():
            world.server.remove("pods", world.ready()[0]["metadata"]["name"])

        here.run(lose_a_pod())
        expect(page.locator(".verdict")).to_contain_text("to 1, against a floor of 2")
        expect(page.locator(".dip").first).to_be_visible()
        review(page, "app-guarded")

        here.run(world.kill("bounce"))
        visit(page, "/")
        expect(page.get_by_text("The bounce service is not serving")).to_be_visible()
        expect(page.get_by_role("row", name="shop.web")).to_be_visible()
        review(page, "overview-outage")


def test_spot_savings_are_shown_where_groups_are_managed(blank):
    @contextlib.asynccontextmanager
    async def with_a_group():
        async with spot_world() as (world, cloud):
            cloud.add_group(market=SPOT)
            await world.until(lambda: is_priced(world))
            yield world

    async def is_priced(world):
        groups = (await world.capacity.ListScalingGroups(api.ListScalingGroupsRequest())).groups
        return groups and groups[0].cost.saving > 0

    with served(with_a_group) as here:
        page = sign_in(blank, here.url, TOKEN)
        page.get_by_role("link", name="Spot").click()
        expect(page.get_by_role("row", name="workers")).to_contain_text("4 of 4")
        expect(page.locator(".figures")).to_contain_text("% of the on-demand price")
        review(page, "spot")
