"""The bounce service's side of the SLA gate: records first, then kills that cite them."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence

from changeover import api
from changeover.runtime.environment import Environment
from changeover.runtime.errors import Code, ServiceError
from changeover.runtime.mirror import ClusterMirror
from changeover.runtime.rpc.paging import every_page
from changeover.specs.predicates import copy_of

# What can stop a kill even after its permit has been granted.
_HOLDS = (
    api.Blocker.KIND_FROZEN,
    api.Blocker.KIND_PAUSED,
    api.Blocker.KIND_FLOOR,
    api.Blocker.KIND_WINDOW,
)


class Removals:
    """One owner's records and waiting kills. `apps` may have some from before a restart."""

    def __init__(
        self, env: Environment, mirror: ClusterMirror, owner: str, apps: Iterable[str]
    ) -> None:
        self._owner = owner
        self._mirror = mirror
        self._sla = env.peers.sla()
        self._records: dict[str, api.AppRecord] = {}  # As the SLA service has them.
        self._must_reread = True
        self._may_have_waiting_kills = set(apps)

    async def write_records(self, wanted: Sequence[api.AppRecord]) -> dict[str, ServiceError]:
        """Returns the apps whose records are not in place. They must be left alone."""
        if self._must_reread:
            try:
                pages = every_page(self._sla.ListAppRecords, api.ListAppRecordsRequest())
                self._records = {r.app: copy_of(r) async for page in pages for r in page.records}
                self._must_reread = False
            except ServiceError as error:
                return {record.app: error for record in wanted if not self._is_written(record)}
        stale = [record for record in wanted if not self._is_written(record)]
        errors = await asyncio.gather(*map(self._write, stale))
        return {record.app: error for record, error in zip(stale, errors, strict=True) if error}

    async def delete_record(self, app: str) -> None:
        self._records.pop(app, None)
        self._must_reread = True
        try:
            await self._sla.DeleteAppRecord(api.DeleteAppRecordRequest(app=app, owner=self._owner))
        except ServiceError as error:
            if error.reason != "OTHER_OWNER":  # In which case we have none to delete.
                raise

    async def ask(self, wanted: Mapping[str, list[api.Removal]]) -> dict[str, list[api.Blocker]]:
        """Make these each app's only waiting kills. Returns why some have to wait."""
        request = api.KillTasksRequest(holder=self._owner, min_revision=self._mirror.revision)
        for app, removals in wanted.items():
            if removals or app in self._may_have_waiting_kills:
                version = self._records[app].version if app in self._records else 0
                request.apps.add(
                    app=app, record_version=version, removals=removals, cancel_others=True
                )
                self._may_have_waiting_kills.add(app)
        if not request.apps:
            return {}
        try:
            response = await self._sla.KillTasks(request)
        except ServiceError as error:
            self._must_reread |= error.code == Code.ABORTED
            raise
        await self._mirror.reach(response.revision)
        refusals: dict[str, list[api.Blocker]] = {}
        for permit in response.permits:
            if permit.state == api.Permit.STATE_WAITING or permit.blocker.kind in _HOLDS:
                refusals.setdefault(permit.app, []).append(permit.blocker)
        self._may_have_waiting_kills -= wanted.keys() - refusals.keys()
        return refusals

    async def release(self, task_ids: Sequence[str]) -> None:
        if task_ids:
            request = api.ReleasePermitsRequest(task_ids=task_ids, holder=self._owner)
            await self._mirror.reach((await self._sla.ReleasePermits(request)).revision)

    def _is_written(self, record: api.AppRecord) -> bool:
        known = self._records.get(record.app)
        record.version = known.version if known else 0
        return record == known

    async def _write(self, record: api.AppRecord) -> ServiceError | None:
        self._records.pop(record.app, None)  # Until we hear back, we do not know what it has.
        request = api.SetAppRecordRequest(record=record, expected_version=record.version)
        try:
            self._records[record.app] = (await self._sla.SetAppRecord(request)).record
        except ServiceError as error:
            self._must_reread = True
            return error
        return None
