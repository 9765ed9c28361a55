"""The stored runs. A host's state and its drain change together, so they are stored together."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from changeover import api
from changeover.bounce.maintenance.drain_step import FAILED_IN_RUN, RUNS, is_for_a_run
from changeover.bounce.maintenance.drains import Drains
from changeover.bounce.maintenance.runs.book import RunBook
from changeover.bounce.maintenance.runs.requests import add_terms
from changeover.runtime.environment import Environment
from changeover.runtime.errors import not_found
from changeover.specs.predicates import copy_of
from changeover.specs.text import counted, word
from changeover.specs.units import duration, nanos, timestamp

Run = api.Run
RunHost = api.RunHost

_ENDED_RUNS_KEPT = 20
_HAS_FAILED = "failed"  # A drain's label: only work that succeeds puts this host back in service.


class Runs:
    """Every run that is unfinished, and the latest that have ended."""

    def __init__(self, env: Environment, drains: Drains) -> None:
        self.books: dict[str, RunBook] = {}
        self.by_host: dict[str, RunBook] = {}  # The latest run that has had each host.
        self.heard_at: dict[str, int] = {}  # From each host's runner. A restart renews every lease.
        self.listeners: list[Callable[[str], None]] = []  # Given a run's name.
        self.host_listeners: list[Callable[[str], None]] = []
        self._env = env
        self._drains = drains
        hosts = defaultdict[str, list[RunHost]](list)
        for each in env.store.load("run_host", RunHost).values():
            hosts[each.run].append(each)
        for run in sorted(env.store.load("run", Run).values(), key=lambda r: nanos(r.start_time)):
            self._open(RunBook(run, hosts[run.spec.name]))

    def named(self, name: str) -> RunBook:
        if name not in self.books:
            raise not_found("maintenance run", name, self.books)
        return self.books[name]

    def start(self, spec: api.RunSpec, hosts: Sequence[RunHost], actor: str) -> RunBook:
        book = RunBook(Run(spec=spec, actor=actor, start_time=timestamp(self._env.clock())), hosts)
        self._open(book)
        for each in hosts:
            self.save(each)
        self.set_state(book, Run.STATE_RUNNING, actor, counted(len(hosts), "host"))
        over = [old for old in self.books.values() if old.has_ended and not old.under_way]
        for old in over[:-_ENDED_RUNS_KEPT]:
            self._forget(old)
        return book

    def set_state(
        self, book: RunBook, state: Run.State.ValueType, actor: str = "", why: str = ""
    ) -> None:
        run, name = book.run, word(Run.State, state)
        run.state = state
        run.ClearField("end_time")
        if book.has_ended:
            run.end_time.CopyFrom(timestamp(self._env.clock()))
        for host in book.pending:
            self._drains.set_awaiting_run(host, not book.has_ended)
        message = f"the maintenance run {book.name} is {name}" + (f": {why}" if why else "")
        self._env.events.record(f"run.{name}", message, actor=actor)
        self._env.store.put("run", book.name, run)
        self.changed(book)
        for host in book.under_way:
            self._host_changed(host)

    def move(
        self, book: RunBook, each: RunHost, state: RunHost.State.ValueType, message: str = ""
    ) -> None:
        now, before = self._env.clock(), each.state
        each.state, each.message = state, message
        each.state_time.CopyFrom(timestamp(now))
        if state == RunHost.STATE_PENDING:
            each.position = book.last_position + 1
        if state == RunHost.STATE_DONE and before == RunHost.STATE_REOPENED:
            self._time_host(book, now - nanos(each.begin_time))
        if state in (RunHost.STATE_DONE, RunHost.STATE_FAILED):
            book.is_full = False
        book.file(each)
        self._align_drain(book, each, may_close=before != RunHost.STATE_WORKING)
        self._drains.set_awaiting_run(each.host, each.host in book.pending and not book.has_ended)
        self.save(each)
        is_passed_over = state == RunHost.STATE_PENDING and message
        name = "passed over" if is_passed_over else word(RunHost.State, state)
        text = f"{each.host}, in the run {book.name}: {name}" + (f"; {message}" if message else "")
        self._env.events.record(f"run.host_{name.replace(' ', '_')}", text, host=each.host)
        if state == RunHost.STATE_FAILED:
            self._count_failure(book)
        self.changed(book)

    def keep_closed(self, book: RunBook, host: str) -> None:
        """Until work on it succeeds, whatever becomes of the run."""
        if is_for_a_run(self._drains.by_host.get(host)):
            self._close(book, host, FAILED_IN_RUN, has_failed=True)

    def save(self, each: RunHost) -> None:
        self._env.store.put("run_host", f"{each.run}/{each.host}", each)
        self._host_changed(each.host)

    def changed(self, book: RunBook) -> None:
        for listener in self.listeners:
            listener(book.name)

    def _host_changed(self, host: str) -> None:
        for listener in self.host_listeners:
            listener(host)

    def _open(self, book: RunBook) -> None:
        self.books[book.name] = book
        for host, each in book.hosts.items():
            if book.claims(host) or not (host in self.by_host and self.by_host[host].claims(host)):
                self.by_host[host] = book
            if host in book.pending and not book.has_ended:
                self._drains.set_awaiting_run(host, True)
            if host in book.failed and self.by_host[host] is book and not book.has_ended:
                self.keep_closed(book, host)  # A restore fails hosts, and leaves their drains.
            if each.failed_task_ids and each.state != RunHost.STATE_FAILED:
                book.doubted.add(host)

    def _forget(self, book: RunBook) -> None:
        del self.books[book.name]
        self._env.store.delete("run", book.name)
        for host in book.hosts:
            self._env.store.delete("run_host", f"{book.name}/{host}")
            if self.by_host.get(host) is book:
                del self.by_host[host]
        self.changed(book)

    def _time_host(self, book: RunBook, took: int) -> None:
        """Quick to expect a slower host, since a window's end depends on it."""
        known = nanos(book.run.host_time) or took
        book.run.host_time.CopyFrom(duration(known + (took - known) // (2 if took > known else 5)))
        self._env.store.put("run", book.name, book.run)

    def _count_failure(self, book: RunBook) -> None:
        book.run.failures += 1
        self._env.store.put("run", book.name, book.run)
        can_stop = book.run.state in (Run.STATE_RUNNING, Run.STATE_PAUSED)
        if can_stop and book.run.failures >= book.spec.max_failures:
            why = f"{counted(book.run.failures, 'host')} failed"
            self.set_state(book, Run.STATE_STOPPED, why=why)

    def _align_drain(self, book: RunBook, each: RunHost, may_close: bool) -> None:
        drain = self._drains.by_host.get(each.host)
        if drain and drain.owner.name not in (RUNS, FAILED_IN_RUN):
            return  # Someone else answers for it.
        has_failed = drain is not None and _HAS_FAILED in drain.owner.labels
        if each.state == RunHost.STATE_FAILED or (each.host in book.pending and has_failed):
            if drain or may_close:
                self._close(book, each.host, FAILED_IN_RUN, has_failed=True)
        elif each.state == RunHost.STATE_DRAINING:
            self._close(book, each.host, RUNS, has_failed)
        elif each.state in (RunHost.STATE_PENDING, RunHost.STATE_REOPENED, RunHost.STATE_DONE):
            self._drains.end(each.host, book.run.actor)

    def _close(self, book: RunBook, host: str, owner: str, has_failed: bool) -> None:
        known = self._drains.by_host.get(host)
        drain = copy_of(known or api.Drain(host=host, state=api.Drain.STATE_DRAINING))
        if known is None:
            drain.batch = self._env.new_id()
            drain.start_time.CopyFrom(timestamp(self._env.clock()))
        labels = {"run": book.name} | ({_HAS_FAILED: "true"} if has_failed else {})
        drain.owner.CopyFrom(api.DrainOwner(name=owner, labels=labels))
        drain.actor = book.run.actor
        add_terms(drain, book.spec)
        drain.reason = f"{'for' if owner == RUNS else 'it failed in'} the run {book.name}"
        if book.spec.reason:
            drain.reason += f" ({book.spec.reason})"
        if drain != known:
            self._drains.enter(drain, drain.state)
