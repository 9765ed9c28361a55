"""Ended tasks leave the record, with their logs: after an hour, or sooner if there are many."""

import asyncio
import itertools
from collections.abc import Iterator, Mapping

from changeover import api
from changeover.cluster.connection import Connection
from changeover.cluster.record import ClusterRecord
from changeover.fastcore import TaskFacts
from changeover.runtime.environment import Environment
from changeover.specs.units import HOUR, MINUTE, SECOND

_KEEP_FOR = HOUR
_CROWD = 10_000
# Its owner asked for a kill. But a failure is news, which must outlast the owner's restart.
_KEEP_KILLED_AT_LEAST = 5 * SECOND
_KEEP_FAILED_AT_LEAST = 2 * MINUTE
_PRUNE_SECONDS = 5
_TASKS_PER_STEP = 5000


async def prune_ended_tasks(
    env: Environment, record: ClusterRecord, connections: Mapping[str, Connection]
) -> None:
    while True:
        await asyncio.sleep(_PRUNE_SECONDS)
        while expired := list(itertools.islice(_expired(record, env.clock()), _TASKS_PER_STEP)):
            by_cluster: dict[str, dict[str, None]] = {}
            for task in expired:
                by_cluster.setdefault(task.cluster, {})[task.id] = None
            for cluster, task_ids in by_cluster.items():
                record.tasks.forget(task_ids)
                if cluster in connections:
                    forget = api.Operation.Forget(task_ids=task_ids)
                    connections[cluster].outbox.send(api.Operation(forget=forget))
            record.publish()
            await asyncio.sleep(0)


def _expired(record: ClusterRecord, now: int) -> Iterator[TaskFacts]:
    for ended, least in (
        (record.killed, _KEEP_KILLED_AT_LEAST),
        (record.failed, _KEEP_FAILED_AT_LEAST),
    ):
        while ended and now - ended[0][0] >= (least if len(ended) > _CROWD else _KEEP_FOR):
            ended_at, task_id = ended.popleft()
            encoded = record.tasks.encoded.get(task_id)
            # It may have come back to life since.
            if encoded and not (task := TaskFacts(encoded)).is_live and task.ended_at == ended_at:
                yield task
