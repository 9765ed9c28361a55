"""Lists a task's health and readiness checks, and says what is wrong with one."""

import re

from changeover import api
from changeover.specs.units import MILLISECOND
from changeover.specs.validation import Problems

_MAX_HEADERS = 32
_HEADER_NAME = re.compile(r"[A-Za-z0-9-]{1,256}")
_HEADER_VALUE = re.compile(r"[ -~]{0,4096}")
_BODY_HEADERS = ("content-length", "transfer-encoding")


def health_checks_of(spec: api.TaskSpec) -> list[api.HealthCheck]:
    """The checks that can get a task replaced."""
    return [spec.health_check] if spec.HasField("health_check") else list(spec.health_checks)


def checks_of(spec: api.TaskSpec) -> list[api.HealthCheck]:
    """All that must pass: the health checks, and then the readiness checks."""
    return [*health_checks_of(spec), *spec.readiness_checks]


def checks_by_field(spec: api.TaskSpec) -> dict[str, api.HealthCheck]:
    """The same checks, each under the name that it has in an app file."""
    named = {"health_check": spec.health_check} if spec.HasField("health_check") else {}
    for field in ("health_checks", "readiness_checks"):
        named |= {f"{field}[{index}]": check for index, check in enumerate(getattr(spec, field))}
    return named


def validate_check(check: api.HealthCheck, ports: int, problems: Problems) -> None:
    problems.duration("interval", check.interval, least=10 * MILLISECOND)
    problems.duration("timeout", check.timeout, least=10 * MILLISECOND)
    problems.duration("grace_period", check.grace_period)
    problems.between("max_failures", check.max_failures, 0, 10**6)
    problems.between("port", check.port, 0, 65535)
    probe = check.WhichOneof("probe")
    if probe in ("http", "https"):
        _validate_request(check, probe, problems)
    elif check.tcp or check.grpc or check.command.strip():
        for field in ("headers", "statuses"):
            problems.require(not getattr(check, field), field, "is only for http and https")
    else:
        problems.add("", "needs one of http, https, tcp, grpc and command")
    problems.text("grpc_service", check.grpc_service, 1024)
    problems.require(check.grpc or not check.grpc_service, "grpc_service", "needs `grpc: true`")
    if probe not in (None, "command") and not check.port:
        problems.require(
            0 <= check.port_index < ports,
            "port_index",
            f"is {check.port_index}, counting from 0, but resources.ports gives the task {ports}",
        )


def _validate_request(check: api.HealthCheck, probe: str, problems: Problems) -> None:
    problems.require(
        re.fullmatch(r"/[!-~]{0,2047}", check.http or check.https),
        probe,
        "must be a path that starts with '/', in ASCII without spaces",
    )
    problems.require(
        len(check.statuses) <= 400 and all(200 <= status <= 599 for status in check.statuses),
        "statuses",
        "must each be between 200 and 599",
    )
    names = sorted(check.headers)
    problems.require(len(names) <= _MAX_HEADERS, "headers", f"must be at most {_MAX_HEADERS}")
    seen = set()
    for name in names[:_MAX_HEADERS]:
        here, value = problems.under(f"headers[{name}]"), check.headers[name]
        here.require(_HEADER_NAME.fullmatch(name), "", "is not a header's name")
        here.require(_HEADER_VALUE.fullmatch(value), "", "must be one line of ASCII, up to 4 KiB")
        here.require(name.lower() not in _BODY_HEADERS, "", "cannot be set: a check has no body")
        here.require(name.lower() not in seen, "", "is given twice")
        seen.add(name.lower())
