"""Says what an app is waiting for, and whether waiting will help. Pure."""

from collections import Counter
from collections.abc import Iterator, Sequence

from changeover import api
from changeover.bounce.apps import before_rollout, canary_steps, rollouts
from changeover.bounce.planning.feedback import Feedback
from changeover.bounce.planning.snapshot import AppSnapshot
from changeover.bounce.planning.starts import Start
from changeover.bounce.planning.stop_first import must_stop_first
from changeover.bounce.planning.stops import cannot_go_down
from changeover.fastcore import TaskFacts
from changeover.specs.policies import available_at, describe_cause
from changeover.specs.predicates import copy_of
from changeover.specs.text import counted, listed
from changeover.specs.units import format_duration, format_time, nanos, timestamp

Blocker = api.Blocker

_MOST_HOLDERS = 10
_MOST_ASKED = 5  # Of the tasks that are starting, for their engine's word on why.


def diagnose(app: AppSnapshot, feedback: Feedback, backing_off: Sequence[Start]) -> list[Blocker]:
    """The most telling reason first."""
    at_a_standstill = not (backing_off or _is_in_motion(app, feedback))
    obstacles = [copy_of(blocker) for blocker in _obstacles(app, feedback)]
    lasting = [blocker for blocker in obstacles if _is_lasting(blocker)]
    for blocker in obstacles:
        blocker.stuck = at_a_standstill and len(lasting) == len(obstacles)
        if blocker.kind == Blocker.KIND_FROZEN and app.is_going_back:
            blocker.message += f", and `changeover rollback {app.name} --despite-freeze` passes it"
    blockers = [
        *_hold(app),
        *obstacles,
        *_canary(app),
        *map(copy_of, feedback.traffic),
        *_pins(app, at_a_standstill),
        *_permits_of_others(app),
        *_waits(app, backing_off),
        *_crash_loops(app),
    ]
    for blocker in blockers:
        blocker.app = app.name
    return blockers


def status_of(app: AppSnapshot, blockers: Sequence[Blocker]) -> api.AppStatus:
    if any(blocker.stuck for blocker in blockers):
        phase = api.AppStatus.PHASE_STUCK
    elif blockers or not app.is_at_rest or rollouts.is_live(app.app.rollout) or app.is_deleting:
        phase = api.AppStatus.PHASE_CHANGING
    else:
        phase = api.AppStatus.PHASE_STEADY
    return api.AppStatus(
        observed_revision=app.app.revision,
        phase=phase,
        new=app.tally.new,
        old=app.tally.old,
        unhappy=app.tally.unhappy,
        draining=app.tally.draining,
        at_risk=app.tally.at_risk,
        available=app.available,
        floor=app.floor,
        blockers=blockers,
        replacing=len(app.replacements),
        available_by_version=_available_by_version(app),
    )


def _available_by_version(app: AppSnapshot) -> Counter[str]:
    if not rollouts.was_given_up(app.app.rollout):
        return Counter()
    available = (*app.survey.staying_happy, *app.survey.leaving_at_risk)
    return Counter(app.tasks[name].version for name in available)


def _is_in_motion(app: AppSnapshot, feedback: Feedback) -> bool:
    """Something is under way that will change the picture by itself."""
    survey = app.survey
    unsettled = survey.staying_unhappy + survey.leaving_unhappy + survey.broken
    return bool(
        survey.draining
        or feedback.room_is_coming
        or feedback.is_overtaken
        or app.unpinned(unsettled)
    )


def _is_lasting(blocker: Blocker) -> bool:
    if blocker.kind == Blocker.KIND_FLOOR:
        return not (blocker.holders or blocker.HasField("until_time"))
    return blocker.stuck or blocker.kind in (Blocker.KIND_NO_ROOM, Blocker.KIND_SETTINGS)


