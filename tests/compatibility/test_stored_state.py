"""Each release's state on SQLite, and proof that the checks of it can fail."""

import contextlib
import sqlite3

import pytest

from changeover import api
from changeover.appfiles import native
from changeover.internal.v1.state_pb2 import AppState
from changeover.runtime.storage.sqlite import SqliteLease
from tests.compatibility import promises
from tests.compatibility.promises import *  # noqa: F403
from tests.compatibility.release import RELEASES
from tests.compatibility.upgrade import config_for, losses, upgraded

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=str)


@pytest.fixture
def empty(tmp_path):
    return config_for(f"sqlite:///{tmp_path}/state.db", tmp_path)


@pytest.fixture
def database(release, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "state.db", isolation_level=None)) as opened:
        opened.executescript(release.read("sqlite.sql.gz").decode())
        yield opened


@pytest.fixture
def stored(database, empty):
    return empty


@contextlib.contextmanager
def editing(database, kind, name, message_type):
    where = "WHERE kind = ? AND name = ?"
    [(body,)] = database.execute(f"SELECT body FROM records {where}", [kind, name])
    yield (message := message_type.FromString(body))
    body = message.SerializeToString()
    database.execute(f"UPDATE records SET body = ? {where}", [body, kind, name])


async def test_a_planted_loss_is_caught(release, stored, database):
    database.execute("DELETE FROM records WHERE kind IN ('budget', 'token')")
    with editing(database, "drain", "h4", api.Drain) as drain:
        drain.ClearField("reason")
    async with upgraded(release, stored) as (world, _):
        lost = {loss.partition(" ")[0] for loss in await losses(world, release)}
    assert lost == {"budgets.shop", "tokens.viewer", "drains.h4.reason"}


async def test_a_planted_restart_is_caught(release, stored, database):
    tasks = release.story()["answers"]["tasks"].values()
    task_id = next(task["id"] for task in tasks if task["app"] == "minimal")
    with editing(database, "task", task_id, api.Task) as task:
        task.version = "another"
    async with upgraded(release, stored) as (world, _):
        assert "minimal" in promises.disturbed(world, release)


async def test_a_planted_new_default_is_caught(release, stored, monkeypatch):
    usual = native.complete_app_spec

    def with_a_new_default(spec, problems):
        spec.task.env.setdefault("TZ", "UTC")
        usual(spec, problems)

    monkeypatch.setattr(native, "complete_app_spec", with_a_new_default)
    with pytest.raises(AssertionError, match="the same file gives another version"):
        await promises.test_the_same_file_gives_the_same_version(release, stored)


async def test_a_planted_failure_to_heal_is_caught(release, stored, database):
    with editing(database, "app", "minimal", AppState) as state:
        for spec in (state.app.spec.task, *(each.task for each in state.versions.values())):
            spec.resources.cpus = 1000
    with pytest.raises(AssertionError, match="not true within 30s"):
        await promises.test_a_crashed_task_is_replaced(release, stored)


async def test_a_planted_loss_in_a_restore_is_caught(release, empty, monkeypatch):
    write = SqliteLease.write

    def without_budgets(lease, changes):
        return write(lease, {key: body for key, body in changes.items() if key[0] != "budget"})

    monkeypatch.setattr(SqliteLease, "write", without_budgets)
    with pytest.raises(AssertionError, match=r"budgets\.shop"):
        await promises.test_a_backup_is_restored(release, empty)
