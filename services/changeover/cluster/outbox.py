"""Operations on their way to one cluster's engine, and the reminders for those unanswered."""

import asyncio
from collections import deque
from collections.abc import Iterable
from functools import cache

from changeover import api
from changeover.cluster.delays import Delays
from changeover.cluster.drivers.interface import Driver
from changeover.cluster.record import ClusterRecord
from changeover.fastcore import TaskFacts
from changeover.runtime.environment import Environment
from changeover.specs.predicates import is_draining
from changeover.specs.units import SECOND

_REMINDER = 30 * SECOND
_OPERATIONS_PER_STEP = 2000
_TASKS_PER_STEP = 2000
_TASKS_PER_RECONCILE = 100  # So that no operation is too large for a message.


class Outbox:
    """Hands operations to the driver in order, each once everything before it is stored."""

    def __init__(
        self, env: Environment, record: ClusterRecord, cluster: api.Cluster, driver: Driver
    ) -> None:
        self.caught_up = asyncio.Event()  # Its engine has been asked about every task, once.
        self._env = env
        self._record = record
        self._cluster = cluster
        self._driver = driver
        # A list of task ids is a reconciliation, which is written out only when its turn comes.
        self._waiting = deque[api.Operation | list[str]]()
        self._filled = asyncio.Event()
        self._unanswered = Delays(env.clock, _REMINDER)  # Tasks whose start or end is awaited.

    def send(self, operation: api.Operation | list[str]) -> None:
        """What is lost in a disconnection is made up for on reconnecting."""
        if self._cluster.connected:
            self._waiting.append(operation)
            self._filled.set()

    def catch_up(self) -> None:
        """With an engine that has just connected."""
        self.reconcile(self._record.tasks.live_in(self._cluster.name))
        self.pass_on_drains()
        self._filled.set()

    def discard(self) -> None:
        self._waiting = deque()

    def expect_answer(self, task_id: str) -> None:
        self._unanswered.start(task_id)

    def answered(self, task_ids: Iterable[str]) -> None:
        for task_id in task_ids:
            self._unanswered.cancel(task_id)

    def pass_on_order(self, task: TaskFacts) -> None:
        """Tell the engine what the SLA service has just decided about the task."""
        if task.is_condemned:
            self.kill(task)
        elif self._cluster.features.withdrawals:
            operation = api.Operation()
            kind = operation.withdraw if task.is_withdrawn else operation.restore
            kind.task_id = task.id
            self.send(operation)

    def pass_on_drains(self) -> None:
        if self._cluster.features.evacuations:
            ours = (h for h in self._record.hosts.values() if h.cluster == self._cluster.name)
            draining = list(filter(is_draining, ours))
            evacuate = api.Operation.Evacuate(
                hosts=[host.name for host in draining],
                evict_protected_on=[h.name for h in draining if h.maintenance.evict_protected],
            )
            self.send(api.Operation(evacuate=evacuate))

    def kill(self, task: TaskFacts) -> None:
        self.send(self._kill(task))

    def reconcile(self, task_ids: list[str]) -> None:
        """Ask the engine how these tasks are, and repeat the kills that are outstanding."""
        for start in range(0, len(task_ids), _TASKS_PER_STEP):
            self.send(task_ids[start : start + _TASKS_PER_STEP])

    async def run(self) -> None:
        while True:
            await self._filled.wait()
            self._filled.clear()
            while waiting := self._waiting:
                operations = self._take_some()
                await self._env.store.settle()
                if operations and waiting is self._waiting:  # Or it has disconnected meanwhile.
                    self._driver.submit(operations)
                await asyncio.sleep(0)
            if self._cluster.connected:
                self.caught_up.set()

    async def run_reminders(self) -> None:
        while True:
            self.reconcile(await self._unanswered.due())

    def _take_some(self) -> list[api.Operation]:
        operations: list[api.Operation] = []
        while self._waiting and len(operations) < _OPERATIONS_PER_STEP:
            if isinstance(next_up := self._waiting.popleft(), list):
                return operations + self._reconciliation(next_up)
            operations.append(next_up)
        return operations

    def _reconciliation(self, task_ids: list[str]) -> list[api.Operation]:
        operations, awaited, spec_of = [], [], cache(self._record.encoded_spec)
        for first in range(0, len(task_ids), _TASKS_PER_RECONCILE):
            some = task_ids[first : first + _TASKS_PER_RECONCILE]
            encoded, changing = self._record.tasks.reconciliation(some, spec_of)
            if encoded:
                operations.append(api.Operation())
                operations[-1].reconcile.MergeFromString(encoded)
            awaited += changing
        for task in self._record.facts_of(awaited):
            if task.is_condemned:
                operations.append(self._kill(task))
            else:
                self.expect_answer(task.id)
        return operations

    def _kill(self, task: TaskFacts) -> api.Operation:
        self.expect_answer(task.id)
        operation = api.Operation()
        kill = operation.kill
        kill.task_id, kill.host = task.id, task.host
        kill.grace.CopyFrom(self._record.spec_of(task).kill_grace)
        return operation
