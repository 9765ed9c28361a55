"""Has an engine check its hosts, for one that does not hear by itself that a host has died."""

import asyncio
import contextlib

from changeover import api
from changeover.cluster.outbox import Outbox

# An engine that does not answer must not hold up removals on every other cluster.
_LONGEST_WAIT_SECONDS = 3


class Surveys:
    """The surveys that one cluster's engine was asked for, and who waits for each."""

    def __init__(self, outbox: Outbox, epoch: int) -> None:
        self._outbox = outbox
        self._asked = epoch  # So that an answer to an earlier process satisfies nobody.
        self._waiting: dict[int, asyncio.Event] = {}

    async def ask(self) -> None:
        self._asked = number = self._asked + 1
        done = self._waiting[number] = asyncio.Event()
        self._outbox.send(api.Operation(survey=api.Operation.Survey(number=number)))
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(done.wait(), _LONGEST_WAIT_SECONDS)
        finally:
            del self._waiting[number]

    def answered(self, latest: int) -> None:
        for number, done in self._waiting.items():
            if number <= latest:
                done.set()
