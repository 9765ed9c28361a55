from contextlib import suppress
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from changeover import api
from changeover.fastcore import TaskFacts
from changeover.specs.units import nanos

Task = api.Task

text = st.text(max_size=200)
times = st.none() | st.fixed_dictionaries(
    {"seconds": st.integers(0, 2**32), "nanos": st.integers(0, 10**9 - 1)}
)
withdrawals = st.builds(
    api.Withdrawal,
    time=times,
    cause=st.sampled_from(api.Cause.values()),
    holder=text,
    forced=st.booleans(),
    drained=st.booleans(),
)
TEXTS = ("id", "app", "version", "owner", "cluster", "host", "reservation_id")
NUMBERS = ("slot", "state", "health", "end_reason", "routing")
TIMES = {
    "create_time": "created_at",
    "first_healthy_time": "first_healthy_at",
    "healthy_time": "healthy_at",
    "unreachable_time": "unreachable_at",
    "end_time": "ended_at",
}
tasks = st.builds(
    Task,
    **dict.fromkeys((*TEXTS, "message"), text),
    **dict.fromkeys(NUMBERS, st.integers(0, 4) | st.integers(-(2**31), 2**31 - 1)),
    **dict.fromkeys((*TIMES, "kill_time"), times),
    ports=st.lists(st.integers(1, 65535), max_size=3),
    used=st.builds(api.Capacity, cpus=st.floats(0, 9)),
    withdrawal=st.none() | withdrawals,
    eviction_requested=st.booleans(),
    unready=st.booleans(),
)


@given(tasks)
def test_the_facts_are_what_protobuf_reads(task):
    facts = TaskFacts(task.SerializeToString())
    assert facts.record() == task
    for field in (*TEXTS, *NUMBERS, "eviction_requested", "unready"):
        assert getattr(facts, field) == getattr(task, field)
    for field, fact in TIMES.items():
        assert getattr(facts, fact) == nanos(getattr(task, field))
    withdrawal = task.withdrawal
    assert (facts.holder, facts.cause) == (withdrawal.holder, withdrawal.cause)
    assert (facts.is_forced, facts.is_drained) == (withdrawal.forced, withdrawal.drained)
    assert facts.is_withdrawn == task.HasField("withdrawal")
    assert facts.was_healthy == task.HasField("first_healthy_time")
    assert facts.is_condemned == task.HasField("kill_time")
    assert facts.is_live == (task.state != Task.STATE_ENDED)
    is_away, is_failing = task.state == Task.STATE_UNREACHABLE, task.health == Task.HEALTH_FAILING
    assert facts.is_written_off == (is_away and facts.is_condemned)
    is_unready = task.unready and task.health == api.Task.HEALTH_SUSPECT
    assert facts.is_free_to_remove == (is_away or is_failing or is_unready or not facts.was_healthy)


def test_damaged_bytes_are_an_error_and_never_a_crash():
    withdrawal = {"holder": "me", "time": {"seconds": 5}}
    whole = Task(id="web.1", slot=300, withdrawal=withdrawal).SerializeToString()
    with pytest.raises(ValueError, match="cut short"):
        TaskFacts(whole[:-1])
    random = Random(0)
    for _ in range(20_000):
        damaged = bytearray(whole[: random.randint(1, len(whole))])
        damaged[random.randrange(len(damaged))] = random.randrange(256)
        with suppress(ValueError):
            assert TaskFacts(bytes(damaged)).encoded == damaged
