"""Takes granted permits to their end. Each state is stored before the order that it leads to."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from changeover import api
from changeover.fastcore import TaskFacts
from changeover.runtime.environment import Environment
from changeover.runtime.errors import ServiceError
from changeover.sla.assessment import Assessment
from changeover.sla.gate import Gate
from changeover.sla.ledger import is_granted
from changeover.specs.units import (
    MINUTE,
    SECOND,
    format_duration,
    format_time,
    nanos,
    timestamp,
)

_PERMITS_PER_STEP = 2000
_RETRY = SECOND // 2
_BACKSTOP = MINUTE

Action: TypeAlias = api.TaskOrder.Action.ValueType


class Executor:
    """Withdraws, kills and restores tasks, by orders to the cluster service."""

    def __init__(self, env: Environment, gate: Gate) -> None:
        self._env = env
        self._gate = gate
        self._ledger = gate.ledger
        self._mirror = gate.mirror
        self._cluster = env.peers.cluster()
        self._turn = asyncio.Lock()

    def permit_to_release(self, task_id: str) -> api.Permit | None:
        """A permit ends with its task. But one that was thought gone can return, withdrawn."""
        permit, task = self._ledger.permits.get(task_id), self._mirror.live_task(task_id)
        if permit or not task or not task.is_withdrawn or task.is_condemned:
            return permit
        return api.Permit(
            task_id=task_id,
            app=task.app,
            host=task.host,
            holder=task.holder,
            cause=api.Cause.ValueType(task.cause),
            kill=True,
            state=api.Permit.STATE_WITHDRAWN,
        )

    def release(self, permits: Sequence[api.Permit], actor: str) -> None:
        """None of them may be KILLING."""
        pending = [permit for permit in permits if permit.state != api.Permit.STATE_RELEASING]
        self._gate.announce("sla.released", "called off", pending, actor)
        for permit in pending:
            if permit.kill and is_granted(permit):
                # A withdrawal may be on its way, so a higher order has to void it first.
                permit.state = api.Permit.STATE_RELEASING
                permit.sequence = self._ledger.next_sequence()
                self._ledger.put_permit(permit)
                self._gate.permits_to_advance.soon(permit.task_id)
            else:
                self._gate.drop(permit)

    async def run(self) -> None:
        while True:
            task_ids = await self._gate.permits_to_advance.due(_PERMITS_PER_STEP)
            try:
                await self.advance(task_ids)
            except ServiceError as error:
                self._env.log.warning("orders were not delivered", reason=str(error))

    async def advance(self, task_ids: Sequence[str]) -> None:
        """Take each permit as far as it can go for now, and return once the mirror shows that."""
        self._gate.permits_to_advance.take(task_ids)
        try:
            async with self._turn:
                if not task_ids:
                    return
                await self._env.store.commit()  # First, since that can take long enough to matter.
                if any(map(_awaits_withdrawal, self._permits(task_ids))):
                    await self._gate.survey_hosts()
                if withdrawn := await self._order(task_ids):
                    self._env.store.require_writable()
                    await self._order(withdrawn)
        except BaseException:  # A caller that gives up, too.
            for task_id in task_ids:
                self._gate.permits_to_advance.after(task_id, _RETRY)
            raise

    def _permits(self, task_ids: Sequence[str]) -> Iterator[api.Permit]:
        return filter(None, map(self._ledger.permits.get, task_ids))

    async def _order(self, task_ids: Sequence[str]) -> list[str]:
        """One step for each. Returns the tasks that it withdrew."""
        assessment, request, steps = self._gate.assess(), api.OrderTasksRequest(), []
        for permit in self._permits(task_ids):
            if action := self._step(permit, assessment):
                order = _add_order(request, permit, action)
                if action != api.TaskOrder.ACTION_KILL:
                    steps.append((permit, order))
        if not request.orders:
            return []
        await self._env.store.commit()
        await self._mirror.reach((await self._cluster.OrderTasks(request)).revision)
        now, withdrawn = timestamp(self._env.clock()), []
        for permit, order in steps:
            task_id = order.task_id
            if self._ledger.permits.get(task_id) is not permit or permit.sequence != order.sequence:
                continue
            if order.action == api.TaskOrder.ACTION_RESTORE:
                self._gate.drop(permit)
                continue
            permit.state = api.Permit.STATE_WITHDRAWN
            permit.withdraw_time.CopyFrom(now)
            self._ledger.put_permit(permit)
            withdrawn.append(task_id)
        return withdrawn

    def _step(self, permit: api.Permit, assessment: Assessment) -> Action | None:
        task = self._mirror.live_task(permit.task_id)
        if task is None or not is_granted(permit):
            return None
        if not permit.kill:
            self._watch_for_abandonment(permit)
            return None
        if permit.state == api.Permit.STATE_RELEASING:
            return api.TaskOrder.ACTION_RESTORE
        if permit.state == api.Permit.STATE_GRANTED:
            permit.ClearField("blocker")
            if blocker := assessment.objection_to_withdrawal(task, permit):
                permit.blocker.CopyFrom(blocker)
                self._gate.permits_to_advance.after(permit.task_id, _RETRY)
                return None
            return api.TaskOrder.ACTION_WITHDRAW
        if permit.state == api.Permit.STATE_WITHDRAWN:
            permit.ClearField("blocker")
            if blocker := self._reason_to_wait(permit, task, assessment):
                permit.blocker.CopyFrom(blocker)
                self._gate.permits_to_advance.after(permit.task_id, _BACKSTOP)
                return None
            permit.state = api.Permit.STATE_KILLING
            self._ledger.put_permit(permit)
        return None if task.is_condemned else api.TaskOrder.ACTION_KILL

    def _reason_to_wait(
        self, permit: api.Permit, task: TaskFacts, assessment: Assessment
    ) -> api.Blocker | None:
        if blocker := self._mirror.disconnection(task.cluster):
            return blocker
        if blocker := assessment.objection_to_kill(permit, task.is_free_to_remove):
            return blocker
        record = None if self._ledger.is_stranger(task) else self._ledger.records.get(permit.app)
        # A task that was never healthy was never sent any traffic.
        delay = nanos(record.drain_delay) if record and task.was_healthy else 0
        if (until := nanos(permit.withdraw_time) + delay) <= self._env.clock():
            must_drain = record and record.awaits_drained and not permit.HasField("force")
            if not must_drain or task.is_drained:
                return None
            message = f"traffic has not left {task.id} yet"
            return api.Blocker(kind=api.Blocker.KIND_BALANCER, app=permit.app, message=message)
        self._gate.permits_to_advance.at(permit.task_id, until)
        return api.Blocker(
            kind=api.Blocker.KIND_STOPPING,
            app=permit.app,
            message=f"{task.id} is draining until {format_time(until)}",
            until_time=timestamp(until),
        )

    def _watch_for_abandonment(self, permit: api.Permit) -> None:
        patience = nanos(self._env.config.sla.abandoned_after)
        if (due := nanos(permit.grant_time) + patience) > self._env.clock():
            self._gate.permits_to_advance.at(permit.task_id, due)
        elif not permit.abandoned:
            permit.abandoned = True
            self._ledger.put_permit(permit)
            what = f"its permit has been held for {format_duration(patience)}, and still counts"
            self._gate.announce("sla.abandoned", what, [permit])


def _awaits_withdrawal(permit: api.Permit) -> bool:
    return permit.kill and permit.state == api.Permit.STATE_GRANTED and not permit.HasField("force")


def _add_order(request: api.OrderTasksRequest, permit: api.Permit, action: Action) -> api.TaskOrder:
    order = request.orders.add(task_id=permit.task_id, action=action, sequence=permit.sequence)
    withdrawal = order.withdrawal
    withdrawal.cause, withdrawal.holder = permit.cause, permit.holder
    withdrawal.forced = permit.HasField("force")
    return order
