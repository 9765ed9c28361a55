"""Keeps a group's own sizes apart from what swaps add to them. Pure.

The sizes to ask for are always worked out afresh, as the owner's plus one for each swap. So it
does not matter whether an earlier call took effect, or who took the old instance away.
"""

from typing import NamedTuple

from changeover.capacity.planning import mix
from changeover.capacity.planning.snapshot import GroupSnapshot, PendingEvent
from changeover.internal.v1.capacity_pb2 import OwnSizes
from changeover.specs.units import MINUTE, nanos, timestamp

# For this long, the cloud may still show or apply a size that we have moved on from.
_ECHO = MINUTE


class Sizes(NamedTuple):
    desired: int
    max: int


def follow_owner(seen: GroupSnapshot) -> None:
    """Take a size that cannot be our doing as the one to end at."""
    if not seen.state.HasField("own_sizes"):
        return
    own, group = seen.state.own_sizes, seen.group
    if not own.max <= group.max_size <= own.highest_max:
        own.max = own.highest_max = group.max_size
    is_ours = own.desired <= group.desired <= own.desired + own.most_added
    desired = max(own.desired if is_ours else group.desired, group.min_size)
    if desired != own.desired:
        message = f"was resized during a swap, so it will end at {desired}, not {own.desired}"
        seen.events.append(PendingEvent("spot.resized_by_owner", message))
        own.desired, own.max = desired, max(own.max, desired)
    is_quiet = seen.now - nanos(own.change_time) >= _ECHO
    if is_quiet and group.desired == own.desired + own.added:
        own.most_added = own.added


def forget_if_restored(seen: GroupSnapshot) -> None:
    own, group = seen.state.own_sizes, seen.group
    is_restored = Sizes(group.desired, group.max_size) == Sizes(own.desired, own.max)
    if is_restored and not seen.added and seen.surplus <= mix.margin(seen):
        seen.state.ClearField("own_sizes")


def wanted_sizes(seen: GroupSnapshot) -> Sizes:
    group, state = seen.group, seen.state
    if not state.HasField("own_sizes"):
        if not seen.added:
            return Sizes(group.desired, group.max_size)
        state.own_sizes.CopyFrom(OwnSizes(desired=group.desired, max=group.max_size))
    own = state.own_sizes
    if own.added != seen.added:
        own.added = seen.added
        own.change_time.CopyFrom(timestamp(seen.now))
    wanted = Sizes(own.desired + own.added, max(own.max, own.desired + own.added))
    own.most_added = max(own.most_added, own.added)
    own.highest_max = max(own.highest_max, wanted.max)
    return wanted
