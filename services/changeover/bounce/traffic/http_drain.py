"""Drain methods that switch one task at a time over HTTP, on the wire as PaaSTA's do."""

import re
from typing import NamedTuple, Protocol
from urllib.parse import quote, urlsplit

import aiohttp
from yarl import URL

from changeover import api
from changeover.bounce.traffic.balancer import BalancerError
from changeover.runtime.clock import Clock
from changeover.runtime.fair_share import FairShare
from changeover.specs.addresses import join_address
from changeover.specs.traffic import filled, success_codes
from changeover.specs.units import SECOND, nanos

HACHECK_TIMEOUT = aiohttp.ClientTimeout(total=45, sock_connect=30, sock_read=10)
HTTP_TIMEOUT = aiohttp.ClientTimeout(total=15)
CONCURRENT_CALLS = 128  # Of which one app gets half at most.
_MAX_REPLY_BYTES = 32 * 2**20
_SPOOL = re.compile(r"Service .+? in (\S+) state(?: since ([0-9]{1,12}(?:\.[0-9]+)?))?")


class Reply(NamedTuple):
    status: int
    text: str


class Web:
    """Makes one app's HTTP calls, within its share of those that may be under way."""

    def __init__(self, session: aiohttp.ClientSession, slots: FairShare, app: str) -> None:
        self._session = session
        self._slots = slots
        self._app = app

    async def call(
        self,
        method: str,
        url: str,
        timeout: aiohttp.ClientTimeout,
        form: dict[str, str] | None = None,
    ) -> Reply:
        try:
            target = URL(url, encoded=True)
            async with (
                self._slots.slot(self._app),
                self._session.request(
                    method, target, data=form, timeout=timeout, allow_redirects=False
                ) as response,
            ):
                body = bytearray()
                while len(body) < _MAX_REPLY_BYTES and (piece := await response.content.readany()):
                    body += piece
                return Reply(response.status, body.decode(errors="replace"))
        except (TimeoutError, aiohttp.ClientError, OSError, ValueError) as error:
            trouble = (
                "did not answer in time"
                if isinstance(error, TimeoutError)
                else "could not be reached"
            )
            raise BalancerError(f"{urlsplit(url).hostname} {trouble}") from None


class Switch(Protocol):
    """Each may raise BalancerError."""

    async def drain(self, task: api.Task) -> None: ...

    async def undrain(self, task: api.Task) -> None: ...

    async def is_draining(self, task: api.Task) -> bool: ...

    async def is_safe_to_kill(self, task: api.Task, drained_at: int) -> bool: ...


def registrations_of(spec: api.AppSpec) -> list[str]:
    return list(spec.drain.registrations or [spec.name])


class Hacheck:
    """Marks a task down in the hacheck on its host."""

    def __init__(self, spec: api.AppSpec, web: Web, clock: Clock) -> None:
        self._drain = spec.drain
        self._registrations = registrations_of(spec)
        self._web = web
        self._clock = clock

    async def drain(self, task: api.Task) -> None:
        expiration = (self._clock() + nanos(self._drain.hacheck.expiration)) / SECOND
        form = {"status": "down", "expiration": str(expiration), "reason": "Drained by changeover"}
        await self._post(task, form)

    async def undrain(self, task: api.Task) -> None:
        await self._post(task, {"status": "up"})

    async def is_draining(self, task: api.Task) -> bool:
        return all([await self._down_since(url) is not None for url in self._spools(task)])

    async def is_safe_to_kill(self, task: api.Task, drained_at: int) -> bool:
        times = [await self._down_since(url) for url in self._spools(task)]
        long_ago = self._clock() - nanos(self._drain.delay)
        return all(since is not None and (since or drained_at) < long_ago for since in times)

    def _spools(self, task: api.Task) -> list[str]:
        host = join_address(task.address, self._drain.hacheck.port)
        return [
            f"http://{host}/spool/{name}/{task.ports[0]}/status" for name in self._registrations
        ]

    async def _post(self, task: api.Task, form: dict[str, str]) -> None:
        for url in self._spools(task):
            reply = await self._web.call("POST", url, HACHECK_TIMEOUT, form)
            if reply.status >= 400:
                said = reply.text[:200].strip()
                raise BalancerError(f"hacheck answered with HTTP status {reply.status}: {said!r}")

    async def _down_since(self, url: str) -> int | None:
        """None if it is up, and 0 if hacheck does not say since when it has been down."""
        reply = await self._web.call("GET", url, HACHECK_TIMEOUT)
        if reply.status == 200:
            return None
        if not (spool := _SPOOL.match(reply.text[:1000])):
            raise BalancerError(f"hacheck answered with HTTP status {reply.status}, and no state")
        return None if spool[1] == "up" else int(float(spool[2] or 0) * SECOND)


class HttpCalls:
    """Makes the four calls that an app's settings name."""

    def __init__(self, spec: api.AppSpec, web: Web) -> None:
        self._calls = spec.drain.http
        self._web = web
        service, _, instance = spec.name.partition(".")
        namespaces = [name.partition(".")[2] or "main" for name in registrations_of(spec)]
        self._names = [
            {"service": service, "instance": instance or "main", "nerve_ns": namespace}
            for namespace in namespaces
        ]

    async def drain(self, task: api.Task) -> None:
        await self._command(self._calls.drain, task)

    async def undrain(self, task: api.Task) -> None:
        await self._command(self._calls.stop_draining, task)

    async def is_draining(self, task: api.Task) -> bool:
        return not await self._unlisted_statuses(self._calls.is_draining, task)

    async def is_safe_to_kill(self, task: api.Task, drained_at: int) -> bool:
        return not await self._unlisted_statuses(self._calls.is_safe_to_kill, task)

    async def _command(self, call: api.HttpCall, task: api.Task) -> None:
        if statuses := await self._unlisted_statuses(call, task):
            raise BalancerError(f"its {call.method} was answered with HTTP status {min(statuses)}")

    async def _unlisted_statuses(self, call: api.HttpCall, task: api.Task) -> set[int]:
        host, _, port = join_address(task.address, task.ports[0]).rpartition(":")
        urls = dict.fromkeys(
            filled(
                call.url_format,
                {"host": host, "port": port} | {k: quote(v, safe="") for k, v in names.items()},
            )
            for names in self._names
        )
        statuses = {(await self._web.call(call.method, url, HTTP_TIMEOUT)).status for url in urls}
        return statuses - success_codes(call.success_codes)
