"""Records this checkout as a release: `python -m tests.compatibility.record [FOLDER]`.

The folder is `releases/VERSION` unless one is named. It needs buf and PostgreSQL.
"""

import asyncio
import contextlib
import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import async_solipsism

from changeover.cli import main
from changeover.runtime.storage.postgres import Postgres
from changeover.runtime.storage.sqlite import Sqlite
from tests.compatibility import local_task, story
from tests.compatibility.json_output import json_keys
from tests.compatibility.protos import build_descriptors
from tests.compatibility.release import HERE, Release
from tests.compatibility.surface import surface
from tests.compatibility.upgrade import postgres_program
from tests.on_postgres.conftest import Server


def record(release):
    shutil.copytree(HERE / "files", release.folder / "files")
    build_descriptors(release.folder / "protos.binpb.gz")
    release.write_list("surface.txt", surface())
    with asyncio.Runner(loop_factory=async_solipsism.EventLoop) as runner:
        rows, ending = runner.run(story.tell(release))
    release.write("story.json.gz", json.dumps(ending, indent=1).encode())
    with _scratch() as folder:
        _record_sqlite(release, rows, folder)
    with _scratch() as folder:
        _record_postgres(release, rows, folder)
    with _scratch() as folder:
        release.write("local-task.tar.gz", local_task.pack(folder))
    with _scratch() as folder:
        release.write_list("json-keys.txt", json_keys(folder))


@contextlib.contextmanager
def _scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def _store(rows, backend_of):
    for service, changes in rows.items():
        with contextlib.closing(backend_of(service).claim("127.0.0.1:7400")) as lease:
            asyncio.run(lease.write(changes))


def _record_sqlite(release, rows, folder):
    _store(rows, lambda service: Sqlite(folder / "state.db", service))
    with contextlib.closing(sqlite3.connect(folder / "state.db")) as connection:
        release.write("sqlite.sql.gz", "\n".join(connection.iterdump()).encode())
    config = folder / "config.json"
    config.write_text(json.dumps({"store": f"sqlite:///{folder}/state.db"}))
    assert main.run(["backup", str(release.folder / "backup"), "--config", str(config)]) == 0


def _record_postgres(release, rows, folder):
    server = Server(str(folder))
    try:
        url = server.new_database()
        _store(rows, lambda service: Postgres(url, service, 10))
        command = [postgres_program("pg_dump"), "--no-owner", url]
        release.write("postgresql.sql.gz", subprocess.check_output(command))
    finally:
        server.crash()


if __name__ == "__main__":
    [target] = sys.argv[1:] or [HERE / "releases" / metadata.version("changeover")]
    if Path(target).exists():
        sys.exit(f"{target} exists, and a release is recorded once; raise the version first")
    with _scratch() as draft:
        record(Release(draft))
        shutil.copytree(draft, target)
