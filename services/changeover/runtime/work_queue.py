"""The queue that wakes each loop: names that need attention, now or at a time."""

import asyncio
import itertools
from collections.abc import Iterable, Iterator

from sortedcontainers import SortedList

from changeover.runtime.clock import Clock, wait_for_event
from changeover.specs.units import MILLISECOND

_SWEPT_PER_STEP = 50


class WorkQueue:
    """Holds each name once, at the earliest time that was asked for."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._ready: dict[str, None] = {}
        self._sweep: Iterator[str] = iter(())
        self._times: dict[str, int] = {}
        self._queue: SortedList[tuple[int, str]] = SortedList()
        self._changed = asyncio.Event()

    def soon(self, name: str) -> None:
        self._ready[name] = None
        self._changed.set()

    def sweep(self, names: Iterable[str]) -> None:
        """Everything, a few at a time, so that news does not wait behind it. Ends any other."""
        self._sweep = iter(list(names))
        self._sweep_on()
        self._changed.set()

    def _sweep_on(self) -> None:
        self._ready.update(dict.fromkeys(itertools.islice(self._sweep, _SWEPT_PER_STEP)))

    def at(self, name: str, when: int) -> None:
        if name in self._times and self._times[name] <= when:
            return
        self.cancel(name)
        self._times[name] = when
        self._queue.add((when, name))
        self._changed.set()

    def after(self, name: str, delay: int) -> None:
        self.at(name, self._clock() + delay)

    def cancel(self, name: str) -> None:
        if name in self._times:
            self._queue.remove((self._times.pop(name), name))

    def take(self, names: Iterable[str]) -> None:
        """Out of their turn, for a caller that sees to them now. Their later times stand."""
        for name in names:
            self._ready.pop(name, None)

    def is_ready(self, name: str) -> bool:
        return name in self._ready

    def time_of(self, name: str) -> int | None:
        return self._times.get(name)

    async def due(self, most: int | None = None) -> list[str]:
        """Wait until something is due, then take what is. Any beyond `most` go first next time."""
        await asyncio.sleep(0)  # A caller that is never idle must not starve the others.
        while True:
            now = self._clock()
            while self._queue and self._queue[0][0] <= now:
                _, name = self._queue.pop(0)
                del self._times[name]
                self._ready[name] = None
            self._sweep_on()
            if self._ready:
                names = list(itertools.islice(self._ready, most))
                for name in names:
                    del self._ready[name]
                return names
            self._changed.clear()
            wait = max(self._queue[0][0] - now, MILLISECOND) if self._queue else None
            await wait_for_event(self._changed, wait)
