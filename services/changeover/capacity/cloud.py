"""All that the service asks of a cloud. Any call may have taken effect even though it raised."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from changeover import api

Market: TypeAlias = api.Market.ValueType

ON_DEMAND, SPOT = api.MARKET_ON_DEMAND, api.MARKET_SPOT


class CloudError(Exception):
    """A sentence that names the call, and what the cloud said."""


class Life(enum.Enum):
    """Where an instance stands with its group."""

    PENDING = enum.auto()
    RUNNING = enum.auto()
    DEAD = enum.auto()  # It has stopped, but its group has not noticed, and still counts it.
    OUT = enum.auto()  # Terminating, detaching or on standby: its group no longer counts it.


@dataclass(frozen=True)
class Instance:
    """One machine of a group."""

    id: str
    type: str
    zone: str
    market: Market
    life: Life
    launch_time: int
    dns_name: str = ""
    address: str = ""
    is_protected: bool = False  # From scale-in.


@dataclass(frozen=True)
class Launching:
    """What a group's next instance would be."""

    market: Market = api.MARKET_UNSPECIFIED
    types: Sequence[str] = ()
    max_price: float | None = None
    # It can ask for spot only by naming a price.
    needs_max_price: bool = False
    # It launches from our copy of its owner's settings, and those have changed since.
    is_outdated: bool = False
    # The cloud itself replaces unprotected instances of the other market, with no drain.
    converts_itself: bool = False
    on_demand_base: int = 0
    # If it launches both kinds above the base, and so has no market: the percentage on demand.
    split: int | None = None


@dataclass(frozen=True)
class Group:
    """An auto scaling group, as the cloud describes it."""

    name: str
    min_size: int = 0
    desired: int = 0
    max_size: int = 0
    zones: Sequence[str] = ()
    instances: Sequence[Instance] = ()
    launching: Launching = Launching()
    rebalances_zones: bool = False
    protects_all: bool = False  # Every new instance is protected from scale-in.
    # Why it can be neither switched nor resized, if so.
    obstacle: str = ""
    # Settings under which the cloud takes its hosts away with no drain.
    hazards: Sequence[str] = ()


class Message(NamedTuple):
    """One message from the queue of notices."""

    receipt: str
    body: str


class Cloud(Protocol):
    """A cloud provider."""

    async def find_groups(self, tags: Mapping[str, str]) -> list[str]:
        """The names of those that have every one of the tags."""

    async def groups_of(self, instances: Sequence[str]) -> list[str]:
        """The names of those that any of the instances belongs to."""

    async def describe(self, group: str) -> Group | None: ...

    async def launch_failure(self, group: str) -> str:
        """Why its latest launch failed, or nothing if it did not."""

    async def switch(self, group: str, market: Market, max_price: float | None) -> None:
        """Change what it launches, and nothing else. With no price, its owner's stays."""

    async def restore_mix(self, group: str, split: int | None, max_price: float | None) -> None:
        """For a group that converts itself. None leaves a setting alone; a price of 0 lifts it."""

    async def resize(self, group: str, desired: int | None, max_size: int | None) -> None: ...

    async def terminate(self, instance: str, shrink: bool) -> None:
        """With `shrink` its group's desired size falls by one, so that nothing replaces it.

        It is sent only once, since a repeat could shrink the group again.
        """

    async def protect(self, group: str, instances: Sequence[str], protected: bool) -> None: ...

    async def protect_new(self, group: str, protected: bool) -> None:
        """Whether instances are protected from scale-in from their launch."""

    async def set_rebalancing(self, group: str, allowed: bool) -> None: ...

    async def on_demand_price(self, instance_type: str) -> float | None: ...

    async def spot_prices(self, instance_type: str) -> dict[str, float]:
        """The newest quote in each zone."""

    async def receive(self) -> list[Message]:
        """Waits a while for some. Each comes again until it is acknowledged, and may even then."""

    async def acknowledge(self, receipts: Sequence[str]) -> None: ...
