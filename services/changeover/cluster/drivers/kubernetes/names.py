"""The names, labels and paths by which our things are known in Kubernetes."""

import hashlib
import re
from typing import TypeGuard

from changeover.specs.pods import OUR_PREFIX

CLUSTER_LABEL = f"{OUR_PREFIX}cluster"
APP_LABEL = f"{OUR_PREFIX}app"
VERSION_LABEL = f"{OUR_PREFIX}version"
TASK_ANNOTATION = f"{OUR_PREFIX}task"
CORDON_ANNOTATION = f"{OUR_PREFIX}cordoned-by"
SERVING_GATE = f"{OUR_PREFIX}serving"
PLACEHOLDER_LABEL = f"{OUR_PREFIX}placeholder"  # Its value is the app.
HOSTNAME_LABEL = "kubernetes.io/hostname"
TOPOLOGY_LABELS = {"zone": "topology.kubernetes.io/zone", "region": "topology.kubernetes.io/region"}
# A class that waits for its first consumer expects the scheduler to put this on the claim.
SELECTED_NODE = "volume.kubernetes.io/selected-node"
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
# kubectl drains only pods that have a controller. This ConfigMap stands in for one.
OWNER = "changeover-pods"

_LONGEST = 63
_OBJECT_NAME = re.compile(r"[a-z0-9]+((-+|\.)[a-z0-9]+)*")
_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?")


def object_name(ours: str) -> str:
    return ours if len(ours) <= _LONGEST and _OBJECT_NAME.fullmatch(ours) else _disguised(ours)


def is_object_name(text: object) -> TypeGuard[str]:
    return isinstance(text, str) and bool(_OBJECT_NAME.fullmatch(text))


def placeholder_name(task_id: str) -> str:
    return _disguised(f"placeholder/{task_id}")


def label_value(ours: str) -> str:
    return ours if len(ours) <= _LONGEST and _LABEL_VALUE.fullmatch(ours) else _disguised(ours)


def claim_name(reservation_id: str, volume_path: str) -> str:
    return _disguised(f"{reservation_id}/{volume_path}")


def labels_of(cluster: str, app: str = "") -> dict[str, str]:
    labels = {"app.kubernetes.io/managed-by": "changeover", CLUSTER_LABEL: label_value(cluster)}
    return labels | {APP_LABEL: label_value(app)} if app else labels


def path_of(namespace: str, *parts: str) -> str:
    return "/".join(("/api/v1/namespaces", namespace, *parts))


def _disguised(ours: str) -> str:
    """Legal anywhere, still recognisable, and different for each original."""
    digest = hashlib.sha256(ours.encode()).hexdigest()[:10]
    readable = re.sub(r"[^a-z0-9]+", "-", ours.lower())[: _LONGEST - len(digest) - 1]
    return f"{readable.strip('-')}-{digest}".lstrip("-")
