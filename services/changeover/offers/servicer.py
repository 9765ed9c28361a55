"""The RPCs of OfferService."""

from collections.abc import Sequence

from changeover import api
from changeover.offers.claims import Claims
from changeover.offers.demand import OfferDemand
from changeover.offers.launcher import Launcher
from changeover.offers.pool import Pool
from changeover.offers.preview import preview
from changeover.offers.reservation_cleanup import ReservationCleanup
from changeover.offers.validation import check_no_repeats, complete_group
from changeover.runtime.environment import Environment
from changeover.runtime.errors import not_found
from changeover.runtime.rpc.paging import numbered, page
from changeover.runtime.serving.dispatch import actor
from changeover.specs.clusters import version_key
from changeover.specs.units import nanos, timestamp
from changeover.specs.validation import Problems


class OfferServicer:
    def __init__(
        self,
        env: Environment,
        pool: Pool,
        claims: Claims,
        offer_demand: OfferDemand,
        launcher: Launcher,
        cleanup: ReservationCleanup,
    ) -> None:
        self._env = env
        self._pool = pool
        self._mirror = pool.mirror
        self._claims = claims
        self._offer_demand = offer_demand
        self._launcher = launcher
        self._cleanup = cleanup

    async def ListOffers(self, request: api.ListOffersRequest) -> api.ListOffersResponse:
        await self._mirror.reach(self._launcher.revision)
        shelf = self._pool.shelves(self._mirror.cluster_named(request.cluster).name).held
        group = version_key(request.usable_by.app, request.usable_by.version)
        hosts = shelf.book.hosts_in_order(group)
        ranks = map(numbered, range(len(hosts)))
        offers, token = page(ranks, request, lambda n: self._described(shelf.offers[hosts[int(n)]]))
        return api.ListOffersResponse(offers=offers, next_page_token=token)

    async def GetOffer(self, request: api.GetOfferRequest) -> api.GetOfferResponse:
        await self._mirror.reach(self._launcher.revision)
        offer = self._pool.held_on(request.host)
        if offer is None:
            raise not_found("offer from the host", request.host)
        return api.GetOfferResponse(offer=self._described(offer))

    async def BanOffer(self, request: api.BanOfferRequest) -> api.BanOfferResponse:
        with Problems("group") as problems:
            problems.name("app", request.group.app)
            problems.name("version", request.group.version)
        if offer := self._pool.held(request.offer_id):
            group = version_key(request.group.app, request.group.version)
            self._pool.shelves(offer.cluster).held.book.ban(offer.host, group)
        return api.BanOfferResponse()

    async def RequestOffers(self, request: api.RequestOffersRequest) -> api.RequestOffersResponse:
        await self._mirror.reach(self._launcher.revision)
        self._offer_demand.add(
            self._mirror.cluster_named(request.cluster).name, "a caller's request"
        )
        return api.RequestOffersResponse()

    async def LaunchOnOffer(self, request: api.LaunchOnOfferRequest) -> api.LaunchOnOfferResponse:
        await self._mirror.reach(self._launcher.revision)
        with Problems("group") as problems:
            problems.require(request.group.tasks, "tasks", "must not be empty")
            complete_group(request.group, self._mirror, problems)
            check_no_repeats([request.group], problems)
        placed = await self._launcher.launch_on(
            request.offer_id, request.offer_version, request.group
        )
        return api.LaunchOnOfferResponse(placed=placed, revision=self._launcher.revision)

    async def PlaceTasks(self, request: api.PlaceTasksRequest) -> api.PlaceTasksResponse:
        await self._mirror.reach(request.min_revision)
        self._complete(request.groups, "groups")
        placements = await self._launcher.place(request.groups)
        return api.PlaceTasksResponse(groups=placements, revision=self._launcher.revision)

    async def PreviewPlacement(
        self, request: api.PreviewPlacementRequest
    ) -> api.PreviewPlacementResponse:
        await self._mirror.reach(request.min_revision)
        await self._mirror.reach(self._launcher.revision)
        self._complete(request.groups, "groups")
        self._complete([started.group for started in request.started], "started")
        placer = self._launcher.placer(on_room=True)
        return api.PreviewPlacementResponse(
            groups=preview(request, placer, self._pool, self._claims, self._launcher.quotas)
        )

    async def ReserveSlots(self, request: api.ReserveSlotsRequest) -> api.ReserveSlotsResponse:
        await self._mirror.reach(self._launcher.revision)
        group = request.group
        with Problems("group") as problems:
            complete_group(group, self._mirror, problems, needs_ids=False)
        blocker = await self._launcher.reserve(group)
        held = self._claims.held_by(group.app, group.app_uid)
        claims = [held[task.slot] for task in group.tasks if task.slot in held]
        return api.ReserveSlotsResponse(claims=claims, blocker=blocker)

    async def ReleaseClaims(self, request: api.ReleaseClaimsRequest) -> api.ReleaseClaimsResponse:
        with Problems() as problems:
            problems.name("app", request.app)
            problems.require(
                request.app_uid or request.HasField("slot"), "app_uid", "is required without a slot"
            )
        released = [
            claim
            for claim in self._claims.by_id.values()
            if claim.app == request.app
            and request.app_uid in ("", claim.app_uid)
            and (claim.slot == request.slot or not request.HasField("slot"))
            and not claim.HasField("release_time")
        ]
        for claim in released:
            self._claims.release(claim)
            self._env.events.record(
                "reservation.released",
                f"slot {claim.slot} of {claim.app} gave up reservation {claim.id}",
                app=claim.app,
                host=claim.host,
                actor=actor.get(),
            )
        return api.ReleaseClaimsResponse(claims=released)

    async def RestoreClaims(self, request: api.RestoreClaimsRequest) -> api.RestoreClaimsResponse:
        with Problems() as problems:
            problems.name("app", request.app)
            problems.name("app_uid", request.app_uid)
        # One whose grace period is over may be being destroyed at this moment.
        since = self._env.clock() - nanos(self._env.config.offers.reservation_grace)
        for claim in self._claims.restore(request.app, request.app_uid, since):
            self._env.events.record(
                "reservation.restored",
                f"slot {claim.slot} of {claim.app} holds reservation {claim.id} again",
                app=claim.app,
                host=claim.host,
                actor=actor.get(),
            )
        held = self._claims.held_by(request.app, request.app_uid)
        return api.RestoreClaimsResponse(claims=held.values())

    async def ListReservations(
        self, request: api.ListReservationsRequest
    ) -> api.ListReservationsResponse:
        await self._mirror.reach(self._launcher.revision)
        found = {n: status for n in self._cleanup.names() if (status := self._cleanup.status(n))}
        statuses, token = page(found, request, found.__getitem__)
        return api.ListReservationsResponse(reservations=statuses, next_page_token=token)

    async def DestroyReservation(
        self, request: api.DestroyReservationRequest
    ) -> api.DestroyReservationResponse:
        await self._cleanup.destroy_now(request.reservation_id, actor.get())
        return api.DestroyReservationResponse()

    def _complete(self, groups: Sequence[api.TaskGroup], field: str) -> None:
        with Problems() as problems:
            for index, group in enumerate(groups):
                complete_group(group, self._mirror, problems.under(f"{field}[{index}]"))
            check_no_repeats(groups, problems.under(field))

    def _described(self, offer: api.Offer) -> api.HeldOffer:
        expiry = self._pool.expiries.time_of(offer.id)
        return api.HeldOffer(
            offer=offer,
            host=self._mirror.hosts[offer.host],
            expire_time=None if expiry is None else timestamp(expiry),
        )
