"""The one record of hosts, tasks, offers and reservations.

Every change goes through here, so that the indexes, the store and the watchers stay in step.
"""

import asyncio
from collections import deque
from collections.abc import Iterable

from changeover import api
from changeover.fastcore import TaskFacts
from changeover.fastcore.task_record import STANDING, TaskRecord
from changeover.internal.v1.state_pb2 import HostReservation
from changeover.runtime.environment import Environment
from changeover.runtime.rpc.watch import Feed
from changeover.runtime.storage.store import damaged
from changeover.specs.predicates import copy_of

# A task's id, or in a snapshot its encoding; or what other kind of thing changed, and which one.
Key = str | bytes | tuple[str, str]

_NO_SPEC = api.TaskSpec()  # For tasks that someone else launched.
_TASKS_PER_STEP = 10_000


class ClusterRecord:
    """Every cluster's hosts, tasks, offers and reservations, in memory, with their indexes.

    Whoever changes `tasks` must call `publish` before the next await.
    """

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._store = env.store
        self.feed = Feed[Key](env.clock)
        self.app_feeds: dict[str, Feed[None]] = {}  # For the apps whose endpoints are watched.

        self.clusters: dict[str, api.Cluster] = {}
        self.hosts = env.store.load("host", api.Host)
        self.tasks = TaskRecord()
        # Not stored: an engine reports them all whenever it connects.
        self.workloads: dict[str, api.GuardedWorkload] = {}
        self.engine_offers: dict[str, api.Offer] = {}
        # Ended tasks by when they ended: those that were killed, and the others.
        self.killed = deque[tuple[int, str]]()
        self.failed = deque[tuple[int, str]]()
        self.reservations: dict[str, dict[str, api.Reservation]] = {}

        # Of hosts that are gone, so that one which rejoins, as after reimaging, is still closed.
        self._absent_maintenance = env.store.load("absent_maintenance", api.Maintenance)
        self._specs = env.store.load("spec", api.TaskSpec)
        for host in self.hosts.values():
            self.tasks.set_host(host.name, host.cluster, host.capacity.SerializeToString())
        for stored in env.store.load("reservation", HostReservation).values():
            self._hold_reservation(stored.host, stored.reservation)

    async def load_tasks(self) -> None:
        """In steps, so that the service can say meanwhile that it is alive."""
        stored = await self._store.load_encoded("task")
        for start in range(0, len(stored), _TASKS_PER_STEP):
            try:
                self.tasks.load(stored[start : start + _TASKS_PER_STEP])
            except ValueError:
                raise damaged("task") from None
            self.publish()
            await asyncio.sleep(0)
        self.killed, self.failed = deque(sorted(self.killed)), deque(sorted(self.failed))

    def publish(self) -> None:
        """Pass what has changed in `tasks` on to the store and the watchers."""
        changes = self.tasks.take_changes()
        self._store.put_encoded("task", changes.to_store)
        self.feed.touch_all([*changes.tasks, *(("offer", each) for each in changes.offers)])
        for app in changes.endpoints:
            if feed := self.app_feeds.get(app):
                feed.touch(None)
        self.killed += changes.killed
        self.failed += changes.failed
        for key in changes.unused_specs:
            self._specs.pop(key, None)
            self._store.delete("spec", key)

    @property
    def revision(self) -> api.Revision:
        return api.Revision(epoch=self._env.epoch, sequence=self.feed.sequence)

    def put_cluster(self, cluster: api.Cluster) -> None:
        self.clusters[cluster.name] = cluster
        self.feed.touch(("cluster", cluster.name))

    # Hosts

    def put_host(self, host: api.Host) -> None:
        self.hosts[host.name] = host
        self._store.put("host", host.name, host)
        self.feed.touch(("host", host.name))
        self.tasks.set_host(host.name, host.cluster, host.capacity.SerializeToString())
        self.publish()

    def remove_host(self, name: str) -> None:
        for reservation_id in list(self.reservations.get(name, ())):
            self.remove_reservation(name, reservation_id)
        self.set_absent_maintenance(name, self.hosts.pop(name).maintenance)
        self._store.delete("host", name)
        self.feed.touch(("host", name))
        self.tasks.set_host(name, None, b"")
        self.publish()

    def set_absent_maintenance(self, name: str, maintenance: api.Maintenance) -> None:
        if not maintenance.mode:
            self.take_absent_maintenance(name)
            return
        self._absent_maintenance[name] = copy_of(maintenance)
        self._store.put("absent_maintenance", name, self._absent_maintenance[name])

    def take_absent_maintenance(self, name: str) -> api.Maintenance | None:
        if name in self._absent_maintenance:
            self._store.delete("absent_maintenance", name)
        return self._absent_maintenance.pop(name, None)

    def holds_anything(self, host: str) -> bool:
        return bool(self.tasks.live_on(host) or self.reservations.get(host))

    def is_in_use(self, host: api.Host) -> bool:
        """Otherwise its cluster has left the config, and another may have its name."""
        return host.cluster in self.clusters or self.holds_anything(host.name)

    # Tasks

    def facts_of(self, task_ids: Iterable[str]) -> list[TaskFacts]:
        """Of those that are on record."""
        return list(map(TaskFacts, filter(None, map(self.tasks.encoded.get, task_ids))))

    def tasks_on(self, host: str) -> list[TaskFacts]:
        return self.facts_of(self.tasks.live_on(host))

    def known_spec(self, key: str) -> api.TaskSpec | None:
        """By `APP/VERSION`."""
        return self._specs.get(key)

    def encoded_spec(self, key: str) -> bytes:
        return self._specs.get(key, _NO_SPEC).SerializeToString()

    def spec_of(self, task: api.Task | TaskFacts) -> api.TaskSpec:
        return self._specs.get(f"{task.app}/{task.version}", _NO_SPEC)

    def keep_spec(self, key: str, spec: api.TaskSpec) -> None:
        """For as long as some task has that `APP/VERSION`."""
        if key not in self._specs:
            self._specs[key] = spec
            self._store.put("spec", key, spec)

    # Guarded workloads

    def put_workload(self, workload: api.GuardedWorkload) -> None:
        self.workloads[workload.app] = workload
        self.feed.touch(("workload", workload.app))

    def remove_workload(self, app: str) -> None:
        del self.workloads[app]
        self.feed.touch(("workload", app))

    # Offers and reservations

    def host_offering(self, offer_id: str) -> api.Host | None:
        """None if the offer is gone."""
        if offer := self.engine_offers.get(offer_id):
            return self.hosts.get(offer.host)
        host = self.hosts.get(offer_id[len(STANDING) :]) if offer_id.startswith(STANDING) else None
        return None if host is None or host.unreachable else host

    def encoded_offer(self, offer_id: str) -> bytes | None:
        if offer := self.engine_offers.get(offer_id):
            return offer.SerializeToString()
        host = self.host_offering(offer_id)
        return self.encoded_standing_offer(host.name) if host else None

    def standing_offer(self, host: api.Host) -> api.Offer:
        return api.Offer.FromString(self.encoded_standing_offer(host.name))

    def encoded_standing_offer(self, host: str) -> bytes:
        encoded = self.tasks.standing_offer(host, self._env.epoch)
        if idle := self.idle_reservations(host):
            encoded += api.Offer(reservations=idle.values()).SerializeToString()
        return encoded

    def idle_reservations(self, host: str) -> dict[str, api.Reservation]:
        if host not in self.reservations:
            return {}
        in_use = {task.reservation_id for task in self.tasks_on(host)}
        return {name: each for name, each in self.reservations[host].items() if name not in in_use}

    def put_engine_offer(self, offer: api.Offer) -> None:
        self.engine_offers[offer.id] = offer
        self.feed.touch(("offer", offer.id))

    def remove_engine_offer(self, offer_id: str) -> None:
        if self.engine_offers.pop(offer_id, None):
            self.feed.touch(("offer", offer_id))

    def put_reservation(self, host: str, reservation: api.Reservation) -> None:
        if self.reservations.get(host, {}).get(reservation.id) != reservation:
            self._hold_reservation(host, reservation)
            stored = HostReservation(host=host, reservation=reservation)
            self._store.put("reservation", f"{host}/{reservation.id}", stored)
            self.publish()

    def remove_reservation(self, host: str, reservation_id: str) -> None:
        if removed := self.reservations.get(host, {}).pop(reservation_id, None):
            if not self.reservations[host]:
                del self.reservations[host]
            self._store.delete("reservation", f"{host}/{reservation_id}")
            self.tasks.reserve(host, removed.reserved.SerializeToString(), -1)
            self.publish()

    def _hold_reservation(self, host: str, reservation: api.Reservation) -> None:
        held = self.reservations.setdefault(host, {})
        self.tasks.reserve(host, reservation.reserved.SerializeToString(), 1)
        if before := held.get(reservation.id):
            self.tasks.reserve(host, before.reserved.SerializeToString(), -1)
        held[reservation.id] = reservation
