# Whether one task fits one offer, and if not, the first reason why.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libcpp.vector cimport vector

cdef enum:
    MAX_ORDER_KEYS = 4

cdef enum Mode:
    IN_SERVICE, SCHEDULED, DRAINING

cdef enum Ban:
    NO_BAN, LEARNED, EXPLICIT

cdef enum Verdict:
    FITS, DEDICATED, MAINTENANCE, AVOIDED, BARRED, WRONG_VALUE, TOO_MANY, TOO_SMALL

cdef struct Standing:
    int64_t unavailable_at
    int64_t keys[MAX_ORDER_KEYS]
    int64_t lot
    const char* name
    uint8_t mode
    bint changed  # Since the order was last sorted.
    bint spent  # By the batch being placed.

cdef struct Need:
    int64_t* amount_of_row
    int64_t amount


cdef inline uint8_t lacks(Need need, size_t row) noexcept nogil:
    # By the sign of the difference, which unlike a comparison of 64 bits can be vectorized.
    return (<uint64_t>need.amount_of_row[row] - <uint64_t>need.amount) >> 63


cdef class _Search:
    """One demand, ready to be matched without the GIL."""

    cdef list rules, checks, resources
    cdef object barred
    cdef vector[Test*] tests
    cdef vector[Need] needs
    cdef vector[int32_t] fixed_ports
    cdef int32_t port_count
    cdef bint shuns_dedicated, avoid_scheduled, pack, learn
    cdef int64_t horizon
    cdef const int32_t* dedicated_of_row
    cdef const int32_t* zone_of_row
    cdef const int64_t* cpus_of_row
    cdef vector[int32_t] on_host, in_zone  # Zones are offset by one, to make room for ABSENT.
    cdef vector[uint8_t] is_last_resort, is_barred
    cdef const uint8_t* bans
    cdef vector[int32_t] learned
    cdef size_t found_at

    cdef void add(self, int32_t row, int32_t live, int32_t remaining):
        self.on_host[row] += remaining
        self.in_zone[self.zone_of_row[row] + 1] += remaining
        for check in self.checks:
            (<Check>check).add(row, live, remaining)

    cdef inline bint has_fixed_ports(self, const Ports& ports) noexcept nogil:
        cdef size_t i
        for i in range(self.fixed_ports.size()):
            if not has_port(ports, self.fixed_ports[i]):
                return False
        return True

    cdef inline Verdict objection(
        self, int32_t row, const Standing* standing, size_t* test
    ) noexcept nogil:
        """The first veto other than a lack of room. If a rule has it, `test` says which."""
        cdef size_t i
        if self.shuns_dedicated and self.dedicated_of_row[row] != ABSENT:
            return DEDICATED
        if standing.mode >= DRAINING or self.horizon > standing.unavailable_at:
            return MAINTENANCE
        if self.avoid_scheduled and standing.mode == SCHEDULED:
            return AVOIDED
        if self.is_barred[row]:
            return BARRED
        for i in range(self.tests.size()):
            if not value_passes(self.tests[i], row):
                test[0] = i
                return WRONG_VALUE
        for i in range(self.tests.size()):
            if not count_passes(self.tests[i], row):
                test[0] = i
                return TOO_MANY
        return FITS

    cdef inline Verdict judge(
        self, int32_t row, const Standing* standing, const Ports& ports
    ) noexcept nogil:
        cdef size_t i
        cdef Verdict verdict = self.objection(row, standing, &i)
        if verdict != FITS:
            return verdict
        for i in range(self.needs.size()):
            if lacks(self.needs[i], row):
                return TOO_SMALL
        return FITS if self.has_fixed_ports(ports) else TOO_SMALL

    cdef inline int64_t cost(self, int32_t row) noexcept nogil:
        cdef int64_t cost = <int64_t>self.is_last_resort[row] << 62
        if self.pack:
            return cost + self.cpus_of_row[row]
        return cost + (<int64_t>self.on_host[row] << 32) + self.in_zone[self.zone_of_row[row] + 1]
