"""Commands that change one app."""

import re
import sys

import click

from changeover import api
from changeover.cli import completion, progress
from changeover.cli.apps.holds import warn_of_holds
from changeover.cli.options import RemoteCommand, connect, json_option, wait_options
from changeover.cli.output import say, say_json
from changeover.client import Client, NotDoneError
from changeover.specs.text import word

Action = api.SteerRolloutRequest

_reason = click.option("--reason", default="", help="For the record.")


def conclude(
    client: Client, app: api.App, doing: str, wait: bool, timeout: float | None, as_json: bool
) -> None:
    name = app.spec.name
    say(f"{name}: {doing}", to_stderr=as_json)
    if wait or timeout is not None:
        progress.wait_for_apps(client, [app], timeout, to_stderr=as_json)
        say(f"{name}: done", to_stderr=as_json)
        if not app.deleting:
            app = client.bounce.GetApp(api.GetAppRequest(name=name)).app
    if as_json:
        say_json(app)


# Unknown options are let through, so that -1 is a size.
@click.command(cls=RemoteCommand, context_settings={"ignore_unknown_options": True})
@click.argument("app", shell_complete=completion.apps)
@click.argument("size", metavar="N|+N|-N")
@wait_options
def scale(app: str, size: str, wait: bool, timeout: float | None, as_json: bool) -> None:
    """Change an app's size to N, or by N, with no bounce."""
    if not re.fullmatch(r"[-+]?[0-9]{1,9}", size := size.strip()):
        raise click.UsageError(f"expected a size such as 3, +1 or -1, not {size!r}")
    if size.startswith(("+", "-")):
        request = api.ScaleAppRequest(name=app, by=int(size))
    else:
        request = api.ScaleAppRequest(name=app, instances=int(size))
    client = connect()
    changed = client.bounce.ScaleApp(request).app
    conclude(client, changed, f"scaling to {changed.spec.instances}", wait, timeout, as_json)


@click.command(cls=RemoteCommand)
@click.argument("app", shell_complete=completion.apps)
@wait_options
def restart(app: str, wait: bool, timeout: float | None, as_json: bool) -> None:
    """Bounce an app to the spec that it has, or after an abort, to the last good one."""
    client = connect()
    changed = client.bounce.RestartApp(api.RestartAppRequest(name=app)).app
    warn_of_holds(client, [changed])
    conclude(client, changed, f"rolling out version {changed.version}", wait, timeout, as_json)


@click.command(cls=RemoteCommand)
@click.argument("app", shell_complete=completion.apps)
@click.option("-y", "--yes", is_flag=True, help="Do not ask before giving up an app's data.")
@wait_options
def delete(app: str, yes: bool, wait: bool, timeout: float | None, as_json: bool) -> None:
    """Stop an app's tasks and forget it. Its volumes go after a grace period."""
    client = connect()
    if not yes and sys.stdin.isatty():
        spec = client.bounce.GetApp(api.GetAppRequest(name=app)).app.spec
        question = f"{app} has data in volumes, which will be destroyed. Delete it?"
        if spec.task.volumes and not click.confirm(question, err=True):
            raise NotDoneError(f"{app} was not deleted")
    changed = client.bounce.DeleteApp(api.DeleteAppRequest(name=app)).app
    undo = f"; until its data is destroyed, `changeover undelete {app}` brings it back"
    doing = f"deleting{undo if changed.spec.task.volumes else ''}"
    conclude(client, changed, doing, wait, timeout, as_json)


@click.command(cls=RemoteCommand)
@click.argument("app")
@click.option("--uid", default="", help="Which, if several apps of that name were deleted.")
@wait_options
def undelete(app: str, uid: str, wait: bool, timeout: float | None, as_json: bool) -> None:
    """Bring back a deleted app whose data is still kept."""
    client = connect()
    changed = client.bounce.UndeleteApp(api.UndeleteAppRequest(name=app, uid=uid)).app
    conclude(client, changed, "coming back", wait, timeout, as_json)


@click.command(cls=RemoteCommand)
@click.argument("app", shell_complete=completion.apps)
@click.option(
    "--to",
    "version",
    default="",
    metavar="VERSION",
    shell_complete=completion.versions,
    help="Default: the last good one.",
)
@click.option("--despite-freeze", is_flag=True, help="Pass the freeze, on record.")
@_reason
@wait_options
def rollback(
    app: str,
    version: str,
    despite_freeze: bool,
    reason: str,
    wait: bool,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Return to an earlier version, keeping today's size and policy."""
    client = connect()
    request = api.RollBackAppRequest(
        name=app, version=version, reason=reason, despite_freeze=despite_freeze
    )
    changed = client.bounce.RollBackApp(request).app
    if not despite_freeze:
        warn_of_holds(client, [changed])
    conclude(client, changed, f"rolling back to {changed.version}", wait, timeout, as_json)


@click.command(cls=RemoteCommand)
@click.argument("task", shell_complete=completion.tasks)
@click.option("--force", is_flag=True, help="Stop it now, whatever its SLA says.")
@click.option("--reason", default="", help="Why. Required with --force.")
@wait_options
def replace(
    task: str, force: bool, reason: str, wait: bool, timeout: float | None, as_json: bool
) -> None:
    """Replace one task."""
    if force != bool(reason.strip()):
        raise click.UsageError("--force and --reason go together")
    client = connect()
    request = api.ReplaceTaskRequest(
        task_id=task, force=api.Force(reason=reason) if force else None
    )
    changed = client.bounce.ReplaceTask(request).app
    conclude(client, changed, f"replacing {task}", wait, timeout, as_json)


def _steering(name: str, action: Action.Action.ValueType, summary: str) -> click.Command:
    @click.command(name, cls=RemoteCommand, help=summary)
    @click.argument("app", shell_complete=completion.apps)
    @_reason
    @json_option
    def command(app: str, reason: str, as_json: bool) -> None:
        response = connect().bounce.SteerRollout(Action(name=app, action=action, reason=reason))
        if as_json:
            say_json(response)
            return
        state = word(api.Rollout.State, response.app.rollout.state)
        say(f"{app}: the rollout {'has finished, and is' if response.finished else 'is'} {state}")
        if action == Action.ACTION_PAUSE and state == "active":
            say(f"it is going back, which no pause holds; `changeover abort {app}` stops it")
        canary = response.app.rollout.canary
        if action == Action.ACTION_ABORT and canary.step and not canary.passed:
            say("its canaries are being taken away")
        elif action == Action.ACTION_ABORT and response.app.stable_version:
            say(f"its working tasks stay as they are; `changeover rollback {app}` undoes the rest")

    return command


pause = _steering("pause", Action.ACTION_PAUSE, "Hold a rollout. Drains and repairs go on.")
resume = _steering("resume", Action.ACTION_RESUME, "Let a paused rollout go on.")
pulse = _steering("pulse", Action.ACTION_PULSE, "Keep a rollout that has a pulse_timeout going.")
abort = _steering("abort", Action.ACTION_ABORT, "End a rollout where it stands.")
