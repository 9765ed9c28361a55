"""When a wait is over. Pure, so that every caller agrees on what done means."""

from collections.abc import Sequence

from changeover import api
from changeover.specs.outcomes import change_of, last_change_of, outcome_of
from changeover.specs.predicates import is_stuck


class NotDoneError(Exception):
    """The change failed, has no legal step, or outlasted the wait. The work itself goes on."""

    def __init__(self, message: str, blockers: Sequence[api.Blocker] = ()) -> None:
        super().__init__("\n  ".join([message, *(blocker.message for blocker in blockers)]))
        self.blockers = blockers


def app_is_done(asked: api.App, app: api.App | None) -> bool:
    """`asked` is the app as a write returned it. Raises NotDoneError if it never will be."""
    outcome = outcome_of(asked.spec.name, change_of(asked), app)
    if outcome is None:
        return False
    if app and outcome.kind == api.WaitForAppResponse.OUTCOME_BLOCKED:
        raise NotDoneError(f"{outcome.message}:", app.status.blockers)
    if outcome.kind == api.WaitForAppResponse.OUTCOME_FAILED:
        raise NotDoneError(outcome.message)
    return True


def as_last_asked(app: api.App) -> api.App:
    """What to wait with, for someone who did not make the app's last change."""
    change = last_change_of(app)
    return api.App(
        spec=app.spec,
        uid=change.uid,
        revision=change.revision,
        version=change.version,
        deleting=change.deleting,
        rollout=app.rollout if change.rollout_was_given_up else None,
    )


def drains_are_done(hosts: Sequence[str], drains: dict[str, api.Drain]) -> bool:
    for host in hosts:
        if host not in drains:
            raise NotDoneError(f"{host} was undrained")
    draining = [drains[h] for h in hosts if drains[h].state != api.Drain.STATE_DRAINED]
    if draining and all(map(is_stuck, draining)):
        names = ", ".join(drain.host for drain in draining)
        blockers = {b.message: b for drain in draining for b in drain.blockers}.values()
        raise NotDoneError(f"the drain of {names} is blocked, and has no legal step:", [*blockers])
    return not draining
