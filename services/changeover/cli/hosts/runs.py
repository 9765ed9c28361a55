"""Commands that start, show and steer maintenance runs, and hand their hosts over."""

import time
from collections.abc import Callable
from typing import Any

import click

from changeover import api
from changeover.cli import completion
from changeover.cli.hosts import run_progress
from changeover.cli.hosts.drains import other_workloads_options
from changeover.cli.hosts.runner import Command
from changeover.cli.options import (
    DURATION,
    F,
    Group,
    RemoteCommand,
    connect,
    json_option,
    wait_options,
)
from changeover.cli.output import one_line, say, say_blockers, say_json, say_table, waits_for
from changeover.client import Client, NotDoneError
from changeover.specs.text import counted, listed, word
from changeover.specs.units import duration, format_time, nanos

Steer = api.SteerRunRequest
Finish = api.FinishHostRequest

_name = click.argument("name", metavar="RUN", shell_complete=completion.runs)


def _runner_options(command: F) -> F:
    run = click.option(
        "--run",
        "command",
        metavar="COMMAND",
        help="Run this here for each empty host, named in $CHANGEOVER_HOST. It implies --wait.",
    )
    timeout = click.option(
        "--run-timeout", type=DURATION, default="1h", help="Then it has failed. Default: 1h."
    )
    return run(timeout(wait_options(command)))


