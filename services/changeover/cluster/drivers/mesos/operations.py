"""Turns an Accept or a Destroy into Mesos's operations on the resources in hand."""

import hashlib
from dataclasses import dataclass, field

from changeover import api
from changeover.cluster.drivers.interface import ended
from changeover.cluster.drivers.mesos.calls import Json, tagged
from changeover.cluster.drivers.mesos.resources import (
    RESERVATION_LABEL,
    Stock,
    capacity_of,
    is_static,
    less,
    scalars,
    static_volume_id,
    total,
    volumes_among,
)
from changeover.cluster.drivers.mesos.task_info import labels, objection, task_info
from changeover.internal.v1.mesos_pb2 import MesosConfig
from changeover.specs.predicates import copy_of
from changeover.specs.resources import Room, amounts_of

_LEAST_VOLUME = 2**20  # Agents count disk in whole MiB.


@dataclass
class Plan:
    reserving: dict[str, list[Json]] = field(default_factory=dict)  # Operations, by reservation.
    task_infos: list[Json] = field(default_factory=list)
    # Each with what it takes of a reservation.
    launched: list[tuple[api.Assignment, api.Capacity]] = field(default_factory=list)
    refused: list[api.TaskStatus] = field(default_factory=list)


def plan_accept(
    accept: api.Operation.Accept, stock: Stock, agent_id: str, config: MesosConfig
) -> Plan:
    """Takes from the stock whatever it uses."""
    plan, unmade, unkept = Plan(), {}, {}
    for reservation in accept.reservations:
        if config.role == "*":
            unmade[reservation.id] = "a reservation needs a role other than *; set mesos.role"
        elif short := Room.of(stock.free_capacity()).lacks(amounts_of(reservation.reserved)):
            unmade[reservation.id] = f"the offer lacks {', '.join(short)} to reserve"
        elif reservation.id in stock.reserved:
            continue
        elif pieces := _set_aside(reservation, stock, config):
            stock.reserved[reservation.id] = pieces
            plan.reserving[reservation.id] = _plan_creation(pieces)
            unkept[reservation.id] = less(reservation.reserved, capacity_of(pieces))
        else:
            unmade[reservation.id] = "the offer has too little unreserved, and no disk will do"
    for assignment in map(copy_of, accept.tasks):
        task = assignment.task
        if task.reservation_id in unkept:  # The task takes that part as any task would.
            task.used.CopyFrom(total([task.used, unkept[task.reservation_id]]))
        if refusal := _refusal(assignment, stock, unmade.get(task.reservation_id, "")):
            plan.refused.append(refusal)
            continue
        # All of it, or the rest would be offered back and look like the whole reservation.
        reserved = stock.reserved.pop(task.reservation_id, [])
        resources = [*reserved, *stock.take(amounts_of(task.used), task.ports)]
        plan.task_infos.append(task_info(assignment, agent_id, resources))
        plan.launched.append((assignment, capacity_of(reserved)))
    return plan


def plan_destroy(pieces: list[Json]) -> list[Json]:
    """The volumes go first: Mesos will not unreserve disk that holds one."""
    return [*_on_volumes("DESTROY", pieces), *_on_dynamic("UNRESERVE", pieces)]


def _plan_creation(pieces: list[Json]) -> list[Json]:
    return [*_on_dynamic("RESERVE", pieces), *_on_volumes("CREATE", pieces)]


def _refusal(assignment: api.Assignment, stock: Stock, unmade: str) -> api.TaskStatus | None:
    task, spec = assignment.task, assignment.spec
    if task.reservation_id and task.reservation_id not in stock.reserved:
        why = unmade or "its reservation is no longer on offer"
        return ended(task.id, api.Task.END_REASON_OFFER_LOST, why)
    if short := Room.of(stock.free_capacity()).lacks(amounts_of(task.used), task.ports):
        why = f"the offer no longer has {', '.join(short)}"
        return ended(task.id, api.Task.END_REASON_OFFER_LOST, why)
    present = {volume.path for volume in volumes_among(stock.reserved.get(task.reservation_id, []))}
    if missing := [volume.path for volume in spec.volumes if volume.path not in present]:
        return ended(task.id, api.Task.END_REASON_EXITED, f"its volume {missing[0]} is missing")
    if why := objection(spec):
        return ended(task.id, api.Task.END_REASON_EXITED, why)
    return None


def _set_aside(reservation: api.Reservation, stock: Stock, config: MesosConfig) -> list[Json]:
    """The resources that will be the reservation's, or none if it cannot be made.

    Mesos does not let a role reserve again what is statically its own. Where the unreserved
    resources do not suffice, only the volumes are kept, on static disk if there is any.
    """
    principal = {"principal": config.principal} if config.principal else {}
    marks = labels({**reservation.labels, RESERVATION_LABEL: reservation.id})
    dynamic = [{"type": "DYNAMIC", "role": config.role, **principal, "labels": marks}]
    rest = amounts_of(reservation.reserved)
    is_whole = not stock.unreserved.lacks(rest)
    volumes = []
    for volume in reservation.volumes:
        rest["disk"] -= volume.size_bytes
        # It names a directory, so it must be short, and unique on the agent.
        digest = hashlib.sha256(volume.path.encode()).hexdigest()[:8]
        if not is_whole and (stack := stock.static_disk_for(volume.size_bytes)):
            volume_id = static_volume_id(reservation, digest)
        elif not stock.unreserved.lacks({"disk": volume.size_bytes}):
            stock.unreserved.take({"disk": volume.size_bytes})
            stack, volume_id = dynamic, f"{reservation.id}.{digest}"
        else:
            return []
        disk = {
            "persistence": {"id": volume_id, **principal},
            "volume": {"container_path": volume.path, "mode": "RW"},
        }
        [resource] = scalars({"disk": max(volume.size_bytes, _LEAST_VOLUME)})
        volumes.append(resource | {"reservations": stack, "disk": disk})
    if not is_whole:
        return volumes
    stock.unreserved.take(rest)
    return [*(resource | {"reservations": dynamic} for resource in scalars(rest)), *volumes]


def _on_volumes(kind: str, pieces: list[Json]) -> list[Json]:
    volumes = [piece for piece in pieces if "disk" in piece]
    return [tagged(kind, {"volumes": volumes})] if volumes else []


def _on_dynamic(kind: str, pieces: list[Json]) -> list[Json]:
    bare = [
        {key: value for key, value in piece.items() if key != "disk"}
        for piece in pieces
        if not is_static(piece)
    ]
    return [tagged(kind, {"resources": bare})] if bare else []
