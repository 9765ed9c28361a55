"""The compiled core's rules in plain Python, with nothing cached: the oracle for its tests."""

import re
from collections import Counter
from dataclasses import dataclass, field

from changeover.fastcore import NEVER, Category, Flag, Occupancy, Survey, Tally


@dataclass
class Task:
    id: str
    app: str
    version: str
    host: str
    slot: int
    created_at: int
    healthy_since: int
    unreachable_since: int
    flags: int


class PlainTable:
    def __init__(self):
        self.tasks = {}
        self.draining_hosts = set()

    def of(self, app):
        return [task for task in self.tasks.values() if task.app == app]

    def must_move(self, task):
        return task.host in self.draining_hosts or bool(task.flags & Flag.MARKED)

    def category(self, task, cutoff):
        if task.flags & Flag.PROBE_FAILED:
            return Category.UNHAPPY
        if task.flags & Flag.DRAINING:
            return Category.DRAINING
        if task.healthy_since > cutoff or task.flags & Flag.PERMITTED:
            return Category.UNHAPPY
        return Category.AT_RISK if self.must_move(task) else Category.HAPPY

    def is_available(self, task, cutoff):
        return self.category(task, cutoff) in (Category.HAPPY, Category.AT_RISK)

    def next_warming(self, app, cutoff):
        later = [
            t for t in self.of(app) if t.healthy_since > cutoff and self.is_available(t, NEVER - 1)
        ]
        return min((task.healthy_since for task in later), default=NEVER)

    def tally(self, app, version, cutoff):
        counts = Counter(self.category(task, cutoff) for task in self.of(app))
        new = sum(
            self.category(t, cutoff) == Category.HAPPY and t.version == version
            for t in self.of(app)
        )
        others = (counts[c] for c in (Category.UNHAPPY, Category.DRAINING, Category.AT_RISK))
        return Tally(new, counts[Category.HAPPY] - new, *others)

    def occupancy(self, app, version, leaving):
        def remains(task):
            is_going = task.flags & (Flag.DRAINING | Flag.FAILING) or task.id in leaving
            return task.version == version and not is_going and not self.must_move(task)

        live = Counter(task.host for task in self.of(app))
        remaining = Counter(task.host for task in self.of(app) if remains(task))
        return {host: Occupancy(live[host], remaining[host]) for host in live}

    def fate(self, task, version, cutoff, lost_before):
        category, wanted = self.category(task, cutoff), version in (None, task.version)
        if task.unreachable_since < lost_before:
            return "written_off" if task.flags & Flag.CONDEMNED else "lost"
        if category == Category.DRAINING:
            return "draining"
        if category == Category.AT_RISK:
            return "leaving_at_risk"
        if category == Category.HAPPY:
            return "staying_happy" if wanted else "leaving_happy"
        if task.flags & Flag.FAILING or (self.must_move(task) and not task.flags & Flag.PROVEN):
            return "broken"
        return "staying_unhappy" if wanted and not self.must_move(task) else "leaving_unhappy"

    def survey(self, app, version, size, cutoff, lost_before):
        fates = {task.id: self.fate(task, version, cutoff, lost_before) for task in self.of(app)}
        names = [*Survey._fields[:8], "written_off"]
        best_first = sorted(
            self.of(app), key=lambda t: (names.index(fates[t.id]), t.created_at, t.id)
        )
        keepers = {}
        for task in best_first:
            if fates[task.id].startswith("staying") and task.slot < size:
                keepers.setdefault(task.slot, task)

        def is_spare(task):
            keeper = keepers.get(task.slot)
            if fates[task.id].startswith("staying"):
                return keeper is not task
            return task.slot >= size or (keeper is not None and fates[keeper.id] == "staying_happy")

        ordered = sorted(best_first, key=is_spare)[::-1]
        live = [task for task in ordered if fates[task.id] not in ("lost", "written_off")]
        urgency = {
            "draining": 1,
            "broken": 1,
            "leaving_unhappy": 2,
            "leaving_at_risk": 3,
            "leaving_happy": 4,
        }
        open_slots = {
            slot: max((urgency[fates[task.id]] for task in live if task.slot == slot), default=0)
            for slot in range(size)
            if slot not in keepers
        }
        return Survey(
            *([task.id for task in ordered if fates[task.id] == name] for name in names[:8]),
            misnumbered=[
                t.id for t in ordered if fates[t.id].startswith("staying") and is_spare(t)
            ],
            vacant_slots=[slot for slot, cover in open_slots.items() if not cover],
            contested_slots=sorted(filter(open_slots.get, open_slots), key=open_slots.get),
            live=len(live),
            first_unreachable_at=min((task.unreachable_since for task in live), default=NEVER),
        )


