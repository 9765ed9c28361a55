"""A limit on concurrent work that no one user of it can exhaust."""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import AsyncIterator


class FairShare:
    """Hands out slots, and to each user only while more are free than it already holds.

    So one user gets at most half of them, a second half of the rest, and so on. When they are
    short, a slot that comes free goes to the waiting user that holds the fewest.
    """

    def __init__(self, slots: int) -> None:
        self._free = slots
        self._held: Counter[str] = Counter()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    @contextlib.asynccontextmanager
    async def slot(self, user: str) -> AsyncIterator[None]:
        granted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(user, deque()).append(granted)
        self._hand_out()
        try:
            await granted
            yield
        finally:
            if not granted.cancelled():
                self._free += 1
                self._held[user] -= 1
                if not self._held[user]:
                    del self._held[user]
                self._hand_out()

    def _hand_out(self) -> None:
        while self._waiting and self._free:
            user = min(self._waiting, key=self._held.__getitem__)
            if self._held[user] >= self._free:
                return
            queue = self._waiting.pop(user)
            granted = queue.popleft()
            if queue:
                self._waiting[user] = queue  # Behind the others that hold as many.
            if not granted.cancelled():
                granted.set_result(None)
                self._free -= 1
                self._held[user] += 1
