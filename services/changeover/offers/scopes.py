"""Which apps each call is about, for tokens that are limited to some. Other calls are refused."""

from changeover import api
from changeover.offers.claims import Claims
from changeover.runtime.auth.scopes import Rules, about, harmless, secrets_named_by
from changeover.runtime.mirror import ClusterMirror


def scope_rules(mirror: ClusterMirror, claims: Claims) -> Rules:
    def names_in(group: api.TaskGroup) -> list[str]:
        known = filter(None, (mirror.tasks.get(task.id) for task in group.tasks))
        return [group.app, *(task.app for task in known), *secrets_named_by(group.spec)]

    async def of_group(request: api.LaunchOnOfferRequest | api.ReserveSlotsRequest) -> list[str]:
        return names_in(request.group)

    async def of_groups(request: api.PlaceTasksRequest) -> list[str]:
        return [name for group in request.groups for name in names_in(group)]

    async def of_reservation(request: api.DestroyReservationRequest) -> list[str]:
        """An orphan is no app's."""
        claim = claims.by_id.get(request.reservation_id)
        return [claim.app if claim else ""]

    return {
        "PlaceTasks": of_groups,
        "LaunchOnOffer": of_group,
        "ReserveSlots": of_group,
        "DestroyReservation": of_reservation,
        **about("group.app", "BanOffer"),
        **about("app", "ReleaseClaims", "RestoreClaims"),
        **harmless("ListOffers", "GetOffer", "RequestOffers", "PreviewPlacement"),
        **harmless("ListReservations"),
    }
