"""A queue of names that each fall due the same time after they were put in."""

import asyncio
from collections import OrderedDict

from changeover.runtime.clock import Clock, wait_for_event
from changeover.specs.units import MILLISECOND


class Delays:
    """Unlike a WorkQueue it needs no sorting, which counts when every task passes through it."""

    def __init__(self, clock: Clock, length: int) -> None:
        self._clock = clock
        self._length = length
        self._due_at = OrderedDict[str, int]()
        self._filled = asyncio.Event()

    def __contains__(self, name: str) -> bool:
        return name in self._due_at

    def start(self, name: str) -> None:
        """One that is running already keeps its time."""
        if not self._due_at:
            self._filled.set()
        self._due_at.setdefault(name, self._clock() + self._length)

    def cancel(self, name: str) -> None:
        self._due_at.pop(name, None)

    async def due(self) -> list[str]:
        """Wait until something is due, then take everything that is."""
        await asyncio.sleep(0)
        while True:
            now, names = self._clock(), []
            while self._due_at and next(iter(self._due_at.values())) <= now:
                names.append(self._due_at.popitem(last=False)[0])
            if names:
                return names
            self._filled.clear()
            first = next(iter(self._due_at.values()), None)
            await wait_for_event(self._filled, first and max(first - now, MILLISECOND))
