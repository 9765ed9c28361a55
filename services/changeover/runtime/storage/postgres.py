"""Records in PostgreSQL, where a service's replicas take turns by a lease.

The lease is one row, which names the current term and when it runs out by the database's clock.
Safety does not rest on any clock, though. Each write locks that row and checks its term, and a
claim changes the term under a lock that conflicts. So a write lands before a new leader reads the
records, or not at all.

Every statement is a transaction by itself, so a leader that freezes leaves no lock waiting on it.
"""

import asyncio
import contextlib
import secrets
import threading
import time
from collections.abc import Iterator
from typing import Any

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict

from changeover.runtime.storage import migrations
from changeover.runtime.storage.interface import Row
from changeover.runtime.storage.store import Changes, StorageError
from changeover.runtime.storage.worker import Worker

Connection = psycopg.Connection[tuple[Any, ...]]

_RENEWALS_PER_LEASE = 4
_TRUSTED_SHARE = 0.9  # Of a lease, since our clock may run slower than the database's.
_WEDGED_SECONDS = 60  # An event loop that stands still for so long does not deserve to lead.
_CLOSE_SECONDS = 1
# So that a server that has vanished is noticed in seconds. The URL may say otherwise.
_CONNECTION_DEFAULTS = {
    "connect_timeout": 3,
    "keepalives_idle": 2,
    "keepalives_interval": 1,
    "keepalives_count": 3,
    "tcp_user_timeout": 5000,
}
_VERSION = "changeover_version"
# A leader with nothing to write must keep its connection. The setting came in PostgreSQL 14.
_STAY_WHEN_IDLE = """
    SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'idle_session_timeout'
"""
_MIGRATION_LOCK = "SELECT pg_advisory_xact_lock(hashtext('changeover migrations'))"

_LOOK = "SELECT term, holder, expiry > clock_timestamp() FROM leases WHERE service = %s"
_EVICT = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE application_name = %s AND usename = current_user
"""
_CLAIM = """
    INSERT INTO leases (service, term, holder, expiry)
    VALUES (%(service)s, %(term)s, %(holder)s, clock_timestamp() + %(lease)s * interval '1 s')
    ON CONFLICT (service) DO UPDATE
    SET term = excluded.term, holder = excluded.holder, expiry = excluded.expiry
    WHERE leases.expiry <= clock_timestamp() OR leases.term = %(last_term)s
"""
_RENEW = "UPDATE leases SET expiry = clock_timestamp() + %s * interval '1 s' WHERE term = %s"
# `term` is a key, so this lock holds up a claim, which changes it, and not a renewal. Rows to
# delete are looked up one by one: given a join, stale statistics make the planner read them all.
_WRITE = """
    WITH lease AS (SELECT service FROM leases WHERE term = %s FOR KEY SHARE),
    deleted AS (
        DELETE FROM records WHERE ctid = ANY (ARRAY (
            SELECT (
                SELECT ctid FROM records
                WHERE service = lease.service AND kind = gone.kind AND name = gone.name
            )
            FROM lease, unnest(%b::text[], %b::text[]) AS gone (kind, name)
        ))
    ),
    stored AS (
        INSERT INTO records (service, kind, name, body)
        SELECT * FROM lease, unnest(%b::text[], %b::text[], %b::bytea[])
        ON CONFLICT (service, kind, name) DO UPDATE SET body = excluded.body
    )
    SELECT service FROM lease
"""


def _now() -> float:
    """Where the system can, this counts the time that the machine was suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Postgres:
    """The Backend for PostgreSQL."""

    elects = True

    def __init__(self, url: str, service: str, lease_seconds: float) -> None:
        self.leader = ""
        try:
            given = conninfo_to_dict("postgresql://" + url.partition("://")[2])
        except psycopg.Error:  # Its message would quote the URL, password and all.
            raise StorageError("its URL is not one that libpq can read") from None
        self._settings: dict[str, Any] = _CONNECTION_DEFAULTS | given
        self._service = service
        self._lease_seconds = lease_seconds
        self._last_term = ""
        self._connection: Connection | None = None

    def claim(self, address: str) -> "PostgresLease | None":
        self.leader, connection = "", self._connection
        with _translating_errors():
            if connection is None or connection.closed:
                connection = self._connection = self._connect_for_leases()
            found = connection.execute(_LOOK, [self._service]).fetchone()
            old_term, holder, is_running = found or ("", "", False)
            if is_running and old_term != self._last_term:
                self.leader = holder
                return None
            # In case it froze with a statement half sent, and so holds locks after all.
            connection.execute(_EVICT, [self._writer_name(old_term)])
            term, asked_at = secrets.token_hex(12), _now()
            claim = {"service": self._service, "term": term, "holder": address}
            claim |= {"last_term": self._last_term}
            if not connection.execute(_CLAIM, {**claim, "lease": self._lease_seconds}).rowcount:
                return None
            self._last_term = term
            writer = self._connect(self._writer_name(term))
            writer.execute("SET statement_timeout = '60s'")
            if writer.execute("SHOW synchronous_commit").fetchone() == ("off",):
                writer.execute("SET synchronous_commit = on")
        self._connection = None
        return PostgresLease(self._service, term, self._lease_seconds, asked_at, connection, writer)

    def snapshot(self) -> list[Row]:
        with _translating_errors(), self._connect("changeover backup") as connection:
            if not migrations.has_records(_version(connection)):
                return []
            query = "SELECT kind, name, body FROM records WHERE service = %s"
            return connection.execute(query, [self._service], binary=True).fetchall()

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def _connect(self, name: str) -> Connection:
        ours: dict[str, Any] = {"application_name": name, "client_encoding": "utf8"}
        connection = psycopg.connect(autocommit=True, **self._settings | ours)
        connection.execute("SET default_transaction_isolation = 'read committed'")
        connection.execute("SET idle_in_transaction_session_timeout = '10s'")
        connection.execute(_STAY_WHEN_IDLE)
        return connection

    def _connect_for_leases(self) -> Connection:
        name = f"changeover {self._service} lease"
        with contextlib.ExitStack() as undo:
            connection = undo.enter_context(contextlib.closing(self._connect(name)))
            if _version(connection) != migrations.LATEST:

                def connect() -> Connection:
                    migrator = self._connect(name)
                    migrator.autocommit = False
                    return migrator

                table = _version_table(connection)
                migrations.upgrade("postgresql+psycopg://", connect, _MIGRATION_LOCK, table)
            # A slow disk must not cost a leader its lease. A claim is made durable by the first
            # write of its term, and a lost renewal only ends a term early.
            connection.execute("SET synchronous_commit = off")
            connection.execute("SET lock_timeout = '1s'")
            undo.pop_all()
        return connection

    def _writer_name(self, term: str) -> str:
        return f"changeover {self._service} {term}"


