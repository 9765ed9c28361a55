"""Which tasks to start, and which withdrawn or misnumbered ones can serve instead."""

import itertools
from typing import NamedTuple

from changeover import api
from changeover.bounce import OWNER
from changeover.bounce.planning import methods
from changeover.bounce.planning.snapshot import AppSnapshot

Settings = api.BounceSettings


class Start(NamedTuple):
    slot: int
    version: str


class Starts(NamedTuple):
    now: list[Start]
    backing_off: list[Start]


def plan_starts(app: AppSnapshot, is_crowded: bool = False) -> Starts:
    """`is_crowded` says that the cluster had no room for the wanted version."""
    survey = app.survey
    slots = survey.vacant_slots + ([] if app.is_stateful else survey.contested_slots)
    if app.growth_waits:
        slots = [slot for slot in slots if slot < app.state.growing_from]
    room = len(slots) if app.is_stateful else app.size + app.surge - _counted(app)
    backfill = _backfill(app, slots, is_crowded)
    if not _may_start(app):
        slots = []
    elif not app.is_stateful:
        slots = slots[: max(app.size - app.staying_count, 0)]
    taken = {start.slot for start in backfill}
    slots = slots[: max(room, 0) + len(taken)]
    version_in = _versions_in_step(app, slots) or _versions_to_keep(app)
    usual = app.version_to_start
    wanted = backfill + [Start(s, version_in.get(s, usual)) for s in slots if s not in taken]
    wanted += _spares(app)

    # A slot that is backing off keeps its share of the room, or a bad version would try them all.
    if not app.streaks:
        return Starts(wanted[: max(room, 0)], [])
    starts = Starts([], [])
    for start in wanted[: max(room, 0)]:
        streak = app.streaks.of(start.version).get(start.slot)
        waits = streak is not None and streak.retry_at > app.now
        (starts.backing_off if waits else starts.now).append(start)
    return starts


def plan_revivals(app: AppSnapshot) -> list[str]:
    """Withdrawn tasks that are wanted again, after a revert, an undrain or a scale-up."""
    lacking = app.size - app.staying_count
    if app.split:
        lacking = min(lacking, app.split.wanted - len(app.split.canaries))
    if lacking <= 0:
        return []
    wanted = [
        task.id
        for task in map(app.tasks.__getitem__, reversed(app.survey.draining))
        if task.holder == OWNER
        and not (task.is_forced or task.is_condemned)
        and task.version == (app.version_to_keep or app.version)
        and task.health == api.Task.HEALTH_HEALTHY
        and not (app.must_leave_host(task) or task.id in app.replacements)
        and (task.slot < app.size or not app.is_stateful)
    ]
    return wanted[:lacking]


def plan_renumbering(app: AppSnapshot) -> dict[str, int]:
    """Scaling down keeps the best tasks, whichever slots they had."""
    if app.is_stateful or app.is_suspended or app.staying_count > app.size:
        return {}
    open_slots = itertools.chain(app.survey.vacant_slots, app.survey.contested_slots)
    return dict(zip(app.survey.misnumbered, open_slots, strict=False))


def _counted(app: AppSnapshot) -> int:
    """The tasks that count toward the app's size and surge."""
    if not app.spec.bounce.surge_excludes_stopping:
        return app.survey.live
    return app.survey.live - sum(app.tasks[name].is_condemned for name in app.survey.draining)


def _may_start(app: AppSnapshot) -> bool:
    method = app.spec.bounce.method
    if app.is_unprepared and app.version_to_start == app.version:
        return False
    if app.is_suspended:  # Keep up what ran before, unless the method was taking it down.
        return bool(app.good_version) and methods.may_start(method, old_tasks=1)
    return app.is_held or app.has_begun or methods.may_start(method, app.outdated)


def _versions_in_step(app: AppSnapshot, slots: list[int]) -> dict[int, str]:
    """At a canary step, the slots that the canaries do not need get the stable version."""
    if app.split is None:
        return {}
    failed = app.streaks.failed_slots(app.version)
    for_canaries_first = sorted(slots, key=lambda slot: slot not in failed)
    lacking = app.split.wanted - len(app.split.canaries)
    return dict.fromkeys(for_canaries_first[lacking:], app.good_version)


def _spares(app: AppSnapshot) -> list[Start]:
    """Once every slot is served, each canary gets a stable task beside it again."""
    if app.split is None or app.staying_count < app.size:
        return []
    paired = {app.tasks[name].slot for name in app.split.spares}
    slots = sorted({app.tasks[name].slot for name in app.split.canaries} - paired)
    lacking = app.split.spares_wanted - len(app.split.spares)
    return [Start(slot, app.good_version) for slot in slots if slot < app.size][:lacking]


def _versions_to_keep(app: AppSnapshot) -> dict[int, str]:
    """During a pause, a new task that has to move is replaced by its like."""
    if not app.is_suspended:
        return {}
    moving = (app.tasks[name] for name in app.survey.leaving_at_risk)
    return {task.slot: task.version for task in moving if task.version == app.version}


def _backfill(app: AppSnapshot, slots: list[int], is_crowded: bool) -> list[Start]:
    """The last good version starts again only if the new one cannot bring the app to its floor."""
    good = app.good_version
    if app.is_held or app.split or good in ("", app.version) or app.available >= app.floor:
        return []
    if app.spec.bounce.method not in (Settings.METHOD_CROSSOVER, Settings.METHOD_UPTHENDOWN):
        return []
    # If it fails more often itself, it would keep out for ever the version that may mend the app.
    failures, of_good = (app.streaks.worst(version).count for version in (app.version, good))
    if not (is_crowded or failures >= max(of_good, 1)):
        return []
    if not app.is_stateful:  # A slot may hold an unproven new task beside the old one.
        slots = slots + [app.tasks[name].slot for name in app.survey.staying_unhappy]
    covered = {app.tasks[name].slot for name in app.leaving}
    short = min(app.floor, app.size) - len(app.survey.staying_happy) - len(app.leaving)
    free = [slot for slot in dict.fromkeys(slots) if slot not in covered and slot < app.size]
    return [Start(slot, good) for slot in free[: max(short, 0)]]
