"""What the results of a task's checks add up to. Pure."""

from typing import NamedTuple

from changeover import api
from changeover.specs.checks import health_checks_of
from changeover.specs.units import nanos

Task = api.Task

_WORST_FIRST = (Task.HEALTH_FAILING, Task.HEALTH_SUSPECT, Task.HEALTH_UNKNOWN, Task.HEALTH_HEALTHY)


class Verdict(NamedTuple):
    """What one check says of a task."""

    health: Task.Health.ValueType
    message: str = ""
    unready: bool = False


class Tally:
    """Counts one check's failures in a row, and holds its verdict."""

    def __init__(self, check: api.HealthCheck, name: str, is_readiness: bool, task: Task) -> None:
        self.check = check
        self.verdict = Verdict(Task.HEALTH_UNKNOWN, unready=is_readiness and task.unready)
        self._name = name
        self._is_readiness = is_readiness
        self._has_passed = task.HasField("first_healthy_time")
        self._failures = 0

    def is_starting(self, age: int) -> bool:
        return not self._has_passed and age < nanos(self.check.grace_period)

    def passed(self) -> None:
        self._has_passed, self._failures = True, 0
        self.verdict = Verdict(Task.HEALTH_HEALTHY)

    def failed(self, why: str, age: int) -> None:
        self._failures += not self.is_starting(age)
        is_confirmed = 0 < self.check.max_failures <= self._failures
        message = f"{self._name}: {why}"
        if self._is_readiness and not self._has_passed:
            self.verdict = Verdict(Task.HEALTH_UNKNOWN, message, unready=True)
        elif self._is_readiness:
            self.verdict = Verdict(
                Task.HEALTH_SUSPECT, message, unready=is_confirmed or self.verdict.unready
            )
        elif self.is_starting(age):
            self.verdict = Verdict(Task.HEALTH_UNKNOWN, message)
        else:
            health = Task.HEALTH_FAILING if is_confirmed else Task.HEALTH_SUSPECT
            self.verdict = Verdict(health, message)

    def could_not_be_made(self, why: str) -> None:
        message = f"{self._name} could not be made: {why}"
        self.verdict = Verdict(Task.HEALTH_UNKNOWN, message, self.verdict.unready)


class TaskHealth:
    """All the checks of one running task. It is as healthy as the worst of them says."""

    def __init__(self, assignment: api.Assignment) -> None:
        task, spec = assignment.task, assignment.spec
        self._task_id = task.id
        self.tallies: list[Tally] = []  # In the order of `checks_of`.
        for kind, checks in (
            ("health", health_checks_of(spec)),
            ("readiness", list(spec.readiness_checks)),
        ):
            for number, check in enumerate(checks, 1):
                name = f"{kind} check {number}" if len(checks) > 1 else f"{kind} check"
                self.tallies.append(Tally(check, name, kind == "readiness", task))

    def status(self, *others: Verdict) -> api.TaskStatus:
        """`others` are those of checks that someone else makes."""
        verdicts = [*others, *(tally.verdict for tally in self.tallies)]
        worst = min(verdicts, key=lambda each: (_WORST_FIRST.index(each.health), not each.message))
        return api.TaskStatus(
            task_id=self._task_id,
            state=Task.STATE_RUNNING,
            health=worst.health,
            message=worst.message,
            unready=any(verdict.unready for verdict in verdicts),
        )
