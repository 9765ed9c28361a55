"""The RPCs of BounceService that take hosts out of service and put them back."""

import contextlib
from collections.abc import AsyncIterator, Sequence

from changeover import api
from changeover.bounce.maintenance.drain_loop import DrainLoop
from changeover.bounce.maintenance.drains import Drains
from changeover.bounce.maintenance.requests import asked_drain, asked_schedule, known_hosts
from changeover.runtime.environment import Environment
from changeover.runtime.errors import ServiceError
from changeover.runtime.mirror import ClusterMirror
from changeover.runtime.rpc.paging import page
from changeover.runtime.rpc.request_ids import RequestIds
from changeover.runtime.rpc.watch import Part
from changeover.runtime.serving.dispatch import actor


class DrainServicer:
    def __init__(
        self,
        env: Environment,
        mirror: ClusterMirror,
        drains: Drains,
        loop: DrainLoop,
        request_ids: RequestIds,
    ) -> None:
        self._env = env
        self._mirror = mirror
        self._drains = drains
        self._loop = loop
        self._request_ids = request_ids

    async def ScheduleHosts(self, request: api.ScheduleHostsRequest) -> api.ScheduleHostsResponse:
        asked = asked_schedule(request, self._env.new_id(), actor.get())
        return api.ScheduleHostsResponse(drains=await self._request("schedule", request, asked))

    async def DrainHosts(self, request: api.DrainHostsRequest) -> api.DrainHostsResponse:
        asked = asked_drain(request, self._env.new_id(), actor.get(), self._env.clock())
        return api.DrainHostsResponse(drains=await self._request("drain", request, asked))

    async def UndrainHosts(self, request: api.UndrainHostsRequest) -> api.UndrainHostsResponse:
        hosts = await known_hosts(request.hosts, self._mirror, self._drains.by_host)
        if self._is_new(f"/undrain/{hosts[0]}", request):
            for drain in self._drains_of(hosts):
                if request.owner in ("", drain.owner.name):
                    self._drains.end(drain.host, actor.get())
        await self._sync_hosts()
        return api.UndrainHostsResponse()

    async def ListDrains(self, request: api.ListDrainsRequest) -> api.ListDrainsResponse:
        drains, token = page(self._drains.by_host, request, self._drains.by_host.__getitem__)
        return api.ListDrainsResponse(drains=drains, next_page_token=token)

    def WatchDrains(self, _: api.WatchDrainsRequest) -> AsyncIterator[api.WatchDrainsResponse]:
        drains = self._drains.by_host

        def describe(part: Part[str]) -> api.WatchDrainsResponse:
            return api.WatchDrainsResponse(
                snapshot=part.snapshot,
                more=part.more,
                drains=[drains[host] for host in part.keys if host in drains],
                removed_hosts=[host for host in part.keys if host not in drains],
            )

        return self._drains.feed.watch(drains.keys, describe)

    async def _request(
        self,
        action: str,
        request: api.ScheduleHostsRequest | api.DrainHostsRequest,
        asked: api.Drain,
    ) -> list[api.Drain]:
        hosts = await known_hosts(request.hosts, self._mirror, self._drains.by_host)
        if self._is_new(f"/{action}/{hosts[0]}", request):
            self._drains.request(asked, hosts)
        await self._sync_hosts()
        return self._drains_of(hosts)

    def _is_new(self, subject: str, request: object) -> bool:
        if self._request_ids.is_repeat(subject, request):
            return False
        self._request_ids.keep(subject, request)
        return True

    def _drains_of(self, hosts: Sequence[str]) -> list[api.Drain]:
        return [self._drains.by_host[host] for host in hosts if host in self._drains.by_host]

    async def _sync_hosts(self) -> None:
        """So that the caller's next look at the hosts shows the change. The loop retries anyway."""
        with contextlib.suppress(ServiceError):
            await self._loop.sync_hosts()
