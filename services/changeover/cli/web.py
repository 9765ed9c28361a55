"""The command that serves the web page."""

import asyncio
import contextlib
import signal
import ssl
from pathlib import Path

import click

from changeover.cli.options import (
    FILE,
    RemoteCommand,
    client_tls,
    config_file,
    shared,
    written_config,
)
from changeover.cli.output import say
from changeover.client.location import find_services
from changeover.internal.v1.config_pb2 import TlsConfig
from changeover.runtime.config.tls import check_loopback, https_context
from changeover.runtime.wire import DEFAULT_PORT
from changeover.specs.addresses import is_host
from changeover.web.listener import PORT_OFFSET, listen

_USUAL_ADDRESS = f"127.0.0.1:{DEFAULT_PORT + PORT_OFFSET}"


@click.command(cls=RemoteCommand)
@click.option(
    "--listen",
    "wanted",
    metavar="HOST:PORT",
    help=f"Where to serve it [{_USUAL_ADDRESS}, or a free port].",
)
@click.option(
    "--host-name", "names", metavar="NAME", multiple=True, help="A name that browsers reach it by."
)
@click.option("--https-certificate-file", type=FILE, help="The page's own [the config's].")
@click.option("--https-key-file", type=FILE, help="Its key.")
@click.option("--allow-plaintext", is_flag=True, help="Listen beyond loopback even with no TLS.")
def web(
    wanted: str | None,
    names: tuple[str, ...],
    https_certificate_file: Path | None,
    https_key_file: Path | None,
    allow_plaintext: bool,
) -> None:
    """Serve the web page for a deployment. Each viewer signs in with a token."""
    from changeover.web.server import serve  # Slow to import, and of no use to other commands.

    address = wanted or _USUAL_ADDRESS
    _check(address, names)
    config = written_config()
    addresses, tls = find_services(
        shared("address"), config if config_file() else None, client_tls()
    )
    https = _https(config.tls, https_certificate_file, https_key_file)
    if not (https or allow_plaintext):
        check_loopback(address)
    if tls:
        tls.channel_credentials()  # A bad file is reported before we say that all is well.
    listener = listen(address, https, names, or_any_port=not wanted)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        say(f"the page is at {listener.url}")
        asyncio.run(serve(listener, addresses, tls))


def _check(address: str, names: tuple[str, ...]) -> None:
    host, _, port = address.rpartition(":")
    if not (is_host(host.strip("[]")) and port.isascii() and port.isdigit() and int(port) < 2**16):
        raise click.BadParameter("expected HOST:PORT", param_hint="--listen")
    if not all(is_host(name.strip("[]")) for name in names):
        raise click.BadParameter("expected a name, with no port", param_hint="--host-name")


def _https(tls: TlsConfig, certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if bool(certificate) != bool(key):
        raise click.UsageError("--https-certificate-file and --https-key-file go together")
    if certificate:
        tls.certificate_file, tls.key_file = str(certificate), str(key)
    return https_context(tls) if tls.certificate_file else None


COMMANDS = [web]
