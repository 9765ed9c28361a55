import contextlib
import sqlite3
import stat
from functools import partial
from pathlib import Path

import pytest
from alembic.script import ScriptDirectory

from changeover.runtime.storage import migrations
from changeover.runtime.storage.sqlite import Sqlite
from changeover.runtime.storage.store import StorageError
from tests.runtime import databases
from tests.runtime.databases import *  # noqa: F403
from tests.runtime.databases import claimed

pytestmark = pytest.mark.real_time


@pytest.fixture
def backend(tmp_path):
    return lambda service: Sqlite(tmp_path / "state.db", service)


def edit(tmp_path, script):
    with sqlite3.connect(tmp_path / "state.db") as connection:
        connection.executescript(script)
    connection.close()


def test_the_list_of_versions_is_that_of_the_migrations():
    scripts = ScriptDirectory(Path(migrations.__file__).parent).walk_revisions()
    assert tuple(reversed([script.revision for script in scripts])) == migrations.VERSIONS


def test_a_new_file_is_as_the_migrations_would_leave_it(backend, tmp_path):
    def dump(file):
        with contextlib.closing(sqlite3.connect(file)) as connection:
            return ["".join(statement.split()) for statement in connection.iterdump()]

    backend("sla").claim("").close()
    connect = partial(sqlite3.connect, tmp_path / "migrated.db", isolation_level=None)
    migrations.upgrade("sqlite://", connect, "BEGIN IMMEDIATE", "alembic_version")
    assert dump(tmp_path / "state.db") == dump(tmp_path / "migrated.db")


async def test_a_store_of_the_first_format_is_brought_up_to_date(backend, tmp_path):
    with claimed(backend) as database:
        await database.write({("app", "a"): b"1"})
    edit(tmp_path, "DROP TABLE leases; UPDATE alembic_version SET version_num = '1'")
    with claimed(backend) as database:
        assert database.read("app") == {"a": b"1"}
    edit(tmp_path, "SELECT * FROM leases")
    assert stat.S_IMODE((tmp_path / "state.db").stat().st_mode) == 0o600


def test_a_store_from_a_later_release_is_left_alone(backend, tmp_path):
    backend("sla").claim("").close()
    edit(tmp_path, "UPDATE alembic_version SET version_num = '999'")
    for use in (lambda: backend("sla").claim(""), backend("sla").snapshot):
        with pytest.raises(StorageError, match="written by a later release"):
            use()


async def test_writes_are_refused_while_the_file_is_gone_or_is_another(backend, tmp_path):
    file = tmp_path / "state.db"
    with claimed(backend) as database:
        moved = file.rename(tmp_path / "moved.db")
        with pytest.raises(StorageError, match="No such file"):
            await database.write({("app", "a"): b"1"})
        file.touch()
        with pytest.raises(StorageError, match="has been replaced"):
            await database.write({("app", "a"): b"1"})
        moved.replace(file)
        await database.write({("app", "b"): b"2"})
    assert backend("sla").snapshot() == [("app", "b", b"2")]


def test_a_file_that_is_no_database_is_left_alone(backend, tmp_path):
    (tmp_path / "state.db").write_text("notes " * 100)
    with pytest.raises(StorageError, match="not a database"):
        backend("sla").claim("")
    assert (tmp_path / "state.db").read_text() == "notes " * 100


async def test_a_large_group_is_stored_within_an_old_sqlites_limit(backend, monkeypatch):
    def connect_as_before_3_32(*arguments, connect=sqlite3.connect, **options):
        connection = connect(*arguments, **options)
        connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_as_before_3_32)
    await databases.test_a_large_group_of_changes_is_stored_exactly(backend)
