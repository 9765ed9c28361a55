"""The live tasks of every app, packed for counting and ordering.

A `cutoff` is the latest `healthy_since` at which a task has been healthy for long enough. The
caller derives it from the time and the app's policy, so the table holds neither.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.unicode cimport PyUnicode_AsUTF8
from cython.operator cimport dereference as deref
from libc.stdint cimport INT64_MAX, INT64_MIN, int32_t, int64_t, uint8_t
from libcpp cimport bool as boolean
from libcpp.algorithm cimport sort
from libcpp.map cimport map as ordered_map
from libcpp.vector cimport vector

from types import MappingProxyType

from changeover.fastcore.values import Category, Occupancy, Survey, Tally

cdef extern from "Python.h":
    Py_ssize_t references_to "Py_REFCNT" (PyObject*)  # By pointer, or asking would add one.

include "wire.pxi"
include "task_fields.pxi"
include "task_facts.pxi"
include "task_rows.pxi"


@cython.final
cdef class _App:
    cdef str name
    cdef vector[Row] rows
    cdef list ids
    cdef dict facts
    cdef dict versions
    cdef size_t ranks  # How many rows there were when they were last ranked.
    # Availability is kept incrementally: tasks that can serve are either counted in `settled`,
    # if healthy since `watermark` or before, or wait in `warming` under their time.
    cdef int64_t watermark
    cdef Py_ssize_t settled
    cdef ordered_map[int64_t, int32_t] warming

    def __cinit__(self, str name):
        self.name = name
        self.ids = []
        self.facts = {}
        self.versions = {}
        self.watermark = INT64_MIN

    cdef int own_facts(self) except -1:
        """Before a change to them. They are copied only if somebody still has a view."""
        if references_to(<PyObject*>self.facts) > 1:
            self.facts = self.facts.copy()

    cdef void count(self, const Row* row, int change) noexcept nogil:
        if not can_serve(row):
            return
        if row.healthy_since <= self.watermark:
            self.settled += change
            return
        self.warming[row.healthy_since] += change
        if self.warming[row.healthy_since] == 0:
            self.warming.erase(row.healthy_since)

    cdef void advance(self, int64_t cutoff) noexcept nogil:
        cdef size_t i
        cdef bint recount = cutoff < self.watermark
        self.watermark = cutoff
        if recount:
            self.settled = 0
            self.warming.clear()
            for i in range(self.rows.size()):
                self.count(&self.rows[i], 1)
        while not self.warming.empty() and deref(self.warming.begin()).first <= cutoff:
            self.settled += deref(self.warming.begin()).second
            self.warming.erase(self.warming.begin())

    cdef vector[int32_t] by_age(self) except *:
        """The rows, the oldest first. Only those that came since the last time are sorted."""
        cdef vector[int32_t] order, by_rank = vector[int32_t](self.ranks, UNRANKED)
        cdef vector[Newcomer] newcomers
        cdef size_t i, taken = 0
        for i in range(self.rows.size()):
            if self.rows[i].rank == UNRANKED:
                newcomers.push_back(Newcomer(self.rows[i].created_at, self.id_at(i), i))
            else:
                by_rank[self.rows[i].rank] = i
        sort(newcomers.begin(), newcomers.end(), is_older)
        order.reserve(self.rows.size())
        for position in by_rank:
            if position == UNRANKED:  # Its task has gone.
                continue
            while taken < newcomers.size() and self.goes_before(newcomers[taken], position):
                order.push_back(newcomers[taken].position)
                taken += 1
            order.push_back(position)
        for i in range(taken, newcomers.size()):
            order.push_back(newcomers[i].position)
        for i in range(order.size()):
            self.rows[order[i]].rank = i
        self.ranks = order.size()
        return order

    cdef bint goes_before(self, const Newcomer& newcomer, int32_t position) except -1:
        if newcomer.created_at != self.rows[position].created_at:
            return newcomer.created_at < self.rows[position].created_at
        return strcmp(newcomer.task_id, self.id_at(position)) < 0

    cdef inline const char* id_at(self, size_t position) except NULL:
        return PyUnicode_AsUTF8(self.ids[position])


@cython.final
@cython.no_gc
cdef class _Place:
    """Where a task's row is."""

    cdef _App app
    cdef size_t position


