"""One host's way through a run. Pure.

    PENDING <-> DRAINING <-> READY -> WORKING -> RETURNING -> REOPENED -> DONE
                                      from here on, also to FAILED

`choice` takes a host out of PENDING, and its runner takes it into WORKING and out again.
"""

from typing import NamedTuple

from changeover import api
from changeover.bounce.maintenance.runs.book import RunBook
from changeover.fastcore import NEVER
from changeover.specs.predicates import is_stuck
from changeover.specs.text import counted, listed
from changeover.specs.units import MINUTE, SECOND, format_duration, nanos
from changeover.specs.windows import next_span

RunHost = api.RunHost
Blocker = api.Blocker

DOUBT = MINUTE  # After a task has failed on a reopened host, no other is handed over for so long.
_FAILED_TASKS = 2  # One can be chance.
_STUCK_FOR = 3 * SECOND  # The verdict wavers while room changes hands.
_LOOK_AGAIN = 5 * SECOND


class Standstill(NamedTuple):
    """How long a drain has been where it is."""

    left: int
    since: int
    stuck_since: int = NEVER


class HostFacts(NamedTuple):
    host: api.Host | None
    drain: api.Drain | None
    standstill: Standstill
    heard_at: int  # From its runner.
    missing_apps: list[str]  # Pinned to it, and not healthy there yet.
    newcomer: str  # A host that has joined since this one was handed over, if this one is gone.
    has_failing_task: bool  # Among its `failed_task_ids`.


class Change(NamedTuple):
    state: RunHost.State.ValueType
    message: str = ""  # With PENDING, it means that the host is passed over.
    stuck: bool = False
    replaced_by: str = ""


class Wait(NamedTuple):
    until: int = NEVER
    is_runner_silent: bool = False


def step(book: RunBook, each: RunHost, facts: HostFacts, now: int) -> Change | Wait:
    if each.state in (RunHost.STATE_DRAINING, RunHost.STATE_READY):
        return _before_handover(book, each, facts, now)
    if each.state == RunHost.STATE_WORKING:
        if facts.drain is None:
            return Change(RunHost.STATE_FAILED, "it was undrained while it was being worked on")
        silent_at = facts.heard_at + nanos(each.handover.lease)
        return Wait(silent_at) if now < silent_at else Wait(is_runner_silent=True)
    if each.state == RunHost.STATE_RETURNING:
        return _returning(book.spec, each, facts, now)
    if each.state in (RunHost.STATE_REOPENED, RunHost.STATE_DONE):
        return _reopened(book.spec, each, facts, now)
    return Wait()


def follow(before: Standstill | None, drain: api.Drain, others_left: int, now: int) -> Standstill:
    """A wait with a known end, as for `min_uptime`, is not standing still."""
    left = drain.tasks_left + others_left
    if before is None or left < before.left:
        before = Standstill(left, now)
    timed = (Blocker.KIND_STARTING, Blocker.KIND_STOPPING, Blocker.KIND_FLOOR, Blocker.KIND_BUDGET)
    ends = [nanos(blocker.until_time) for blocker in drain.blockers if blocker.kind in timed]
    stuck_since = min(before.stuck_since, now) if is_stuck(drain) else NEVER
    return Standstill(left, max([before.since, *ends]), stuck_since)


def reasons_of(drain: api.Drain) -> str:
    """The first may only say what is awaited, and a later one why that will not come."""
    return "; ".join(blocker.message for blocker in drain.blockers[:3])


def last_moment(book: RunBook, each: RunHost, now: int) -> int:
    """From when a host that is not handed over yet could not be finished inside the window."""
    if not book.spec.windows:
        return NEVER
    span = next_span(book.spec.windows, now)
    if span is None or span.start > now:
        return now
    if each.state == RunHost.STATE_DRAINING:
        return span.end
    drained_in = nanos(each.state_time) - nanos(each.begin_time)
    return span.end - max(book.host_time - drained_in, 0)


def _before_handover(book: RunBook, each: RunHost, facts: HostFacts, now: int) -> Change | Wait:
    drain, too_late = facts.drain, last_moment(book, each, now)
    if facts.host is None:
        return Change(RunHost.STATE_DONE, "it left the cluster")
    if not book.is_running or now >= too_late:
        return Change(RunHost.STATE_PENDING)
    if drain is None:
        return Change(RunHost.STATE_PENDING, "it was undrained")
    if facts.host.unreachable:
        return Change(RunHost.STATE_PENDING, "it cannot be reached")
    is_empty = drain.state == api.Drain.STATE_DRAINED
    if is_empty != (each.state == RunHost.STATE_READY):
        return Change(RunHost.STATE_READY if is_empty else RunHost.STATE_DRAINING)
    if is_empty:
        return Wait(too_late)

    for blocker in drain.blockers:
        if blocker.kind in (Blocker.KIND_FROZEN, Blocker.KIND_WINDOW):
            return Change(RunHost.STATE_PENDING, blocker.message)
    reasons = reasons_of(drain)
    stuck_at = min(facts.standstill.stuck_since + _STUCK_FOR, NEVER)
    if now >= stuck_at:
        return Change(RunHost.STATE_PENDING, reasons, stuck=True)
    patience = nanos(book.spec.drain_patience)
    if now >= facts.standstill.since + patience:
        message = f"its drain stood still for {format_duration(patience)}: {reasons}"
        return Change(RunHost.STATE_PENDING, message)
    return Wait(min(too_late, stuck_at, facts.standstill.since + patience))


def _returning(spec: api.RunSpec, each: RunHost, facts: HostFacts, now: int) -> Change | Wait:
    if now < (settled := nanos(each.state_time) + nanos(spec.settle)):
        return Wait(settled)
    if facts.host and not facts.host.unreachable:
        return Change(RunHost.STATE_REOPENED)
    if new := facts.newcomer:
        return Change(RunHost.STATE_DONE, f"it was replaced by {new}", replaced_by=new)
    timeout = nanos(spec.return_timeout)
    if now >= settled + timeout:
        return Change(RunHost.STATE_FAILED, f"it was not back within {format_duration(timeout)}")
    return Wait(min(settled + timeout, now + _LOOK_AGAIN))


def _reopened(spec: api.RunSpec, each: RunHost, facts: HostFacts, now: int) -> Change | Wait:
    failed, cleared_at = each.failed_task_ids, nanos(each.task_failure_time) + DOUBT
    if len(failed) >= _FAILED_TASKS or (facts.has_failing_task and now >= cleared_at):
        tasks = f"{counted(len(failed), 'task')} ({listed(failed, 3)})"
        return Change(RunHost.STATE_FAILED, f"{tasks} failed there after it was reopened")
    if now < cleared_at:
        return Wait(cleared_at)
    if each.state == RunHost.STATE_DONE:
        return Wait()
    if not facts.missing_apps or facts.drain:
        kept = f"it stays closed, as {facts.drain.actor} drained it too" if facts.drain else ""
        return Change(RunHost.STATE_DONE, kept)
    timeout = nanos(spec.return_timeout)
    if now >= nanos(each.state_time) + timeout:
        apps, allowed = listed(facts.missing_apps), format_duration(timeout)
        return Change(RunHost.STATE_FAILED, f"{apps} did not come back there within {allowed}")
    return Wait(now + _LOOK_AGAIN)
