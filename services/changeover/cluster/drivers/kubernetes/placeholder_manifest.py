"""The pod that stands for a task with no room: as large as it, and as choosy of its node. Pure."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from changeover import api
from changeover.cluster.drivers.kubernetes import names
from changeover.cluster.drivers.kubernetes.probes import idle_like
from changeover.internal.v1.kubernetes_pb2 import KubernetesConfig
from changeover.specs.affinities import all_of
from changeover.specs.pods import HOST_PORT, LIMITS, MAIN_CONTAINER, Json, plain, quantities_of
from changeover.specs.resources import amounts_of

Constraint = api.Constraint

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_FROM_TEMPLATE = ("tolerations", "imagePullSecrets", "securityContext", "runtimeClassName")
_WORDS = re.compile(r"[\w-]+(\|[\w-]+)*", re.ASCII)  # An expression that only lists values.
_NOT_LABELS = ("provider_id",)


def placeholder_for(
    name: str,
    group: api.UnplacedTasks,
    cluster: str,
    config: KubernetesConfig,
    overhead: Counter[str],
    affinities: Sequence[Json],
) -> Json:
    """It has no priority class of its own, so it preempts only pods that are below the default."""
    spec, app = group.spec, names.label_value(group.app)
    template = plain(spec.pod_template).get("spec", {})
    main: Json = next(
        (c for c in template.get("containers", ()) if c["name"] == MAIN_CONTAINER), {}
    )
    container = idle_like({**main, "image": spec.image or config.default_image})
    amounts = Counter(amounts_of(spec.resources)) + overhead
    sizes = quantities_of(
        {k: n for k, n in amounts.items() if not k.startswith((LIMITS, HOST_PORT))}
    )
    ports = (k.removeprefix(HOST_PORT).split("/") for k in amounts if k.startswith(HOST_PORT))
    container |= {
        "name": "placeholder",
        "resources": {"requests": sizes, "limits": sizes},
        "ports": [{"containerPort": int(n), "hostPort": int(n), "protocol": p} for n, p in ports],
    }
    affinity: Json = {}
    if selector := all_of([*affinities, *_selectors(spec.constraints)]):
        affinity["nodeAffinity"] = {_REQUIRED: selector}
    if apart := list(_kept_apart(spec.constraints, app)):
        affinity["podAntiAffinity"] = {_REQUIRED: apart}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            # Not the app's own label, which its Services select on.
            "labels": names.labels_of(cluster) | {names.PLACEHOLDER_LABEL: app},
            "annotations": {names.SAFE_TO_EVICT: "true"},
        },
        "spec": {
            **{key: template[key] for key in _FROM_TEMPLATE if key in template},
            "containers": [container],
            "affinity": affinity,
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": 0,
        },
    }


def _selectors(constraints: Sequence[Constraint]) -> Iterator[Json]:
    """For the constraints that a node selector can express."""
    for each in constraints:
        values = _values_in(each)
        is_default_pool = each.attribute == "pool" and "default" in values  # It may have no label.
        if values and not is_default_pool and each.attribute not in _NOT_LABELS:
            excludes = each.operator in (Constraint.OPERATOR_UNLIKE, Constraint.OPERATOR_NOT_IN)
            operator = "NotIn" if excludes else "In"
            requirement = {"key": _label(each.attribute), "operator": operator, "values": values}
            yield {"nodeSelectorTerms": [{"matchExpressions": [requirement]}]}


def _values_in(constraint: Constraint) -> list[str]:
    match constraint.operator:
        case Constraint.OPERATOR_IS | Constraint.OPERATOR_CLUSTER if constraint.value:
            return [constraint.value]
        case Constraint.OPERATOR_IN | Constraint.OPERATOR_NOT_IN:
            return [value.strip() for value in constraint.value.split(",")]
        case Constraint.OPERATOR_LIKE | Constraint.OPERATOR_UNLIKE:
            return constraint.value.split("|") if _WORDS.fullmatch(constraint.value) else []
    return []


def _kept_apart(constraints: Sequence[Constraint], app: str) -> Iterator[Json]:
    for each in constraints:
        if each.operator == Constraint.OPERATOR_UNIQUE:
            for label in (names.APP_LABEL, names.PLACEHOLDER_LABEL):
                selector = {"matchLabels": {label: app}}
                yield {"topologyKey": _label(each.attribute), "labelSelector": selector}


def _label(attribute: str) -> str:
    return {**names.TOPOLOGY_LABELS, "hostname": names.HOSTNAME_LABEL}.get(attribute, attribute)
