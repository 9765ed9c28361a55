"""Says how far a run has got, what it waits for, and how long it has to go. Pure."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from changeover import api
from changeover.bounce.maintenance.runs.book import RunBook
from changeover.bounce.maintenance.runs.host_step import reasons_of
from changeover.specs.predicates import copy_of
from changeover.specs.text import counted, listed
from changeover.specs.units import duration, format_duration, format_time, nanos, timestamp
from changeover.specs.windows import next_span

Run = api.Run
RunHost = api.RunHost
Blocker = api.Blocker

_MOST_BLOCKERS = 20


def described(book: RunBook, drains: Mapping[str, api.Drain], now: int) -> Run:
    """Without its hosts."""
    run = copy_of(book.run)
    run.hosts_total, run.hosts_failed = len(book.hosts), len(book.failed)
    run.hosts_done = len(book.hosts) - len(book.pending) - len(book.under_way) - len(book.failed)
    run.blockers.extend(islice(_blockers(book, drains, now), _MOST_BLOCKERS))
    if book.is_running:
        run.stuck = _is_stuck(book)
        if (end := _end_time(book, now)) is not None:
            run.time_left.CopyFrom(duration(end - now))
    return run


def window_hold(book: RunBook, now: int) -> Blocker | None:
    """Why no host may begin now, as far as the run's own windows go."""
    if not book.spec.windows:
        return None
    span = next_span(book.spec.windows, now, book.host_time)
    if span and span.start == now:
        return None
    takes = f"a host is expected to take {format_duration(book.host_time // 10**9 * 10**9)}"
    if span is None:
        message = f"{takes}, and no window is that long; a resume forgets the times seen so far"
        return Blocker(kind=Blocker.KIND_WINDOW, message=message, stuck=True)
    message = f"{takes}, and the next window with time for one opens at {format_time(span.start)}"
    return Blocker(kind=Blocker.KIND_WINDOW, message=message, until_time=timestamp(span.start))


def after_waves(windows: Sequence[str], now: int, waves: int, each_takes: int) -> int | None:
    """When so many would have ended, one after another, each inside a window."""
    if not windows:
        return now + waves * each_takes
    for _ in range(1000):  # Some years' worth.
        if not waves:
            return now
        if (span := next_span(windows, now, each_takes)) is None:
            break
        fitting = min((span.end - span.start) // each_takes, waves)
        now, waves = span.start + fitting * each_takes, waves - fitting
    return None


def _end_time(book: RunBook, now: int) -> int | None:
    begun = [nanos(each.begin_time) for each in book.under_way.values()]
    free_at = max(max(begun, default=0) + book.host_time, now)
    waves = -(-len(book.pending) // book.most_at_a_time)
    return after_waves(book.spec.windows, free_at, waves, book.host_time)


def _is_stuck(book: RunBook) -> bool:
    if book.under_way:
        is_full = len(book.under_way) >= book.most_at_a_time or not book.pending
        return is_full and all(each.handover.silent for each in book.under_way.values())
    if book.hold:
        return book.hold.stuck
    return bool(book.pending) and all(each.stuck for each in book.pending.values())


def _blockers(book: RunBook, drains: Mapping[str, api.Drain], now: int) -> Iterator[Blocker]:
    name, state = book.name, book.run.state
    if state in (Run.STATE_PAUSED, Run.STATE_STOPPED):
        why = "is paused"
        if state == Run.STATE_STOPPED:
            why = f"stopped after {counted(book.run.failures, 'failure')}"
        message = f"the run {why}; `changeover maintenance resume {name}` lets it go on"
        if book.failed:
            message += ", and with `--retry` redoes what failed"
        yield Blocker(kind=Blocker.KIND_PAUSED, message=message)
    for host, each in book.failed.items():
        closed = ", and stays closed" if host in drains else ""
        yield Blocker(kind=Blocker.KIND_HANDOVER, message=f"{host} failed{closed}: {each.message}")
    for host, each in book.under_way.items():
        if each.handover.silent:
            message = (
                f"{each.handover.runner} has {host}, and has fallen silent. Once its work has "
                f"ended, say `changeover maintenance done {name} {host}`; or have it done again "
                f"with `changeover maintenance resume {name} --retry`"
            )
            yield Blocker(kind=Blocker.KIND_HANDOVER, message=message, stuck=True)
    # The loop has not yet looked at a run that was started or resumed just now.
    if book.is_running and (hold := book.hold or window_hold(book, now)):
        yield hold
    if book.doubted and not book.has_ended:
        message = (
            f"no host is handed over, as a task has just failed on {listed(sorted(book.doubted))}"
        )
        yield Blocker(kind=Blocker.KIND_CRASH_LOOP, message=message)
    yield from _of_hosts_under_way(book, drains)
    if not book.has_ended:
        for host, each in book.passed_over.items():
            message = f"{host} is passed over for now: {each.message}"
            blocker = copy_of(book.obstacles.get(host, Blocker(kind=Blocker.KIND_QUEUED)))
            blocker.message, blocker.stuck = message, each.stuck
            yield blocker


def _of_hosts_under_way(book: RunBook, drains: Mapping[str, api.Drain]) -> Iterator[Blocker]:
    for state, sentence in (
        (RunHost.STATE_READY, "waiting for a runner to take {}"),
        (RunHost.STATE_WORKING, "waiting for the work on {}"),
        (RunHost.STATE_RETURNING, "waiting for {} to be back"),
        (RunHost.STATE_REOPENED, "waiting for the pinned tasks of {}"),
    ):
        if hosts := [host for host, each in book.under_way.items() if each.state == state]:
            yield Blocker(kind=Blocker.KIND_HANDOVER, message=sentence.format(listed(hosts)))
    for host, each in book.under_way.items():
        if each.state == RunHost.STATE_DRAINING and host in drains:
            for blocker in map(copy_of, drains[host].blockers[:1]):
                blocker.message = f"draining {host}: {reasons_of(drains[host])}"
                blocker.stuck = False
                yield blocker
