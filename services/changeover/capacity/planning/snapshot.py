"""One group at one moment: what the cloud, the clusters and our own record say of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from changeover import api
from changeover.capacity.cloud import Group, Instance, Life
from changeover.capacity.hosts import HostView, drained_for
from changeover.internal.v1.capacity_pb2 import CapacityConfig, GroupState, Warnings
from changeover.specs.units import nanos

_NOT_READY = "node.kubernetes.io/not-ready"


@dataclass(frozen=True)
class Member:
    """An instance that its group counts."""

    instance: Instance
    host: str
    is_ready: bool
    doubt: str  # Why we cannot tell what runs on it.
    drain: api.Drain | None
    is_operators: bool  # Someone else has scheduled, drained or cordoned its host.
    has_data: bool
    # What keeps tasks off its host: taints, and a cordon.
    barriers: frozenset[str]

    @property
    def id(self) -> str:
        return self.instance.id

    @property
    def label(self) -> str:
        return f"{self.id} ({self.host})" if self.host not in ("", self.id) else self.id

    @property
    def is_alive(self) -> bool:
        return self.instance.life != Life.DEAD

    @property
    def is_empty(self) -> bool:
        if self.doubt or self.has_data:
            return False
        return not self.host or bool(self.drain and self.drain.state == api.Drain.STATE_DRAINED)


class PendingEvent(NamedTuple):
    """What to record as an event."""

    kind: str
    message: str
    host: str = ""
    swap_reason: api.Swap.Reason.ValueType = api.Swap.REASON_UNSPECIFIED


@dataclass
class GroupSnapshot:
    """Deciding changes `state`, and adds to `events` and `notes`. It touches nothing else."""

    config: CapacityConfig
    now: int
    group: Group
    view: HostView
    state: GroupState
    prices: Mapping[str, api.InstancePrice] = field(default_factory=dict)
    warnings: Mapping[str, Warnings] = field(default_factory=dict)
    spot_enabled: bool = True
    # Why it is being handed back to its owner, if it is.
    hands_off: str = ""
    is_managed: bool = True

    def __post_init__(self) -> None:
        self.events: list[PendingEvent] = []
        self.notes: list[str] = []
        self.members = {
            instance.id: self._member(instance)
            for instance in sorted(self.group.instances, key=lambda i: (i.launch_time, i.id))
            if instance.life != Life.OUT
        }

    @property
    def size(self) -> int:
        """How many instances its owner wants."""
        is_enlarged = self.state.HasField("own_sizes")
        return self.state.own_sizes.desired if is_enlarged else self.group.desired

    @property
    def added(self) -> int:
        return sum(swap.enlarges_group for swap in self.state.swaps)

    @property
    def surplus(self) -> int:
        """How many more it will have than it wants, once the swaps under way are done."""
        leaving = {swap.instance_id for swap in self.state.swaps if swap.enlarges_group}
        return sum(m.is_alive and m.id not in leaving for m in self.members.values()) - self.size

    @property
    def staying(self) -> list[Member]:
        leaving = {swap.instance_id for swap in self.state.swaps}
        return [m for m in self.members.values() if m.is_alive and m.id not in leaving]

    @property
    def has_setback(self) -> bool:
        return nanos(self.state.setback.retry_time) > self.now

    def age(self, member: Member) -> int:
        return self.now - member.instance.launch_time

    def why_it_must_stay(self, member: Member) -> str:
        if member.doubt:
            return member.doubt
        if member.is_operators:
            return "an operator has closed it"
        if member.has_data:
            return "it holds a volume"
        if member.instance.is_protected and self._is_singled_out(member):
            return "its owner has protected it from scale-in"
        setback = self.state.setbacks.get(member.id)
        return setback.reason if setback and nanos(setback.retry_time) > self.now else ""

    def _is_singled_out(self, member: Member) -> bool:
        is_usual = self.group.protects_all and not self.state.HasField("protects_new")
        return not (is_usual or member.id in self.state.protected_instances)

    def _member(self, instance: Instance) -> Member:
        host, doubt = self.view.match(instance)
        name = host.name if host else ""
        drain = self.view.drains.get(name)
        is_up = instance.life == Life.RUNNING and host is not None and not host.unreachable
        host = host or api.Host()
        is_up &= all(taint.key != _NOT_READY for taint in host.taints)
        return Member(
            instance,
            name,
            is_ready=is_up and not doubt,
            doubt=doubt,
            drain=drain,
            is_operators=drained_for(self.group.name, drain) is None if drain else host.cordoned,
            has_data=name in self.view.with_data,
            barriers=frozenset([*(t.key for t in host.taints), *["a cordon"] * host.cordoned]),
        )