def _hold(app: AppSnapshot) -> Iterator[Blocker]:
    waits = {blocker.message: blocker for blocker in (*app.rollout_waits, *app.growth_waits)}
    yield from map(copy_of, waits.values())
    if app.is_unprepared and rollouts.was_given_up(app.app.rollout) and not app.good_version:
        yield before_rollout.blocker_of(app.app)
    if rollouts.is_suspended(app.app.rollout):
        paused = app.app.rollout.state == api.Rollout.STATE_PAUSED
        state, command = ("is paused", "resume") if paused else ("awaits a pulse", "pulse")
        message = (
            f"the rollout of {app.name} {state}; `changeover {command} {app.name}` lets it go on"
        )
        yield Blocker(kind=Blocker.KIND_PAUSED, message=message)


def _canary(app: AppSnapshot) -> Iterator[Blocker]:
    if app.split is None:
        return
    blocker, ends_at = Blocker(kind=Blocker.KIND_CANARY), canary_steps.hold_ends_at(app.app)
    if not canary_steps.is_holding(app.app):
        waits = "its hold begins once all are"
    elif ends_at is None:
        waits = f"it holds until `changeover promote {app.name}`"
    elif app.now < ends_at:
        waits = f"it holds until {format_time(ends_at)}"
        blocker.until_time.CopyFrom(timestamp(ends_at))
    elif app.step_waits:
        waits = f"its hold is over, but {app.step_waits[0].message}"
    else:
        waits = "its hold is over, and it goes on once all are available and the evidence passes"
    numbers = f"{app.split.available} of {counted(app.split.wanted, 'task')} of the new version"
    evidence = "".join(f"; {each.message}" for each in app.app.rollout.canary.evidence)
    blocker.message = f"{canary_steps.position(app.app)}: {numbers} available; {waits}{evidence}"
    yield blocker


def _obstacles(app: AppSnapshot, feedback: Feedback) -> Iterator[Blocker]:
    if feedback.placement:
        yield feedback.placement
    yield from {blocker.kind: blocker for blocker in reversed(feedback.refusals)}.values()
    if feedback.refusals or not app.has_tasks_to_remove:
        return
    if app.outdated and not app.is_held and cannot_go_down(app):
        message = f"downthenup must stop every task of {app.name}, but its SLA keeps {app.floor}"
        yield Blocker(kind=Blocker.KIND_SETTINGS, message=f"{message}; change one or the other")
    elif must_stop_first(app, feedback.placement) and app.available <= app.floor:
        yield _no_slack(app)


def _no_slack(app: AppSnapshot) -> Blocker:
    blocker = Blocker(kind=Blocker.KIND_FLOOR, available=app.available, required=app.floor)
    why = "max_surge is 0" if app.surge == 0 else "there is no room"
    blocker.message = (
        f"{app.name} cannot start a replacement first, as {why}, nor stop a task first: it has "
        f"{app.available} available and must keep {app.floor}"
    )
    for task in map(app.tasks.__getitem__, app.survey.draining[:_MOST_HOLDERS]):
        blocker.holders.add(task_id=task.id, holder=task.holder, cause=task.cause)
    if (down := app.size - app.available) > 0 and rollouts.is_live(app.app.rollout):
        blocker.message += f"; its rollout to {app.version} has {counted(down, 'task')} down"
    return blocker


def _pins(app: AppSnapshot, at_a_standstill: bool) -> Iterator[Blocker]:
    if not app.is_stateful:
        return
    for name in filter(app.is_pinned, (*app.leaving, *app.survey.broken)):
        task = app.tasks[name]
        back = "undrained" if app.is_draining(task.host) else "open to tasks"
        yield Blocker(
            kind=Blocker.KIND_PINNED,
            stuck=at_a_standstill,
            message=(
                f"{name} is pinned to {task.host} by its volume. `changeover replace {name}` stops "
                f"it until the host is {back}; after `changeover reservations release "
                f"{app.name} {task.slot}` it starts empty elsewhere instead"
            ),
        )


