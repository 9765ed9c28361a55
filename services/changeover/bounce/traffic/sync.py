"""One worker for each app that has a balancer. What it finds goes on the tasks' records.

The planner and the gate read only those marks, so a slow balancer holds up nothing but its own app.
"""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence

import aiohttp

from changeover import api
from changeover.bounce.registry import AppRegistry
from changeover.bounce.traffic.balancer import Balancer, Finding, Holds
from changeover.bounce.traffic.drain_only import Switched
from changeover.bounce.traffic.haproxy import Haproxy
from changeover.bounce.traffic.http_drain import CONCURRENT_CALLS, Hacheck, HttpCalls, Switch, Web
from changeover.runtime.clock import wait_for_event
from changeover.runtime.environment import Environment
from changeover.runtime.errors import ServiceError
from changeover.runtime.fair_share import FairShare
from changeover.runtime.mirror import Changes
from changeover.runtime.work_queue import WorkQueue
from changeover.specs.predicates import is_endpoint
from changeover.specs.text import counted
from changeover.specs.traffic import has_balancer
from changeover.specs.units import SECOND, format_time, nanos

Task = api.Task

_QUICKEST_POLL = SECOND // 10
_SLOWEST_POLL = 2 * SECOND  # While something is awaited.


def overdue_at(task: Task, drain: api.DrainSettings) -> int:
    return nanos(task.withdrawal.time) + nanos(drain.delay) + nanos(drain.deadline)


def describe(
    spec: api.AppSpec, tasks: Sequence[Task], findings: Mapping[str, Finding], now: int
) -> list[api.Blocker]:
    waiting = [task for task in tasks if task.id in findings and not findings[task.id].is_settled]
    blockers = []
    if leaving := [task for task in waiting if task.HasField("withdrawal")]:
        first = min(leaving, key=lambda task: nanos(task.withdrawal.time))
        due = overdue_at(first, spec.drain)
        message = f"traffic has not left {counted(len(leaving), 'task')} of {spec.name}"
        message += f" ({first.id}: {findings[first.id].note})"
        if due <= now:
            message += f"; that was due by {format_time(due)}, so no more tasks are withdrawn"
        blockers.append(
            api.Blocker(kind=api.Blocker.KIND_BALANCER, message=message, stuck=due <= now)
        )
    if entering := [task for task in waiting if not task.HasField("withdrawal")]:
        message = f"the balancer has not admitted {counted(len(entering), 'task')} of {spec.name}"
        message += f" ({entering[0].id}: {findings[entering[0].id].note})"
        blockers.append(api.Blocker(kind=api.Blocker.KIND_BALANCER, message=message))
    return blockers


