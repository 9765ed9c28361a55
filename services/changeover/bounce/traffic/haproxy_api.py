"""Reads and changes one backend of one HAProxy, through a stats socket or the master socket."""

import asyncio
import contextlib
import csv
import ipaddress
import os
import re
import socket
from collections import Counter
from collections.abc import Sequence

from changeover.bounce.traffic.balancer import BalancerError
from changeover.specs.addresses import split_address
from changeover.specs.text import suggestion
from changeover.specs.traffic import HAPROXY_WORD
from changeover.specs.units import SECOND

_TIMEOUT_SECONDS = 5
_MAX_REPLY_BYTES = 64 * 2**20
_RELOAD_PAUSES_SECONDS = (0.05, 0.2)  # A socket does not answer for a moment during a reload.
_BACKENDS_AND_SERVERS = "6"
_COLUMNS = {"svname", "status", "check_status", "scur", "qcur", "sid"}
_WORKER = re.compile(r"^([0-9]+)\s+worker\s", re.MULTILINE)

Row = dict[str, str]


class NoSuchBackendError(BalancerError):
    """HAProxy answers, but its configuration lacks the backend."""


class _NoAnswerError(BalancerError):
    pass


def parse_stats(text: str) -> list[Row]:
    if not text.startswith("# pxname,"):
        raise BalancerError("it sent no statistics")
    try:
        return list(csv.DictReader(text.removeprefix("# ").splitlines(), restval=""))
    except csv.Error:
        raise BalancerError("its statistics cannot be read") from None


def connections_of(server: Row) -> int:
    try:
        return int(server["scur"] or 0) + int(server["qcur"] or 0)
    except ValueError:
        raise BalancerError("its statistics cannot be read") from None


def requests_and_errors_of(server: Row) -> tuple[int, int]:
    """Those that have ended. An error is a 5xx, a failed connection, or a response that broke."""

    def total(*columns: str) -> int:
        return sum(int(server.get(column) or 0) for column in columns)

    try:
        unanswered = total("econ", "eresp")
        if not server.get("hrsp_5xx"):  # In TCP mode there are only connections.
            return total("stot"), unanswered
        answered = total("hrsp_2xx", "hrsp_3xx", "hrsp_4xx", "hrsp_5xx", "hrsp_other")
        return answered + unanswered, total("hrsp_5xx") + unanswered
    except ValueError:
        raise BalancerError("its statistics cannot be read") from None


async def resolve(host: str) -> str:
    """HAProxy knows a server only by its IP address."""
    with contextlib.suppress(ValueError):  # So as not to queue behind someone's slow look-ups.
        return str(ipaddress.ip_address(host))
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise BalancerError(f"{host} cannot be resolved") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


