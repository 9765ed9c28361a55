"""Commands that take hosts out of service and put them back."""

import time
from typing import Any

import click

from changeover import api
from changeover.cli import completion, progress
from changeover.cli.apps.files import say_forecast
from changeover.cli.options import (
    COUNT,
    DURATION,
    F,
    RemoteCommand,
    connect,
    json_option,
    parse_time,
    wait_options,
)
from changeover.cli.output import say, say_json
from changeover.client import Client, NotDoneError, ServiceError
from changeover.specs.text import listed, word
from changeover.specs.units import SECOND, duration, format_time, nanos, timestamp

_WARNING_SECONDS = 10
_JUST_NOW_SECONDS = 300  # A script may mean "now" by a time that it took a moment ago.

_hosts = click.argument(
    "hosts", metavar="HOST...", nargs=-1, required=True, shell_complete=completion.hosts
)
_max_parallel = click.option(
    "--max-parallel", type=COUNT, default=0, metavar="N", help="Hosts at a time. Default: all."
)
_reason = click.option("--reason", default="", help="For the record.")


def other_workloads_options(command: F) -> F:
    """They give the command `fallback_policy` and `evict_protected`, as requests have them."""

    def as_policy(_: click.Context, __: click.Parameter, share: float | None) -> object:
        return None if share is None else api.SlaPolicy(percentage=share)

    fallback = click.option(
        "--fallback-percentage",
        "fallback_policy",
        type=click.FloatRange(0, 100),
        callback=as_policy,
        help="The SLA for other schedulers' apps that have none.",
    )
    evict = click.option(
        "--evict-protected", is_flag=True, help="Evict even pods that ask not to be disrupted."
    )
    return fallback(evict(command))


@click.command(cls=RemoteCommand)
@_hosts
@_max_parallel
@click.option("--deadline", type=DURATION, help="Stop honouring SLAs after this long.")
@other_workloads_options
@click.option("--dry-run", is_flag=True, help="Show what would happen, and change nothing.")
@_reason
@wait_options
def drain(
    hosts: tuple[str, ...],
    max_parallel: int,
    deadline: int | None,
    fallback_policy: api.SlaPolicy | None,
    evict_protected: bool,
    dry_run: bool,
    reason: str,
    wait: bool,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Move every task off hosts, replacements first."""
    client = connect()
    terms: dict[str, Any] = {"hosts": hosts, "max_parallel": max_parallel}
    terms |= {"fallback_policy": fallback_policy, "evict_protected": evict_protected}
    if deadline is not None:
        terms["deadline"] = duration(deadline)
    if dry_run:
        forecast = client.bounce.PlanDrain(api.PlanDrainRequest(**terms)).forecast
        (say_json if as_json else say_forecast)(forecast)
        if not forecast.finishes:
            raise NotDoneError("the drain cannot finish inside every SLA as things stand")
        return
    if len(hosts) > 1:
        _warn_if_too_many(client, api.PlanDrainRequest(**terms))
    request = api.DrainHostsRequest(**terms, reason=reason)
    drains = list(client.bounce.DrainHosts(request).drains)
    if wait or timeout is not None:
        progress.wait_for_drains(client, hosts, timeout, to_stderr=as_json)
        pages = client.pages(client.bounce.ListDrains, api.ListDrainsRequest())
        drains = [drain for page in pages for drain in page.drains if drain.host in hosts]
    _say_drains(drains, as_json)


@click.command(cls=RemoteCommand)
@_hosts
@click.option("--at", "at", metavar="TIME", help="Start draining then, such as 2030-01-31T02:00Z.")
@click.option("--in", "delay", type=DURATION, help="Start draining after this long.")
@_max_parallel
@_reason
@json_option
def schedule(
    hosts: tuple[str, ...],
    at: str | None,
    delay: int | None,
    max_parallel: int,
    reason: str,
    as_json: bool,
) -> None:
    """Mark hosts as due for maintenance, so that new tasks avoid them."""
    request = api.ScheduleHostsRequest(hosts=hosts, max_parallel=max_parallel, reason=reason)
    if at is not None and delay is not None:
        raise click.UsageError("give --at or --in, not both")
    if delay is not None:
        request.start_time.CopyFrom(timestamp(time.time_ns() + delay))
    elif at is not None:
        request.start_time.CopyFrom(timestamp(_start_time(at)))
    _say_drains(list(connect().bounce.ScheduleHosts(request).drains), as_json)


@click.command(cls=RemoteCommand)
@click.argument(
    "hosts", metavar="HOST...", nargs=-1, required=True, shell_complete=completion.closed_hosts
)
@json_option
def undrain(hosts: tuple[str, ...], as_json: bool) -> None:
    """Put hosts back in service."""
    connect().bounce.UndrainHosts(api.UndrainHostsRequest(hosts=hosts))
    if as_json:
        say_json({"undrained": hosts})
    else:
        say("\n".join(f"{host}: in service" for host in hosts))


def _warn_if_too_many(client: Client, request: api.PlanDrainRequest) -> None:
    """Drained hosts stay closed, so `--max-parallel` does not make room for their tasks."""
    try:
        forecast = client.bounce.PlanDrain(request, timeout=_WARNING_SECONDS).forecast
    except ServiceError:
        return  # A warning must not stand in the way of a drain.
    short = {b.app for b in forecast.blockers if b.kind == api.Blocker.KIND_NO_ROOM}
    if apps := sorted(short.union(forecast.apps_without_room)):
        say(
            f"warning: with all {len(request.hosts)} hosts closed, there is no room for the tasks "
            f"of {listed(apps)}. `changeover maintain` takes hosts in turn, and reopens each.",
            to_stderr=True,
        )


def _start_time(text: str) -> int:
    moment = parse_time(text, "--at")
    if moment < time.time_ns() - _JUST_NOW_SECONDS * SECOND:
        past = f"{text} has passed; to drain the hosts now, use `changeover drain`"
        raise click.BadParameter(past, param_hint="--at")
    return moment


def _say_drains(drains: list[api.Drain], as_json: bool) -> None:
    if as_json:
        say_json(drains)
        return
    for drain in drains:
        is_timed = drain.state == api.Drain.STATE_SCHEDULED and drain.HasField("start_time")
        when = f" to drain at {format_time(nanos(drain.start_time))}" if is_timed else ""
        if drain.HasField("deadline_time") and drain.state != api.Drain.STATE_DRAINED:
            when += f", by force from {format_time(nanos(drain.deadline_time))}"
        say(f"{drain.host}: {word(api.Drain.State, drain.state)}{when}")
