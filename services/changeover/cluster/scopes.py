"""Which apps each call is about, for tokens that are limited to some. Other calls are refused."""

from collections.abc import Iterable

from changeover import api
from changeover.cluster.record import ClusterRecord
from changeover.runtime.auth.scopes import Rules, harmless


def scope_rules(record: ClusterRecord) -> Rules:
    def apps_of(task_ids: Iterable[str]) -> list[str]:
        """The calls find out for themselves, before they wait for anything, if one is unknown."""
        known = record.tasks.encoded
        return [api.Task.FromString(known[name]).app for name in task_ids if name in known]

    async def of_log(request: api.ReadLogRequest) -> list[str]:
        return apps_of([request.task_id])

    async def of_marks(request: api.MarkTrafficRequest) -> list[str]:
        return apps_of(mark.task_id for mark in request.marks)

    async def of_slots(request: api.RenumberTasksRequest) -> list[str]:
        return apps_of(request.slots)

    return {
        "ReadLog": of_log,
        "MarkTraffic": of_marks,
        "RenumberTasks": of_slots,
        **harmless("ListClusters", "ListHosts", "ListTasks", "GetTask", "PreviewEvictions"),
        **harmless("WatchCluster", "WatchEndpoints"),
    }
