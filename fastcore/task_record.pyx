"""The cluster service's tasks, each kept as the bytes that are stored and sent to every watcher.

Each method takes a whole request in its encoding. What it changed is noted, for `take_changes`.
"""

from cython.operator cimport dereference as deref
from cython.operator cimport preincrement
from libcpp.set cimport set as ordered_set
from libcpp.string_view cimport string_view

from changeover.fastcore.values import Reported, TaskChanges
from changeover.v1.cluster_service_pb2 import (
    Endpoint,
    MarkTrafficRequest,
    OrderTasksRequest,
    WatchEndpointsResponse,
)
from changeover.v1.driver_pb2 import Assignment, Operation, Report

include "wire.pxi"
include "task_fields.pxi"
include "ports.pxi"
include "capacity.pxi"
include "host_room.pxi"
include "lifecycle.pxi"

cdef int STATUSES = number_of(Report, "tasks")
cdef int ORDERS = number_of(OrderTasksRequest, "orders")
cdef int MARKS = number_of(MarkTrafficRequest, "marks")
cdef int ENDPOINTS = number_of(WatchEndpointsResponse, "endpoints")
cdef int ASSIGNMENTS = number_of(Operation.Reconcile, "tasks")
cdef int ASSIGNED_TASK = number_of(Assignment, "task")
cdef int ASSIGNED_SPEC = number_of(Assignment, "spec")

# An Endpoint's fields, each with the Task's that it copies.
cdef vector[pair[int, int]] OF_ENDPOINT = [
    (number_of(Endpoint, name), number_of(Task, "id" if name == "task_id" else name))
    for name in ("task_id", "host", "address", "ports", "version")
]
# What the caller of `launch` may say of a task.
cdef uint64_t ASKED = sum(
    [1 << number_of(Task, name) for name in ("id", "slot", "owner", "ports", "routing")]
)


def repeated(int number, list encodings not None):
    """The encoding of a message that has only these, in its repeated field of that number."""
    cdef string out
    for encoded in encodings:
        write_part(&out, number, span_of(<bytes?>encoded))
    return <bytes>out


cdef inline str spec_key(const Message* task):
    return f"{text(task, APP)}/{text(task, VERSION)}"


cdef inline string_view view_of(str task_id) except *:
    cdef Span span = span_of_text(task_id)
    return string_view(span.start, size_of(span))


