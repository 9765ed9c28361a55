"""Defaults and limits of an app's drain settings."""

import re
from collections.abc import Mapping, Sequence

from changeover import api
from changeover.specs.addresses import is_http_url, split_address
from changeover.specs.tasks import default, port_count
from changeover.specs.text import suggestion
from changeover.specs.units import MINUTE, SECOND, duration, nanos
from changeover.specs.validation import Problems

Drain = api.DrainSettings

HTTP_CALLS = ("drain", "stop_draining", "is_draining", "is_safe_to_kill")
# Nothing that ends a command or a word, or that HAProxy would expand or take for a comment.
HAPROXY_WORD = re.compile(r"[A-Za-z0-9._:/\[\](),=+@!*-]+")
_RESERVED_OPTIONS = {
    **dict.fromkeys(("id", "disabled", "enabled", "track"), "is for changeover to decide"),
    "on-marked-down": "would cut the connections of a task that is being drained",
}
_SAMPLE = {"host": "host", "port": "1", "service": "a", "instance": "b", "nerve_ns": "c"}
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
_CODES = re.compile(r"\s*([1-5][0-9]{2})\s*(?:-\s*([1-5][0-9]{2})\s*)?")


def has_balancer(drain: Drain) -> bool:
    return drain.method != Drain.METHOD_NOOP or drain.check_haproxy


def filled(url_format: str, values: Mapping[str, str]) -> str:
    """Unlike str.format, it can reach nothing but the values. Raises KeyError."""

    def value_of(found: re.Match[str]) -> str:
        return (
            found[0][0]
            if found[1] is None
            else values[found[1].removesuffix(":d").removesuffix(":s")]
        )

    return _PLACEHOLDER.sub(value_of, url_format)


def server_options(text: str, ports: Sequence[int]) -> list[str]:
    """Raises KeyError for a port that the task lacks."""
    return filled(text, {f"port{index}": str(port) for index, port in enumerate(ports)}).split()


def check_server_options(task: api.TaskSpec, problems: Problems) -> None:
    """HAProxy judges what they mean, when the first server is added."""
    field = "haproxy_server_options"
    try:
        words = server_options(task.haproxy_server_options, range(min(port_count(task), 128)))
    except KeyError as error:
        problems.add(field, f"has the placeholder {error}, which is none of the task's ports")
        return
    problems.text(field, task.haproxy_server_options, 2048)
    problems.require(len(words) <= 40, field, "must be at most 40 words")  # HAProxy takes 64.
    for word in words[:40]:
        problems.require(HAPROXY_WORD.fullmatch(word), field, f"cannot hold {word!r}")
        if word in _RESERVED_OPTIONS:
            problems.add(field, f"`{word}` {_RESERVED_OPTIONS[word]}")


def success_codes(text: str) -> set[int]:
    """Empty if the text is not such as `200-299,404`."""
    codes: set[int] = set()
    for part in text.split(","):
        if not (match := _CODES.fullmatch(part)):
            return set()
        codes.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return codes


def complete_drain(spec: api.AppSpec, problems: Problems) -> None:
    drain = spec.drain
    drain.method = drain.method or Drain.METHOD_NOOP
    problems.enum("method", Drain.Method, drain.method)
    for field in ("hacheck", "http", "haproxy"):
        is_chosen = drain.method == Drain.Method.Value(f"METHOD_{field.upper()}")
        problems.require(is_chosen or not drain.HasField(field), field, f"needs `method: {field}`")
    default(drain, "delay", 4 * MINUTE if drain.method == Drain.METHOD_HACHECK else 0)
    problems.duration("delay", drain.delay)
    if drain.method != Drain.METHOD_NOOP:
        default(drain, "deadline", 10 * MINUTE)
    problems.duration("deadline", drain.deadline)
    problems.require(len(drain.registrations) <= 32, "registrations", "must be at most 32")
    for index, registration in enumerate(drain.registrations):
        problems.name(f"registrations[{index}]", registration)

    if drain.method == Drain.METHOD_HACHECK:
        default(drain.hacheck, "port", 6666)
        problems.between("hacheck.port", drain.hacheck.port, 1, 65535)
        problems.duration("hacheck.expiration", drain.hacheck.expiration)
        if not nanos(drain.hacheck.expiration) and not problems.found:
            drain.hacheck.expiration.CopyFrom(duration(10 * nanos(drain.delay) or 10 * SECOND))
        outlasts = nanos(drain.hacheck.expiration) > nanos(drain.delay) or bool(problems.found)
        problems.require(outlasts, "hacheck.expiration", "must be longer than the delay")
    elif drain.method == Drain.METHOD_HTTP:
        for name in HTTP_CALLS:
            if problems.require(drain.http.HasField(name), f"http.{name}", "is required"):  # type: ignore[arg-type]
                _complete_call(getattr(drain.http, name), problems.under(f"http.{name}"))
    elif drain.method == Drain.METHOD_HAPROXY:
        problems.require(port_count(spec.task), "method", "haproxy needs the task to have a port")
        _complete_haproxy(drain.haproxy, spec.name, problems.under("haproxy"))
    # The haproxy method always waits for its own balancer, and has no page to ask.
    drain.check_haproxy &= drain.method != Drain.METHOD_HAPROXY
    if drain.check_haproxy:
        default(drain, "haproxy_stats_port", 3212)
        problems.between("haproxy_stats_port", drain.haproxy_stats_port, 1, 65535)


def _complete_call(call: api.HttpCall, problems: Problems) -> None:
    call.method = call.method.upper() or "GET"
    problems.require(re.fullmatch("[A-Z]{1,20}", call.method), "method", "is not an HTTP method")
    problems.require(
        success_codes(call.success_codes), "success_codes", "must be such as 200-299,404"
    )
    try:
        url = filled(call.url_format, _SAMPLE)
    except KeyError as error:
        problems.add(
            "url_format", f"has the unknown placeholder {error}{suggestion(error.args[0], _SAMPLE)}"
        )
        return
    is_plain = re.fullmatch("[!-~]{1,2048}", url)
    problems.require(
        is_plain and is_http_url(url), "url_format", "must be an http or https URL, in ASCII"
    )


def _complete_haproxy(haproxy: api.HaproxyDrain, app: str, problems: Problems) -> None:
    haproxy.backend = haproxy.backend or app
    problems.name("backend", haproxy.backend)
    problems.text("server_file", haproxy.server_file, 1024)
    is_absolute = haproxy.server_file.startswith("/")
    problems.require(
        is_absolute or not haproxy.server_file, "server_file", "must be an absolute path"
    )
    problems.require(0 < len(haproxy.sockets) <= 64, "sockets", "must list from 1 to 64")
    for index, socket in enumerate(haproxy.sockets):
        problems.text(f"sockets[{index}]", socket, 300)
        try:
            if not socket.startswith("/"):
                split_address(socket)
        except ValueError:
            problems.add(f"sockets[{index}]", "must be an absolute path, or HOST:PORT")
