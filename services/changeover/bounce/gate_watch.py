"""What the SLA service knows and the cluster's record does not show, kept current by a watch."""

from collections.abc import Callable, Sequence

from changeover import api
from changeover.runtime.environment import Environment
from changeover.runtime.errors import ServiceError
from changeover.runtime.rpc.watch import keep_watching
from changeover.specs.policies import freeze_blocker, freezes_in, freezes_on
from changeover.specs.predicates import copy_of


class GateWatch:
    """The freezes, and the permits that others hold on tasks which are still in service."""

    def __init__(self, env: Environment) -> None:
        self.permits: dict[str, api.Permit] = {}  # By task id.
        self.listeners: list[Callable[[Sequence[api.Permit]], None]] = []  # Granted, or ended.
        self.freeze_listeners: list[Callable[[], None]] = []
        self._freezes: dict[str, api.Freeze] = {}
        self._trouble = "the bounce service has not heard from the SLA service yet"
        self._sla = env.peers.sla()
        self._is_mid_snapshot = False

    async def run(self) -> None:
        await keep_watching(lambda: self._sla.WatchGate(api.WatchGateRequest()), self._take)

    def freeze_blocker(self, app: str, now: int) -> api.Blocker | None:
        """Why no rollout of the app may begin."""
        if self._trouble:
            message = f"a rollout begins once it is known that there is no freeze: {self._trouble}"
            return api.Blocker(kind=api.Blocker.KIND_DISCONNECTED, message=message)
        if blocker := self.frozen(app, now):
            blocker.message = f"no rollout begins under a freeze: {blocker.message}"
        return blocker

    def frozen(self, app: str, now: int) -> api.Blocker | None:
        """With no app, only the freeze on all of them counts."""
        return next(map(freeze_blocker, freezes_on(app, self._freezes, now)), None)

    @property
    def is_current(self) -> bool:
        return not self._trouble

    async def refresh_freeze(self) -> None:
        """The watch may be a moment behind, and what follows a freeze must not slip past it."""
        try:
            self._set_freeze(await self._sla.GetFreeze(api.GetFreezeRequest()))
        except ServiceError as error:
            self._set_freeze(None, error.message)

    def _set_freeze(
        self, answer: api.GetFreezeResponse | api.WatchGateResponse | None, trouble: str = ""
    ) -> None:
        freezes = freezes_in(answer) if answer else {}
        if (freezes, trouble) != (self._freezes, self._trouble):
            self._freezes, self._trouble = freezes, trouble
            for listener in self.freeze_listeners:
                listener()

    def _take(self, update: api.WatchGateResponse) -> None:
        self._set_freeze(update)
        starts_over = update.snapshot and not self._is_mid_snapshot
        self._is_mid_snapshot = update.snapshot and update.more
        ended = list(self.permits) if starts_over else update.removed_task_ids
        changed = [self.permits.pop(task_id) for task_id in ended if task_id in self.permits]
        for permit in map(copy_of, update.permits):
            self.permits[permit.task_id] = permit
            changed.append(permit)
        for listener in self.listeners:
            listener(changed)
