"""Commands that read app files."""

import contextlib
from typing import cast

import click

from changeover import api
from changeover.appfiles.differences import differences
from changeover.appfiles.loading import Loaded
from changeover.appfiles.native import document_of
from changeover.cli import progress
from changeover.cli.apps.holds import warn_of_holds
from changeover.cli.apps.sources import fit_to_clusters, reads_apps, sending
from changeover.cli.options import (
    LocalCommand,
    RemoteCommand,
    connect,
    json_option,
    secrets_option,
    shared,
    wait_options,
)
from changeover.cli.output import (
    one_line,
    say,
    say_blockers,
    say_differences,
    say_json,
    say_table,
    say_wrapped,
    say_yaml,
)
from changeover.client import Client, NotDoneError, ServiceError
from changeover.specs.text import counted, suggestion, word
from changeover.specs.units import SECOND, format_duration, nanos

_allow_rolled_back = click.option(
    "--allow-rolled-back", is_flag=True, help="Deploy a version that was rolled back before."
)


@click.command(cls=RemoteCommand)
@reads_apps
@_allow_rolled_back
@wait_options
def apply(
    loaded: Loaded, allow_rolled_back: bool, wait: bool, timeout: float | None, as_json: bool
) -> None:
    """Deploy apps and budgets from files, folders, standard input (-) or soa-configs.

    Our own format, Marathon's and PaaSTA's are recognised.
    """
    client = connect()
    fit_to_clusters(loaded, client)

    def send(spec: api.AppSpec, validate_only: bool = False) -> api.ApplyAppResponse:
        return client.bounce.ApplyApp(
            api.ApplyAppRequest(
                spec=spec, allow_rolled_back=allow_rolled_back, validate_only=validate_only
            )
        )

    if len(loaded.entries) > 1:  # A bad file changes nothing.
        for entry in loaded.entries:
            spec = entry.message
            if isinstance(spec, api.AppSpec) and spec.name not in loaded.instances:
                with sending(entry, loaded):
                    send(spec, validate_only=True)
    apps = []
    for entry in loaded.entries:
        with sending(entry, loaded):
            if isinstance(entry.message, api.Budget):
                client.sla.SetBudget(api.SetBudgetRequest(budget=entry.message))
                say(f"budget {entry.message.name}: set", to_stderr=as_json)
                continue
            response = send(entry.message)
            apps.append(response.app)
            say(f"{response.app.spec.name}: {_outcome(response)}", to_stderr=as_json)
            for warning in response.warnings:
                say(f"warning: {one_line(warning)}", to_stderr=True)
            if shared("verbose") and not as_json:
                say_differences(response.differences)
    warn_of_holds(client, apps)
    _warn_of_unknown_members(loaded, client)
    for failure in loaded.failures:
        # It has been printed, and may not even have a name.
        with contextlib.suppress(ServiceError):
            if failure.monitoring.team or _exists(client, failure.name):
                client.bounce.ReportDeployFailure(failure)
    if wait or timeout is not None:
        progress.wait_for_apps(client, apps, timeout, to_stderr=as_json)
        apps = [client.bounce.GetApp(api.GetAppRequest(name=app.spec.name)).app for app in apps]
        for app in apps:
            available = f"{app.status.available} of {app.spec.instances} available"
            say(f"{app.spec.name}: done, at version {app.version} with {available}", as_json)
    if as_json:
        say_json(apps)


@click.command(cls=LocalCommand)
@reads_apps
@json_option
def render(loaded: Loaded, as_json: bool) -> None:
    """Print the apps in files, with every default filled in. Needs no server."""
    documents = [document_of(entry.message) for entry in loaded.entries]
    if loaded.undeployed and not documents:
        raise NotDoneError("there is nothing to render")
    if as_json:  # Programs rely on every app having `instances`: here, what a new one would get.
        say_json([each if "budget" in each else {"instances": 1} | each for each in documents])
        return
    say_yaml(documents)


