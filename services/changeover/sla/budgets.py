"""Which apps of a budget are below their size, kept so that no step has to look at them all."""

from dataclasses import dataclass, field

from changeover.fastcore import TaskTable
from changeover.sla.ledger import Ledger
from changeover.specs.policies import cutoff


@dataclass
class _Members:
    sizes: dict[str, int] = field(default_factory=dict)
    total_size: int = 0
    # Time alone only makes tasks available, so an app leaves these until it changes again.
    may_be_short: dict[str, None] = field(default_factory=dict)


class BudgetIndex:
    """It must be told of every change to an app's record, tasks or permits."""

    def __init__(self, ledger: Ledger, table: TaskTable) -> None:
        self._ledger = ledger
        self._table = table
        self._members: dict[str, _Members] = {}  # By budget.
        self.start_afresh()

    def start_afresh(self) -> None:
        self._members = {name: _Members() for name in self._ledger.budgets}
        for app in dict.fromkeys(a for each in self._ledger.budgets.values() for a in each.apps):
            self.app_changed(app)

    def app_changed(self, app: str) -> None:
        for budget in self._ledger.budgets_of(app):
            members = self._members[budget.name]
            size = self._ledger.records[app].size if app in self._ledger.records else 0
            members.total_size += size - members.sizes.get(app, 0)
            members.sizes[app], members.may_be_short[app] = size, None

    def size_of(self, budget: str, resized: dict[str, int]) -> int:
        """The sizes of its apps together, if some of them had these."""
        members = self._members[budget]
        return members.total_size + sum(size - members.sizes[app] for app, size in resized.items())

    def has(self, budget: str, app: str) -> bool:
        return app in self._members[budget].sizes

    def short_apps(self, budget: str, now: int) -> list[str]:
        members = self._members[budget]
        members.may_be_short = {a: None for a in members.may_be_short if self._is_short(a, now)}
        return list(members.may_be_short)

    def _is_short(self, app: str, now: int) -> bool:
        record = self._ledger.records.get(app)
        return bool(record and self._table.available(app, cutoff(record.policy, now)) < record.size)