@cython.final
cdef class TaskTable:
    cdef dict apps
    cdef dict places  # By task.
    cdef dict host_numbers
    cdef list host_names, free_host_numbers
    cdef vector[int32_t] tasks_on_host
    cdef vector[uint8_t] draining_hosts

    def __cinit__(self):
        self.apps = {}
        self.places = {}
        self.host_numbers = {}
        self.host_names, self.free_host_numbers = [], []

    def __len__(self):
        return len(self.places)

    cdef int32_t host_number(self, str host) except -1:
        number = self.host_numbers.get(host)
        if number is None:
            if not self.free_host_numbers:
                self.free_host_numbers.append(len(self.host_names))
                self.host_names.append(None)
                self.draining_hosts.push_back(0)
                self.tasks_on_host.push_back(0)
            number = self.host_numbers[host] = self.free_host_numbers.pop()
            self.host_names[number] = host
        return number

    cdef int count_on_host(self, int32_t number, int change) except -1:
        """A host with nothing to its name gives up its number, since hosts come and go."""
        self.tasks_on_host[number] += change
        if not (self.tasks_on_host[number] or self.draining_hosts[number]):
            del self.host_numbers[self.host_names[number]]
            self.host_names[number] = None
            self.free_host_numbers.append(number)

    cdef _App app(self, str name):
        cdef _App tasks = self.apps.get(name)
        return _App(name) if tasks is None else tasks

    def put(
        self,
        str task_id,
        str app,
        str version,
        str host,
        int32_t slot,
        int64_t created_at,
        int64_t healthy_since,
        int64_t unreachable_since,
        uint8_t flags,
    ):
        """Add or replace a live task. A time that does not apply is NEVER."""
        cdef Row row = Row(healthy_since, created_at, unreachable_since, 0, 0, slot, 0, flags)
        self.put_row(task_id, app, version, host, row)

    cpdef put_task(self, TaskFacts task, uint8_t flags=0):
        """`flags` add what the caller knows beyond the cluster's record."""
        if task is None:
            raise TypeError("task must not be None")
        cdef _App tasks = self.put_row(
            task.id, task.app, task.version, task.host, row_of(task, flags)
        )
        tasks.own_facts()
        tasks.facts[task.id] = task

    cdef _App put_row(self, str task_id, str app, str version, str host, Row row):
        """This fills in the row's version, host and rank."""
        PyUnicode_AsUTF8(task_id)  # Ordering reads the encoded id, so fail here if there is none.
        cdef _Place place = self.places.get(task_id)
        if place is not None and place.app.name != app:
            self.remove(task_id)
            place = None
        cdef _App tasks = self.app(app) if place is None else place.app
        row.version, row.rank = tasks.versions.setdefault(version, len(tasks.versions)), UNRANKED
        if place is None:
            row.host = self.add_to_host(host)
            place = self.places[task_id] = _Place.__new__(_Place)
            place.app, place.position = tasks, tasks.rows.size()
            self.apps[app] = tasks
            tasks.ids.append(task_id)
            tasks.rows.push_back(row)
        else:
            self.replace_row(tasks, &tasks.rows[place.position], host, row)
        tasks.count(&row, 1)
        return tasks

    cdef int replace_row(self, _App tasks, Row* old, str host, Row row) except -1:
        row.host = old.host
        if self.host_names[old.host] != host:
            row.host = self.add_to_host(host)
            self.count_on_host(old.host, -1)
        if old.created_at == row.created_at:
            row.rank = old.rank
        tasks.count(old, -1)
        old[0] = row

    cdef int32_t add_to_host(self, str host) except -1:
        cdef int32_t number = self.host_number(host)
        self.count_on_host(number, 1)
        return number

    cpdef remove(self, str task_id):
        cdef _Place place = self.places.pop(task_id, None)
        if place is None:
            return
        cdef _App tasks = place.app
        tasks.own_facts()
        tasks.facts.pop(task_id, None)
        tasks.count(&tasks.rows[place.position], -1)
        self.count_on_host(tasks.rows[place.position].host, -1)
        tasks.rows[place.position] = tasks.rows.back()
        tasks.rows.pop_back()
        last = tasks.ids.pop()
        if place.position < tasks.rows.size():
            tasks.ids[place.position] = last
            (<_Place>self.places[last]).position = place.position
        if tasks.rows.empty():
            del self.apps[tasks.name]

    def set_host_draining(self, str host not None, bint draining):
        cdef int32_t number = self.host_number(host)
        self.draining_hosts[number] = draining
        self.count_on_host(number, 0)

    def task_ids(self, str app):
        """In the order that `categorize` answers in."""
        return list(self.app(app).ids)

    def tasks(self, str app):
        """By id, those that `put_task` was given. A view, which later changes leave alone."""
        return MappingProxyType(self.app(app).facts)

    def count_by_version(self, str app, int64_t lost_before=0):
        """Leaving out the tasks that have been unreachable since before `lost_before`."""
        cdef _App tasks = self.app(app)
        cdef vector[int32_t] counts = vector[int32_t](len(tasks.versions))
        cdef size_t i
        with nogil:
            for i in range(tasks.rows.size()):
                counts[tasks.rows[i].version] += tasks.rows[i].unreachable_since >= lost_before
        return {name: counts[number] for name, number in tasks.versions.items() if counts[number]}

    def available(self, str app, int64_t cutoff):
        """Costs nothing per task while the cutoff only moves forward."""
        cdef _App tasks = self.app(app)
        tasks.advance(cutoff)
        return tasks.settled

    def is_available(self, str task_id, int64_t cutoff):
        cdef _Place place = self.places.get(task_id)
        if place is None:
            return False
        cdef Row* row = &place.app.rows[place.position]
        return can_serve(row) and is_happy(row, cutoff)

    def next_warming(self, str app, int64_t cutoff):
        """The `healthy_since` of the next task to become available by time alone, or NEVER."""
        cdef _App tasks = self.app(app)
        tasks.advance(cutoff)
        return INT64_MAX if tasks.warming.empty() else deref(tasks.warming.begin()).first

    def unavailable_by_host(self, str app, int64_t cutoff):
        """Tasks that are unavailable of their own accord, not by being withdrawn."""
        cdef _App tasks = self.app(app)
        cdef size_t i
        counts = {}
        for i in range(tasks.rows.size()):
            if category_of(&tasks.rows[i], cutoff, self.draining_hosts.data()) == UNHAPPY:
                host = self.host_names[tasks.rows[i].host]
                counts[host] = counts.get(host, 0) + 1
        return counts

    def occupancy(self, str app, str version, leaving):
        """By host: the app's live tasks, and those that will remain once `version` is in place."""
        cdef _App tasks = self.app(app)
        cdef int32_t wanted = tasks.versions.get(version, -1)
        cdef ordered_map[int32_t, int32_t] live, remaining
        cdef vector[uint8_t] named = vector[uint8_t](tasks.rows.size())
        cdef Row* row
        cdef size_t i
        cdef _Place place
        for task_id in leaving:
            place = self.places.get(task_id)
            if place is not None and place.app is tasks:
                named[place.position] = 1
        with nogil:
            for i in range(tasks.rows.size()):
                row = &tasks.rows[i]
                live[row.host] += 1
                if row.version == wanted and not named[i] and not row.flags & (WITHDRAWN | FAILING):
                    remaining[row.host] += not must_move(row, self.draining_hosts.data())
        return {
            self.host_names[entry.first]: Occupancy(entry.second, remaining[entry.first])
            for entry in live
        }

    def categorize(self, str app, int64_t cutoff):
        """Each task's category, and whether it is healthy and old enough regardless."""
        cdef _App tasks = self.app(app)
        cdef vector[uint8_t] codes = vector[uint8_t](tasks.rows.size())
        cdef size_t i
        with nogil:
            for i in range(tasks.rows.size()):
                codes[i] = 2 * category_of(&tasks.rows[i], cutoff, self.draining_hosts.data())
                codes[i] += is_happy(&tasks.rows[i], cutoff)
        cdef list answers = [(category, happy) for category in Category for happy in (False, True)]
        return [answers[code] for code in codes]

    def tally(self, str app, str version, int64_t cutoff):
        cdef _App tasks = self.app(app)
        cdef int32_t wanted = tasks.versions.get(version, -1)
        cdef Py_ssize_t[4] counts = [0, 0, 0, 0]
        cdef Py_ssize_t new = 0
        cdef int category
        cdef size_t i
        with nogil:
            for i in range(tasks.rows.size()):
                category = category_of(&tasks.rows[i], cutoff, self.draining_hosts.data())
                counts[category] += 1
                new += category == HAPPY and tasks.rows[i].version == wanted
        return Tally(new, counts[HAPPY] - new, counts[UNHAPPY], counts[DRAINING], counts[AT_RISK])

    def survey(self, str app, str version, int32_t size, int64_t cutoff, int64_t lost_before):
        """Sort an app's tasks for planning. With no version, every version is wanted.

        Within a list, tasks that their slot does not need go first, then the youngest.
        """
        if size < 0:
            raise ValueError("size must not be negative")
        cdef _App tasks = self.app(app)
        cdef bint any_version = version is None
        cdef int32_t wanted = tasks.versions.get(version, -1)
        cdef vector[int32_t] by_age = tasks.by_age()
        cdef vector[vector[int32_t]] by_fate = vector[vector[int32_t]](<size_t>WRITTEN_OFF + 1)
        cdef vector[uint8_t] is_spare = vector[uint8_t](by_age.size())  # To its slot.
        cdef vector[uint8_t] cover = vector[uint8_t](size)
        cdef int64_t first_unreachable_at = INT64_MAX
        cdef Py_ssize_t live = 0
        cdef Row* row
        cdef int fate
        cdef int32_t position
        with nogil:
            for position in by_age:
                row = &tasks.rows[position]
                fate = fate_of(
                    row,
                    any_version or row.version == wanted,
                    cutoff,
                    lost_before,
                    self.draining_hosts.data(),
                )
                by_fate[fate].push_back(position)
                if fate < LOST:
                    live += 1
                    first_unreachable_at = min(first_unreachable_at, row.unreachable_since)
            # Best first, so that the first staying task to reach a slot is the one that keeps it.
            for fate in range(WRITTEN_OFF):
                for position in by_fate[fate]:
                    is_spare[position] = not cover_slot(&cover, tasks.rows[position].slot, fate)

        cdef list lists = [], misnumbered = []
        cdef size_t spares = 0
        for fate in range(WRITTEN_OFF):
            lists.append(ids_at(tasks.ids, first_to_remove_first(by_fate[fate], is_spare, &spares)))
            if fate <= STAYING_UNHAPPY:
                misnumbered[:0] = lists[fate][:spares]
        vacant = slots_with(cover, VACANT, VACANT)
        contested = slots_with(cover, BY_GOING, BY_OLD)
        return Survey(*lists, misnumbered, vacant, contested, live, first_unreachable_at)


include "mirrored_tasks.pxi"
