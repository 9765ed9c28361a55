# Protobuf's encoding, read and written in place. A parsed message costs a kilobyte, and makes a
# new Python object for each field that is read.

from cpython.unicode cimport PyUnicode_AsUTF8AndSize, PyUnicode_DecodeUTF8
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcmp
from libcpp.string cimport string

from google.protobuf.timestamp_pb2 import Timestamp

cdef extern from *:
    int lowest_bit "__builtin_ctzll" (uint64_t) nogil

cdef enum:
    MAX_FIELDS = 64

cdef enum WireType:
    VARINT = 0
    FIXED64 = 1
    DELIMITED = 2
    FIXED32 = 5

# Bytes that something else keeps alive.
cdef struct Span:
    const char* start
    const char* end

cdef struct Field:
    uint64_t number
    int wire_type
    uint64_t value
    Span part

# The last of each varint or delimited field, by number. It points into what it was read from.
cdef struct Message:
    uint64_t has_value, has_part
    uint64_t values[MAX_FIELDS]
    Span parts[MAX_FIELDS]


cdef int number_of(message_type, str name) except -1:
    """Every field's number comes from the protos, so the two cannot drift apart."""
    if max(message_type.DESCRIPTOR.fields_by_number) >= MAX_FIELDS:
        raise ImportError(f"{message_type.__name__} has outgrown {MAX_FIELDS} fields")
    return message_type.DESCRIPTOR.fields_by_name[name].number


cdef int SECONDS = number_of(Timestamp, "seconds")
cdef int NANOS = number_of(Timestamp, "nanos")
cdef int64_t SECOND = 1_000_000_000


# Spans

cdef inline Span span_of(bytes data):
    cdef const char* start = data
    return Span(start, start + len(data))


cdef inline Span span_of_string(const string& data) noexcept:
    return Span(data.data(), data.data() + data.size())


cdef inline Span span_of_text(str text) except *:
    cdef Py_ssize_t size
    cdef const char* start = PyUnicode_AsUTF8AndSize(text, &size)
    return Span(start, start + size)


cdef inline size_t size_of(Span span) noexcept:
    return span.end - span.start


cdef inline bint is_same(Span a, Span b) noexcept:
    return size_of(a) == size_of(b) and not (size_of(a) and memcmp(a.start, b.start, size_of(a)))


cdef inline str text_of(Span span):
    return PyUnicode_DecodeUTF8(span.start, size_of(span), NULL)


# Reading

cdef inline int read_varint(Span* rest, uint64_t* value) except -1:
    cdef int shift = 0
    cdef unsigned char byte
    value[0] = 0
    while rest.start < rest.end and shift < 64:
        byte = rest.start[0]
        value[0] |= <uint64_t>(byte & 0x7F) << shift
        shift += 7
        rest.start += 1
        if byte < 0x80:
            return 0
    raise ValueError("not an encoded message: a number is cut short")


cdef inline bint read_field(Span* rest, Field* field) except -1:
    cdef uint64_t tag, length = 0
    if rest.start == rest.end:
        return False
    read_varint(rest, &tag)
    field.number, field.wire_type, field.value = tag >> 3, tag & 7, 0
    if field.wire_type == VARINT:
        read_varint(rest, &field.value)
    elif field.wire_type == DELIMITED:
        read_varint(rest, &length)
    elif field.wire_type == FIXED64 or field.wire_type == FIXED32:
        length = 8 if field.wire_type == FIXED64 else 4
    else:
        raise ValueError("not an encoded message: an unknown wire type")
    if length > size_of(rest[0]):
        raise ValueError("not an encoded message: a field is cut short")
    field.part = Span(rest.start, rest.start + length)
    rest.start += length
    return True


cdef int read(Span rest, Message* message) except -1:
    cdef Field field
    message.has_value = message.has_part = 0
    while read_field(&rest, &field):
        if field.number < MAX_FIELDS and field.wire_type == VARINT:
            set_present(message, field.number, field.value)
        elif field.number < MAX_FIELDS and field.wire_type == DELIMITED:
            set_part(message, field.number, field.part)


cdef inline bint read_next(Span* rest, int number, Message* item) except -1:
    """The next item of a repeated field, if there is one."""
    cdef Field field
    while read_field(rest, &field):
        if field.number == <uint64_t>number and field.wire_type == DELIMITED:
            read(field.part, item)
            return True
    return False


cdef inline bint has(const Message* message, int number) noexcept:
    return (message.has_value | message.has_part) >> number & 1


cdef inline int64_t value(const Message* message, int number) noexcept:
    return message.values[number] if message.has_value >> number & 1 else 0


cdef inline Span part(const Message* message, int number) noexcept:
    return message.parts[number] if message.has_part >> number & 1 else Span(NULL, NULL)


cdef inline str text(const Message* message, int number):
    return text_of(part(message, number))


cdef int64_t time_in(Span timestamp) except? -1:
    """In nanoseconds."""
    cdef Message moment
    read(timestamp, &moment)
    return <uint64_t>value(&moment, SECONDS) * SECOND + <uint64_t>value(&moment, NANOS)


cdef inline int64_t time(const Message* message, int number) except? -1:
    """One that is unset is 0."""
    return time_in(part(message, number)) if has(message, number) else 0


# Changing

cdef inline void clear(Message* message, int number) noexcept:
    message.has_value &= ~(1ULL << number)
    message.has_part &= ~(1ULL << number)


cdef inline void set_present(Message* message, int number, int64_t new) noexcept:
    message.values[number] = new
    message.has_value |= 1ULL << number


cdef inline void set_value(Message* message, int number, int64_t new) noexcept:
    """Of a field with no presence, where 0 is left out."""
    clear(message, number)
    if new:
        set_present(message, number, new)


cdef inline void set_part(Message* message, int number, Span new) noexcept:
    message.parts[number] = new
    message.has_part |= 1ULL << number


cdef inline void set_text(Message* message, int number, Span new) noexcept:
    clear(message, number)
    if size_of(new):
        set_part(message, number, new)


# Writing

cdef inline int write_varint(string* out, uint64_t number) except -1:
    while number >= 0x80:
        out.push_back(<char>(number | 0x80))
        number >>= 7
    out.push_back(<char>number)


cdef inline int write_value(string* out, int number, int64_t new) except -1:
    write_varint(out, number << 3 | VARINT)
    write_varint(out, new)


cdef inline int write_part(string* out, int number, Span new) except -1:
    write_varint(out, number << 3 | DELIMITED)
    write_varint(out, size_of(new))
    if size_of(new):
        out.append(new.start, size_of(new))


cdef inline string encoding_of(const Message* message) except *:
    """In the order of the numbers, as protobuf writes it, so equal messages get equal bytes."""
    cdef string out
    cdef uint64_t left = message.has_value | message.has_part
    cdef int number
    out.reserve(256)
    while left:
        number, left = lowest_bit(left), left & (left - 1)
        if message.has_part >> number & 1:
            write_part(&out, number, message.parts[number])
        else:
            write_value(&out, number, message.values[number])
    return out


cdef inline string encoded_time(int64_t nanoseconds) except *:
    cdef Message moment
    moment.has_value = moment.has_part = 0
    set_value(&moment, SECONDS, nanoseconds // SECOND)
    set_value(&moment, NANOS, nanoseconds % SECOND)
    return encoding_of(&moment)
