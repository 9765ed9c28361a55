"""Runs checks at their intervals, so that one app's slow ones never keep another's waiting."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Self

import aiohttp

from changeover import api
from changeover.cluster.drivers.checks import network
from changeover.cluster.drivers.checks.verdicts import Tally
from changeover.runtime import descriptors
from changeover.runtime.fair_share import FairShare
from changeover.specs.units import SECOND, format_duration, nanos

# A thousand probes begun at once would time each other out. So only this many are begun within
# that time, unless they finish: one that hangs soon gives up its place.
_BEGUN_AT_ONCE = 32
_BEGINNING_SECONDS = 0.05
_FEW_STARTING = 8

Probe = Callable[[], Awaitable[str]]  # Returns why it failed, or nothing.


class Prober:
    """Makes the probes of one cluster's tasks, while it is entered as a context manager."""

    def __init__(self) -> None:
        self._sockets = FairShare(descriptors.shares().probes)
        self._beginning = asyncio.Semaphore(_BEGUN_AT_ONCE)
        self._starting = 0  # Checks of starting tasks, between two probes.
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(force_close=True, limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),  # Each check has its own.
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    def over_network(self, task: api.Task, check: api.HealthCheck) -> Probe:
        return lambda: network.probe(self._http, task, check)

    async def follow(self, task: api.Task, tally: Tally, probe: Probe) -> AsyncIterator[None]:
        """Probe for ever, and yield each time that the tally has been brought up to date."""
        loop, interval = asyncio.get_running_loop(), nanos(tally.check.interval) / SECOND
        began = loop.time()

        def age() -> int:
            return int((loop.time() - began) * SECOND)

        while True:
            # By version, so that a release that hangs does not hide how the last one is doing.
            async with self._sockets.slot(f"{task.app}/{task.version}"), self._turn():
                await _make(probe, tally, age)
            yield
            if not tally.is_starting(age()):
                await asyncio.sleep(interval)
                continue
            self._starting += 1
            try:
                await asyncio.sleep(min(interval, self._eager_pause(tally.check, age() / SECOND)))
            finally:
                self._starting -= 1

    def _eager_pause(self, check: api.HealthCheck, age: float) -> float:
        """A starting task is found healthy within a small share of the time that it took."""
        is_cheap = not check.command and self._starting <= _FEW_STARTING
        return min(max(age / (100 if is_cheap else 20), 0.02), 1)

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        await self._beginning.acquire()
        with contextlib.ExitStack() as turn:
            turn.callback(self._beginning.release)
            timer = asyncio.get_running_loop().call_later(_BEGINNING_SECONDS, turn.close)
            turn.callback(timer.cancel)
            yield


async def _make(probe: Probe, tally: Tally, age: Callable[[], int]) -> None:
    timeout = nanos(tally.check.timeout)
    try:
        async with asyncio.timeout(timeout / SECOND):
            failure = await probe()
    except TimeoutError:
        failure = f"no answer within {format_duration(timeout)}"
    except (socket.gaierror, UnicodeError):
        tally.could_not_be_made("its host's name cannot be resolved")
        return
    except OSError as error:
        failure = os.strerror(error.errno).lower() if error.errno else str(error) or "no connection"
        if descriptors.is_shortage(error):
            tally.could_not_be_made(failure)
            return
    if failure:
        tally.failed(failure, age())
    else:
        tally.passed()
