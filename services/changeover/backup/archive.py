"""Every service's records in one file, whichever database they came from or go to."""

import asyncio
import contextlib
import gzip
import os
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from google.protobuf.message import DecodeError

from changeover.backup.safe_restore import Records, call_off_removals
from changeover.internal.v1.backup_pb2 import Backup
from changeover.internal.v1.config_pb2 import Config
from changeover.runtime.config.home import Home, SetupError
from changeover.runtime.storage import migrations
from changeover.runtime.storage.backends import backend_of
from changeover.runtime.storage.store import StorageError
from changeover.runtime.wire import SERVICES
from changeover.specs.units import format_time, nanos, timestamp
from changeover.yamlfiles.documents import Location, file_error

_MAX_BYTES = 2**31 - 1  # Protobuf's own limit.
# Going back on these would revive revoked tokens, erase the audit trail and readmit old callers.
_NEVER_REWOUND = ("token", "event", "counter", "caller")


def take_backup(config: Config, home: Home, now: int) -> Backup:
    """The services may be running. Callers are read after those they call, so they know no less."""
    backup = Backup(format=migrations.LATEST, time=timestamp(now))
    for service in SERVICES:
        with _naming(service), contextlib.closing(backend_of(service, config, home)) as backend:
            for kind, name, body in backend.snapshot():
                backup.records.add(service=service, kind=kind, name=name, body=body)
    if not backup.records:
        raise SetupError("there is nothing to back up; check CHANGEOVER_HOME, or pass --config")
    return backup


def write_backup(backup: Backup, file: Path) -> None:
    """Whole or not at all, and readable by its owner alone."""
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        draft = Path(folder, "draft")
        draft.touch(mode=0o600)
        with draft.open("wb") as opened:
            opened.write(gzip.compress(backup.SerializeToString(), compresslevel=1))
            opened.flush()
            os.fsync(opened.fileno())
        draft.replace(file)


def read_backup(file: Path) -> Backup:
    try:
        with gzip.open(file) as opened:
            data = bytearray()
            while len(data) <= _MAX_BYTES and (piece := opened.read(2**20)):
                data += piece
        backup = Backup.FromString(bytes(data))
    except (gzip.BadGzipFile, EOFError, zlib.error, DecodeError):
        backup = Backup()
    except OSError as error:
        raise file_error(Location(str(file)), str(error.strerror).lower()) from None
    if not backup.format:
        raise file_error(Location(str(file)), "is not a backup, or is damaged")
    if backup.format not in migrations.VERSIONS:
        raise file_error(Location(str(file)), "was written by a later release")
    return backup


async def restore(
    backup: Backup, services: Sequence[str], config: Config, home: Home, now: int
) -> None:
    """Rewind these services' records. All five are held meanwhile, so none may be running."""
    with contextlib.ExitStack() as cleanup:
        leases, before = {}, dict[str, Records]()
        for service in SERVICES:
            with _naming(service):
                backend = cleanup.enter_context(
                    contextlib.closing(backend_of(service, config, home))
                )
                if (lease := backend.claim("a restore")) is None:
                    raise SetupError(f"the {service} service is running; stop every replica first")
                cleanup.callback(lease.close)
                cleanup.callback(asyncio.create_task(lease.lost()).cancel)  # Keeps up its lease.
                leases[service] = lease
                before[service] = {(kind, name): body for kind, name, body in backend.snapshot()}

        after = {
            service: _rewound(records, backup, service) if service in services else dict(records)
            for service, records in before.items()
        }
        reason = f"restored to {format_time(nanos(backup.time))}; check the apps, then unfreeze"
        try:
            call_off_removals(after, reason, now)
        except DecodeError:
            raise SetupError("a record is damaged; nothing was restored") from None
        # The freeze first, in case we get no further.
        for service in sorted(SERVICES, key=lambda name: name != "sla"):
            with _naming(service):
                await leases[service].write(dict.fromkeys(before[service]) | after[service])


def _rewound(current: Records, backup: Backup, service: str) -> Records:
    kept = _NEVER_REWOUND if current else ()
    return {key: body for key, body in current.items() if key[0] in kept} | {
        (record.kind, record.name): record.body
        for record in backup.records
        if record.service == service and record.kind not in kept
    }


@contextlib.contextmanager
def _naming(service: str) -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        raise SetupError(f"cannot use the store of the {service} service: {error}") from None
