"""The checker's rules on maintenance runs and windows. They take only the product's messages."""

import math

from changeover.v1.common_pb2 import CAUSE_DELETE, CAUSE_ROLLOUT, CAUSE_SCALE_DOWN
from changeover.v1.maintenance_service_pb2 import RunHost
from changeover.v1.policy_pb2 import AppRecord, Permit
from tests.simulation.soak.checker import NEWS

# A world begins at 08:00 UTC. OPEN has the same times as WINDOWS, in seconds from then.
WINDOWS = ["Fri 09:00-09:01 Europe/Berlin", "13:32-13:33 Asia/Kolkata", "Fri 08:04-24:00 UTC"]
OPEN = [(0, 60), (120, 180), (240, 16 * 3600)]

_IN_SERVICE = (RunHost.STATE_PENDING, RunHost.STATE_DONE)


def is_open(time, length=0):
    return any(start <= time + 1e-6 and time + length <= end for start, end in OPEN)


class RunChecker:
    """It holds one run to its spec, by what its runners see and the services store."""

    def __init__(self, checker, spec, clock, beginning):
        self.hosts = {}  # As last stored.
        self._checker, self._spec = checker, spec
        self._clock, self._beginning = clock, beginning
        self._at_work = {}  # By host: when its runner asked for it.
        self._undrained_at = {}  # By an operator, who then answers for what follows.
        self._patched = set()
        self._handed_over = set()
        self._failed_at = []  # Since the run was last resumed.
        self._has_timed_a_host = False
        self._records = {}
        self._granted = set()

    # What people and runners do

    def undraining(self, hosts, is_over):
        self._undrained_at |= dict.fromkeys(hosts, self._clock() if is_over else math.inf)

    def resuming(self):
        self._failed_at.clear()

    def work_begins(self, host, asked_at):
        self._checker.note(f"work begins on {host}")
        self._checker.require(not self._is_being_patched(host), "handed to two runners", host)
        self._at_work[host] = asked_at
        self.look()

    def work_ends(self, host, succeeded):
        self._checker.note(f"work on {host} {'succeeds' if succeeded else 'fails'}")
        self._at_work.pop(host, None)
        if succeeded:
            self._patched.add(host)

    def look(self):
        for host in filter(self._is_being_patched, self._at_work):
            tasks = [life.id for life in self._checker.live(host=host)]
            self._checker.require(not tasks, "patched while tasks ran", f"{host}: {tasks}")

    def require_handed_over(self, closed_hosts):
        left = sorted(set(closed_hosts) - self._handed_over)
        self._checker.require(not left, "left closed", left)

    def _is_being_patched(self, host):
        return self._at_work.get(host, -math.inf) > self._undrained_at.get(host, -math.inf)

    # What the services store

    def stored(self, _, changes):
        records_before = dict(self._records)
        for (kind, name), body in changes.items():
            if kind == "record":
                self._records[name] = AppRecord.FromString(body or b"")
            elif kind == "run_host":
                self._host_stored(RunHost.FromString(body))
        for (kind, _), body in changes.items():
            if kind == "permit" and body:
                self._permit_stored(Permit.FromString(body), records_before)
        self._check_limits()

    def _host_stored(self, each):
        require, spec = self._checker.require, self._spec
        before, self.hosts[each.host] = self.hosts.get(each.host, RunHost()), each
        if each.state == before.state:
            return
        self._checker.note(f"{each.host} is {RunHost.State.Name(each.state)} {each.message}")
        time = self._seconds(each.state_time)
        if each.HasField("handover"):
            self._handed_over.add(each.host)
        if each.state == RunHost.STATE_DRAINING and before.state == RunHost.STATE_PENDING:
            length = 0 if self._has_timed_a_host else spec.host_time.seconds
            require(not spec.windows or is_open(time, length), "begun too late", each.host)
        elif each.state == RunHost.STATE_WORKING:
            failures = sum(failed_at < time for failed_at in self._failed_at)
            require(failures < spec.max_failures, "a bad patch spread", f"to {each.host}")
            require(not spec.windows or is_open(time), "handed over too late", each.host)
        elif each.state == RunHost.STATE_FAILED:
            self._failed_at.append(time)
        elif each.state == RunHost.STATE_DONE:
            self._has_timed_a_host = True
            require(each.host in self._patched, "done without being patched", each.host)

    def _check_limits(self):
        idle = (*_IN_SERVICE, RunHost.STATE_FAILED)
        out = [host for host, each in self.hosts.items() if each.state not in idle]
        self._checker.require(len(out) <= self._spec.max_parallel, "too many hosts out", out)
        zones = {self._checker.host_zones[host] for host in out}
        self._checker.require(len(zones) < 2 or not self._spec.one_at_a_time, "two zones out", out)

    def _permit_stored(self, permit, records_before):
        if permit.state == Permit.STATE_WAITING or permit.task_id in self._granted:
            return
        self._granted.add(permit.task_id)
        records = [known.get(permit.app, AppRecord()) for known in (records_before, self._records)]
        is_going_back = permit.cause == CAUSE_ROLLOUT and any(r.going_back for r in records)
        is_a_move = permit.cause not in (CAUSE_SCALE_DOWN, CAUSE_DELETE) and not is_going_back
        time = self._seconds(permit.grant_time)
        if is_open(time) or not is_a_move or not all(r.policy.windows for r in records):
            return
        for life in self._checker.live(permit.app):
            if life.id == permit.task_id:
                is_free = (
                    life.is_broken or max(life.broken_until, life.known_healthy_at) > time - NEWS
                )
                self._checker.require(is_free, "moved outside its window", life.id)

    def _seconds(self, timestamp):
        return (timestamp.ToNanoseconds() - self._beginning) / 1e9
