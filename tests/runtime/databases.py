"""What every database must do. Each kind's tests import these, and supply `backend`."""

import contextlib

import pytest

from changeover.runtime.storage.store import StorageError

__all__ = [
    "test_a_large_group_of_changes_is_stored_exactly",
    "test_a_write_that_fails_half_way_leaves_nothing",
    "test_changes_survive_reopening_and_stay_with_their_service",
    "test_there_is_one_writer_until_it_lets_go",
]


def claimed(backend, service="sla"):
    return contextlib.closing(backend(service).claim("here:1"))


async def test_changes_survive_reopening_and_stay_with_their_service(backend):
    with claimed(backend) as database, claimed(backend, "bounce") as neighbour:
        await database.write({("app", "kept"): b"1", ("app", "gone"): b"2", ("host", "é"): b"3"})
        await neighbour.write({("app", "gone"): b"theirs"})
        await database.write(
            {
                ("app", "kept"): b"\0\xff",
                ("app", "gone"): None,
                ("app", "'; --"): b"",
                ("app", "never\0there"): None,
            }
        )
        assert neighbour.read("app") == {"gone": b"theirs"}

    with claimed(backend) as reopened:
        assert reopened.read("app") == {"kept": b"\0\xff", "'; --": b""}
        assert ("host", "é", b"3") in backend("sla").snapshot()


async def test_a_large_group_of_changes_is_stored_exactly(backend):
    with claimed(backend) as database:
        await database.write({("task", str(n)): b"old" for n in range(5001)})
        await database.write({("task", str(n)): b"%d" % n if n % 2 else None for n in range(5001)})
        assert database.read("task") == {str(n): b"%d" % n for n in range(1, 5001, 2)}


async def test_a_write_that_fails_half_way_leaves_nothing(backend):
    with claimed(backend) as database:
        await database.write({("app", "a"): b"1"})
        with pytest.raises(StorageError):
            await database.write({("app", "a"): None, ("host", None): b"2"})
        assert database.read("app") == {"a": b"1"}
        await database.write({("app", "b"): b"2"})


def test_there_is_one_writer_until_it_lets_go(backend):
    with claimed(backend):
        assert backend("sla").claim("there:2") is None
    with claimed(backend) as successor:
        assert successor.is_held()
