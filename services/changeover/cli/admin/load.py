"""`changeover load`: measure a deployment with apps that are made for it and removed afterwards."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import click

from changeover import api
from changeover.cli.options import RemoteCommand, connect, json_option
from changeover.cli.output import say, say_json
from changeover.client import Client, NotDoneError
from changeover.load.callers import Rate
from changeover.load.fleet import Fleet
from changeover.load.scheduler import Scheduler, idle_task
from changeover.runtime.errors import not_found
from changeover.specs.text import counted

_Decorator = Callable[[Callable[..., None]], Callable[..., None]]

_POSITIVE = click.IntRange(1, 10**6)
_PERCENTAGE = click.FloatRange(0, 100)


@click.group()
def load() -> None:
    """Measure a running deployment over gRPC, with apps named load-… that it then removes."""


def _measurement(function: Callable[..., None]) -> click.Command:
    """Hands the function a client, the cluster's name, and what its tasks are to run."""

    @load.command(cls=RemoteCommand)
    @click.option("--cluster", default="", help="Where to run the tasks [the default cluster].")
    @click.option("--real-tasks", is_flag=True, help="Allow a cluster that is not simulated.")
    @click.option("--image", default="", help="An image with `sh`, if the cluster needs one.")
    @json_option
    @functools.wraps(function)
    def command(cluster: str, real_tasks: bool, image: str, **options: Any) -> None:
        client, task = connect(), idle_task()
        task.image = image
        function(client, _chosen(client, cluster, real_tasks), task, **options)

    return command


def _chosen(client: Client, name: str, allows_real_tasks: bool) -> str:
    clusters = client.cluster.ListClusters(api.ListClustersRequest()).clusters
    found = next((c for c in clusters if c.name == name or (c.is_default and not name)), None)
    if found is None:
        raise not_found("cluster", name, [cluster.name for cluster in clusters])
    if found.driver != "sim" and not allows_real_tasks:
        raise click.UsageError(
            f"cluster {found.name} has the {found.driver} driver, so this would start real tasks; "
            "pass --real-tasks, or try `changeover up --driver sim --hosts 5000`"
        )
    return found.name


def _count(name: str, default: int, what: str, kind: Any = _POSITIVE) -> _Decorator:
    return click.option(name, type=kind, default=default, help=f"{what} [{default}].")


_APPS = _count("--apps", 30, "How many apps")
_INSTANCES = _count("--instances", 100, "Tasks in each app")
_CALLERS = _count("--callers", 8, "Calls at a time", click.IntRange(1, 1000))


@_measurement
@_APPS
@_INSTANCES
@click.option("--one-per-host", is_flag=True, help="Keep each app's tasks on different hosts.")
def place(
    client: Client,
    cluster: str,
    task: api.TaskSpec,
    apps: int,
    instances: int,
    one_per_host: bool,
    as_json: bool,
) -> None:
    """Place and launch tasks through the offer service."""
    if one_per_host:
        task.constraints.add(attribute="hostname", operator=api.Constraint.OPERATOR_UNIQUE)
    with Scheduler(client, cluster, task) as scheduler:
        found = scheduler.place(apps, instances)
    placed = f"placed {counted(found.tasks, 'task')} in {found.seconds:.2f}s"
    words = f"{placed}: {found.per_second:,.0f} a second"
    _report(found, words, as_json)


@_measurement
@_INSTANCES
@_count("--calls", 10_000, "How many checks")
@_CALLERS
def check(
    client: Client,
    cluster: str,
    task: api.TaskSpec,
    instances: int,
    calls: int,
    callers: int,
    as_json: bool,
) -> None:
    """Ask the SLA service whether a task may go, one task a call."""
    with Scheduler(client, cluster, task) as scheduler:
        _report_rate(scheduler.check(instances, calls, callers), "checks", as_json)


@_measurement
@_count("--calls", 2000, "How many permits, and so how many tasks")
@_CALLERS
def permits(
    client: Client, cluster: str, task: api.TaskSpec, calls: int, callers: int, as_json: bool
) -> None:
    """Take permits against one floor, one task a call."""
    with Scheduler(client, cluster, task) as scheduler:
        _report_rate(scheduler.acquire(calls, callers), "permits", as_json)


@_measurement
@_APPS
@_INSTANCES
@_count("--surge", 25, "max_surge, as a percentage", _PERCENTAGE)
@_count("--floor", 90, "The SLA's percentage", _PERCENTAGE)
def bounce(
    client: Client,
    cluster: str,
    task: api.TaskSpec,
    apps: int,
    instances: int,
    surge: float,
    floor: float,
    as_json: bool,
) -> None:
    """Bounce many apps at once, and see that every floor held."""
    template = api.AppSpec(instances=instances, cluster=cluster, task=task)
    template.bounce.max_surge.percentage, template.sla.percentage = surge, floor
    with Fleet(client, template, apps) as fleet:
        fleet.deploy()
        found = fleet.bounce()
    words = (
        f"bounced {found.tasks:,} tasks in {found.seconds:.1f}s: {found.per_second:,.0f} a second; "
        f"the floor is {found.floor}, and the fewest in service was {found.lowest}"
    )
    _report(found, words, as_json)
    if found.lowest < found.floor:
        raise NotDoneError("an app fell below its floor")


def _report_rate(rate: Rate, what: str, as_json: bool) -> None:
    words = (
        f"{rate.calls:,} {what} in {rate.seconds:.2f}s: {rate.per_second:,.0f} a second; "
        f"median {rate.median_ms:.1f}ms, 99th percentile {rate.p99_ms:.1f}ms"
    )
    _report(rate, words, as_json)


def _report(figures: Any, words: str, as_json: bool) -> None:
    if as_json:
        say_json(dataclasses.asdict(figures))
    else:
        say(words)
