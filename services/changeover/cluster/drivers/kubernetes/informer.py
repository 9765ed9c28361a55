"""Follows one kind of object: a list, then a watch that resumes where it stopped."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus

from changeover.cluster.drivers.kubernetes.api_client import (
    NO_ANSWER,
    SILENCE_SECONDS,
    ApiClient,
    ApiError,
    decoded,
)
from changeover.specs.pods import Json

_WATCH_SECONDS = SILENCE_SECONDS - 10
_FIRST_RETRY_SECONDS = 0.2
_LONGEST_RETRY_SECONDS = 5
_FORBIDDEN_RETRY_SECONDS = 55  # More, once it is plain that the right is not just on its way.
_SOUND_WATCH_SECONDS = 1

Key = tuple[str, str]  # The namespace, if any, and the name.
Watch = tuple[str, Callable[[Key, Json | None], None]]  # A path, and what to do with each change.


class Informer:
    """Hands every change to one kind of object to its caller."""

    def __init__(
        self,
        server: ApiClient,
        path: str,
        on_change: Callable[[Key, Json | None], None],
        on_trouble: Callable[[], None],
        **filters: str,
    ) -> None:
        """`on_change` is given None for an object that has gone."""
        self._filters = filters
        self.trouble = f"{path} has not been listed yet"  # Empty while what was told is current.
        self._server = server
        self._path = path
        self._on_change = on_change
        self._on_trouble = on_trouble
        self._known: set[Key] = set()
        self._version = ""

    async def run(self) -> None:
        pause = _FIRST_RETRY_SECONDS
        while True:
            try:
                await self._list()
                while True:
                    await self._watch()
                    pause = _FIRST_RETRY_SECONDS
            except ApiError as error:
                # Our place is too old (410), or the server is away. Even if a watch could resume
                # afterwards, only a new list would tell us when we had caught up.
                self._set_trouble(f"cannot follow {self._path}: {error}")
                if error.code == HTTPStatus.FORBIDDEN and pause >= _LONGEST_RETRY_SECONDS:
                    await asyncio.sleep(_FORBIDDEN_RETRY_SECONDS)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)

    async def _list(self) -> None:
        listed: set[Key] = set()
        async for page in self._server.pages(self._path, **self._filters):
            listed.update(map(self._put, page.get("items") or ()))
            self._version = page["metadata"]["resourceVersion"]
        for key in sorted(self._known - listed):
            self._remove(key)

    async def _watch(self) -> None:
        """Returns if it is worth resuming."""
        loop = asyncio.get_running_loop()
        began, first_version, has_opened = loop.time(), self._version, False
        try:
            async with self._server.lines(
                self._path,
                watch="true",
                resourceVersion=self._version,
                allowWatchBookmarks="true",
                timeoutSeconds=_WATCH_SECONDS,
                **self._filters,
            ) as lines:
                has_opened = True
                self._set_trouble("")
                async for line in lines:
                    self._take(decoded(line))
                    await asyncio.sleep(0)  # Lines come in bursts, and the webhook must not wait.
        except ApiError as error:
            if error.code != NO_ANSWER or not has_opened or loop.time() - began > SILENCE_SECONDS:
                raise
        if self._version == first_version and loop.time() - began < _SOUND_WATCH_SECONDS:
            await asyncio.sleep(_FIRST_RETRY_SECONDS)

    def _take(self, event: Json) -> None:
        found = event["object"]
        if event["type"] == "ERROR":
            raise ApiError.from_status(found, code=500)
        if event["type"] != "BOOKMARK":
            key = self._put(found)  # A deletion, too, carries the object's last state.
            if event["type"] == "DELETED":
                self._remove(key)
        self._version = found["metadata"]["resourceVersion"]

    def _put(self, found: Json) -> Key:
        key = (found["metadata"].get("namespace", ""), found["metadata"]["name"])
        self._known.add(key)
        self._on_change(key, found)
        return key

    def _remove(self, key: Key) -> None:
        self._known.discard(key)
        self._on_change(key, None)

    def _set_trouble(self, trouble: str) -> None:
        if trouble != self.trouble:
            self.trouble = trouble
            self._on_trouble()
