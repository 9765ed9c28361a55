"""Measures how long a service goes without answering, because its one event loop is held up."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily

# The cpu of a whole tick counts toward a stall, so a busy service ticks faster.
_IDLE_TICK_SECONDS = 0.1
_BUSY_TICK_SECONDS = 0.01
_BUSY_SHARE = 0.1
_MINUTES_KEPT = 5


class Stalls:
    """The longest gaps between the ticks of a timer."""

    def __init__(self) -> None:
        # For each recent minute: how late a tick was, and the most cpu used between two.
        self._longest = deque([(0.0, 0.0)], _MINUTES_KEPT)

    async def run(self) -> None:
        tick, minute_ends_at = _IDLE_TICK_SECONDS, time.monotonic() + 60
        while True:
            due_at, used = time.monotonic() + tick, time.thread_time()
            await asyncio.sleep(tick)
            now, cpu = time.monotonic(), time.thread_time() - used
            latest, most = self._longest[-1]
            self._longest[-1] = max(latest, now - due_at), max(most, cpu)
            tick = _BUSY_TICK_SECONDS if cpu > _BUSY_SHARE * tick else _IDLE_TICK_SECONDS
            if now >= minute_ends_at:
                minute_ends_at = now + 60
                self._longest.append((0.0, 0.0))

    def collect(self) -> Iterator[GaugeMetricFamily]:
        late, cpu = map(max, zip(*list(self._longest), strict=True))
        yield GaugeMetricFamily(
            "changeover_longest_stall_seconds", "The longest wait for a turn, lately.", late
        )
        yield GaugeMetricFamily(
            "changeover_longest_stall_cpu_seconds", "The most cpu used in one stall, lately.", cpu
        )
