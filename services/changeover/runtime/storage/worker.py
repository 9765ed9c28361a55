"""A thread for blocking calls."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Worker:
    """Unlike an executor's thread, it cannot keep the process alive when a database hangs."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], bool]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    async def run(self, function: Callable[..., T], *arguments: object) -> T:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[T] = loop.create_future()

        def deliver(setter: Callable[[Any], None], outcome: object) -> None:
            if not future.cancelled():
                setter(outcome)

        def job() -> bool:
            setter: Callable[[Any], None]
            try:
                setter, outcome = future.set_result, function(*arguments)
            except Exception as error:
                setter, outcome = future.set_exception, error  # type: ignore[assignment]
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(deliver, setter, outcome)
            return True

        self._jobs.put(job)
        return await future

    def finish(self, last_job: Callable[[], None], patience: float | None) -> None:
        def job() -> bool:
            last_job()
            return False

        self._jobs.put(job)
        self._thread.join(patience)

    def _work(self) -> None:
        while self._jobs.get()():
            pass
