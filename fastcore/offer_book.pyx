"""Hosts and their offers in preference order, and the placement of tasks on them.

A host has at most one offer, so both share a row. Placing spends resources only for the length of
the batch: what was really launched comes back as a change to the offer.
"""

from cpython.unicode cimport PyUnicode_AsUTF8
from libc.stdint cimport INT32_MAX, INT64_MAX, int32_t, int64_t, uint8_t, uint64_t
from libcpp.vector cimport vector

from changeover.fastcore.values import Outcome, Spot

include "wire.pxi"
include "constraints.pxi"
include "ports.pxi"
include "capacity.pxi"
include "search.pxi"
include "ranking.pxi"
include "sieve.pxi"

cdef str NOBODY_HAS = "\0"
cdef Py_ssize_t FEWEST_OUTDATED = 1000


cdef class _Resource:
    cdef vector[int64_t] amount_of_row


cdef class _Bans:
    """One group's bans. Learned ones hold only for the demand that they were learned from."""

    cdef vector[uint8_t] of_row
    cdef Py_ssize_t count
    cdef object learned_from


cdef class OfferBook:
    cdef list order_by
    cdef uint64_t random
    cdef dict rows, attributes, resources, bans
    cdef list hosts, free_rows, attributes_of_row, groups_banning_row
    cdef vector[Standing] standings
    cdef vector[Ports] ports
    cdef vector[uint8_t] is_offered
    cdef vector[int32_t] order, changed
    cdef Py_ssize_t outdated  # Sets of attributes whose values may no longer be any host's.
    cdef size_t turn, taking_turns  # Within a batch: whose turn it is, among how many.
    cdef vector[int32_t] hosts_in_zone  # Offset by one, like _Search.in_zone.

    def __cinit__(self, order, uint64_t seed):
        """`order` names resources to sort by, the least first; None stands for the offer's lot."""
        if len(order) > MAX_ORDER_KEYS:
            raise ValueError(f"offers can be ordered by at most {MAX_ORDER_KEYS} keys")
        self.order_by, self.random = list(order), seed
        self.rows, self.attributes, self.resources, self.bans = {}, {}, {}, {}
        self.hosts, self.free_rows = [], []
        self.attributes_of_row, self.groups_banning_row = [], []
        self.hosts_in_zone.push_back(0)

    def __len__(self):
        self.sort()
        return self.order.size()

    # Hosts and offers

    def set_host(self, str host not None, attributes, uint8_t mode, int64_t unavailable_at):
        cdef int32_t row = self.rows[host] if host in self.rows else self.add_row(host)
        cdef dict values = {**attributes, "hostname": host}
        cdef Standing* standing = &self.standings[row]
        if values != self.attributes_of_row[row]:
            self.set_attributes(row, values)
            self.lift_bans(row, EXPLICIT)
            self.forget_outdated_values()
        if (mode, unavailable_at) != (standing.mode, standing.unavailable_at):
            standing.mode, standing.unavailable_at = mode, unavailable_at
            self.rank_again(row)
            self.lift_bans(row, LEARNED)

    def remove_host(self, str host):
        if host in self.rows:
            self.remove_offer(host)
            row = self.rows.pop(host)
            self.set_attributes(row, {})
            self.free_rows.append(row)

    def put_offer(self, str host, int64_t lot, amounts, ports):
        """Add or change a known host's offer. `lot` breaks ties; `ports` are sorted ranges."""
        self.offer(self.rows[host], lot, dict(amounts), ports)

    def put_capacity(self, str host, int64_t lot, bytes capacity not None):
        """The same, from an encoded Capacity."""
        cdef Amounts amounts = Amounts()
        amounts.add(span_of(capacity), 1)
        self.offer(self.rows[host], lot, amounts.as_dict(), ports_in(span_of(capacity)))

    cdef offer(self, int32_t row, int64_t lot, dict amounts, const Ports& ports):
        cdef Standing* standing = &self.standings[row]
        cdef Py_ssize_t i
        self.ports[row] = ports
        amounts["ports"] = count_ports(ports)
        for name in amounts:
            self.resource(name)
        for name, resource in self.resources.items():
            (<_Resource>resource).amount_of_row[row] = amounts.get(name, 0)
        for i, name in enumerate(self.order_by):
            standing.keys[i] = lot if name is None else amounts.get(name, 0)
        standing.lot, self.is_offered[row] = lot, True
        self.rank_again(row)
        self.lift_bans(row, LEARNED)

    def remove_offer(self, str host):
        cdef int32_t row = self.rows.get(host, ABSENT)
        if row != ABSENT:
            self.rank_again(row)
            self.is_offered[row] = False
            self.lift_bans(row, EXPLICIT)

    def hosts_in_order(self, str usable_by=None):
        cdef _Bans bans = self.bans_of(usable_by)
        self.sort()
        return [self.hosts[row] for row in self.order if bans.of_row[row] == NO_BAN]

    cdef int32_t add_row(self, str host) except -1:
        cdef const char* name = PyUnicode_AsUTF8(host)
        if not self.free_rows:
            self.free_rows.append(len(self.hosts))
            self.hosts.append(host)
            self.attributes_of_row.append({})
            self.groups_banning_row.append(set())
            self.standings.resize(len(self.hosts))
            self.ports.resize(len(self.hosts))
            self.is_offered.push_back(False)
            for attribute in self.attributes.values():
                (<Attribute>attribute).value_of_row.push_back(ABSENT)
            for resource in self.resources.values():
                (<_Resource>resource).amount_of_row.push_back(0)
        row = self.rows[host] = self.free_rows.pop()
        self.hosts[row] = host
        self.standings[row].name = name
        return row

    cdef set_attributes(self, int32_t row, dict values):
        cdef Attribute attribute, zones = self.attribute("zone")
        if self.attributes_of_row[row]:
            self.hosts_in_zone[zones.value_of_row[row] + 1] -= 1
            self.outdated += 1
        for name in self.attributes_of_row[row]:
            self.attribute(name).value_of_row[row] = ABSENT
        for name, value in values.items():
            attribute = self.attribute(name)
            attribute.value_of_row[row] = attribute.number(value)
        self.attributes_of_row[row] = values
        self.hosts_in_zone.resize(len(zones.values) + 1)
        if values:
            self.hosts_in_zone[zones.value_of_row[row] + 1] += 1

    cdef forget_outdated_values(self):
        """Values keep their numbers, so as hosts come and go all are now and then renumbered."""
        if self.outdated <= len(self.rows) + FEWEST_OUTDATED:
            return
        current = self.attributes_of_row
        self.attributes, self.attributes_of_row, self.outdated = {}, [{} for _ in current], 0
        self.hosts_in_zone.assign(1, 0)
        for row, values in enumerate(current):
            self.set_attributes(row, values)

    cdef Attribute attribute(self, str name):
        cdef Attribute attribute = self.attributes.get(name)
        if attribute is None:
            attribute = self.attributes[name] = Attribute()
            attribute.value_of_row.resize(len(self.hosts), ABSENT)
        return attribute

    cdef _Resource resource(self, str name):
        cdef _Resource resource = self.resources.get(name)
        if resource is None:
            resource = self.resources[name] = _Resource()
            resource.amount_of_row.resize(len(self.hosts))
        return resource

    cdef str if_known(self, dict columns, str name):
        # Names that no host has share one empty column, or questions alone could fill the memory.
        return name if name in columns else NOBODY_HAS

    # Preference order

    def sort(self):
        """Take up the changes so far. Whatever reads the order does this first."""
        if not self.changed.empty():
            with nogil:
                sort_in(&self.order, &self.changed, self.standings.data(), self.is_offered.data())

    cdef void rank_again(self, int32_t row):
        if not self.standings[row].changed:
            self.standings[row].changed = True
            self.changed.push_back(row)

    # Bans

    def ban(self, str host, str group not None):
        cdef int32_t row = self.rows.get(host, ABSENT)
        if row != ABSENT and self.is_offered[row]:
            self.set_ban(group, self.bans_of(group), row, EXPLICIT)

    def ban_count(self):
        return sum([(<_Bans>bans).count for bans in list(self.bans.values())])

    cdef _Bans bans_of(self, str group):
        cdef _Bans bans = self.bans.get(group) or _Bans()
        bans.of_row.resize(len(self.hosts))
        return bans

    cdef set_ban(self, str group, _Bans bans, int32_t row, Ban ban):
        bans.count += (ban != NO_BAN) - (bans.of_row[row] != NO_BAN)
        bans.of_row[row] = ban
        if ban == NO_BAN:
            self.groups_banning_row[row].discard(group)
        else:
            self.groups_banning_row[row].add(group)
        if bans.count:
            self.bans[group] = bans
        else:
            self.bans.pop(group, None)

    cdef lift_bans(self, int32_t row, Ban up_to):
        cdef _Bans bans
        if not self.bans:
            return
        for group in list(self.groups_banning_row[row]):
            bans = self.bans[group]
            if bans.of_row[row] <= up_to:
                self.set_ban(group, bans, row, NO_BAN)

    # Placement

    def place(self, demands, int64_t horizon, bint learn_bans):
        """Place each (demand, occupancy) in turn, each seeing the ones before it.

        Hosts that become unavailable before `horizon` are refused. With `learn_bans`, a mismatch
        that cannot change while the offer stays as it is becomes a ban. In a random order, hosts
        take turns; or every app of a batch would spread over the same few.
        """
        cdef dict rows_by_app = {}
        cdef list undo = []
        self.sort()
        self.turn = self.taking_turns = 0
        if self.order_by[:1] == [None]:
            self.taking_turns = first_tier_size(self.order, self.standings.data())
        try:
            return [
                self.place_demand(
                    demand,
                    self.prepare(demand, occupancy, horizon, learn_bans),
                    rows_by_app.setdefault(demand.app, []),
                    undo,
                )
                for demand, occupancy in demands
            ]
        finally:
            for row, ports, amounts in undo:
                self.standings[row].spent = False
                self.ports[row] = ports
                for resource, amount in amounts:
                    (<_Resource>resource).amount_of_row[row] = amount

    def values_with_room(self, demand, occupancy, int64_t horizon, str name):
        """The values of an attribute on the hosts where one task would fit, but for GROUP_BY."""
        self.sort()
        cdef _Search search = self.prepare(demand, occupancy, horizon, False)
        cdef _Bans bans = self.bans_of(demand.group)
        cdef Attribute attribute = self.attribute(self.if_known(self.attributes, name))
        cdef Check check
        search.bans = bans.of_row.data()
        for check in search.checks:
            if check.test.counting == EVENLY:
                check.test.counting = UNCOUNTED
            check.recount()
        cdef _Sieve sieve = self.sieve(search, self.order)
        cdef vector[uint8_t] has_room = vector[uint8_t](len(attribute.values))
        cdef size_t row
        with nogil:
            for row in range(sieve.left.size()):
                if sieve.left[row] > sieve.is_short[row] and attribute.value_of_row[row] != ABSENT:
                    has_room[attribute.value_of_row[row]] = True
        return {attribute.values[i] for i in range(has_room.size()) if has_room[i]}

    cdef _Search prepare(self, demand, occupancy, int64_t horizon, bint learn):
        cdef _Search search = _Search()
        cdef Check check
        search.rules, search.checks, search.resources = list(demand.rules), [], []
        search.shuns_dedicated = len(self.attribute("dedicated").values) > 0
        for rule in search.rules:
            column = self.if_known(self.attributes, rule.attribute)
            check = Check(self.attribute(column), rule.operator, rule.value)
            if rule.operator == "GROUP_BY" and rule.attribute in demand.open_values:
                check.count_only(self.attribute(column), demand.open_values[rule.attribute])
            search.checks.append(check)
            search.tests.push_back(&check.test)
            if rule.attribute == "dedicated" and not check.test.accepts_absent:
                search.shuns_dedicated = False
        ports = len(demand.fixed_ports) + max(demand.dynamic_ports, 0)
        for name, amount in (*demand.amounts.items(), ("ports", ports)):
            search.resources.append(name)
            column = self.if_known(self.resources, name)
            search.needs.push_back(Need(self.resource(column).amount_of_row.data(), amount))
        search.fixed_ports = demand.fixed_ports
        search.port_count = ports
        search.pack, search.avoid_scheduled = demand.pack, demand.avoid_scheduled
        search.horizon, search.learn = horizon, learn and demand.only_host is None
        search.dedicated_of_row = self.attribute("dedicated").value_of_row.data()
        search.zone_of_row = self.attribute("zone").value_of_row.data()
        search.cpus_of_row = self.resource("cpus").amount_of_row.data()
        search.is_last_resort.resize(len(self.hosts))
        for host in demand.last_resorts:
            if host in self.rows:
                search.is_last_resort[self.rows[host]] = True
        search.barred = demand.barred
        search.is_barred.resize(len(self.hosts))
        for host in demand.barred:
            if host in self.rows:
                search.is_barred[self.rows[host]] = True
        search.on_host.resize(len(self.hosts))
        search.in_zone.resize(self.hosts_in_zone.size())
        for host, (live, remaining) in occupancy.items():
            if host in self.rows:
                search.add(self.rows[host], live, remaining)
        return search

    cdef place_demand(self, demand, _Search search, list app_rows, list undo):
        cdef _Bans bans = self.bans_for(demand, search.learn)
        cdef const vector[int32_t]* candidates = &self.order
        cdef vector[int32_t] named
        cdef int32_t row
        if demand.only_host is not None:
            row = self.rows.get(demand.only_host, ABSENT)
            if row != ABSENT and self.is_offered[row]:
                named.push_back(row)
            candidates = &named
        cdef size_t turns = 0 if search.pack or demand.only_host is not None else self.taking_turns
        search.bans = bans.of_row.data()
        for row in app_rows:
            search.add(row, 1, 1)

        cdef _Sieve sieve
        spots = []
        while len(spots) < demand.tasks:
            for check in search.checks:
                (<Check>check).recount()
            if not (spots or search.learn):  # Only what is to be learned needs each row's verdict.
                sieve = self.sieve(search, candidates[0])
                if not sieve.fitting:
                    return Outcome(spots, sieve.vetoes(search, self.hosts))
            with nogil:
                row = self.best_row(search, candidates[0], turns)
            for banned in search.learned:
                self.set_ban(demand.group, bans, banned, LEARNED)
            search.learned.clear()
            if row == ABSENT:
                return Outcome(spots, self.sieve(search, candidates[0]).vetoes(search, self.hosts))
            spots.append(Spot(self.hosts[row], self.spend(search, row, undo)))
            search.add(row, 1, 1)
            app_rows.append(row)
            if search.found_at < turns:
                self.turn = (search.found_at + 1) % turns
        return Outcome(spots, {})

    cdef _Bans bans_for(self, demand, bint learn):
        cdef _Bans bans = self.bans_of(demand.group)
        cdef size_t row
        shape = (demand.amounts, demand.dynamic_ports, demand.fixed_ports, demand.rules)
        if learn and shape != bans.learned_from:
            bans.learned_from = shape
            for row in range(bans.of_row.size() if bans.count else 0):
                if bans.of_row[row] == LEARNED:
                    self.set_ban(demand.group, bans, row, NO_BAN)
        return bans

    cdef int32_t best_row(
        self, _Search search, const vector[int32_t]& rows, size_t turns
    ) noexcept nogil:
        """The cheapest row that fits, among those that are equally far from maintenance."""
        cdef int64_t best_cost = INT64_MAX, least_possible = INT32_MAX
        cdef int32_t row, best = ABSENT
        cdef Ban skip_from = LEARNED if search.learn else EXPLICIT
        cdef Standing* standing
        cdef Verdict verdict
        cdef size_t i, position
        for i in range(self.hosts_in_zone.size()):
            if self.hosts_in_zone[i]:
                least_possible = min(least_possible, 0 if search.pack else search.in_zone[i])
        for i in range(rows.size()):
            position = i if i >= turns else i + self.turn - turns * (i + self.turn >= turns)
            row = rows[position]
            if search.bans[row] >= skip_from:
                continue
            standing = &self.standings[row]
            if best != ABSENT:
                if not in_one_tier(standing, &self.standings[best]):
                    break
                if search.cost(row) >= best_cost:
                    continue
            verdict = search.judge(row, standing, self.ports[row])
            if verdict == FITS:
                best, best_cost, search.found_at = row, search.cost(row), position
                if best_cost <= least_possible:
                    break
            elif search.learn and not standing.spent and verdict not in (AVOIDED, BARRED, TOO_MANY):
                search.learned.push_back(row)
        return best

    cdef list spend(self, _Search search, int32_t row, list undo):
        cdef size_t i
        if not self.standings[row].spent:
            self.standings[row].spent = True
            amounts = [(r, (<_Resource>r).amount_of_row[row]) for r in self.resources.values()]
            undo.append((row, self.ports[row], amounts))
        for i in range(search.needs.size()):
            search.needs[i].amount_of_row[row] -= search.needs[i].amount
        cdef vector[int32_t] taken = search.fixed_ports
        for i in range(<size_t>search.port_count):
            if i >= search.fixed_ports.size():
                self.random = self.random * 6364136223846793005ULL + 1442695040888963407ULL
                taken.push_back(pick_port(self.ports[row], self.random >> 33))
            take_port(&self.ports[row], taken[i])
        return taken

    cdef _Sieve sieve(self, _Search search, const vector[int32_t]& rows):
        cdef _Sieve sieve = _Sieve.__new__(_Sieve)
        cdef size_t i
        if &rows == &self.order:
            sieve.left = self.is_offered
        else:
            sieve.left.resize(len(self.hosts))
            for i in range(rows.size()):
                sieve.left[rows[i]] = True
        with nogil:
            sieve.shake(search, self.standings.data())
            sieve.weigh(search, self.ports.data())
        return sieve
