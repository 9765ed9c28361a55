"""Ports for tests that run side by side."""

import contextlib
import socket

# Above the ports that Linux hands to outgoing connections, and the local driver's.
_BLOCKS = range(61_000, 65_500, 50)


def claim_ports(held):
    """A range of ports. Listening on the one before it, until `held` closes, keeps others off."""
    for first in _BLOCKS:
        with contextlib.suppress(OSError):
            held.enter_context(socket.create_server(("127.0.0.1", first)))
            return range(first + 1, first + _BLOCKS.step)
    raise SystemExit("there is no block of ports left")
