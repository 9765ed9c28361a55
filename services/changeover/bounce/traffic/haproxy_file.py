"""Keeps an app's servers in a file of HAProxy's configuration, so that a reload finds them.

The file is its owner's. Only the lines under a marker that the owner has put there are changed, so
an app's settings cannot be used to write to any other file.
"""

import contextlib
import fcntl
import os
import re
import stat
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from changeover.bounce.traffic.balancer import BalancerError

_MAX_BYTES = 64 * 2**20
_SECTION = re.compile(
    r"\s*(backend|listen|frontend|defaults|global|peers|resolvers|ring|userlist|cache)\b(?![-.])"
    r"\s*\"?([^\s#\"]*)"
)

Servers = Mapping[str, str]  # By name, the rest of each one's line.


def server_names(app: str) -> re.Pattern[str]:
    """A server is named after its task."""
    return re.compile(rf"{re.escape(app)}\.[0-9a-f]{{12}}")


class _Parts(NamedTuple):
    before: list[str]  # The marker is the last of these.
    servers: dict[str, str]
    after: list[str]


class ServerFile:
    """One app's part of the file. Its methods block, and raise BalancerError."""

    def __init__(self, path: str, app: str, backend: str) -> None:
        self._path = path
        self._backend = backend
        self._marker = f"# changeover: servers of {app}"
        self._server = re.compile(rf"\s*server ({server_names(app).pattern}) (.*?)\s*")

    def read(self) -> dict[str, str]:
        with self._explained() as path:
            return self._parse(path).servers

    def check(self) -> None:
        with self._explained() as path:
            self._parse(path)
            if not os.access(path.parent, os.W_OK):
                raise BalancerError("changeover cannot write to its folder")

    def write(self, servers: Servers) -> None:
        # Other apps may have their part of the same file.
        with self._explained() as path, _locked(path.parent) as folder:
            before, _, after = self._parse(path)
            indent = before[-1].partition("#")[0]
            ending = "\r" if before[-1].endswith("\r") else ""
            ours = [f"{indent}server {name} {servers[name]}{ending}" for name in sorted(servers)]
            _replace(path, "\n".join([*before, *ours, *(after or [""])]).encode("latin-1"))
            os.fsync(folder)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[Path]:
        try:
            yield Path(os.path.realpath(self._path))
        except OSError as error:
            raise BalancerError(f"{self._path}: {(error.strerror or '').lower()}") from None
        except BalancerError as error:
            raise BalancerError(f"{self._path}: {error}") from None

    def _parse(self, path: Path) -> _Parts:
        found = path.stat()
        if not stat.S_ISREG(found.st_mode) or found.st_size > _MAX_BYTES:
            raise BalancerError("it is not a configuration file")
        lines = path.read_bytes().decode("latin-1").split("\n")  # Which keeps every byte as it is.
        is_in_backend = False
        for number, line in enumerate(lines, 1):
            if section := _SECTION.match(line):
                is_in_backend = section[1] in ("backend", "listen") and section[2] == self._backend
            elif is_in_backend and line.split() == self._marker.split():
                servers, end = {}, number
                while end < len(lines) and (server := self._server.fullmatch(lines[end])):
                    servers[server[1]], end = server[2], end + 1
                return _Parts(lines[:number], servers, lines[end:])
        raise BalancerError(f"it needs the line `{self._marker}` in `backend {self._backend}`")


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)


def _replace(path: Path, data: bytes) -> None:
    """In one step, as HAProxy may read it at any moment. HAProxy skips a hidden file."""
    before = path.stat()
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            for owner, group in ((-1, before.st_gid), (before.st_uid, -1)):
                with contextlib.suppress(PermissionError):
                    os.fchown(descriptor, owner, group)
            os.fchmod(descriptor, stat.S_IMODE(before.st_mode))
            os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
