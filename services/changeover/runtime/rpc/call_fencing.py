"""Keeps a call that was given up on, or one that arrives twice, from taking effect later.

A caller numbers its calls, and with each names the oldest that it still waits for. Once that has
been heard, nothing older is wanted any more, and is refused.
"""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from changeover import api
from changeover.runtime.errors import Code, ServiceError
from changeover.runtime.storage.store import Store
from changeover.specs.validation import invalid

NUMBER_KEY = "changeover-call"

_HEADER = re.compile(r"([0-9]{1,18})(?:/([0-9]{1,18}))?")
_MOST_SEEN = 10_000


class CallNumbers:
    """The calling side, towards one service."""

    def __init__(self) -> None:
        self._last = 0
        self._awaited: dict[int, None] = {}

    @contextlib.contextmanager
    def next(self) -> Iterator[tuple[str, str]]:
        """The header for a call that lasts as long as the block."""
        number = self._last = self._last + 1
        self._awaited[number] = None
        try:
            yield NUMBER_KEY, f"{number}/{next(iter(self._awaited))}"
        finally:
            del self._awaited[number]


@dataclass
class _Window:
    highest: api.Revision
    oldest_wanted: int = 0
    seen: set[int] = field(default_factory=set)


class LateCalls:
    """The receiving side."""

    def __init__(self, store: Store) -> None:
        self._store = store
        # Whatever was heard before a restart lost its connection then, so nobody waits for it.
        self._windows = {
            caller: _Window(highest, highest.sequence + 1)
            for caller, highest in store.load("call", api.Revision).items()
        }

    def refuse_if_late(self, caller: str, epoch: int, header: str) -> None:
        match = _HEADER.fullmatch(header)
        if not match:
            raise invalid(NUMBER_KEY, "must be NUMBER or NUMBER/OLDEST")
        number = int(match[1])
        window = self._windows.get(caller)
        if window is None or window.highest.epoch != epoch:
            window = self._windows[caller] = _Window(api.Revision(epoch=epoch))
        if number < window.oldest_wanted or number in window.seen:
            message = f"call {number} of {caller} came late or twice, and was not carried out"
            raise ServiceError(Code.UNAVAILABLE, message, "LATE_CALL")
        oldest = max(int(match[2] or number), number - _MOST_SEEN)
        window.oldest_wanted = max(window.oldest_wanted, min(oldest, number))
        window.seen.add(number)
        if len(window.seen) > 2 * (window.highest.sequence - window.oldest_wanted + 1):
            window.seen = {each for each in window.seen if each >= window.oldest_wanted}
        window.highest.sequence = max(window.highest.sequence, number)
        self._store.put("call", caller, window.highest)
