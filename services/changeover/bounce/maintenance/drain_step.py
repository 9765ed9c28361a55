"""How drains begin, take turns and end. Pure: the loop and the dry run both come through here.

A drain only sets its host's mode. Each app's own plan then moves its tasks.

    SCHEDULED  ->  QUEUED  ->  DRAINING  <->  DRAINED
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from changeover import api
from changeover.bounce import OWNER
from changeover.fastcore import NEVER
from changeover.specs.predicates import copy_of
from changeover.specs.text import listed
from changeover.specs.units import format_time, nanos, timestamp

Drain = api.Drain

RUNS = "maintenance-run"  # The owner of the drains that maintenance runs ask for.
FAILED_IN_RUN = "failed-maintenance"  # And of those that keep a failed host closed.

_MOST_BLOCKERS = 20


class HostFacts(NamedTuple):
    """What a drain's next step depends on."""

    is_closed: bool  # The cluster service takes no more launches there, so empty will stay empty.
    is_empty: bool


class DrainStep(NamedTuple):
    """What is to change now, among all the drains."""

    states: dict[str, Drain.State.ValueType]  # By host, of the drains that move on.
    overdue: list[str]  # Hosts whose tasks are now to go by force.
    wake_at: int  # When time alone calls for another step.


def requested(known: Drain | None, asked: Drain, now: int) -> Drain:
    """A host's drain, once this one has been asked for. One that has begun is never put back."""
    if known is None or known.state == Drain.STATE_SCHEDULED:
        drain = copy_of(asked)
        if asked.state == Drain.STATE_QUEUED:
            drain.start_time.CopyFrom(timestamp(now))
    else:
        drain = _tightened(known, asked)
    if known is None:
        return drain
    # An operator who asks for a host answers for it from then on, so that the program which asked
    # first does not put it back in service unawares. A program never takes over another's drain.
    is_anothers = asked.HasField("owner") and asked.owner.name != known.owner.name
    answerable = known if is_anothers else asked
    if (answerable.actor, answerable.owner) != (drain.actor, drain.owner):
        drain.actor, drain.reason = answerable.actor, answerable.reason
        drain.ClearField("owner")
        if answerable.HasField("owner"):
            drain.owner.CopyFrom(answerable.owner)
    return drain


def batch_of(asked: Drain, hosts: Sequence[str]) -> list[Drain]:
    """What one request asks for each of its hosts."""
    drains = [copy_of(asked) for _ in hosts]
    for position, (drain, host) in enumerate(zip(drains, hosts, strict=True)):
        drain.host, drain.position = host, position
    return drains


def step(
    drains: Iterable[Drain],
    facts_of: Callable[[str], HostFacts],
    now: int,
    others_draining: Mapping[str, int] | None = None,
) -> DrainStep:
    """`others_draining` counts, by batch, those that have a turn and are not among `drains`."""
    drains = list(drains)
    states = {drain.host: _next_state(drain, facts_of, now) for drain in drains}
    running = Counter(d.batch for d in drains if states[d.host] == Drain.STATE_DRAINING)
    running.update(others_draining or {})
    queued = [drain for drain in drains if drain.state == Drain.STATE_QUEUED]
    for drain in sorted(queued, key=lambda drain: drain.position):
        has_room = not drain.max_parallel or running[drain.batch] < drain.max_parallel
        if has_room or is_overdue(drain, now):
            running[drain.batch] += 1
            states[drain.host] = Drain.STATE_DRAINING
    unfinished = [drain for drain in drains if states[drain.host] != Drain.STATE_DRAINED]
    return DrainStep(
        states={d.host: states[d.host] for d in drains if states[d.host] != d.state},
        overdue=[drain.host for drain in unfinished if is_overdue(drain, now)],
        wake_at=min((next_time(drain, now) for drain in unfinished), default=NEVER),
    )


def next_time(drain: Drain, now: int) -> int:
    times = (nanos(drain.start_time), nanos(drain.deadline_time))
    return min((time for time in times if time > now), default=NEVER)


def is_for_a_run(drain: Drain | None) -> bool:
    return drain is not None and drain.owner.name == RUNS


