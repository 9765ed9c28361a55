"""The loop that carries out each step of the drains, and says what they are waiting for."""

import asyncio
from collections import Counter, defaultdict

from changeover import api
from changeover.bounce import OWNER
from changeover.bounce.guard.statuses import GuardStatuses
from changeover.bounce.maintenance import drain_step
from changeover.bounce.maintenance.drain_step import HostFacts
from changeover.bounce.maintenance.drains import Drains
from changeover.bounce.maintenance.foreign_workloads import waiting_for_others
from changeover.bounce.maintenance.turns import Batch, Turns
from changeover.bounce.one_offs.step import waiting_for_one_off
from changeover.bounce.registry import AppRegistry
from changeover.fastcore import NEVER, TaskFacts
from changeover.runtime.environment import Environment
from changeover.runtime.errors import ServiceError
from changeover.runtime.mirror import Changes
from changeover.runtime.work_queue import WorkQueue
from changeover.specs.guarded import GUARD
from changeover.specs.one_offs import ONE_OFF
from changeover.specs.predicates import is_draining, is_stuck
from changeover.specs.units import MINUTE, SECOND

Drain = api.Drain
Refusals = dict[str, list[api.Blocker]]  # By host.

_RETRY = SECOND // 2
_REFRESH_REFUSALS = 2 * SECOND
_BACKSTOP = MINUTE


