"""When a swap begins, moves on and ends. Pure.

A swap names only the instance to take away. It is not paired with a new one: the old host is
drained once the group has its full size of ready hosts without it, wherever they came from. So
abandoning a swap is only forgetting it. An instance that this leaves over gets a swap of its own.
"""

from collections import Counter

from changeover import api
from changeover.capacity.cloud import SPOT
from changeover.capacity.planning import monitor, sizes
from changeover.capacity.planning.advice import Advice
from changeover.capacity.planning.choices import crowded, least_useful, may_go, misplaced
from changeover.capacity.planning.snapshot import GroupSnapshot, Member, PendingEvent
from changeover.internal.v1.capacity_pb2 import Setback, Warnings
from changeover.specs.markets import market_name
from changeover.specs.text import counted, listed
from changeover.specs.units import MINUTE, SECOND, format_duration, format_time, nanos, timestamp

Swap = api.Swap

_REPRIEVE = 5 * MINUTE  # An instance that outlives its notice by this long is not being reclaimed.


def review(seen: GroupSnapshot, advice: Advice) -> None:
    for name in sorted(seen.state.setbacks.keys() - seen.members.keys()):
        del seen.state.setbacks[name]
    not_ready = monitor.overdue(seen)
    _heed_warnings(seen)
    for swap in list(seen.state.swaps):
        member = seen.members.get(swap.instance_id)
        if member is None:
            _end(seen, swap, "finished", "it is gone")
        elif reason := _why_abandon(seen, advice, swap, member):
            _end(seen, swap, "abandoned", reason)
    sizes.forget_if_restored(seen)
    _shed_surplus(seen, advice)
    if not (seen.hands_off or seen.group.obstacle):
        _replace_not_ready(seen, not_ready)
        _replace_misplaced(seen, advice)
        _even_out_zones(seen, advice)
    for swap in seen.state.swaps:
        _advance(seen, advice, swap, seen.members[swap.instance_id])


# Beginning


def _heed_warnings(seen: GroupSnapshot) -> None:
    under_way = {swap.instance_id: swap for swap in seen.state.swaps}
    for member in () if seen.hands_off else seen.members.values():
        warnings, swap = seen.warnings.get(member.id, Warnings()), under_way.get(member.id)
        if member.instance.market != SPOT:
            continue
        if warnings.HasField("reclaim_time") and not (swap and swap.HasField("reclaim_time")):
            why = f"the cloud takes it back at {format_time(nanos(warnings.reclaim_time))}"
            swap = swap or _begin(seen, member, Swap.REASON_INTERRUPTION, why)
            swap.reason = Swap.REASON_INTERRUPTION
            swap.reclaim_time.CopyFrom(warnings.reclaim_time)
            if swap.state != Swap.STATE_TERMINATING:
                swap.enlarges_group = not seen.group.obstacle
        elif _is_hinted(seen, member) and not (swap or seen.why_it_must_stay(member)):
            swap = _begin(seen, member, Swap.REASON_HINT, "it is likely to be interrupted")
            # One that is at risk from birth would be replaced by another like it, for ever.
            swap.enlarges_group &= seen.age(member) >= nanos(seen.config.swaps.min_age)


def _is_hinted(seen: GroupSnapshot, member: Member) -> bool:
    hint_time = nanos(seen.warnings.get(member.id, Warnings()).hint_time)
    return bool(member.host) and seen.now < hint_time + nanos(seen.config.notices.hint_timeout)


def _shed_surplus(seen: GroupSnapshot, advice: Advice) -> None:
    """Or the cloud would choose whom to scale in, and drain nobody."""
    if not (seen.state.HasField("own_sizes") or seen.state.protected_instances):
        return
    while seen.surplus > 0 and _has_turn(seen) and not seen.group.obstacle:
        member = least_useful(seen, advice)
        if member is None:
            seen.notes.append(f"it has {counted(seen.surplus, 'instance')} too many; none can go")
            return
        _begin(seen, member, Swap.REASON_SURPLUS, "the group has more than it wants")


def _replace_not_ready(seen: GroupSnapshot, overdue: list[Member]) -> None:
    staying = {member.id for member in seen.staying}
    for member in (member for member in overdue if member.id in staying):
        if reason := seen.why_it_must_stay(member):
            seen.notes.append(f"{member.label} is not ready, but stays: {reason}")
        elif _has_rested(seen) and all(s.reason != Swap.REASON_NOT_READY for s in seen.state.swaps):
            since = format_time(nanos(seen.state.not_ready_times[member.id]))
            fault = "unreachable" if member.host else "in no cluster"
            why = f"it has been {fault} since {since}"
            _begin(seen, member, Swap.REASON_NOT_READY, why).enlarges_group = False


