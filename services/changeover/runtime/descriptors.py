"""Divides a process's file descriptors among their uses, so that no use can take them all."""

import contextlib
import errno
import os
import resource
from typing import NamedTuple

# What this process was given, and so what the programs that it starts should get.
INHERITED_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)[0]

_ENOUGH = (65_536, 10_240)  # macOS may refuse more than the second, whatever its hard limit says.
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.EADDRNOTAVAIL)


class Shares(NamedTuple):
    """The most of each that may be open. The rest is for the store, peers and files."""

    connections: int
    probes: int
    local_tasks: int


def raise_limit() -> None:
    """Many systems start a process at 1,024, and let it ask for more."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for enough in _ENOUGH:
        wanted = enough if hard == resource.RLIM_INFINITY else min(enough, hard)
        if limit() < wanted:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def limit() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _ENOUGH[0] if soft == resource.RLIM_INFINITY else soft


def shares() -> Shares:
    return Shares(connections=limit() * 5 // 8, probes=limit() // 8, local_tasks=limit() // 16)


def are_half_used() -> bool:
    """A new descriptor gets the lowest free number, so there is no need to count them."""
    try:
        lowest_free = os.open(os.devnull, os.O_RDONLY)
    except OSError:
        return True
    os.close(lowest_free)
    return lowest_free >= limit() // 2


def is_shortage(error: OSError) -> bool:
    """The error says something about this machine, and nothing about what was asked of it."""
    return error.errno in _SHORTAGES
