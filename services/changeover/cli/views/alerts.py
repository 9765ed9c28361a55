"""`changeover alerts`: what needs a person."""

from collections.abc import Sequence

import click

from changeover import api
from changeover.cli import completion
from changeover.cli.options import RemoteCommand, connect, json_option
from changeover.cli.output import say_json, say_table
from changeover.client import Client
from changeover.specs.units import format_time, nanos


@click.command(cls=RemoteCommand)
@click.argument("app", required=False, default="", shell_complete=completion.apps)
@json_option
def alerts(app: str, as_json: bool) -> None:
    """List the alerts that are firing, the oldest first."""
    client = connect()
    found = firing_alerts(client, app)
    if app and not found:  # Silence about a mistyped name must not pass for health.
        client.bounce.Explain(api.ExplainRequest(name=app))
    (say_json if as_json else say_alerts)(found)


def firing_alerts(client: Client, app: str = "") -> list[api.Alert]:
    pages = client.pages(client.alerts.ListAlerts, api.ListAlertsRequest(app=app))
    found = [alert for page in pages for alert in page.alerts]
    return sorted(found, key=lambda alert: nanos(alert.start_time))


def say_alerts(found: Sequence[api.Alert]) -> None:
    say_table(
        ("alert", "about", "since", "why"),
        (
            (
                alert.name.removeprefix("Changeover"),
                alert.app or alert.host or alert.run or alert.cluster,
                format_time(nanos(alert.start_time)),
                alert.message,
            )
            for alert in found
        ),
        if_empty="no alert is firing",
    )
