"""Commands that start and stop the services on this machine."""

import importlib
from importlib import resources
from pathlib import Path

import click

from changeover.cli import supervisor
from changeover.cli.options import (
    ConfiguredCommand,
    LocalCommand,
    json_option,
    shared,
    written_config,
)
from changeover.cli.output import say, say_json
from changeover.internal.v1.config_pb2 import ClusterConfig
from changeover.runtime.config.home import Home, read_token
from changeover.runtime.config.loading import complete_config, replicas_of
from changeover.runtime.wire import DEFAULT_PORT, SERVICES
from changeover.specs.text import counted, enum_words
from changeover.specs.validation import Problems

_DRIVERS = {
    name: number for number, name in enum_words(ClusterConfig.Driver.DESCRIPTOR).items() if number
}


_allow_plaintext = click.option(
    "--allow-plaintext", is_flag=True, help="Listen beyond loopback even with no TLS."
)


@click.command(cls=ConfiguredCommand)
@click.option("--driver", type=click.Choice(list(_DRIVERS)), help="The cluster's driver [local].")
@click.option("--hosts", type=click.IntRange(1, 10**6), help="How many hosts it has [4].")
@click.option(
    "--port",
    type=click.IntRange(0, 65000),
    help=f"The first service's port [{DEFAULT_PORT}]; the others count up. 0 picks free ones.",
)
@_allow_plaintext
def up(driver: str | None, hosts: int | None, port: int | None, allow_plaintext: bool) -> None:
    """Run all the services in the foreground, restarting any that dies."""
    config = written_config()
    cluster = config.clusters[0] if config.clusters else config.clusters.add(driver="DRIVER_LOCAL")
    if driver:
        cluster.driver = ClusterConfig.Driver.ValueType(_DRIVERS[driver])
    if hosts:
        cluster.hosts = hosts
    supervisor.assign_ports(config, port)
    with Problems() as problems:
        complete_config(config, problems)
    supervisor.Supervisor(
        config, Home.from_environment(), bool(shared("verbose")), allow_plaintext
    ).run()


@click.command(cls=ConfiguredCommand)
@click.argument("name", type=click.Choice(SERVICES))
@click.option("--replica", type=click.IntRange(1), help="Which of its replicas, from 1.")
@_allow_plaintext
@click.option("--supervised", is_flag=True, hidden=True)
def serve(name: str, replica: int | None, allow_plaintext: bool, supervised: bool) -> None:
    """Run one service."""
    from changeover.runtime.serving import (
        server,  # Slow to import, and of no use to other commands.
    )

    config = written_config()
    complete_config(config, Problems())
    count = len(replicas_of(config, name))
    if (replica is None and count > 1) or (replica or 1) > count:
        raise click.UsageError(
            f"the config gives {name} {counted(count, 'replica')}; pick one with --replica"
        )
    server.serve(
        importlib.import_module(f"changeover.{name}.service").DEFINITION,
        replica or 1,
        config,
        Home.from_environment(),
        allow_plaintext=allow_plaintext,
        stop_with_stdin=supervised,
    )


@click.command(cls=LocalCommand)
@json_option
def down(as_json: bool) -> None:
    """Stop the services and the local tasks. Apps and volumes are kept for the next `up`."""
    services, tasks = supervisor.stop_everything(Home.from_environment())
    if as_json:
        say_json({"services": services, "tasks": tasks})
    else:
        say(f"stopped {counted(services, 'service')} and {counted(tasks, 'task')}")


@click.command(cls=ConfiguredCommand)
@json_option
def token(as_json: bool) -> None:
    """Print the admin's bearer token, for grpcurl."""
    found = read_token(Path(written_config().token_file or Home.from_environment().token_file))
    if as_json:
        say_json({"token": found})
    else:
        say(found)


@click.command(cls=LocalCommand)
def protoset() -> None:
    """Print the path of the API's descriptor set, which has its comments, for grpcurl."""
    say(str(resources.files("changeover.v1") / "api.protoset"))
