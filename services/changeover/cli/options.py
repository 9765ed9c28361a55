"""Options that several commands share."""

import os
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import click

from changeover.cli.shared_options import CONFIG, CONNECTION, VERBOSE, HasSharedOptions
from changeover.client import Client, Tls
from changeover.internal.v1.config_pb2 import Config
from changeover.runtime.config.loading import read_config
from changeover.specs.units import SECOND, parse_duration
from changeover.specs.validation import MAX_DURATION

F = TypeVar("F", bound=Callable[..., Any])

FILE = click.Path(dir_okay=False, path_type=Path)
COUNT = click.IntRange(0, 10**6)


class _Duration(click.ParamType[int]):
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            length = parse_duration(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)
        if length > MAX_DURATION:
            self.fail("must be at most ten years", param, ctx)
        return length


DURATION = _Duration()


def parse_time(text: str, option: str) -> int:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = None
    if moment is None or moment.tzinfo is None:
        expected = "expected a time with its zone, such as 2030-01-31T02:00Z"
        raise click.BadParameter(expected, param_hint=option)
    return int(moment.timestamp()) * SECOND


class Group(HasSharedOptions, click.Group):
    """A command that has others under it."""

    shared_options = (*CONNECTION, VERBOSE)


class LocalCommand(HasSharedOptions):
    """A command that calls no service."""

    shared_options = (VERBOSE,)


class ConfiguredCommand(HasSharedOptions):
    """A command that calls no service, but reads the deployment's config."""

    shared_options = (VERBOSE, CONFIG)


class RemoteCommand(HasSharedOptions):
    """A command that calls the services."""

    shared_options = (*CONNECTION, VERBOSE)


def shared(name: str) -> Any:
    return click.get_current_context().meta.get(name)


def config_file() -> Path | None:
    named = shared("config") or os.environ.get("CHANGEOVER_CONFIG")
    return Path(named) if named else None


def written_config() -> Config:
    """With no defaults filled in yet."""
    return read_config(config_file())


def client_tls() -> Tls:
    return Tls(*(str(shared(f"tls_{part}_file") or "") for part in ("ca", "certificate", "key")))


def connect() -> Client:
    tls = client_tls()
    client = Client.from_environment(shared("address"), shared("config"), shared("token_file"), tls)
    return click.get_current_context().with_resource(client)


def json_option(command: F) -> F:
    return click.option("--json", "as_json", is_flag=True, help="Print JSON.")(command)


def timeout_option(command: F) -> F:
    def in_seconds(_: click.Context, __: click.Parameter, length: int | None) -> float | None:
        return None if length is None else length / SECOND

    return click.option(
        "--timeout",
        type=DURATION,
        callback=in_seconds,
        help="Wait, but only this long. It ends the waiting, not the work.",
    )(command)


def wait_options(command: F) -> F:
    wait = click.option("--wait", is_flag=True, help="Show progress until it is done.")
    return wait(timeout_option(json_option(command)))


def secrets_option(command: F) -> F:
    text = "Show the values of variables and other secrets, if your token may."
    return click.option("--show-secrets", is_flag=True, help=text)(command)


def since_option(command: F) -> F:
    def as_time(_: click.Context, __: click.Parameter, text: str | None) -> int:
        if text is None:
            return 0
        try:
            return max(time.time_ns() - parse_duration(text), 1)
        except ValueError:
            return parse_time(text, "--since")

    text = "Only from then on: 2030-01-31T02:00Z, or 2h ago as 2h."
    return click.option("--since", metavar="TIME", callback=as_time, help=text)(command)
