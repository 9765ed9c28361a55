"""Translates a Marathon app's health and readiness checks."""

from typing import Any

from changeover.appfiles.foreign import Fields, Notes
from changeover.appfiles.marathon.networks import Network
from changeover.yamlfiles.documents import Node

_STATUSES = "httpStatusCodesForReady"


def read_checks(app: Fields, network: Network, notes: Notes) -> dict[str, Any]:
    """The keys of our format. Where one check is all there is, it is one that any engine runs."""
    health = [_health_check(check, network) for check in app.children("healthChecks")]
    readiness = app.children("readinessChecks")
    if readiness and not health:
        health = [_readiness_check(readiness.pop(0), network, is_the_health_check=True)]
    notes.optional |= {"health_checks", "readiness_checks", "statuses"}
    return {
        "health_check": health[0] if len(health) == 1 else None,
        "health_checks": app.standing_for("healthChecks", health if len(health) > 1 else None),
        "readiness_checks": app.standing_for(
            "readinessChecks", [_readiness_check(check, network) for check in readiness]
        ),
    }


def _health_check(check: Fields, network: Network) -> Node:
    protocol = check.text("protocol", "HTTP").lower().removeprefix("mesos_")
    path = check.text("path", "/")
    as_path = check.standing_for("path", path if path.startswith("/") else f"/{path}")
    command = check.child("command").take("value")
    probes = {"http": as_path, "https": as_path, "tcp": True, "command": command}
    if protocol not in probes:
        raise check.error("protocol", f"{protocol!r} is not HTTP, HTTPS, TCP or COMMAND")
    if command and protocol != "command":
        check.warn("command", "is ignored, since the protocol is not COMMAND")
    index, number = check.take("portIndex"), check.number("port", 0)
    mapped = network.index_of_inside(number) if number else None
    found = {
        protocol: probes[protocol],
        "port_index": check.standing_for("portIndex", index if mapped is None else mapped),
        "port": check.standing_for("port", number if mapped is None else None),
        "grace_period": check.take("gracePeriodSeconds") or 300,
        "interval": check.take("intervalSeconds") or 60,
        "timeout": check.take("timeoutSeconds") or 20,
        "max_failures": check.take("maxConsecutiveFailures") or 3,
    }
    ignored = {
        "ignoreHttp1xx": "1xx replies are always passed over",
        "delaySeconds": "probes start at once",
    }
    check.finish(ignored, meaningless=["ipProtocol"])
    return check.whole(found)


def _readiness_check(check: Fields, network: Network, is_the_health_check: bool = False) -> Node:
    names = [port.name for port in network.ports]
    if (name := check.text("portName", "http-api")) not in names:
        raise check.error("portName", f"no port is named {name!r}")
    if (protocol := check.text("protocol", "HTTP").lower()) not in ("http", "https"):
        raise check.error("protocol", f"{protocol!r} is not HTTP or HTTPS")
    given = check.items(_STATUSES)
    statuses: list[Any] = given or [200]
    if is_the_health_check and [each.value for each in given] in ([], ["200"]):
        statuses = []  # Narrowing the usual ones would bounce an app that works.
        if given:
            check.warn(_STATUSES, "is widened: 200 to 399 pass")
    found = {
        protocol: check.take("path") or "/",
        "port_index": names.index(name),
        "interval": check.take("intervalSeconds") or 30,
        "timeout": check.take("timeoutSeconds") or 10,
        "statuses": check.standing_for(_STATUSES, statuses),
        "max_failures": 0 if is_the_health_check else None,
    }
    check.finish({"preserveLastResponse": "replies are not kept"}, meaningless=["name"])
    return check.whole(found)
