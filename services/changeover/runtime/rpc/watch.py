"""Watches: a snapshot, then changes, with heartbeats. Feed sends, and `keep_watching` reads."""

import asyncio
import contextlib
import itertools
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Callable,
    Collection,
    Hashable,
    Iterable,
    Iterator,
)
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar, cast

from changeover.runtime.clock import Clock, wait_for_event
from changeover.runtime.errors import Code, ServiceError
from changeover.specs.predicates import M
from changeover.specs.request_limits import MAX_PART_BYTES
from changeover.specs.units import SECOND

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

HEARTBEAT = 2 * SECOND
MAX_LAG = 30 * SECOND
SILENCE_SECONDS = 5 * HEARTBEAT / SECOND
_KEYS_PER_MESSAGE = 2000
_RECONNECT_SECONDS = 0.25


@dataclass(frozen=True)
class Part(Generic[K]):
    """What one message is to describe. No keys make a heartbeat."""

    keys: list[K]
    snapshot: bool
    more: bool
    sequence: int  # The feed's, at the moment that is described.


@dataclass(eq=False)
class _Watcher(Generic[K]):
    read_at: int
    changed: dict[K, None] = field(default_factory=dict)
    woken: asyncio.Event = field(default_factory=asyncio.Event)


class Feed(Generic[K]):
    """Tells each watcher which keys have changed since it last looked.

    Only keys are queued, and they are rendered when sent, so a busy watcher gets fewer and fuller
    messages, and never a stale one. In a snapshot, a thing's encoding may stand for its key.
    """

    def __init__(self, clock: Clock, pause_seconds: float = 0) -> None:
        """With a pause after each message, changes that come one by one still go out together."""
        self._pause_seconds = pause_seconds
        self.sequence = 0
        self._clock = clock
        self._watchers: list[_Watcher[K]] = []

    @property
    def is_watched(self) -> bool:
        return bool(self._watchers)

    def touch(self, key: K) -> None:
        self.touch_all([key])

    def touch_all(self, keys: Collection[K]) -> None:
        if not keys:
            return
        before, self.sequence = self.sequence, self.sequence + len(keys)
        changed = dict.fromkeys(keys) if self._watchers else {}
        for watcher in self._watchers:
            watcher.changed.update(changed)
            watcher.woken.set()
        if self.sequence // 1024 != before // 1024:
            self._cut_off_slow_watchers()

    async def watch(
        self, everything: Callable[[], Iterable[K]], render: Callable[[Part[K]], M]
    ) -> AsyncGenerator[M]:
        watcher = _Watcher[K](self._clock())
        self._watchers.append(watcher)
        try:
            keys, snapshot = list(everything()), True
            while True:
                for message in _of_one_moment(_parts(keys, snapshot, self.sequence), render):
                    yield message
                    watcher.read_at = self._clock()
                if self._pause_seconds:
                    await asyncio.sleep(self._pause_seconds)
                await wait_for_event(watcher.woken, HEARTBEAT)
                if watcher not in self._watchers:
                    raise too_slow()
                keys, snapshot, watcher.changed = list(watcher.changed), False, {}
                watcher.woken.clear()
        finally:
            if watcher in self._watchers:
                self._watchers.remove(watcher)

    def _cut_off_slow_watchers(self) -> None:
        oldest = self._clock() - MAX_LAG
        for watcher in [watcher for watcher in self._watchers if watcher.read_at < oldest]:
            self._watchers.remove(watcher)
            watcher.changed.clear()


async def keep_watching(watch: Callable[[], AsyncIterable[T]], take: Callable[[T], None]) -> None:
    """Hand every message to `take`, and start over whenever the watch ends or falls silent."""
    loop = asyncio.get_running_loop()
    while True:
        updates = cast(AsyncGenerator[T], watch())
        with contextlib.suppress(ServiceError, TimeoutError):
            async with contextlib.aclosing(updates), asyncio.timeout(SILENCE_SECONDS) as silence:
                async for update in updates:
                    take(update)
                    silence.reschedule(loop.time() + SILENCE_SECONDS)
        await asyncio.sleep(_RECONNECT_SECONDS)


def too_slow() -> ServiceError:
    message = "the watch fell too far behind; start it again"
    return ServiceError(Code.ABORTED, message, "SLOW_WATCHER")


def _of_one_moment(parts: Iterable[Part[K]], render: Callable[[Part[K]], M]) -> Iterator[M]:
    """All are rendered now, but for parts of encodings, which cannot change and so can wait."""
    messages: list[Iterable[M]] = []
    for part in parts:
        can_wait = part.snapshot and set(map(type, part.keys)) == {bytes}
        messages.append(_rendered(part, render) if can_wait else list(_rendered(part, render)))
    return itertools.chain.from_iterable(messages)


def _rendered(part: Part[K], render: Callable[[Part[K]], M]) -> Iterator[M]:
    """In as many messages as its size calls for."""
    message, half = render(part), len(part.keys) // 2
    if not half or message.ByteSize() <= MAX_PART_BYTES:
        yield message
        return
    yield from _rendered(replace(part, keys=part.keys[:half], more=True), render)
    yield from _rendered(replace(part, keys=part.keys[half:]), render)


def _parts(keys: list[K], snapshot: bool, sequence: int) -> Iterator[Part[K]]:
    for start in range(0, max(len(keys), 1), _KEYS_PER_MESSAGE):
        end = start + _KEYS_PER_MESSAGE
        yield Part(keys[start:end], snapshot, more=end < len(keys), sequence=sequence)
