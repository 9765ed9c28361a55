# One host's live tasks, and the room that they leave, kept up to date as they come and go.

from libcpp.algorithm cimport lower_bound

from changeover.v1.host_pb2 import Offer

cdef int OFFER_ID = number_of(Offer, "id")
cdef int OFFER_HOST = number_of(Offer, "host")
cdef int OFFER_CLUSTER = number_of(Offer, "cluster")
cdef int OFFER_STANDING = number_of(Offer, "standing")
cdef int OFFER_VERSION = number_of(Offer, "version")
cdef int OFFER_FREE = number_of(Offer, "free")

STANDING = "standing:"  # Followed by the host's name, this is the id of its standing offer.


cdef class _Host:
    cdef str name, offer_id
    cdef str cluster  # None for one that only tasks or reservations still name.
    cdef bytes capacity
    cdef Amounts free
    cdef Ports ports
    cdef vector[int32_t] used_ports  # Sorted. Tasks with their own addresses may repeat one.
    cdef dict live  # Task ids, in the order in which they came.
    cdef Py_ssize_t reservations
    cdef int64_t changes

    def __cinit__(self, str name):
        self.name, self.offer_id = name, STANDING + name
        self.capacity, self.free, self.live = b"", Amounts(), {}

    cdef int set_capacity(self, bytes capacity) except -1:
        self.free.add(span_of(capacity), 1)
        self.free.add(span_of(self.capacity), -1)
        self.capacity, self.ports = capacity, ports_in(span_of(capacity))

    cdef int count(self, const Message* task, int sign) except -1:
        cdef Span ports = part(task, PORTS)
        cdef uint64_t port
        self.free.add(part(task, USED), -sign)
        while size_of(ports):
            read_varint(&ports, &port)
            place = lower_bound(self.used_ports.begin(), self.used_ports.end(), <int32_t>port)
            if sign > 0:
                self.used_ports.insert(place, <int32_t>port)
            else:
                self.used_ports.erase(place)

    cdef Ports free_ports(self) except *:
        cdef Ports ports = self.ports
        for port in self.used_ports:
            take_port(&ports, port)
        return ports

    cdef bytes offer(self, int64_t epoch):
        cdef string out, free
        self.free.write_to(&free, self.free_ports())
        write_part(&out, OFFER_ID, span_of_text(self.offer_id))
        write_part(&out, OFFER_HOST, span_of_text(self.name))
        write_part(&out, OFFER_CLUSTER, span_of_text(self.cluster))
        write_value(&out, OFFER_STANDING, True)
        write_value(&out, OFFER_VERSION, epoch + self.changes)
        write_part(&out, OFFER_FREE, span_of_string(free))
        return out
