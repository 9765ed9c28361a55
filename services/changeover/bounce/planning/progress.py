"""Decides when a rollout has finished or failed."""

from dataclasses import dataclass, replace
from typing import Self

from changeover import api
from changeover.bounce.apps import canary_steps, rollouts
from changeover.bounce.apps.rollouts import PendingEvent
from changeover.bounce.planning.planner import Plan
from changeover.bounce.planning.snapshot import AppSnapshot
from changeover.fastcore import NEVER
from changeover.specs.apps import slow_start_of
from changeover.specs.units import format_duration, nanos


@dataclass(frozen=True)
class Progress:
    """How long a rollout has waited since it last had more new tasks available than ever.

    It is kept in memory only: time that we spent down says nothing about the new version.
    """

    rollout: tuple[int, str, int]  # Its number, version and canary step.
    most_available: int = 0
    waited: int = 0
    waiting_since: int | None = None
    deadline: int = NEVER

    def stopped(self, now: int) -> Self:
        """With its clock stopped."""
        more = 0 if self.waiting_since is None else now - self.waiting_since
        return replace(self, waited=self.waited + more, waiting_since=None, deadline=NEVER)


def conclude(app: AppSnapshot) -> PendingEvent | None:
    """Before planning: has the app's rollout come to an end, or its pulse run out?"""
    rollout = app.app.rollout
    if app.is_deleting:
        return None
    is_active = rollout.state == api.Rollout.STATE_ACTIVE
    is_unproven = not rollouts.is_live(rollout) and app.app.stable_version != app.app.version
    if rollouts.was_given_up(rollout) and app.version_to_start != app.app.version:
        is_unproven = False  # It was rejected, however well its tasks do now.
    if (is_active or (is_unproven and app.size)) and app.has_converged:
        return rollouts.converged(app.state, app.size > 0, app.now)
    streak = app.streaks.worst(app.version)
    if is_active and streak.count >= app.spec.bounce.max_failures:
        reason = f"version {app.app.version} failed {streak.count} times in a row"
        return rollouts.fail(
            app.state, f"{reason} ({streak.message or 'no reason given'})", app.now
        )
    if is_active and (event := _follow_canary(app)):
        return event
    if app.state.HasField("growing_from") and app.available >= app.size:
        app.state.ClearField("growing_from")
        return PendingEvent("app.scaled_up", f"all {app.size} instances are available")
    return rollouts.follow_pulse(app.app, app.now)


def follow(progress: Progress | None, app: AppSnapshot, plan: Plan) -> Progress | None:
    """After planning. The clock runs only while the rollout waits for its own new tasks."""
    if app.app.rollout.state != api.Rollout.STATE_ACTIVE or app.is_held:
        return None
    if canary_steps.is_holding(app.app):
        return None
    identity = (app.app.rollout.number, app.app.version, app.app.rollout.canary.step)
    if progress is None or progress.rollout != identity:
        progress = Progress(identity)
    if app.tally.new > min(progress.most_available, app.size - 1):
        progress = Progress(identity, most_available=app.tally.new)
    progress = progress.stopped(app.now)
    if not (plan.placement or plan.is_backing_off or len(app.starting) > _new_ones_moving(app)):
        return progress
    allowed = _patience(app, plan) + nanos(app.spec.sla.min_uptime)
    return replace(progress, waiting_since=app.now, deadline=app.now + allowed - progress.waited)


def time_out(app: AppSnapshot, plan: Plan) -> PendingEvent | None:
    deadline, blockers = format_duration(_patience(app, plan)), plan.blockers
    reason = f"version {app.app.version} made no progress for {deadline}"
    return rollouts.fail(
        app.state, f"{reason}: {blockers[0].message}" if blockers else reason, app.now
    )


def _follow_canary(app: AppSnapshot) -> PendingEvent | None:
    if canary_steps.is_unfinished(app.app.rollout) and canary_steps.current(app.app) is None:
        return canary_steps.advance(app.app, "no longer has", to_the_end=True)
    if app.split is None or app.split.available < app.split.wanted:
        return None
    if not canary_steps.is_holding(app.app):
        return canary_steps.start_hold(app.app, app.now)
    if canary_steps.has_earned_promotion(app.app, app.now) and not app.step_waits:
        return canary_steps.advance(app.app, "passed")
    return None


def _patience(app: AppSnapshot, plan: Plan) -> int:
    """A start that the app's checks allow for is no lack of progress."""
    deadline = nanos(app.spec.bounce.progress_deadline)
    return deadline if plan.placement else max(deadline, slow_start_of(app.spec))


def _new_ones_moving(app: AppSnapshot) -> int:
    """Their replacements are for a drain, and not for the rollout."""
    return sum(app.tasks[name].version == app.app.version for name in app.survey.leaving_at_risk)
