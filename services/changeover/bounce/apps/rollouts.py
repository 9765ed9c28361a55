"""The life of a rollout, as changes to an app's state. The caller stores them.

ACTIVE, PAUSED, AWAITING_PULSE  ->  each other, ABORTED, SUPERSEDED, or the same going back
ACTIVE                          ->  ROLLED_FORWARD, ROLLED_BACK, FAILED

One that is going back is always ACTIVE.
"""

from typing import NamedTuple

from changeover import api
from changeover.internal.v1.state_pb2 import AppState
from changeover.runtime.errors import not_found, refused
from changeover.specs.predicates import copy_of
from changeover.specs.text import word
from changeover.specs.units import nanos, timestamp

Rollout = api.Rollout

KEPT_ROLLOUTS = 20

_LIVE = (Rollout.STATE_ACTIVE, Rollout.STATE_PAUSED, Rollout.STATE_AWAITING_PULSE)


class PendingEvent(NamedTuple):
    """What to record as an event."""

    kind: str
    message: str


def is_live(rollout: Rollout) -> bool:
    return rollout.state in _LIVE


def is_suspended(rollout: Rollout) -> bool:
    return rollout.state in (Rollout.STATE_PAUSED, Rollout.STATE_AWAITING_PULSE)


def was_given_up(rollout: Rollout) -> bool:
    return rollout.state in (Rollout.STATE_FAILED, Rollout.STATE_ABORTED)


def is_rolling_back(rollout: Rollout) -> bool:
    """It is taking a rejected version away."""
    return is_live(rollout) and bool(rollout.rollback_version)


def is_going_back(app: api.App) -> bool:
    """By a rollback, or because the version that ran before has been applied again."""
    is_reverting = is_live(app.rollout) and app.version == app.stable_version
    return is_reverting or is_rolling_back(app.rollout)


def last_good_version(state: AppState) -> str:
    """The one to start when the wanted version must not be. Empty if there is none."""
    app = state.app
    for name in (app.rollout.rollback_version, app.stable_version):
        version = state.versions.get(name)
        if version and version.HasField("stable_time") and not version.rolled_back:
            return name
    # If the way back was given up too, what has run is a better bet than what never has.
    return _latest_good(state, other_than=[]) or (
        app.stable_version if was_given_up(app.rollout) else ""
    )


def pulse_expiry(app: api.App) -> int | None:
    if not app.spec.bounce.HasField("pulse_timeout") or is_going_back(app):
        return None
    if not app.rollout.HasField("pulse_time"):
        return 0
    return nanos(app.rollout.pulse_time) + nanos(app.spec.bounce.pulse_timeout)


def begin(state: AppState, version: str, actor: str, now: int) -> PendingEvent:
    app = state.app
    if app.HasField("rollout"):
        if is_live(app.rollout):
            _end(app.rollout, Rollout.STATE_SUPERSEDED, now)
        state.history.append(app.rollout)
        del state.history[: -(KEPT_ROLLOUTS - 1)]
    app.rollout.CopyFrom(
        Rollout(
            state=Rollout.STATE_ACTIVE,
            number=app.rollout.number + 1,
            from_version=app.version,
            to_version=version,
            actor=actor,
            start_time=timestamp(now),
        )
    )
    _aim_at(state, version, now)
    in_use = {app.stable_version}
    for rollout in (*state.history, app.rollout):
        in_use.update((rollout.from_version, rollout.to_version, rollout.rollback_version))
    for unused in set(state.versions) - in_use:
        del state.versions[unused]
    return PendingEvent("rollout.started", f"rolling out version {version}")


def restart(state: AppState, version: str, actor: str, now: int) -> PendingEvent:
    """`version` runs the same as an earlier one. A pause, or a rollback, carries over to it."""
    before = copy_of(state.app.rollout)
    event, rollout = begin(state, version, actor, now), state.app.rollout
    if before.state == Rollout.STATE_PAUSED:
        rollout.state = Rollout.STATE_PAUSED
    if is_rolling_back(before):
        rollout.state, rollout.reason = Rollout.STATE_ACTIVE, before.reason
        rollout.to_version, rollout.rollback_version = before.to_version, version
    return event


def roll_back(
    state: AppState, version: str, reason: str, actor: str, now: int
) -> PendingEvent | None:
    app = state.app
    is_under_way = is_going_back(app) and version in ("", app.version)
    if is_under_way and app.rollout.rollback_version:
        return None
    if is_under_way:
        version, rejected = app.version, app.rollout.from_version
    else:
        version = version or _previous_version(state)
        if version not in state.versions:
            raise not_found(f"version of {app.spec.name}", version, state.versions)
        if version == app.version and not was_given_up(app.rollout):
            raise refused("SAME_VERSION", f"{app.spec.name} is already at version {version}")
        rejected = app.rollout.to_version if version == app.version else app.version
    if not is_live(app.rollout) or app.rollout.rollback_version:
        begin(state, version, actor, now)
    for name in alike(state, rejected):
        state.versions[name].rolled_back = True
    app.rollout.to_version, app.rollout.rollback_version = rejected, version
    app.rollout.reason = reason
    _aim_at(state, version, now)
    message = f"rolling back from {rejected} to {version}: {reason}"
    return PendingEvent("rollout.rolling_back", message)


