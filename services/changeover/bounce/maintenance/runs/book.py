"""One run with its hosts, indexed by how far each has got."""

from collections.abc import Iterable

from changeover import api
from changeover.specs.units import exact, nanos

Run = api.Run
RunHost = api.RunHost


class RunBook:
    """It stores nothing itself, so a dry run can have one too."""

    def __init__(self, run: Run, hosts: Iterable[RunHost]) -> None:
        self.run, self.spec, self.name = run, run.spec, run.spec.name
        self.hosts: dict[str, RunHost] = {}
        self.pending: dict[str, RunHost] = {}  # In the order of their turns.
        self.under_way: dict[str, RunHost] = {}
        self.failed: dict[str, RunHost] = {}
        # The rest is not worth storing.
        self.passed_over: dict[str, RunHost] = {}  # Pending, and known to be blocked.
        self.obstacles: dict[str, api.Blocker] = {}  # Of those that were not even begun.
        self.doubted: set[str] = set()  # Reopened hosts where a task has just failed.
        self.hold: api.Blocker | None = None  # Why no host may begin.
        self.is_full = False  # A host found no way out while others were out: one must end first.
        self.last_position = 0
        for each in sorted(hosts, key=lambda each: each.position):
            self.file(each)

    def file(self, each: RunHost) -> None:
        """After a change of its state. A pending host goes to the back of the queue."""
        self.hosts[each.host] = each
        self.last_position = max(self.last_position, each.position)
        for index in (self.pending, self.under_way, self.failed, self.passed_over, self.obstacles):
            index.pop(each.host, None)
        if each.state == RunHost.STATE_PENDING:
            self.pending[each.host] = each
            if each.message:
                self.passed_over[each.host] = each
        elif each.state == RunHost.STATE_FAILED:
            self.failed[each.host] = each
        elif each.state != RunHost.STATE_DONE:
            self.under_way[each.host] = each

    def put_first(self, each: RunHost) -> None:
        each.position = next(iter(self.pending.values())).position - 1
        self.pending = {each.host: each} | self.pending

    @property
    def is_running(self) -> bool:
        return self.run.state == Run.STATE_RUNNING

    @property
    def has_ended(self) -> bool:
        return self.run.state in (Run.STATE_FINISHED, Run.STATE_CANCELLED)

    @property
    def most_at_a_time(self) -> int:
        share = exact(self.spec.max_parallel_percentage) * len(self.hosts) // 100
        return self.spec.max_parallel or max(share, 1)

    @property
    def host_time(self) -> int:
        return nanos(self.run.host_time) or nanos(self.spec.host_time)

    def claims(self, host: str) -> bool:
        """No other run may have the host."""
        return host in self.under_way or (host in self.pending and not self.has_ended)