def _replace_misplaced(seen: GroupSnapshot, advice: Advice) -> None:
    while wrong := misplaced(seen, advice):
        if not may_go(seen, wrong[0]):
            too_young = f"it is not {format_duration(nanos(seen.config.swaps.min_age))} old yet"
            seen.notes += [
                f"{m.label} stays: {seen.why_it_must_stay(m) or too_young}" for m in wrong
            ]
            return
        if not _may_choose(seen, advice):
            return
        why = f"{counted(len(wrong), 'instance')} should be {market_name(advice.market)}"
        _begin(seen, wrong[0], Swap.REASON_MARKET, why)


def _even_out_zones(seen: GroupSnapshot, advice: Advice) -> None:
    if seen.state.swaps or not advice.replaces:
        return
    if any(not seen.why_it_must_stay(member) for member in misplaced(seen, advice)):
        return  # Their replacements may do it.
    member = next((member for member in crowded(seen) if may_go(seen, member)), None)
    if member and _may_choose(seen, advice):
        why = f"{member.instance.zone} has more than its share of the group"
        _begin(seen, member, Swap.REASON_ZONES, why)


def _may_choose(seen: GroupSnapshot, advice: Advice) -> bool:
    # Unless the group is seen to launch the other kind, like would replace like for ever.
    if seen.group.launching.market != advice.market or not (_has_turn(seen) and _has_rested(seen)):
        return False
    if seen.has_setback:
        setback = seen.state.setback
        seen.notes.append(
            f"no swap until {format_time(nanos(setback.retry_time))}: {setback.reason}"
        )
        return False
    if any(swap.reason != Swap.REASON_MARKET for swap in seen.state.swaps):
        return False
    ready = sum(member.is_ready for member in seen.members.values())
    if ready < seen.size:
        seen.notes.append(_shortfall(seen, ready))
    # Between two swaps the group is seen at its own sizes, which is when they are read again.
    return ready >= seen.size and (seen.added > 0 or not seen.state.HasField("own_sizes"))


def _has_turn(seen: GroupSnapshot) -> bool:
    chosen = (Swap.REASON_MARKET, Swap.REASON_SURPLUS, Swap.REASON_ZONES)
    return sum(s.reason in chosen for s in seen.state.swaps) < seen.config.swaps.max_parallel


def _has_rested(seen: GroupSnapshot) -> bool:
    return seen.now >= nanos(seen.state.swap_end_time) + nanos(seen.config.swaps.gap)


def _begin(seen: GroupSnapshot, member: Member, reason: Swap.Reason.ValueType, why: str) -> Swap:
    is_open = reason == Swap.REASON_MARKET
    message = f"begins a swap{'' if is_open else f' of {member.label}'}: {why}"
    seen.events.append(PendingEvent("spot.swap_started", message, "" if is_open else member.host))
    return seen.state.swaps.add(
        instance_id=member.id,
        host=member.host,
        reason=reason,
        state=Swap.STATE_REPLACING,
        start_time=timestamp(seen.now),
        state_time=timestamp(seen.now),
        enlarges_group=not seen.group.obstacle,
    )


# Going on


def _advance(seen: GroupSnapshot, advice: Advice, swap: Swap, member: Member) -> None:
    if swap.state == Swap.STATE_REPLACING and _may_drain(seen, swap, member):
        if swap.reason == Swap.REASON_MARKET and member.is_ready:
            # Only now is it known which zone the new instance is in.
            choices = misplaced(seen, advice, member)
            member = next((m for m in choices if m.is_ready and may_go(seen, m)), member)
        _enter(seen, swap, Swap.STATE_DRAINING)
        seen.events.append(PendingEvent("spot.giving_up", f"gives up {member.label}", member.host))
    swap.instance_id, swap.host = member.id, member.host
    if not member.is_alive:
        _enter(seen, swap, Swap.STATE_TERMINATING)
    elif swap.state != Swap.STATE_REPLACING:
        wait = _why_not_terminate(swap, member)
        _enter(seen, swap, Swap.STATE_DRAINING if wait else Swap.STATE_TERMINATING)
        seen.notes.append(wait)


def _why_not_terminate(swap: Swap, member: Member) -> str:
    if swap.reason == Swap.REASON_INTERRUPTION:
        if not member.host:  # The mapping may be wrong, so it gets all the time that it has.
            return f"{member.id} matches no host, so nothing is drained before it goes"
    elif member.is_operators:
        return f"an operator has taken over {member.label}; its swap goes on once it is undrained"
    if member.is_empty:
        return ""
    blockers = [blocker.message for blocker in member.drain.blockers] if member.drain else []
    why = member.doubt or next(iter(blockers), "it holds a volume" if member.has_data else "")
    return f"waiting for {member.label} to drain{f': {why}' if why else ''}"


