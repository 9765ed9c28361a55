"""Metrics by app, which end with the app."""

from prometheus_client import Counter

from changeover.runtime.environment import Environment
from changeover.sla.ledger import Ledger


class AppCounter:
    """A counter with the label `app`. An app's series are removed when its record is deleted."""

    def __init__(
        self, env: Environment, ledger: Ledger, name: str, description: str, *labels: str
    ) -> None:
        self._counter = Counter(name, description, ["app", *labels], registry=env.metrics)
        self._series: dict[str, dict[tuple[str, ...], Counter]] = {}  # By app, then other labels.
        ledger.deletion_listeners.append(self._forget)

    def add(self, app: str, *labels: str, amount: int = 1) -> None:
        of_app = self._series.setdefault(app, {})
        if labels not in of_app:
            of_app[labels] = self._counter.labels(app, *labels)
        of_app[labels].inc(amount)

    def _forget(self, app: str) -> None:
        for labels in self._series.pop(app, ()):
            self._counter.remove(app, *labels)
