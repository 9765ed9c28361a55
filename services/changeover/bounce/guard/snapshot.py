"""What a guarded workload's next step depends on, read from the real cluster or a supposed one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from changeover import api
from changeover.bounce.maintenance import drain_step
from changeover.fastcore import NEVER, TaskFacts, TaskTable
from changeover.specs.guarded import GUARD
from changeover.specs.policies import available_at, cutoff


class View(NamedTuple):
    """The cluster, real or supposed."""

    table: TaskTable
    is_draining: Callable[[str], bool]
    is_cordoned: Callable[[str], bool]
    drains: Mapping[str, api.Drain]


@dataclass(frozen=True)
class Leaver:
    """A task that someone wants gone, or that is already out of service."""

    facts: TaskFacts
    is_available: bool
    is_evicted: bool  # By an eviction, or by a drain of ours.
    awaits_cordon: bool  # Its replacement could still land on the same host.
    drain: api.Drain | None
    force: api.Force | None


@dataclass(frozen=True)
class Snapshot:
    """All that the guard's step may know of one workload."""

    workload: api.GuardedWorkload
    leavers: Sequence[Leaver]
    available: int
    next_available_at: int | None  # When time alone makes another task available.
    now: int


def guarded_tasks(table: TaskTable, app: str) -> list[TaskFacts]:
    return [task for task in table.tasks(app).values() if task.owner == GUARD]


def snapshot_of(workload: api.GuardedWorkload, view: View, now: int) -> Snapshot:
    table, since = view.table, cutoff(workload.policy, now)
    outdated, leavers = set(workload.outdated_task_ids), []
    for task in guarded_tasks(table, workload.app):
        is_evicted = task.eviction_requested or view.is_draining(task.host)
        if task.is_written_off or not (is_evicted or task.holder == GUARD or task.id in outdated):
            continue
        is_closed = task.eviction_requested or view.is_cordoned(task.host)
        drain = view.drains.get(task.host)
        leaver = Leaver(
            facts=task,
            is_available=table.is_available(task.id, since),
            is_evicted=is_evicted,
            awaits_cordon=is_evicted and not is_closed,
            drain=drain,
            force=drain_step.force_of(drain, now),
        )
        leavers.append(leaver)
    warming = table.next_warming(workload.app, since)
    next_available_at = None if warming == NEVER else available_at(workload.policy, warming)
    return Snapshot(workload, leavers, table.available(workload.app, since), next_available_at, now)
