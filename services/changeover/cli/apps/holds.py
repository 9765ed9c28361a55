"""Says at once when a rollout that was just asked for will not move."""

import contextlib
import time
from collections.abc import Sequence

from changeover import api
from changeover.cli.output import one_line, say
from changeover.client import Client, ServiceError
from changeover.specs.policies import freeze_blocker, freezes_in, freezes_on

_LETS_IT_GO_ON = {
    api.Rollout.STATE_PAUSED: ("is paused", "resume"),
    api.Rollout.STATE_AWAITING_PULSE: ("awaits a pulse", "pulse"),
}


def warn_of_holds(client: Client, apps: Sequence[api.App]) -> None:
    rolling = [app for app in apps if not app.rollout.HasField("end_time")]
    freezes = _freezes(client) if rolling else {}
    for app in rolling:
        name = app.spec.name
        if app.rollout.state in _LETS_IT_GO_ON:
            state, command = _LETS_IT_GO_ON[app.rollout.state]
            _warn(f"the rollout of {name} {state}; `changeover {command} {name}` lets it go on")
        for freeze in freezes_on(name, freezes, time.time_ns()):
            why = freeze_blocker(freeze).message
            if app.rollout.rollback_version:
                _warn(f"the rollback of {name} waits, as {why}, and --despite-freeze passes that")
            elif app.stable_version:  # A first version replaces nothing, so no freeze holds it.
                _warn(f"the rollout of {name} waits, as {why}")


def _freezes(client: Client) -> dict[str, api.Freeze]:
    """Only for a warning, so it neither waits for the SLA service nor fails without it."""
    with contextlib.suppress(ServiceError):
        if client.health("sla") == "serving":
            return freezes_in(client.sla.GetFreeze(api.GetFreezeRequest()))
    return {}


def _warn(text: str) -> None:
    say(f"warning: {one_line(text)}", to_stderr=True)
