"""Finds and kills the processes that a task has left behind, wherever they have gone.

A task's processes carry a number of its own as their limit on file locks, which Linux has not
enforced since 2.4. Unlike a process group, a parent, a variable or an open file, it is inherited
through whatever a daemon does to detach itself, and setting or reading it needs no privilege.
"""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import psutil

from changeover.cluster.drivers.local.shim import mark_of
from changeover.runtime.descriptors import is_shortage

_LEAST_PAUSE_SECONDS = 0.01
_PAUSE_PER_SCAN = 10  # So that scanning never takes more than a tenth of the time.


@dataclass(frozen=True)
class _Search:
    marks: range
    task_id: str
    finished: asyncio.Future[None]


class Sweeper:
    """Serves any number of searches with one scan of the machine's processes, on one thread."""

    def __init__(self) -> None:
        self._searches: list[_Search] = []
        self._asked = asyncio.Event()

    async def kill_all(self, marks: range, task_id: str = "") -> None:
        """Until none is left that has one of the marks, or this CHANGEOVER_TASK_ID."""
        finished = asyncio.get_running_loop().create_future()
        self._searches.append(_Search(marks, task_id, finished))
        self._asked.set()
        await finished

    async def run(self) -> None:
        while True:
            await self._asked.wait()
            searches, self._searches = self._searches, []
            began = time.monotonic()
            unfinished = await asyncio.to_thread(_sweep, searches)
            for search in searches:
                if search in unfinished:
                    self._searches.append(search)
                elif not search.finished.cancelled():
                    search.finished.set_result(None)
            if not self._searches:
                self._asked.clear()
            spent = time.monotonic() - began
            await asyncio.sleep(min(max(spent * _PAUSE_PER_SCAN, _LEAST_PAUSE_SECONDS), 1))


def _sweep(searches: Sequence[_Search]) -> set[_Search]:
    """Returns those that found something, and so must look again."""
    unfinished = set()
    try:
        for pid, wanted_by in _matches(searches):
            with contextlib.suppress(psutil.Error, ProcessLookupError, PermissionError):
                is_zombie = psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
                os.kill(pid, signal.SIGKILL)  # A zombie's other threads may still be running.
                if not is_zombie:
                    unfinished.update(wanted_by)
    except OSError as error:
        if not is_shortage(error):
            raise
        return set(searches)
    return unfinished


def _matches(searches: Sequence[_Search]) -> Iterator[tuple[int, list[_Search]]]:
    wanted: dict[int | str | None, list[_Search]] = {}
    for search in searches:
        keys: list[int | str] = [*search.marks, search.task_id]
        for key in filter(None, keys):
            wanted.setdefault(key, []).append(search)
    reads_variables = any(search.task_id for search in searches)
    for pid in psutil.pids():
        found = wanted.get(mark_of(pid))
        if not found and reads_variables:
            found = wanted.get(_task_id_of(pid))
        if found and pid != os.getpid():
            yield pid, found


def _task_id_of(pid: int) -> str | None:
    try:
        return psutil.Process(pid).environ().get("CHANGEOVER_TASK_ID")
    except psutil.Error:
        return None
