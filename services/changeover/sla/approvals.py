"""Coordinators' approvals: one question at a time for each, and back-off after a no."""

from dataclasses import dataclass

from changeover import api
from changeover.fastcore import TaskFacts
from changeover.runtime.environment import Environment
from changeover.sla.coordinator import CoordinatorClient
from changeover.sla.ledger import Ledger
from changeover.specs.units import MINUTE, nanos, timestamp

_LONGEST_BACKOFF = 5 * MINUTE


@dataclass(frozen=True)
class Refusal:
    """A coordinator's last no. It stands until its time is up or the app's availability changes."""

    blocker: api.Blocker
    delay: int
    available: int

    def stands(self, available: int, now: int) -> bool:
        return nanos(self.blocker.until_time) > now and self.available == available


class Approvals:
    """Takes turns at each coordinator's URL, for permits and kills alike."""

    def __init__(self, env: Environment, ledger: Ledger) -> None:
        self._env = env
        self._ledger = ledger
        self._client = CoordinatorClient(env, ledger)
        self._asking: dict[str, str] = {}  # The task that each URL is being asked about.

    def is_being_asked(self, task: TaskFacts, coordinator: api.Coordinator) -> bool:
        return self._asking.get(coordinator.url) == task.id

    def take_turn(self, task: TaskFacts, coordinator: api.Coordinator) -> api.Blocker | None:
        """Unless this says why not, `ask` must follow."""
        if other := self._asking.get(coordinator.url) or self._approved_and_live(coordinator.url):
            self._client.count_busy(task.app)
            return said_of(task, f"is busy with {other}")
        self._asking[coordinator.url] = task.id
        return None

    async def ask(
        self, task: TaskFacts, permit: api.Permit, coordinator: api.Coordinator
    ) -> api.Blocker | None:
        try:
            refusal = await self._client.ask(task.record(), permit, coordinator)
        finally:
            del self._asking[coordinator.url]
        return said_of(task, f"{refusal} about {task.id}") if refusal else None

    def back_off(
        self, no: api.Blocker, last: Refusal | None, coordinator: api.Coordinator, available: int
    ) -> Refusal:
        base = last.delay if last else nanos(coordinator.retry_after)
        delay = min(int(base * (1 + self._env.random.random())), _LONGEST_BACKOFF)
        no.until_time.CopyFrom(timestamp(self._env.clock() + delay))
        return Refusal(no, delay, available)

    def _approved_and_live(self, url: str) -> str | None:
        """A coordinator judges by what it sees, so it gets no question until its last yes shows."""
        for app in self._ledger.apps_with_permits():
            record = self._ledger.records.get(app)
            if record and record.policy.coordinator.url != url:
                continue
            for permit in self._ledger.granted(app):
                if record or permit.fallback_policy.coordinator.url == url:
                    return permit.task_id
        return None


def said_of(task: TaskFacts, what: str) -> api.Blocker:
    message = f"the coordinator of {task.app} {what}"
    return api.Blocker(kind=api.Blocker.KIND_COORDINATOR, app=task.app, message=message)
