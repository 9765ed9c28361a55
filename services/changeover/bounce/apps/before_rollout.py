"""A rollout's wait for its app's `before_rollout` command, as changes to the app's state."""

from changeover import api
from changeover.bounce.apps import rollouts
from changeover.bounce.apps.rollouts import PendingEvent
from changeover.internal.v1.state_pb2 import AppState


def begin(state: AppState) -> None:
    """For a rollout that has just begun. A version needs the command to succeed only once."""
    app = state.app
    same = [state.versions[name] for name in rollouts.alike(state, app.version)]
    is_prepared = any(each.is_prepared or each.HasField("stable_time") for each in same)
    if app.spec.HasField("before_rollout") and not is_prepared:
        app.rollout.before_rollout.SetInParent()


def is_awaited(app: api.App) -> bool:
    """No task of the wanted version may start, even if its rollout has been given up."""
    rollout = app.rollout
    is_unfinished = rollout.HasField("before_rollout") and not rollout.before_rollout.succeeded
    return is_unfinished and app.spec.HasField("before_rollout") and not rollout.rollback_version


def blocker_of(app: api.App) -> api.Blocker:
    blocker, progress = (
        api.Blocker(kind=api.Blocker.KIND_BEFORE_ROLLOUT),
        app.rollout.before_rollout,
    )
    blocker.message = f"version {app.version} starts only once its before_rollout has succeeded"
    if rollouts.was_given_up(app.rollout):
        blocker.message += "; applying it again tries again"
        blocker.stuck = True
    elif progress.message:
        blocker.message += f": {progress.message}"
    return blocker


def note(app: api.App, one_off: api.OneOff) -> bool:
    """Says in the rollout how the command is getting on. Returns whether that is news."""
    progress = api.BeforeRolloutProgress(one_off_id=one_off.id, message=one_off.message)
    if one_off.state == one_off.STATE_RUNNING:
        progress.running = True
        detail = f" ({one_off.message})" if one_off.message else ""
        progress.message = f"`changeover logs {one_off.task_id}` shows it running{detail}"
    if not is_awaited(app) or app.version != one_off.version:
        return False
    is_news = progress != app.rollout.before_rollout
    app.rollout.before_rollout.CopyFrom(progress)
    return is_news


def conclude(state: AppState, one_off: api.OneOff, log: str, now: int) -> PendingEvent | None:
    """Another version may be wanted by now. That one's command is then next."""
    app, has_succeeded = state.app, one_off.state == one_off.STATE_SUCCEEDED
    if has_succeeded and one_off.version in state.versions:
        state.versions[one_off.version].is_prepared = True
    if not (is_awaited(app) and app.version in rollouts.alike(state, one_off.version)):
        return None
    app.rollout.before_rollout.CopyFrom(
        api.BeforeRolloutProgress(
            one_off_id=one_off.id, message=one_off.message, succeeded=has_succeeded
        )
    )
    if has_succeeded or not rollouts.is_live(app.rollout):
        return None
    reason = f"the before_rollout of version {app.version} {one_off.message}"
    if log:
        reason += "; its log ends:" + "".join(f"\n  {line}" for line in log.split("\n"))
    return rollouts.fail(state, reason, now)
