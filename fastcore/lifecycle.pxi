# How a task's record changes when its engine reports on it, or the SLA service orders it.

from changeover.v1.cluster_service_pb2 import TaskOrder, TrafficMark
from changeover.v1.driver_pb2 import TaskStatus

cdef int STATUS_TASK_ID = number_of(TaskStatus, "task_id")
cdef int STATUS_STATE = number_of(TaskStatus, "state")
cdef int STATUS_HEALTH = number_of(TaskStatus, "health")
cdef int STATUS_END_REASON = number_of(TaskStatus, "end_reason")
cdef int STATUS_MESSAGE = number_of(TaskStatus, "message")
cdef int STATUS_ADOPTION = number_of(TaskStatus, "adoption")
cdef int STATUS_ADDRESS = number_of(TaskStatus, "address")
cdef int STATUS_EVICTION_REQUESTED = number_of(TaskStatus, "eviction_requested")
cdef int STATUS_UNREADY = number_of(TaskStatus, "unready")
cdef int STATUS_HEALTHY_TIME = number_of(TaskStatus, "healthy_time")
cdef int STATUS_EXIT_STATUS = number_of(TaskStatus, "exit_status")

cdef int ORDER_TASK_ID = number_of(TaskOrder, "task_id")
cdef int ORDER_ACTION = number_of(TaskOrder, "action")
cdef int ORDER_WITHDRAWAL = number_of(TaskOrder, "withdrawal")
cdef int ORDER_NUMBER = number_of(TaskOrder, "sequence")
cdef int RESTORE = TaskOrder.ACTION_RESTORE
cdef int KILL = TaskOrder.ACTION_KILL

cdef int MARK_TASK_ID = number_of(TrafficMark, "task_id")
cdef int MARK_ORDER_SEQUENCE = number_of(TrafficMark, "order_sequence")
cdef int MARK_ROUTING = number_of(TrafficMark, "routing")
cdef int MARK_DRAINED = number_of(TrafficMark, "drained")

cdef size_t LONGEST_MESSAGE = 1000  # In characters.


cdef inline bint is_live(const Message* task) noexcept:
    return value(task, STATE) != ENDED


cdef inline bint is_endpoint(const Message* task) noexcept:
    return (
        value(task, STATE) == RUNNING
        and has(task, FIRST_HEALTHY_TIME)
        and value(task, HEALTH) != CONFIRMED_FAILING
        and not (value(task, UNREADY) or has(task, WITHDRAWAL))
    )


cdef int64_t health_after(const Message* task, const Message* status, bint has_check) noexcept:
    if value(status, STATUS_STATE) != RUNNING:
        return UNKNOWN
    cdef int64_t health = value(status, STATUS_HEALTH)
    if not health:
        health = value(task, HEALTH) if has_check else HEALTHY
    if value(status, STATUS_UNREADY) and health == HEALTHY:
        return SUSPECT if has(task, FIRST_HEALTHY_TIME) else UNKNOWN
    return health


cdef bint is_unready(const Message* task, const Message* status, int64_t health) noexcept:
    """A gap in our knowledge does not put a task back in the endpoints."""
    cdef bint is_gap = health == UNKNOWN or (not value(status, STATUS_HEALTH) and health != HEALTHY)
    return value(status, STATUS_UNREADY) != 0 or (value(task, UNREADY) != 0 and is_gap)


cdef Span shortened(Span message) noexcept:
    cdef size_t i, characters = 0
    for i in range(size_of(message)):
        characters += message.start[i] & 0xC0 != 0x80
        if characters > LONGEST_MESSAGE:
            return Span(message.start, message.start + i)
    return message


