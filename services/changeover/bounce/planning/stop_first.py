"""Stopping a task before its replacement has started, which is worth it only if it makes room."""

from collections.abc import Sequence
from typing import NamedTuple

from changeover import api
from changeover.bounce.planning.feedback import Feedback, RoomQuestion, is_crowded
from changeover.bounce.planning.snapshot import AppSnapshot
from changeover.bounce.planning.stops import cause_of, method_of, plan_rollback_stops, plan_stops


class EarlyStops(NamedTuple):
    """The tasks to stop beyond the usual ones."""

    tasks: Sequence[str] = ()
    in_vain: api.Blocker | None = None  # Why stopping more would make no room.
    question: RoomQuestion | None = None  # What must be known before more can be stopped.


def must_stop_first(app: AppSnapshot, placement: api.Blocker | None) -> bool:
    if method_of(app) == api.BounceSettings.METHOD_UPTHENDOWN and not app.is_held:
        return False
    return app.surge == 0 or (is_crowded(placement) and app.survey.live <= app.size)


def plan_early_stops(app: AppSnapshot, usual: Sequence[str], feedback: Feedback) -> EarlyStops:
    if rejected := plan_rollback_stops(app, usual):  # They go whether or not that makes room.
        return EarlyStops(rejected)
    if not must_stop_first(app, feedback.placement):
        return EarlyStops()
    early = _beyond(usual, plan_stops(app, stop_first=True))
    # A drain or a replacement wants the task gone for its own sake; a rollout only wants its room.
    moves = [name for name in early if cause_of(app, name) != api.CAUSE_ROLLOUT]
    if len(moves) == len(early):
        return EarlyStops(moves)

    going = [*app.survey.draining, *usual]
    question = _question(app, going, early)
    if (landing := feedback.landings.get(question)) is None:
        return EarlyStops(moves, question=question)
    if _makes_room(app, going, landing):
        return EarlyStops(early)
    otherwise = EarlyStops(moves, in_vain=landing.blocker)
    return otherwise if going or app.is_stateful else _aim_at_room(app, feedback, otherwise)


def _aim_at_room(app: AppSnapshot, feedback: Feedback, otherwise: EarlyStops) -> EarlyStops:
    """The room may be on particular hosts: see where the new tasks would go with all old gone."""
    question = _question(app, [], app.leaving)
    if (landing := feedback.landings.get(question)) is None:
        return otherwise._replace(question=question)
    if not landing.placed:
        return otherwise
    aimed = plan_stops(app, stop_first=True, from_hosts=[task.host for task in landing.placed])
    question = _question(app, [], aimed)
    if (landing := feedback.landings.get(question)) is None:
        return otherwise._replace(question=question)
    return EarlyStops(aimed) if _makes_room(app, [], landing) else otherwise


def _beyond(usual: Sequence[str], stops: Sequence[str]) -> list[str]:
    already = set(usual)
    return [name for name in stops if name not in already]


def _question(app: AppSnapshot, going: Sequence[str], stopped: Sequence[str]) -> RoomQuestion:
    ended = (*going, *stopped)
    replaced = stopped if app.is_stateful else ended
    return RoomQuestion(tuple(app.tasks[name].slot for name in replaced), ended)


def _makes_room(app: AppSnapshot, going: Sequence[str], landing: api.GroupPlacement) -> bool:
    if app.is_stateful:
        return not landing.unplaced_task_ids
    return len(landing.placed) > len(going)
