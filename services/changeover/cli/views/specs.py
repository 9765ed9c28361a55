"""Commands that print what an app runs: its live spec, and how two versions differ."""

import click

from changeover import api
from changeover.appfiles.differences import differences
from changeover.appfiles.native import document_of
from changeover.cli import completion
from changeover.cli.options import RemoteCommand, connect, json_option, secrets_option
from changeover.cli.output import say, say_differences, say_json, say_yaml
from changeover.runtime.errors import not_found
from changeover.specs.redaction import placeholders_in


@click.command(cls=RemoteCommand)
@click.argument("names", metavar="[APP]...", nargs=-1, shell_complete=completion.apps)
@json_option
def export(names: tuple[str, ...], as_json: bool) -> None:
    """Print apps' live specs, or every app's, as a file for `apply`. It holds their secrets."""
    client = connect()
    if names:
        apps = [client.bounce.GetApp(api.GetAppRequest(name=name)).app for name in names]
    else:
        pages = client.pages(client.bounce.ListApps, api.ListAppsRequest())
        apps = [app for page in pages for app in page.apps if not app.deleting]
    (say_json if as_json else say_yaml)([document_of(app.spec) for app in apps])
    for app in apps:
        if placeholders_in(app.spec.task):
            why = "this token may not read its secrets, so this copy cannot be applied"
            say(f"warning: {app.spec.name}: {why}", to_stderr=True)


@click.command(cls=RemoteCommand)
@click.argument("app", shell_complete=completion.apps)
@click.argument("old", required=False, shell_complete=completion.versions)
@click.argument("new", required=False, shell_complete=completion.versions)
@secrets_option
@json_option
def diff(app: str, old: str | None, new: str | None, show_secrets: bool, as_json: bool) -> None:
    """Show how two versions of an app differ. `history` lists them.

    With no version, it shows what the latest rollout changed, or tried to. With one, it compares
    that with the version that is wanted now.
    """
    client = connect()
    history = client.bounce.ListRollouts(api.ListRolloutsRequest(name=app))
    latest = history.rollouts[0]
    wanted = latest.rollback_version or latest.to_version
    if old is not None:
        new = new or wanted
    elif latest.from_version == latest.to_version:  # It began as a rollback.
        old, new = latest.from_version, wanted
    else:
        old, new = latest.from_version, latest.to_version

    def spec_of(version: str) -> api.AppSpec:
        if version and version not in history.versions:
            raise not_found(f"version of {app} named", version, history.versions)
        return api.AppSpec(task=history.versions.get(version))

    before, after = spec_of(old), spec_of(new)
    changes = differences(before, after, show_secrets)
    if as_json:
        say_json({"from_version": old, "to_version": new, "differences": changes})
    else:
        say(f"{app}: from {old or 'nothing'} to {new}{'' if changes else ', no difference'}")
        say_differences(changes)
    if placeholders_in(before.task) or placeholders_in(after.task):
        say("warning: this token may not read secrets, so they are not compared", to_stderr=True)
