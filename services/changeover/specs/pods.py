"""What a pod template means to placement: what it tolerates, and what its containers request.

Pods are plain JSON here, so that the same code reads a template and a pod on a node.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import lru_cache
from typing import Any

from google.protobuf.struct_pb2 import ListValue, Struct

from changeover import api
from changeover.specs.resources import MAX_BYTES, Amounts, amounts_of
from changeover.specs.validation import Problems

Json = dict[str, Any]

MAIN_CONTAINER = "main"
OUR_PREFIX = "changeover/"  # Of the labels and annotations that the driver writes.
# These begin the names of two kinds of resource.
HOST_PORT = "host port "
LIMITS = "limits."

_NAMES = {"cpu": "cpus", "ephemeral-storage": "disk", "nvidia.com/gpu": "gpus"}
_QUANTITY = re.compile(r"\+?(\d+\.?\d*|\.\d+)(?:[eE]([-+]?\d{1,10})|([KMGTPE]i|[numkMGTPE]?))")
_FACTORS = {
    **{unit: Fraction(1000) ** power for power, unit in enumerate([*"num", "", *"kMGTPE"], -3)},
    **{f"{unit}i": Fraction(1024) ** power for power, unit in enumerate("KMGTPE", 1)},
}

_WE_PLACE = "changeover picks the node; use `constraints`"
_NOT_IN_A_POD = {
    "nodeName": _WE_PLACE,
    "nodeSelector": _WE_PLACE,
    "affinity": _WE_PLACE,
    "topologySpreadConstraints": _WE_PLACE,
    "schedulerName": _WE_PLACE,
    "schedulingGates": _WE_PLACE,
    "resourceClaims": "only the Kubernetes scheduler can allocate them",
    "restartPolicy": "a task that exits is replaced; see `backoff`",
    "activeDeadlineSeconds": "it would stop tasks without asking the SLA gate",
    "terminationGracePeriodSeconds": "use `kill_grace`",
    "resources": "use the app's `resources`",
}
_NOT_IN_MAIN = {
    "image": "use the app's `image`",
    "command": "use the app's `command` or `args`",
    "args": "use the app's `command` or `args`",
    "readinessProbe": "use `health_check`",
    "livenessProbe": "it would stop tasks without asking the SLA gate; use `health_check`",
    "startupProbe": "it would stop tasks without asking the SLA gate; use `health_check`",
}


def plain(value: Any) -> Any:
    """A Struct as JSON data. A Struct has only floats, and Kubernetes wants whole numbers."""
    if isinstance(value, Struct):
        return {key: plain(value[key]) for key in sorted(value.keys())}
    if isinstance(value, ListValue):
        return [plain(value[index]) for index in range(len(value))]
    return int(value) if isinstance(value, float) and value.is_integer() else value


# Resources


@lru_cache(maxsize=4096)
def _amount(name: str, quantity: str) -> int:
    if not (match := _QUANTITY.fullmatch(quantity)):
        raise ValueError(f"{quantity!r} is not a quantity")
    # Anyone who can make a pod can write an absurd amount, and it must not harm us.
    power = max(-40, min(int(match[2] or 0), 40))
    value = Fraction(match[1][:60]) * Fraction(10) ** power * _FACTORS[match[3] or ""]
    return min(math.ceil(value if name in ("memory", "disk") else value * 1000), MAX_BYTES)


def amounts_in(quantities: Mapping[str, Any]) -> Amounts:
    """A Kubernetes resource list, under our names and in our units."""
    named = ((_NAMES.get(name, name), quantity) for name, quantity in quantities.items())
    return {name: _amount(name, str(quantity)) for name, quantity in named}


def quantities_of(amounts: Mapping[str, int]) -> dict[str, str]:
    theirs = {ours: name for name, ours in _NAMES.items()}
    return {
        theirs.get(name, name): str(amount) if name in ("memory", "disk") else f"{amount}m"
        for name, amount in amounts.items()
        if amount > 0
    }


def requests_of(pod_spec: Json) -> Counter[str]:
    """As the kubelet counts: the most that the pod needs at any moment of its life."""
    running, starting = _phases(pod_spec)
    total = running | starting
    for name, amount in amounts_in(pod_spec.get("resources", {}).get("requests", {})).items():
        total[name] = amount
    return total + Counter(amounts_in(pod_spec.get("overhead", {})))


def takes_of(pod_spec: Json) -> Counter[str]:
    """Its requests, and each of its host ports as a resource of which a node has one."""
    takes = requests_of(pod_spec)
    for container in _lasting(pod_spec):
        for port in container.get("ports", ()):
            if number := port.get("hostPort"):
                takes[f"{HOST_PORT}{number}/{port.get('protocol', 'TCP')}"] = 1000
    return takes


def limits_of(pod_spec: Json) -> Counter[str]:
    limits = Counter[str]()
    for container in _lasting(pod_spec):
        limits.update(amounts_in(container.get("resources", {}).get("limits", {})))
    return Counter({LIMITS + name: amount for name, amount in limits.items()})


def _lasting(pod_spec: Json) -> list[Json]:
    sidecars = (c for c in pod_spec.get("initContainers", ()) if c.get("restartPolicy") == "Always")
    return [*sidecars, *pod_spec.get("containers", ())]


def left_for_main(spec: api.TaskSpec, pod_spec: Json) -> Amounts:
    """A task's resources are its whole pod's, so its sidecars' requests come out of them."""
    sidecars, _ = _phases(_without_main(pod_spec))
    return {name: amount - sidecars[name] for name, amount in amounts_of(spec.resources).items()}