class PostgresLease:
    """One term as leader. A thread renews it, and every write checks it."""

    def __init__(
        self,
        service: str,
        term: str,
        lease_seconds: float,
        asked_at: float,
        renewer: Connection,
        writer: Connection,
    ) -> None:
        self._service = service
        self._term = term
        self._lease_seconds = lease_seconds
        self._held_until = asked_at + _TRUSTED_SHARE * lease_seconds
        self._loop_ran_at = asked_at
        self._why_lost = ""
        self._writer = writer
        self._worker = Worker()
        self._closing = threading.Event()
        # A thread of its own, so that neither a long plan nor a long write delays it.
        self._renewing = threading.Thread(target=self._renew, args=[renewer], daemon=True)
        self._renewing.start()

    def read(self, kind: str) -> dict[str, bytes]:
        with _translating_errors():
            query = "SELECT name, body FROM records WHERE service = %s AND kind = %s"
            return dict(self._writer.execute(query, (self._service, kind), binary=True))

    async def write(self, changes: Changes) -> None:
        await self._worker.run(self._write, changes)

    def is_held(self) -> bool:
        if _now() >= self._held_until:
            self._lose("its lease ran out before it could be renewed")
        return not self._why_lost

    async def lost(self) -> str:
        while self.is_held():
            self._loop_ran_at = _now()
            await asyncio.sleep(min(self._lease_seconds / 8, self._held_until - self._loop_ran_at))
        return self._why_lost

    def close(self) -> None:
        self._lose("it was given up")
        self._closing.set()
        self._worker.finish(self._writer.close, patience=0)
        self._renewing.join(_CLOSE_SECONDS)

    def _lose(self, why: str) -> None:
        self._why_lost = self._why_lost or why

    def _write(self, changes: Changes) -> None:
        # PostgreSQL has no text with a NUL in it, so there is no such record to delete.
        deleted = [key for key, body in changes.items() if body is None and "\0" not in key[1]]
        stored = sorted((*key, body) for key, body in changes.items() if body is not None)
        columns: list[list[Any]] = [[row[index] for row in deleted] for index in range(2)]
        columns += [[row[index] for row in stored] for index in range(3)]
        try:
            with _translating_errors():
                # Not prepared, since a plan made while the table was small would be kept.
                done = self._writer.execute(_WRITE, [self._term, *columns], prepare=False)
        except StorageError as error:
            # The statement may yet arrive, or the server come back with less than it had. A new
            # term fences off the one, and reads the other.
            if self._writer.closed:
                self._lose(f"its connection to the database broke: {error}")
            raise
        if not done.rowcount:
            self._lose("another replica has taken its lease")
            raise StorageError(self._why_lost)

    def _renew(self, connection: Connection) -> None:
        try:
            with _translating_errors(), contextlib.closing(connection):
                while not self._closing.wait(self._lease_seconds / _RENEWALS_PER_LEASE):
                    asked_at = _now()
                    if asked_at - self._loop_ran_at > _WEDGED_SECONDS:
                        self._lose(f"its event loop stood still for {_WEDGED_SECONDS} s")
                    if not self.is_held():
                        continue
                    if connection.execute(_RENEW, (self._lease_seconds, self._term)).rowcount:
                        self._held_until = asked_at + _TRUSTED_SHARE * self._lease_seconds
                    else:
                        self._lose("another replica has taken its lease")
                connection.execute(_RENEW, (0, self._term))  # So that a standby need not wait.
        except StorageError as error:
            self._lose(f"its lease could not be renewed: {error}")


def _version_table(connection: Connection) -> str:
    """Alembic's usual name may be another program's, unless release 0.1.0 made the database."""
    is_from_first_release = _exists(connection, "records") and not _exists(connection, _VERSION)
    return "alembic_version" if is_from_first_release else _VERSION


def _version(connection: Connection) -> str | None:
    if not _exists(connection, table := _version_table(connection)):
        return None
    rows = connection.execute(sql.SQL("SELECT version_num FROM {}").format(sql.Identifier(table)))
    return next((version for (version,) in rows), None)


def _exists(connection: Connection, table: str) -> bool:
    return connection.execute("SELECT to_regclass(%s)", [table]).fetchone() != (None,)


@contextlib.contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        raise StorageError(str(error).partition("\n")[0]) from error
