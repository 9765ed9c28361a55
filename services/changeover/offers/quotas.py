"""How many more tasks a cluster's quotas allow. Tasks are counted here, as they are against a
host's capacity, so that a task's end and the room that it leaves are seen at the same moment."""

from collections import Counter
from collections.abc import Iterable

from changeover import api
from changeover.fastcore import TaskFacts
from changeover.offers.claims import Claims
from changeover.runtime.mirror import Changes, ClusterMirror
from changeover.specs.clusters import amounts_on, overhead_of
from changeover.specs.resources import amounts_of

_Version = tuple[str, str, str]  # The cluster, the app and its version.


class Allowance:
    """What is left of one cluster's quotas, to be spent in one decision."""

    def __init__(self, cluster: api.Cluster) -> None:
        self._cluster = cluster
        self._left = [quota.limit for quota in cluster.admission.quotas]

    def take(self, app: str, version: str, amounts: dict[str, int], tasks: int) -> None:
        """A negative number of tasks gives back."""
        for index, cost in self._costs(app, version, amounts):
            self._left[index] -= cost * tasks

    def take_for(self, group: api.TaskGroup, tasks: int) -> None:
        self.take(group.app, group.version, self._amounts(group), tasks)

    def allows(self, group: api.TaskGroup, tasks: int) -> tuple[int, api.Quota | None]:
        """How many of so many tasks; and if not all, the quota that is in the way."""
        tightest = None
        for index, cost in self._costs(group.app, group.version, self._amounts(group)):
            if (most := max(self._left[index] // cost, 0)) < tasks:
                tasks, tightest = most, self._cluster.admission.quotas[index]
        return tasks, tightest

    def _amounts(self, group: api.TaskGroup) -> dict[str, int]:
        return amounts_on(self._cluster, amounts_of(group.spec.resources)) if self._left else {}

    def _costs(self, app: str, version: str, amounts: dict[str, int]) -> list[tuple[int, int]]:
        overhead, costs = overhead_of(self._cluster, app, version), []
        for index, quota in enumerate(self._cluster.admission.quotas):
            cost = amounts.get(quota.resource, 0) + overhead.get(quota.resource, 0)
            if cost and quota.app in ("", app):
                costs.append((index, cost))
        return costs


class Quotas:
    """The live tasks of each version, kept only once some cluster has a quota."""

    def __init__(self, mirror: ClusterMirror, claims: Claims) -> None:
        self._mirror = mirror
        self._claims = claims
        self._is_counting = False
        self._live: dict[_Version, set[str]] = {}
        self._amounts: dict[_Version, Counter[str]] = {}  # Of each task.
        mirror.listeners.append(self._follow)

    def allowance(self, name: str, ended: Iterable[TaskFacts] = ()) -> Allowance:
        """Supposing that these live tasks had ended."""
        cluster = self._mirror.clusters[name]
        allowance = Allowance(cluster)
        if not cluster.admission.quotas:
            return allowance
        if not self._is_counting:
            self._is_counting = True
            self._count(self._mirror.tasks.values())
        gone = Counter((task.cluster, task.app, task.version) for task in ended)
        for key, live in self._live.items():
            if key[0] == name:
                allowance.take(*key[1:], self._amounts[key], len(live) - gone[key])
        return allowance

    def _follow(self, changes: Changes) -> None:
        if self._is_counting:
            self._count(changes.tasks)

    def _count(self, tasks: Iterable[TaskFacts]) -> None:
        for task in tasks:
            key = (task.cluster, task.app, task.version)
            if self._mirror.live_task(task.id):
                if key not in self._live:
                    self._live[key], self._amounts[key] = set(), self._amounts_of(task)
                self._live[key].add(task.id)
            elif key in self._live:
                self._live[key].discard(task.id)
                if not self._live[key]:
                    del self._live[key], self._amounts[key]

    def _amounts_of(self, task: TaskFacts) -> Counter[str]:
        amounts = Counter(amounts_of(task.record().used))
        if claim := self._claims.by_id.get(task.reservation_id):
            amounts.update(amounts_of(claim.reservation.reserved))
        return amounts
