"""The loop that takes each run's hosts a step on, and begins the next ones."""

from changeover import api
from changeover.bounce.maintenance.runs import host_step, status
from changeover.bounce.maintenance.runs.book import RunBook
from changeover.bounce.maintenance.runs.choice import choose
from changeover.bounce.maintenance.runs.fleet import Fleet, is_failing
from changeover.bounce.maintenance.runs.host_step import Change, HostFacts, Standstill
from changeover.bounce.maintenance.runs.store import Runs
from changeover.fastcore import NEVER
from changeover.runtime.environment import Environment
from changeover.runtime.errors import ServiceError
from changeover.runtime.mirror import Changes
from changeover.runtime.work_queue import WorkQueue
from changeover.specs.units import MINUTE, SECOND, nanos, timestamp

RunHost = api.RunHost

_SOON = SECOND
_BACKSTOP = MINUTE
_FIRST_RETRY, _LONGEST_RETRY = 30 * SECOND, 30 * MINUTE


class RunLoop:
    """It only asks for drains and ends them. The drain loop and the apps' plans do the rest."""

    def __init__(self, env: Environment, runs: Runs, fleet: Fleet) -> None:
        self._env = env
        self._runs = runs
        self._fleet = fleet
        self._mirror = fleet.mirror
        self._drains = fleet.drains.by_host
        self._hosts, self._books = WorkQueue(env.clock), WorkQueue(env.clock)
        self._standstills: dict[str, Standstill] = {}
        self._known_hosts: set[str] | None = None
        self._joined_at: dict[str, int] = {}  # New hosts that have taken no other's place yet.
        runs.listeners.append(self._books.soon)
        runs.host_listeners.append(self._hosts.soon)
        fleet.drains.status_listeners.append(self._follow_drain)
        fleet.apps.listeners.append(lambda _: self._look_again())
        fleet.gate.freeze_listeners.append(self._look_again)
        self._mirror.listeners.append(self._follow_cluster)

    async def run_hosts(self) -> None:
        while True:
            for host in await self._hosts.due():
                if book := self._runs.by_host.get(host):
                    with self._env.containing_bugs(host=host):
                        self._step(book, book.hosts[host])

    async def run_choices(self) -> None:
        while True:
            names, trouble = await self._books.due(), None
            try:
                await self._fleet.refresh_budgets()
            except ServiceError as error:
                trouble = api.Blocker(kind=api.Blocker.KIND_DISCONNECTED, message=error.message)
            for book in filter(None, map(self._runs.books.get, names)):
                if book.is_running:
                    self._books.after(book.name, _SOON if trouble else _BACKSTOP)
                    with self._env.containing_bugs(run=book.name):
                        self._review(book, trouble)

    # Hosts under way

    def _step(self, book: RunBook, each: RunHost) -> None:
        host, now = each.host, self._env.clock()
        if self._mirror.disconnection(each.cluster):
            return  # A host that cannot be seen has not gone, nor failed to return.
        if host in book.pending and host not in self._mirror.hosts and not book.has_ended:
            self._runs.move(book, each, RunHost.STATE_DONE, "it left the cluster")
        if host not in book.under_way and host not in book.doubted:
            return
        step = host_step.step(book, each, self._facts_of(each, now), now)
        is_cleared = now >= nanos(each.task_failure_time) + host_step.DOUBT
        if host in book.doubted and (is_cleared or isinstance(step, Change)):
            book.doubted.remove(host)
            self._runs.changed(book)
        if isinstance(step, Change):
            self._change(book, each, step)
            return
        if step.is_runner_silent and not each.handover.silent:
            each.handover.silent = True
            self._runs.save(each)
            self._runs.changed(book)
        if step.until != NEVER:
            self._hosts.at(host, step.until)

    def _change(self, book: RunBook, each: RunHost, change: Change) -> None:
        self._standstills.pop(each.host, None)
        if change.replaced_by:
            each.replaced_by = change.replaced_by
            del self._joined_at[change.replaced_by]
        if change.state == RunHost.STATE_PENDING:
            del each.pinned_apps[:]
            if change.stuck and len(book.under_way) > 1:
                # What it lacks may come back with the others, who now get a fresh chance too.
                book.is_full = True
                for other in book.under_way:
                    self._standstills.pop(other, None)
            elif change.message:
                delay = min(_FIRST_RETRY << min(each.passes, 10), _LONGEST_RETRY)
                each.retry_time.CopyFrom(timestamp(self._env.clock() + delay))
                each.passes, each.stuck = each.passes + 1, change.stuck
        self._runs.move(book, each, change.state, change.message)

    def _facts_of(self, each: RunHost, now: int) -> HostFacts:
        name, standstill = each.host, Standstill(0, now)
        host, drain = self._mirror.hosts.get(name), self._drains.get(name)
        if host and drain and each.state == RunHost.STATE_DRAINING:
            before = self._standstills.get(name)
            standstill = host_step.follow(before, drain, host.evacuation.remaining, now)
            self._standstills[name] = standstill
        return HostFacts(
            host,
            drain,
            standstill,
            heard_at=self._runs.heard_at.setdefault(name, now),
            missing_apps=self._fleet.missing_from(name, each.pinned_apps),
            newcomer="" if host else self._newcomer_for(each),
            has_failing_task=any(
                is_failing(self._mirror.tasks.get(t)) for t in each.failed_task_ids
            ),
        )

    def _newcomer_for(self, each: RunHost) -> str:
        for name, joined_at in self._joined_at.items():
            host, is_in_time = self._mirror.hosts.get(name), joined_at >= nanos(each.handover.time)
            if host and is_in_time and host.cluster == each.cluster and not host.unreachable:
                return name
        return ""

    # The next hosts

    def _review(self, book: RunBook, trouble: api.Blocker | None) -> None:
        now, gate = self._env.clock(), self._fleet.gate
        if not (book.pending or book.under_way or book.doubted):
            self._runs.set_state(book, api.Run.STATE_FINISHED)
            return
        if not (self._mirror.connected and gate.is_current):
            message = "the bounce service has no view of the cluster or of the gate"
            trouble = trouble or api.Blocker(kind=api.Blocker.KIND_DISCONNECTED, message=message)
        hold = trouble or gate.frozen("", now) or status.window_hold(book, now)
        if hold != book.hold:
            book.hold = hold
            self._runs.changed(book)
        if hold:
            self._wake_for(book, nanos(hold.until_time))
        elif book.pending and not (book.is_full and book.under_way):
            self._begin_some(book, now)

    def _begin_some(self, book: RunBook, now: int) -> None:
        if (places := book.most_at_a_time - len(book.under_way)) <= 0:
            return
        retries = {host: nanos(each.retry_time) for host, each in book.passed_over.items()}
        self._wake_for(book, min((time for time in retries.values() if time > now), default=0))
        choice = choose(
            queue=(each for host, each in book.pending.items() if retries.get(host, 0) <= now),
            out=[each for other in self._runs.books.values() for each in other.under_way.values()],
            places=places,
            zone=next((each.zone for each in book.under_way.values()), None),
            hosts=self._fleet.look(book.failed.values()),
        )
        for host, blocker in choice.blocked.items():
            each = book.passed_over[host] = book.hosts[host]
            book.obstacles[host] = blocker
            self._wake_for(book, nanos(blocker.until_time))
            if (each.message, each.stuck) != (blocker.message, blocker.stuck):
                each.message, each.stuck = blocker.message, blocker.stuck
                self._runs.changed(book)
        for each in choice.begin:
            each.begin_time.CopyFrom(timestamp(now))
            each.pinned_apps.extend([] if each.pinned_apps else self._fleet.pinned_on(each.host))
            each.stuck, book.is_full = False, False
            self._runs.move(book, each, RunHost.STATE_DRAINING)

    def _wake_for(self, book: RunBook, time: int) -> None:
        if time > self._env.clock():
            self._books.at(book.name, time)

    # News

    def _look_again(self) -> None:
        """Something has changed that may let a host begin. It is not worth a look each time."""
        for book in self._runs.books.values():
            if book.is_running:
                self._books.after(book.name, _SOON)

    def _follow_drain(self, host: str) -> None:
        if book := self._runs.by_host.get(host):
            self._hosts.soon(host)
            if host in book.failed:
                self._runs.changed(book)

    def _follow_cluster(self, changes: Changes) -> None:
        by_host = self._runs.by_host
        for host in by_host if changes.connection else changes.hosts:
            self._hosts.soon(host)
        if changes.hosts or changes.connection:
            self._note_newcomers(changes.hosts)
            self._look_again()
        for task in changes.tasks:
            if (book := by_host.get(task.host)) is None:
                continue
            each = book.hosts[task.host]
            if each.state == RunHost.STATE_REOPENED:
                self._hosts.soon(task.host)
            elif each.state != RunHost.STATE_DONE or book.has_ended:
                continue
            if task.created_at < nanos(each.handover.time) or task.id in each.failed_task_ids:
                continue
            if each.HasField("handover") and self._fleet.blames_host(task):
                each.failed_task_ids.append(task.id)
                each.task_failure_time.CopyFrom(timestamp(self._env.clock()))
                book.doubted.add(task.host)
                self._runs.save(each)

    def _note_newcomers(self, changed: list[str]) -> None:
        if self._known_hosts is None:
            self._known_hosts = set(self._mirror.hosts) if self._mirror.connected else None
            return
        for host in changed:
            if host not in self._mirror.hosts:
                self._known_hosts.discard(host)
                self._joined_at.pop(host, None)
            elif host not in self._known_hosts:
                self._known_hosts.add(host)
                if host not in self._runs.by_host:  # Or it is one of ours, reimaged.
                    self._joined_at[host] = self._env.clock()
