"""Makes the checks that a Mesos agent cannot, from here, as Marathon did.

An agent runs one check for a task, with no headers, expected statuses or gRPC.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from changeover import api
from changeover.cluster.drivers.checks.prober import Prober
from changeover.cluster.drivers.checks.verdicts import Tally, TaskHealth, Verdict
from changeover.specs.checks import checks_of, health_checks_of
from changeover.specs.predicates import copy_of

Task = api.Task


def agents_check(spec: api.TaskSpec) -> api.HealthCheck | None:
    index = _agents_index(spec)
    return None if index is None else checks_of(spec)[index]


def is_all_up_to_the_agent(spec: api.TaskSpec) -> bool:
    only = [] if _agents_index(spec) is None else [agents_check(spec)]
    return health_checks_of(spec) == only and not spec.readiness_checks


def _agents_index(spec: api.TaskSpec) -> int | None:
    """A command, since nobody else can run one; or else the first health check that it can make."""
    commands = [index for index, check in enumerate(checks_of(spec)) if check.command]
    plain = [
        index
        for index, check in enumerate(health_checks_of(spec))
        if not (check.grpc or check.headers or check.statuses)
    ]
    return next(iter(commands + plain), None)


@dataclass
class _Checked:
    task: Task
    health: TaskHealth  # Without the agent's check.
    agent_checks_readiness: bool
    agent_says: Verdict
    probing: asyncio.Task[None] | None = None


class OwnChecks:
    """Adds our own probes' verdicts to what Mesos says of a task, for one subscription."""

    def __init__(self, changed: Callable[[str], None]) -> None:
        """`changed` is given the id of a running task whose status should be reported again."""
        self._changed = changed
        self._checked: dict[str, _Checked] = {}
        self._running: tuple[Prober, asyncio.TaskGroup] | None = None

    async def run(self) -> None:
        try:
            async with Prober() as prober, asyncio.TaskGroup() as group:
                self._running = prober, group
                await asyncio.Event().wait()
        finally:
            self._running = None
            self._checked.clear()  # The next subscription reconciles every task.

    def follow(self, assignment: api.Assignment) -> None:
        if assignment.task.id in self._checked or is_all_up_to_the_agent(assignment.spec):
            return
        assignment = copy_of(assignment)
        health, index = TaskHealth(assignment), _agents_index(assignment.spec)
        is_readiness = index is not None and index >= len(health_checks_of(assignment.spec))
        verdict = (
            Verdict(Task.HEALTH_UNKNOWN) if index is None else health.tallies.pop(index).verdict
        )
        self._checked[assignment.task.id] = _Checked(assignment.task, health, is_readiness, verdict)

    def amend(self, status: api.TaskStatus) -> None:
        """For a task that has checks of ours. Its health, if set, is the agent's word alone."""
        checked = self._checked.get(status.task_id)
        if checked is None or self._running is None:
            status.health = Task.HEALTH_UNKNOWN  # Until a reconciliation brings its spec.
        elif status.state == Task.STATE_RUNNING:
            if status.health:
                checked.agent_says = _verdict_in(status, checked)
            if checked.probing is None:
                prober, group = self._running
                checked.probing = group.create_task(self._probe(prober, checked))
            overall = checked.health.status(checked.agent_says)
            status.health, status.message = overall.health, overall.message
            status.unready = overall.unready
        else:
            if checked.probing:
                checked.probing.cancel()
                checked.probing = None
            if status.state == Task.STATE_ENDED:
                del self._checked[status.task_id]

    async def _probe(self, prober: Prober, checked: _Checked) -> None:
        async def follow(tally: Tally) -> None:
            probe, reported = prober.over_network(checked.task, tally.check), None
            async for _ in prober.follow(checked.task, tally, probe):
                if tally.verdict != reported:
                    reported = tally.verdict
                    self._changed(checked.task.id)

        await asyncio.gather(*map(follow, checked.health.tallies))


def _verdict_in(status: api.TaskStatus, checked: _Checked) -> Verdict:
    if not checked.agent_checks_readiness or status.health == Task.HEALTH_HEALTHY:
        return Verdict(status.health, status.message)
    is_confirmed = status.health == Task.HEALTH_FAILING
    return Verdict(
        Task.HEALTH_SUSPECT if is_confirmed else status.health,
        status.message.replace("health check", "readiness check"),
        unready=is_confirmed or checked.agent_says.unready,
    )