cdef bint apply_status(Message* task, const Message* status, bint has_check, Span now) except -1:
    """Returns whether the status was taken. One that was overtaken is not."""
    cdef int64_t state = value(status, STATUS_STATE)
    if not is_live(task):
        # Only a task that its engine had forgotten can turn out to be running after all.
        if value(task, END_REASON) != GONE or state != RUNNING:
            return False
        clear(task, END_TIME)
        clear(task, END_REASON)
    if value(task, STATE) == RUNNING and state == STARTING:
        return False

    if size_of(part(status, STATUS_ADDRESS)):
        set_text(task, ADDRESS, part(status, STATUS_ADDRESS))
    if has(status, STATUS_EVICTION_REQUESTED):
        set_value(task, EVICTION_REQUESTED, value(status, STATUS_EVICTION_REQUESTED))
    if has(status, STATUS_EXIT_STATUS) and not has(task, EXIT_STATUS):
        set_present(task, EXIT_STATUS, value(status, STATUS_EXIT_STATUS))
    if state != UNREACHABLE:
        clear(task, UNREACHABLE_TIME)
    elif value(task, STATE) != UNREACHABLE:
        set_part(task, UNREACHABLE_TIME, now)

    cdef int64_t health = health_after(task, status, has_check)
    set_value(task, UNREADY, is_unready(task, status, health))
    set_value(task, STATE, state)
    set_value(task, HEALTH, health)
    set_text(task, MESSAGE, shortened(part(status, STATUS_MESSAGE)))
    if health == HEALTHY:
        begin_healthy_spell(task, status, now)
    elif health != UNKNOWN or state != RUNNING:
        # A gap in our knowledge does not end a healthy spell; bad news does.
        clear(task, HEALTHY_TIME)
    if state == ENDED:
        set_part(task, END_TIME, now)
        set_value(task, END_REASON, value(status, STATUS_END_REASON) or EXITED)
        if has(task, KILL_TIME) and value(task, END_REASON) == EXITED:
            set_value(task, END_REASON, KILLED)
    return True


cdef int begin_healthy_spell(Message* task, const Message* status, Span now) except -1:
    cdef Span since = now
    if has(status, STATUS_HEALTHY_TIME) and time(status, STATUS_HEALTHY_TIME) < time_in(now):
        since = part(status, STATUS_HEALTHY_TIME)
    if not has(task, HEALTHY_TIME):
        set_part(task, HEALTHY_TIME, since)
    if not has(task, FIRST_HEALTHY_TIME):
        set_part(task, FIRST_HEALTHY_TIME, since)


cdef bint apply_order(Message* task, const Message* order, Span now, string* scratch) except -1:
    """Returns whether the order was taken. The task may then point into `scratch`."""
    if not is_live(task) or has(task, KILL_TIME):
        return False
    if value(order, ORDER_NUMBER) < value(task, ORDER_SEQUENCE):
        return False
    set_value(task, ORDER_SEQUENCE, value(order, ORDER_NUMBER))
    if value(order, ORDER_ACTION) == RESTORE:
        clear(task, WITHDRAWAL)
        return True
    cdef Message withdrawal
    if not has(task, WITHDRAWAL):
        read(part(order, ORDER_WITHDRAWAL), &withdrawal)
        set_part(&withdrawal, WITHDRAWAL_TIME, now)
        scratch[0] = encoding_of(&withdrawal)
        set_part(task, WITHDRAWAL, span_of_string(scratch[0]))
    if value(order, ORDER_ACTION) == KILL:
        set_part(task, KILL_TIME, now)
    return True


cdef bint apply_mark(Message* task, const Message* mark, string* scratch) except -1:
    """Returns whether the mark was taken. The task may then point into `scratch`."""
    if not is_live(task) or value(mark, MARK_ORDER_SEQUENCE) != value(task, ORDER_SEQUENCE):
        return False
    set_value(task, ROUTING, value(mark, MARK_ROUTING))
    cdef Message withdrawal
    if has(task, WITHDRAWAL):
        read(part(task, WITHDRAWAL), &withdrawal)
        set_value(&withdrawal, WITHDRAWAL_DRAINED, value(mark, MARK_DRAINED))
        scratch[0] = encoding_of(&withdrawal)
        set_part(task, WITHDRAWAL, span_of_string(scratch[0]))
    return True