class Traffic:
    """Keeps every app's balancer in step with its tasks, and says what each is waiting for."""

    _session: aiohttp.ClientSession

    def __init__(self, env: Environment, apps: AppRegistry) -> None:
        self._env = env
        self._apps = apps
        self._mirror = apps.mirror
        self._cluster = env.peers.cluster()
        self._holds = Holds(env)
        self._calls = FairShare(CONCURRENT_CALLS)
        self._to_look_at = WorkQueue(env.clock)
        self._workers: dict[str, asyncio.Event] = {}
        self._blockers: dict[str, list[api.Blocker]] = {}
        self._marked: set[str] = set()  # Apps whose tasks may bear a balancer's marks.
        apps.listeners.append(self._to_look_at.soon)
        apps.mirror.listeners.append(self._follow)

    def blockers_of(self, app: str) -> list[api.Blocker]:
        return self._blockers.get(app, [])

    async def run(self) -> None:
        connector = aiohttp.TCPConnector(force_close=True, limit=0)
        async with (
            aiohttp.ClientSession(
                connector=connector, cookie_jar=aiohttp.DummyCookieJar()
            ) as self._session,
            asyncio.TaskGroup() as group,
        ):
            while True:
                for name in await self._to_look_at.due():
                    state, has_marks = self._apps.states.get(name), self._has_marks(name)
                    if name in self._workers:
                        self._workers[name].set()
                    elif state and (has_balancer(state.app.spec.drain) or has_marks):
                        self._workers[name] = asyncio.Event()
                        group.create_task(self._work(state.app.spec))

    async def _work(self, spec: api.AppSpec) -> None:
        name, woken, delay = spec.name, self._workers[spec.name], _QUICKEST_POLL
        while True:
            woken.clear()
            # A deleted app gets one last round, which takes its servers out.
            state = self._apps.states.get(name)
            spec = state.app.spec if state else spec
            balancer, is_settled = None, False
            with contextlib.suppress(ServiceError):
                await self._mirror.reach()
                balancer = self._balancer(spec)
                is_settled = await self._step(spec, balancer)
            if is_settled and not (state and balancer):
                break
            delay = _QUICKEST_POLL if is_settled else min(delay * 5 // 4, _SLOWEST_POLL)
            await wait_for_event(woken, balancer.poll_at_rest if balancer and is_settled else delay)
        del self._workers[name]
        if woken.is_set():
            self._to_look_at.soon(name)

    async def _step(self, spec: api.AppSpec, balancer: Balancer | None) -> bool:
        """Returns whether nothing is awaited."""
        tasks = [task.record() for task in self._mirror.tasks_of(spec.name)]
        if balancer is None:
            findings = {}
            await self._mark(
                [_mark(task, Task.ROUTING_UNSPECIFIED, False) for task in tasks if task.routing]
            )
            for task_id in list(self._holds.of(spec.name)):
                self._holds.drop(spec.name, task_id)
        else:
            # First of all, so that a task which is put back does not count until it is undrained.
            withdrawn = [task for task in tasks if task.HasField("withdrawal")]
            await self._mark(
                [
                    _mark(task, Task.ROUTING_NOT_ROUTED, task.withdrawal.drained)
                    for task in tasks
                    if task.HasField("withdrawal") or (task.routing and not is_endpoint(task))
                ]
            )
            findings = await self._align(spec.name, balancer, tasks)
            self._give_up_on_overdue(spec, withdrawn, findings)
            await self._mark(
                [_found(task, findings[task.id]) for task in tasks if task.id in findings]
            )
        blockers = describe(spec, tasks, findings, self._env.clock())
        if blockers != self._blockers.pop(spec.name, []):
            self._apps.to_plan.soon(spec.name)
        if blockers:
            self._blockers[spec.name] = blockers
        return not blockers

    async def _align(
        self, app: str, balancer: Balancer, tasks: Sequence[Task]
    ) -> dict[str, Finding]:
        """Whatever a balancer's answer makes go wrong holds up this app alone."""
        try:
            return await balancer.align(tasks)
        except ServiceError:
            raise
        except Exception as error:
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            note = f"its balancer could not be followed: {type(cause).__name__}: {cause}"[:300]
            if not any(note in blocker.message for blocker in self.blockers_of(app)):
                self._env.log.error("a balancer could not be followed", app=app, exc_info=error)
            asked = [task for task in tasks if is_endpoint(task) or task.HasField("withdrawal")]
            return {task.id: Finding(False, note) for task in asked}

    def _give_up_on_overdue(
        self, spec: api.AppSpec, withdrawn: Sequence[Task], findings: dict[str, Finding]
    ) -> None:
        for task in withdrawn:
            finding = findings.get(task.id, Finding(True))
            is_overdue = (
                spec.drain.kill_at_deadline and overdue_at(task, spec.drain) <= self._env.clock()
            )
            if not finding.is_settled and is_overdue and not task.withdrawal.drained:
                message = (
                    f"{task.id} missed its deadline to drain, and is killed anyway: {finding.note}"
                )
                self._env.events.record(
                    "task.killed_undrained", message, app=spec.name, task_ids=[task.id]
                )
            is_going = is_overdue or task.HasField("kill_time")
            findings[task.id] = Finding(True) if is_going else finding

    async def _mark(self, marks: Sequence[api.TrafficMark]) -> None:
        def is_news(mark: api.TrafficMark) -> bool:
            task = self._mirror.live_task(mark.task_id)
            return task is not None and mark != _mark(task.record(), task.routing, task.is_drained)

        if news := list(filter(is_news, marks)):
            response = await self._cluster.MarkTraffic(api.MarkTrafficRequest(marks=news))
            await self._mirror.reach(response.revision)

    def _balancer(self, spec: api.AppSpec) -> Balancer | None:
        method = spec.drain.method
        if method == api.DrainSettings.METHOD_HAPROXY:
            state = self._apps.states.get(spec.name)
            versions = {name: each.task for name, each in state.versions.items()} if state else {}
            return Haproxy(spec, versions, self._holds, self._env.clock)
        switch: Switch | None = None
        web = Web(self._session, self._calls, spec.name)
        if method == api.DrainSettings.METHOD_HACHECK:
            switch = Hacheck(spec, web, self._env.clock)
        elif method == api.DrainSettings.METHOD_HTTP:
            switch = HttpCalls(spec, web)
        return Switched(spec, switch, web, self._holds) if has_balancer(spec.drain) else None

    def _has_marks(self, app: str) -> bool:
        if app in self._marked and not any(task.routing for task in self._mirror.tasks_of(app)):
            self._marked.remove(app)
        return app in self._marked

    def _follow(self, changes: Changes) -> None:
        for task in changes.tasks:
            if task.routing:
                self._marked.add(task.app)
            if task.routing or task.app in self._workers:
                self._to_look_at.soon(task.app)
        if changes.connection:
            for name in self._apps.states:
                self._to_look_at.soon(name)


def _mark(task: Task, routing: Task.Routing.ValueType, drained: bool) -> api.TrafficMark:
    return api.TrafficMark(
        task_id=task.id, order_sequence=task.order_sequence, routing=routing, drained=drained
    )


def _found(task: Task, finding: Finding) -> api.TrafficMark:
    if task.HasField("withdrawal"):
        return _mark(task, Task.ROUTING_NOT_ROUTED, finding.is_settled)
    return _mark(
        task, Task.ROUTING_ROUTED if finding.is_settled else Task.ROUTING_NOT_ROUTED, False
    )
