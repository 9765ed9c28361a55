# What the hot loops ask of a task, read straight from its protobuf encoding.

from sys import intern

cdef enum:
    RECENT_NAMES = 1 << 16

cdef list recent_names = [""] * RECENT_NAMES  # By hash.


cdef str name(const Message* message, int number):
    """Many tasks have the same one, so they share it, and it is seldom decoded twice."""
    cdef Span encoded = part(message, number)
    cdef size_t i, place = 0
    for i in range(size_of(encoded)):
        place = place * 31 + <unsigned char>encoded.start[i]
    place %= RECENT_NAMES
    if not is_same(span_of_text(recent_names[place]), encoded):
        recent_names[place] = intern(text_of(encoded))
    return recent_names[place]


@cython.no_gc
cdef class TaskFacts:
    """One task, as its encoding tells it. A time that is unset is 0."""

    cdef readonly bytes encoded
    cdef readonly str id, app, version, owner, cluster, host, reservation_id, holder
    cdef readonly int64_t created_at, first_healthy_at, healthy_at, unreachable_at, ended_at
    cdef readonly int32_t slot, state, health, end_reason, routing, cause
    cdef readonly boolean is_live, was_healthy, is_withdrawn, is_forced, is_drained, is_condemned
    cdef readonly boolean eviction_requested, unready

    def __cinit__(self, bytes encoded not None):
        cdef Message task, withdrawal
        read(span_of(encoded), &task)
        self.encoded = encoded
        self.id, self.reservation_id = text(&task, ID), text(&task, RESERVATION_ID)
        self.app, self.version = name(&task, APP), name(&task, VERSION)
        self.cluster, self.host = name(&task, CLUSTER), name(&task, HOST)
        self.owner, self.slot = name(&task, OWNER), value(&task, SLOT)
        self.state, self.health = value(&task, STATE), value(&task, HEALTH)
        self.end_reason, self.routing = value(&task, END_REASON), value(&task, ROUTING)
        self.eviction_requested = value(&task, EVICTION_REQUESTED) != 0
        self.unready = value(&task, UNREADY) != 0

        self.created_at, self.ended_at = time(&task, CREATE_TIME), time(&task, END_TIME)
        self.first_healthy_at = time(&task, FIRST_HEALTHY_TIME)
        self.healthy_at = time(&task, HEALTHY_TIME)
        self.unreachable_at = time(&task, UNREACHABLE_TIME)
        self.is_live, self.was_healthy = self.state != ENDED, has(&task, FIRST_HEALTHY_TIME)
        self.is_withdrawn, self.is_condemned = has(&task, WITHDRAWAL), has(&task, KILL_TIME)

        read(part(&task, WITHDRAWAL), &withdrawal)
        self.holder = name(&withdrawal, WITHDRAWAL_HOLDER)
        self.cause = value(&withdrawal, WITHDRAWAL_CAUSE)
        self.is_forced = value(&withdrawal, WITHDRAWAL_FORCED) != 0
        self.is_drained = value(&withdrawal, WITHDRAWAL_DRAINED) != 0

    def record(self):
        """The whole Task, as a copy of the caller's own."""
        return Task.FromString(self.encoded)

    @property
    def is_written_off(self):
        """Killed while out of reach: it ends if its host returns, and nobody waits for that."""
        return self.state == UNREACHABLE and self.is_condemned

    @property
    def is_free_to_remove(self):
        # An unready task serves nobody, and a rollout short of room needs its place.
        if self.unready and self.health == SUSPECT:
            return True
        return not self.was_healthy or self.state == UNREACHABLE or self.health == CONFIRMED_FAILING
