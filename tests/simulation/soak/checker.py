"""Holds a run to the rules that must always hold. It shares no code with the product.

It watches two things: what really happens to processes, and what each service stores. From the
product it takes only the message definitions, and it does all of its own counting.
"""

import hashlib
import math
from dataclasses import dataclass, field

from changeover.v1.app_pb2 import Drain
from changeover.v1.common_pb2 import CAUSE_DRAIN, CAUSE_HEALTH, CAUSE_ROLLOUT
from changeover.v1.host_pb2 import Host, Maintenance
from changeover.v1.policy_pb2 import AppRecord, Permit
from changeover.v1.task_pb2 import Task
from tests.simulation.soak.bad_day_checker import GoingBack, Silence
from tests.simulation.soak.canary_checker import CanarySteps, OneOffs

# How stale a service's knowledge may be. What failed by itself this lately may still be counted.
NEWS = 1.5
_ROUNDING = 0.01


@dataclass
class Terms:
    """What an app's owner has asked for. Only its size and its build ever change."""

    cpus: float  # In halves, so that sums are exact.
    surge: int
    stateful: bool = False
    count: int | None = None
    percentage: int | None = None
    min_uptime: int = 0
    drain_delay: int = 0
    lost_after: float = math.inf
    per_host: int | None = None
    one_zone_at_a_time: bool = False
    has_coordinator: bool = False
    has_balancer: bool = False
    owner: str = "bounce"
    budget: int | None = None  # Shared with every other app that has one.
    sizes: list[tuple[float, int]] = field(default_factory=list)  # With when each was asked for.

    def floor(self, size):
        if size == 0:
            return 0
        if self.count is not None:
            return self.count
        if self.percentage is not None:
            return (self.percentage * size + 99) // 100
        return size - self.stateful


@dataclass
class Life:
    id: str
    app: str
    host: str
    slot: int
    ports: list[int]
    reservation: str
    version: str
    is_routed: bool = False  # By its balancer.
    was_routed: bool = False
    is_forced: bool = False
    first_healthy_at: float = math.inf
    is_well: bool = False
    well_until: float = -math.inf  # When it last stopped being healthy and reachable.
    is_broken: bool = False
    broken_until: float = -math.inf  # When it last stopped being failing or unreachable.
    written_off: bool = False  # Its host has been away for long enough to replace it.
    was_published: bool = False  # The record showed it healthy before it was withdrawn.
    known_healthy_at: float = math.inf  # When the record first showed that.
    withdrawn_at: float = math.inf
    condemned: bool = False  # Its permit has been stored as killing.
    is_approved: bool = False  # By its coordinator.
    granted_at: float = math.inf
    ended: bool = False


