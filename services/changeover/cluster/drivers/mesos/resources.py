"""Mesos's resources, sorted by what we may do with them, and ours in Mesos's form."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from changeover import api
from changeover.cluster.drivers.mesos.calls import Json
from changeover.specs.resources import (
    BUILT_IN,
    CLAIM_LABEL,
    DEPLOYMENT_LABEL,
    Amounts,
    Room,
    amounts_of,
)

# Holds a reservation's id. Whatever is dynamically reserved without it is someone else's.
RESERVATION_LABEL = "changeover-reservation"

# Starts the id of a volume on statically reserved disk, which can have no labels.
_STATIC_VOLUME = "changeover"
_MEBIBYTE = 2**20
_SIZES = {"mem": "memory", "disk": "disk"}  # Mesos counts these in MiB, to three places.
_MESOS_NAMES = {ours: theirs for theirs, ours in _SIZES.items()}
_UNRESERVED = "[]"


@dataclass
class Stock:
    """What we can use among some resources of one agent."""

    # By their reservations, as JSON: none, or static ones for our role.
    free: dict[str, Room] = field(default_factory=dict)
    # By id, and kept as they came, since a launch must repeat them exactly.
    reserved: dict[str, list[Json]] = field(default_factory=dict)

    @classmethod
    def of(cls, resources: Iterable[Json], role: str) -> "Stock":
        stock, free = cls(), dict[str, list[Json]]()
        for resource in resources:
            if not _is_ordinary(resource):
                continue
            stack = resource.get("reservations", [])
            if stack and not f"{role}/".startswith(f"{stack[-1]['role']}/"):
                continue
            if reservation_id := _labels(resource).get(RESERVATION_LABEL):
                bare = {key: value for key, value in resource.items() if key != "allocation_info"}
                stock.reserved.setdefault(reservation_id, []).append(bare)
            elif "disk" not in resource and all(layer["type"] == "STATIC" for layer in stack):
                free.setdefault(json.dumps(stack), []).append(resource)
        # Static reservations go first, since no other role can use them.
        for key in sorted(free, key=lambda key: key == _UNRESERVED):
            stock.free[key] = Room.of(capacity_of(free[key]))
        return stock

    @property
    def unreserved(self) -> Room:
        return self.free.setdefault(_UNRESERVED, Room({}))

    def static_disk_for(self, size_bytes: int) -> list[Json] | None:
        """Use up that much statically reserved disk, and return its reservations."""
        for key, room in self.free.items():
            if key != _UNRESERVED and not room.lacks({"disk": size_bytes}):
                room.take({"disk": size_bytes})
                stack: list[Json] = json.loads(key)
                return stack
        return None

    def free_capacity(self) -> api.Capacity:
        return total(room.capacity() for room in self.free.values())

    def capacity(self) -> api.Capacity:
        return total([self.free_capacity(), *map(capacity_of, self.reserved.values())])

    def reservations(self) -> list[api.Reservation]:
        return [
            api.Reservation(
                id=reservation_id,
                labels={k: v for k, v in _labels(pieces[0]).items() if k != RESERVATION_LABEL},
                reserved=capacity_of(pieces),
                volumes=volumes_among(pieces),
            )
            for reservation_id, pieces in self.reserved.items()
        ]

    def take(self, amounts: Amounts, ports: Sequence[int]) -> list[Json]:
        """Use up free resources, which the caller has seen to be there."""
        needed, resources = dict(amounts), []
        for key, room in self.free.items():
            share = {name: min(need, room.amounts.get(name, 0)) for name, need in needed.items()}
            own_ports = sorted(port for port in ports if not room.lacks({}, [port]))
            room.take(share, own_ports)
            needed = {name: need - share[name] for name, need in needed.items()}
            found = scalars(share)
            if own_ports:
                ranges = [{"begin": port, "end": port} for port in own_ports]
                found.append({"name": "ports", "type": "RANGES", "ranges": {"range": ranges}})
            stack = {} if key == _UNRESERVED else {"reservations": json.loads(key)}
            resources += [resource | stack for resource in found]
        return resources


def scalars(amounts: Mapping[str, int]) -> list[Json]:
    """Sizes round down here and up in `capacity_of`, so that what fits by our count fits by its."""
    resources = []
    for name, amount in amounts.items():
        thousandths = amount * 1000 // _MEBIBYTE if name in _MESOS_NAMES else amount
        if thousandths > 0:
            value = {"value": thousandths / 1000}
            name = _MESOS_NAMES.get(name, name)
            resources.append({"name": name, "type": "SCALAR", "scalar": value})
    return resources


def capacity_of(resources: Iterable[Json]) -> api.Capacity:
    thousandths: Amounts = {}
    ports = []
    for resource in resources:
        name = resource["name"]
        if name == "ports":
            for span in resource.get("ranges", {}).get("range", []):
                if (first := max(span["begin"], 1)) <= (last := min(span["end"], 65535)):
                    ports.append((first, last))
        elif "scalar" in resource and (name in ("cpus", *_SIZES) or name not in BUILT_IN):
            thousandths[name] = thousandths.get(name, 0) + round(resource["scalar"]["value"] * 1000)
    amounts = {
        _SIZES.get(name, name): -(-amount * _MEBIBYTE // 1000) if name in _SIZES else amount
        for name, amount in thousandths.items()
    }
    return total([Room(amounts, ports).capacity()])


def volumes_among(pieces: Iterable[Json]) -> list[api.Volume]:
    return [
        api.Volume(
            path=piece["disk"]["volume"]["container_path"],
            size_bytes=capacity_of([piece]).disk_bytes,
        )
        for piece in pieces
        if "disk" in piece
    ]


def static_volume_id(reservation: api.Reservation, suffix: str) -> str:
    """It says all that labels would."""
    return "@".join([_STATIC_VOLUME, reservation.labels[DEPLOYMENT_LABEL], reservation.id, suffix])


def is_static(resource: Json) -> bool:
    return bool(resource["reservations"][-1]["type"] == "STATIC")


def total(capacities: Iterable[api.Capacity]) -> api.Capacity:
    room, spans = Room({}), api.Capacity()
    for capacity in capacities:
        room.give(amounts_of(capacity))
        spans.ports.extend(capacity.ports)
    return Room(room.amounts, Room.of(spans).ports).capacity()


def less(capacity: api.Capacity, taken: api.Capacity) -> api.Capacity:
    """No amount goes below zero."""
    room, spans = Room.of(capacity), Room.of(taken).ports
    room.take(amounts_of(taken))
    left, index = [], 0
    for first, last in room.ports:
        while index < len(spans) and spans[index][0] <= last:
            left.append((first, spans[index][0] - 1))
            first = max(first, spans[index][1] + 1)
            if spans[index][1] > last:  # It may reach into the next range too.
                break
            index += 1
        left.append((first, last))
    return Room(room.amounts, [(first, last) for first, last in left if first <= last]).capacity()


def larger(one: api.Capacity, other: api.Capacity) -> api.Capacity:
    """Of each resource."""
    return one if one == other else total([one, less(other, one)])


def smaller(one: api.Capacity, other: api.Capacity) -> api.Capacity:
    return one if one == other else less(one, less(one, other))


def _is_ordinary(resource: Json) -> bool:
    """Not revocable, shared, a provider's, or a disk other than the agent's own."""
    special = resource.keys() & {"revocable", "shared", "provider_id"}
    return not special and "source" not in resource.get("disk", {})


def _labels(resource: Json) -> dict[str, str]:
    match resource.get("disk", {}).get("persistence", {}).get("id", "").split("@"):
        case [prefix, deployment, name, _] if prefix == _STATIC_VOLUME:
            return {RESERVATION_LABEL: name, CLAIM_LABEL: name, DEPLOYMENT_LABEL: deployment}
    stack = resource.get("reservations")
    labels = stack[-1].get("labels", {}).get("labels", []) if stack else []
    return {label["key"]: label.get("value", "") for label in labels}
