"""Which tasks to stop, in what order, and why."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from changeover import api
from changeover.bounce.planning import methods
from changeover.bounce.planning.snapshot import AppSnapshot
from changeover.bounce.planning.spread import most_crowded_first

Settings = api.BounceSettings


class _Leaving(NamedTuple):
    """The tasks that are to go and are able to. Each list has the first to remove first."""

    happy: list[str]
    at_risk: list[str]
    unhappy: list[str]

    def counts(self) -> methods.Old:
        return methods.Old(*map(len, self))

    def first(self, counts: methods.Old) -> list[str]:
        return [
            *self.unhappy[: counts.unhappy],
            *self.at_risk[: counts.at_risk],
            *self.happy[: counts.happy],
        ]


def plan_stops(
    app: AppSnapshot, stop_first: bool = False, from_hosts: Sequence[str] = ()
) -> list[str]:
    """The tasks to ask the gate for, in order. Among equals, those on `from_hosts` go first.

    The app keeps its full size available; or with `stop_first`, only its floor.
    """
    surplus = _surplus(app)
    leaving = _leaving(app, stop_first, from_hosts)
    to_keep = min(app.floor, app.size) if stop_first else app.size
    pinned = len(app.survey.leaving_at_risk) - len(leaving.at_risk)
    remaining = len(_without(app.survey.staying_happy, surplus)) + pinned

    # The method says when other versions go. Whatever it is, other moves cross over.
    by_method = _by_method(app, leaving, to_keep, remaining)
    if method_of(app) == Settings.METHOD_UPTHENDOWN and not by_method:
        remaining = 0  # No new task counts until all of them do.
    crossed_over = leaving.first(methods.all_but(to_keep - remaining, leaving.counts()))
    in_order = [*_useless(app), *surplus, *crossed_over, *_moved(app, leaving), *by_method]
    return list(dict.fromkeys(in_order))


def without_spares(app: AppSnapshot, stops: list[str], is_crowded: bool) -> list[str]:
    """A canary's stable twin stays, unless the cluster has no other room for what must start."""
    if app.split is None or is_crowded:
        return stops
    spares = set(app.split.spares)
    return [name for name in stops if name not in spares]


def plan_rollback_stops(app: AppSnapshot, usual: Sequence[str]) -> list[str]:
    """Beyond the usual stops: as much of the rejected version as the floor can spare."""
    if not app.is_rolling_back or method_of(app) != Settings.METHOD_CROSSOVER:
        return []
    survey, going = app.survey, set(usual)

    def rejected(task_ids: list[str]) -> list[str]:
        outdated = filter(app.is_outdated, app.unpinned(task_ids))
        return [name for name in outdated if name not in going]

    available = (*survey.staying_happy, *survey.leaving_happy, *survey.leaving_at_risk)
    slack = len(set(available) - going) - min(app.floor, app.size)
    serving = rejected(survey.leaving_at_risk)
    serving += _in_stop_first_order(app, rejected(survey.leaving_happy))
    return rejected(survey.leaving_unhappy) + serving[: max(slack, 0)]


def method_of(app: AppSnapshot) -> Settings.Method.ValueType:
    if app.split:
        return Settings.METHOD_CROSSOVER
    method = app.spec.bounce.method
    # Upthendown would keep a rejected version in service until the very end.
    is_too_slow = app.is_rolling_back and method == Settings.METHOD_UPTHENDOWN
    is_crossover = method == Settings.METHOD_CROSSOVER or is_too_slow or not app.outdated
    return Settings.METHOD_CROSSOVER if is_crossover else method


def cannot_go_down(app: AppSnapshot) -> bool:
    """Downthenup could only take the app to its floor and leave it there."""
    return app.spec.bounce.method == Settings.METHOD_DOWNTHENUP and app.floor > 0


def cause_of(app: AppSnapshot, task_id: str) -> api.Cause.ValueType:
    task = app.tasks[task_id]
    if app.is_deleting:
        return api.CAUSE_DELETE
    if task_id in app.replacements:
        return api.CAUSE_REPLACE
    is_unwell = task.health == api.Task.HEALTH_FAILING or task.state == api.Task.STATE_UNREACHABLE
    if app.is_going_back and task.version != app.version and not is_unwell:
        return api.CAUSE_ROLLOUT  # Even from a draining host: it may pass a window or a freeze.
    if app.must_leave_host(task):
        return api.CAUSE_DRAIN
    if is_unwell:
        return api.CAUSE_HEALTH
    if task.version != app.version and not app.is_held:
        return api.CAUSE_ROLLOUT
    return api.CAUSE_SCALE_DOWN


