"""The one plan for an app. The loop carries it out, a preview plays it, and `explain` prints it.

Replacements start first, and an old task goes once the app has its full size available without it.
Only an app that has no room to run ahead stops first, and then only down to its floor.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from changeover import api
from changeover.bounce import OWNER
from changeover.bounce.maintenance.drain_step import force_of
from changeover.bounce.planning import diagnosis, starts, stops
from changeover.bounce.planning.feedback import Feedback, RoomQuestion, is_crowded
from changeover.bounce.planning.snapshot import AppSnapshot
from changeover.bounce.planning.starts import Start
from changeover.bounce.planning.stop_first import plan_early_stops

# Where a group's tasks would land if these other tasks had ended.
Preview = Callable[[api.TaskGroup, Sequence[str]], Awaitable[api.GroupPlacement]]


class Removal(NamedTuple):
    """A task to ask the gate for."""

    task_id: str
    cause: api.Cause.ValueType
    force: api.Force | None = None


@dataclass(frozen=True)
class Plan:
    """The next steps, in the order in which to take them, and what blocks the rest.

    Each kind of step changes what the later kinds should be, so plan again after taking one.
    """

    runs_before_rollout: bool
    revivals: Sequence[str]  # Withdrawn tasks to put back in service.
    renumbering: Mapping[str, int]  # Tasks' new slots.
    starts: Sequence[Start]
    removals: Sequence[Removal]
    blockers: Sequence[api.Blocker]  # The most telling first.
    placement: api.Blocker | None  # Why the wanted version cannot be placed, as far as is known.
    is_backing_off: bool
    question: RoomQuestion | None  # With its answer, there may be more removals.


def plan(app: AppSnapshot, feedback: Feedback) -> Plan:
    unplaced = feedback.placement
    if app.split and app.staying_count >= app.size:  # Only a spare lacks room, and that can wait.
        feedback = replace(feedback, placement=None)
    due, backing_off = starts.plan_starts(app, is_crowded(feedback.placement))
    usual = stops.without_spares(app, stops.plan_stops(app), is_crowded(feedback.placement))
    early = plan_early_stops(app, usual, feedback)
    feedback = feedback.with_placement(feedback.placement or early.in_vain)
    # Once a task has missed its deadline to drain, no more are withdrawn.
    is_traffic_stuck = any(blocker.stuck for blocker in feedback.traffic)
    return Plan(
        runs_before_rollout=app.may_prepare,
        revivals=starts.plan_revivals(app),
        renumbering=starts.plan_renumbering(app),
        starts=due,
        removals=_removals(app, [] if is_traffic_stuck else [*usual, *early.tasks], feedback),
        blockers=diagnosis.diagnose(app, feedback, backing_off),
        placement=feedback.placement or unplaced,
        is_backing_off=bool(backing_off),
        question=early.question,
    )


async def answer(
    question: RoomQuestion, app: AppSnapshot, feedback: Feedback, preview: Preview
) -> Feedback:
    landing = await preview(trial_group(app, question.slots), question.ended)
    return replace(feedback, landings={**feedback.landings, question: landing})


def trial_group(app: AppSnapshot, slots: Sequence[int]) -> api.TaskGroup:
    """Tasks of the wanted version, for asking where they would land."""
    group = app.group(app.version)
    for index, slot in enumerate(slots):
        group.tasks.add(id=f"trial.{index}", slot=slot)
    return group


def _removals(app: AppSnapshot, chosen: Sequence[str], feedback: Feedback) -> list[Removal]:
    forces = _forces(app)
    # Asking again for a task that is already draining brings back why it is not killed yet.
    draining = map(app.tasks.__getitem__, app.survey.draining)
    unkilled = [task.id for task in draining if task.holder == OWNER and not task.is_condemned]
    trial = stops.plan_trial(app) if feedback.is_braked else None
    return [
        Removal(
            name,
            api.CAUSE_REPLACE if name == trial else stops.cause_of(app, name),
            forces.get(name),
        )
        for name in dict.fromkeys((*chosen, *unkilled[:1], *forces))
    ]


def _forces(app: AppSnapshot) -> dict[str, api.Force]:
    forces: dict[str, api.Force] = {}
    if not (app.replacements or app.drains):
        return forces
    for task in map(app.tasks.__getitem__, app.moving):
        named = app.replacements.get(task.id)
        is_named = named is not None and named.HasField("force")
        force = named.force if named and is_named else force_of(app.drains.get(task.host), app.now)
        if force and not task.is_condemned:
            forces[task.id] = force
    return forces