cdef class TaskRecord:
    """Every task by id, with indexes by app and by host, and each host's room."""

    cdef readonly dict encoded
    cdef readonly Py_ssize_t live_count
    cdef ordered_set[string_view] order  # Of the very strings that are the keys of `encoded`.
    cdef dict hosts, by_app, spec_users
    cdef object changes
    cdef dict to_store, changed_tasks, changed_offers, changed_endpoints

    def __cinit__(self):
        self.encoded, self.hosts, self.by_app, self.spec_users = {}, {}, {}, {}
        self.take_changes()

    def take_changes(self):
        taken, self.changes = self.changes, TaskChanges({}, {}, {}, {}, [], [], [])
        self.to_store, self.changed_tasks = self.changes.to_store, self.changes.tasks
        self.changed_offers, self.changed_endpoints = self.changes.offers, self.changes.endpoints
        return taken

    # Hosts

    def set_host(self, str name not None, str cluster, bytes capacity not None):
        """With no cluster, the host has been removed."""
        cdef _Host host = self.host(name)
        host.cluster = cluster
        host.set_capacity(capacity)
        self.room_changed(host)

    def reserve(self, str name not None, bytes capacity not None, int sign):
        """Take a reservation out of the host's room, or with a sign of -1, give it back."""
        cdef _Host host = self.host(name)
        host.free.add(span_of(capacity), -sign)
        host.reservations += sign
        self.room_changed(host)

    def room(self, str name):
        """Its free amounts, which may be below zero, and its free ranges of ports."""
        cdef _Host host = self.hosts[name]
        return host.free.as_dict(), host.free_ports()

    def standing_offer(self, str name, int64_t epoch):
        """Encoded, and without its reservations."""
        return (<_Host>self.hosts[name]).offer(epoch)

    cdef _Host host(self, str name):
        cdef _Host host = self.hosts.get(name)
        if host is None:
            host = self.hosts[name] = _Host(name)
        return host

    cdef int room_changed(self, _Host host) except -1:
        host.changes += 1
        self.changed_offers[host.offer_id] = None
        if host.cluster is None and not (host.live or host.reservations):
            del self.hosts[host.name]

    # Reading

    def ids_of(self, str app, str host not None, bint ended_too):
        """An empty host stands for any."""
        return [each for each in self.by_app.get(app, ()) if self.matches(each, host, ended_too)]

    def live_on(self, str name):
        cdef _Host host = self.hosts.get(name)
        return [] if host is None else list(host.live)

    def live_in(self, str cluster not None):
        cdef Message task
        cdef Span wanted = span_of_text(cluster)
        cdef list found = []
        for task_id, encoded in self.encoded.items():
            read(span_of(encoded), &task)
            if is_live(&task) and is_same(part(&task, CLUSTER), wanted):
                found.append(task_id)
        return found

    def ids_after(self, str after not None, Py_ssize_t most, str host not None, bint ended_too):
        """In sorted order. An empty host stands for any."""
        cdef list found = []
        place = self.order.upper_bound(view_of(after))
        while place != self.order.end() and len(found) < most:
            task_id = PyUnicode_DecodeUTF8(deref(place).data(), deref(place).size(), NULL)
            if self.matches(task_id, host, ended_too):
                found.append(task_id)
            preincrement(place)
        return found

    def endpoints(self, str app):
        """An encoded WatchEndpointsResponse, in the order of the tasks' ids."""
        cdef Message task
        cdef string out, endpoint
        for task_id in sorted(self.by_app.get(app, ())):
            self.look_up(task_id, &task)
            if is_endpoint(&task):
                endpoint.clear()
                for numbers in OF_ENDPOINT:
                    if has(&task, numbers.second):
                        write_part(&endpoint, numbers.first, part(&task, numbers.second))
                write_part(&out, ENDPOINTS, span_of_string(endpoint))
        return <bytes>out

    def reconciliation(self, task_ids, spec_of):
        """An encoded Reconcile of those that are live, and which are starting or being killed.

        `spec_of` is given `APP/VERSION`, and returns an encoded TaskSpec.
        """
        cdef Message task
        cdef string out, assignment
        cdef list changing = []
        for task_id in task_ids:
            encoded = self.look_up(task_id, &task)
            if encoded is None or not is_live(&task):
                continue
            spec = spec_of(spec_key(&task))
            assignment.clear()
            write_part(&assignment, ASSIGNED_TASK, span_of(encoded))
            write_part(&assignment, ASSIGNED_SPEC, span_of(<bytes?>spec))
            write_part(&out, ASSIGNMENTS, span_of_string(assignment))
            if has(&task, KILL_TIME) or value(&task, STATE) == STARTING:
                changing.append(task_id)
        return <bytes>out, changing

    cdef bint matches(self, str task_id, str host, bint ended_too) except -1:
        cdef Message task
        self.look_up(task_id, &task)
        return (ended_too or is_live(&task)) and (not host or text(&task, HOST) == host)

    cdef bytes look_up(self, str task_id, Message* task):
        """None if there is no such task. Otherwise `task` points into the result."""
        cdef bytes encoded = self.encoded.get(task_id)
        if encoded is not None:
            read(span_of(encoded), task)
        return encoded

    # Adding and forgetting

    def load(self, encodings):
        """Stored tasks. The health of each is unknown until its engine speaks again."""
        cdef Message task
        for encoded in encodings:
            read(span_of(<bytes?>encoded), &task)
            set_value(&task, HEALTH, UNKNOWN)
            self.insert(&task)

    def add(self, bytes encoded not None):
        cdef Message task
        read(span_of(encoded), &task)
        return self.insert_and_store(&task)

    def launch(self, bytes common not None, bytes asked not None, str host, str address):
        """Add a task that is `common`, with its id, slot, owner, ports and routing as `asked`."""
        cdef Message task, own
        cdef int number
        read(span_of(common), &task)
        read(span_of(asked), &own)
        for number in range(MAX_FIELDS):
            if (own.has_value & ASKED) >> number & 1:
                set_value(&task, number, own.values[number])
            elif (own.has_part & ASKED) >> number & 1:
                set_part(&task, number, own.parts[number])
        set_text(&task, HOST, span_of_text(host))
        set_text(&task, ADDRESS, span_of_text(address))
        return self.insert_and_store(&task)

    def forget(self, task_ids):
        """They must have ended."""
        cdef Message task
        for task_id in task_ids:
            encoded = self.look_up(task_id, &task)
            if encoded is None or is_live(&task):
                raise ValueError(f"there is no ended task {task_id}")
            app, key = text(&task, APP), spec_key(&task)
            self.order.erase(view_of(task_id))
            del self.encoded[task_id], self.by_app[app][task_id]
            if not self.by_app[app]:
                del self.by_app[app]
            self.spec_users[key] -= 1
            if not self.spec_users[key]:
                del self.spec_users[key]
                self.changes.unused_specs.append(key)
            self.to_store[task_id] = self.changed_tasks[task_id] = None

    cdef bytes insert_and_store(self, const Message* task):
        task_id = self.insert(task)
        self.to_store[task_id] = self.encoded[task_id]
        return self.encoded[task_id]

    cdef str insert(self, const Message* task):
        cdef str task_id = text(task, ID), app = text(task, APP), key = spec_key(task)
        if task_id in self.encoded:
            raise ValueError(f"task {task_id} exists already")
        self.encoded[task_id] = <bytes>encoding_of(task)
        self.order.insert(self.order.end(), view_of(task_id))
        self.by_app.setdefault(app, {})[task_id] = self.changed_tasks[task_id] = None
        self.spec_users[key] = self.spec_users.get(key, 0) + 1
        if is_live(task):
            self.count(task_id, task, 1)
        else:
            self.note_end(task_id, task)
        if is_endpoint(task):
            self.changed_endpoints[app] = None
        return task_id

    cdef int count(self, str task_id, const Message* task, int sign) except -1:
        cdef _Host host = self.host(text(task, HOST))
        host.count(task, sign)
        self.live_count += sign
        if sign > 0:
            host.live[task_id] = None
        else:
            del host.live[task_id]
        self.room_changed(host)

    cdef int note_end(self, str task_id, const Message* task) except -1:
        ends = self.changes.killed if value(task, END_REASON) == KILLED else self.changes.failed
        ends.append((time(task, END_TIME), task_id))

    # Changing

    def take_statuses(self, bytes report not None, str cluster, int64_t now, has_check, adopt):
        """Those of tasks on the cluster's own hosts. The others are ignored.

        `has_check` is given `APP/VERSION`. `adopt` is given the place in the report of an unknown
        task that is up for adoption, and may add it.
        """
        cdef Span rest = span_of(report), own = span_of_text(cluster)
        cdef string moment = encoded_time(now)
        cdef Message status, task
        cdef _Host host
        cdef Py_ssize_t place = -1
        cdef list evicted = [], to_kill = [], answered = []
        while read_next(&rest, STATUSES, &status):
            place += 1
            task_id = text(&status, STATUS_TASK_ID)
            if has(&status, STATUS_ADOPTION) and task_id not in self.encoded:
                adopt(place)
            before = self.look_up(task_id, &task)
            if before is None or not is_same(part(&task, CLUSTER), own):
                continue
            host = self.hosts.get(text(&task, HOST))
            if host is None or host.cluster != cluster:
                continue
            was_out_of_reach = value(&task, STATE) in (UNREACHABLE, ENDED)
            was_evicted = value(&task, EVICTION_REQUESTED)
            is_checked = not value(&status, STATUS_HEALTH) and has_check(spec_key(&task))
            if not apply_status(&task, &status, is_checked, span_of_string(moment)):
                continue
            if not self.replace(task_id, before, &task):
                continue
            if value(&task, EVICTION_REQUESTED) and not was_evicted:
                evicted.append(task_id)
            if is_live(&task) and has(&task, KILL_TIME):
                if was_out_of_reach and value(&task, STATE) != UNREACHABLE:
                    to_kill.append(task_id)
            elif value(&task, STATE) != STARTING:
                answered.append(task_id)
        return Reported(evicted, to_kill, answered)

    def take_orders(self, bytes request not None, int64_t now):
        """Returns each task whose order was taken, as that order left it."""
        cdef Span rest = span_of(request)
        cdef string scratch, moment = encoded_time(now)
        cdef Message order, task
        cdef list taken = []
        while read_next(&rest, ORDERS, &order):
            task_id = text(&order, ORDER_TASK_ID)
            before = self.look_up(task_id, &task)
            if before is not None and apply_order(&task, &order, span_of_string(moment), &scratch):
                self.replace(task_id, before, &task)
                taken.append(self.encoded[task_id])
        return taken

    def take_marks(self, bytes request not None):
        cdef Span rest = span_of(request)
        cdef string scratch
        cdef Message mark, task
        while read_next(&rest, MARKS, &mark):
            task_id = text(&mark, MARK_TASK_ID)
            before = self.look_up(task_id, &task)
            if before is not None and apply_mark(&task, &mark, &scratch):
                self.replace(task_id, before, &task)

    def renumber(self, str task_id, int32_t slot):
        self.set_field(task_id, SLOT, slot)

    def forget_health(self, task_ids):
        for task_id in task_ids:
            self.set_field(task_id, HEALTH, UNKNOWN)

    cdef int set_field(self, str task_id, int number, int64_t new) except -1:
        cdef Message task
        before = self.look_up(task_id, &task)
        if before is not None:
            set_value(&task, number, new)
            self.replace(task_id, before, &task)

    cdef bint replace(self, str task_id, bytes before, Message* task) except -1:
        """Returns whether the task has changed."""
        cdef bytes after = encoding_of(task)
        cdef Message old
        if after == before:
            return False
        read(span_of(before), &old)
        self.encoded[task_id] = after
        self.changed_tasks[task_id] = None
        if is_live(task) != is_live(&old):
            self.count(task_id, task, 1 if is_live(task) else -1)
            if not is_live(task):
                self.note_end(task_id, task)
        has_moved = not is_same(part(task, ADDRESS), part(&old, ADDRESS))
        if is_endpoint(task) != is_endpoint(&old) or has_moved:
            self.changed_endpoints[text(task, APP)] = None
        # Health does not outlive a restart, so a change of that alone is not worth storing.
        set_value(&old, HEALTH, value(task, HEALTH))
        if not is_same(span_of_string(encoding_of(&old)), span_of(after)):
            self.to_store[task_id] = after
        return True
