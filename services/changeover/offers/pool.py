"""The offers in hand, and each host's room, kept in compiled books that follow the mirror."""

import contextlib
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from changeover import api
from changeover.fastcore import NEVER, OfferBook
from changeover.internal.v1.config_pb2 import OfferConfig
from changeover.runtime.environment import Environment
from changeover.runtime.mirror import Changes, ClusterMirror
from changeover.runtime.work_queue import WorkQueue
from changeover.specs.pods import tolerations_of, untolerated
from changeover.specs.units import SECOND, nanos

_HOLD_UNWANTED = 2 * SECOND  # Long enough for the next step of a bounce to use it.

_ORDER_KEYS = {
    OfferConfig.ORDER_RANDOM: None,
    OfferConfig.ORDER_CPU: "cpus",
    OfferConfig.ORDER_MEMORY: "memory",
    OfferConfig.ORDER_DISK: "disk",
}


class Shelf:
    """At most one offer for each host of one cluster."""

    def __init__(self, config: OfferConfig, seed: int) -> None:
        self.offers: dict[str, api.Offer] = {}  # By host.
        self.book = OfferBook([_ORDER_KEYS[key] for key in config.order], seed)
        self._seed = seed
        self._choosy: dict[str, api.Host] = {}  # Cordoned or tainted.
        self._due: set[str] = set()  # For maintenance.

    def set_host(self, host: api.Host, mode: int | None = None) -> None:
        # The book prefers the hosts that stay longest, so this puts a run's after all others.
        times = [NEVER - host.maintenance.in_run]
        if host.HasField("unavailable_time"):
            times.append(nanos(host.unavailable_time))
        if host.maintenance.HasField("start_time"):
            times.append(nanos(host.maintenance.start_time))
        self.book.set_host(host.name, host.attributes, mode or host.maintenance.mode, min(times))
        (self._due.add if mode or host.maintenance.mode else self._due.discard)(host.name)
        self._choosy.pop(host.name, None)
        if host.cordoned or host.taints:
            self._choosy[host.name] = host

    def remove_host(self, name: str) -> None:
        self.offers.pop(name, None)
        self._choosy.pop(name, None)
        self._due.discard(name)
        self.book.remove_host(name)

    def is_in_service(self, host: str) -> bool:
        return host in self.offers and host not in self._due

    def barred_to(self, spec: api.TaskSpec) -> dict[str, tuple[str, str]]:
        """The hosts that are closed to such tasks, each with its veto."""
        barred = {}
        tolerations = tolerations_of(spec) if self._choosy else []
        for name, host in self._choosy.items():
            if host.cordoned:
                barred[name] = ("cordoned", "")
            elif taint := untolerated(host.taints, tolerations):
                barred[name] = ("taint", taint)
        return barred

    def put(self, offer: api.Offer) -> None:
        self.offers[host := offer.host] = offer
        # Drawn again whenever the offer changes, or every app would favour the same few hosts.
        lot = zlib.crc32(f"{offer.id}/{offer.version}".encode(), self._seed) * 2654435761 % 2**32
        self.book.put_capacity(host, lot, offer.free.SerializeToString())

    def remove(self, offer: api.Offer) -> None:
        if offer.host in self.offers and self.offers[offer.host].id == offer.id:
            del self.offers[offer.host]
            self.book.remove_offer(offer.host)


@dataclass(frozen=True)
class Shelves:
    room: Shelf  # Each host's capacity less its tasks.
    held: Shelf  # What can be launched on: the same shelf, unless an engine makes the offers.

    @property
    def all(self) -> list[Shelf]:
        return [self.room] if self.room is self.held else [self.room, self.held]


