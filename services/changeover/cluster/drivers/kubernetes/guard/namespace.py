"""One namespace's workloads, with the budgets and claims that bear on moving them. Pure."""

from typing import NamedTuple

from changeover.cluster.drivers.kubernetes.guard.objects import (
    Claim,
    DisruptionBudget,
    Workload,
)
from changeover.specs.units import percent_of

WorkloadKey = tuple[str, str]  # Its kind and its name.


class Allowance(NamedTuple):
    """What one PodDisruptionBudget allows while every pod under it is ready."""

    budget: str
    # Below zero if it wants more pods than there are. None if it sets no limit, which to
    # Kubernetes means that it never allows any.
    disruptions: int | None


class Namespace:
    """Each `put` takes None for an object that has gone, and returns the workloads it affects."""

    def __init__(self) -> None:
        self.workloads: dict[WorkloadKey, Workload] = {}
        self.claims: dict[str, Claim] = {}
        self._budgets: dict[str, DisruptionBudget] = {}
        self._covered: dict[str, set[WorkloadKey]] = {}  # By budget.
        self._covering: dict[WorkloadKey, set[str]] = {}

    @property
    def is_empty(self) -> bool:
        return not (self.workloads or self.claims or self._budgets)

    def put_workload(self, key: WorkloadKey, workload: Workload | None) -> set[WorkloadKey]:
        before = self.workloads.get(key)
        if workload == before:
            return set()
        budgets_before = self._covering.pop(key, set())
        budgets = set[str]()
        if workload is None:
            del self.workloads[key]
        else:
            if before and before.pod_labels == workload.pod_labels:
                budgets = budgets_before
            else:
                budgets = {name for name, each in self._budgets.items() if each.covers(workload)}
            self.workloads[key], self._covering[key] = workload, budgets
        for name in budgets_before - budgets:
            self._covered[name].remove(key)
        for name in budgets:
            self._covered[name].add(key)
        # Its size counts towards what a budget allows the others under it.
        return {key}.union(*(self._covered[name] for name in budgets | budgets_before))

    def put_budget(self, name: str, budget: DisruptionBudget | None) -> set[WorkloadKey]:
        if budget == self._budgets.get(name):
            return set()
        self._budgets.pop(name, None)
        covered_before = self._covered.pop(name, set())
        for key in covered_before:
            self._covering[key].remove(name)
        if budget is None:
            return covered_before
        self._budgets[name] = budget
        self._covered[name] = {key for key, each in self.workloads.items() if budget.covers(each)}
        for key in self._covered[name]:
            self._covering[key].add(name)
        return covered_before | self._covered[name]

    def put_claim(self, name: str, claim: Claim | None) -> set[WorkloadKey]:
        before = self.claims.pop(name, None)
        if claim:
            self.claims[name] = claim
        if claim == before:
            return set()
        return {key for key, each in self.workloads.items() if name in each.claim_names}

    def allowances(self, workload: Workload) -> list[Allowance]:
        names = sorted(self._covering[workload.kind, workload.metadata.name])
        return [Allowance(name, self._disruptions(name)) for name in names]

    def _disruptions(self, budget: str) -> int | None:
        spec = self._budgets[budget].spec
        pods = sum(self.workloads[key].size for key in self._covered[budget])
        if spec.max_unavailable is not None:
            return _pods_in(spec.max_unavailable, pods)
        if spec.min_available is not None:
            return pods - _pods_in(spec.min_available, pods)
        return None


def _pods_in(limit: int | str, pods: int) -> int:
    """Kubernetes rounds a percentage up, whichever limit it is."""
    if isinstance(limit, str) and limit.endswith("%"):
        return percent_of(int(limit.removesuffix("%")), pods)
    return int(limit)
