"""Resources as integers, so that ten tasks of 0.1 cpu fit in 1."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from changeover import api
from changeover.specs.validation import Problems

# On every reservation: whose it is, and its own id.
DEPLOYMENT_LABEL = "changeover-deployment"
CLAIM_LABEL = "changeover-claim"

BUILT_IN = ("cpus", "memory", "disk", "ports")
MAX_BYTES = 2**56

Amounts = dict[str, int]  # Bytes of memory and disk, and thousandths of everything else.


def amounts_of(resources: api.Resources | api.Capacity) -> Amounts:
    amounts = {
        "cpus": round(resources.cpus * 1000),
        "memory": resources.memory_bytes,
        "disk": resources.disk_bytes,
    }
    if scalars := resources.scalars:
        amounts.update((name, round(scalars[name] * 1000)) for name in sorted(scalars))
    return amounts


def amounts_with_volumes(spec: api.TaskSpec) -> Amounts:
    amounts = amounts_of(spec.resources)
    amounts["disk"] += sum(volume.size_bytes for volume in spec.volumes)
    return amounts


def amounts_beyond(spec: api.TaskSpec, reservation: api.Reservation | None) -> Amounts:
    """What a task takes from unreserved resources, once its reservation is used up."""
    if reservation is None:
        return amounts_of(spec.resources)
    reserved = amounts_of(reservation.reserved)
    return {
        name: max(amount - reserved.get(name, 0), 0)
        for name, amount in amounts_with_volumes(spec).items()
    }


@dataclass(slots=True)
class Room:
    """A capacity to add to and take from."""

    amounts: Amounts
    ports: list[tuple[int, int]] = field(default_factory=list)  # Sorted and disjoint.

    @classmethod
    def of(cls, capacity: api.Capacity) -> "Room":
        return cls(amounts_of(capacity), _merged([(r.first, r.last) for r in capacity.ports[:]]))

    def copy(self) -> "Room":
        return Room(self.amounts.copy(), self.ports.copy())

    def lacks(self, amounts: Mapping[str, int], ports: Iterable[int] = ()) -> list[str]:
        short = [name for name, need in amounts.items() if need > max(self.amounts.get(name, 0), 0)]
        return short + [f"port {port}" for port in ports if self._range_of(port) is None]

    def take(self, amounts: Mapping[str, int], ports: Iterable[int] = ()) -> None:
        for name, amount in amounts.items():
            self.amounts[name] = self.amounts.get(name, 0) - amount
        for port in ports:
            if (index := self._range_of(port)) is not None:
                first, last = self.ports[index]
                sides = ((first, port - 1), (port + 1, last))
                self.ports[index : index + 1] = sides[port == first : 2 - (port == last)]

    def give(self, amounts: Mapping[str, int], ports: Iterable[int] = ()) -> None:
        for name, amount in amounts.items():
            self.amounts[name] = self.amounts.get(name, 0) + amount
        self.ports = _merged([*self.ports, *((port, port) for port in ports)])

    def capacity(self) -> api.Capacity:
        capacity = api.Capacity()
        self.write_to(capacity)
        return capacity

    def write_to(self, empty: api.Capacity) -> None:
        for name, amount in self.amounts.items():
            left = amount if amount > 0 else 0
            if name == "cpus":
                empty.cpus = left / 1000
            elif name == "memory":
                empty.memory_bytes = left
            elif name == "disk":
                empty.disk_bytes = left
            else:
                empty.scalars[name] = left / 1000
        add = empty.ports.add
        for first, last in self.ports:
            add(first=first, last=last)

    def _range_of(self, port: int) -> int | None:
        index = bisect_right(self.ports, (port, 2**16)) - 1
        return index if index >= 0 and port <= self.ports[index][1] else None


def _merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
        else:
            merged.append((first, last))
    return merged


def check_amounts(resources: api.Resources | api.Capacity, problems: Problems) -> None:
    problems.thousandths("cpus", resources.cpus)
    problems.between("memory_bytes", resources.memory_bytes, 0, MAX_BYTES)
    problems.between("disk_bytes", resources.disk_bytes, 0, MAX_BYTES)
    problems.require(len(resources.scalars) <= 32, "scalars", "must have at most 32 names")
    for name, value in sorted(resources.scalars.items()):
        problems.require(name and name not in BUILT_IN, f"scalars[{name}]", "is not a free name")
        problems.thousandths(f"scalars[{name}]", value)


def check_capacity(capacity: api.Capacity, problems: Problems) -> None:
    check_amounts(capacity, problems)
    for index, ports in enumerate(capacity.ports):
        problems.require(
            1 <= ports.first <= ports.last <= 65535,
            f"ports[{index}]",
            "must be a rising range between 1 and 65535",
        )
