"""A rollout's way through its canary steps, as changes to an app's state.

Each step starts its canaries, holds once they are available, and ends by time or by promotion.
"""

from changeover import api
from changeover.bounce.apps import rollouts
from changeover.bounce.apps.rollouts import PendingEvent
from changeover.internal.v1.state_pb2 import AppState
from changeover.runtime.errors import refused
from changeover.specs.canaries import is_judged
from changeover.specs.units import nanos, timestamp


def begin(state: AppState) -> None:
    """For a rollout that has just begun. It has steps if there is something to compare it with."""
    app, good = state.app, rollouts.last_good_version(state)
    is_news = good and good not in rollouts.alike(state, app.version)
    if app.spec.canary.steps and is_news and not rollouts.is_going_back(app):
        app.rollout.canary.CopyFrom(
            api.CanaryProgress(step=1, step_count=len(app.spec.canary.steps))
        )


def is_unfinished(rollout: api.Rollout) -> bool:
    """It has not passed its steps, nor been turned back."""
    return rollout.HasField("canary") and not (rollout.canary.passed or rollout.rollback_version)


def current(app: api.App) -> api.CanaryStep | None:
    """None also if the step has been taken out of the app's settings."""
    steps, number = app.spec.canary.steps, app.rollout.canary.step
    is_under_way = is_unfinished(app.rollout) and rollouts.is_live(app.rollout)
    return steps[number - 1] if is_under_way and number <= len(steps) else None


def is_holding(app: api.App) -> bool:
    return current(app) is not None and app.rollout.canary.HasField("hold_start_time")


def hold_ends_at(app: api.App) -> int | None:
    """None unless a timed hold has begun."""
    step = current(app)
    if step is None or step.manual or not is_holding(app):
        return None
    return nanos(app.rollout.canary.hold_start_time) + nanos(step.hold)


def has_earned_promotion(app: api.App, now: int) -> bool:
    """Its time is up, and a look that was taken since then found everything passing."""
    progress, ends_at = app.rollout.canary, hold_ends_at(app)
    if ends_at is None or now < ends_at:
        return False
    if not is_judged(app.spec.canary):
        return True
    results = {each.result for each in progress.evidence}
    return nanos(progress.look_time) >= ends_at and results == {api.Evidence.RESULT_PASSING}


def start_hold(app: api.App, now: int) -> PendingEvent:
    app.rollout.canary.hold_start_time.CopyFrom(timestamp(now))
    return PendingEvent("canary.holding", f"version {app.version} holds at {position(app)}")


def advance(app: api.App, how: str, to_the_end: bool = False) -> PendingEvent:
    progress, count = app.rollout.canary, len(app.spec.canary.steps)
    evidence = "".join(f"; {each.message}" for each in progress.evidence)
    message = f"version {app.version} {how} {position(app)}{evidence}"
    if to_the_end or progress.step >= count:
        progress.passed = True
    else:
        progress.CopyFrom(api.CanaryProgress(step=progress.step + 1, step_count=count))
    return PendingEvent("canary.promoted", message)


def promote(state: AppState, to_the_end: bool) -> PendingEvent:
    if current(state.app) is None:
        raise refused("NO_CANARY", f"{state.app.spec.name} has no canary under way")
    return advance(state.app, "was promoted from", to_the_end)


def note_new_settings(app: api.App, before: api.CanarySettings) -> None:
    """What was found under other settings says nothing under these."""
    if current(app) and app.spec.canary != before:
        progress = app.rollout.canary
        progress.step_count = len(app.spec.canary.steps)
        progress.ClearField("evidence")
        if app.spec.canary.compare_errors != before.compare_errors:
            progress.ClearField("errors")


def reject(state: AppState, why: str, now: int) -> PendingEvent | None:
    """Whatever `auto_rollback` says: to be taken back is what a canary is for."""
    reason = f"version {state.app.version} failed {position(state.app)}: {why}"
    state.deploy_failure = reason
    return rollouts.roll_back(state, rollouts.last_good_version(state), reason, "", now)


def position(app: api.App) -> str:
    return f"canary step {app.rollout.canary.step} of {app.rollout.canary.step_count}"
