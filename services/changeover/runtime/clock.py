"""The time, as services see it."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from changeover.specs.units import SECOND

# Nanoseconds since the epoch. Waiting is done on the event loop, so a loop that runs on virtual
# time, with a clock that reads it, runs a whole service on virtual time.
Clock = Callable[[], int]

system_clock: Clock = time.time_ns


async def wait_for_event(event: asyncio.Event, longest: int | None) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None if longest is None else longest / SECOND):
            await event.wait()
