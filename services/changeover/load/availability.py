"""Follows the cluster's record, to see how few tasks any of some apps has in service."""

import contextlib
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from changeover import api
from changeover.client import Client
from changeover.fastcore import TaskFacts


class Headcount:
    def __init__(self, apps: Iterable[str]) -> None:
        self._serving: dict[str, set[str]] = {app: set() for app in apps}

    def take(self, tasks: Iterable[TaskFacts]) -> int:
        """Changes that were made together. Returns the fewest in service among the apps."""
        healthy = api.Task.HEALTH_HEALTHY
        for task in tasks:
            if task.app not in self._serving:
                continue
            if task.health == healthy and not task.is_withdrawn:
                self._serving[task.app].add(task.id)
            else:
                self._serving[task.app].discard(task.id)
        return min(map(len, self._serving.values()))


class AvailabilityWatch:
    """A block's worth of watching. A watch that is cut off is an error, since it leaves a gap."""

    lowest: int

    def __init__(self, client: Client, apps: Iterable[str]) -> None:
        self._updates = client.cluster.WatchCluster(api.WatchClusterRequest(encoded_tasks=True))
        self._headcount = Headcount(apps)
        self._over = threading.Event()
        self._pool = ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        self.lowest = self._next_count()
        self._following = self._pool.submit(self._follow)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._over.set()
        self._pool.shutdown()
        if kind is None:
            self._following.result()

    def _follow(self) -> None:
        with contextlib.closing(self._updates):  # type: ignore[type-var]
            # The last look begins after the block has ended, so nothing within it is missed.
            is_last = False
            while not is_last:
                is_last = self._over.is_set()
                self.lowest = min(self.lowest, self._next_count())

    def _next_count(self) -> int:
        while True:
            part = next(self._updates)
            count = self._headcount.take(map(TaskFacts, part.encoded_tasks))
            if not part.more:
                return count
