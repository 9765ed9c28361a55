"""Commands that run a program once, as an app would, and list or stop such runs."""

import shlex
import time

import click

from changeover import api
from changeover.cli import completion
from changeover.cli.options import DURATION, Group, RemoteCommand, connect, json_option
from changeover.cli.output import complain, one_line, say, say_json, say_table, waiting
from changeover.cli.views.tails import Tail
from changeover.client import Client, Code, ServiceError
from changeover.specs.text import word
from changeover.specs.units import duration, format_time, nanos

_POLL_SECONDS = 0.3


@click.command(cls=RemoteCommand)
@click.argument("app", shell_complete=completion.apps)
@click.argument("command", nargs=-1, required=True)
@click.option("--kill-after", type=DURATION, default="1h", show_default=True, help="Stop it then.")
@json_option
def run(app: str, command: tuple[str, ...], kill_after: int, as_json: bool) -> None:
    """Run a command once with an app's image and variables, and exit with its status.

    Put -- before the command. Ctrl-C stops it.
    """
    client = connect()
    request = api.StartOneOffRequest(
        name=app, command=shlex.join(command), timeout=duration(kill_after)
    )
    one_off = client.one_offs.StartOneOff(request).one_off
    try:
        say(f"{app}: running {one_off.id} at version {one_off.version}", to_stderr=True)
        one_off = _follow(client, one_off, log_to_stderr=as_json)
    except KeyboardInterrupt:
        client.one_offs.CancelOneOff(api.CancelOneOffRequest(id=one_off.id))
        say(f"{app}: stopping {one_off.id}", to_stderr=True)
        raise
    if as_json:
        say_json(one_off)
    if one_off.state == one_off.STATE_FAILED:
        complain(f"{one_off.id} {one_off.message}")
        raise click.exceptions.Exit(one_off.exit_status or 1)


@click.group("one-offs", cls=Group, invoke_without_command=True)
@click.option("--app", default="", shell_complete=completion.apps, help="Only this app's.")
@json_option
def one_offs(app: str, as_json: bool) -> None:
    """List the commands of `run` and `before_rollout`, or cancel one."""
    if click.get_current_context().invoked_subcommand:
        return
    client = connect()
    pages = client.pages(client.one_offs.ListOneOffs, api.ListOneOffsRequest(app=app))
    found = [each for page in pages for each in page.one_offs]
    found.sort(key=lambda each: nanos(each.create_time))
    if as_json:
        say_json(found)
        return
    say_table(
        ("id", "version", "asked", "by", "state", "command", "message"),
        (
            (
                each.id,
                each.version,
                format_time(nanos(each.create_time)),
                "before_rollout" if each.before_rollout else each.actor,
                word(api.OneOff.State, each.state),
                each.command,
                each.message,
            )
            for each in found
        ),
        if_empty="no one-off tasks",
    )


@one_offs.command(cls=RemoteCommand)
@click.argument("one_off_id", metavar="ID")
@json_option
def cancel(one_off_id: str, as_json: bool) -> None:
    """Stop one. If it is a before_rollout, its rollout fails."""
    one_off = connect().one_offs.CancelOneOff(api.CancelOneOffRequest(id=one_off_id)).one_off
    if as_json:
        say_json(one_off)
    elif one_off.HasField("end_time"):
        say(f"{one_off.id}: it has already ended: {one_line(one_off.message)}")
    else:
        say(f"{one_off.id}: stopping")


def _follow(client: Client, one_off: api.OneOff, log_to_stderr: bool) -> api.OneOff:
    """Prints its log until it has ended. It waits out a restart of the services."""
    tails: dict[str, Tail] = {}
    last_said = ""
    while True:
        try:
            one_off = client.one_offs.GetOneOff(api.GetOneOffRequest(id=one_off.id)).one_off
            has_ended = one_off.HasField("end_time")
            if one_off.state != one_off.STATE_PENDING:
                tail = tails.setdefault(one_off.task_id, Tail(one_off.task_id, offset=0))
                _print_new_lines(client, tail, has_ended, log_to_stderr)
            if has_ended:
                return one_off
            if one_off.message not in ("", last_said):
                say(waiting(last_said := one_off.message), to_stderr=True)
        except ServiceError as error:
            if not error.is_transient:
                raise
        time.sleep(_POLL_SECONDS)


def _print_new_lines(client: Client, tail: Tail, has_ended: bool, to_stderr: bool) -> None:
    """A log that cannot be had, as on a host that is lost, must not hide the result."""
    try:
        read_from = None
        while tail.offset != read_from:
            read_from = tail.offset
            for line in tail.read(client, is_last=False):
                say(line, to_stderr)
        if has_ended:
            for line in tail.read(client, is_last=True):
                say(line, to_stderr)
    except ServiceError as error:
        if has_ended and error.code != Code.NOT_FOUND:  # In which case it never started.
            say(f"warning: its log cannot be read: {one_line(error.message)}", to_stderr=True)