class Pool:
    def __init__(self, env: Environment, mirror: ClusterMirror) -> None:
        self.mirror = mirror
        self.expiries = WorkQueue(env.clock)  # Engine offers, by when they are to go back.
        self._env = env
        self._config = env.config.offers
        self._seed = env.random.getrandbits(32)
        self._shelves: dict[str, Shelves] = {}
        self._cluster_of_host: dict[str, str] = {}
        self._in_demand: set[str] = set()  # Clusters.
        mirror.listeners.append(self._follow)

    def shelves(self, cluster: str) -> Shelves:
        if cluster not in self._shelves:
            room = Shelf(self._config, self._seed)
            known = self.mirror.clusters.get(cluster)
            separate = known is None or known.engine_makes_offers
            self._shelves[cluster] = Shelves(
                room, Shelf(self._config, self._seed) if separate else room
            )
        return self._shelves[cluster]

    def held_shelves(self) -> list[Shelf]:
        return [shelves.held for shelves in list(self._shelves.values())]

    def held_on(self, host: str) -> api.Offer | None:
        cluster = self._cluster_of_host.get(host)
        return None if cluster is None else self.shelves(cluster).held.offers.get(host)

    def held(self, offer_id: str) -> api.Offer | None:
        offer = self.mirror.offers.get(offer_id)
        return offer if offer and self.held_on(offer.host) is offer else None

    def give_back(self, offer: api.Offer) -> None:
        self.shelves(offer.cluster).held.remove(offer)
        self.expiries.soon(offer.id)

    def set_demand(self, cluster: str, is_wanted: bool) -> None:
        """Nobody else can use an offer that we hold, so it is held only while it may be needed."""
        if is_wanted == (cluster in self._in_demand):
            return
        (self._in_demand.add if is_wanted else self._in_demand.remove)(cluster)
        for offer in self.shelves(cluster).held.offers.values():
            self.expiries.cancel(offer.id)
            self._set_expiry(offer)

    @contextlib.contextmanager
    def supposing(self, rooms: Mapping[str, api.Offer], closed: list[api.Host]) -> Iterator[None]:
        """Change the room shelves for the length of a block, which must not await."""
        real = [self.shelves(offer.cluster).room.offers[host] for host, offer in rooms.items()]
        try:
            for offer in rooms.values():
                self.shelves(offer.cluster).room.put(offer)
            for host in closed:
                self.shelves(host.cluster).room.set_host(host, api.Maintenance.MODE_DRAINING)
            yield
        finally:
            for offer in real:
                self.shelves(offer.cluster).room.put(offer)
            for host in closed:
                self.shelves(host.cluster).room.set_host(host)

    def _follow(self, changes: Changes) -> None:
        if changes.connection:
            self._drop_outdated_shelves()
        for offer in changes.removed_offers:
            self.expiries.cancel(offer.id)
            for shelf in self.shelves(offer.cluster).all:
                shelf.remove(offer)
        for name in changes.hosts:
            self._follow_host(name)
        for offer in changes.offers:
            if offer.standing:
                self.shelves(offer.cluster).room.put(offer)
            else:
                self._hold(offer)

    def _drop_outdated_shelves(self) -> None:
        """A cluster's config can change only across a restart, so its offers come again too."""
        for name, cluster in self.mirror.clusters.items():
            shelves = self._shelves.get(name)
            if shelves and cluster.engine_makes_offers == (shelves.room is shelves.held):
                del self._shelves[name]
                for host in self.mirror.hosts.values():
                    if host.cluster == name:
                        self._follow_host(host.name)

    def _follow_host(self, name: str) -> None:
        host, before = self.mirror.hosts.get(name), self._cluster_of_host.pop(name, None)
        if before is not None and (host is None or host.cluster != before):
            for shelf in self.shelves(before).all:
                shelf.remove_host(name)
        if host:
            self._cluster_of_host[name] = host.cluster
            for shelf in self.shelves(host.cluster).all:
                shelf.set_host(host)

    def _hold(self, offer: api.Offer) -> None:
        other = self.held_on(offer.host)
        if other and other.id != offer.id:
            # Both go back, so that the engine can offer the host's resources as one.
            self.give_back(other)
            self.give_back(offer)
            return
        self.shelves(offer.cluster).held.put(offer)
        self._set_expiry(offer)

    def _set_expiry(self, offer: api.Offer) -> None:
        if self._config.hold_forever or offer.standing:
            return
        jitter = self._env.random.random() * nanos(self._config.hold_jitter)
        self.expiries.after(offer.id, nanos(self._config.hold) + int(jitter))
        if offer.cluster not in self._in_demand:
            self.expiries.after(offer.id, _HOLD_UNWANTED)
