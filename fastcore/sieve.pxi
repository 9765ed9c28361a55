# Whether a task fits any offer at all, and what refuses how many. Room is weighed a whole column at
# a time, in loops that the compiler can vectorize.

from libc.stdint cimport int32_t, uint8_t
from libcpp.vector cimport vector


cdef int32_t mark_short(
    Need need, const uint8_t* left, uint8_t* is_short, size_t rows
) noexcept nogil:
    cdef int32_t count = 0
    cdef uint8_t is_lacking
    cdef size_t row
    for row in range(rows):
        is_lacking = lacks(need, row)
        count += is_lacking & left[row]
        is_short[row] |= is_lacking
    return count


cdef class _Sieve:
    cdef vector[uint8_t] left, is_short  # By row. `left` have not been refused yet.
    cdef vector[int32_t] by_test, by_need, barred
    cdef int32_t banned, dedicated, maintenance, fixed_ports, fitting

    cdef void shake(self, _Search search, const Standing* standings) noexcept nogil:
        cdef uint8_t* left = self.left.data()
        cdef size_t row, test = 0
        cdef Verdict verdict
        self.by_test.resize(search.tests.size())
        for row in range(self.left.size()):
            if not left[row]:
                continue
            if search.bans[row] == EXPLICIT:
                left[row] = False
                self.banned += 1
                continue
            verdict = search.objection(row, &standings[row], &test)
            if verdict == FITS:
                continue
            left[row] = False
            if verdict == DEDICATED:
                self.dedicated += 1
            elif verdict == BARRED:
                self.barred.push_back(row)
            elif verdict == MAINTENANCE or verdict == AVOIDED:
                self.maintenance += 1
            else:
                self.by_test[test] += 1

    cdef void weigh(self, _Search search, const Ports* ports) noexcept nogil:
        # A host is counted once for each resource that it lacks.
        cdef size_t row, i, rows = self.left.size()
        self.is_short.resize(rows)
        cdef const uint8_t* left = self.left.data()
        cdef uint8_t* is_short = self.is_short.data()
        cdef int32_t fitting = 0
        cdef Need need
        for need in search.needs:
            self.by_need.push_back(mark_short(need, left, is_short, rows))
        need = search.needs.back()  # The number of ports.
        for row in range(0 if search.fixed_ports.empty() else rows):
            if left[row] and not search.has_fixed_ports(ports[row]):
                is_short[row] = True
                self.fixed_ports += not lacks(need, row)
        for row in range(rows):
            fitting += left[row] & ~is_short[row]
        self.fitting = fitting

    cdef dict vetoes(self, _Search search, list hosts):
        cdef dict vetoes = {}
        cdef list found = [
            (("banned", ""), self.banned),
            (("dedicated", ""), self.dedicated),
            (("maintenance", ""), self.maintenance),
            *[(search.barred[hosts[row]], 1) for row in self.barred],
            *[(("constraint", str(rule)), self.by_test[i]) for i, rule in enumerate(search.rules)],
            *[(("resource", name), self.by_need[i]) for i, name in enumerate(search.resources)],
            (("resource", "ports"), self.fixed_ports),
        ]
        for veto, count in found:
            if count:
                vetoes[veto] = vetoes.get(veto, 0) + count
        return vetoes
