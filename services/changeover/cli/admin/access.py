"""Commands for named tokens, and for seeing which replicas lead."""

import click

from changeover import api
from changeover.cli.options import Group, RemoteCommand, connect, json_option
from changeover.cli.output import say, say_json, say_table
from changeover.client import NotDoneError
from changeover.runtime.auth.roles import ROLES
from changeover.specs.text import word
from changeover.specs.units import format_time, nanos


@click.group(cls=Group, invoke_without_command=True)
@json_option
def tokens(as_json: bool) -> None:
    """List the named tokens, issue one, or revoke one."""
    if click.get_current_context().invoked_subcommand:
        return
    client = connect()
    pages = client.pages(client.access.ListTokens, api.ListTokensRequest())
    found = [token for page in pages for token in page.tokens]
    if as_json:
        say_json(found)
        return
    say_table(
        ("token", "role", "issued", "by", "limited to"),
        (
            (
                t.name,
                word(api.Role, t.role).replace(" ", "-"),
                format_time(nanos(t.issue_time)),
                t.actor,
                " ".join(t.apps),
            )
            for t in found
        ),
        if_empty="no named tokens",
    )


@tokens.command(cls=RemoteCommand)
@click.argument("name")
@click.option("--role", type=click.Choice(list(ROLES)), required=True, help="What it may do.")
@click.option(
    "--app",
    "apps",
    metavar="PATTERN",
    multiple=True,
    help="Limit it to these apps, such as 'shop-*'. May be repeated.",
)
@json_option
def issue(name: str, role: str, apps: tuple[str, ...], as_json: bool) -> None:
    """Print a new token. It cannot be shown again."""
    client = connect()
    request = api.IssueTokenRequest(name=name, role=api.Role.ValueType(ROLES[role]), apps=apps)
    response = client.access.IssueToken(request)
    if response.token.apps != request.apps:  # An earlier release ignores them.
        client.access.RevokeToken(api.RevokeTokenRequest(name=name))
        raise NotDoneError("these services cannot limit a token to apps; upgrade them first")
    if as_json:
        say_json(response)
    else:
        say(response.secret)


@tokens.command(cls=RemoteCommand)
@click.argument("name")
def revoke(name: str) -> None:
    """Revoke a token, and end its open watches."""
    connect().access.RevokeToken(api.RevokeTokenRequest(name=name))
    say(f"token {name}: revoked")


@click.command(cls=RemoteCommand)
@json_option
def replicas(as_json: bool) -> None:
    """Show each service's replicas. The one that is serving leads."""
    client = connect()
    rows = [
        {"service": name, "address": address, "health": health}
        for name in client.addresses
        for address, health in client.replicas(name).items()
    ]
    if as_json:
        say_json(rows)
    else:
        say_table(list(rows[0]), (list(row.values()) for row in rows), if_empty="")
