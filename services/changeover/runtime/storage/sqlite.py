"""Records in an SQLite file, whose one writer holds a lock that ends with its process."""

import asyncio
import contextlib
import fcntl
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from changeover.runtime.storage import migrations
from changeover.runtime.storage.interface import Row
from changeover.runtime.storage.store import Changes, StorageError
from changeover.runtime.storage.worker import Worker

# Many rows to a statement, since after each statement this thread has to win back the GIL from a
# busy event loop, which can take 5 ms.
_ROWS_PER_STATEMENT = 1000

# What the migrations would leave. A new file skips them, since Alembic would add 20 MiB for good.
_NEW_FILE = (
    "CREATE TABLE records (service TEXT NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL, "
    "body BLOB NOT NULL, PRIMARY KEY (service, kind, name)) WITHOUT ROWID",
    "CREATE TABLE leases (service TEXT NOT NULL, term TEXT NOT NULL, holder TEXT NOT NULL, "
    "expiry DATETIME NOT NULL, PRIMARY KEY (service), UNIQUE (term))",
    "CREATE TABLE alembic_version (version_num VARCHAR(32) NOT NULL, "
    "CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num))",
    f"INSERT INTO alembic_version VALUES ('{migrations.LATEST}')",
)


class Sqlite:
    """The Backend for one SQLite file."""

    elects = False
    leader = ""

    def __init__(self, file: Path, service: str) -> None:
        self._file = file.resolve()
        self._service = service

    def claim(self, address: str) -> "SqliteLease | None":
        with _translating_errors(), contextlib.ExitStack() as undo:
            lock = undo.enter_context(Path(f"{self._file}.{self._service}.lock").open("a"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return None
            if not self._file.exists():
                self._file.touch(mode=0o600)  # It will hold the apps' secrets.
            connection = undo.enter_context(contextlib.closing(self._connect()))
            if _version(connection) is None:
                _make_tables(connection)
            if _version(connection) != migrations.LATEST:
                migrations.upgrade("sqlite://", self._connect, "BEGIN IMMEDIATE", "alembic_version")
            undo.pop_all()
            return SqliteLease(self._file, connection, self._service, lock)

    def snapshot(self) -> list[Row]:
        if not self._file.exists():
            return []
        with _translating_errors(), contextlib.closing(self._connect()) as connection:
            if not migrations.has_records(_version(connection)):
                return []
            query = "SELECT kind, name, body FROM records WHERE service = ?"
            return connection.execute(query, [self._service]).fetchall()

    def close(self) -> None:
        """It keeps nothing open."""

    def _connect(self) -> sqlite3.Connection:
        # With no isolation level the driver begins no transaction of its own.
        connection = sqlite3.connect(
            self._file, isolation_level=None, check_same_thread=False, cached_statements=32
        )
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        # A bounce writes each page many times over. With a longer log, fewer of those are copied.
        connection.execute("PRAGMA wal_autocheckpoint = 8000")
        connection.execute("PRAGMA cache_size = -8000")  # In KiB.
        connection.execute(f"PRAGMA journal_size_limit = {64 * 2**20}")
        return connection


class SqliteLease:
    """The file's lock, and the connection that writes under it."""

    def __init__(
        self, file: Path, connection: sqlite3.Connection, service: str, lock: IO[str]
    ) -> None:
        self._file = file
        self._inode = file.stat().st_ino
        self._connection = connection
        self._service = service
        self._lock = lock
        self._worker = Worker()
        # It is 999 before SQLite 3.32, and a row takes four.
        variables = connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER)
        self._rows_per_statement = min(_ROWS_PER_STATEMENT, variables // 4)

    def read(self, kind: str) -> dict[str, bytes]:
        with _translating_errors():
            query = "SELECT name, body FROM records WHERE service = ? AND kind = ?"
            return dict(self._connection.execute(query, (self._service, kind)))

    async def write(self, changes: Changes) -> None:
        await self._worker.run(self._write, changes)

    def is_held(self) -> bool:
        return True

    async def lost(self) -> str:
        return await asyncio.Future[str]()

    def close(self) -> None:
        self._worker.finish(self._connection.close, patience=None)
        self._lock.close()

    def _write(self, changes: Changes) -> None:
        service, execute, step = self._service, self._connection.execute, self._rows_per_statement
        stored: list[str | bytes] = []
        deleted: dict[str, list[str]] = {}
        for kind, name in sorted(changes):  # In order, each page is visited once.
            if (body := changes[kind, name]) is None:
                deleted.setdefault(kind, []).append(name)
            else:
                stored += (service, kind, name, body)
        with _translating_errors(), self._connection:
            # SQLite would go on writing to a file that has been deleted.
            if self._file.stat().st_ino != self._inode:
                raise StorageError(f"{self._file} has been replaced; restart the service")
            execute("BEGIN IMMEDIATE")
            for kind, names in deleted.items():
                for start in range(0, len(names), step):
                    some = names[start : start + step]
                    marks = ",".join("?" * len(some))
                    execute(
                        f"DELETE FROM records WHERE service = ? AND kind = ? AND name IN ({marks})",
                        (service, kind, *some),
                    )
            for start in range(0, len(stored), 4 * step):
                values = stored[start : start + 4 * step]
                rows = ",".join(["(?,?,?,?)"] * (len(values) // 4))
                execute(f"REPLACE INTO records (service, kind, name, body) VALUES {rows}", values)


def _make_tables(connection: sqlite3.Connection) -> None:
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        if _version(connection) is None:  # Another service that shares the file may have won.
            for statement in _NEW_FILE:
                connection.execute(statement)


def _version(connection: sqlite3.Connection) -> str | None:
    if not connection.execute("PRAGMA table_info(alembic_version)").fetchall():
        return None
    rows = connection.execute("SELECT version_num FROM alembic_version")
    return next((version for (version,) in rows), None)


@contextlib.contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise StorageError(str(error)) from error
