"""The schema's history. Alembic is slow to import, so it is left alone while there is no work."""

from collections.abc import Callable
from pathlib import Path

from changeover.runtime.storage.store import StorageError

VERSIONS = ("1", "2")
LATEST = VERSIONS[-1]


def has_records(version: str | None) -> bool:
    """Whether a database at this version has any that we can read. It has none before its first."""
    if version not in (None, *VERSIONS):
        raise StorageError(f"it was written by a later release (its format is {version})")
    return version is not None


def upgrade(dialect: str, connect: Callable[[], object], lock: str, version_table: str) -> None:
    """In one transaction, whose first statement keeps out any other process that would."""
    import sqlalchemy
    from alembic import command
    from alembic.config import Config
    from alembic.util import CommandError

    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    engine = sqlalchemy.create_engine(dialect, creator=connect, poolclass=sqlalchemy.NullPool)
    try:
        with engine.begin() as connection:
            connection.exec_driver_sql(lock)
            config.attributes.update(connection=connection, version_table=version_table)
            command.upgrade(config, "head")
    except CommandError as error:
        raise StorageError(f"it was written by a later release ({error})") from error
    except sqlalchemy.exc.DBAPIError as error:
        raise StorageError(str(error.orig).partition("\n")[0]) from error
