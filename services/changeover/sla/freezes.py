"""Sets and lifts freezes, and ends each that has an end when its time comes."""

from changeover import api
from changeover.runtime.environment import Environment
from changeover.runtime.errors import not_found
from changeover.runtime.work_queue import WorkQueue
from changeover.sla.gate import Gate
from changeover.specs.units import format_time, nanos, timestamp
from changeover.specs.validation import invalid


class Freezes:
    """The freeze on all apps goes by the empty name."""

    def __init__(self, env: Environment, gate: Gate) -> None:
        self._env = env
        self._gate = gate
        self._ledger = gate.ledger
        self._ends = WorkQueue(env.clock)
        for app in self._ledger.freezes:
            self._ends.soon(app)

    def of_single_apps(self) -> list[api.Freeze]:
        return [freeze for app, freeze in sorted(self._ledger.freezes.items()) if app]

    def freeze(self, request: api.SetFreezeRequest, actor: str) -> None:
        app, now, known = request.app, self._env.clock(), self._ledger.freezes.get(request.app)
        until = request.until_time if request.HasField("until_time") else None
        if until is not None and nanos(until) <= now:
            raise invalid("until_time", f"{format_time(nanos(until))} has passed")
        if app and app not in self._ledger.records:  # A misspelt name would freeze nothing.
            raise not_found("app", app, self._ledger.records)
        # A short freeze must not end a longer one that someone else relies on.
        if known and not 0 < nanos(known.until_time) < (nanos(until) if until else 2**63):
            return
        reason = request.reason or (known.reason if known else "")
        freeze = api.Freeze(
            app=app, reason=reason, actor=actor, time=timestamp(now), until_time=until
        )
        self._ledger.set_freeze(app, freeze)
        self._ends.soon(app)
        what = f"removals of {app}" if app else "all removals"
        end = f" until {format_time(nanos(until))}" if until else ""
        message = f"{what} are frozen{end}: {reason or 'no reason given'}"
        self._changed("sla.frozen", message, app, actor)

    def lift(self, app: str, actor: str) -> None:
        if app in self._ledger.freezes:
            self._ledger.set_freeze(app, None)
            what = f"removals of {app}" if app else "removals"
            self._changed("sla.unfrozen", f"{what} are no longer frozen", app, actor)
        elif app and app not in self._ledger.records:
            raise not_found("app", app, self._ledger.records)

    async def run(self) -> None:
        while True:
            for app in await self._ends.due():
                end = nanos(self._ledger.freezes.get(app, api.Freeze()).until_time)
                if end > self._env.clock():
                    self._ends.at(app, end)
                elif end:
                    self.lift(app, actor="")

    def _changed(self, kind: str, message: str, app: str, actor: str) -> None:
        self._env.events.record(kind, message, app=app, actor=actor)
        self._gate.review_everything()
