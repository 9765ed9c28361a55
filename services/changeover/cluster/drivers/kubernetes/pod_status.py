"""What one of our pods says about its task. Pure."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from changeover import api
from changeover.cluster.drivers.kubernetes import names
from changeover.specs.pods import MAIN_CONTAINER, Json
from changeover.specs.resources import MAX_BYTES
from changeover.specs.tasks import MAX_INSTANCES, MAX_TASK_ID
from changeover.specs.units import SECOND

Task = api.Task

# The kubelet's own reasons for not admitting a pod. Those for a lack of room start with `OutOf`.
_TURNED_AWAY = ("OutOf", "NodePorts", "NodeAffinity", "TaintToleration", "UnexpectedAdmission")
_TAKEN_AWAY = ("Evicted", "Preempting", "Terminated", "NodeShutdown", "NodeLost")
_ROUTINE_WAITS = (None, "ContainerCreating", "PodInitializing")


_Name = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._-]*\Z", max_length=MAX_TASK_ID)]


class Note(msgspec.Struct, frozen=True):
    """What we wrote on the pod. Others can edit it, so it is checked like any other input."""

    id: _Name
    app: _Name
    slot: Annotated[int, Meta(ge=0, le=MAX_INSTANCES)]
    ports: list[Annotated[int, Meta(ge=1, le=65535)]]
    amounts: dict[str, Annotated[int, Meta(ge=0, le=MAX_BYTES)]]
    owner: _Name | None = None
    # Seconds that it may be unready before it is failing. None if it never is.
    first_ready_within: int | None = None
    ready_again_within: int | None = None
    # Those whose probe only holds back traffic, however long it fails.
    readiness_containers: tuple[str, ...] = ()
    serves_after_deletion: Annotated[int, Meta(ge=0, lt=2**31)] = 0  # Seconds.


@dataclass(frozen=True, slots=True)
class PodStatus:
    """The parts of a pod that say how its task is."""

    note: Note
    uid: str
    node: str
    address: str
    is_admitted: bool  # Its kubelet has taken it on.
    is_running: bool
    is_deleted: bool
    has_app_label: bool  # Without it, the app's Services do not select it.
    end_reason: Task.EndReason.ValueType | None  # None until all its processes have ended.
    containers_are_ready: bool  # Leaving aside the readiness containers.
    fails_readiness: bool  # One of those is not.
    is_ready: bool  # So Services send it traffic.
    gate: bool | None
    has_exited: bool  # Some container has, and none is ever restarted.
    is_half_dead: bool  # While others run on, so the pod will not end by itself.
    exit_status: int | None  # Of the main container.
    log_container: str  # The main one, unless it is still waiting for an init container.
    message: str


class Finding(NamedTuple):
    """A task's health, as its pod shows it."""

    health: Task.Health.ValueType
    message: str = ""
    changes_at: int | None = None  # When time alone would make it worse.


def note_on(pod: Json, cluster: str) -> Note | None:
    """None unless the pod is one that we made. A copy under another name is not."""
    metadata = pod["metadata"]
    if metadata.get("labels", {}).get(names.CLUSTER_LABEL) != names.label_value(cluster):
        return None
    try:
        text = metadata.get("annotations", {}).get(names.TASK_ANNOTATION, "")
        note = msgspec.json.decode(text, type=Note)
    except msgspec.DecodeError:
        return None
    return note if names.object_name(note.id) == metadata["name"] else None


def has_finished(pod: Json) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def was_turned_away(pod: Json) -> bool:
    return has_finished(pod) and _end_reason(pod["status"], False) == Task.END_REASON_OFFER_LOST


def sighting_of(pod: Json, note: Note) -> PodStatus:
    status, is_deleted = pod.get("status", {}), "deletionTimestamp" in pod["metadata"]
    holds = {each["type"]: each["status"] == "True" for each in status.get("conditions", ())}
    exited = ["terminated" in each.get("state", {}) for each in status.get("containerStatuses", ())]
    every = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    unready = {each["name"] for each in every if not each.get("ready")}
    held_back = unready.intersection(note.readiness_containers)
    all_are_ready = holds.get("ContainersReady", holds.get("Ready", False))
    app_label = pod["metadata"]["labels"].get(names.APP_LABEL)
    return PodStatus(
        note=note,
        uid=pod["metadata"]["uid"],
        node=pod["spec"].get("nodeName", ""),
        address=status.get("podIP", ""),
        is_admitted="startTime" in status or status.get("phase") == "Running",
        is_running=status.get("phase") == "Running",
        is_deleted=is_deleted,
        has_app_label=app_label == names.label_value(note.app),
        end_reason=_end_reason(status, is_deleted) if has_finished(pod) else None,
        containers_are_ready=all_are_ready or (bool(held_back) and held_back == unready),
        fails_readiness=bool(held_back),
        is_ready=holds.get("Ready", False),
        gate=holds.get(names.SERVING_GATE),
        has_exited=any(exited),
        is_half_dead=any(exited) and not all(exited),
        exit_status=_exit_status(status),
        log_container=_log_container(pod),
        message=_message(status),
    )


