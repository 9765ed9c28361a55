"""Commands that promote a canary, and that wait for a change made earlier."""

import click

from changeover import api
from changeover.cli import completion
from changeover.cli.apps.steer import conclude
from changeover.cli.options import RemoteCommand, connect, json_option, timeout_option, wait_options
from changeover.client.waiting import as_last_asked


@click.command(cls=RemoteCommand)
@click.argument("app", shell_complete=completion.apps)
@click.option("--all", "to_the_end", is_flag=True, help="Skip the later steps too.")
@wait_options
def promote(app: str, to_the_end: bool, wait: bool, timeout: float | None, as_json: bool) -> None:
    """End the hold of a canary's current step, whatever the evidence so far."""
    client = connect()
    changed = client.rollouts.PromoteCanary(api.PromoteCanaryRequest(name=app, all=to_the_end)).app
    canary = changed.rollout.canary
    goal = "every instance" if canary.passed else f"step {canary.step} of {canary.step_count}"
    conclude(
        client, changed, f"version {changed.version} goes on to {goal}", wait, timeout, as_json
    )


@click.command(cls=RemoteCommand)
@click.argument("app", shell_complete=completion.apps)
@timeout_option
@json_option
def wait(app: str, timeout: float | None, as_json: bool) -> None:
    """Wait for an app's last change. Exits with 1 if it failed, was rolled back or is blocked."""
    client = connect()
    asked = as_last_asked(client.bounce.GetApp(api.GetAppRequest(name=app)).app)
    goal = "its deletion" if asked.deleting else f"version {asked.version}"
    conclude(client, asked, f"waiting for {goal}", True, timeout, as_json)
