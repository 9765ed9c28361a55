# A Capacity as integers: bytes of memory and disk, and thousandths of everything else.

from cython.operator cimport dereference as deref
from libc.math cimport nearbyint
from libc.string cimport memcpy
from libcpp.algorithm cimport sort
from libcpp.map cimport map as ordered_map

from changeover.v1.task_pb2 import Capacity, PortRange

cdef int CPUS = number_of(Capacity, "cpus")
cdef int MEMORY_BYTES = number_of(Capacity, "memory_bytes")
cdef int DISK_BYTES = number_of(Capacity, "disk_bytes")
cdef int SCALARS = number_of(Capacity, "scalars")
cdef int PORT_RANGES = number_of(Capacity, "ports")
cdef int RANGE_FIRST = number_of(PortRange, "first")
cdef int RANGE_LAST = number_of(PortRange, "last")

cdef enum:
    MAP_KEY = 1
    MAP_VALUE = 2


cdef class Amounts:
    """The amounts of any number of capacities, added and taken away. They may go below zero."""

    cdef int64_t cpus, memory, disk
    cdef ordered_map[string, int64_t] scalars

    cdef int add(self, Span capacity, int sign) except -1:
        cdef Field field
        cdef int number
        while read_field(&capacity, &field):
            number = field.number
            if number == CPUS and field.wire_type == FIXED64:
                self.cpus = plus(self.cpus, thousandths_in(field.part), sign)
            elif number == MEMORY_BYTES and field.wire_type == VARINT:
                self.memory = plus(self.memory, field.value, sign)
            elif number == DISK_BYTES and field.wire_type == VARINT:
                self.disk = plus(self.disk, field.value, sign)
            elif number == SCALARS and field.wire_type == DELIMITED:
                self.add_scalar(field.part, sign)

    cdef int add_scalar(self, Span entry, int sign) except -1:
        cdef Field field
        cdef string name
        cdef int64_t amount = 0
        while read_field(&entry, &field):
            if field.number == MAP_KEY and field.wire_type == DELIMITED:
                name.assign(field.part.start, size_of(field.part))
            elif field.number == MAP_VALUE and field.wire_type == FIXED64:
                amount = thousandths_in(field.part)
        self.scalars[name] = plus(self.scalars[name], amount, sign)

    cdef dict as_dict(self):
        cdef dict amounts = {"cpus": self.cpus, "memory": self.memory, "disk": self.disk}
        for scalar in self.scalars:
            amounts[text_of(span_of_string(scalar.first))] = scalar.second
        return amounts

    cdef int write_to(self, string* out, const Ports& ports) except -1:
        """As a Capacity, in which nothing is below zero."""
        cdef string entry
        if self.cpus > 0:
            write_thousandths(out, CPUS, self.cpus)
        if self.memory > 0:
            write_value(out, MEMORY_BYTES, self.memory)
        if self.disk > 0:
            write_value(out, DISK_BYTES, self.disk)
        for i in range(ports.size()):
            entry.clear()
            write_value(&entry, RANGE_FIRST, ports[i].first)
            write_value(&entry, RANGE_LAST, ports[i].second)
            write_part(out, PORT_RANGES, span_of_string(entry))
        for scalar in self.scalars:
            entry.clear()
            write_part(&entry, MAP_KEY, span_of_string(scalar.first))
            write_thousandths(&entry, MAP_VALUE, max(scalar.second, 0))
            write_part(out, SCALARS, span_of_string(entry))


cdef inline int64_t plus(int64_t total, int64_t amount, int sign) noexcept:
    # Unsigned, so that even an absurd sum is undone exactly when its parts are taken away.
    return <uint64_t>total + <uint64_t>amount * <uint64_t><int64_t>sign


cdef inline int64_t thousandths_in(Span eight_bytes) except? -1:
    cdef double number
    memcpy(&number, eight_bytes.start, sizeof(double))
    if not -1e15 < number < 1e15:
        raise ValueError(f"{number} is not an amount")
    return <int64_t>nearbyint(number * 1000)


cdef inline int write_thousandths(string* out, int number, int64_t amount) except -1:
    cdef double whole = amount / 1000.0
    write_varint(out, number << 3 | FIXED64)
    out.append(<const char*>&whole, sizeof(double))


cdef Ports ports_in(Span capacity) except *:
    """Its ranges, which may overlap and be in any order, sorted and merged."""
    cdef Ports given, merged
    cdef Message item
    while read_next(&capacity, PORT_RANGES, &item):
        given.push_back(Range(value(&item, RANGE_FIRST), value(&item, RANGE_LAST)))
    sort(given.begin(), given.end())
    for each in given:
        if not merged.empty() and each.first <= <int64_t>merged.back().second + 1:
            merged.back().second = max(merged.back().second, each.second)
        else:
            merged.push_back(each)
    return merged
