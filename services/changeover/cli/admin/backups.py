"""Commands that copy the services' stores to a file and back. They call no service."""

import asyncio
from collections import Counter
from pathlib import Path

import click

from changeover.backup import archive as backups
from changeover.cli.options import FILE, ConfiguredCommand, json_option, written_config
from changeover.cli.output import say, say_json
from changeover.internal.v1.config_pb2 import Config
from changeover.runtime.clock import system_clock
from changeover.runtime.config.home import Home
from changeover.runtime.config.loading import complete_config, read_config
from changeover.runtime.wire import SERVICES
from changeover.specs.units import format_time, nanos
from changeover.specs.validation import Problems


def _config() -> Config:
    """Failing any other, that of the last `up`, which may have kept its state elsewhere."""
    config, last = written_config(), Home.from_environment().up_config_file
    if not config.ByteSize() and last.exists():
        config = read_config(last)
    complete_config(config, Problems())
    return config


@click.command(cls=ConfiguredCommand)
@click.argument("file", type=FILE)
@json_option
def backup(file: Path, as_json: bool) -> None:
    """Copy every service's state to a file, while they run. It holds the apps' secrets."""
    taken = backups.take_backup(_config(), Home.from_environment(), system_clock())
    backups.write_backup(taken, file)
    counts = Counter(record.service for record in taken.records)
    if as_json:
        say_json({name: counts[name] for name in SERVICES})
    else:
        say(f"{file} holds records of {', '.join(f'{n} ({counts[n]})' for n in SERVICES)}")


@click.command(cls=ConfiguredCommand)
@click.argument("file", type=FILE)
@click.option(
    "--service",
    "services",
    type=click.Choice(SERVICES),
    multiple=True,
    help="Only this one's, and keep the others' as it is. May be repeated.",
)
@json_option
def restore(file: Path, services: tuple[str, ...], as_json: bool) -> None:
    """Put the state in a backup in place, with removals frozen. Stop the services first."""
    found = backups.read_backup(file)
    held = {record.service for record in found.records}
    if missing := [name for name in services if name not in held]:
        raise click.UsageError(f"{file} holds nothing of the {missing[0]} service")
    chosen = [name for name in SERVICES if name in (services or held)]
    asyncio.run(backups.restore(found, chosen, _config(), Home.from_environment(), system_clock()))
    when = format_time(nanos(found.time))
    if as_json:
        say_json({"services": chosen, "time": when})
    else:
        say(f"restored {', '.join(chosen)} to {when}, with removals frozen")
        say("start the services, apply your current app files, then `changeover unfreeze`")
