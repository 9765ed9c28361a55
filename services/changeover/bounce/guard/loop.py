"""Carries out each guarded workload's next step: its record, then its kills, then its holds."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence

from changeover import api
from changeover.bounce.guard.snapshot import Snapshot, View, guarded_tasks, snapshot_of
from changeover.bounce.guard.statuses import GuardStatuses
from changeover.bounce.guard.step import Step, next_step, with_outlook
from changeover.bounce.reconcile.removals import Removals
from changeover.runtime.environment import Environment
from changeover.runtime.errors import ServiceError
from changeover.runtime.mirror import Changes, ClusterMirror
from changeover.runtime.rpc.paging import every_page
from changeover.runtime.work_queue import WorkQueue
from changeover.specs.guarded import GUARD, GUARD_HEARTBEAT, guard_record
from changeover.specs.policies import record_floor
from changeover.specs.predicates import copy_of, is_draining
from changeover.specs.units import MINUTE, SECOND

_BATCH = 200
_RETRY = SECOND // 2
_REFRESH_MOVES = 2 * SECOND  # The gate's reasons, and deadlines, change without any news.
_RETRY_NAME = MINUTE
_MOST_BLOCKERS = 10


class GuardLoop:
    """Keeps nothing that a restart would miss: requests, holds and kills are stored elsewhere."""

    _removals: Removals

    def __init__(
        self,
        env: Environment,
        mirror: ClusterMirror,
        drains: Mapping[str, api.Drain],
        statuses: GuardStatuses,
    ) -> None:
        self._env = env
        self._mirror = mirror
        self._view = View(
            mirror.table,
            is_draining=lambda host: host in mirror.hosts and is_draining(mirror.hosts[host]),
            is_cordoned=lambda host: host in mirror.hosts and mirror.hosts[host].cordoned,
            drains=drains,
        )
        self._statuses = statuses
        self._cluster, self._sla = env.peers.cluster(), env.peers.sla()
        self._queue = WorkQueue(env.clock)
        self._recorded: set[str] = set()  # Apps that may have an SLA record of ours.
        self._ordered: dict[str, api.WorkloadOrder] = {}  # As their engines last heard.
        self._held_up_at = 0  # By a service that is away, or that cannot store anything.
        mirror.listeners.append(self._follow)

    async def run(self) -> None:
        await self._find_records()
        self._removals = Removals(self._env, self._mirror, GUARD, self._recorded)
        while True:
            due = await self._queue.due()
            for first in range(0, len(due), _BATCH):
                batch = due[first : first + _BATCH]
                try:
                    await self._mirror.reach()
                    await self._advance(batch)
                except ServiceError as error:
                    for app in batch:
                        self._hold_up(app, error)

    async def run_heartbeat(self) -> None:
        """An engine that stops hearing this fails open, rather than refuse evictions for ever."""
        while True:
            await asyncio.sleep(GUARD_HEARTBEAT / SECOND)
            is_working = (
                self._mirror.connected and self._env.clock() > self._held_up_at + 4 * _RETRY
            )
            if self._mirror.workloads and is_working:
                with contextlib.suppress(ServiceError):
                    await self._send([])

    async def _send(self, orders: Sequence[api.WorkloadOrder]) -> None:
        """An engine takes any word from us as proof that the gate is up too, so that is checked."""
        await self._sla.GetFreeze(api.GetFreezeRequest())
        await self._cluster.OrderWorkloads(api.OrderWorkloadsRequest(orders=orders))

    async def _find_records(self) -> None:
        """A workload may have gone while we were away, and left its record behind."""
        while True:
            try:
                async for page in every_page(self._sla.ListAppRecords, api.ListAppRecordsRequest()):
                    self._recorded.update(each.app for each in page.records if each.owner == GUARD)
                break
            except ServiceError:
                await asyncio.sleep(_RETRY / SECOND)
        for app in sorted(self._recorded):
            self._queue.soon(app)

    async def _advance(self, apps: Sequence[str]) -> None:
        workloads = [self._mirror.workloads[app] for app in apps if app in self._mirror.workloads]
        for app in [app for app in apps if app not in self._mirror.workloads]:
            await self._forget(app)
        errors = await self._removals.write_records([guard_record(each) for each in workloads])
        orders, planned = [], {}
        for workload in workloads:
            app, error = workload.app, errors.get(workload.app)
            if error and error.reason == "OTHER_OWNER":
                orders.append(self._stand_down(workload, error))
                continue
            self._note_record(workload)
            if error:
                self._hold_up(app, error)
            elif blocker := self._mirror.disconnection(workload.cluster):
                self._show_only(app, blocker)
            elif self._mirror.workloads.get(app) is workload:  # Or its record is out of date.
                seen = snapshot_of(workload, self._view, self._env.clock())
                planned[app] = seen, next_step(seen)
        await self._removals.release([t for _, step in planned.values() for t in step.revivals])
        refusals = await self._removals.ask({a: step.removals for a, (_, step) in planned.items()})
        for app, (seen, step) in planned.items():
            status = _status(seen, step, refusals.get(app, []))
            self._statuses.publish(app, status)
            waiting_for = status.blockers[0].message if status.blockers else ""
            order = api.WorkloadOrder(app=app, hold_task_ids=step.holds, waiting_for=waiting_for)
            is_carried_out = set(step.holds) == {each.task_id for each in seen.workload.held_tasks}
            if order != self._ordered.get(app) or not is_carried_out:
                orders.append(order)
            if seen.next_available_at:
                self._queue.at(app, seen.next_available_at)
            if step.moves or step.revivals or not is_carried_out:
                self._queue.after(app, _REFRESH_MOVES)
        if orders:
            # Noted first, so that a reconnection during the call makes us send them again.
            self._ordered.update((order.app, order) for order in orders)
            await self._send(orders)

    def _note_record(self, workload: api.GuardedWorkload) -> None:
        if workload.app not in self._recorded:
            self._recorded.add(workload.app)
            self._env.events.record(
                "guard.began", f"the {workload.kind} is guarded", app=workload.app
            )

    async def _forget(self, app: str) -> None:
        # A cluster service that has just started knows its tasks, but not yet their workloads.
        if tasks := guarded_tasks(self._mirror.table, app):
            if blocker := self._mirror.disconnection(tasks[0].cluster):
                self._show_only(app, blocker)
            return
        self._ordered.pop(app, None)
        self._statuses.publish(app, None)
        if app in self._recorded:
            await self._removals.delete_record(app)
            self._recorded.remove(app)
            self._env.events.record("guard.ended", "it is no longer guarded", app=app)

    def _stand_down(self, workload: api.GuardedWorkload, error: ServiceError) -> api.WorkloadOrder:
        message = f"it is not guarded, as its name is taken: {error.message}"
        blocker = api.Blocker(
            kind=api.Blocker.KIND_HELD, app=workload.app, message=message, stuck=True
        )
        self._statuses.publish(
            workload.app, api.GuardStatus(workload=workload, blockers=[blocker], name_is_taken=True)
        )
        self._queue.after(workload.app, _RETRY_NAME)
        return api.WorkloadOrder(app=workload.app, refusal=message)

    def _hold_up(self, app: str, error: ServiceError) -> None:
        if error.is_transient:
            self._held_up_at = self._env.clock()
        self._ordered.pop(app, None)
        self._show_only(app, api.Blocker(kind=api.Blocker.KIND_DISCONNECTED, message=error.message))
        self._queue.after(app, _RETRY)

    def _show_only(self, app: str, blocker: api.Blocker) -> None:
        """The numbers stay as they were last known."""
        status = copy_of(self._statuses.by_app.get(app, api.GuardStatus()))
        if app in self._mirror.workloads:
            status.workload.CopyFrom(self._mirror.workloads[app])
        if status.HasField("workload"):
            del status.blockers[:]
            status.blockers.append(blocker)
            self._statuses.publish(app, status)

    def _follow(self, changes: Changes) -> None:
        mirror = self._mirror
        hosts = changes.hosts if mirror.workloads else ()  # After a restart, that is all of them.
        tasks = [*changes.tasks, *(task for host in hosts for task in mirror.tasks_on(host))]
        apps = [*changes.workloads, *(task.app for task in tasks if task.owner == GUARD)]
        if changes.connection:
            self._ordered.clear()
            apps += [*mirror.workloads, *self._statuses.by_app]
        for app in apps:
            self._queue.soon(app)


def _status(seen: Snapshot, step: Step, refusals: Sequence[api.Blocker]) -> api.GuardStatus:
    workload = seen.workload
    blockers = [*(with_outlook(refusal, workload) for refusal in refusals), *step.blockers]
    unique = {blocker.message: blocker for blocker in blockers}.values()
    return api.GuardStatus(
        workload=workload,
        available=seen.available,
        floor=record_floor(guard_record(workload)),
        moves=step.moves,
        blockers=sorted(unique, key=lambda blocker: not blocker.stuck)[:_MOST_BLOCKERS],
    )
