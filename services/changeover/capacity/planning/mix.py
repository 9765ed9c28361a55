"""The mix of markets in a group that converts itself, and its owner's settings for that. Pure.

While the instances are not as its policy says, the cloud replaces them with no drain. It may
launch first, beyond the desired size, and then terminate whichever is not protected.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from changeover.capacity.cloud import ON_DEMAND, SPOT, Market
from changeover.capacity.planning.advice import Advice
from changeover.capacity.planning.snapshot import GroupSnapshot, Member

SHARES = {SPOT: 0, ON_DEMAND: 100}  # The percentage on demand, above the base.


class Restoration(NamedTuple):
    """The owner's settings to put back. None leaves one alone, and a price of 0 lifts it."""

    split: int | None
    max_price: float | None


def is_off(seen: GroupSnapshot, next_share: int | None) -> bool:
    """The cloud would take an instance away: now, or once the group has been given that share."""
    if not seen.group.launching.converts_itself:
        return False
    if seen.surplus > 0 and seen.state.protected_instances:
        return True
    counts = _by_market(member for member in seen.members.values() if member.is_alive)
    shares = {_share_of(seen), next_share}
    size = counts[ON_DEMAND] + counts[SPOT]
    return any(
        counts[ON_DEMAND] != _on_demand_of(seen, size, share)
        for share in shares
        if share is not None
    )


def is_needed(seen: GroupSnapshot, member: Member) -> bool:
    """Without it, the policy would lack an instance of its market."""
    on_demand = _on_demand_of(seen, seen.size, _share_of(seen))
    wanted, market = {ON_DEMAND: on_demand, SPOT: seen.size - on_demand}, member.instance.market
    return market not in wanted or _by_market(seen.staying)[market] <= wanted[market]


def is_base(seen: GroupSnapshot, member: Member) -> bool:
    """It makes up the on-demand base, and a swap would bring a spot instance in its place."""
    launching = seen.group.launching
    if member.instance.market != ON_DEMAND or launching.market == ON_DEMAND:
        return False
    return _by_market(seen.staying)[ON_DEMAND] <= min(launching.on_demand_base, seen.size)


def margin(seen: GroupSnapshot) -> int:
    """How many instances too many may be the cloud's own doing."""
    return math.ceil(seen.size / 10) if seen.group.launching.converts_itself else 0


def remember_owners(seen: GroupSnapshot, advice: Advice) -> None:
    """Before a switch. A setting that we would never have made is the owner's latest."""
    launching, own = seen.group.launching, seen.state.own_mix
    if not launching.converts_itself:
        seen.state.ClearField("own_mix")
        return
    if launching.split is not None:
        own.split = launching.split
    price = launching.max_price or 0
    if price not in own.our_max_prices and (own.our_max_prices or advice.max_price is not None):
        own.max_price = price
    if advice.max_price and advice.max_price not in (own.max_price, *own.our_max_prices):
        own.our_max_prices.append(advice.max_price)


def restoration(seen: GroupSnapshot, advice: Advice) -> Restoration | None:
    """Their price is due once ours is not needed, and their split once the group is removed."""
    launching, own = seen.group.launching, seen.state.own_mix
    if not seen.state.HasField("own_mix") or seen.group.obstacle:
        return None
    split, price = None, None
    if not seen.is_managed and own.split:
        if launching.converts_itself and launching.split is None:
            split = own.split
        else:
            own.ClearField("split")
    if not seen.is_managed or (advice.max_price is None and not seen.hands_off):
        if launching.converts_itself and launching.max_price in own.our_max_prices:
            price = own.max_price
        else:
            own.ClearField("our_max_prices")
    if not (own.split or own.our_max_prices):
        seen.state.ClearField("own_mix")
    return None if split is None and price is None else Restoration(split, price)


def _share_of(seen: GroupSnapshot) -> int:
    launching = seen.group.launching
    return SHARES.get(launching.market, launching.split or 0)


def _on_demand_of(seen: GroupSnapshot, size: int, share: int) -> int:
    base = min(seen.group.launching.on_demand_base, size)
    return base + math.ceil((size - base) * share / 100)


def _by_market(members: Iterable[Member]) -> Counter[Market]:
    return Counter(member.instance.market for member in members)
