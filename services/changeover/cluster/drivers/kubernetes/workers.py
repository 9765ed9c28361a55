"""A few workers that take named things one step on, never the same thing twice at once."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable

from changeover.cluster.drivers.kubernetes.api_client import ApiError
from changeover.runtime.environment import Environment
from changeover.runtime.work_queue import WorkQueue
from changeover.specs.units import SECOND

_FIRST_RETRY = SECOND // 10
_LONGEST_RETRY = 5 * SECOND


class Workers:
    def __init__(
        self, env: Environment, count: int, step: Callable[[str], Awaitable[None]]
    ) -> None:
        """A step that raises ApiError is tried again, after a wait that grows."""
        self.queue = WorkQueue(env.clock)
        self._log = env.log
        self._count = count
        self._step = step
        self._queue = asyncio.Queue[str]()
        self._taken: dict[str, bool] = {}  # Queued or under way; and whether it must run again.
        self._failures = Counter[str]()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for _ in range(self._count):
                group.create_task(self._work())
            while True:
                for name in await self.queue.due():
                    if name not in self._taken:
                        self._queue.put_nowait(name)
                    self._taken[name] = True

    async def _work(self) -> None:
        while True:
            name = await self._queue.get()
            self._taken[name] = False
            try:
                await self._step(name)
                del self._failures[name]
            except ApiError as error:
                self._retry(name, error)
            if self._taken.pop(name):
                self.queue.soon(name)

    def _retry(self, name: str, error: ApiError) -> None:
        wait = _FIRST_RETRY * 2 ** min(self._failures[name], 10)
        self._failures[name] += 1
        if self._failures[name].bit_count() == 1:  # Ever less often.
            self._log.warning("a call to Kubernetes failed", about=name, reason=str(error))
        self.queue.after(name, min(wait, _LONGEST_RETRY))
