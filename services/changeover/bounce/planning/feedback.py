"""What an app's latest steps have met. With the snapshot, it is all that a plan is made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from changeover import api


class RoomQuestion(NamedTuple):
    """Where tasks of the wanted version would land in these slots, if these tasks had ended."""

    slots: tuple[int, ...]
    ended: tuple[str, ...]


@dataclass(frozen=True)
class Feedback:
    """The answers of the offer service, the gate and the balancer: real ones, or a preview's."""

    placement: api.Blocker | None = None  # Why some tasks were not placed.
    landings: Mapping[RoomQuestion, api.GroupPlacement] = field(default_factory=dict)
    refusals: Sequence[api.Blocker] = ()  # From the gate.
    is_braked: bool = False  # The gate's brake on mass failure has spared failing tasks.
    traffic: Sequence[api.Blocker] = ()  # From the balancer.
    room_is_coming: bool = False  # Other apps are about to give up the room that it needs.
    is_overtaken: bool = False  # The cluster has changed since, so another attempt follows.

    def with_placement(self, placement: api.Blocker | None) -> Self:
        return self if placement is self.placement else replace(self, placement=placement)

    def with_refusals(self, refusals: Sequence[api.Blocker]) -> Self:
        kinds = {blocker.kind for blocker in refusals}
        # The one task that is given up in spite of the brake may be waiting out the rate limit.
        stays_braked = self.is_braked and api.Blocker.KIND_RATE_LIMIT in kinds
        is_braked = stays_braked or api.Blocker.KIND_MASS_FAILURE in kinds
        return replace(self, refusals=tuple(refusals), is_braked=is_braked)


def is_crowded(placement: api.Blocker | None) -> bool:
    return placement is not None and placement.kind == api.Blocker.KIND_NO_ROOM
