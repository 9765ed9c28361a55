"""What `changeover status` shows of a whole deployment."""

from dataclasses import dataclass, field

from changeover import api
from changeover.bounce import OWNER
from changeover.cli.output import (
    natural,
    one_line,
    say,
    say_json,
    say_table,
    say_wrapped,
    waits_for,
)
from changeover.cli.views import guard
from changeover.cli.views.alerts import firing_alerts, say_alerts
from changeover.cli.views.words import app_state, app_version
from changeover.client import Client, Code, ServiceError
from changeover.specs.guarded import GUARD
from changeover.specs.policies import freeze_blocker, freezes_in
from changeover.specs.text import listed, word


@dataclass
class Overview:
    """All that is shown, as it was at one moment."""

    services: list[dict[str, str]]
    apps: list[api.App] | None = None  # None while the bounce service is out of reach.
    guarded: list[api.GuardStatus] = field(default_factory=list)
    other_apps: list[api.GetAppRecordResponse] = field(default_factory=list)
    drains: list[api.Drain] = field(default_factory=list)
    alerts: list[api.Alert] = field(default_factory=list)
    freezes: dict[str, api.Freeze] = field(default_factory=dict)

    @classmethod
    def fetch(cls, client: Client) -> "Overview":
        health = {name: client.health(name) for name in client.addresses}
        found = cls(
            [{"name": n, "address": client.addresses[n], "health": h} for n, h in health.items()]
        )
        if health["bounce"] != "unreachable":
            pages = client.pages(client.bounce.ListApps, api.ListAppsRequest())
            found.apps = [app for page in pages for app in page.apps]
            found.guarded, found.alerts = guard.guarded_workloads(client), firing_alerts(client)
            found.drains = all_drains(client)
        if health["sla"] != "unreachable":
            found.freezes = freezes_in(client.sla.GetFreeze(api.GetFreezeRequest()))
        if health["sla"] == "serving":
            found.other_apps = _other_schedulers_apps(client)
        return found

    @property
    def unwell(self) -> list[str]:
        return [each["name"] for each in self.services if each["health"] != "serving"]

    def say_json(self, on_one_line: bool) -> None:
        document = {
            "services": self.services,
            "apps": self.apps or [],
            "guarded": self.guarded,
            "other_apps": self.other_apps,
            "drains": self.drains,
            "alerts": self.alerts,
            "freeze": self.freezes.get(""),
            "app_freezes": [freeze for app, freeze in self.freezes.items() if app],
        }
        say_json(document, on_one_line)

    def say(self) -> None:
        say_table(("service", "address", "health"), ([*s.values()] for s in self.services), "")
        say()
        for freeze in self.freezes.values():
            say_wrapped(one_line(freeze_blocker(freeze).message))
            say()
        _say_apps(self.apps)
        if self.guarded:
            say()
            guard.say_workloads(self.guarded)
        if self.other_apps:
            say()
            _say_other_apps(self.other_apps)
        if self.drains:
            say()
            _say_drains(self.drains)
        if self.alerts:
            say()
            say_alerts(self.alerts)


def all_drains(client: Client) -> list[api.Drain]:
    pages = client.pages(client.bounce.ListDrains, api.ListDrainsRequest())
    return sorted((drain for page in pages for drain in page.drains), key=lambda d: natural(d.host))


def record_of(client: Client, app: str) -> api.GetAppRecordResponse | None:
    try:
        return client.sla.GetAppRecord(api.GetAppRecordRequest(app=app))
    except ServiceError as error:
        if error.code != Code.NOT_FOUND:
            raise
        return None


def _other_schedulers_apps(client: Client) -> list[api.GetAppRecordResponse]:
    pages = client.pages(client.sla.ListAppRecords, api.ListAppRecordsRequest())
    theirs = [r.app for page in pages for r in page.records if r.owner not in (OWNER, GUARD)]
    return [found for app in theirs if (found := record_of(client, app))]


def _say_apps(apps: list[api.App] | None) -> None:
    say_table(
        ("app", "version", "state", "available", "floor", "waiting for"),
        (
            (
                app.spec.name,
                app_version(app),
                app_state(app),
                f"{app.status.available}/{app.spec.instances}",
                app.status.floor,
                waits_for(app.status.blockers),
            )
            for app in apps or ()
        ),
        if_empty="the apps are unknown" if apps is None else "no apps",
    )


def _say_other_apps(others: list[api.GetAppRecordResponse]) -> None:
    say_table(
        ("other app", "scheduler", "available", "floor"),
        (
            (each.record.app, each.record.owner, f"{each.available}/{each.record.size}", each.floor)
            for each in others
        ),
        if_empty="",
    )


def _say_drains(drains: list[api.Drain]) -> None:
    """A row for each host that is being emptied. The others may be thousands, so are summed up."""
    if draining := [each for each in drains if each.state == api.Drain.STATE_DRAINING]:
        rows = ((each.host, each.tasks_left, waits_for(each.blockers)) for each in draining)
        say_table(("draining", "tasks left", "waiting for"), rows, if_empty="")
    for state in (api.Drain.STATE_QUEUED, api.Drain.STATE_SCHEDULED, api.Drain.STATE_DRAINED):
        if hosts := [each.host for each in drains if each.state == state]:
            say_wrapped(f"{word(api.Drain.State, state)}: {listed(hosts, 10)}")
