"""Stores each kill that is asked for, and keeps trying those that have to wait."""

import asyncio
import itertools
from collections.abc import Sequence

from changeover import api
from changeover.fastcore import TaskFacts
from changeover.runtime.environment import Environment
from changeover.runtime.errors import ServiceError
from changeover.runtime.work_queue import WorkQueue
from changeover.sla.approvals import Approvals, Refusal, said_of
from changeover.sla.assessment import Assessment, Removal, coordinator_for
from changeover.sla.counters import AppCounter
from changeover.sla.gate import Gate
from changeover.sla.ledger import is_granted
from changeover.specs.units import MINUTE, SECOND, nanos

_APPS_PER_STEP = 100
_RETRY = SECOND // 2
_BACKSTOP = MINUTE
_BUSY_RETRY = SECOND


class WaitingKills:
    """Grants each waiting kill its permit, the moment that nothing objects."""

    def __init__(self, env: Environment, gate: Gate, approvals: Approvals) -> None:
        self._env = env
        self._gate = gate
        self._ledger = gate.ledger
        self._mirror = gate.mirror
        self._approvals = approvals
        self._refusals: dict[str, dict[str, Refusal]] = {}  # By app, then task.
        self._to_ask: asyncio.Queue[tuple[TaskFacts, api.Permit, api.Coordinator]] = asyncio.Queue()
        # By budget, and by whether the task is available: the apps that it holds up, in turn.
        self._queues: dict[tuple[str, bool], dict[str, None]] = {}
        self._attempts = AppCounter(
            env, gate.ledger, "changeover_sla_kill_attempts", "Tries of SLA-aware kills."
        )
        self._successes = AppCounter(
            env, gate.ledger, "changeover_sla_kill_successes", "Those that passed."
        )

    def kill(self, asked: Sequence[api.Permit]) -> list[api.Permit]:
        """Store each kill, unless it is stored already, and try those that wait."""
        assessment, answers, fresh = self._gate.assess(), [], []
        for permit in asked:
            task = self._mirror.live_task(permit.task_id)
            held = self._ledger.permits.get(permit.task_id)
            if task is None or task.is_written_off:
                permit.state = api.Permit.STATE_ENDED
            elif held and held.state == api.Permit.STATE_KILLING:
                permit = held
            elif task.is_condemned:  # It was written off, and its host has come back.
                permit.state = api.Permit.STATE_KILLING
            elif blocker := assessment.objection_to_holder(permit):
                permit.blocker.CopyFrom(blocker)
            elif held:
                permit = self._update(held, permit)
            else:
                permit.sequence = self._ledger.next_sequence()
                self._ledger.put_permit(permit)
                fresh.append(permit)
            answers.append(permit)
        self._gate.announce("sla.checking", "checking the SLA", fresh)
        for app in dict.fromkeys(permit.app for permit in asked):
            self._review(app, assessment)
        return answers

    async def run(self) -> None:
        queue = self._gate.apps_to_review
        while True:
            apps = await queue.due(_APPS_PER_STEP)
            if not any(map(self._ledger.waiting, apps)) or await self._has_surveyed(queue, apps):
                assessment = self._gate.assess()
                for app in apps:
                    self._review(app, assessment)

    async def run_budgets(self) -> None:
        queue = self._gate.budgets_to_review
        while True:
            budgets = await queue.due()
            keys = [key for key in itertools.product(budgets, (False, True)) if key in self._queues]
            if keys and await self._has_surveyed(queue, budgets):
                assessment = self._gate.assess()
                for key in keys:
                    self._let_through(key, assessment)

    async def _has_surveyed(self, queue: WorkQueue, names: list[str]) -> bool:
        """If not, the names are put back."""
        try:
            await self._gate.survey_hosts()
        except ServiceError:
            for name in names:
                queue.after(name, _RETRY)
            return False
        return True

    def _let_through(self, key: tuple[str, bool], assessment: Assessment) -> None:
        """Until the budget refuses one: it would refuse all those behind it too."""
        waiting = self._queues.get(key, {})
        for _ in range(_APPS_PER_STEP):
            if not waiting:
                self._queues.pop(key, None)
                return
            app = next(iter(waiting))
            if key in self._review(app, assessment):
                return
            del waiting[app]
        self._gate.budgets_to_review.soon(key[0])

    async def run_questions(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task(self._ask(*await self._to_ask.get()))

    def _update(self, held: api.Permit, asked: api.Permit) -> api.Permit:
        before = held.SerializeToString()
        held.kill, held.holder = True, asked.holder
        if not is_granted(held):
            held.cause = asked.cause
            held.ClearField("fallback_policy")
            if asked.HasField("fallback_policy"):
                held.fallback_policy.CopyFrom(asked.fallback_policy)
        if asked.HasField("force_time"):
            held.force_time.CopyFrom(asked.force_time)
        if asked.HasField("force") and not held.HasField("force"):
            held.force.CopyFrom(asked.force)
            if is_granted(held):
                self._gate.announce("sla.passed", "", [held])
        if held.SerializeToString() != before:
            self._ledger.put_permit(held)
            self._gate.permits_to_advance.soon(held.task_id)
        return held

    def _review(self, app: str, assessment: Assessment) -> set[tuple[str, bool]]:
        """Returns the budgets' queues in which the app has to wait."""
        queues = set[tuple[str, bool]]()
        with self._env.containing_bugs(app=app):
            for removal, blocker in self._try_waiting(app, assessment):
                if blocker.budget:
                    queues.add(key := (blocker.budget, removal.candidate.available))
                    self._queues.setdefault(key, {})[app] = None
                if not blocker.HasField("until_time"):
                    continue
                if blocker.budget:
                    self._gate.budgets_to_review.at(blocker.budget, nanos(blocker.until_time))
                else:
                    self._gate.apps_to_review.at(app, nanos(blocker.until_time))
        return queues

    def _try_waiting(self, app: str, assessment: Assessment) -> list[tuple[Removal, api.Blocker]]:
        """Returns those that were refused."""
        waiting = self._ledger.waiting(app)
        refusals = self._refusals.pop(app, {})
        if not waiting and app not in self._ledger.open_zones:
            return []
        granted, refused = [], []
        if waiting:
            self._attempts.add(app, amount=len(waiting))
            self._gate.apps_to_review.after(app, _BACKSTOP)
        if self._mirror.connected and (availability := assessment.availability(app)):
            # A zone closes as the app recovers, which time alone can bring about.
            self._ledger.set_open_zone(app, availability.open_zone, availability.spent_in_zone)
            if availability.next_available_at:
                self._gate.apps_to_review.at(app, availability.next_available_at)
        if kept := {p.task_id: refusals[p.task_id] for p in waiting if p.task_id in refusals}:
            self._refusals[app] = kept
        for permit in waiting:
            task = self._mirror.tasks.get(permit.task_id)
            if task is None:  # The watch is not up yet.
                continue
            removal = assessment.real(task, permit)
            if blocker := assessment.objection(removal) or self._consult(task, removal):
                permit.blocker.CopyFrom(blocker)
                refused.append((removal, blocker))
            else:
                self._gate.grant(assessment, removal)
                granted.append(permit)
        self._passed(app, granted)
        return refused

    def _passed(self, app: str, permits: Sequence[api.Permit]) -> None:
        if permits:
            self._successes.add(app, amount=len(permits))
            self._gate.announce("sla.passed", "the SLA allows it", permits)

    # Coordinators

    def _consult(self, task: TaskFacts, removal: Removal) -> api.Blocker | None:
        """For a waiting kill that every other rule allows. The answer is taken up when it comes."""
        coordinator = coordinator_for(removal)
        if coordinator is None:
            return None
        last = self._refusals.get(task.app, {}).get(task.id)
        if last and last.stands(_available(removal), self._env.clock()):
            return last.blocker
        if not self._approvals.is_being_asked(task, coordinator):
            if busy := self._approvals.take_turn(task, coordinator):
                self._gate.apps_to_review.after(task.app, _BUSY_RETRY)
                return busy
            self._to_ask.put_nowait((task, removal.permit, coordinator))
        if last:
            last.blocker.ClearField("until_time")  # It has passed, and the answer will wake us.
        return last.blocker if last else said_of(task, f"is being asked about {task.id}")

    async def _ask(self, task: TaskFacts, permit: api.Permit, coordinator: api.Coordinator) -> None:
        with self._env.containing_bugs(app=task.app):
            no = await self._approvals.ask(task, permit, coordinator)
            self._gate.apps_to_review.soon(task.app)
            if self._ledger.permits.get(task.id) is not permit or is_granted(permit):
                return  # Cancelled or forced meanwhile.
            assessment = self._gate.assess()  # The world has moved on while it thought.
            removal = assessment.real(self._mirror.tasks[task.id], permit)
            if no:
                refusals = self._refusals.setdefault(task.app, {})
                refusals[task.id] = self._approvals.back_off(
                    no, refusals.get(task.id), coordinator, _available(removal)
                )
            elif not assessment.objection(removal):
                self._gate.grant(assessment, removal)
                self._passed(task.app, [permit])


def _available(removal: Removal) -> int:
    return removal.app.available if removal.app else 0
