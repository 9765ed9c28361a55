"""Whether a change to an app has succeeded. The client and WaitForApp both judge by this."""

from typing import NamedTuple

from changeover import api
from changeover.specs.predicates import is_in_place

Response = api.WaitForAppResponse

_GIVEN_UP = {api.Rollout.STATE_FAILED: "failed", api.Rollout.STATE_ABORTED: "was aborted"}
_FINISHED = (api.Rollout.STATE_ROLLED_FORWARD, api.Rollout.STATE_ROLLED_BACK)


class Outcome(NamedTuple):
    """How a change has ended, and if not well, why."""

    kind: Response.Outcome.ValueType
    message: str = ""


def change_of(app: api.App) -> api.Change:
    """`app` is as a write has just left it."""
    return api.Change(
        uid=app.uid,
        revision=app.revision,
        version=app.version,
        deleting=app.deleting,
        rollout_was_given_up=app.rollout.state in _GIVEN_UP,
    )


def last_change_of(app: api.App) -> api.Change:
    """An app that an earlier release stored has none, so its rollout stands for it."""
    if app.HasField("last_change"):
        return app.last_change
    change, rollout = change_of(app), app.rollout
    change.rollout_was_given_up = False
    if rollout.from_version != rollout.to_version:  # Otherwise it began as a rollback.
        change.version = rollout.to_version
    return change


def outcome_of(name: str, change: api.Change, app: api.App | None) -> Outcome | None:
    """None while the change is under way."""
    if app is None or app.uid != change.uid:
        if change.deleting:
            return Outcome(Response.OUTCOME_SUCCEEDED)
        return _failed(f"{name} was deleted")
    status, rollout = app.status, app.rollout
    if status.observed_revision < change.revision:
        return None
    is_rolled_out = rollout.state in _FINISHED or app.stable_version == app.version
    was_given_up = rollout.state in _GIVEN_UP and not is_rolled_out
    if was_given_up and not (change.rollout_was_given_up or app.deleting):
        return _failed(f"the rollout of {name} {_GIVEN_UP[rollout.state]}: {rollout.reason}")
    if app.version != change.version and status.phase != api.AppStatus.PHASE_CHANGING:
        if rollout.rollback_version == app.version:
            return _failed(f"{name} was rolled back to {app.version}: {rollout.reason}")
        return _failed(f"{name} was changed again meanwhile, to version {app.version}")
    if is_in_place(app):
        return Outcome(Response.OUTCOME_SUCCEEDED)
    if status.phase == api.AppStatus.PHASE_STUCK:
        return Outcome(Response.OUTCOME_BLOCKED, f"{name} is blocked, and has no legal step")
    return None


def _failed(message: str) -> Outcome:
    return Outcome(Response.OUTCOME_FAILED, message)
