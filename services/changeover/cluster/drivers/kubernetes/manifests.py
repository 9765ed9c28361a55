"""The pod for a task, and the claim for a volume. Pure."""

import json
import posixpath
import re
from pathlib import PurePosixPath

from changeover import api
from changeover.cluster.drivers.kubernetes import names
from changeover.cluster.drivers.kubernetes.probes import (
    literal,
    note_on_checks,
    seconds_served_after_deletion,
    set_probes,
    set_stop_hooks,
    shell,
)
from changeover.internal.v1.kubernetes_pb2 import KubernetesConfig
from changeover.specs.pods import MAIN_CONTAINER, Json, left_for_main, plain, quantities_of
from changeover.specs.resources import BUILT_IN, amounts_of
from changeover.specs.variables import variables_of

SANDBOX = "/mnt/sandbox"

_PORT_NAME = re.compile(r"(?=.*[a-z])(?!port\d+$)(?!.*--)[a-z0-9]([a-z0-9-]{0,13}[a-z0-9])?")
# Left to itself, Kubernetes deletes a lost node's pods after five minutes. We go by `lost_after`.
_OUTLAST_NODE_TROUBLE = [
    {"key": f"node.kubernetes.io/{trouble}", "operator": "Exists", "effect": "NoExecute"}
    for trouble in ("not-ready", "unreachable")
]


def pod_for(assignment: api.Assignment, config: KubernetesConfig) -> Json:
    task, spec = assignment.task, assignment.spec
    template = plain(spec.pod_template)
    metadata, pod = template.get("metadata", {}), template.get("spec", {})
    given = pod.get("containers", [])
    main: Json = next((each for each in given if each["name"] == MAIN_CONTAINER), {})
    pod["containers"] = [main, *(each for each in given if each is not main)]
    main |= {"name": MAIN_CONTAINER, "image": spec.image or config.default_image}
    _set_resources(main, pod, spec)
    _set_program(main, assignment)
    _set_mounts(main, pod, assignment)
    _select_node_for_ephemeral_claims(pod, task.host)
    _set_working_dir(main, pod, spec)
    set_probes(main, pod, assignment)
    set_stop_hooks(main, pod, spec)
    pod.setdefault("enableServiceLinks", False)  # Their variables can collide with ours.
    pod |= {"nodeName": task.host, "restartPolicy": "Never"}
    _extend(pod, "readinessGates", [{"conditionType": names.SERVING_GATE}])
    _extend(pod, "tolerations", _OUTLAST_NODE_TROUBLE)
    labels = names.labels_of(task.cluster, task.app)
    labels[names.VERSION_LABEL] = names.label_value(task.version)
    annotations = metadata.get("annotations", {}) | _note(assignment)
    if config.HasField("webhook") and not spec.volumes:
        # Or cluster-autoscaler would keep every node that has one: it does not know their owner.
        annotations.setdefault(names.SAFE_TO_EVICT, "true")
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": names.object_name(task.id),
            "labels": metadata.get("labels", {}) | labels,
            "annotations": annotations,
        },
        "spec": pod,
    }


def claim_for(task: api.Task, volume: api.Volume, config: KubernetesConfig) -> Json:
    spec: Json = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": str(volume.size_bytes)}},
    }
    if config.storage_class:
        spec["storageClassName"] = config.storage_class
    metadata = {
        "name": names.claim_name(task.reservation_id, volume.path),
        "labels": names.labels_of(task.cluster, task.app),
        "annotations": {names.SELECTED_NODE: task.host},
    }
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}


def _note(assignment: api.Assignment) -> dict[str, str]:
    """Enough to report on the pod, and to adopt it, with no other record of its task."""
    task, spec = assignment.task, assignment.spec
    note: Json = {"id": task.id, "app": task.app, "slot": task.slot, "ports": list(task.ports)}
    note["owner"] = task.owner or None
    note["amounts"] = {name: n for name, n in amounts_of(spec.resources).items() if n}
    note |= note_on_checks(spec)
    if seconds := seconds_served_after_deletion(spec):
        note["serves_after_deletion"] = seconds
    return {names.TASK_ANNOTATION: json.dumps(note, separators=(",", ":"))}


def _set_resources(main: Json, pod: Json, spec: api.TaskSpec) -> None:
    amounts = left_for_main(spec, pod)
    resources = main.setdefault("resources", {})
    resources["requests"] = quantities_of(amounts)
    # Named resources cannot be overcommitted, so Kubernetes wants a limit for each.
    if named := quantities_of({k: v for k, v in amounts.items() if k not in BUILT_IN}):
        resources["limits"] = resources.get("limits", {}) | named


