"""Which instances should go, and in what order. Pure."""

from collections import Counter

from changeover.capacity.cloud import ON_DEMAND, SPOT
from changeover.capacity.planning import mix
from changeover.capacity.planning.advice import Advice
from changeover.capacity.planning.snapshot import GroupSnapshot, Member
from changeover.specs.units import nanos


def misplaced(seen: GroupSnapshot, advice: Advice, *also: Member) -> list[Member]:
    """Instances of the wrong market that no swap has taken up, the next to go first."""
    members = [*also, *seen.staying]
    other = ON_DEMAND if advice.market == SPOT else SPOT
    wrong = [m for m in members if advice.replaces and m.instance.market == other]
    # The group launches into its emptiest zone. So taking from the zone that most lacks the new
    # kind sends the next launch there, and the zones are even when the last one has gone.
    everyone = Counter(m.instance.zone for m in members)
    done = Counter(m.instance.zone for m in members if m.instance.market == advice.market)
    wrong.sort(
        key=lambda m: (not may_go(seen, m), done[m.instance.zone], -everyone[m.instance.zone])
    )
    kept = seen.group.launching.on_demand_base if advice.market == SPOT else 0
    return wrong[: max(len(wrong) - kept, 0)]


def crowded(seen: GroupSnapshot) -> list[Member]:
    """Those of the fullest zone, if the cloud would even out the zones had we not stopped it."""
    in_zone = Counter(dict.fromkeys(seen.group.zones, 0))
    in_zone.update(member.instance.zone for member in seen.staying)
    if not seen.state.paused_rebalancing or not in_zone:
        return []
    [(fullest, most)] = in_zone.most_common(1)
    if most - min(in_zone.values()) <= 1:
        return []
    return [m for m in seen.staying if m.instance.zone == fullest and not mix.is_base(seen, m)]


def least_useful(seen: GroupSnapshot, advice: Advice) -> Member | None:
    is_converting = not (seen.hands_off or seen.has_setback)
    wrong = {member.id for member in misplaced(seen, advice)} if is_converting else set()
    free = [m for m in seen.staying if not seen.why_it_must_stay(m)]
    free = [m for m in free if _never_joined(seen, m) or not _would_be_launched_again(seen, m)]
    return min(free, key=lambda m: (m.id not in wrong, m.is_ready, seen.age(m)), default=None)


def _never_joined(seen: GroupSnapshot, member: Member) -> bool:
    return not member.is_ready and seen.age(member) >= nanos(seen.config.swaps.join_timeout)


def _would_be_launched_again(seen: GroupSnapshot, member: Member) -> bool:
    if seen.surplus <= mix.margin(seen):
        return mix.is_needed(seen, member)
    return mix.is_base(seen, member)


def may_go(seen: GroupSnapshot, member: Member) -> bool:
    is_of_age = seen.age(member) >= nanos(seen.config.swaps.min_age)
    return is_of_age and not seen.why_it_must_stay(member)
