# Placement constraints, turned into tables that can be tested without the GIL. Text is compared
# once per distinct attribute value, never once per host or per task.

from libc.stdint cimport INT32_MAX, int32_t, uint8_t
from libcpp.vector cimport vector

import re2

cdef enum:
    ABSENT = -1

cdef enum Counting:
    UNCOUNTED
    AT_MOST
    AT_MOST_EACH_MEMBER
    ALL_TOGETHER
    EVENLY

# One rule, ready to be tested without the GIL.
cdef struct Test:
    const int32_t* value_of_row
    const uint8_t* accepted  # By value, or NULL if every value is.
    bint accepts_absent
    Counting counting
    int32_t limit
    const vector[int32_t]* members  # By value.
    int32_t* tasks  # By value.
    int32_t values_in_use
    int32_t fewest  # Tasks on any one value in use.

cdef Py_ssize_t MAX_CACHED_RULES = 1024

cdef dict COUNTING = {
    "UNIQUE": AT_MOST,
    "MAX_PER": AT_MOST,
    "LIMIT": AT_MOST_EACH_MEMBER,
    "CLUSTER": ALL_TOGETHER,
    "GROUP_BY": EVENLY,
    "LIKE": UNCOUNTED,
    "UNLIKE": UNCOUNTED,
    "IS": UNCOUNTED,
    "IN": UNCOUNTED,
    "NOT_IN": UNCOUNTED,
}


cdef inline bint value_passes(const Test* test, int32_t row) noexcept nogil:
    cdef int32_t value = test.value_of_row[row]
    if value == ABSENT:
        return test.accepts_absent
    return test.accepted == NULL or test.accepted[value]


cdef inline bint count_passes(const Test* test, int32_t row) noexcept nogil:
    # Only for a row that passed value_passes.
    if test.counting == UNCOUNTED:
        return True
    cdef int32_t value = test.value_of_row[row]
    cdef int32_t here = test.tasks[value]
    cdef size_t i
    if test.counting == AT_MOST:
        return here < test.limit
    if test.counting == ALL_TOGETHER:
        return test.values_in_use == (here > 0)
    if test.counting == EVENLY:
        return here == 0 or (test.values_in_use >= test.limit and here == test.fewest)
    for i in range(test.members[value].size()):
        if test.tasks[test.members[value][i]] >= test.limit:
            return False
    return True


cdef set members_of(str text):
    return {member.strip() for member in text.split(",")}


cdef list judge(str operator, str argument, list values):
    if operator in ("LIKE", "UNLIKE"):
        pattern = re2.compile(argument)
        return [bool(pattern.fullmatch(value)) == (operator == "LIKE") for value in values]
    if operator in ("IN", "NOT_IN"):
        wanted = members_of(argument)
        return [wanted.isdisjoint(members_of(value)) != (operator == "IN") for value in values]
    return [value == argument for value in values]


cdef class Attribute:
    """One attribute's value on every host, with the values numbered."""

    cdef vector[int32_t] value_of_row
    cdef vector[vector[int32_t]] members
    cdef list values
    cdef dict numbers, verdicts

    def __cinit__(self):
        self.values = []
        self.numbers = {}
        self.verdicts = {}

    cdef int32_t number(self, str value) except -1:
        cdef int32_t number = self.numbers.get(value, ABSENT)
        cdef vector[int32_t] members
        if number == ABSENT:
            number = self.numbers[value] = len(self.values)
            self.values.append(value)
            self.members.push_back(members)
            members = [self.number(member) for member in members_of(value)]
            self.members[number] = members
        return number

    cdef bytearray accepted(self, str operator, str argument):
        if len(self.verdicts) > MAX_CACHED_RULES:
            self.verdicts.clear()
        cdef bytearray known = self.verdicts.setdefault((operator, argument), bytearray())
        if len(known) < len(self.values):
            known.extend(judge(operator, argument, self.values[len(known):]))
        return known


cdef class Check:
    """One rule and the tasks that it counts. Valid until the attribute next changes."""

    cdef Test test
    cdef bytearray accepted
    cdef vector[int32_t] tasks
    cdef vector[uint8_t] is_counted  # By value. Empty if every value is.

    def __cinit__(self, Attribute attribute not None, str operator, str argument):
        self.test.counting = COUNTING[operator]
        self.test.value_of_row = attribute.value_of_row.data()
        self.test.members = attribute.members.data()
        self.test.accepts_absent = operator in ("UNLIKE", "NOT_IN")
        if self.test.counting == UNCOUNTED or (operator == "CLUSTER" and argument):
            self.accepted = attribute.accepted(operator, argument)
            self.test.accepted = <const uint8_t*><char*>self.accepted
        elif operator != "CLUSTER":
            self.test.limit = 1 if operator == "UNIQUE" else int(argument or 0)
        if self.test.counting != UNCOUNTED:
            self.tasks.resize(len(attribute.values))
            self.test.tasks = self.tasks.data()

    cdef void count_only(self, Attribute attribute, values):
        """For GROUP_BY: wait for no other value, neither to be used nor to catch up."""
        self.test.limit = min(self.test.limit, len(values))
        self.is_counted.resize(self.tasks.size())
        for value in values:
            if value in attribute.numbers:
                self.is_counted[attribute.numbers[value]] = True

    cdef void add(self, int32_t row, int32_t live, int32_t remaining) noexcept nogil:
        # Limits hold at every moment. Spread is judged on the tasks that will remain.
        cdef int32_t value = self.test.value_of_row[row]
        cdef size_t i
        if value == ABSENT or self.test.counting == UNCOUNTED:
            return
        if self.test.counting == AT_MOST_EACH_MEMBER:
            for i in range(self.test.members[value].size()):
                self.tasks[self.test.members[value][i]] += live
        else:
            self.tasks[value] += live if self.test.counting == AT_MOST else remaining

    cdef void recount(self) noexcept nogil:
        cdef size_t i
        if self.test.counting != ALL_TOGETHER and self.test.counting != EVENLY:
            return
        self.test.values_in_use, self.test.fewest = 0, INT32_MAX
        for i in range(self.tasks.size()):
            if self.tasks[i] and (self.is_counted.empty() or self.is_counted[i]):
                self.test.values_in_use += 1
                self.test.fewest = min(self.test.fewest, self.tasks[i])
