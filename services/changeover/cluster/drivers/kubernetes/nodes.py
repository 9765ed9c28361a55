"""Nodes as hosts, with a running total of what other people's pods take of each. Pure."""

from collections import Counter
from dataclasses import dataclass, field

from changeover import api
from changeover.cluster.drivers.kubernetes import names
from changeover.cluster.drivers.kubernetes.informer import Key
from changeover.cluster.drivers.kubernetes.pod_status import Note, has_finished
from changeover.specs.clusters import POD_SLOTS
from changeover.specs.pods import Json, amounts_in, takes_of, untolerated
from changeover.specs.resources import Amounts, Room

_CORDON = api.Taint(key="node.kubernetes.io/unschedulable", effect="NoSchedule")
_PROTECTIONS = (
    ("karpenter.sh/do-not-disrupt", "true"),
    ("karpenter.sh/do-not-evict", "true"),
    (names.SAFE_TO_EVICT, "false"),
)
_NOT_READY = ("node.kubernetes.io/not-ready", "", "NoSchedule")


@dataclass(frozen=True, slots=True)
class Node:
    """Only what matters to us, so that a heartbeat is no change."""

    address: str
    provider_id: str  # Its cloud's name for it.
    labels: dict[str, str]
    allocatable: Amounts
    taints: list[tuple[str, str, str]]
    is_ready: bool
    is_silent: bool
    is_cordoned: bool
    cordoned_by: str  # If it was by a changeover deployment.
    version: str = field(compare=False)


@dataclass(frozen=True, slots=True)
class Tenant:
    """A pod that has a node, and has not finished."""

    node: str
    uid: str
    takes: Counter[str]  # Beyond what the cluster's record knows of.
    must_be_evicted: bool  # For its node to be drained.
    is_leaving: bool
    tolerates_cordon: bool = False
    protection: str = ""  # The annotation by which it asks not to be disrupted.
    loss: str = ""  # What its eviction would cost for good.


def node_of(found: Json) -> Node:
    metadata, spec, status = found["metadata"], found.get("spec", {}), found.get("status", {})
    conditions = {each["type"]: each["status"] for each in status.get("conditions", ())}
    addresses = {each["type"]: each["address"] for each in reversed(status.get("addresses", []))}
    taints = [
        (taint["key"], taint.get("value", ""), taint["effect"])
        for taint in spec.get("taints", ())
        if taint["effect"] != "PreferNoSchedule" and taint["key"] != _CORDON.key
    ]
    if conditions.get("Ready") != "True" and _NOT_READY not in taints:
        taints.append(_NOT_READY)  # Its controller adds this too, but later.
    return Node(
        address=addresses.get("InternalIP", ""),
        provider_id=spec.get("providerID", ""),
        labels=metadata.get("labels", {}),
        allocatable={k: v for k, v in amounts_in(status.get("allocatable", {})).items() if v},
        taints=taints,
        is_ready=conditions.get("Ready") == "True",
        is_silent=conditions.get("Ready") == "Unknown",
        is_cordoned=spec.get("unschedulable", False),
        cordoned_by=metadata.get("annotations", {}).get(names.CORDON_ANNOTATION, ""),
        version=metadata.get("resourceVersion", ""),
    )


def tenant_of(pod: Json, note: Note | None) -> Tenant | None:
    """`note` is there if the pod is ours. Then only what admission added to it is counted."""
    metadata, node = pod["metadata"], pod["spec"].get("nodeName")
    if not node or has_finished(pod):
        return None
    takes = takes_of(pod["spec"])
    if note:
        extra = takes - Counter(note.amounts)
        return Tenant(node, metadata["uid"], extra, False, False) if extra else None
    takes[POD_SLOTS] = 1000
    owners = metadata.get("ownerReferences", ())
    controller = next((owner["kind"] for owner in owners if owner.get("controller")), None)
    annotations = metadata.get("annotations", {})
    belongs_to_node = "kubernetes.io/config.mirror" in annotations or controller == "DaemonSet"
    return Tenant(
        node,
        metadata["uid"],
        takes,
        must_be_evicted=not belongs_to_node,
        is_leaving="deletionTimestamp" in metadata,
        tolerates_cordon=not untolerated([_CORDON], pod["spec"].get("tolerations", ())),
        protection=next((f"{k}={v}" for k, v in _PROTECTIONS if annotations.get(k) == v), ""),
        loss=_loss(pod["spec"], controller),
    )


def _loss(spec: Json, controller: str | None) -> str:
    losses = [] if controller else ["nothing will replace it"]
    if any("emptyDir" in volume for volume in spec.get("volumes", ())):
        losses.append("the data in its emptyDir is deleted")
    return ", and ".join(losses)


class Nodes:
    """Every node, with the pods on it that are not ours."""

    def __init__(self) -> None:
        self.by_name: dict[str, Node] = {}
        self.host_ports: set[str] = set()  # Those that our pods use. Every node has one of each.
        self._tenants: dict[Key, Tenant] = {}
        self._on_node: dict[str, dict[Key, Tenant]] = {}
        self._taken: dict[str, Counter[str]] = {}

    def put_tenant(self, key: Key, tenant: Tenant | None) -> set[str]:
        """Returns the nodes that this changes."""
        before = self._tenants.get(key)
        if tenant == before:
            return set()
        if before:
            del self._tenants[key], self._on_node[before.node][key]
            self._taken[before.node] -= before.takes
            if not self._on_node[before.node]:
                del self._on_node[before.node], self._taken[before.node]
        if tenant:
            self._tenants[key] = self._on_node.setdefault(tenant.node, {})[key] = tenant
            self._taken.setdefault(tenant.node, Counter()).update(tenant.takes)
        return {each.node for each in (before, tenant) if each}

    def to_evict(self, name: str) -> dict[Key, Tenant]:
        """A silent node can never confirm that a pod has stopped, so nobody waits for that."""
        node = self.by_name[name]
        return {
            key: tenant
            for key, tenant in sorted(self._on_node.get(name, {}).items())
            if tenant.must_be_evicted and not (tenant.is_leaving and node.is_silent)
        }

    def host(self, name: str) -> api.Host:
        node, taken = self.by_name[name], self._taken.get(name, Counter())
        aliases = {
            ours: node.labels[k] for ours, k in names.TOPOLOGY_LABELS.items() if k in node.labels
        }
        if node.provider_id:
            aliases["provider_id"] = node.provider_id
        whole = node.allocatable | dict.fromkeys(self.host_ports, 1000)
        return api.Host(
            name=name,
            address=node.address,
            # Every PaaSTA app asks for a pool.
            attributes={"pool": "default", **aliases, **node.labels},
            capacity=Room({k: v - taken[k] for k, v in whole.items()}).capacity(),
            unreachable=node.is_silent,
            cordoned=node.is_cordoned,
            taints=[api.Taint(key=k, value=v, effect=effect) for k, v, effect in node.taints],
        )