@dataclass
class Host:
    name: str
    attributes: dict
    mode: int
    unavailable_at: int
    lot: int = 0
    amounts: dict | None = None  # None without an offer.
    ports: set = field(default_factory=set)
    banned: set = field(default_factory=set)

    def value(self, attribute):
        return self.name if attribute == "hostname" else self.attributes.get(attribute)


def members(text):
    return {member.strip() for member in text.split(",")}


def value_passes(rule, value):
    if value is None:
        return rule.operator in ("UNLIKE", "NOT_IN")
    if rule.operator in ("LIKE", "UNLIKE"):
        return bool(re.fullmatch(rule.value, value)) == (rule.operator == "LIKE")
    if rule.operator in ("IN", "NOT_IN"):
        return bool(members(rule.value) & members(value)) == (rule.operator == "IN")
    if rule.operator == "IS" or (rule.operator == "CLUSTER" and rule.value):
        return value == rule.value
    return True


def count_passes(rule, value, live, remaining, open_values):
    """`live` and `remaining` hold the attribute's value for each of the app's tasks."""
    if rule.operator == "UNIQUE":
        return value not in live
    if rule.operator == "MAX_PER":
        return live.count(value) < int(rule.value)
    if rule.operator == "LIMIT":
        counts = Counter(member for other in live for member in members(other))
        return all(counts[member] < int(rule.value) for member in members(value))
    if rule.operator == "CLUSTER":
        return all(other == value for other in remaining)
    if rule.operator == "GROUP_BY" and value in remaining:
        counted = open_values.get(rule.attribute)
        counts = Counter(each for each in remaining if counted is None or each in counted)
        wanted = (
            int(rule.value or 0) if counted is None else min(int(rule.value or 0), len(counted))
        )
        return len(counts) >= wanted and remaining.count(value) == min(counts.values(), default=0)
    return True


class PlainBook:
    def __init__(self, order):
        self.order = order
        self.hosts = {}

    def in_order(self):
        def rank(host):
            keys = [host.lot if key is None else host.amounts.get(key, 0) for key in self.order]
            return host.mode, -host.unavailable_at, keys, host.lot, host.name

        return sorted((host for host in self.hosts.values() if host.amounts is not None), key=rank)

    def vetoes(self, host, demand, live, remaining, horizon):
        """`live` and `remaining` hold the host of each of the app's tasks."""

        def values(hosts, attribute):
            return [value for host in hosts if (value := host.value(attribute)) is not None]

        if demand.group in host.banned:
            return [("banned", "")]
        asks = any(r.attribute == "dedicated" and not value_passes(r, None) for r in demand.rules)
        if "dedicated" in host.attributes and not asks:
            return [("dedicated", "")]
        if (
            host.mode >= 2
            or horizon > host.unavailable_at
            or (host.mode and demand.avoid_scheduled)
        ):
            return [("maintenance", "")]
        if host.name in demand.barred:
            return [demand.barred[host.name]]
        for rule in demand.rules:
            if not value_passes(rule, host.value(rule.attribute)):
                return [("constraint", str(rule))]
        for rule in demand.rules:
            others = (values(live, rule.attribute), values(remaining, rule.attribute))
            if not count_passes(rule, host.value(rule.attribute), *others, demand.open_values):
                return [("constraint", str(rule))]
        short = [name for name, need in demand.amounts.items() if host.amounts.get(name, 0) < need]
        fixed = set(demand.fixed_ports)
        if not fixed <= host.ports or len(host.ports - fixed) < demand.dynamic_ports:
            short.append("ports")
        return [("resource", name) for name in short]

    def values_with_room(self, demand, live, remaining, horizon, attribute):
        grouped = [rule.attribute for rule in demand.rules if rule.operator == "GROUP_BY"]
        others = demand._replace(rules=[r for r in demand.rules if r.operator != "GROUP_BY"])
        return {
            host.value(attribute)
            for host in self.in_order()
            if not self.vetoes(host, others, live, remaining, horizon)
            and all(host.value(name) is not None for name in (attribute, *grouped))
        }

    def best(self, candidates, demand, live, remaining, horizon):
        def cost(host):
            in_zone = sum(other.value("zone") == host.value("zone") for other in remaining)
            spread = (sum(other is host for other in remaining), in_zone)
            return (
                host.mode,
                -host.unavailable_at,
                host.name in demand.last_resorts,
                host.amounts.get("cpus", 0) if demand.pack else spread,
            )

        fitting = [h for h in candidates if not self.vetoes(h, demand, live, remaining, horizon)]
        return min(fitting, key=cost, default=None)
