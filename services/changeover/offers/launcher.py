"""Turns decisions into launches, one batch at a time."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from prometheus_client import Counter, Histogram

from changeover import api
from changeover.offers import reasons
from changeover.offers.claims import Claims
from changeover.offers.demand import OfferDemand
from changeover.offers.patience import Patience
from changeover.offers.placement import Decision, Occupancies, Pick, Placer, is_on_offer
from changeover.offers.pool import Pool
from changeover.offers.quotas import Quotas
from changeover.offers.unplaced import Unplaced
from changeover.runtime.environment import Environment
from changeover.runtime.errors import Code, ServiceError, refused
from changeover.specs.predicates import copy_of
from changeover.specs.units import nanos
from changeover.specs.validation import invalid

_ATTEMPTS = 3  # An offer can vanish between our decision and the cluster service's check.
_TASKS_PER_CALL = 1500  # The cluster service answers nobody else while it takes one.

_PicksByOffer = dict[str, list[tuple[api.TaskGroup, Pick]]]


class Launcher:
    """Places tasks, and has the cluster service launch them."""

    def __init__(
        self, env: Environment, pool: Pool, claims: Claims, offer_demand: OfferDemand
    ) -> None:
        self.quotas = Quotas(pool.mirror, claims)
        self.unplaced = Unplaced(env, pool.mirror)
        self._env = env
        self._pool = pool
        self._mirror = pool.mirror
        self._claims = claims
        self._offer_demand = offer_demand
        self._patience = Patience(env)
        self._cluster = env.peers.cluster()
        # A batch begins once the mirror shows the launches of the one before.
        self._turn = asyncio.Lock()
        self._written: api.Revision | None = api.Revision()  # None while a launch is in doubt.
        self._races = Counter(
            "changeover_offer_accept_races",
            "Launches that found their offer gone or changed.",
            registry=env.metrics,
        )
        self._seconds = Histogram(
            "changeover_offer_launch_seconds", "Time to accept a batch.", registry=env.metrics
        )

    @property
    def revision(self) -> api.Revision:
        """One that shows every launch so far. The mirror may not have reached it yet."""
        known = (self._mirror.revision, self._written or api.Revision())
        return max(known, key=lambda revision: (revision.epoch, revision.sequence))

    def placer(self, on_room: bool) -> Placer:
        def occupancy(group: api.TaskGroup) -> Occupancies:
            return self._mirror.table.occupancy(group.app, group.version, group.leaving_task_ids)

        shelves = self._pool.shelves
        return Placer(
            self._mirror,
            self._claims,
            lambda cluster: shelves(cluster).room if on_room else shelves(cluster).held,
            lambda cluster: shelves(cluster).room,
            occupancy,
            self.quotas.allowance,
            horizon=self._env.clock() + nanos(self._env.config.offers.maintenance_lead),
            learn_bans=not on_room,
        )

    async def place(self, groups: Sequence[api.TaskGroup]) -> list[api.GroupPlacement]:
        async with self._turn:
            for _ in range(_ATTEMPTS):
                await self._catch_up()
                decisions = self._decide([self._unlaunched(group) for group in groups])
                if not (refusals := await self._accept(decisions)):
                    break
            self.unplaced.note(decisions)
            return [
                self._placement(group, decision, refusals)
                for group, decision in zip(groups, decisions, strict=True)
            ]

    async def launch_on(
        self, offer_id: str, version: int, group: api.TaskGroup
    ) -> Sequence[api.PlacedTask]:
        async with self._turn:
            await self._catch_up()
            waiting, decision = self._unlaunched(group), Decision(group)
            if waiting.tasks:
                offer = self._pool.held(offer_id)
                if offer is None or offer.version != version:
                    self._races.inc()
                    raise _lost_race("it has gone or changed since it was listed")
                waiting.cluster = offer.cluster
                placer = replace(self.placer(on_room=False), only_host=offer.host)
                [decision] = placer.decide([waiting])
                if decision.blocker:
                    raise refused("DOES_NOT_FIT", decision.blocker.message)
                if refusals := await self._accept([decision]):
                    raise _lost_race(refusals[offer_id])
            return self._placement(group, decision, {}).placed

    async def reserve(self, group: api.TaskGroup) -> api.Blocker | None:
        async with self._turn:
            await self._catch_up()
            claims = self._claims.held_by(group.app, group.app_uid)
            waiting = _with_tasks(
                group,
                [t for t in group.tasks if not (t.slot in claims and claims[t.slot].confirmed)],
            )
            [decision] = self._decide([waiting])
            if await self._accept([decision], launch=False):
                decision.blocker = reasons.not_offered(group.app, f"cluster {group.cluster}")
            await self._catch_up()  # Seeing the reservations is what confirms their claims.
            self._note_demand(group, decision.blocker)
            return decision.blocker

    async def _catch_up(self) -> None:
        if self._written is None:
            # Any later call settles it: the launch has happened by then, or will be refused.
            self._written = (await self._cluster.AcceptOffers(api.AcceptOffersRequest())).revision
        await self._mirror.reach(self._written)

    def _unlaunched(self, group: api.TaskGroup) -> api.TaskGroup:
        for task in group.tasks:
            known = self._mirror.tasks.get(task.id)
            # One that was adopted after a restore has no version.
            if known and (known.app != group.app or known.version not in ("", group.version)):
                raise invalid(
                    "tasks.id", f"{task.id} is already a task of {known.app} {known.version}"
                )
        return _with_tasks(group, [t for t in group.tasks if t.id not in self._mirror.tasks])

    def _decide(self, groups: Sequence[api.TaskGroup]) -> list[Decision]:
        decisions = self.placer(on_room=False).decide(groups)
        if on_offers := [d for d in decisions if len(self._pool.shelves(d.group.cluster).all) > 1]:
            self._patience.amend(on_offers, self.placer(on_room=True))
        return decisions

    async def _accept(self, decisions: list[Decision], launch: bool = True) -> dict[str, str]:
        """Returns the cluster service's refusals, by offer."""
        by_offer: _PicksByOffer = {}
        for decision in decisions:
            for pick in decision.picks:
                by_offer.setdefault(pick.offer.id, []).append((decision.group, pick))
        refusals: dict[str, str] = {}
        for some in _in_parts(by_offer):
            refusals |= await self._accept_part(some, launch)
        return refusals

    async def _accept_part(self, by_offer: _PicksByOffer, launch: bool) -> dict[str, str]:
        request = api.AcceptOffersRequest(refuse_for=self._env.config.offers.refuse_for)
        groups: dict[int, api.TaskGroup] = {}
        for offer_id, picks in by_offer.items():
            acceptance = request.acceptances.add(offer_id=offer_id)
            for group, pick in picks:
                groups[id(group)] = group
                self._add(acceptance, group, pick, launch)
        for group in groups.values():
            request.specs.add(
                app=group.app, version=group.version, spec=group.spec, spec_is_complete=True
            )
        with self._seconds.time():
            await self._env.store.commit()  # A claim is stored before its reservation is made.
            self._written = None
            response = await self._cluster.AcceptOffers(request)
        self._written, refusals = response.revision, dict(response.refusals)
        self._races.inc(len(refusals))
        for offer_id, acceptance in zip(by_offer, request.acceptances[:], strict=True):
            if offer_id in refusals:
                for reservation in acceptance.reservations:
                    self._claims.abandon(reservation.id)
        return refusals

    def _add(
        self, acceptance: api.Acceptance, group: api.TaskGroup, pick: Pick, launch: bool
    ) -> None:
        claim = pick.claim
        if claim is None and (group.spec.volumes or not launch):
            cluster = self._mirror.clusters[group.cluster]
            claim = self._claims.create(group, pick.task.slot, pick.offer.host, cluster)
        if claim and not is_on_offer(claim, pick.offer):
            acceptance.reservations.append(claim.reservation)
        if launch:
            acceptance.tasks.add(
                id=pick.task.id,
                app=group.app,
                version=group.version,
                slot=pick.task.slot,
                owner=group.owner,
                ports=pick.ports,
                reservation_id=claim.id if claim else "",
                routing=api.Task.ROUTING_NOT_ROUTED if group.awaits_routing else None,
            )

    def _placement(
        self, group: api.TaskGroup, decision: Decision, refusals: Mapping[str, str]
    ) -> api.GroupPlacement:
        placement, blocker = api.GroupPlacement(), decision.blocker
        launched = {pick.task.id: pick for pick in decision.picks if pick.offer.id not in refusals}
        for asked in group.tasks:
            if pick := launched.get(asked.id):
                host = pick.offer.host
                placement.placed.add(task_id=asked.id, host=host, ports=pick.ports, slot=asked.slot)
            elif task := self._mirror.tasks.get(asked.id):
                ports = task.record().ports
                placement.placed.add(task_id=task.id, host=task.host, ports=ports, slot=task.slot)
            else:
                placement.unplaced_task_ids.append(asked.id)
        if placement.unplaced_task_ids:
            blocker = blocker or reasons.not_offered(group.app, f"cluster {group.cluster}")
            placement.blocker.CopyFrom(blocker)
        self._note_demand(group, blocker)
        return placement

    def _note_demand(self, group: api.TaskGroup, blocker: api.Blocker | None) -> None:
        if blocker and blocker.kind == api.Blocker.KIND_NO_OFFER:
            self._offer_demand.add(group.cluster, group.app)
        else:
            self._offer_demand.drop(group.cluster, group.app)


def _in_parts(by_offer: _PicksByOffer) -> Iterator[_PicksByOffer]:
    """An offer can be accepted only once, so its picks stay together."""
    part: _PicksByOffer = {}
    tasks = 0
    for offer_id, picks in by_offer.items():
        part[offer_id] = picks
        if (tasks := tasks + len(picks)) >= _TASKS_PER_CALL:
            yield part
            part, tasks = {}, 0
    if part:
        yield part


def _with_tasks(group: api.TaskGroup, tasks: list[api.NewTask]) -> api.TaskGroup:
    if len(tasks) == len(group.tasks):
        return group
    fewer = copy_of(group)
    del fewer.tasks[:]
    fewer.tasks.extend(tasks)
    return fewer


def _lost_race(why: str) -> ServiceError:
    return ServiceError(Code.ABORTED, f"the offer cannot be used: {why}", "OFFER_GONE")