def pass_freeze(
    app: api.App, freeze: api.Freeze, rollback: PendingEvent | None
) -> PendingEvent | None:
    """`rollback` is the event of the request's own, if it began one."""
    if app.rollout.passed_freeze_time == freeze.time:
        return rollback
    app.rollout.passed_freeze_time.CopyFrom(freeze.time)
    doing = rollback.message if rollback else f"rolling back to {app.version}"
    return PendingEvent("rollout.despite_freeze", f"despite the freeze by {freeze.actor}, {doing}")


def steer(state: AppState, action: int, reason: str, now: int) -> PendingEvent | None:
    app, rollout = state.app, state.app.rollout
    if action == api.SteerRolloutRequest.ACTION_PULSE:
        if is_live(rollout):
            rollout.pulse_time.CopyFrom(timestamp(now))
        return follow_pulse(app, now)
    if not is_live(rollout):
        raise refused(
            "NO_ROLLOUT",
            f"{app.spec.name} has no rollout under way; "
            f"its last one is {word(Rollout.State, rollout.state)}",
        )
    because = f": {reason}" if reason else ""
    if action == api.SteerRolloutRequest.ACTION_ABORT:
        _end(rollout, Rollout.STATE_ABORTED, now)
        rollout.reason = reason or rollout.reason
        return PendingEvent("rollout.aborted", f"the rollout of {app.version} was aborted{because}")
    pausing = action == api.SteerRolloutRequest.ACTION_PAUSE
    if pausing == (rollout.state == Rollout.STATE_PAUSED) or is_going_back(app):
        return None
    rollout.state = Rollout.STATE_PAUSED if pausing else _running_state(app, now)
    change = "paused" if pausing else "resumed"
    return PendingEvent(f"rollout.{change}", f"the rollout of {app.version} was {change}{because}")


def follow_pulse(app: api.App, now: int) -> PendingEvent | None:
    rollout, wanted = app.rollout, _running_state(app, now)
    stays_paused = rollout.state == Rollout.STATE_PAUSED and not is_going_back(app)
    if not is_live(rollout) or stays_paused or rollout.state == wanted:
        return None
    rollout.state = wanted
    if wanted == Rollout.STATE_ACTIVE:
        return PendingEvent("rollout.pulsed", f"the rollout of {app.version} goes on")
    return PendingEvent("rollout.awaiting_pulse", f"the rollout of {app.version} awaits a pulse")


def converged(state: AppState, has_run: bool, now: int) -> PendingEvent:
    """Every instance runs the wanted version, and is available."""
    app = state.app
    if has_run:  # At a size of 0, nothing has been learned about it.
        app.stable_version = app.version
        state.versions[app.version].stable_time.CopyFrom(timestamp(now))
    if not app.rollout.rollback_version:
        state.deploy_failure = ""
    if is_live(app.rollout):
        went_back = app.rollout.rollback_version
        _end(
            app.rollout,
            Rollout.STATE_ROLLED_BACK if went_back else Rollout.STATE_ROLLED_FORWARD,
            now,
        )
    return PendingEvent("rollout.finished", f"every instance is at version {app.version}")


def fail(state: AppState, reason: str, now: int) -> PendingEvent | None:
    app = state.app
    state.deploy_failure = reason
    good = last_good_version(state)
    can_go_back = good not in ("", app.version) and not is_going_back(app)
    if can_go_back and app.spec.bounce.auto_rollback:
        return roll_back(state, good, reason, "", now)
    _end(app.rollout, Rollout.STATE_FAILED, now)
    app.rollout.reason = reason
    return PendingEvent("rollout.failed", f"the rollout of {app.version} failed: {reason}")


def alike(state: AppState, name: str) -> list[str]:
    """The versions that run the same thing as this one, and differ only by a restart."""
    if name not in state.versions:
        return []
    same = (state.versions[name].task, state.versions[name].cluster)
    return [other for other, v in state.versions.items() if (v.task, v.cluster) == same]


def _aim_at(state: AppState, version: str, now: int) -> None:
    app, wanted = state.app, state.versions[version]
    app.version = version
    for name in alike(state, version):
        state.versions[name].rolled_back = False
    app.spec.task.CopyFrom(wanted.task)
    app.spec.cluster = wanted.cluster
    app.rollout.state = _running_state(app, now)
    state.failures.clear()


def _previous_version(state: AppState) -> str:
    app, good = state.app, last_good_version(state)
    is_unfinished_rollback = was_given_up(app.rollout) and app.rollout.rollback_version
    if good and (good != app.version or is_unfinished_rollback):
        return good
    if earlier := _latest_good(state, other_than=alike(state, app.version)):
        return earlier
    raise refused("NO_EARLIER_VERSION", f"{app.spec.name} has no earlier good version")


def _latest_good(state: AppState, other_than: list[str]) -> str:
    good = [
        (nanos(version.stable_time), name)
        for name, version in state.versions.items()
        if version.HasField("stable_time") and not version.rolled_back and name not in other_than
    ]
    return max(good, default=(0, ""))[1]


def _running_state(app: api.App, now: int) -> Rollout.State.ValueType:
    expiry = pulse_expiry(app)
    return Rollout.STATE_ACTIVE if expiry is None or now < expiry else Rollout.STATE_AWAITING_PULSE


def _end(rollout: Rollout, state: Rollout.State.ValueType, now: int) -> None:
    rollout.state = state
    rollout.end_time.CopyFrom(timestamp(now))