class Checker:
    def __init__(self, clock, beginning):
        """`clock` counts seconds from the time `beginning`."""
        self.terms = {}
        self.host_cpus = {}
        self.host_zones = {}
        self.doomed_hosts = set()  # The cloud has given notice, so tasks there may be forced out.
        self.violations = []
        self.trace = []
        self.going_back, self.silence = GoingBack(self, clock), Silence(self, clock)
        self.canaries, self.one_offs = CanarySteps(self), OneOffs(self, clock, beginning)
        self._clock, self._beginning = clock, beginning
        self._drains = {}
        self._lives = {}
        self._away_since = {}
        self._away_on_record_since = {}  # A return is no news to a service that is down.
        self._closed_since = {}
        self._stored_tasks = set()
        self._records = {}
        self._permits = {}
        self._frozen = False
        self._strays = {}  # The app's name, by task: others' tasks that no record covers.
        self._being_killed = set()  # A permit ends early if its task's host is out of reach.
        self._fallback_hosts = set()  # Their drains have a policy that lets any stray go.
        self._reopened_at = {}
        self._last_costly = {}  # By app: the last task whose grant left it below its size.
        self._data = {}  # Each stateful slot's reservation, once a task has run on it.

    def digest(self):
        return hashlib.sha256("\n".join(self.trace).encode()).hexdigest()

    def note(self, text):
        self.trace.append(f"{self._clock():9.4f} {text}")

    def require(self, holds, rule, details):
        if not holds:
            self.violations.append(f"{rule}: {details}")
            self.note(f"VIOLATION {rule}: {details}")

    def live(self, app=None, host=None):
        lives = self._lives.values()
        return [x for x in lives if not x.ended and app in (None, x.app) and host in (None, x.host)]

    def apps_below_their_floor(self):
        ours = (r for r in self._records.values() if self.terms[r.app].owner == "bounce")
        return [
            record.app
            for record in ours
            if sum(x.is_well for x in self.live(record.app))
            < self.terms[record.app].floor(record.size)
        ]

    # What happens to processes

    def launched(self, task, build):
        self.note(f"launched {task.id} slot {task.slot} on {task.host}")
        self.require(task.id not in self._lives, "launched twice", task.id)
        self.require(task.id in self._stored_tasks, "launched before it was stored", task.id)
        life = Life(
            task.id,
            task.app,
            task.host,
            task.slot,
            [*task.ports],
            task.reservation_id,
            task.version,
        )
        life.is_broken = task.host in self._away_since
        self._lives[task.id] = life
        for rules in (self.going_back, self.canaries, self.one_offs):
            rules.launched(task, build)
        self._check_host(life)
        self._check_surge(task.app)
        if self.terms[task.app].stateful:
            self._check_data(life)

    def adopted(self, task_id, app, host):
        self.note(f"someone started {task_id} as {app} on {host}")
        self._strays[task_id] = app

    def saw(self, task_id, *, healthy, failing, ended):
        if task_id in self._strays:
            return
        life, now = self._lives[task_id], self._clock()
        away = life.host in self._away_since
        is_well, is_broken = healthy and not away and not ended, failing or away
        if (is_well, is_broken, ended) != (life.is_well, life.is_broken, life.ended):
            word = "ended" if ended else "well" if is_well else "broken" if is_broken else "unsure"
            self.note(f"{task_id} is {word}")
        if life.is_well and (failing or ended) and life.withdrawn_at == math.inf:
            self.silence.task_failed(life)
        if life.is_well and not is_well:
            life.well_until = now
        if life.is_broken and not is_broken:
            life.broken_until = now
        if is_well:
            life.first_healthy_at = min(life.first_healthy_at, now)
        life.is_well, life.is_broken, life.ended = is_well, is_broken, ended

    def host_is(self, host, reachable):
        self.note(f"{host} is {'back' if reachable else 'away'}")
        self._write_off_the_lost()
        if reachable:
            self._away_since.pop(host, None)
        else:
            self._away_since.setdefault(host, self._clock())

    def signalled(self, task_id):
        self.note(f"signalled {task_id}")
        if task_id in self._strays:  # Its permit has been judged.
            self.require(task_id in self._being_killed, "killed with no stored permit", task_id)
            return
        life = self._lives[task_id]
        self.require(life.condemned, "killed with no stored permit", task_id)
        self.require(life.withdrawn_at < math.inf, "killed before it was withdrawn", task_id)
        self.require(life.is_forced or not life.is_routed, "killed while it got traffic", task_id)
        if life.was_published:
            waited, delay = self._clock() - life.withdrawn_at, self.terms[life.app].drain_delay
            details = f"{task_id} after {waited:.2f}s of {delay}s"
            self.require(waited >= delay - _ROUNDING, "killed before its drain delay", details)

    def destroyed(self, reservation):
        self.note(f"destroyed {reservation}")
        for (app, slot), known in list(self._data.items()):
            if known == reservation:
                self.require(not self._records[app].size, "data destroyed", f"{app} slot {slot}")
                del self._data[app, slot]
        users = [life.id for life in self.live() if life.reservation == reservation]
        self.require(not users, "data destroyed", f"while {users} used it")

    def routed(self, task_id, is_routed):
        if (life := self._lives.get(task_id)) and life.is_routed != is_routed:
            self.note(f"{task_id} gets {'' if is_routed else 'no '}traffic")
            life.is_routed, life.was_routed = is_routed, True

    def coordinator_asked(self, task_id):
        self.note(f"the coordinator is asked about {task_id}")
        unfinished = [
            life.id
            for life in self.live()
            if life.is_approved and life.condemned and life.id in self._permits
            if not life.is_broken and life.broken_until == -math.inf
        ]
        self.require(not unfinished, "coordinator asked too soon", f"{unfinished} has not ended")

    def coordinator_approved(self, task_id):
        self._lives[task_id].is_approved = True

    def _check_host(self, life):
        here, terms = self.live(host=life.host), self.terms[life.app]
        cpus = sum(self.terms[each.app].cpus for each in here)
        ports = [port for each in here for port in each.ports]
        self.require(cpus <= self.host_cpus[life.host], "overcommitted", f"cpus of {life.host}")
        self.require(len(set(ports)) == len(ports), "overcommitted", f"ports of {life.host}")
        alike = len(self.live(life.app, life.host))
        self.require(alike <= (terms.per_host or alike), "constraint broken", life.id)
        closed_for = self._clock() - self._closed_since.get(life.host, math.inf)
        self.require(closed_for < NEWS, "launched on a drained host", life.id)

    def _check_surge(self, app):
        """A launch may have been planned for a size that has since been changed."""
        self._write_off_the_lost()
        terms, horizon = self.terms[app], self._clock() - 30
        earlier = [size for at, size in terms.sizes if at <= horizon][-1:]
        largest = max(earlier + [size for at, size in terms.sizes if at > horizon])
        counted = [life for life in self.live(app) if not life.written_off]
        if not terms.stateful:
            details = f"{app} has {len(counted)} tasks for {largest} + {terms.surge}"
            self.require(len(counted) <= largest + terms.surge, "surge exceeded", details)

    def _check_data(self, life):
        known = self._data.setdefault((life.app, life.slot), life.reservation)
        self.require(life.reservation == known, "started without its data", life.id)
        twins = [each.id for each in self.live(life.app) if each.slot == life.slot]
        self.require(len(twins) == 1, "two tasks on one volume", twins)

    def _write_off_the_lost(self):
        for life in self.live():
            since = (self._away_since, self._away_on_record_since)
            away_for = self._clock() - min(each.get(life.host, math.inf) for each in since)
            life.written_off |= away_for >= self.terms[life.app].lost_after - _ROUNDING

    # What the services store

    def stored(self, service, changes):
        if service == "sla":
            self._gate_stored(changes)
        elif service == "bounce":
            self._bounce_stored(changes)
        elif service == "cluster":
            for (kind, name), body in changes.items():
                if kind == "task" and body is not None:
                    self._task_stored(Task.FromString(body))
                elif kind == "host":
                    self._host_stored(name, Host.FromString(body or b""))

    def _bounce_stored(self, changes):
        for (kind, name), body in changes.items():
            if kind == "app":
                for rules in (self.going_back, self.canaries, self.one_offs):
                    rules.app_stored(name, body)
            elif kind == "one_off":
                self.one_offs.stored(body)
            elif kind == "alert":
                self.silence.alert_stored(name, body)
            elif kind == "drain":
                self._drains[name] = Drain.FromString(body or b"")
                if self._drains[name].HasField("fallback_policy"):
                    self._fallback_hosts.add(name)
                self.canaries.may_move(life.id for life in self.live(host=name))

    def _task_stored(self, task):
        self._stored_tasks.add(task.id)
        life = self._lives.get(task.id)
        if life is None or life.ended:
            return
        if task.HasField("first_healthy_time"):
            life.known_healthy_at = min(life.known_healthy_at, self._clock())
        if not task.HasField("withdrawal"):
            life.withdrawn_at = math.inf
            life.was_published = task.HasField("first_healthy_time")
        elif life.withdrawn_at == math.inf:
            life.withdrawn_at = self._clock()
            self.note(f"withdrew {task.id}")
            has_permit = _is_granted(self._permits.get(task.id))
            self.require(has_permit, "withdrawn with no stored permit", task.id)

    def _host_stored(self, name, host):
        if host.unreachable:
            self._away_on_record_since.setdefault(name, self._clock())
        elif name in self._away_on_record_since:
            self._write_off_the_lost()
            del self._away_on_record_since[name]
        if host.maintenance.mode >= Maintenance.MODE_DRAINING:
            self._closed_since.setdefault(name, self._clock())
        elif self._closed_since.pop(name, None):
            self._reopened_at[name] = self._clock()
        if not host.maintenance.mode and self._reopened_at.get(name) == self._clock():
            self._fallback_hosts.discard(name)
        if host.maintenance.mode == Maintenance.MODE_DRAINED and name not in self._away_since:
            left = [x.id for x in self.live(host=name) if not x.condemned]
            self.require(not left, "called drained while tasks run", f"{name}: {left}")

    def _gate_stored(self, changes):
        """One write may hold several steps, so a grant may rest on the state before or after it."""
        records_before, was_frozen = dict(self._records), self._frozen
        granted = []
        for (kind, name), body in changes.items():
            if kind == "freeze":
                self._frozen = body is not None
            elif kind == "record" and body is None:
                self._forget(name)
            elif kind == "record":
                record = self._records[name] = AppRecord.FromString(body)
                asked = [size for _, size in self.terms[name].sizes]
                self.require(record.size in asked, "guarded at a size nobody asked for", name)
            elif kind == "permit":
                permit = None if body is None else Permit.FromString(body)
                before = self._permits.pop(name, None)
                if _is_granted(permit) and not _is_granted(before):
                    granted.append(permit)
                elif permit is not None:
                    self._permits[name] = permit
                if permit is not None and permit.state == Permit.STATE_KILLING:
                    self._being_killed.add(name)
                if permit is not None and (life := self._lives.get(name)):
                    is_killing = permit.state == Permit.STATE_KILLING
                    self.require(is_killing or not life.condemned, "a kill was taken back", name)
                    life.condemned |= is_killing
                    life.is_forced = bool(permit.force.reason)
                elif (life := self._lives.get(name)) and not life.condemned:
                    life.granted_at = math.inf
        for permit in sorted(granted, key=lambda permit: permit.sequence):
            self.note(f"granted {permit.task_id}" + (" by force" if permit.force.reason else ""))
            self._permits[permit.task_id] = permit
            if life := self._lives.get(permit.task_id):
                life.granted_at = self._time_of(permit)
            if permit.force.reason:
                is_due = self.one_offs.may_force(permit.task_id) or permit.host in self.doomed_hosts
                self.require(is_due, "forced unasked", permit.task_id)
                continue
            if permit.task_id in self._strays or self.terms[permit.app].owner != permit.holder:
                self._check_intrusion(permit, records_before)
            if life:
                self._check_grant(permit, records_before, was_frozen and self._frozen)

    def _time_of(self, permit):
        """A full disk can delay the storing of a grant, and it is judged as of when it was made."""
        return permit.grant_time.ToNanoseconds() / 1e9 - self._beginning

    def _check_intrusion(self, permit, records_before):
        """Another's task may go only for a drain, and a stray only under that drain's policy."""
        rule, host = "touched what is not ours", permit.host
        drain = self._drains.get(host, Drain())  # The cluster's disk may be behind.
        is_closed = host in self._closed_since or drain.state >= Drain.STATE_DRAINING
        was_closed = self._reopened_at.get(host, -math.inf) > self._time_of(permit) - NEWS
        is_for_a_drain = permit.cause == CAUSE_DRAIN and (is_closed or was_closed)
        self.require(is_for_a_drain, rule, f"{permit.task_id} was on no draining host")
        if permit.task_id in self._strays:
            has_record = permit.app in records_before and permit.app in self._records
            has_policy = (
                drain.HasField("fallback_policy") or host in self._fallback_hosts or was_closed
            )
            self.require(has_policy and not has_record, rule, f"no policy covers {permit.task_id}")

    def _forget(self, app):
        """A later app of the same name starts with no data."""
        size = self._records.pop(app, AppRecord()).size
        self.require(not size, "forgotten without being deleted", app)
        self._data = {key: data for key, data in self._data.items() if key[0] != app}

    def _check_grant(self, permit, records_before, frozen):
        life, terms = self._lives[permit.task_id], self.terms[permit.app]
        lately = self._time_of(permit) - NEWS
        records = [r for r in (records_before.get(life.app), self._records.get(life.app)) if r]
        is_free = life.is_broken or life.broken_until > lately or life.known_healthy_at > lately
        if permit.cause == CAUSE_ROLLOUT:
            self.require(not all(r.paused for r in records), "killed in a pause", life.id)
        if frozen and not (
            permit.cause == CAUSE_ROLLOUT and life.app in self.going_back.may_pass_freeze
        ):
            self.require(is_free and permit.cause == CAUSE_HEALTH, "killed in a freeze", life.id)
        if is_free or life.ended:
            return
        size, left = min(record.size for record in records), self._available(life.app, lately)
        floor = terms.floor(size)
        self.require(left >= floor, "floor broken", f"{life.id} leaves {left} of {floor}")
        self.require(life.is_approved or not terms.has_coordinator, "not approved", life.id)
        if terms.one_zone_at_a_time and left < size:
            self._check_zone(life)
        if terms.budget is not None and left < size:
            short = sum(
                max(min(r.size, records_before.get(app, r).size) - self._available(app, lately), 0)
                for app, r in self._records.items()
                if self.terms[app].budget is not None
            )
            self.require(short <= terms.budget, "budget overspent", f"{life.id} makes {short}")

    def _check_zone(self, life):
        """Before it goes short in another zone, the app must have been whole again."""
        last, self._last_costly[life.app] = self._last_costly.get(life.app), life
        if last is None or self.host_zones[last.host] == self.host_zones[life.host]:
            return
        terms, since = self.terms[life.app], min(last.granted_at, life.granted_at)
        could_serve = sum(
            each.app == life.app
            and (each.is_well or each.well_until > since - NEWS)
            and each.first_healthy_at <= self._clock() - terms.min_uptime
            and (each.granted_at > since or each is life)
            for each in self._lives.values()
        )
        earlier = [size for at, size in terms.sizes if at <= since - 30][-1:]
        smallest = min(earlier + [size for at, size in terms.sizes if at > since - 30])
        is_fine = could_serve >= smallest or last.granted_at == math.inf
        self.require(is_fine, "short in two zones", f"{life.id} after {last.id}")

    def _available(self, app, lately):
        warm = self._clock() - self.terms[app].min_uptime
        return sum(
            life.app == app
            and (life.is_well or life.well_until > lately)
            and life.first_healthy_at <= warm
            and (life.was_routed or not self.terms[app].has_balancer)
            and not (life.condemned or _is_granted(self._permits.get(life.id)))
            for life in self._lives.values()
        )


def _is_granted(permit):
    return permit is not None and permit.state != Permit.STATE_WAITING
