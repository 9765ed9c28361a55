"""Reads manifests or a live cluster, and judges each workload, for `changeover guard check`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from changeover import api
from changeover.cluster.drivers.kubernetes.api_client import ApiClient
from changeover.cluster.drivers.kubernetes.credentials import load_credentials
from changeover.cluster.drivers.kubernetes.guard import objects
from changeover.cluster.drivers.kubernetes.guard.findings import findings
from changeover.cluster.drivers.kubernetes.guard.judgement import judge
from changeover.cluster.drivers.kubernetes.guard.namespace import Namespace
from changeover.cluster.drivers.kubernetes.guard.objects import (
    Claim,
    Count,
    DisruptionBudget,
    Metadata,
    Part,
    Workload,
)
from changeover.internal.v1.kubernetes_pb2 import KubernetesConfig
from changeover.specs.guarded import guard_record
from changeover.specs.policies import record_floor
from changeover.specs.text import enum_words
from changeover.yamlfiles.documents import FileError, Location, Node, file_error, read_documents

_SUFFIXES = (".yaml", ".yml", ".json")


class _Target(Part, frozen=True):
    kind: str
    name: str


class _AutoscalerSpec(Part, frozen=True):
    scale_target_ref: _Target | None = None
    min_replicas: Count = 1


class _Autoscaler(Part, frozen=True):
    """A manifest often leaves `replicas` to one of these, whose minimum is then the worst case."""

    metadata: Metadata
    spec: _AutoscalerSpec = _AutoscalerSpec()


# By API group and kind, since an operator's own resource may be called a StatefulSet too.
_KINDS: dict[tuple[str, str], type[Part]] = {
    ("apps", objects.DEPLOYMENT): Workload,
    ("extensions", objects.DEPLOYMENT): Workload,
    ("apps", objects.STATEFUL_SET): Workload,
    ("policy", "PodDisruptionBudget"): DisruptionBudget,
    ("", "PersistentVolumeClaim"): Claim,
    ("autoscaling", "HorizontalPodAutoscaler"): _Autoscaler,
}


@dataclass(frozen=True)
class Checked:
    """What a drain would do to one workload."""

    name: str
    namespace: str
    kind: str
    app: str
    replicas: int
    method: str
    reason: str  # Why the method is not `replace_first`.
    floor: int
    floor_source: str
    findings: list[str]


def check(found: Sequence[Part]) -> list[Checked]:
    namespaces = defaultdict[str, Namespace](Namespace)
    workloads = list(_with_autoscaled_sizes(found))
    for each in (*found, *workloads):
        if isinstance(each, Workload):
            key = (each.kind, each.metadata.name)
            namespaces[each.metadata.namespace].put_workload(key, each)
        elif isinstance(each, DisruptionBudget):
            namespaces[each.metadata.namespace].put_budget(each.metadata.name, each)
        elif isinstance(each, Claim):
            namespaces[each.metadata.namespace].put_claim(each.metadata.name, each)
    checked = [_checked(each, namespaces[each.metadata.namespace]) for each in workloads]
    return sorted(checked, key=lambda each: (each.namespace, each.name, each.kind))


def _with_autoscaled_sizes(found: Sequence[Part]) -> Iterator[Workload]:
    least = {
        (each.metadata.namespace, target.kind, target.name): each.spec.min_replicas
        for each in found
        if isinstance(each, _Autoscaler) and (target := each.spec.scale_target_ref)
    }
    for each in found:
        if not isinstance(each, Workload):
            continue
        if each.spec.replicas is None:
            size = least.get((each.metadata.namespace, each.kind, each.metadata.name))
            each = msgspec.structs.replace(
                each, spec=msgspec.structs.replace(each.spec, replicas=size)
            )
        yield each


def _checked(workload: Workload, namespace: Namespace) -> Checked:
    # Overlays may define one workload several times, and each is judged as it is written.
    namespace.put_workload((workload.kind, workload.metadata.name), workload)
    judged = judge(workload, namespace)
    return Checked(
        name=workload.metadata.name,
        namespace=workload.metadata.namespace,
        kind=workload.kind,
        app=judged.app,
        replicas=judged.size,
        method=enum_words(api.GuardedWorkload.Method.DESCRIPTOR)[judged.method],
        reason=judged.no_surge_reason,
        floor=record_floor(guard_record(judged)),
        floor_source=judged.floor_source,
        findings=findings(workload, namespace, judged),
    )


# From a cluster


async def read_cluster(config: KubernetesConfig) -> list[Part]:
    """Raises ApiError."""
    found: list[Part] = []
    async with ApiClient(partial(load_credentials, config)) as server:
        for kind, (path, shape) in objects.COLLECTIONS.items():
            async for page in server.pages(path):
                items = page.get("items") or ()
                found += [objects.read({**item, "kind": kind}, shape) for item in items]
    return found


# From files


def read_manifests(names: Iterable[str]) -> list[Part]:
    """Files, folders at any depth, and `-`. Raises FileError, with every mistake in any of them."""
    found: list[Part] = []
    problems: list[tuple[Location, str]] = []
    for file in dict.fromkeys(file for name in names for file in _files_in(name)):
        try:
            for document in read_documents(file):
                found += _objects_in(document)
        except FileError as error:
            problems += error.problems
    if problems:
        raise FileError(problems)
    return found


def _files_in(name: str) -> list[str]:
    folder = Path(name)
    if name == "-" or not folder.is_dir():
        return [name if name == "-" else str(folder)]
    files = [
        str(path)
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in _SUFFIXES
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not files:
        raise file_error(Location(name), f"holds no {', '.join(_SUFFIXES)} file")
    return files


def _objects_in(node: Node, version: str = "", kind: str = "") -> Iterator[Part]:
    """The items of a typed list, such as a DeploymentList, take its version and kind."""
    if isinstance(node.value, list):
        for item in node.value:
            yield from _objects_in(item, version, kind)
    if not isinstance(node.value, dict):
        return
    found = _plain(node)
    version, kind = str(found.get("apiVersion", version)), str(found.get("kind", kind))
    if kind.endswith("List") and "items" in found:
        yield from _objects_in(node.value["items"], version, kind.removesuffix("List"))
    elif shape := _KINDS.get((version.rpartition("/")[0], kind)):
        try:
            yield objects.read({**found, "kind": kind}, shape)
        except msgspec.ValidationError as error:
            mistake = str(error).replace("$.", "")
            raise file_error(node.where, f"this {kind} is not valid: {mistake}") from None
    elif meant := _misspelt(version.rpartition("/")[0], kind):
        # Kubernetes would refuse it, and skipping it would pass for a clean report.
        raise file_error(node.where, f"`apiVersion` or `kind` is wrong; did you mean {meant}?")


def _misspelt(group: str, kind: str) -> str:
    for known_group, known_kind in _KINDS:
        if kind.lower() == known_kind.lower() and group.lower() in ("", known_group):
            return f"{known_group}/v1 {known_kind}".lstrip("/")
    return ""


def _plain(node: Node) -> Any:
    """To Kubernetes, a key with no value is a key that is not there."""
    if isinstance(node.value, dict):
        return {key: _plain(each) for key, each in node.value.items() if each.value is not None}
    if isinstance(node.value, list):
        return [_plain(each) for each in node.value]
    return node.value
