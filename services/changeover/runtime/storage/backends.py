"""The databases behind a store. Each lets one process at a time write a service's records."""

from pathlib import Path

from changeover.internal.v1.config_pb2 import Config
from changeover.runtime.config.home import Home
from changeover.runtime.config.loading import SQLITE, service_config
from changeover.runtime.storage.interface import Backend
from changeover.runtime.storage.sqlite import Sqlite
from changeover.runtime.storage.store import StorageError
from changeover.specs.units import SECOND, nanos


def backend_of(service: str, config: Config, home: Home) -> Backend:
    url = service_config(config, service).store or config.store
    if not url:
        return Sqlite(home.folder("state") / f"{service}.db", service)
    if url.startswith(SQLITE):
        return Sqlite(Path(url.removeprefix(SQLITE)), service)
    try:
        from changeover.runtime.storage.postgres import Postgres
    except ImportError:
        raise StorageError("PostgreSQL needs `pip install 'changeover[postgresql]'`") from None
    return Postgres(url, service, nanos(config.lease) / SECOND)