def _set_program(main: Json, assignment: api.Assignment) -> None:
    task, spec = assignment.task, assignment.spec
    if spec.command:
        main["command"] = shell(spec.command)
    elif spec.args:
        main["args" if spec.image else "command"] = list(map(literal, spec.args))
    if spec.container.force_pull:
        main["imagePullPolicy"] = "Always"
    if spec.container.privileged:
        main.setdefault("securityContext", {})["privileged"] = True

    variables = variables_of(assignment, SANDBOX)
    sources: Json = {name: {"value": literal(value)} for name, value in variables.items()}
    if spec.marathon_variables and "HOST" not in spec.env:
        sources["HOST"] = {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    for name, secret in spec.secret_env.items():
        sources[name] = {"valueFrom": {"secretKeyRef": {"name": secret.secret, "key": secret.key}}}
    # The template's come last, so that they can refer to ours.
    main["env"] = [{"name": name, **sources[name]} for name in sorted(sources)] + main.get(
        "env", []
    )

    for index, number in enumerate(task.ports):
        name = "".join(spec.resources.port_names[index : index + 1])
        is_usable = _PORT_NAME.fullmatch(name) and name not in spec.resources.port_names[:index]
        port = {"name": name if is_usable else f"port{index}", "containerPort": number}
        if any(mapping.protocol == "udp" for mapping in spec.container.ports[index : index + 1]):
            port["protocol"] = "UDP"
        _extend(main, "ports", [port])


def _set_mounts(main: Json, pod: Json, assignment: api.Assignment) -> None:
    task, spec = assignment.task, assignment.spec

    def mount(name: str, path: str, read_only: bool = False, sub_path: str = ".") -> None:
        where = posixpath.join(main.get("workingDir", SANDBOX), path)
        added = {"name": name, "mountPath": where, "readOnly": read_only}
        _extend(main, "volumeMounts", [added | ({} if sub_path == "." else {"subPath": sub_path})])

    def add_volume(name: str, source: Json, path: str, read_only: bool = False) -> None:
        _extend(pod, "volumes", [{"name": name, **source}])
        mount(name, path, read_only)

    sources = [PurePosixPath(each.host_path) for each in spec.container.mounts]
    if spec.volumes or spec.marathon_variables or not all(s.is_absolute() for s in sources):
        add_volume("changeover-sandbox", {"emptyDir": {}}, SANDBOX)
    if spec.volumes:
        main.setdefault("workingDir", SANDBOX)
    in_sandbox = {}
    for index, volume in enumerate(spec.volumes):
        name = in_sandbox[PurePosixPath(volume.path)] = f"changeover-volume-{index}"
        claim = {"claimName": names.claim_name(task.reservation_id, volume.path)}
        add_volume(name, {"persistentVolumeClaim": claim}, volume.path)
    in_sandbox[PurePosixPath()] = "changeover-sandbox"
    for index, (each, source) in enumerate(zip(spec.container.mounts, sources, strict=True)):
        if source.is_absolute():
            on_host = {"hostPath": {"path": each.host_path}}
            add_volume(f"changeover-mount-{index}", on_host, each.container_path, each.read_only)
        else:  # As on Mesos, it is in the task's directory, and so may be one of its volumes.
            root = next(root for root in in_sandbox if source.is_relative_to(root))
            inside = str(source.relative_to(root))
            mount(in_sandbox[root], each.container_path, each.read_only, inside)


def _select_node_for_ephemeral_claims(pod: Json, node: str) -> None:
    for volume in pod.get("volumes", ()):
        if claim := volume.get("ephemeral", {}).get("volumeClaimTemplate"):
            claim.setdefault("metadata", {}).setdefault("annotations", {})[names.SELECTED_NODE] = (
                node
            )


def _set_working_dir(main: Json, pod: Json, spec: api.TaskSpec) -> None:
    """After the mounts, which stay where they would be without it."""
    if not spec.working_dir:
        return
    main["workingDir"] = posixpath.join(SANDBOX, spec.working_dir)
    if not any(mount.get("mountPath") == SANDBOX for mount in main.get("volumeMounts", ())):
        _extend(pod, "volumes", [{"name": "changeover-sandbox", "emptyDir": {}}])
        _extend(main, "volumeMounts", [{"name": "changeover-sandbox", "mountPath": SANDBOX}])


def _extend(parent: Json, key: str, items: list[Json]) -> None:
    parent[key] = [*parent.get(key, ()), *items]