class DrainLoop:
    """Sets hosts' modes, and asks the gate for the tasks on them that are not our apps'."""

    def __init__(
        self, env: Environment, apps: AppRegistry, drains: Drains, guarded: GuardStatuses
    ) -> None:
        self._env = env
        self._apps = apps
        self._drains = drains
        self._guarded = guarded
        self._mirror = apps.mirror
        self._cluster = env.peers.cluster()
        self._sla = env.peers.sla()
        self._queue = WorkQueue(env.clock)  # Of hosts.
        self._waiting_on = defaultdict[str, set[str]](set)  # By app: hosts that show its blockers.
        self._to_sync: dict[str, None] = {}  # Hosts whose mode may not be what their drain wants.
        # Or a kill that was asked for a drain could arrive after the release that ends it.
        self._calling = asyncio.Lock()
        self._turns = Turns()
        self._overdue: set[str] = set()
        for host in drains.by_host:
            self._follow_drain(host)
        drains.listeners.append(self._follow_drain)
        apps.listeners.append(self._follow_app)
        guarded.listeners.append(self._follow_app)
        apps.mirror.listeners.append(self._follow_cluster)

    async def run(self) -> None:
        while True:
            hosts = await self._queue.due()
            try:
                await self._mirror.reach()
                hosts = self._with_next_in_line(hosts)
                self._step(self._drains_of(hosts))
                await self.sync_hosts()
                async with self._calling:
                    refusals = await self._remove_tasks_of_others(self._drains_of(hosts))
            except ServiceError as error:
                blocker = api.Blocker(kind=api.Blocker.KIND_DISCONNECTED, message=error.message)
                refusals = {host: [blocker] for host in hosts}
                for host in hosts:
                    self._queue.after(host, _RETRY)
            self._publish(self._drains_of(hosts), refusals)
            for drain in _in_state(self._drains_of(hosts), Drain.STATE_DRAINING):
                self._queue.after(drain.host, _BACKSTOP)

    async def sync_hosts(self) -> None:
        """Give each host the mode that its drain wants, and return once the mirror shows it."""
        async with self._calling:
            await self._env.store.commit()
            names, self._to_sync = self._to_sync, {}
            try:
                await self._set_modes(list(names))
            except BaseException:
                self._to_sync.update(names)
                raise

    async def _set_modes(self, names: list[str]) -> None:
        request, reopened = api.SetMaintenanceRequest(also_absent_hosts=True), []
        for name in names:
            host, drain = self._mirror.hosts.get(name), self._drains.by_host.get(name)
            if drain is None and host and host.maintenance.mode and host.maintenance.owner != OWNER:
                continue
            wanted = drain_step.maintenance_for(drain, name in self._drains.awaiting_run)
            if host is None or host.maintenance != wanted:
                request.hosts[name].CopyFrom(wanted)
            if host and is_draining(host) and wanted.mode < api.Maintenance.MODE_DRAINING:
                reopened += [task.id for task in self._tasks_of_others(name)]
        if reopened:  # What was asked for a drain ends with it.
            release = api.ReleasePermitsRequest(task_ids=reopened, holder=OWNER)
            await self._sla.ReleasePermits(release)
        if request.hosts:
            await self._mirror.reach((await self._cluster.SetMaintenance(request)).revision)

    def _with_next_in_line(self, hosts: list[str]) -> list[str]:
        """A step may end each of these drains, and so give as many others their turn."""
        found = dict.fromkeys(hosts)
        for name, count in Counter(drain.batch for drain in self._drains_of(hosts)).items():
            if batch := self._turns.batches.get(name):
                free = max(batch.limit - len(batch.draining), 0)
                found.update(dict.fromkeys(batch.first(free + min(count, batch.limit))))
        return list(found)

    def _drains_of(self, hosts: list[str]) -> list[Drain]:
        return [self._drains.by_host[host] for host in hosts if host in self._drains.by_host]

    def _step(self, drains: list[Drain]) -> None:
        batches = self._turns.batches
        others = {d.batch: len(batches[d.batch].draining) for d in drains if d.batch in batches}
        for drain in drains:
            if drain.batch in batches and drain.host in batches[drain.batch].draining:
                others[drain.batch] -= 1
        step = drain_step.step(drains, self._facts_of, self._env.clock(), others)
        for host, state in step.states.items():
            self._drains.enter(self._drains.by_host[host], state)
        for host in step.overdue:
            if host not in self._overdue:
                for task in self._mirror.tasks_on(host):
                    self._apps.to_plan.soon(task.app)
        self._overdue.difference_update(drain.host for drain in drains)
        self._overdue.update(step.overdue)
        for drain in drains:
            if (when := drain_step.next_time(drain, self._env.clock())) != NEVER:
                self._queue.at(drain.host, when)

    async def _remove_tasks_of_others(self, drains: list[Drain]) -> Refusals:
        """Other schedulers' tasks go through the gate too; replacing them is for their owners."""
        request = api.KillTasksRequest(holder=OWNER, min_revision=self._mirror.revision)
        for drain in _in_state(drains, Drain.STATE_DRAINING):
            force = drain_step.force_of(drain, self._env.clock())
            fallback = drain.fallback_policy if drain.HasField("fallback_policy") else None
            for task in self._tasks_of_others(drain.host):
                removal = drain_step.removal_from(drain, task.id, api.CAUSE_DRAIN, force)
                request.apps.add(app=task.app, removals=[removal], fallback_policy=fallback)
        refusals: Refusals = {}
        if request.apps:
            for permit in (await self._sla.KillTasks(request)).permits:
                if permit.HasField("blocker"):
                    refusals.setdefault(permit.host, []).append(permit.blocker)
                    self._queue.after(permit.host, _REFRESH_REFUSALS)
        return refusals

    def _publish(self, drains: list[Drain], refusals: Refusals) -> None:
        for drain in _in_state(drains, Drain.STATE_DRAINING):
            blockers = [*refusals.get(drain.host, ()), *self._blockers_on(drain.host)]
            self._drains.publish(drain, drain_step.as_seen_from(drain, blockers))
        for name in dict.fromkeys(drain.batch for drain in drains):
            if batch := self._turns.batches.get(name):
                self._publish_queue(batch)
        for drain in _in_state(drains, Drain.STATE_QUEUED):
            self._publish_wait(drain)
        for drain in _in_state(drains, Drain.STATE_SCHEDULED, Drain.STATE_DRAINED):
            self._drains.publish(drain, [])

    def _publish_queue(self, batch: Batch) -> None:
        """Only its first host is told whose turn it is, until the wait becomes hopeless for all."""
        was_stuck = batch.is_stuck
        batch.is_stuck = bool(batch.draining) and all(map(is_stuck, batch.draining.values()))
        for drain in self._drains_of(batch.first(1 if batch.is_stuck == was_stuck else None)):
            self._publish_wait(drain)

    def _publish_wait(self, drain: Drain) -> None:
        batch = self._turns.batches.get(drain.batch, Batch(drain.max_parallel))
        ahead = list(batch.draining) if batch.first(1) == [drain.host] else []
        blocker = drain_step.waiting_for_turn(drain, ahead, batch.is_stuck)
        self._drains.publish(drain, drain_step.as_seen_from(drain, [blocker]))

    def _blockers_on(self, host: str) -> list[api.Blocker]:
        blockers: list[api.Blocker] = []
        if self._is_closed(host):
            ours = filter(self._apps.owns, self._drains.left_on(host))
            for app in dict.fromkeys(task.app for task in ours):
                blockers += self._apps.statuses.get(app, api.AppStatus()).blockers
            blockers += self._guarded.blockers_on(host)
            one_offs = [task for task in self._drains.left_on(host) if task.owner == ONE_OFF]
            blockers += map(waiting_for_one_off, one_offs)
            for task in self._mirror.tasks_on(host):
                self._waiting_on[task.app].add(host)
        return blockers + waiting_for_others(host, self._mirror)

    def _facts_of(self, host: str) -> HostFacts:
        is_busy = self._drains.left_on(host) or waiting_for_others(host, self._mirror)
        return HostFacts(self._is_closed(host), is_empty=not is_busy)

    def _is_closed(self, host: str) -> bool:
        known = self._mirror.hosts.get(host)
        return known is None or is_draining(known)

    def _tasks_of_others(self, host: str) -> list[TaskFacts]:
        """Not the guard's, which moves those itself, replacements first; nor one-offs."""
        left = (task for task in self._drains.left_on(host) if not self._apps.owns(task))
        return [task for task in left if task.owner not in (GUARD, ONE_OFF)]

    def _follow_drain(self, host: str) -> None:
        self._to_sync[host] = None
        self._overdue.discard(host)
        self._queue.soon(host)
        if left := self._turns.file(host, self._drains.by_host.get(host)):
            for next_in_line in left.first(1):
                self._queue.soon(next_in_line)

    def _follow_app(self, app: str) -> None:
        for host in sorted(self._waiting_on.pop(app, ())):
            self._queue.soon(host)

    def _follow_cluster(self, changes: Changes) -> None:
        self._to_sync.update(dict.fromkeys(changes.hosts))
        drains = self._drains.by_host
        drained = (
            drains if changes.connection else (t.host for t in changes.tasks if t.host in drains)
        )
        for host in (*changes.hosts, *drained):
            self._queue.soon(host)


def _in_state(drains: list[Drain], *states: Drain.State.ValueType) -> list[Drain]:
    return [drain for drain in drains if drain.state in states]
