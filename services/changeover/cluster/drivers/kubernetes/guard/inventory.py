"""The guard's copy of the cluster's objects, indexed by workload.

It follows every namespace, so that labelling one takes effect at once.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TypeVar

from changeover.cluster.drivers.kubernetes.guard import objects
from changeover.cluster.drivers.kubernetes.guard.namespace import Namespace, WorkloadKey
from changeover.cluster.drivers.kubernetes.guard.objects import (
    DEPLOYMENT,
    STATEFUL_SET,
    Claim,
    DisruptionBudget,
    Workload,
)
from changeover.cluster.drivers.kubernetes.guard.pods import (
    HOLD,
    REPLICA_SET,
    Family,
    Pod,
    ReplicaSet,
    deployment_holding,
    replica_set_of,
)
from changeover.cluster.drivers.kubernetes.informer import Key
from changeover.specs.pods import Json

K = TypeVar("K")
V = TypeVar("V")


class Inventory:
    """A workload's key is its namespace and name, which two of different kinds may share."""

    def __init__(self, only_in: Collection[str], on_change: Callable[[Key], None]) -> None:
        """`on_change` is given each workload that a change may bear on."""
        self._only_in = only_in  # If there are any, the label counts in no other namespace.
        self.namespaces: dict[str, Namespace] = {}
        self.pods: dict[Key, Pod] = {}
        self._on_change = on_change
        self._labelled: set[str] = set()
        self._replica_sets: dict[Key, ReplicaSet] = {}
        self._sets_by_deployment: dict[Key, dict[str, ReplicaSet]] = {}
        # By namespace, then the kind and name of a ReplicaSet, StatefulSet or holding Deployment.
        self._pods_by_parent: dict[tuple[str, str, str], dict[str, Pod]] = {}

    # Questions

    def all_keys(self) -> Iterator[Key]:
        """Of every workload, and of those that have gone and left a pod held."""
        for name, namespace in self.namespaces.items():
            yield from ((name, workload) for _, workload in namespace.workloads)
        yield from ((space, name) for space, kind, name in self._pods_by_parent if kind == HOLD)

    def workloads(self, key: Key) -> list[Workload]:
        """Those that ask to be guarded under this key. Only the first can be."""
        if key[0] not in self._labelled or key[0] not in self.namespaces:
            return []
        known = self.namespaces[key[0]].workloads
        found = (known.get((kind, key[1])) for kind in (DEPLOYMENT, STATEFUL_SET))
        return [workload for workload in found if workload and not workload.opts_out]

    def family(self, workload: Workload) -> Family:
        key = (workload.metadata.namespace, workload.metadata.name)
        if workload.kind == STATEFUL_SET:
            return Family(workload, [], self._pods_under(key[0], STATEFUL_SET, key[1]))
        sets = list(self._sets_by_deployment.get(key, {}).values())
        pods = [pod for each in sets for pod in self._pods_under(key[0], REPLICA_SET, each.name)]
        return Family(workload, sets, pods + self.held_pods(key))

    def held_pods(self, key: Key) -> list[Pod]:
        return self._pods_under(key[0], HOLD, key[1])

    def key_of(self, pod: Pod) -> Key | None:
        namespace, kind, name = _parent_of(pod)
        if kind != REPLICA_SET:
            return namespace, name
        replica_set = self._replica_sets.get((namespace, name))
        return (namespace, replica_set.deployment) if replica_set else None

    def _pods_under(self, namespace: str, kind: str, name: str) -> list[Pod]:
        return list(self._pods_by_parent.get((namespace, kind, name), {}).values())

    # From the watches

    def see_namespace(self, key: Key, found: Json | None) -> None:
        name, labels = key[1], found["metadata"].get("labels", {}) if found else {}
        is_allowed = not self._only_in or name in self._only_in
        is_labelled = is_allowed and labels.get(objects.GUARD_KEY) == "enabled"
        if is_labelled != (name in self._labelled):
            self._labelled ^= {name}
            self._changed(name, self.namespaces.get(name, Namespace()).workloads)

    def see(self, kind: str, key: Key, found: Json | None) -> None:
        """For any kind among the COLLECTIONS."""
        namespace = self.namespaces.setdefault(key[0], Namespace())
        shape, name = objects.COLLECTIONS[kind][1], key[1]
        if shape is Workload:
            workload = objects.read({**found, "kind": kind}, Workload) if found else None
            affected = namespace.put_workload((kind, name), workload)
        elif shape is DisruptionBudget:
            budget = objects.read(found, DisruptionBudget) if found else None
            affected = namespace.put_budget(name, budget)
        else:
            affected = namespace.put_claim(name, objects.read(found, Claim) if found else None)
        if namespace.is_empty:
            del self.namespaces[key[0]]
        self._changed(key[0], affected)

    def see_replica_set(self, key: Key, found: Json | None) -> None:
        before, after = self._replica_sets.get(key), replica_set_of(found) if found else None
        if before == after:
            return
        if before:
            del self._replica_sets[key]
            _unlist(self._sets_by_deployment, (key[0], before.deployment), key[1])
            self._on_change((key[0], before.deployment))
        if after:
            self._replica_sets[key] = after
            self._sets_by_deployment.setdefault((key[0], after.deployment), {})[key[1]] = after
            self._on_change((key[0], after.deployment))

    def put_pod(self, key: Key, pod: Pod | None) -> None:
        before = self.pods.pop(key, None)
        if before:
            _unlist(self._pods_by_parent, _parent_of(before), key[1])
        if pod:
            self.pods[key] = pod
            self._pods_by_parent.setdefault(_parent_of(pod), {})[key[1]] = pod
        for each in (before, pod):
            if each and (workload := self.key_of(each)):
                self._on_change(workload)

    def _changed(self, namespace: str, workloads: Iterable[WorkloadKey]) -> None:
        for _, name in sorted(workloads):
            self._on_change((namespace, name))


def _parent_of(pod: Pod) -> tuple[str, str, str]:
    kind, name, _ = pod.controller
    return pod.namespace, kind, deployment_holding(name) if kind == HOLD else name


def _unlist(index: dict[K, dict[str, V]], key: K, name: str) -> None:
    del index[key][name]
    if not index[key]:
        del index[key]