def _attributes(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    found = {key: value for key, _, value in (pair.partition("=") for pair in pairs)}
    if len(found) < len(pairs) or not all(key and value for key, value in found.items()):
        raise click.BadParameter("expected KEY=VALUE, with each key once")
    return found


def _limit(_: click.Context, __: click.Parameter, text: str) -> dict[str, float]:
    try:
        if text.endswith("%"):
            return {"max_parallel_percentage": float(text[:-1])}
        return {"max_parallel": min(max(int(text), 0), 10**6)}
    except ValueError:
        raise click.BadParameter("expected a count or a share, such as 2 or 5%") from None


def _time_option(name: str, text: str) -> Callable[[F], F]:
    def as_duration(_: click.Context, __: click.Parameter, length: int | None) -> object:
        return None if length is None else duration(length)

    return click.option(name, type=DURATION, callback=as_duration, help=text)


@click.command(cls=RemoteCommand)
@click.argument("hosts", metavar="[HOST]...", nargs=-1, shell_complete=completion.hosts)
@click.option(
    "--where",
    "attributes",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_attributes,
    help="The hosts with this attribute.",
)
@click.option("--all", "all_hosts", is_flag=True, help="Every host.")
@click.option("--name", default="", help="The run's name. Default: one is made up.")
@click.option(
    "--max-parallel",
    "limit",
    metavar="N|N%",
    default="1",
    callback=_limit,
    help="Hosts at a time. Default: 1.",
)
@click.option("--one-at-a-time", metavar="ATTRIBUTE", default="", help="Such as zone.")
@click.option(
    "--max-failures",
    type=click.IntRange(1, 10**6),
    default=1,
    metavar="N",
    help="Stop when this many hosts have failed. Default: 1.",
)
@click.option("--window", "windows", multiple=True, help="Such as 'Mon-Fri 01:00-05:00 UTC'.")
@_time_option("--host-time", "How long a host takes, until one has been timed. Default: 10m.")
@_time_option("--drain-patience", "Pass over a host that stands still so long. Default: 10m.")
@_time_option("--return-timeout", "A host that is not back by then has failed. Default: 15m.")
@_time_option("--settle", "Keep a host closed for at least this long after its work.")
@other_workloads_options
@click.option("--reason", default="", help="For the record.")
@click.option("--dry-run", is_flag=True, help="Show what would happen, and change nothing.")
@_runner_options
def maintain(
    limit: dict[str, Any],
    dry_run: bool,
    command: str | None,
    run_timeout: int,
    wait: bool,
    timeout: float | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Take hosts in turn: drain one, have it worked on, put it back, and go on."""
    spec, work = api.RunSpec(**settings, **limit), _command(command, run_timeout)
    if sum(map(bool, (spec.hosts, spec.attributes, spec.all_hosts))) != 1:
        raise click.UsageError("pick the hosts in one way: HOST..., --where or --all")
    client = connect()
    if dry_run:
        plan = client.maintenance.PlanRun(api.PlanRunRequest(run_spec=spec))
        (say_json if as_json else _say_plan)(plan)
        if any(blocker.stuck for blocker in plan.blockers):
            raise NotDoneError("the run cannot finish inside every SLA as things stand")
        return
    run = client.maintenance.StartRun(api.StartRunRequest(run_spec=spec)).run
    _see_through(client, run, work, wait, timeout, as_json)


@click.group(cls=Group, invoke_without_command=True)
@json_option
def maintenance(as_json: bool) -> None:
    """List maintenance runs, steer one, or work on its hosts."""
    if click.get_current_context().invoked_subcommand:
        return
    client = connect()
    pages = client.pages(client.maintenance.ListRuns, api.ListRunsRequest())
    runs = sorted((run for page in pages for run in page.runs), key=lambda r: nanos(r.start_time))
    if as_json:
        say_json(runs)
        return
    say_table(
        ("run", "started", "progress", "waiting for"),
        (
            (
                run.spec.name,
                format_time(nanos(run.start_time)),
                run_progress.summary(run),
                waits_for(run.blockers),
            )
            for run in runs
        ),
        if_empty="no maintenance runs",
    )


@maintenance.command(cls=RemoteCommand)
@_name
@json_option
def show(name: str, as_json: bool) -> None:
    """Show each host of a run, and what the run waits for."""
    run = connect().maintenance.GetRun(api.GetRunRequest(run=name, all_hosts=True)).run
    if as_json:
        say_json(run)
        return
    hosts = sorted(run.hosts, key=lambda each: each.position)
    rows = ((each.host, word(api.RunHost.State, each.state), each.message) for each in hosts)
    say_table(("host", "state", "note"), rows, if_empty="")
    del run.hosts[:]
    _say_run(run)


@maintenance.command(cls=RemoteCommand)
@_name
@json_option
def pause(name: str, as_json: bool) -> None:
    """Begin no more hosts, and reopen those that are not handed over."""
    _steer(name, Steer.ACTION_PAUSE, as_json)


@maintenance.command(cls=RemoteCommand)
@_name
@json_option
def cancel(name: str, as_json: bool) -> None:
    """End a run, and reopen every host that is not handed over."""
    _steer(name, Steer.ACTION_CANCEL, as_json)


@maintenance.command(cls=RemoteCommand)
@_name
@click.option("--retry", is_flag=True, help="Redo hosts that failed, or whose runner is silent.")
@_runner_options
def resume(
    name: str,
    retry: bool,
    command: str | None,
    run_timeout: int,
    wait: bool,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Let a run go on, or pick it up after its runner has died."""
    client, work = connect(), _command(command, run_timeout)
    request = Steer(run=name, action=Steer.ACTION_RETRY if retry else Steer.ACTION_RESUME)
    _see_through(client, client.maintenance.SteerRun(request).run, work, wait, timeout, as_json)


@maintenance.command("next", cls=RemoteCommand)
@_name
@click.option(
    "--host",
    default="",
    shell_complete=completion.hosts,
    help="Only this one, as for an agent that runs on it.",
)
@click.option(
    "--lease", type=DURATION, default="1h", help="Alert if not done by then. Default: 1h."
)
@wait_options
def next_host(
    name: str, host: str, lease: int, wait: bool, timeout: float | None, as_json: bool
) -> None:
    """Take an empty host, and print its name. Once the run has finished, print nothing."""
    client, began = connect(), time.monotonic()
    patience = timeout if timeout is not None else float("inf") if wait else 0
    is_worth_asking = True  # The first time, so that bad input is refused at once.
    while True:
        if is_worth_asking:
            request = api.TakeHostRequest(run=name, host=host, lease=duration(lease))
            if (response := client.maintenance.TakeHost(request)).HasField("host"):
                if as_json:
                    say_json(response.host)
                else:
                    say(response.host.host)
                return
        run = client.maintenance.GetRun(api.GetRunRequest(run=name)).run
        if run_progress.is_over(run):
            run_progress.require_success(run)
            if as_json:
                say_json(None)
            return
        if time.monotonic() - began >= patience:
            raise NotDoneError(f"no host of the run {name} is ready", run.blockers)
        ready = [each.host for each in run.hosts if each.state == api.RunHost.STATE_READY]
        is_worth_asking = host in ready if host else bool(ready)
        time.sleep(run_progress.POLL_SECONDS)


@maintenance.command(cls=RemoteCommand)
@_name
@click.argument("host", shell_complete=completion.hosts)
@click.option("--failed", is_flag=True, help="The work failed, so keep the host closed.")
@click.option("--replaced", is_flag=True, help="The host is gone for good, so do not await it.")
@click.option("--message", default="", help="For the record.")
@click.option("--handover", default="", metavar="ID", help="Only if it is still this handover's.")
@json_option
def done(
    name: str, host: str, failed: bool, replaced: bool, message: str, handover: str, as_json: bool
) -> None:
    """Report the work on a host. It is reopened once it is back."""
    if failed and replaced:
        raise click.UsageError("give --failed or --replaced, not both")
    request = Finish(run=name, host=host, handover_id=handover, message=message)
    if failed or replaced:
        request.outcome = Finish.OUTCOME_FAILED if failed else Finish.OUTCOME_REPLACED
    each = connect().maintenance.FinishHost(request).host
    if as_json:
        say_json(each)
    else:
        say(f"{host}: {word(api.RunHost.State, each.state)}")


def _command(text: str | None, timeout: int) -> Command | None:
    if text is None:
        return None
    if not text.strip():  # As from a variable that is not set. Every host would count as patched.
        raise click.BadParameter("must not be empty", param_hint="--run")
    if not timeout:
        raise click.BadParameter("must be more than 0s", param_hint="--run-timeout")
    return Command(text, timeout)


def _see_through(
    client: Client,
    run: api.Run,
    command: Command | None,
    wait: bool,
    timeout: float | None,
    as_json: bool,
) -> None:
    name = run.spec.name
    if command or wait or timeout is not None:
        run = run_progress.follow(client, name, command, timeout, to_stderr=as_json)
        if as_json:
            say_json(run)
        run_progress.require_success(run)
    elif as_json:
        say_json(run)
    else:
        _say_run(run)
        say(f"`changeover maintenance next {name} --wait` takes each host once it is empty")


def _steer(name: str, action: Steer.Action.ValueType, as_json: bool) -> None:
    run = connect().maintenance.SteerRun(Steer(run=name, action=action)).run
    (say_json if as_json else _say_run)(run)


def _say_run(run: api.Run) -> None:
    say(f"{run.spec.name}: {run_progress.summary(run)}")
    say_blockers(run.blockers, indent="  ")


def _say_plan(plan: api.PlanRunResponse) -> None:
    say_table(
        ("wave", "hosts", "moves"),
        (
            (
                n,
                listed(wave.hosts, 10),
                listed([f"{c} of {a}" for a, c in sorted(wave.moves.items())]),
            )
            for n, wave in enumerate(plan.waves, 1)
        ),
        if_empty="no host can begin now",
    )
    say_blockers(plan.blockers)
    for caveat in plan.caveats:
        say(f"note: {one_line(caveat)}")
    about = run_progress.roughly(nanos(plan.estimate))
    took = f", in about {about}" if plan.HasField("estimate") else ""
    say(f"estimate: {counted(plan.moves, 'move')}{took}")
