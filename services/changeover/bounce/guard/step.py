"""A guarded workload's next step. Pure: the loop carries it out, and a preview plays it on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from changeover import api
from changeover.bounce.guard.snapshot import Leaver, Snapshot
from changeover.bounce.maintenance.drain_step import removal_from
from changeover.fastcore import TaskFacts
from changeover.specs.guarded import GUARD, guard_record
from changeover.specs.policies import record_floor
from changeover.specs.predicates import copy_of
from changeover.specs.text import listed
from changeover.specs.units import format_duration, format_time, nanos, timestamp

Blocker, Move = api.Blocker, api.Move


@dataclass
class Step:
    holds: list[str] = field(default_factory=list)  # Whole: every other task is given back.
    removals: list[api.Removal] = field(default_factory=list)  # Whole: other kills are cancelled.
    revivals: list[str] = field(default_factory=list)  # Withdrawn, but no longer wanted gone.
    moves: list[api.Move] = field(default_factory=list)
    blockers: list[api.Blocker] = field(default_factory=list)  # Besides the gate's.


def next_step(seen: Snapshot) -> Step:
    workload, step = seen.workload, Step()
    held = {each.task_id: each for each in workload.held_tasks}
    outdated = {task_id: place for place, task_id in enumerate(workload.outdated_task_ids)}
    # A held task would outlive a scale to zero, as its controller no longer sees it.
    can_hold = workload.method == workload.METHOD_REPLACE_FIRST and workload.size > 0
    spare = seen.available - workload.size

    def turn(leaver: Leaver) -> tuple[int, int, str]:
        """Evictions come first, the longest held at their head."""
        name = leaver.facts.id
        return (
            outdated.get(name, -1),
            nanos(held[name].hold_time) if name in held else seen.now,
            name,
        )

    for leaver in sorted(seen.leavers, key=turn):
        task = leaver.facts
        hold = held.get(task.id)
        if task.is_condemned:
            stage, is_to_hold = Move.STAGE_STOPPING, hold is not None
        elif task.id in outdated:
            stage, is_to_hold = Move.STAGE_AT_GATE, False
        elif not leaver.is_evicted:
            step.revivals.append(task.id)
            continue
        elif leaver.awaits_cordon:
            stage, is_to_hold = Move.STAGE_REQUESTED, False
        else:
            is_to_hold = hold is not None or not task.is_free_to_remove
            is_replaced = hold is not None and spare >= leaver.is_available
            if workload.eviction_refusal and not task.is_free_to_remove:
                # A kill cannot be taken back, so none is ordered that could not be carried out.
                stage = Move.STAGE_REQUESTED
            elif is_replaced or not can_hold or _need_not_wait(leaver, hold, seen):
                stage, spare = Move.STAGE_AT_GATE, spare - leaver.is_available
            else:
                stage = Move.STAGE_REPLACING
        cause = api.CAUSE_ROLLOUT if task.id in outdated else api.CAUSE_DRAIN
        step.moves.append(Move(task_id=task.id, host=task.host, cause=cause, stage=stage))
        if is_to_hold and can_hold:
            step.holds.append(task.id)
        if stage == Move.STAGE_AT_GATE:
            step.removals.append(removal_from(leaver.drain, task.id, cause, leaver.force))
    step.blockers = _blockers(seen, step.moves)
    return step


def _need_not_wait(leaver: Leaver, hold: api.HeldTask | None, seen: Snapshot) -> bool:
    """For its replacement. Unless it is forced, the floor holds all the same."""
    task = leaver.facts
    if task.is_free_to_remove or task.holder == GUARD or leaver.force:
        return True
    if seen.workload.no_surge_reason:
        return True
    if hold is None:
        return False
    # A rollout spends each surplus as it appears, so waiting for one would be waiting for its end.
    return bool(seen.workload.outdated_task_ids) or seen.now >= nanos(hold.patience_time)


def _blockers(seen: Snapshot, moves: Sequence[api.Move]) -> list[api.Blocker]:
    workload, leavers = seen.workload, {leaver.facts.id: leaver for leaver in seen.leavers}

    def at(stage: api.Move.Stage.ValueType) -> list[TaskFacts]:
        return [leavers[move.task_id].facts for move in moves if move.stage == stage]

    blockers = []
    for task in at(Move.STAGE_REQUESTED):
        if leavers[task.id].awaits_cordon:
            message = f"waiting for {task.host} to be cordoned"
            blockers.append(Blocker(kind=Blocker.KIND_OTHER_WORKLOADS, message=message))
        else:
            message = f"{workload.app} cannot be moved: {workload.eviction_refusal}"
            blockers.append(Blocker(kind=Blocker.KIND_SETTINGS, message=message, stuck=True))
    if workload.start_trouble and (at(Move.STAGE_REPLACING) or at(Move.STAGE_AT_GATE)):
        message = f"in {workload.app}, {workload.start_trouble}"
        blockers.append(Blocker(kind=Blocker.KIND_NO_ROOM, message=message))
    if replacing := at(Move.STAGE_REPLACING):
        blockers.append(_awaited_replacement(seen, replacing))
    for task in at(Move.STAGE_STOPPING)[:5]:
        message = ": ".join(filter(None, (f"{task.id} is stopping", task.record().message)))
        blockers.append(Blocker(kind=Blocker.KIND_STOPPING, message=message))
    for blocker in blockers:
        blocker.app = workload.app
    return blockers


def _awaited_replacement(seen: Snapshot, tasks: Sequence[TaskFacts]) -> api.Blocker:
    workload = seen.workload
    blocker = Blocker(
        kind=Blocker.KIND_STARTING,
        message=(
            f"a replacement for {listed([task.id for task in tasks], 3)} is not available yet, "
            f"so {workload.app} has {seen.available} available for a size of {workload.size}"
        ),
    )
    if when := seen.next_available_at:
        uptime = format_duration(nanos(workload.policy.min_uptime))
        blocker.until_time.CopyFrom(timestamp(when))
        blocker.message += f"; another task reaches min_uptime ({uptime}) at {format_time(when)}"
    return blocker


def with_outlook(refusal: api.Blocker, workload: api.GuardedWorkload) -> api.Blocker:
    """The gate's refusal, with what only the guard knows: that no replacement will come first."""
    blocker = copy_of(refusal)
    if blocker.kind == Blocker.KIND_FLOOR and workload.no_surge_reason:
        blocker.message += f"; no replacement starts first, as {workload.no_surge_reason}"
        blocker.stuck = record_floor(guard_record(workload)) >= workload.size
    return blocker