def health_of(
    pod: PodStatus, was_ready: bool, unready_since: int, now: int, warning: str = ""
) -> Finding:
    """Of a running pod, on a node whose word can be trusted. `warning` is its kubelet's latest."""
    if pod.is_deleted:
        return Finding(Task.HEALTH_FAILING, "its pod is being deleted")
    if not pod.has_app_label:
        return Finding(Task.HEALTH_FAILING, f"its pod's label {names.APP_LABEL} was changed")
    if pod.has_exited:
        return Finding(
            Task.HEALTH_FAILING if pod.is_half_dead else Task.HEALTH_SUSPECT, pod.message
        )
    if pod.containers_are_ready and pod.fails_readiness:
        # It is reported as unready.
        return Finding(Task.HEALTH_HEALTHY, f"readiness check: {warning or 'it fails'}")
    if pod.containers_are_ready:
        # It counts only once Services would use it, unless it is we who keep them from it.
        if pod.is_ready or pod.gate is False:
            return Finding(Task.HEALTH_HEALTHY)
        return Finding(Task.HEALTH_UNKNOWN, "waiting for its pod's readiness gates")
    message = pod.message or warning or "its pod is not ready"
    patience = pod.note.ready_again_within if was_ready else pod.note.first_ready_within
    deadline = None if patience is None else unready_since + patience * SECOND
    if deadline is not None and now >= deadline:
        return Finding(Task.HEALTH_FAILING, message)
    return Finding(Task.HEALTH_SUSPECT if was_ready else Task.HEALTH_UNKNOWN, message, deadline)


def _end_reason(status: Json, is_deleted: bool) -> Task.EndReason.ValueType:
    reason = status.get("reason", "")
    if reason.startswith(_TURNED_AWAY) or status.get("message", "").startswith("Pod was rejected"):
        return Task.END_REASON_OFFER_LOST
    return Task.END_REASON_GONE if is_deleted or reason in _TAKEN_AWAY else Task.END_REASON_EXITED


def _exit_status(status: Json) -> int | None:
    for container in status.get("containerStatuses", ()):
        if container["name"] == MAIN_CONTAINER and "terminated" in container.get("state", {}):
            return int(container["state"]["terminated"]["exitCode"])
    return None


def _log_container(pod: Json) -> str:
    sidecars = {c["name"] for c in pod["spec"].get("initContainers", ()) if "restartPolicy" in c}
    for container in pod.get("status", {}).get("initContainerStatuses", ()):
        state = container.get("state", {})
        is_unfinished = "running" in state or state.get("terminated", {}).get("exitCode")
        if is_unfinished and container["name"] not in sidecars:
            return str(container["name"])
    return MAIN_CONTAINER


def _message(status: Json) -> str:
    if "reason" in status:
        return _with_detail(status)
    # Init containers come last, since the sidecars among them are stopped when the others end.
    for container in (
        *sorted(status.get("containerStatuses", ()), key=lambda c: c["name"] != MAIN_CONTAINER),
        *status.get("initContainerStatuses", ()),
    ):
        is_init = container in status.get("initContainerStatuses", ())
        who = "" if container["name"] == MAIN_CONTAINER else f"container {container['name']}: "
        state = container.get("state", {})
        if (waiting := state.get("waiting")) and waiting.get("reason") not in _ROUTINE_WAITS:
            return who + _with_detail(waiting)
        if (end := state.get("terminated")) and (end["exitCode"] or not is_init):
            is_plain = end.get("reason") in (None, "Error", "Completed")
            why = "" if is_plain else f" ({_with_detail(end)})"
            return f"{who}exited with status {end['exitCode']}{why}"
    return ""


def _with_detail(state: Json) -> str:
    return ": ".join(filter(None, (state.get("reason"), state.get("message"))))
