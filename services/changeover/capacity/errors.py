"""What is failing now. A failure is recorded once when it starts and once when it ends."""

from prometheus_client import Counter

from changeover.runtime.environment import Environment


class ErrorLog:
    """The current failure, if any, of each piece of the service's work."""

    def __init__(self, env: Environment) -> None:
        self.of_groups: dict[str, str] = {}
        self.others: dict[str, str] = {}
        self._env = env
        self._failures = Counter(
            "changeover_capacity_failures",
            "Attempts that failed: of a group, discovery, prices or notices.",
            ["work"],
            registry=env.metrics,
        )

    def report(self, work: str, error: Exception | None, subject: str = "") -> None:
        """The outcome of an attempt, good or bad."""
        label = f"{work} {subject}".strip()
        current, key = (self.of_groups, subject) if work == "group" else (self.others, label)
        if error is None:
            if current.pop(key, None) is not None:
                self._env.events.record("spot.recovered", f"{label}: working again")
            return
        self._failures.labels(work).inc()
        if key not in current:
            self._env.events.record("spot.failing", f"{label}: {error}")
        current[key] = str(error)

    def forget(self, work: str, subject: str = "") -> None:
        if work == "group":
            self.of_groups.pop(subject, None)
        else:
            self.others.pop(f"{work} {subject}".strip(), None)
