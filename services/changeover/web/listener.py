"""Where the page listens, and under which names. `up` imports this, so it must stay light."""

import socket
import ssl
from collections.abc import Iterable
from dataclasses import dataclass

from changeover.runtime.config.home import SetupError
from changeover.runtime.wire import SERVICES

PORT_OFFSET = len(SERVICES)
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
_EVERY_ADDRESS = ("0.0.0.0", "[::]")


@dataclass(frozen=True)
class Listener:
    """An open socket, and how browsers are to reach it."""

    socket: socket.socket
    tls: ssl.SSLContext | None
    names: tuple[str, ...]  # What a request's Host may be, less its port. The usual one is first.

    @property
    def port(self) -> int:
        return int(self.socket.getsockname()[1])

    @property
    def url(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.names[0]}:{self.port}/"


def listen(
    address: str,
    tls: ssl.SSLContext | None = None,
    names: Iterable[str] = (),
    *,
    or_any_port: bool = False,
) -> Listener:
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        opened = socket.create_server((host.strip("[]"), int(port)), family=family)
    except (OSError, OverflowError) as error:
        if or_any_port:
            return listen(f"{host}:0", tls, names)
        raise SetupError(f"cannot listen on {address}: {error}") from None
    known = (name.lower() for name in (*names, host, *_LOOPBACK_NAMES))
    return Listener(opened, tls, tuple(name for name in known if name not in _EVERY_ADDRESS))