def plan_trial(app: AppSnapshot) -> str | None:
    """The failing old task to give up, though the brake spares it, so that a fix can be tried.

    There is one only while all that the rollout has started is available. So if it is the checks
    that are broken, a rollout costs one task.
    """
    survey, version = app.survey, app.version
    unsettled = survey.staying_unhappy or survey.leaving_unhappy or survey.draining
    if app.is_held or survey.live < app.size or unsettled:
        return None
    proven = {app.tasks[name].slot for name in survey.staying_happy}
    broken = [app.tasks[name] for name in survey.broken]
    is_backing_off = app.streaks.failed_slots(version) - proven
    if is_backing_off or any(task.version == version or not task.was_healthy for task in broken):
        return None
    failing = (task.id for task in broken if task.health == api.Task.HEALTH_FAILING)
    return min(failing, default=None)


def _without(task_ids: list[str], others: Sequence[str]) -> Collection[str]:
    return set(task_ids).difference(others) if others else task_ids


def _leaving(app: AppSnapshot, stop_first: bool, from_hosts: Sequence[str]) -> _Leaving:
    survey = app.survey
    happy = app.unpinned(survey.leaving_happy)
    if stop_first:
        happy = _in_stop_first_order(app, happy)
    if from_hosts:
        rank = {host: index for index, host in enumerate(dict.fromkeys(from_hosts))}
        happy = sorted(happy, key=lambda name: rank.get(app.tasks[name].host, len(rank)))
    return _Leaving(
        happy, app.unpinned(survey.leaving_at_risk), app.unpinned(survey.leaving_unhappy)
    )


def _in_stop_first_order(app: AppSnapshot, task_ids: Sequence[str]) -> list[str]:
    """Those that no slot needs, and then the others so as to keep the spread."""
    if app.spec.sla.one_at_a_time:  # The gate lets one zone go short at a time.
        return list(task_ids)
    covered = {app.tasks[name].slot for name in app.survey.staying_happy}
    spare, needed = list[str](), list[str]()
    for name in task_ids:
        slot = app.tasks[name].slot
        (spare if slot in covered or slot >= app.size else needed).append(name)
    return spare + most_crowded_first(app, needed, app.survey.staying_happy)


def _by_method(app: AppSnapshot, leaving: _Leaving, to_keep: int, remaining: int) -> list[str]:
    method = method_of(app)
    chosen = leaving.first(methods.to_drain(method, app.size, to_keep, remaining, leaving.counts()))
    if method in (Settings.METHOD_CROSSOVER, Settings.METHOD_UPTHENDOWN):
        return chosen
    return [] if cannot_go_down(app) else list(filter(app.is_outdated, chosen))


def _moved(app: AppSnapshot, leaving: _Leaving) -> list[str]:
    """A move is complete once its own replacement is up, however the other slots are doing."""
    if not leaving.at_risk:
        return []
    covered = {app.tasks[name].slot for name in app.survey.staying_happy}
    return [name for name in leaving.at_risk if app.tasks[name].slot in covered]


def _useless(app: AppSnapshot) -> list[str]:
    """They serve nobody, so they go whatever the floor."""
    broken = [
        name
        for name in app.survey.broken
        if not app.is_pinned(name) or app.tasks[name].health == api.Task.HEALTH_FAILING
    ]
    return [*app.survey.lost, *broken, *_unproven_in_the_way(app)]


def _surplus(app: AppSnapshot) -> list[str]:
    beyond = [name for name in app.survey.misnumbered if app.tasks[name].slot >= app.size]
    if app.is_stateful:
        return beyond
    excess = max(app.staying_count - app.size, 0)
    if app.is_suspended or not excess:  # In a pause, both versions stay in the slots that do.
        return beyond[:excess]
    happy = most_crowded_first(app, app.survey.staying_happy)
    return [*app.survey.staying_unhappy, *happy][:excess]


def _unproven_in_the_way(app: AppSnapshot) -> list[str]:
    """In a held rollout, new tasks that never came up hold room that the good version could use."""
    if not app.is_held or app.good_version in ("", app.version):
        return []
    unproven = [
        task.id
        for task in map(app.tasks.__getitem__, app.survey.staying_unhappy)
        if task.version == app.version and not task.was_healthy
    ]
    others = app.staying_count + len(app.leaving) - len(unproven)
    return unproven[: max(app.floor - others, 0)] if app.is_suspended else unproven
