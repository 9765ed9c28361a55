"""Follows a local task from its start to its end, and says what becomes of it."""

import asyncio
from collections.abc import Callable
from functools import partial

from changeover import api
from changeover.cluster.drivers.checks.prober import Prober
from changeover.cluster.drivers.checks.verdicts import TaskHealth
from changeover.cluster.drivers.local.command_checks import run_check
from changeover.cluster.drivers.local.process import TaskProcess, patiently
from changeover.cluster.drivers.local.sweeper import Sweeper
from changeover.runtime import descriptors
from changeover.specs.checks import checks_of

# With no health check, a command that fails at once must not count as having been healthy.
_UNCHECKED_START_SECONDS = 1


class Monitor:
    """Runs each task's checks while it lives, and reports its end once nothing of it is left."""

    def __init__(
        self, prober: Prober, sweeper: Sweeper, report: Callable[[api.TaskStatus], None]
    ) -> None:
        self._prober = prober
        self._sweeper = sweeper
        self._report = report
        self._watches = asyncio.Semaphore(descriptors.shares().local_tasks)

    async def follow(self, assignment: api.Assignment, process: TaskProcess) -> None:
        if not assignment.task.version:  # Adopted, so only its folder knows its checks.
            stored = await patiently(process.assignment)
            assignment = stored or assignment
        async with asyncio.TaskGroup() as group:
            checking = group.create_task(self._follow_health(assignment, process))
            if not self._watches.locked():  # The tasks beyond that many are polled.
                async with self._watches:
                    await process.watch()
            outcome = await process.outcome(self._sweeper)
            checking.cancel()
        if any(check.command for check in checks_of(assignment.spec)):
            await self._sweeper.kill_all(process.marks)
        self._report(outcome)

    async def _follow_health(self, assignment: api.Assignment, process: TaskProcess) -> None:
        if not await process.started():
            return
        task, health = assignment.task, TaskHealth(assignment)
        if health.tallies:
            async with asyncio.TaskGroup() as group:
                for index in range(len(health.tallies)):
                    group.create_task(self._follow_check(assignment, process, health, index))
            return
        if task.state != api.Task.STATE_RUNNING:
            await asyncio.sleep(_UNCHECKED_START_SECONDS)
        if await patiently(process.is_alive):
            running, healthy = api.Task.STATE_RUNNING, api.Task.HEALTH_HEALTHY
            self._report(api.TaskStatus(task_id=task.id, state=running, health=healthy))

    async def _follow_check(
        self, assignment: api.Assignment, process: TaskProcess, health: TaskHealth, index: int
    ) -> None:
        task, tally = assignment.task, health.tallies[index]
        probe, marks = self._prober.over_network(task, tally.check), range(0)
        if tally.check.command:
            marks = process.marks[1 + index : 2 + index]
            probe = partial(run_check, tally.check.command, assignment, process, marks[0])
        async for _ in self._prober.follow(task, tally, probe):
            self._report(health.status())
            if marks:
                await self._sweeper.kill_all(marks)
