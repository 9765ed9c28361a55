"""What `--wait` shows: redrawn in place on a terminal, and as timestamped lines in a pipe."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence

from changeover import api
from changeover.cli.output import one_line, say
from changeover.client import Client
from changeover.specs.text import counted, word
from changeover.specs.units import format_time

Show = Callable[[str, str, Sequence[api.Blocker]], None]  # Subject, numbers, reasons.


def counts(app: api.App) -> str:
    status = app.status
    return (
        f"new {status.new}/{0 if app.deleting else app.spec.instances}, old {status.old}, "
        f"unhappy {status.unhappy}, draining {status.draining}, at risk {status.at_risk}; "
        f"available {status.available}, floor {status.floor}"
    )


def canary_of(rollout: api.Rollout) -> str:
    """The step that it has reached, if it has any."""
    canary = rollout.canary
    if not canary.step:
        return ""
    if canary.passed:
        return "passed"
    return f"step {canary.step} of {canary.step_count}"


def _evidence_of(rollout: api.Rollout) -> str:
    results = [word(api.Evidence.Result, each.result) for each in rollout.canary.evidence]
    return f" ({', '.join(results)})" if results else ""


def wait_for_apps(
    client: Client, apps: Sequence[api.App], timeout: float | None, to_stderr: bool
) -> None:
    with display(to_stderr) as show:

        def on_change(app: api.App) -> None:
            going_back = app.rollout.rollback_version and not app.rollout.HasField("end_time")
            numbers = f"rolling back; {counts(app)}" if going_back else counts(app)
            if any(blocker.kind == blocker.KIND_CANARY for blocker in app.status.blockers):
                numbers = f"canary {canary_of(app.rollout)}{_evidence_of(app.rollout)}; {numbers}"
            show(app.spec.name, numbers, app.status.blockers)

        client.wait_for_apps(apps, timeout, on_change)


def wait_for_drains(
    client: Client, hosts: Sequence[str], timeout: float | None, to_stderr: bool
) -> None:
    with display(to_stderr) as show:

        def on_change(drain: api.Drain) -> None:
            numbers = (
                f"{word(api.Drain.State, drain.state)}, {counted(drain.tasks_left, 'task')} left"
            )
            show(drain.host, numbers, drain.blockers)

        client.wait_for_drains(hosts, timeout, on_change)


def _gist_of(blocker: api.Blocker) -> object:
    """Why tasks are not available yet, such as a failing check, is news. A count or time is not."""
    words = re.sub(r"[0-9]+", "", blocker.message) if blocker.kind == blocker.KIND_STARTING else ""
    return blocker.kind, blocker.stuck, words


@contextlib.contextmanager
def display(to_stderr: bool) -> Iterator[Show]:
    # Slow to import, and of no use to a command that does not wait.
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console(stderr=to_stderr)
    shown: dict[str, list[str]] = {}
    logged: dict[str, object] = {}
    live = Live(console=console, auto_refresh=False) if console.file.isatty() else None

    def show(subject: str, numbers: str, blockers: Sequence[api.Blocker]) -> None:
        lines = [f"{subject}: {numbers}", *(one_line(blocker.message) for blocker in blockers[:3])]
        shown[subject] = lines
        if live is None:
            # A log gets a line for each change of substance, not for each rewording.
            gist = (numbers, [_gist_of(blocker) for blocker in blockers])
            if logged.get(subject) != gist:
                logged[subject] = gist
                say(f"{format_time(time.time_ns())} {' | '.join(lines)}", to_stderr)
            return
        text = Text()
        for first, *reasons in shown.values():
            text.append(f"{first}\n", "bold").append("".join(f"  {r}\n" for r in reasons), "dim")
        text.rstrip()
        live.update(text, refresh=True)

    with live or contextlib.nullcontext():
        yield show
