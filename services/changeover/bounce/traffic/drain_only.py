"""A balancer that finds tasks by itself, as SmartStack does, and is only told which to leave."""

import asyncio
import contextlib
from collections.abc import Sequence

from changeover import api
from changeover.bounce.traffic.balancer import BalancerError, Finding, Holds
from changeover.bounce.traffic.haproxy_api import parse_stats, resolve
from changeover.bounce.traffic.http_drain import (
    HTTP_TIMEOUT,
    Hacheck,
    Switch,
    Web,
    registrations_of,
)
from changeover.specs.addresses import join_address
from changeover.specs.predicates import is_endpoint
from changeover.specs.units import SECOND, nanos


class Switched:
    """Drains and undrains an app's tasks one by one, for one round."""

    poll_at_rest = 10 * SECOND

    def __init__(self, spec: api.AppSpec, switch: Switch | None, web: Web, holds: Holds) -> None:
        self._spec = spec
        self._switch = switch
        self._web = web
        self._holds = holds

    async def align(self, tasks: Sequence[api.Task]) -> dict[str, Finding]:
        live = {task.id for task in tasks}
        ended = [
            hold.task for name, hold in self._holds.of(self._spec.name).items() if name not in live
        ]
        asked = [task for task in tasks if is_endpoint(task) or task.HasField("withdrawal")]
        pages: dict[str, asyncio.Task[set[str] | str]] = {}  # One fetch for each host.
        async with asyncio.TaskGroup() as group:
            for task in ended:
                group.create_task(self._let_go_of(task))
            for task in filter(is_endpoint, asked):
                if self._spec.drain.check_haproxy and task.address not in pages:
                    pages[task.address] = group.create_task(self._up_on(task.address))
            findings = {
                task.id: group.create_task(self._finding(task, pages.get(task.address)))
                for task in asked
            }
        return {task_id: finding.result() for task_id, finding in findings.items()}

    async def _finding(
        self, task: api.Task, page: "asyncio.Task[set[str] | str] | None"
    ) -> Finding:
        if not task.ports:
            return Finding(True)
        try:
            return await (self._admit(task, page) if is_endpoint(task) else self._drain(task))
        except BalancerError as error:
            return Finding(False, str(error))

    async def _admit(self, task: api.Task, page: "asyncio.Task[set[str] | str] | None") -> Finding:
        if self._switch and task.id in self._holds.of(task.app):
            await self._switch.undrain(task)
            self._holds.drop(task.app, task.id)
        if self._switch and await self._switch.is_draining(task):
            return Finding(False, "someone else has drained it")
        if page is None:
            return Finding(True)
        if isinstance(up := await page, str):
            raise BalancerError(up)
        is_up = join_address(await resolve(task.address), task.ports[0]) in up
        return Finding(is_up, f"the HAProxy on {task.host} does not list it as up")

    async def _drain(self, task: api.Task) -> Finding:
        had_traffic = task.state == api.Task.STATE_RUNNING and task.HasField("first_healthy_time")
        if self._switch is None or not had_traffic:
            return Finding(True)
        if not await self._switch.is_draining(task):
            await self._holds.take([task])
            await self._switch.drain(task)
        hold = self._holds.of(task.app).get(task.id)
        drained_at = nanos(hold.time if hold else task.withdrawal.time)
        return Finding(
            await self._switch.is_safe_to_kill(task, drained_at), "it is not safe to kill yet"
        )

    async def _let_go_of(self, task: api.Task) -> None:
        """hacheck knows a task only by its port, which the next task there may be given."""
        if isinstance(self._switch, Hacheck):
            with contextlib.suppress(BalancerError):
                await self._switch.undrain(task)
        self._holds.drop(task.app, task.id)

    async def _up_on(self, address: str) -> set[str] | str:
        """Each `ip:port` that this host's HAProxy has up for the app, or why that is unknown."""
        url = f"http://{join_address(address, self._spec.drain.haproxy_stats_port)}/;csv;norefresh"
        try:
            rows = parse_stats((await self._web.call("GET", url, HTTP_TIMEOUT)).text)
        except BalancerError as error:
            return f"HAProxy's statistics: {error}"
        backend = registrations_of(self._spec)[0]
        return {
            part
            for row in rows
            if row["pxname"] == backend and row.get("status", "").startswith("UP")
            for part in row.get("svname", "").split("_")
        }