def _phases(pod_spec: Json) -> tuple[Counter[str], Counter[str]]:
    """What the pod needs while it runs, and the most that it needs while it starts."""

    def requests(container: Json) -> Counter[str]:
        resources = container.get("resources", {})
        return Counter(amounts_in(resources.get("limits", {}) | resources.get("requests", {})))

    running, starting = Counter[str](), Counter[str]()
    for container in pod_spec.get("initContainers", ()):
        if container.get("restartPolicy") == "Always":
            running += requests(container)
        else:
            starting |= running + requests(container)
    for container in pod_spec.get("containers", ()):
        running += requests(container)
    return running, starting


def _without_main(pod_spec: Json) -> Json:
    others = [each for each in pod_spec.get("containers", ()) if each["name"] != MAIN_CONTAINER]
    return {**pod_spec, "containers": others}


# Taints


def tolerations_of(spec: api.TaskSpec) -> list[Json]:
    if not spec.HasField("pod_template"):
        return []
    return list(plain(spec.pod_template).get("spec", {}).get("tolerations", ()))


def untolerated(taints: Iterable[api.Taint], tolerations: Iterable[Json]) -> str:
    """The first taint that keeps the task off, as kubectl writes it; or nothing."""
    for taint in taints:
        if not any(_tolerates(toleration, taint) for toleration in tolerations):
            return f"{taint.key}{'=' if taint.value else ''}{taint.value}:{taint.effect}"
    return ""


def _tolerates(toleration: Json, taint: api.Taint) -> bool:
    return (
        toleration.get("effect") in (None, "", taint.effect)
        and toleration.get("key") in (None, "", taint.key)
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.value)
    )


# Checking


def check_template(spec: api.TaskSpec, problems: Problems) -> None:
    """Only what we read or set ourselves. The rest is for the API server to judge."""
    try:
        template = plain(spec.pod_template)
        json.dumps(template, allow_nan=False)
    except ValueError:
        problems.add("", "must hold only what JSON can")
        return
    if not _has_shape(template, _SHAPE, problems):
        return
    metadata, pod = template.get("metadata", {}), template.get("spec", {})
    for key in template.keys() - _SHAPE.keys():
        problems.add(key, "is not allowed; a template has `metadata` and `spec`")
    for key, values in metadata.items():
        if problems.require(key in _SHAPE["metadata"], f"metadata.{key}", "cannot be set"):
            for name in (name for name in values if name.startswith(OUR_PREFIX)):
                problems.add(f"metadata.{key}.{name}", "is for changeover to set")
    for key in sorted(pod.keys() & _NOT_IN_A_POD.keys()):
        problems.add(f"spec.{key}", f"cannot be set: {_NOT_IN_A_POD[key]}")
    for index, container in enumerate(pod.get("containers", ())):
        here = problems.under(f"spec.containers[{index}]")
        if not here.require(container.get("name"), "name", "is required"):
            return
        if container["name"] == MAIN_CONTAINER:
            for key in sorted(container.keys() & _NOT_IN_MAIN.keys()):
                here.add(key, f"cannot be set: {_NOT_IN_MAIN[key]}")
            if "requests" in container.get("resources", {}):
                here.add("resources.requests", "cannot be set: use the app's `resources`")
    try:
        asked = requests_of(_without_main(pod))
    except ValueError as error:
        problems.add("spec", str(error))
        return
    if not problems.found and (short := asked - Counter(amounts_of(spec.resources))):
        problems.add(
            "spec",
            f"its containers request more {' and '.join(short)} than `resources`, which is for "
            "the whole pod",
        )


_CONTAINER: Json = {
    "name": "",
    "workingDir": "",
    "securityContext": {},
    "lifecycle": {},
    "resources": {"requests": {}, "limits": {}},
    **{key: [{}] for key in ("env", "ports", "volumeMounts")},
}
_SHAPE: Json = {
    "metadata": {"labels": {}, "annotations": {}},
    "spec": {
        **{key: [_CONTAINER] for key in ("containers", "initContainers")},
        **{key: [{}] for key in ("tolerations", "readinessGates")},
        "volumes": [{"ephemeral": {"volumeClaimTemplate": {"metadata": {"annotations": {}}}}}],
        "resources": {"requests": {}},
        "overhead": {},
    },
}


def _has_shape(value: Any, shape: Any, problems: Problems, path: str = "") -> bool:
    if not isinstance(value, type(shape)):
        kinds: dict[type, str] = {dict: "a mapping", list: "a list", str: "text"}
        problems.add(path, f"must be {kinds[type(shape)]}")
        return False
    if isinstance(shape, list):
        parts = [(item, shape[0], f"{path}[{index}]") for index, item in enumerate(value)]
    elif isinstance(shape, dict):
        parts = [(value[k], shape[k], f"{path}.{k}".lstrip(".")) for k in shape if k in value]
    else:
        parts = []
    return all(_has_shape(item, inner, problems, where) for item, inner, where in parts)
