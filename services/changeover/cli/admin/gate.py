"""Commands for permits, freezes and budgets."""

import time

import click

from changeover import api
from changeover.cli import completion
from changeover.cli.options import Group, RemoteCommand, connect, json_option, parse_time
from changeover.cli.output import say, say_json, say_table
from changeover.client import NotDoneError
from changeover.runtime.errors import not_found
from changeover.specs.policies import freeze_blocker, freezes_in
from changeover.specs.text import word
from changeover.specs.units import format_time, nanos, parse_duration, timestamp
from changeover.specs.validation import MAX_TIME


@click.group(cls=Group, invoke_without_command=True)
@click.option("--app", default="", shell_complete=completion.apps, help="Only this app's.")
@json_option
def permits(app: str, as_json: bool) -> None:
    """List permits and waiting kills, or release some."""
    if click.get_current_context().invoked_subcommand:
        return
    client = connect()
    pages = client.pages(client.sla.ListPermits, api.ListPermitsRequest(app=app))
    found = [permit for page in pages for permit in page.permits]
    if as_json:
        say_json(found)
        return
    say_table(
        ("task", "host", "state", "holder", "cause", "since", "note"),
        (
            (
                p.task_id,
                p.host,
                "abandoned" if p.abandoned else word(api.Permit.State, p.state),
                p.holder,
                word(api.Cause, p.cause) if p.cause else "",
                format_time(nanos(p.request_time)),
                f"forced by {p.force.actor}: {p.force.reason}"
                if p.force.reason
                else p.blocker.message,
            )
            for p in found
        ),
        if_empty="no permits",
    )


@permits.command("release", cls=RemoteCommand)
@click.argument("tasks", metavar="TASK...", nargs=-1, required=True)
@json_option
def release_permits(tasks: tuple[str, ...], as_json: bool) -> None:
    """Give back permits and cancel waiting kills. A holder may ask again."""
    response = connect().sla.ReleasePermits(api.ReleasePermitsRequest(task_ids=tasks))
    if as_json:
        say_json(response)
    for task in () if as_json else response.released_task_ids:
        say(f"{task}: released")
    if unknown := set(tasks).difference(response.released_task_ids, response.killing_task_ids):
        raise not_found("permit for", ", ".join(sorted(unknown)))
    if response.killing_task_ids:
        raise NotDoneError(f"too late: {', '.join(response.killing_task_ids)} is being killed")


@click.command(cls=RemoteCommand)
@click.option("--reason", default="", help="Shown to everyone who is held up.")
@click.option("--until", metavar="TIME", help="End it then: 2030-01-31T02:00Z, or 2h from now.")
@click.option("--app", default="", shell_complete=completion.apps, help="Only this app's.")
@json_option
def freeze(reason: str, until: str | None, app: str, as_json: bool) -> None:
    """Stop all voluntary removals, or one app's."""
    request = api.SetFreezeRequest(frozen=True, reason=reason, app=app)
    if until is not None:
        request.until_time.CopyFrom(timestamp(_end_time(until)))
    response = connect().sla.SetFreeze(request)
    if as_json:
        say_json(response)
    else:
        say(freeze_blocker(response.freeze).message)


@click.command(cls=RemoteCommand)
@click.option(
    "--app", default="", shell_complete=completion.apps, help="Lift this app's own freeze."
)
@json_option
def unfreeze(app: str, as_json: bool) -> None:
    """Let removals go on."""
    client = connect()
    response = client.sla.SetFreeze(api.SetFreezeRequest(frozen=False, app=app))
    if as_json:
        say_json(response)
        return
    say(f"{app} has no freeze of its own" if app else "removals may go on")
    for left in freezes_in(client.sla.GetFreeze(api.GetFreezeRequest())).values():
        say(f"but {freeze_blocker(left).message}")


def _end_time(text: str) -> int:
    try:
        return time.time_ns() + min(parse_duration(text), MAX_TIME)
    except ValueError:
        return parse_time(text, "--until")


@click.group(cls=Group, invoke_without_command=True)
@json_option
def budgets(as_json: bool) -> None:
    """List the budgets that apps share, or delete one. `apply` sets them."""
    if click.get_current_context().invoked_subcommand:
        return
    client = connect()
    pages = client.pages(client.sla.ListBudgets, api.ListBudgetsRequest())
    found = [usage for page in pages for usage in page.budgets]
    if as_json:
        say_json(found)
        return
    say_table(
        ("budget", "unavailable", "allowed", "apps"),
        (
            (u.budget.name, u.unavailable, u.budget.max_unavailable, ", ".join(u.budget.apps))
            for u in found
        ),
        if_empty="no budgets",
    )


@budgets.command("delete", cls=RemoteCommand)
@click.argument("name")
def delete_budget(name: str) -> None:
    """Delete a budget."""
    connect().sla.DeleteBudget(api.DeleteBudgetRequest(name=name))
    say(f"budget {name}: deleted")
