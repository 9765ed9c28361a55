"""Keeps a backend's servers in step with an app's endpoints, in every HAProxy that the app lists.

Each server is named after its task, and any other server in the backend is left alone.
"""

import asyncio
import contextlib
import itertools
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence

from changeover import api
from changeover.bounce.traffic.balancer import BalancerError, Finding, Holds
from changeover.bounce.traffic.haproxy_api import Backend, Row, connections_of, resolve
from changeover.bounce.traffic.haproxy_file import ServerFile, server_names
from changeover.runtime.clock import Clock
from changeover.specs.addresses import join_address
from changeover.specs.checks import checks_of
from changeover.specs.predicates import is_endpoint
from changeover.specs.text import counted
from changeover.specs.traffic import server_options
from changeover.specs.units import MILLISECOND, SECOND, format_time, nanos

_USUAL_CHECK_TIMEOUT = 5 * SECOND
# A reload that began just before a server left the file would bring it back.
_RELOAD_TAKES = SECOND
# How long the process before a reload is given to finish its requests, where it cannot be seen.
_UNSEEN_WORKER_GRACE = 5 * SECOND
_SERVER_IDS = range(2**16, 2**20)  # HAProxy's consistent hash ignores any higher bits.


class Haproxy:
    """One app's view of its HAProxies, for one round."""

    poll_at_rest = SECOND  # A restart forgets every server that is not in a file.

    def __init__(
        self, spec: api.AppSpec, versions: Mapping[str, api.TaskSpec], holds: Holds, clock: Clock
    ) -> None:
        settings = spec.drain.haproxy
        self._spec = spec
        self._versions = versions
        self._holds = holds
        self._clock = clock
        self._backends = [Backend(address, settings.backend) for address in settings.sockets]
        self._file = ServerFile(settings.server_file, spec.name, settings.backend)
        self._accepted: set[str] = set()  # The servers that some HAProxy has.

    async def align(self, tasks: Sequence[api.Task]) -> dict[str, Finding]:
        tasks = [task for task in tasks if task.ports]
        serving = [task for task in tasks if is_endpoint(task)]
        # A server leaves the file first and enters it last. So a reload never brings back one that
        # was drained, and never meets settings that HAProxy would refuse.
        file_trouble = await self._update_file(serving)
        reports = await asyncio.gather(*(self._align(each, tasks) for each in self._backends))
        file_trouble = file_trouble or await self._update_file(serving)
        findings = {}
        for task in tasks:
            if is_endpoint(task) or task.HasField("withdrawal"):
                worst = min(report[task.id] for report in reports)
                is_unsafe = worst.is_settled and file_trouble
                findings[task.id] = Finding(False, file_trouble) if is_unsafe else worst
        still_held = {t.id for t in tasks if not (is_endpoint(t) and findings[t.id].is_settled)}
        for task_id in self._holds.of(self._spec.name).keys() - still_held:
            self._holds.drop(self._spec.name, task_id)
        return findings

    async def _update_file(self, serving: Sequence[api.Task]) -> str:
        """Returns what went wrong, or nothing."""
        if not self._spec.drain.haproxy.server_file:
            return ""
        try:
            listed, wanted = await asyncio.to_thread(self._file.read), {}
            for task in serving:
                if task.id in listed:
                    wanted[task.id] = listed[task.id]
                elif task.id in self._accepted:
                    wanted[task.id] = " ".join(await self._settings_of(task))
            if wanted != listed:
                await asyncio.to_thread(self._file.write, wanted)
        except BalancerError as error:
            return f"HAProxy's server_file {error}"
        return ""

    async def _settings_of(self, task: api.Task) -> list[str]:
        return [join_address(await resolve(task.address), task.ports[0]), *self._options_of(task)]

    def _options_of(self, task: api.Task) -> list[str]:
        spec = self._versions.get(task.version, self._spec.task)
        # Without `timeout check`, HAProxy gives a check only until the next one is due.
        patience = max((nanos(c.timeout) for c in checks_of(spec)), default=_USUAL_CHECK_TIMEOUT)
        interval = min(max(patience, SECOND), 3600 * SECOND) // MILLISECOND
        check = f"check inter {interval}ms fastinter 1s downinter 1s rise 1"
        return [*check.split(), *server_options(spec.haproxy_server_options, task.ports)]

    async def _align(self, backend: Backend, tasks: Sequence[api.Task]) -> dict[str, Finding]:
        refusals: dict[str, str] = {}
        try:
            servers = await backend.servers()
            if changes := await self._change(backend, tasks, servers):
                refusals = {task_id: refusal for task_id, refusal in changes.items() if refusal}
                servers = await backend.servers()
            self._accepted.update(servers)
            findings = {task.id: _admission(task, servers.get(task.id)) for task in tasks}
            findings |= await self._departures(backend, tasks, servers)
        except BalancerError as error:
            findings = dict.fromkeys((task.id for task in tasks), Finding(False, str(error)))
        return {
            task_id: Finding(
                settled and task_id not in refusals,
                f"HAProxy at {backend.address}: {refusals.get(task_id, note)}",
            )
            for task_id, (settled, note) in findings.items()
        }

    async def _change(
        self, backend: Backend, tasks: Sequence[api.Task], servers: dict[str, Row]
    ) -> dict[str, str]:
        """Returns each server that was to change, with HAProxy's refusal if there was one."""
        held = self._holds.of(self._spec.name)
        opening = [t for t in tasks if is_endpoint(t) and (t.id not in servers or t.id in held)]
        leaving = [t for t in tasks if not is_endpoint(t) and t.id in servers]
        # One that an operator took out is not ours to put back.
        draining = {t.id: t for t in leaving if not _is(servers[t.id], "DRAIN", "MAINT")}
        closing = {
            task.id: task
            for task in leaving
            if not _is(servers[task.id], "MAINT") and self._closes_at(task) <= self._clock()
        }
        await self._holds.take([*opening, *draining.values()])
        outcomes, used_ids = {}, {row["sid"] for row in servers.values()}
        for task in (*opening, *(draining | closing).values()):
            try:
                if task.id not in servers:
                    settings = await self._settings_of(task)
                    await backend.add(task.id, [*settings, "id", _claim_id(task.id, used_ids)])
                if is_endpoint(task):
                    await backend.open(task.id, "agent-check" in self._options_of(task))
                if task.id in draining:
                    await backend.drain(task.id)
                if task.id in closing:
                    await backend.close(task.id)
                outcomes[task.id] = ""
            except BalancerError as error:
                outcomes[task.id] = str(error)
        is_ours = server_names(self._spec.name).fullmatch
        for server in filter(is_ours, servers.keys() - {task.id for task in tasks}):
            with contextlib.suppress(BalancerError):  # It may still have an idle connection.
                await backend.remove(server)
        return outcomes

    def _closes_at(self, task: api.Task) -> int:
        """Clients that stick to a withdrawn task keep it for the app's `delay`."""
        if task.health != api.Task.HEALTH_HEALTHY or not task.HasField("withdrawal"):
            return 0
        return nanos(task.withdrawal.time) + nanos(self._spec.drain.delay)

    async def _departures(
        self, backend: Backend, tasks: Sequence[api.Task], servers: dict[str, Row]
    ) -> dict[str, Finding]:
        withdrawn = [task for task in tasks if task.HasField("withdrawal")]
        if not withdrawn:
            return {}
        lingering = await backend.connections_in_old_workers()
        wait = _RELOAD_TAKES if self._spec.drain.haproxy.server_file else 0
        if not backend.sees_old_workers and await backend.uptime() < _UNSEEN_WORKER_GRACE:
            wait = _UNSEEN_WORKER_GRACE
        return {t.id: self._departure(t, servers.get(t.id), lingering, wait) for t in withdrawn}

    def _departure(
        self, task: api.Task, server: Row | None, lingering: Counter[str], wait: int
    ) -> Finding:
        if server and _is(server, "DRAIN"):
            until = format_time(max(self._closes_at(task), self._clock()))
            return Finding(False, f"clients that stick to it may use it until {until}")
        if server and not _is(server, "MAINT"):  # Even if DOWN: its next check may pass.
            return Finding(False, f"it is still {server['status']}")
        if task.state == api.Task.STATE_UNREACHABLE:
            return Finding(True)
        if connections := lingering[task.id] + (connections_of(server) if server else 0):
            return Finding(False, f"it has {counted(connections, 'connection')}")
        hold = self._holds.of(task.app).get(task.id)
        left_at = max(nanos(task.withdrawal.time), nanos(hold.time) if hold else 0)
        has_waited = not wait or self._clock() >= left_at + wait
        is_sure = has_waited or not task.HasField("first_healthy_time")
        return Finding(is_sure, "a process from before or after a reload may still be using it")


def _is(server: Row, *states: str) -> bool:
    return server["status"].startswith(states)


def _claim_id(task_id: str, used: set[str]) -> str:
    """Without one, HAProxy 2.6 hashes all added servers alike, and `balance random` skips some."""
    numbers = itertools.count(zlib.crc32(task_id.encode()))
    candidates = (str(_SERVER_IDS[number % len(_SERVER_IDS)]) for number in numbers)
    used.add(free := next(each for each in candidates if each not in used))
    return free


def _admission(task: api.Task, server: Row | None) -> Finding:
    if server is None:
        return Finding(False, "it is not in the backend")
    # It is called UP before its first check, too. After a reload, its earlier passes stand.
    is_unchecked = server["check_status"].endswith("INI")
    has_passed = "OK" in server["check_status"] or (
        is_unchecked and task.routing == api.Task.ROUTING_ROUTED
    )
    return Finding(
        _is(server, "UP") and has_passed, f"it is {server['status']} ({server['check_status']})"
    )
