"""Commands that show apps."""

import time
from dataclasses import dataclass

import click

from changeover import api
from changeover.cli import completion, progress
from changeover.cli.options import RemoteCommand, connect, json_option, shared, since_option
from changeover.cli.output import one_line, say, say_blockers, say_json, say_table, say_wrapped
from changeover.cli.views import guard, watching
from changeover.cli.views.overview import Overview, record_of
from changeover.cli.views.words import app_state, app_version, rollout_state, task_state
from changeover.client import Client, Code, NotDoneError, ServiceError
from changeover.specs.predicates import is_live
from changeover.specs.text import listed
from changeover.specs.units import SECOND, format_duration, format_time, nanos


@click.command(cls=RemoteCommand)
@click.argument("app", required=False, shell_complete=completion.apps)
@click.option("-w", "--watch", is_flag=True, help="Keep it up to date, until Ctrl-C.")
@json_option
def status(app: str | None, watch: bool, as_json: bool) -> None:
    """Show the services, apps, drains and alerts; or one app and its tasks."""
    client = connect()

    def fetch() -> Overview | AppView:
        return Overview.fetch(client) if app is None else AppView.fetch(client, app)

    if watch:
        watching.watch(fetch, as_json)
    view = fetch()
    if as_json:
        view.say_json(on_one_line=False)
    else:
        view.say()
    if isinstance(view, Overview) and view.unwell:
        raise NotDoneError(f"not serving: {', '.join(view.unwell)}")


@dataclass
class AppView:
    """One app and its tasks. It is ours, a guarded workload, or another scheduler's."""

    name: str
    tasks: list[api.Task]
    app: api.App | None = None
    guarded: api.GuardStatus | None = None
    other_app: api.GetAppRecordResponse | None = None

    @classmethod
    def fetch(cls, client: Client, name: str) -> "AppView":
        tasks = client.tasks(name, show_ended=bool(shared("verbose"))) if name else []
        tasks.sort(key=lambda task: (task.slot, nanos(task.create_time)))
        try:
            return cls(name, tasks, client.bounce.GetApp(api.GetAppRequest(name=name)).app)
        except ServiceError as error:
            if error.code != Code.NOT_FOUND:
                raise
            if guarded := guard.guarded_workload(client, name):
                return cls(name, tasks, guarded=guarded)
            record = record_of(client, name)
            if record or any(map(is_live, tasks)):
                return cls(name, tasks, other_app=record)
            raise

    def say_json(self, on_one_line: bool) -> None:
        key = "app" if self.app else "guarded" if self.guarded else "other_app"
        say_json({key: getattr(self, key), "tasks": self.tasks}, on_one_line)

    def say(self) -> None:
        if self.app:
            _say_app(self.app)
        elif self.guarded:
            guard.say_in_full([self.guarded])
            say_blockers(self.guarded.blockers[1:])
        elif other := self.other_app:
            numbers = f"{other.available} of {other.record.size} available, floor {other.floor}"
            say(f"{self.name}: run by {other.record.owner}; {numbers}")
        else:
            owners = listed(sorted({task.owner for task in self.tasks}))
            say(f"{self.name}: run by {owners}, with no SLA record")
        _say_tasks(self.tasks)


def _say_app(app: api.App) -> None:
    where = f"version {app_version(app)} on cluster {app.spec.cluster}"
    say_wrapped(f"{app.spec.name}: {where}, {app_state(app)}")
    say_wrapped(progress.counts(app))
    if app.rollout.reason:
        which = f"the rollout of {app.rollout.to_version}, {rollout_state(app.rollout)}"
        say_wrapped(f"{which}: {one_line(app.rollout.reason)}")
    say_blockers(app.status.blockers)


def _say_tasks(tasks: list[api.Task]) -> None:
    say()
    say_table(
        ("task", "slot", "version", "host", "ports", "state", "age", "message"),
        (
            (
                t.id,
                t.slot,
                t.version,
                t.host,
                ",".join(map(str, t.ports)),
                task_state(t),
                _age(t),
                t.message,
            )
            for t in tasks
        ),
        if_empty="no tasks",
    )


def _age(task: api.Task) -> str:
    return format_duration(max(time.time_ns() - nanos(task.create_time), 0) // SECOND * SECOND)


@click.command(cls=RemoteCommand)
@click.argument("name", metavar="APP_OR_HOST", shell_complete=completion.apps_and_hosts)
@json_option
def explain(name: str, as_json: bool) -> None:
    """Say why an app or a host is waiting."""
    response = connect().bounce.Explain(api.ExplainRequest(name=name))
    if as_json:
        say_json(response)
    else:
        say_wrapped(response.summary)
        say_blockers(response.blockers, indent="  ")


@click.command(cls=RemoteCommand)
@click.argument("app", shell_complete=completion.apps)
@since_option
@json_option
def history(app: str, since: int, as_json: bool) -> None:
    """List an app's rollouts, newest first."""
    response = connect().bounce.ListRollouts(api.ListRolloutsRequest(name=app))
    del response.rollouts[sum(nanos(r.start_time) >= since for r in response.rollouts) :]
    if as_json:
        say_json(response)
        return
    say_table(
        ("rollout", "started", "by", "version", "state", "canary", "back to", "reason"),
        (
            (
                r.number,
                format_time(nanos(r.start_time)),
                r.actor,
                r.to_version,
                rollout_state(r),
                progress.canary_of(r),
                r.rollback_version,
                r.reason,
            )
            for r in response.rollouts
        ),
        if_empty="no rollouts",
    )


@click.command(cls=RemoteCommand)
@click.argument("app", shell_complete=completion.apps)
@click.option("-w", "--watch", is_flag=True, help="Print a line for each change.")
@json_option
def endpoints(app: str, watch: bool, as_json: bool) -> None:
    """Print the addresses at which an app is serving."""
    client = connect()
    require_known_app(client, app)
    for found in client.endpoints(app):
        addresses = [f"{each.address}:{each.ports[0]}" for each in found if each.ports]
        if as_json:
            say_json(found, on_one_line=watch)
        elif watch or addresses:
            say((" " if watch else "\n").join(addresses))
        if not watch:
            return


def require_known_app(client: Client, app: str) -> None:
    """Another scheduler's app is known by its tasks alone."""
    request = api.ListTasksRequest(app=app, page_size=1)
    if not (app and client.cluster.ListTasks(request).tasks):
        client.bounce.GetApp(api.GetAppRequest(name=app))
