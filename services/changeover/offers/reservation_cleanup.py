"""Finds our reservations in offers, and frees those whose owner is proved to be gone."""

from changeover import api
from changeover.fastcore import TaskFacts
from changeover.internal.v1.state_pb2 import Orphan
from changeover.offers.claims import Claims
from changeover.offers.demand import OfferDemand
from changeover.offers.pool import Pool
from changeover.runtime.environment import Environment
from changeover.runtime.errors import ServiceError, not_found, refused
from changeover.runtime.mirror import Changes
from changeover.specs.resources import CLAIM_LABEL, DEPLOYMENT_LABEL
from changeover.specs.units import MINUTE, SECOND, nanos, timestamp

_RETRY = MINUTE
_ASK_AGAIN = 20 * SECOND

Status = api.ReservationStatus


class ReservationCleanup:
    """Destroys released reservations after their grace period, and reports orphans."""

    def __init__(
        self, env: Environment, pool: Pool, claims: Claims, offer_demand: OfferDemand
    ) -> None:
        self._env = env
        self._config = env.config.offers
        self._pool = pool
        self._claims = claims
        self._offer_demand = offer_demand
        self._cluster = env.peers.cluster()
        self._orphans = env.store.load("orphan", Orphan)
        self._not_before: dict[str, int] = {}  # After a failed attempt.
        self._missed_in: dict[str, str] = {}  # The first offer that should have had it.
        pool.mirror.listeners.append(self._follow)

    def names(self) -> list[str]:
        return [*self._claims.by_id, *self._orphans]

    def status(self, name: str) -> Status | None:
        if claim := self._claims.by_id.get(name):
            status = Status(
                reservation=claim.reservation,
                host=claim.host,
                claim=claim,
                verdict=Status.VERDICT_CLAIMED,
            )
            if claim.HasField("release_time"):
                # The grace period is for data. Bare resources go back at once.
                grace = nanos(self._config.reservation_grace) if claim.reservation.volumes else 0
                status.verdict = Status.VERDICT_RELEASED
                status.destroy_time.CopyFrom(timestamp(nanos(claim.release_time) + grace))
            return status
        if orphan := self._orphans.get(name):
            status = Status(
                reservation=orphan.reservation, host=orphan.host, verdict=Status.VERDICT_ORPHANED
            )
            if not _names_its_claim(orphan.reservation):
                status.verdict = Status.VERDICT_MALFORMED
            elif self._config.HasField("destroy_orphans_after"):
                age = nanos(self._config.destroy_orphans_after)
                status.destroy_time.CopyFrom(timestamp(nanos(orphan.first_seen_time) + age))
            return status
        return None

    async def destroy_now(self, name: str, actor: str) -> None:
        status = self.status(name)
        if status is None:
            raise not_found("reservation", name, self.names())
        if status.verdict == Status.VERDICT_CLAIMED:
            claim = status.claim
            raise refused("CLAIMED", f"slot {claim.slot} of {claim.app} still claims {name}")
        if status.verdict == Status.VERDICT_MALFORMED:
            raise refused("MALFORMED", f"the labels of {name!r} do not prove that it is ours")
        await self._pool.mirror.reach()
        if status.host not in self._pool.mirror.hosts:
            self._forget(name)
            return
        offer = self._offer_with(status)
        if offer is None:
            self._ask_for_offers(status)
            raise refused("NOT_ON_OFFER", f"{name} is in use or not on offer; try again shortly")
        await self._destroy(status, offer, actor)

    async def run(self) -> None:
        while True:
            for name in await self._claims.to_review.due():
                try:
                    await self._env.store.settle()  # The proof is stored before it is acted on.
                    await self._review(name)
                except ServiceError:
                    self._not_before[name] = self._env.clock() + _RETRY
                    self._claims.to_review.after(name, _RETRY)

    async def _review(self, name: str) -> None:
        """The second look: everything is judged afresh, with no await before the order goes."""
        status, mirror = self.status(name), self._pool.mirror
        if status is None or not status.HasField("destroy_time"):
            return
        due = max(nanos(status.destroy_time), self._not_before.get(name, 0))
        if due > self._env.clock():
            self._claims.to_review.at(name, due)
            return
        in_use = any(task.reservation_id == name for task in mirror.tasks_on(status.host))
        if mirror.connected and not in_use:
            if offer := self._offer_with(status):
                await self._destroy(status, offer, actor="")
                return
            if self._is_gone(name, self._pool.held_on(status.host)):
                self._forget(name)  # Should it turn up later, it is an orphan.
                return
            self._ask_for_offers(status)
        self._claims.to_review.after(name, _ASK_AGAIN)

    def _is_gone(self, name: str, lacking: api.Offer | None) -> bool:
        """An engine's offer may date from when a task was using it, so it takes a fresh one."""
        if lacking is None:
            return False
        if lacking.standing or self._missed_in.setdefault(name, lacking.id) != lacking.id:
            return True
        self._pool.give_back(lacking)
        return False

    def _offer_with(self, status: Status) -> api.Offer | None:
        offer = self._pool.held_on(status.host)
        host = self._pool.mirror.hosts.get(status.host)
        if offer is None and host and status.reservation.id in host.volume_affinities:
            return api.Offer(host=host.name, cluster=host.cluster)  # These do not need their host.
        idle = offer.reservations if offer else []
        ours = any(r.id == status.reservation.id and self._is_ours(r) for r in idle)
        return offer if ours else None

    def _ask_for_offers(self, status: Status) -> None:
        host = self._pool.mirror.hosts.get(status.host)
        if host and not host.unreachable:
            self._offer_demand.add(host.cluster, f"cleanup of {status.reservation.id}")

    async def _destroy(self, status: Status, offer: api.Offer, actor: str) -> None:
        name = status.reservation.id
        request = api.RemoveReservationRequest(
            offer_id=offer.id, reservation_id=name, host=offer.host
        )

        def record(kind: str, message: str) -> None:
            self._env.events.record(
                kind, message, app=status.claim.app, host=status.host, actor=actor
            )

        try:
            response = await self._cluster.RemoveReservation(request)
        except ServiceError as error:
            record("reservation.rejected", f"reservation {name} was not destroyed: {error}")
            raise
        record("reservation.destroyed", f"reservation {name} on {status.host} was destroyed")
        self._offer_demand.drop(offer.cluster, f"cleanup of {name}")
        await self._pool.mirror.reach(response.revision)  # Or a stale offer would show an orphan.
        self._forget(name)

    def _forget(self, name: str) -> None:
        self._not_before.pop(name, None)
        self._missed_in.pop(name, None)
        if claim := self._claims.by_id.get(name):
            self._claims.forget(claim)
        if self._orphans.pop(name, None):
            self._env.store.delete("orphan", name)

    def _is_ours(self, reservation: api.Reservation) -> bool:
        return reservation.labels.get(DEPLOYMENT_LABEL) == self._config.reservation_label

    def _follow(self, changes: Changes) -> None:
        for offer in changes.offers:
            if offer.reservations and self._pool.held(offer.id):
                for reservation in filter(self._is_ours, offer.reservations):
                    self._sighted(reservation, offer.host)
                    self._follow_move(reservation.id, offer.cluster, offer.host)
        if self._orphans:
            self._drop_vanished_orphans({offer.host for offer in changes.offers})
        for task in changes.tasks:
            if not task.reservation_id:
                continue
            if self._pool.mirror.live_task(task.id):
                self._follow_move(task.reservation_id, task.cluster, task.host)
            if task.end_reason == api.Task.END_REASON_OFFER_LOST:
                self._claims.abandon(task.reservation_id)
            elif _was_launched(task):
                self._claims.confirm(task.reservation_id)

    def _follow_move(self, name: str, cluster: str, host: str) -> None:
        if self._pool.mirror.clusters.get(cluster, api.Cluster()).features.pods:
            self._claims.follow(name, host)

    def _sighted(self, reservation: api.Reservation, host: str) -> None:
        name = reservation.id
        self._claims.confirm(name)
        self._claims.to_review.soon(name)
        if name in self._claims.by_id or name in self._orphans:
            return
        now = timestamp(self._env.clock())
        self._orphans[name] = Orphan(host=host, reservation=reservation, first_seen_time=now)
        self._env.store.put("orphan", name, self._orphans[name])
        kind, lacks = (
            ("orphaned", "no claim")
            if _names_its_claim(reservation)
            else ("malformed", "a bad claim label")
        )
        message = f"reservation {name} on {host} has our label but {lacks}; it is kept"
        self._env.events.record(f"reservation.{kind}", message, host=host)

    def _drop_vanished_orphans(self, hosts: set[str]) -> None:
        """An orphan's age counts only while it is seen without a break."""
        for name, orphan in list(self._orphans.items()):
            offer = self._pool.held_on(orphan.host) if orphan.host in hosts else None
            if offer and all(reservation.id != name for reservation in offer.reservations):
                self._forget(name)


def _was_launched(task: TaskFacts) -> bool:
    """So its reservation was made, even if we never saw it running."""
    has_stopped = task.end_reason in (api.Task.END_REASON_EXITED, api.Task.END_REASON_KILLED)
    return task.state == api.Task.STATE_RUNNING or task.was_healthy or has_stopped


def _names_its_claim(reservation: api.Reservation) -> bool:
    return reservation.labels.get(CLAIM_LABEL) == reservation.id
