"""Follows a maintenance run to its end, and says how it stands."""

import contextlib
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator

from changeover import api
from changeover.cli import progress
from changeover.cli.hosts.runner import Command, Runner
from changeover.cli.output import say
from changeover.client import Client, NotDoneError, ServiceError
from changeover.specs.text import counted, word
from changeover.specs.units import MINUTE, SECOND, format_duration, nanos

Run = api.Run

POLL_SECONDS = 0.2


def counts(run: Run) -> str:
    states = Counter(word(api.RunHost.State, each.state) for each in run.hosts)
    parts = [f"{run.hosts_done} of {counted(run.hosts_total, 'host')} done"]
    return ", ".join(parts + [f"{count} {state}" for state, count in states.items()])


def roughly(length: int) -> str:
    unit = MINUTE if length > 2 * MINUTE else 10 * SECOND
    return format_duration(-(-length // unit) * unit)


def summary(run: Run) -> str:
    left = f"; about {roughly(nanos(run.time_left))} left" if nanos(run.time_left) else ""
    return f"{word(Run.State, run.state)}, {counts(run)}{left}"


def is_over(run: Run) -> bool:
    """No host will become ready unless a person does something."""
    return run.stuck or run.state not in (Run.STATE_RUNNING, Run.STATE_PAUSED)


def require_success(run: Run) -> None:
    name = f"the run {run.spec.name}"
    if run.stuck:
        raise NotDoneError(f"{name} is blocked, and has no legal step:", run.blockers)
    if run.state != Run.STATE_FINISHED or run.hosts_failed:
        raise NotDoneError(f"{name} is {summary(run)}", run.blockers)


def follow(
    client: Client, name: str, command: Command | None, timeout: float | None, to_stderr: bool
) -> Run:
    """Until it is over, or the time is up. A command that has begun is always seen through."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    runner = command and Runner(client, name, command, lambda line: say(line, to_stderr))
    request = api.GetRunRequest(run=name)
    run = client.maintenance.GetRun(request).run
    with progress.display(to_stderr) as show, _interruptions(runner) as was_interrupted:
        while True:
            is_leaving = was_interrupted() or time.monotonic() >= deadline
            with _outlasting_outages():
                if runner:
                    runner.tend()
                run = client.maintenance.GetRun(request).run
                if runner and not is_leaving:
                    runner.take(run)
            show(name, summary(run), run.blockers)
            if (is_leaving or is_over(run)) and not (runner and runner.jobs):
                break
            time.sleep(POLL_SECONDS)
    if not is_over(run):
        again = f"`changeover maintenance resume {name} {'--run COMMAND' if runner else '--wait'}`"
        raise NotDoneError(f"the run {name} goes on, and {again} picks it up", run.blockers)
    return run


@contextlib.contextmanager
def _outlasting_outages() -> Iterator[None]:
    try:
        yield
    except ServiceError as error:
        if not error.is_transient:
            raise


@contextlib.contextmanager
def _interruptions(runner: Runner | None) -> Iterator[Callable[[], bool]]:
    """The first lets the commands under way finish. The second leaves at once."""
    seen: list[int] = []

    def note(number: int, _: object) -> None:
        if seen or not (runner and runner.jobs):
            raise KeyboardInterrupt
        seen.append(number)
        say("waiting for the commands under way; interrupt again to leave them", to_stderr=True)

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield lambda: bool(seen)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
