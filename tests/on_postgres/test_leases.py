"""The lease and its fence, one statement at a time."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from changeover.runtime.storage.postgres import Postgres
from changeover.runtime.storage.store import StorageError
from changeover.runtime.wire import SERVICES
from tests.end_to_end.deployment import until
from tests.runtime.databases import *  # noqa: F403
from tests.runtime.databases import claimed

pytestmark = pytest.mark.real_time

LONG_LEASE = 3600  # These tests end leases by hand.


@pytest.fixture
def backend(url):
    with contextlib.ExitStack() as opened:
        yield lambda service, lease=LONG_LEASE: opened.enter_context(
            contextlib.closing(Postgres(url, service, lease))
        )


@pytest.fixture
def sql(url):
    with psycopg.connect(url, autocommit=True) as connection:
        yield connection.execute


def expire(sql):
    sql("UPDATE leases SET expiry = clock_timestamp()")


def is_waiting_for_a_lock(sql):
    return sql("SELECT FROM pg_stat_activity WHERE wait_event_type = 'Lock'").rowcount


def test_replicas_that_start_together_on_an_empty_database_elect_one_leader_each(backend):
    backends = [backend(service) for service in 3 * SERVICES]
    with ThreadPoolExecutor(len(backends)) as threads:
        leases = list(threads.map(lambda each: each.claim("here:1"), backends))
    winners = [service for service, lease in zip(3 * SERVICES, leases, strict=True) if lease]
    for lease in filter(None, leases):
        lease.close()
    assert sorted(winners) == sorted(SERVICES)


def test_a_standby_learns_who_leads_and_writes_nothing(backend, sql):
    with claimed(backend):
        before = sql("SELECT xmin, xmax, * FROM leases").fetchall()
        standby = backend("sla")
        assert standby.claim("there:2") is None
        assert standby.leader == "here:1"
        assert sql("SELECT xmin, xmax, * FROM leases").fetchall() == before


async def test_a_leader_that_believes_in_its_lease_still_cannot_write_under_another_term(
    backend, sql
):
    with claimed(backend) as old:
        await old.write({("permit", "a"): b"old"})
        sql("UPDATE leases SET term = 'another'")
        assert old.is_held()
        with pytest.raises(StorageError, match="another replica has taken its lease"):
            await old.write({("permit", "a"): None, ("permit", "b"): b"old"})
        assert not old.is_held()
    assert backend("sla").snapshot() == [("permit", "a", b"old")]


async def test_a_write_in_progress_holds_up_a_claim_but_not_a_renewal(backend, url, sql):
    with claimed(backend) as leader, psycopg.connect(url) as obstacle:
        await leader.write({("permit", "a"): b"1"})
        obstacle.execute("SELECT FROM records FOR UPDATE")
        writing = asyncio.create_task(leader.write({("permit", "a"): b"2"}))
        await asyncio.to_thread(until, lambda: is_waiting_for_a_lock(sql))

        sql("SET lock_timeout = '200ms'")
        sql("UPDATE leases SET expiry = expiry + interval '1 s'")
        with pytest.raises(psycopg.errors.LockNotAvailable):
            sql("UPDATE leases SET term = 'another'")
        obstacle.rollback()
        await writing


async def test_a_leader_frozen_in_a_transaction_is_evicted_with_its_locks(backend, sql):
    with claimed(backend) as old:
        await old.write({("permit", "a"): b"stored"})
        old._writer.execute("SET idle_in_transaction_session_timeout = 0")
        old._writer.execute("BEGIN")  # As if its last statement had been only half sent.
        await old.write({("permit", "a"): b"never committed"})
        expire(sql)

        with claimed(backend) as new:
            assert new.read("permit") == {"a": b"stored"}
            await new.write({("permit", "a"): b"new"})
            with pytest.raises(StorageError):
                await old.write({("permit", "a"): b"late"})
            assert not old.is_held()
            old.close()  # It must not give away the new leader's lease.
            assert backend("sla").claim("third:3") is None
            assert new.read("permit") == {"a": b"new"}


async def test_a_leader_that_cannot_renew_gives_up_by_its_own_clock(backend, url):
    with contextlib.closing(backend("sla", 1).claim("here:1")) as leader:
        with psycopg.connect(url) as obstacle:
            obstacle.execute("LOCK TABLE leases")
            assert "lease" in await leader.lost()
        assert not leader.is_held()


async def test_a_broken_connection_ends_the_term_and_the_next_begins_at_once(backend, server):
    candidate = backend("sla")
    with contextlib.closing(candidate.claim("here:1")) as leader:
        await leader.write({("permit", "a"): b"1"})
        server.crash()
        with pytest.raises(StorageError):
            await leader.write({("permit", "a"): b"2"})
        assert "connection to the database broke" in await leader.lost()
    with pytest.raises(StorageError):
        candidate.claim("here:1")
    server.start()
    with contextlib.closing(candidate.claim("here:1")) as again:
        assert again.read("permit") == {"a": b"1"}


@pytest.mark.parametrize("rest", ["[::1/db", "/db?host=/nowhere", "/db?colour=red"])
def test_an_error_never_quotes_the_password(rest):
    with pytest.raises(StorageError) as caught:
        Postgres(f"postgresql://me:hunter2@{rest}", "sla", 1).claim("here:1")
    assert "hunter2" not in str(caught.value)


async def test_a_leader_with_nothing_to_write_outlasts_the_idle_timeout(backend, sql, url):
    [(name,)] = sql("SELECT current_database()")
    sql(f"ALTER DATABASE {name} SET idle_session_timeout = '200ms'")
    with claimed(backend) as database, psycopg.connect(url, autocommit=True) as bystander:
        pid = bystander.info.backend_pid
        until(lambda: not sql("SELECT FROM pg_stat_activity WHERE pid = %s", [pid]).rowcount)
        await database.write({("app", "a"): b"1"})
        assert database.is_held()


@pytest.mark.parametrize("version", ["2", "ae1027a6acf"])
async def test_another_programs_alembic_table_is_left_alone(backend, sql, version):
    sql("CREATE TABLE alembic_version (version_num text)")
    sql("INSERT INTO alembic_version VALUES (%s)", [version])
    with claimed(backend) as database:
        await database.write({("app", "a"): b"1"})
    with claimed(backend) as reopened:
        assert reopened.read("app") == {"a": b"1"}
    assert sql("SELECT * FROM alembic_version").fetchall() == [(version,)]
