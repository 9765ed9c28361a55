"""Protection from scale-in, so that the cloud never picks a host to terminate. Pure.

Every instance has it while a swap has changed the group's size, and while its mix is off. New ones
then have it from their launch, since they may be given tasks before the next look.
"""

from typing import NamedTuple

from changeover.capacity.cloud import Life
from changeover.capacity.planning import mix
from changeover.capacity.planning.snapshot import GroupSnapshot
from changeover.specs.text import listed


class Changes(NamedTuple):
    """What to ask of the cloud."""

    protect: list[str]
    unprotect: list[str]
    protect_new: bool | None


def adopt_inherited(seen: GroupSnapshot) -> None:
    """Protection that instances were launched with, at our asking, is ours to lift."""
    state = seen.state
    if state.HasField("protects_new"):
        inherited = _protected(seen).difference(state.protects_new.owners_instances)
        state.protected_instances[:] = sorted(inherited.union(state.protected_instances))


def review(seen: GroupSnapshot, next_share: int | None) -> Changes:
    """`next_share` is the on-demand percentage that we mean the group to have, if we set one."""
    state, ours = seen.state, set(seen.state.protected_instances)
    running = [m.instance for m in seen.members.values() if m.instance.life == Life.RUNNING]
    is_off, is_our_doing = mix.is_off(seen, next_share), next_share is not None
    still_protected = [each for each in running if each.is_protected and each.id in ours]
    wanted = []
    if state.HasField("own_sizes") or (is_off and is_our_doing):
        wanted = running
    elif is_off and still_protected:
        wanted = still_protected
        seen.notes.append(
            f"{listed([each.id for each in wanted])} stay protected from scale-in until you "
            "lift that, since the cloud would replace them with no drain"
        )
    protect_new = None
    if not (is_off and (is_our_doing or still_protected)):
        protect_new = _stop_protecting_new(seen)
    elif is_our_doing and not seen.group.protects_all:
        state.protects_new.SetInParent()
        state.protects_new.owners_instances[:] = sorted(_protected(seen) - ours)
        protect_new = True

    names = {instance.id for instance in wanted}
    protect = [instance.id for instance in wanted if not instance.is_protected]
    unprotect = [instance.id for instance in still_protected if instance.id not in names]
    # One that the cloud has briefly lost sight of is still ours to unprotect.
    unclear = {m.id for m in seen.members.values() if m.instance.life == Life.PENDING}
    state.protected_instances[:] = sorted((ours & (names | unclear)).union(protect, unprotect))
    return Changes(protect, unprotect, protect_new)


def _stop_protecting_new(seen: GroupSnapshot) -> bool | None:
    if seen.state.HasField("protects_new") and seen.group.protects_all:
        return False
    seen.state.ClearField("protects_new")
    return None


def _protected(seen: GroupSnapshot) -> set[str]:
    return {member.id for member in seen.members.values() if member.instance.is_protected}
