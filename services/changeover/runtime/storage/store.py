"""A service's durable state: protobuf messages by kind and key, committed in groups.

A service changes its state in memory, tells the store with `put` or `delete`, and awaits `commit`
before it acts or answers. Everything changed between two awaits lands in one transaction.
"""

import asyncio
import itertools
from collections.abc import Callable, Mapping
from typing import Protocol

import structlog
from google.protobuf.message import DecodeError, Message

from changeover.runtime.errors import Code, ServiceError, require_leading
from changeover.specs.predicates import M

_RETRY_SECONDS = 0.5

Changes = Mapping[tuple[str, str], bytes | None]  # By kind and key. None deletes.


class StorageError(Exception):
    """The database could not be read or written."""


def damaged(kind: str) -> StorageError:
    return StorageError(f"one of its {kind} records is damaged; restore a backup")


class Database(Protocol):
    """What a Store reads from and writes to."""

    def read(self, kind: str) -> dict[str, bytes]:
        """The caller's to keep. Raises StorageError."""

    async def write(self, changes: Changes) -> None:
        """All or nothing, and on disk on return. Raises StorageError."""


class Store:
    """Collects a service's changes, and writes them in the background."""

    def __init__(self, database: Database, leads: Callable[[], bool] = lambda: True) -> None:
        self._database = database
        self._leads = leads
        self._pending: dict[tuple[str, str], Message | bytes | None] = {}
        self._changes = 0
        self._written = 0
        self._failure: str | None = None
        self._work = asyncio.Event()
        self._attempted = asyncio.Event()

    def load(self, kind: str, message_type: type[M]) -> dict[str, M]:
        rows = self._database.read(kind)
        try:  # Each row's bytes are let go as it is parsed.
            return {key: message_type.FromString(rows.pop(key)) for key in sorted(rows)}
        except DecodeError:
            raise damaged(kind) from None

    async def load_encoded(self, kind: str) -> list[bytes]:
        """For a kind with so many records that reading them would hold up the event loop."""
        return list((await asyncio.to_thread(self._database.read, kind)).values())

    def put(self, kind: str, key: str, message: Message | None) -> None:
        self._pending[kind, key] = message
        self._changes += 1
        self._work.set()

    def put_encoded(self, kind: str, records: Mapping[str, bytes | None]) -> None:
        """By key. None deletes."""
        if records:
            self._pending.update(
                zip(zip(itertools.repeat(kind), records), records.values(), strict=True)
            )
            self._changes += 1
            self._work.set()

    def delete(self, kind: str, key: str) -> None:
        self.put(kind, key, None)

    def require_writable(self) -> None:
        if self._failure is not None:
            message = f"state cannot be stored: {self._failure}"
            raise ServiceError(Code.UNAVAILABLE, message, "STORE_UNAVAILABLE")

    async def commit(self) -> None:
        """Return once every change so far is on disk. If this raises, they may still get there."""
        wanted = self._changes
        while self._written < wanted:
            await self._attempted.wait()
            if self._written < wanted:
                self.require_writable()
        require_leading(self._leads)

    async def settle(self) -> None:
        """Like `commit`, but waits out a failure. On a deposed leader it never returns."""
        wanted = self._changes
        while self._written < wanted or not self._leads():
            await self._attempted.wait()

    async def run(self) -> None:
        while True:
            await self._work.wait()
            self._work.clear()
            batch, self._pending, changes = self._pending, {}, self._changes
            try:
                await self._database.write(
                    {
                        key: each
                        if each is None or isinstance(each, bytes)
                        else each.SerializeToString()
                        for key, each in batch.items()
                    }
                )
            except StorageError as error:
                if self._failure is None:
                    structlog.get_logger().error("state cannot be stored", error=str(error))
                self._failure = str(error)
                self._pending = batch | self._pending
                self._work.set()
            else:
                self._failure, self._written = None, changes
            self._attempted.set()
            self._attempted.clear()
            if self._failure is not None:
                await asyncio.sleep(_RETRY_SECONDS)
