# One task as the table packs it, and what is to become of it.

from cpython.list cimport PyList_GET_ITEM, PyList_New, PyList_SET_ITEM
from cpython.ref cimport Py_INCREF
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t
from libc.string cimport strcmp
from libcpp.vector cimport vector

cdef extern from *:
    void prefetch "__builtin_prefetch" (const void*) nogil

# These mirror values.Flag and values.Category.
cdef enum:
    PROVEN = 1
    FAILING = 2
    WITHDRAWN = 4
    CONDEMNED = 8
    MARKED = 16
    PROBE_FAILED = 32
    PERMITTED = 64

cdef enum:
    HAPPY, UNHAPPY, DRAINING, AT_RISK

cdef enum:
    UNRANKED = -1
    LOOK_AHEAD = 16

# The first eight are Survey's lists, in its order.
cdef enum Fate:
    STAYING_HAPPY
    STAYING_UNHAPPY
    LEAVING_HAPPY
    LEAVING_AT_RISK
    LEAVING_UNHAPPY
    BROKEN
    GOING
    LOST
    WRITTEN_OFF

# How well a slot is served, from the worst up.
cdef enum Cover:
    VACANT
    BY_GOING
    BY_UNHAPPY
    BY_AT_RISK
    BY_OLD
    BY_STARTING
    BY_HAPPY

cdef struct Row:
    int64_t healthy_since
    int64_t created_at
    int64_t unreachable_since
    int32_t version
    int32_t host
    int32_t slot
    int32_t rank  # By age, among its app's rows.
    uint8_t flags

cdef struct Newcomer:
    int64_t created_at
    const char* task_id
    int32_t position


cdef Row row_of(TaskFacts task, uint8_t flags) noexcept:
    cdef bint serves = task.state == RUNNING and task.health == HEALTHY
    cdef Row row
    row.slot, row.created_at = task.slot, task.created_at
    row.healthy_since = task.healthy_at if serves and task.routing != NOT_ROUTED else INT64_MAX
    row.unreachable_since = task.unreachable_at if task.state == UNREACHABLE else INT64_MAX
    row.flags = flags | PROVEN * task.was_healthy | FAILING * (task.health == CONFIRMED_FAILING)
    row.flags |= WITHDRAWN * task.is_withdrawn | CONDEMNED * task.is_condemned
    row.flags |= MARKED * task.eviction_requested
    return row


cdef inline bint is_happy(const Row* row, int64_t cutoff) noexcept nogil:
    return row.healthy_since != INT64_MAX and row.healthy_since <= cutoff


cdef inline bint can_serve(const Row* row) noexcept nogil:
    return row.healthy_since != INT64_MAX and not row.flags & (WITHDRAWN | PROBE_FAILED | PERMITTED)


cdef inline bint must_move(const Row* row, const uint8_t* draining_hosts) noexcept nogil:
    return draining_hosts[row.host] or row.flags & MARKED


cdef inline int category_of(
    const Row* row, int64_t cutoff, const uint8_t* draining_hosts
) noexcept nogil:
    if row.flags & PROBE_FAILED:
        return UNHAPPY
    if row.flags & WITHDRAWN:
        return DRAINING
    if row.flags & PERMITTED or not is_happy(row, cutoff):
        return UNHAPPY
    return AT_RISK if must_move(row, draining_hosts) else HAPPY


cdef inline Fate fate_of(
    const Row* row, bint wanted, int64_t cutoff, int64_t lost_before, const uint8_t* draining_hosts
) noexcept nogil:
    if row.unreachable_since != INT64_MAX:
        if row.unreachable_since < lost_before:
            return WRITTEN_OFF if row.flags & CONDEMNED else LOST
    cdef int category = category_of(row, cutoff, draining_hosts)
    if category == DRAINING:
        return GOING
    if category == AT_RISK:
        return LEAVING_AT_RISK
    if category == HAPPY:
        return STAYING_HAPPY if wanted else LEAVING_HAPPY
    if row.flags & FAILING:
        return BROKEN
    if must_move(row, draining_hosts):
        return LEAVING_UNHAPPY if row.flags & PROVEN else BROKEN
    return STAYING_UNHAPPY if wanted else LEAVING_UNHAPPY


cdef inline Cover cover_of(int32_t fate) noexcept nogil:
    if fate == STAYING_HAPPY:
        return BY_HAPPY
    if fate == STAYING_UNHAPPY:
        return BY_STARTING
    if fate == LEAVING_HAPPY:
        return BY_OLD
    if fate == LEAVING_AT_RISK:
        return BY_AT_RISK
    if fate == LEAVING_UNHAPPY:
        return BY_UNHAPPY
    return BY_GOING if fate == BROKEN or fate == GOING else VACANT


cdef inline bint cover_slot(vector[uint8_t]* cover, int32_t slot, int32_t fate) noexcept nogil:
    """Count a task toward its slot, after all that are better. Returns whether it is needed."""
    if not 0 <= slot < <int64_t>cover.size():
        return False
    cdef uint8_t before = cover[0][slot]
    cover[0][slot] = max(before, <uint8_t>cover_of(fate))
    return before < (BY_STARTING if fate <= STAYING_UNHAPPY else BY_HAPPY)


cdef bint is_older(const Newcomer& a, const Newcomer& b) noexcept nogil:
    if a.created_at != b.created_at:
        return a.created_at < b.created_at
    return strcmp(a.task_id, b.task_id) < 0


cdef vector[int32_t] first_to_remove_first(
    const vector[int32_t]& by_age, const vector[uint8_t]& is_spare, size_t* spares
) except *:
    """Those that their slots do not need, whose number goes in `spares`; and the youngest first."""
    cdef vector[int32_t] ordered = vector[int32_t](by_age.size())
    cdef size_t i
    spares[0] = 0
    for i in range(by_age.size()):
        spares[0] += is_spare[by_age[i]]
    cdef size_t[2] ends = [by_age.size(), spares[0]]  # By whether they are spare.
    for i in range(by_age.size()):
        ends[is_spare[by_age[i]]] -= 1
        ordered[ends[is_spare[by_age[i]]]] = by_age[i]
    return ordered


cdef list ids_at(list ids, const vector[int32_t]& positions):
    # The ids lie all over memory, and waiting for each in turn would be most of a survey.
    cdef list found = PyList_New(positions.size())
    cdef size_t i
    for i in range(positions.size()):
        if i + LOOK_AHEAD < positions.size():
            prefetch(PyList_GET_ITEM(ids, positions[i + LOOK_AHEAD]))
        task_id = ids[positions[i]]
        Py_INCREF(task_id)
        PyList_SET_ITEM(found, i, task_id)
    return found


cdef list slots_with(const vector[uint8_t]& cover, Cover worst, Cover best):
    """The worst served first."""
    cdef vector[vector[int32_t]] by_cover = vector[vector[int32_t]](<size_t>BY_HAPPY + 1)
    cdef vector[int32_t] slots
    cdef size_t slot
    for slot in range(cover.size()):
        if worst <= cover[slot] <= best:
            by_cover[cover[slot]].push_back(slot)
    for slot in range(by_cover.size()):
        slots.insert(slots.end(), by_cover[slot].begin(), by_cover[slot].end())
    return slots
