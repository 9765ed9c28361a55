# The numbers of a Task's fields, and the values of its enums.

from changeover.v1.task_pb2 import Task, Withdrawal

cdef int ID = number_of(Task, "id")
cdef int APP = number_of(Task, "app")
cdef int VERSION = number_of(Task, "version")
cdef int SLOT = number_of(Task, "slot")
cdef int OWNER = number_of(Task, "owner")
cdef int CLUSTER = number_of(Task, "cluster")
cdef int HOST = number_of(Task, "host")
cdef int ADDRESS = number_of(Task, "address")
cdef int PORTS = number_of(Task, "ports")
cdef int RESERVATION_ID = number_of(Task, "reservation_id")
cdef int STATE = number_of(Task, "state")
cdef int HEALTH = number_of(Task, "health")
cdef int MESSAGE = number_of(Task, "message")
cdef int CREATE_TIME = number_of(Task, "create_time")
cdef int FIRST_HEALTHY_TIME = number_of(Task, "first_healthy_time")
cdef int HEALTHY_TIME = number_of(Task, "healthy_time")
cdef int UNREACHABLE_TIME = number_of(Task, "unreachable_time")
cdef int WITHDRAWAL = number_of(Task, "withdrawal")
cdef int KILL_TIME = number_of(Task, "kill_time")
cdef int END_TIME = number_of(Task, "end_time")
cdef int END_REASON = number_of(Task, "end_reason")
cdef int ORDER_SEQUENCE = number_of(Task, "order_sequence")
cdef int USED = number_of(Task, "used")
cdef int ROUTING = number_of(Task, "routing")
cdef int EVICTION_REQUESTED = number_of(Task, "eviction_requested")
cdef int UNREADY = number_of(Task, "unready")
cdef int EXIT_STATUS = number_of(Task, "exit_status")

cdef int WITHDRAWAL_TIME = number_of(Withdrawal, "time")
cdef int WITHDRAWAL_CAUSE = number_of(Withdrawal, "cause")
cdef int WITHDRAWAL_HOLDER = number_of(Withdrawal, "holder")
cdef int WITHDRAWAL_FORCED = number_of(Withdrawal, "forced")
cdef int WITHDRAWAL_DRAINED = number_of(Withdrawal, "drained")

cdef int STARTING = Task.STATE_STARTING
cdef int RUNNING = Task.STATE_RUNNING
cdef int UNREACHABLE = Task.STATE_UNREACHABLE
cdef int ENDED = Task.STATE_ENDED

cdef int UNKNOWN = Task.HEALTH_UNKNOWN
cdef int HEALTHY = Task.HEALTH_HEALTHY
cdef int SUSPECT = Task.HEALTH_SUSPECT
cdef int CONFIRMED_FAILING = Task.HEALTH_FAILING

cdef int EXITED = Task.END_REASON_EXITED
cdef int KILLED = Task.END_REASON_KILLED
cdef int GONE = Task.END_REASON_GONE

cdef int NOT_ROUTED = Task.ROUTING_NOT_ROUTED