def _permits_of_others(app: AppSnapshot) -> Iterator[Blocker]:
    held = [app.permits[name] for name in app.survey.staying_unhappy if name in app.permits]
    if not held:
        return
    whose = listed([f"{permit.task_id} by {permit.holder}" for permit in held])
    blocker = Blocker(
        kind=Blocker.KIND_HELD,
        message=f"permits are held on {whose}; a task does not count as available until its "
        "permit ends, or `changeover permits release` gives it back",
    )
    for permit in held[:_MOST_HOLDERS]:
        blocker.holders.add(task_id=permit.task_id, holder=permit.holder, cause=permit.cause)
    yield blocker


def _waits(app: AppSnapshot, backing_off: Sequence[Start]) -> Iterator[Blocker]:
    if streaks := [app.streaks.of(version)[slot] for slot, version in backing_off]:
        first = min(streaks, key=lambda streak: streak.retry_at).whole
        times = counted(first.count or first.lost_offers, "time")
        yield Blocker(
            kind=Blocker.KIND_BACKOFF,
            until_time=first.retry_time,
            message=(
                f"{counted(len(streaks), 'task')} of {app.name} failed "
                f"({first.message or 'no reason given'}; {times} in a row); "
                f"the next try is at {format_time(nanos(first.retry_time))}"
            ),
        )
    awaited = [app.tasks[name] for name in reversed(app.starting)]
    if unreachable := [task for task in awaited if task.state == api.Task.STATE_UNREACHABLE]:
        yield _unreachable(app, unreachable)
    if starting := [task for task in awaited if task.state != api.Task.STATE_UNREACHABLE]:
        yield _starting(app, starting)
    if stopping := [app.tasks[name] for name in app.survey.draining]:
        causes = listed(
            sorted({describe_cause(cause) for cause in {task.cause for task in stopping}})
        )
        message = f"waiting for {counted(len(stopping), 'task')} of {app.name} to drain and stop"
        yield Blocker(kind=Blocker.KIND_STOPPING, message=f"{message} (for {causes})")


def _crash_loops(app: AppSnapshot) -> Iterator[Blocker]:
    versions = [app.version_to_start]
    if rollouts.is_live(app.app.rollout):  # The last good version may be started beside it.
        versions.append(app.good_version)
    if loops := app.streaks.crash_loops(versions, app.size, app.now):
        worst = max(loops, key=lambda streak: streak.crashes).whole
        yield Blocker(
            kind=Blocker.KIND_CRASH_LOOP,
            until_time=timestamp(max(streak.calm_at for streak in loops)),
            message=(
                f"tasks of {app.name} keep failing in {counted(len(loops), 'slot')}, up to "
                f"{worst.crashes} times in a row ({worst.message or 'no reason given'})"
            ),
        )


def _unreachable(app: AppSnapshot, tasks: list[TaskFacts]) -> Blocker:
    hosts = listed(sorted({task.host for task in tasks}))
    message = f"{counted(len(tasks), 'task')} of {app.name} on {hosts} cannot be reached"
    if app.is_stateful:
        outcome = "one with a volume is waited for"
    else:
        lost_at = app.survey.first_unreachable_at + nanos(app.spec.lost_after)
        outcome = f"`lost_after` gives up on the first at {format_time(lost_at)}"
    return Blocker(kind=Blocker.KIND_STARTING, message=f"{message}; {outcome}")


def _starting(app: AppSnapshot, tasks: list[TaskFacts]) -> Blocker:
    message = f"waiting for {counted(len(tasks), 'task')} of {app.name} to become available"
    blocker = Blocker(kind=Blocker.KIND_STARTING, message=message)
    if warming := [
        t.healthy_at
        for t in tasks
        if t.health == api.Task.HEALTH_HEALTHY and t.routing != api.Task.ROUTING_NOT_ROUTED
    ]:
        until = available_at(app.spec.sla, min(warming))
        blocker.until_time.CopyFrom(timestamp(until))
        uptime = format_duration(nanos(app.spec.sla.min_uptime))
        blocker.message += f" (the next reaches min_uptime, {uptime}, at {format_time(until)})"
    elif said := next(filter(None, (task.record().message for task in tasks[:_MOST_ASKED])), ""):
        blocker.message += f" ({said})"
    return blocker
