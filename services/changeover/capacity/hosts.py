"""The clusters' hosts and drains, and which instance is which host.

They are listed when a group is looked at, not watched: a watch would bring every task as well.
"""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from changeover import api
from changeover.capacity.cloud import Instance
from changeover.runtime.environment import Environment
from changeover.runtime.rpc.paging import every_page

OWNER = "capacity"  # Its name on drains.


def drain_owner(group: str, instance_id: str) -> api.DrainOwner:
    """The drain itself says that it is ours, so no record of that can be lost or left behind."""
    return api.DrainOwner(name=OWNER, labels={"group": group, "instance": instance_id})


def drain_reason(group: str, instance_id: str) -> str:
    return f"capacity: group {group} is giving up {instance_id}"


def drained_for(group: str, drain: api.Drain) -> str | None:
    """The instance that this group's drain is for, or None if the drain is someone else's."""
    is_ours = drain.owner.name == OWNER and drain.owner.labels.get("group") == group
    return drain.owner.labels.get("instance") if is_ours else None


class Match(NamedTuple):
    """The host that an instance is, if any."""

    host: api.Host | None
    doubt: str = ""  # Why nothing can be concluded about the instance.


@dataclass
class HostView:
    """The clusters' hosts and drains at one moment."""

    hosts: Mapping[str, api.Host]
    id_attribute: str
    drains: Mapping[str, api.Drain] = field(default_factory=dict)
    with_data: frozenset[str] = frozenset()
    disconnected: Sequence[str] = ()  # Clusters.

    def __post_init__(self) -> None:
        self._known_as: dict[tuple[str, str], list[api.Host]] = {}
        for host in self.hosts.values():
            for alias in self._aliases(host):
                self._known_as.setdefault(alias, []).append(host)

    def match(self, instance: Instance) -> Match:
        """By the surest sign that any host gives. Names and addresses are reused; ids are not."""
        for alias in (
            ("id", instance.id),
            ("name", instance.dns_name.lower()),
            ("name", instance.dns_name.lower().partition(".")[0]),
            ("address", instance.address),
        ):
            found = self._known_as.get(alias, [])
            found = [host for host in found if not host.unreachable] or found
            if len(found) > 1:
                return Match(None, f"both {found[0].name} and {found[1].name} match it")
            if found:
                [host] = found
                is_unseen = host.cluster in self.disconnected
                return Match(host, f"cluster {host.cluster} is not connected" if is_unseen else "")
        unseen = next(iter(self.disconnected), None)
        return Match(None, f"cluster {unseen} is not connected" if unseen else "")

    def _aliases(self, host: api.Host) -> Iterable[tuple[str, str]]:
        stated, provider_id = map(host.attributes.get, (self.id_attribute, "provider_id"))
        if not stated and provider_id and provider_id.startswith("aws://"):
            stated = provider_id
        if stated:
            return [("id", stated.rpartition("/")[2])]
        name = host.name.lower()
        return [("id", name.partition(".")[0]), ("name", name), ("address", host.address or name)]


class Hosts:
    """Lists hosts and drains for the groups."""

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._config = env.config.capacity
        self._turn = asyncio.Lock()
        self._latest: tuple[int, HostView] | None = None

    async def view(self, since: int) -> HostView:
        """No older than `since`. Groups that are looked at together share one."""
        async with self._turn:
            if self._latest is None or not since <= self._latest[0] <= self._env.clock():
                self._latest = self._env.clock(), await self._list()
            return self._latest[1]

    async def hosts_and_drains(self) -> HostView:
        """Without `with_data`, and so with no need of the offer service."""
        cluster, bounce = self._env.peers.cluster(), self._env.peers.bounce()
        only = self._config.cluster
        hosts = every_page(cluster.ListHosts, api.ListHostsRequest(cluster=only))
        drains = every_page(bounce.ListDrains, api.ListDrainsRequest())
        clusters = (await cluster.ListClusters(api.ListClustersRequest())).clusters
        return HostView(
            {usage.host.name: usage.host async for page in hosts for usage in page.hosts},
            self._config.instance_id_attribute,
            {drain.host: drain async for page in drains for drain in page.drains},
            disconnected=[c.name for c in clusters if only in ("", c.name) and not c.connected],
        )

    async def _list(self) -> HostView:
        view = await self.hosts_and_drains()
        pages = every_page(self._env.peers.offers().ListReservations, api.ListReservationsRequest())
        view.with_data = frozenset(
            [
                status.host
                async for page in pages
                for status in page.reservations
                if status.reservation.volumes  # Even a released one, until its grace is over.
            ]
        )
        return view