class Backend:
    """Call `servers` first: it finds out which process the other calls are for."""

    def __init__(self, address: str, name: str) -> None:
        self.address = address
        self.algorithm = ""
        self._name = name
        self._worker: list[str] = []  # Through a master, the prefix that names the current one.
        self._old_workers: list[str] = []

    @property
    def sees_old_workers(self) -> bool:
        return bool(self._worker)

    async def servers(self) -> dict[str, Row]:
        for pause in _RELOAD_PAUSES_SECONDS:
            with contextlib.suppress(_NoAnswerError):
                return await self._servers_now()
            await asyncio.sleep(pause)
        return await self._servers_now()

    async def connections_in_old_workers(self) -> Counter[str]:
        """After a reload, the process before finishes the requests that it had."""
        counts = Counter[str]()
        for worker in self._old_workers:
            with contextlib.suppress(NoSuchBackendError):
                servers = await self._servers_in([worker])
                counts.update({name: connections_of(row) for name, row in servers.items()})
        return counts

    async def uptime(self) -> int:
        found = re.search(r"^Uptime_sec: ([0-9]{1,12})$", await self._ask("show info"), re.M)
        if not found:
            raise BalancerError("it did not say how long it has been up")
        return int(found[1]) * SECOND

    async def process_id(self) -> str:
        found = re.search(r"^Pid: ([0-9]{1,12})$", await self._ask("show info"), re.M)
        if not found:
            raise BalancerError("it did not say which process it is")
        return found[1]

    async def may_be_changed(self) -> bool:
        return (await self._ask("show cli level")).strip() not in ("user", "operator")

    async def add(self, server: str, settings: Sequence[str]) -> None:
        """It starts out in maintenance."""
        await self._tell("add server", server, *settings, says="New server")

    async def open(self, server: str, has_agent: bool) -> None:
        await self._tell("enable health", server)
        if has_agent:
            await self._tell("enable agent", server)
        await self._tell("set server", server, "state", "ready")

    async def drain(self, server: str) -> None:
        """Only clients that stick to it are still sent there."""
        await self._tell("set server", server, "state", "drain")

    async def close(self, server: str) -> None:
        """Nobody is. The connections that it has are left to finish."""
        await self._tell("set server", server, "state", "maint")

    async def remove(self, server: str) -> None:
        await self.close(server)
        await self._tell("del server", server, says="Server deleted")

    async def _servers_now(self) -> dict[str, Row]:
        self._worker, self._old_workers = [], []
        reply = await self._send("show", "stat", self._name, _BACKENDS_AND_SERVERS, "-1")
        if not reply.startswith("Unknown command"):
            return await self._servers_in([], reply)
        current, _, old = (await self._send("show", "proc")).partition("# old workers")
        if not (worker := _WORKER.search(current)):
            raise _NoAnswerError("it has no worker")
        self._worker = [f"@!{worker[1]}"]
        self._old_workers = [f"@!{pid}" for pid in _WORKER.findall(old)]
        return await self._servers_in(self._worker)

    async def _servers_in(self, worker: list[str], reply: str = "") -> dict[str, Row]:
        backends: dict[str, Row] = {}
        # Asked by name, HAProxy takes the first proxy of that name, which may be a frontend.
        for proxy in (self._name, "-1"):
            if proxy == "-1" or not reply:
                reply = await self._send(
                    *worker, "show", "stat", proxy, _BACKENDS_AND_SERVERS, "-1"
                )
            if reply.startswith("No such proxy"):
                continue
            if not reply.strip() or reply.startswith("Can't find the target PID"):
                raise _NoAnswerError("it sent no statistics")
            rows = parse_stats(reply)
            if not reply.endswith("\n\n"):  # A server that is cut off must not be taken as gone.
                raise _NoAnswerError("its statistics were cut short")
            if rows and not rows[0].keys() >= _COLUMNS:
                raise BalancerError("its statistics cannot be read")
            backends = {row["pxname"]: row for row in rows if row["svname"] == "BACKEND"}
            if backend := backends.get(self._name):
                self.algorithm = backend.get("algo", "")
                ours = (row for row in rows if row["pxname"] == self._name and row is not backend)
                return {row["svname"]: row for row in ours}
        raise NoSuchBackendError(
            f"it has no backend {self._name}{suggestion(self._name, backends)}"
        )

    async def _ask(self, command: str, *words: str) -> str:
        return await self._send(*self._worker, *command.split(), *words)

    async def _tell(self, command: str, server: str, *words: str, says: str = "") -> None:
        reply = " ".join((await self._ask(command, f"{self._name}/{server}", *words)).split())
        if not (says in reply if says else reply == ""):
            raise BalancerError(f"`{command}` was refused: {reply[:200]}")

    async def _send(self, *words: str) -> str:
        if not all(map(HAPROXY_WORD.fullmatch, words)):
            raise BalancerError(f"{words!r} cannot be sent safely")
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                if self.address.startswith("/"):
                    reader, writer = await asyncio.open_unix_connection(self.address)
                else:
                    host, port = split_address(self.address)
                    reader, writer = await asyncio.open_connection(host.strip("[]"), port)
                with contextlib.closing(writer):
                    writer.write(f"{' '.join(words)}\n".encode())
                    writer.write_eof()  # A master waits for more until then.
                    reply = bytearray()
                    while len(reply) < _MAX_REPLY_BYTES and (piece := await reader.read(2**20)):
                        reply += piece
                    return reply.decode(errors="replace")
        except TimeoutError:
            raise BalancerError(f"no answer within {_TIMEOUT_SECONDS}s") from None
        except (OSError, UnicodeError) as error:
            number = getattr(error, "errno", None) or 0
            raise _NoAnswerError(
                os.strerror(number).lower() if number > 0 else str(error)
            ) from None