def _may_drain(seen: GroupSnapshot, swap: Swap, member: Member) -> bool:
    if swap.reason in (Swap.REASON_INTERRUPTION, Swap.REASON_NOT_READY):
        return True
    if not swap.enlarges_group:
        return False
    if swap.reason == Swap.REASON_SURPLUS and not member.is_ready:
        return True
    closed = {s.instance_id for s in seen.state.swaps if s.state != Swap.STATE_REPLACING}
    ready = 0
    for other in seen.members.values():
        # A node is often tainted until its network or its drivers are up.
        barriers = sorted(other.barriers - member.barriers)
        if barriers and other.is_ready and _is_newer(other, swap):
            seen.notes.append(f"{other.label} is kept from tasks by {listed(barriers)}")
        elif other.is_ready and other is not member and other.id not in closed:
            ready += 1
    if ready < seen.size:
        seen.notes.append(
            f"{member.label} awaits its replacement: without it {_shortfall(seen, ready)}"
        )
    return ready >= seen.size


def _is_newer(member: Member, swap: Swap) -> bool:
    return member.instance.launch_time >= swap.start_time.seconds * SECOND  # It has no fractions.


def _shortfall(seen: GroupSnapshot, ready: int) -> str:
    joining = [member.label for member in seen.staying if not member.is_ready]
    which = f"; not ready: {listed(joining)}" if joining else ""
    return f"the group has {ready} of {counted(seen.size, 'ready host')}{which}"


def _enter(seen: GroupSnapshot, swap: Swap, state: Swap.State.ValueType) -> None:
    if swap.state != state:
        swap.state = state
        swap.state_time.CopyFrom(timestamp(seen.now))


# Ending


def _why_abandon(seen: GroupSnapshot, advice: Advice, swap: Swap, member: Member) -> str:
    # The call to terminate it may be on its way, so its host must not be opened again.
    if swap.state == Swap.STATE_TERMINATING or not member.is_alive:
        return ""
    if swap.reason == Swap.REASON_INTERRUPTION:
        is_spared = seen.now > nanos(swap.reclaim_time) + _REPRIEVE
        return "the cloud did not take it after all" if is_spared else ""
    if member.is_operators and swap.state == Swap.STATE_REPLACING:
        return "an operator has closed its host"
    if member.has_data:
        return "it holds a volume"
    if seen.hands_off and swap.reason != Swap.REASON_SURPLUS:
        return seen.hands_off
    if member.is_operators:
        return ""  # The replacement stays too, or their drain would have nowhere to go.
    if swap.reason == Swap.REASON_HINT:
        return "" if _is_hinted(seen, member) else "the hint came to nothing"
    if swap.reason == Swap.REASON_NOT_READY and member.is_ready:
        return "it has recovered"
    is_in_place = advice.replaces and member.instance.market == advice.market
    if swap.reason == Swap.REASON_MARKET and is_in_place:
        return advice.reason
    if swap.state == Swap.STATE_REPLACING:
        return _why_no_replacement(seen, advice, swap)
    patience = nanos(seen.config.swaps.drain_timeout)
    if seen.now - nanos(swap.state_time) < patience or member.is_empty:
        return ""
    reason = f"its drain did not finish in {format_duration(patience)}"
    return _set_back(seen, reason, seen.state.setbacks[member.id], seen.state.setback)


def _why_no_replacement(seen: GroupSnapshot, advice: Advice, swap: Swap) -> str:
    if swap.reason == Swap.REASON_SURPLUS and seen.surplus < 0:
        return "the group needs it after all"
    if swap.reason in (Swap.REASON_MARKET, Swap.REASON_ZONES) and not advice.replaces:
        return advice.reason
    if swap.reason == Swap.REASON_MARKET:
        for other in (m for m in misplaced(seen, advice) if _is_newer(m, swap)):
            reason = f"the group launched {other.id}, which is not {market_name(advice.market)}"
            return _set_back(seen, reason, seen.state.setback)
    if swap.reason == Swap.REASON_ZONES:
        in_zone = Counter(member.instance.zone for member in seen.members.values())
        fullest = in_zone[seen.members[swap.instance_id].instance.zone]
        for other in seen.staying:
            if _is_newer(other, swap) and in_zone[other.instance.zone] >= fullest:
                reason = f"the group launched {other.id} in a zone that was not its emptiest"
                return _set_back(seen, reason, seen.state.setback)
    patience = nanos(seen.config.swaps.join_timeout)
    if seen.now - nanos(swap.start_time) < patience:
        return ""
    reason = f"no replacement became a ready host in {format_duration(patience)}"
    return _set_back(seen, reason, seen.state.setback)


def _set_back(seen: GroupSnapshot, reason: str, *setbacks: Setback) -> str:
    retry_time = timestamp(seen.now + nanos(seen.config.advice.cool_down))
    for setback in setbacks:
        setback.CopyFrom(Setback(reason=reason, retry_time=retry_time))
    return reason


def _end(seen: GroupSnapshot, swap: Swap, outcome: str, why: str) -> None:
    message = f"{outcome} the swap of {swap.instance_id}: {why}"
    seen.events.append(PendingEvent(f"spot.swap_{outcome}", message, swap.host, swap.reason))
    seen.state.swap_end_time.CopyFrom(timestamp(seen.now))
    seen.state.swaps.remove(swap)