def maintenance_for(drain: Drain | None, awaits_run: bool) -> api.Maintenance:
    if drain is None:
        return api.Maintenance(owner=OWNER, in_run=True) if awaits_run else api.Maintenance()
    wanted = api.Maintenance(owner=OWNER, in_run=is_for_a_run(drain))
    wanted.evict_protected = drain.evict_protected
    if drain.state == Drain.STATE_DRAINING:
        wanted.mode = api.Maintenance.MODE_DRAINING
    elif drain.state == Drain.STATE_DRAINED:
        wanted.mode = api.Maintenance.MODE_DRAINED
    else:
        wanted.mode = api.Maintenance.MODE_SCHEDULED
        # A start time that has passed closes a queued host without putting its tasks at risk.
        if drain.HasField("start_time"):
            wanted.start_time.CopyFrom(drain.start_time)
    return wanted


def is_overdue(drain: Drain, now: int) -> bool:
    return drain.HasField("deadline_time") and nanos(drain.deadline_time) <= now


def force_of(drain: Drain | None, now: int) -> api.Force | None:
    if drain is None or not is_overdue(drain, now):
        return None
    deadline = format_time(nanos(drain.deadline_time))
    reason = f"the drain of {drain.host} reached its deadline, {deadline}"
    return api.Force(reason=reason, actor=drain.actor)


def removal_from(
    drain: Drain | None, task_id: str, cause: api.Cause.ValueType, force: api.Force | None
) -> api.Removal:
    """For the gate, which tells coordinators of the deadline of the drain of the task's host."""
    deadline = drain.deadline_time if drain and drain.HasField("deadline_time") else None
    return api.Removal(task_id=task_id, cause=cause, force=force, force_time=deadline)


def waiting_for_turn(drain: Drain, ahead: Sequence[str], stuck: bool) -> api.Blocker:
    hosts = listed(ahead) or ("hosts that are blocked" if stuck else "others")
    message = f"hosts drain {drain.max_parallel} at a time, and it is the turn of {hosts}"
    return api.Blocker(kind=api.Blocker.KIND_QUEUED, message=message, stuck=stuck)


def as_seen_from(drain: Drain, blockers: Iterable[api.Blocker]) -> list[api.Blocker]:
    """What blocks a drain's tasks, as reasons of the drain. With a deadline, none is for ever."""
    unique = {blocker.message: copy_of(blocker) for blocker in blockers}.values()
    shown = sorted(unique, key=lambda blocker: not blocker.stuck)[:_MOST_BLOCKERS]
    for blocker in shown:
        if blocker.stuck and drain.HasField("deadline_time"):
            blocker.stuck = False
            blocker.until_time.CopyFrom(drain.deadline_time)
            blocker.message += f"; forced at {format_time(nanos(drain.deadline_time))}"
    return shown


def _tightened(known: Drain, asked: Drain) -> Drain:
    drain = copy_of(known)
    drain.evict_protected |= asked.evict_protected
    if asked.HasField("fallback_policy"):
        drain.fallback_policy.CopyFrom(asked.fallback_policy)
    if not asked.HasField("deadline_time"):
        return drain
    if drain.state == Drain.STATE_QUEUED:  # It can no longer wait for others' turns.
        drain.batch, drain.position = asked.batch, asked.position
        drain.max_parallel = asked.max_parallel
    if not 0 < nanos(drain.deadline_time) <= nanos(asked.deadline_time):
        drain.deadline_time.CopyFrom(asked.deadline_time)
    return drain


def _next_state(
    drain: Drain, facts_of: Callable[[str], HostFacts], now: int
) -> Drain.State.ValueType:
    if drain.state == Drain.STATE_SCHEDULED:
        is_due = drain.HasField("start_time") and nanos(drain.start_time) <= now
        return Drain.STATE_QUEUED if is_due else drain.state
    if drain.state >= Drain.STATE_DRAINING and (facts := facts_of(drain.host)).is_closed:
        return Drain.STATE_DRAINED if facts.is_empty else Drain.STATE_DRAINING
    return drain.state
