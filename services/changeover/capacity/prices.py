"""Prices by instance type. They are stored, so that a restart does not make them missing."""

import asyncio
from collections.abc import Iterable
from typing import Literal

from changeover import api
from changeover.capacity.cloud import Cloud, CloudError
from changeover.capacity.errors import ErrorLog
from changeover.capacity.price_file import read_price_file
from changeover.internal.v1.capacity_pb2 import PriceFile
from changeover.runtime.environment import Environment
from changeover.specs.predicates import copy_of
from changeover.specs.units import MINUTE, nanos, timestamp
from changeover.yamlfiles.documents import FileError

_REFRESHES_TO_MISS = 4  # A quote that has gone unrefreshed this many times counts as missing.
_RETRY = MINUTE

Kind = Literal["on_demand", "spot"]
_KINDS: tuple[Kind, ...] = ("on_demand", "spot")


class Prices:
    """The latest spot and on-demand prices of the types that the groups use."""

    def __init__(self, env: Environment, cloud: Cloud, errors: ErrorLog) -> None:
        self._env = env
        self._config = env.config.capacity.prices
        self._cloud = cloud
        self._errors = errors
        self._quotes = env.store.load("price", api.InstancePrice)
        self._due: dict[tuple[str, str], int] = {}
        self._turns: dict[str, asyncio.Lock] = {}
        self._needs: dict[str, list[str]] = {}  # By group.

    @property
    def needed(self) -> set[str]:
        return {name for types in self._needs.values() for name in types}

    def current(self, types: Iterable[str]) -> dict[str, api.InstancePrice]:
        found = {}
        for name in types:
            price = found[name] = copy_of(self._quotes.get(name, api.InstancePrice()))
            price.instance_type = name
            for kind in _KINDS:
                age = self._env.clock() - nanos(getattr(price, f"{kind}_time"))
                if age >= _REFRESHES_TO_MISS * self._period(kind):
                    price.ClearField(kind)
        return found

    def are_unasked(self, types: Iterable[str]) -> bool:
        """Some price is missing only because it has not been fetched yet."""
        return any(
            not getattr(price, kind) and (name, kind) not in self._due
            for name, price in self.current(types).items()
            for kind in _KINDS
        )

    async def refresh(self, types: Iterable[str]) -> None:
        """Fetch those that are due. A failure leaves the last quote, to age."""
        for name in types:
            async with self._turns.setdefault(name, asyncio.Lock()):
                for kind in _KINDS:
                    if self._due.get((name, kind), 0) <= self._env.clock():
                        await self._refresh(name, kind)

    def set_needs(self, group: str, types: list[str]) -> None:
        """Forget the prices, and the failures, of a type that no group has any more."""
        dropped = set(self._needs.pop(group, ())).difference(types)
        if types:
            self._needs[group] = types
        for name in sorted(dropped and dropped - self.needed):
            self._quotes.pop(name, None)
            self._turns.pop(name, None)
            self._env.store.delete("price", name)
            for kind in _KINDS:
                self._due.pop((name, kind), None)
                self._errors.forget("prices", _subject(name, kind))

    async def _refresh(self, name: str, kind: Kind) -> None:
        failure, wait = None, self._period(kind)
        try:
            fetched = await self._fetch(name, kind)
        except (CloudError, FileError) as error:
            failure, wait = error, min(wait, _RETRY)
        else:
            price = self._quotes.setdefault(name, api.InstancePrice())
            price.ClearField(kind)
            price.MergeFrom(fetched)
            getattr(price, f"{kind}_time").CopyFrom(timestamp(self._env.clock()))
            self._env.store.put("price", name, price)
        self._errors.report("prices", failure, _subject(name, kind))
        self._due[name, kind] = self._env.clock() + wait

    async def _fetch(self, name: str, kind: Kind) -> api.InstancePrice:
        file = self._config.price_file
        stated = (read_price_file(file) if file else PriceFile()).prices[name]
        if kind == "spot":
            return api.InstancePrice(spot=stated.spot or await self._cloud.spot_prices(name))
        return api.InstancePrice(
            on_demand=stated.on_demand or await self._cloud.on_demand_price(name)
        )

    def _period(self, kind: Kind) -> int:
        return nanos(getattr(self._config, f"{kind}_refresh"))


def _subject(name: str, kind: Kind) -> str:
    return f"of {name}, {kind.replace('_', '-')}"
