from changeover.runtime.storage.sqlite import Sqlite
from tests.end_to_end.restoring import restore_an_old_backup
from tests.on_postgres.replicated import Replicated


def test_a_backup_is_restored_to_an_emptied_database_and_also_to_sqlite(server, url, tmp_path):
    name = url.rpartition("@/")[2].partition("?")[0]
    with Replicated(tmp_path, url) as deployment:

        def stop():
            for process in deployment.processes.values():
                process.terminate()
            assert [process.wait() for process in deployment.processes.values()] == 10 * [0]

        def lose():
            server.administer(f"DROP DATABASE {name} WITH (FORCE)")
            server.administer(f"CREATE DATABASE {name} OWNER changeover")

        flags = ("--config", deployment.config)
        restore_an_old_backup(deployment, stop, lose, deployment.revive, flags)

    deployment.run("restore", "state.backup")
    moved = Sqlite(deployment.home.path / "state/bounce.db", "bounce").snapshot()
    assert ("app", "web") in [row[:2] for row in moved]