@click.command(cls=RemoteCommand)
@reads_apps
@_allow_rolled_back
@secrets_option
@json_option
def plan(loaded: Loaded, allow_rolled_back: bool, show_secrets: bool, as_json: bool) -> None:
    """Show what applying would do, step by step, and whether it can finish."""
    client, plans = connect(), {}
    fit_to_clusters(loaded, client)
    for entry in loaded.entries:
        if isinstance(entry.message, api.Budget):
            say(f"budget {entry.message.name}: would be set; the steps do not count it", as_json)
            continue
        request = api.PlanAppRequest(spec=entry.message, allow_rolled_back=allow_rolled_back)
        with sending(entry, loaded):
            plans[entry.message.name] = client.bounce.PlanApp(request)
        if show_secrets:
            _reveal(plans[entry.message.name], entry.message, client)
    if as_json:
        say_json([{"app": name, "plan": response} for name, response in plans.items()])
    else:
        for name, response in plans.items():
            _say_plan(name, response)
    if unfinished := [name for name, response in plans.items() if not response.forecast.finishes]:
        raise NotDoneError(f"{', '.join(unfinished)} cannot finish as things stand")


def _reveal(response: api.PlanAppResponse, spec: api.AppSpec, client: Client) -> None:
    """The server's differences hide secrets. This token may be shown them in the app itself."""
    live = api.AppSpec()
    if response.from_version:
        live = client.bounce.GetApp(api.GetAppRequest(name=spec.name)).app.spec
    revealed = {each.field: each for each in differences(live, spec, show_secrets=True)}
    for each in response.differences:
        each.CopyFrom(revealed.get(each.field, each))


def _say_plan(name: str, response: api.PlanAppResponse) -> None:
    before, after = response.from_version, response.to_version
    change = "a new app" if not before else "no bounce" if before == after else f"from {before}"
    say(f"{name}: version {after} ({change}), with a floor of {response.floor}")
    if before or shared("verbose"):
        say_differences(response.differences)
    say_forecast(response.forecast)


def say_forecast(forecast: api.Forecast) -> None:
    say_table(
        ("round", "step", "app", "slot", "version", "host", "task", "available"),
        (
            (
                s.round,
                word(api.Step.Action, s.action),
                s.app,
                s.slot,
                s.version,
                s.host,
                s.task_id,
                s.available,
            )
            for s in forecast.steps
        ),
        if_empty="no task starts or stops",
    )
    for each in forecast.evictions:
        loss = f"; {each.loss}" if each.loss else ""
        say(one_line(f"evict: {each.name} from {each.host}{loss}"))
    say_blockers(forecast.blockers)
    for caveat in forecast.caveats:
        say_wrapped(f"note: {one_line(caveat)}")
    if forecast.finishes:
        steps = len(forecast.steps) + forecast.omitted_steps
        about = format_duration(-(-nanos(forecast.estimate) // SECOND) * SECOND)
        say(f"verdict: finishes in {counted(steps, 'step')}, in about {about}")
    else:
        say("verdict: blocked")


def _outcome(response: api.ApplyAppResponse) -> str:
    app = response.app
    sizes = [change for change in response.differences if change.field == "instances"]
    scaling = [f"scaling from {each.before} to {each.after}" for each in sizes if each.before]
    if not app.rollout.HasField("end_time"):
        return ", and ".join([f"rolling out version {app.version}", *scaling])
    if scaling:
        return f"{scaling[0]}, with no bounce"
    return "updated, with no bounce" if response.differences else "unchanged"


def _warn_of_unknown_members(loaded: Loaded, client: Client) -> None:
    """A budget may name an app that comes later, but a typo would leave the real one uncovered."""
    budgets = [entry for entry in loaded.entries if isinstance(entry.message, api.Budget)]
    pages = client.pages(client.sla.ListAppRecords, api.ListAppRecordsRequest()) if budgets else ()
    known = {record.app for page in pages for record in page.records}
    known.update(e.message.name for e in loaded.entries if isinstance(e.message, api.AppSpec))
    for entry in budgets:
        for app in cast(api.Budget, entry.message).apps:
            if app not in known:
                say(
                    f"warning: {entry.where}: there is no app {app!r} yet{suggestion(app, known)}",
                    True,
                )


def _exists(client: Client, app: str) -> bool:
    """Raises NOT_FOUND if not, so that a mistyped name alerts nobody."""
    return bool(client.bounce.GetApp(api.GetAppRequest(name=app)).app.uid)
