"""Which market a group should be in. Pure."""

from fractions import Fraction
from typing import NamedTuple

from changeover import api
from changeover.capacity.cloud import ON_DEMAND, SPOT, Market
from changeover.capacity.planning.snapshot import GroupSnapshot, PendingEvent
from changeover.specs.text import counted
from changeover.specs.units import exact, format_duration, format_time, nanos, timestamp


class Advice(NamedTuple):
    """The market for a group, and why."""

    market: Market
    reason: str
    # Running instances of the other market should go. Otherwise it is only for new ones.
    replaces: bool = True
    max_price: float | None = None


class _Pool(NamedTuple):
    share: Fraction  # Of the on-demand price, in percent.
    spot: float
    on_demand: float
    name: str


def advise(seen: GroupSnapshot, launch_failure: str = "") -> Advice:
    state = seen.state
    if not seen.spot_enabled:
        state.ClearField("short_time")
        return Advice(ON_DEMAND, "spot is switched off")
    by_price = _by_price(seen)
    if by_price.replaces:
        if by_price.market == ON_DEMAND and state.cheaper == SPOT:
            _fall_back(seen, by_price.reason)
        state.cheaper = by_price.market
    _follow_shortage(seen, launch_failure)
    if by_price.market == SPOT and is_cooling_down(seen):
        until = format_time(nanos(state.cool_down_end_time))
        reason = f"cooling down until {until}, since {state.fallback_reason}"
        return Advice(ON_DEMAND, reason, replaces=False)
    return by_price


def is_cooling_down(seen: GroupSnapshot) -> bool:
    return nanos(seen.state.cool_down_end_time) > seen.now


def must_switch(seen: GroupSnapshot, advice: Advice) -> bool:
    launching = seen.group.launching
    is_repriced = advice.max_price not in (None, launching.max_price)
    return launching.market != advice.market or is_repriced or launching.is_outdated


def _by_price(seen: GroupSnapshot) -> Advice:
    config, launching = seen.config.advice, seen.group.launching
    if not launching.types:
        return Advice(ON_DEMAND, "its instance types are not known", replaces=False)
    priced = {name: _pools_of(seen, name) for name in launching.types}
    running = [member.instance for member in seen.members.values()]
    in_use = {(each.type, each.zone) for each in running if each.market == SPOT}
    types_in_use = {name for name, _ in in_use}
    for name, by_zone in priced.items():
        if not by_zone and (name in types_in_use or not any(priced.values())):
            # Nothing says that the spot hosts are dear, so they are not disturbed.
            has_on_demand = seen.prices.get(name, api.InstancePrice()).on_demand
            missing = "spot" if has_on_demand else "on-demand"
            return Advice(ON_DEMAND, f"there is no current {missing} price for {name}", False)
    # The cloud picks among a zone's pools, so one that is dear and unused costs nothing.
    pools = [priced[name][zone] for name, zone in in_use if zone in priced.get(name, {})]
    for zone in seen.group.zones:
        if choices := [by_zone[zone] for by_zone in priced.values() if zone in by_zone]:
            pools.append(min(choices))

    max_price = config.max_price if config.HasField("max_price") else None
    if max_price is None and launching.needs_max_price:
        max_price = max(pool.on_demand for pool in pools)
    highest = max(pools, key=lambda pool: (pool.spot, pool.name))
    if max_price is not None and highest.spot > max_price:
        reason = f"{highest.name} costs ${highest.spot:g}, above the most to pay, ${max_price:g}"
        return Advice(ON_DEMAND, reason)

    limit = exact(config.threshold_percentage)
    if (seen.state.cheaper or launching.market) == SPOT:
        limit += exact(config.hysteresis_percentage)
    dearest = max(pools)
    facts = f"{dearest.name} costs ${dearest.spot:g}, {float(dearest.share):.0f}% of on-demand"
    if dearest.share > limit:
        return Advice(ON_DEMAND, f"{facts}, above the limit of {float(limit):g}%")
    return Advice(SPOT, f"{facts}, within the limit of {float(limit):g}%", max_price=max_price)


def _pools_of(seen: GroupSnapshot, name: str) -> dict[str, _Pool]:
    """Those of one instance type that have prices, by zone."""
    price, pools = seen.prices.get(name, api.InstancePrice()), {}
    for zone in seen.group.zones:
        if price.on_demand and zone in price.spot:
            share = 100 * exact(price.spot[zone]) / exact(price.on_demand)
            pools[zone] = _Pool(share, price.spot[zone], price.on_demand, f"{name} in {zone}")
    return pools


def _follow_shortage(seen: GroupSnapshot, launch_failure: str) -> None:
    state, missing = seen.state, seen.group.desired - len(seen.members)
    if missing <= 0 or seen.group.launching.market == ON_DEMAND or is_cooling_down(seen):
        state.ClearField("short_time")
        return
    # A large group that is still being filled is not short.
    launches = [member.instance.launch_time for member in seen.members.values()]
    since = max([nanos(state.short_time) or seen.now, *launches])
    state.short_time.CopyFrom(timestamp(min(since, seen.now)))
    patience = nanos(seen.config.advice.shortage_after)
    if seen.now - since >= patience:
        state.ClearField("short_time")
        lack = (
            f"{counted(missing, 'spot instance')} could not be had in {format_duration(patience)}"
        )
        _fall_back(seen, f"{lack}: {launch_failure}" if launch_failure else lack)


def _fall_back(seen: GroupSnapshot, reason: str) -> None:
    until = seen.now + nanos(seen.config.advice.cool_down)
    seen.state.cool_down_end_time.CopyFrom(timestamp(until))
    seen.state.fallback_reason = reason
    message = f"falls back to on-demand until {format_time(until)} at the earliest: {reason}"
    seen.events.append(PendingEvent("spot.fell_back", message))
