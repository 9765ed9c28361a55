"""Drains an interrupted host by its deadline. It asks nothing of the cloud, which may be slow."""

import asyncio
from collections.abc import Callable

from changeover import api
from changeover.capacity.cloud import SPOT, Instance
from changeover.capacity.group_controller import Shared
from changeover.capacity.hosts import HostView, drain_owner, drain_reason
from changeover.runtime.clock import wait_for_event
from changeover.runtime.errors import Code, ServiceError
from changeover.runtime.rpc.paging import every_page
from changeover.specs.units import MINUTE, SECOND, duration, format_time, nanos

_LEAST_LEAD = 10 * SECOND
# One slow app must not cost its neighbours the whole of their time to be replaced.
_LONGEST_LEAD = MINUTE
_RECHECK = 5 * SECOND


class Interruptions:
    """The loop that drains each host whose instance the cloud is about to take back."""

    def __init__(self, shared: Shared, find: Callable[[str], tuple[str, Instance] | None]) -> None:
        """`find` gives a managed instance and its group, by id."""
        self._shared = shared
        self._env = shared.env
        self._find = find
        self._woken = asyncio.Event()
        shared.notices.listeners.append(lambda _: self._woken.set())

    async def run(self) -> None:
        while True:
            self._woken.clear()
            doomed = {
                name: nanos(warnings.reclaim_time)
                for name, warnings in self._shared.notices.current().items()
                if warnings.HasField("reclaim_time") and not self._shared.settings.dry_run
            }
            wait, failure = _RECHECK if doomed else None, None
            try:
                await self._evacuate(doomed)
            except ServiceError as error:
                wait, failure = SECOND, error
            self._shared.errors.report("evacuation", failure)
            await wait_for_event(self._woken, wait)

    async def _evacuate(self, doomed: dict[str, int]) -> None:
        ours = [found for name in doomed if (found := self._find(name))]
        if not ours:
            return
        await self._env.store.commit()
        view = await self._shared.hosts.hosts_and_drains()
        failures = []
        for group, instance in ours:
            if instance.market != SPOT:
                continue
            try:
                await self._drain(view, group, instance, doomed[instance.id])
            except ServiceError as error:
                failures.append(error)
            except Exception as error:
                self._env.report_bug(error, group=group)
        if failures:
            raise failures[0]

    async def _drain(self, view: HostView, group: str, instance: Instance, end: int) -> None:
        host = view.match(instance).host
        if host is None:
            return
        drain = view.drains.get(host.name)
        force_time = max(end - await self._lead(host.name), self._env.clock())
        if drain and 0 < nanos(drain.deadline_time) <= force_time + SECOND:
            return
        request = api.DrainHostsRequest(
            hosts=[host.name],
            deadline=duration(max(force_time - self._env.clock(), 0)),
            reason=drain_reason(group, instance.id),
            owner=drain_owner(group, instance.id),
        )
        await self._env.peers.bounce().DrainHosts(request)
        self._env.events.record(
            "spot.interrupted",
            f"group {group} loses {instance.id} at {format_time(end)}; what is still on "
            f"{host.name} at {format_time(force_time)} is stopped by force",
            host=host.name,
        )

    async def _lead(self, host: str) -> int:
        """How long the slowest task there takes from its withdrawal to its end."""
        cluster, bounce = self._env.peers.cluster(), self._env.peers.bounce()
        pages = every_page(cluster.ListTasks, api.ListTasksRequest(host=host))
        lead = _LEAST_LEAD
        for name in sorted({task.app async for page in pages for task in page.tasks}):
            try:
                spec = (await bounce.GetApp(api.GetAppRequest(name=name))).app.spec
                stop = (spec.drain.delay, spec.task.serve_after_deletion, spec.task.kill_grace)
                lead = max(lead, sum(map(nanos, stop)))
            except ServiceError as error:
                if error.code != Code.NOT_FOUND:  # Which means that it is another scheduler's.
                    raise
        return min(lead, _LONGEST_LEAD)
