"""Sensu and Alertmanager. Each is told in the background, and again until it has heard."""

import asyncio
import contextlib
import json
from collections.abc import Sequence
from typing import Any, Protocol

import aiohttp

from changeover.api import Alert
from changeover.specs.addresses import split_address
from changeover.specs.units import MINUTE, SECOND, timestamp

REPEAT_EVERY = 10 * SECOND
_EXPIRES_AFTER = 10 * MINUTE  # Unless it is repeated. Long enough for us to be restarted.


class Receiver(Protocol):
    """A system that alerts are sent to."""

    name: str

    async def send(self, alerts: Sequence[Alert], now: int) -> None:
        """Firing and ended ones alike. Raises OSError or aiohttp.ClientError."""


class Sensu:
    """The client socket, with the event that PaaSTA sends, so that existing handlers match."""

    def __init__(self, address: str) -> None:
        self.name = f"Sensu at {address}"
        self._host, self._port = split_address(address)

    async def send(self, alerts: Sequence[Alert], now: int) -> None:
        by_app: dict[str, list[Alert]] = {}
        for alert in alerts:
            if alert.monitoring.team:
                by_app.setdefault(alert.app, []).append(alert)
        for found in by_app.values():
            _, writer = await asyncio.open_connection(self._host.strip("[]"), self._port)
            with contextlib.closing(writer):
                writer.write(f"{json.dumps(sensu_event(found))}\n".encode())
                await writer.drain()


def sensu_event(alerts: Sequence[Alert]) -> dict[str, Any]:
    """An app has one check, which fails while any of its alerts fires."""
    firing = [alert for alert in alerts if not alert.HasField("end_time")]
    app, settings = alerts[0].app, alerts[0].monitoring
    return {
        "name": f"setup_marathon_job.{app}",
        "status": 2 if firing else 0,
        "output": "\n".join(alert.message for alert in firing) or f"{app} is deployed",
        "interval": REPEAT_EVERY // SECOND,
        "alert_after": 600,
        "realert_every": settings.realert_every if settings.HasField("realert_every") else -1,
        "handler": "default",
        "source": f"paasta-{alerts[0].cluster}",
        "team": settings.team,
        "runbook": settings.runbook or "No runbook is set; add one under `monitoring`.",
        "tip": settings.tip or f"Run `changeover explain {app}`.",
        "page": settings.page if settings.HasField("page") else None,
        "notification_email": settings.notification_email or None,
        "project": settings.project or None,
        "ticket": settings.ticket,
        "dependencies": [],
        "tags": [],
        "ttl": None,
        **({"irc_channels": list(settings.irc_channels)} if settings.irc_channels else {}),
    }


class Alertmanager:
    """Prometheus's Alertmanager, through its v2 API."""

    def __init__(self, url: str) -> None:
        self.name = f"Alertmanager at {url.rpartition('@')[2]}"
        self._url = f"{url.rstrip('/')}/api/v2/alerts"

    async def send(self, alerts: Sequence[Alert], now: int) -> None:
        # One with no start only says that a deploy went well, which is news to Sensu alone.
        if body := [_posted(alert, now) for alert in alerts if alert.HasField("start_time")]:
            async with (
                aiohttp.ClientSession() as http,
                http.post(self._url, json=body, allow_redirects=False) as response,
            ):
                if response.status != 200:
                    raise OSError(f"HTTP status {response.status}")


def _posted(alert: Alert, now: int) -> dict[str, Any]:
    settings = alert.monitoring
    end = alert.end_time if alert.HasField("end_time") else timestamp(now + _EXPIRES_AFTER)
    labels = {
        "alertname": alert.name,
        "app": alert.app,
        "host": alert.host,
        "run": alert.run,
        "cluster": alert.cluster,
        "team": settings.team,
        "severity": "critical" if settings.page else "warning",
    }
    annotations = {"summary": alert.message, "runbook_url": settings.runbook, "tip": settings.tip}
    return {
        "labels": {name: value for name, value in labels.items() if value},
        "annotations": {name: value for name, value in annotations.items() if value},
        "startsAt": alert.start_time.ToJsonString(),
        "endsAt": end.ToJsonString(),
    }
