"""The next calls for one group: the gap between what its swaps want and what is seen. Pure.

None is made before the state that asks for it is stored. All but a termination are safe to repeat.
"""

from dataclasses import dataclass, field

from changeover import api
from changeover.capacity.hosts import drained_for
from changeover.capacity.planning import mix, protection, sizes, swaps
from changeover.capacity.planning.advice import Advice, advise, must_switch
from changeover.capacity.planning.sizes import Sizes
from changeover.capacity.planning.snapshot import GroupSnapshot, Member
from changeover.specs.predicates import copy_of
from changeover.specs.units import SECOND, nanos, timestamp

Swap = api.Swap

_TO_SHOW = 30 * SECOND


@dataclass
class Plan:
    """The calls to make next for one group."""

    advice: Advice
    # Of the bounce service.
    reopen: list[str] = field(default_factory=list)
    avoid: list[Member] = field(default_factory=list)
    drain: list[Member] = field(default_factory=list)
    # Of the cloud, in this order.
    rebalancing: bool | None = None
    protect_new: bool | None = None
    protect: list[str] = field(default_factory=list)
    shrink: Sizes | None = None
    terminate: list[Swap] = field(default_factory=list)
    unprotect: list[str] = field(default_factory=list)
    restore: mix.Restoration | None = None
    switch: bool = False
    grow: Sizes | None = None
    # Drains of ours on hosts that are on their way out of the cluster.
    lingering: list[str] = field(default_factory=list)

    @property
    def has_calls(self) -> bool:
        return self != Plan(self.advice, lingering=self.lingering)


def plan(seen: GroupSnapshot, launch_failure: str = "") -> Plan:
    group = seen.group
    sizes.follow_owner(seen)
    protection.adopt_inherited(seen)
    _forget_old_terminations(seen)
    is_ours = not (seen.hands_off or group.obstacle)
    advice = advise(seen if is_ours else supposed(seen), launch_failure)
    swaps.review(seen, advice)
    steps = Plan(advice, switch=is_ours and must_switch(seen, advice))

    wanted, current = sizes.wanted_sizes(seen), Sizes(group.desired, group.max_size)
    if wanted.desired > current.desired:
        steps.grow = wanted
    elif wanted != current:
        steps.shrink = wanted
    else:
        steps.terminate = _due_terminations(seen)
    _plan_drains(seen, steps)
    _plan_mix(seen, steps, is_ours)
    _plan_rebalancing(seen, steps, is_ours)
    return steps


def supposed(seen: GroupSnapshot) -> GroupSnapshot:
    """The same, but nothing that is decided from it is kept."""
    return GroupSnapshot(
        seen.config,
        seen.now,
        seen.group,
        seen.view,
        copy_of(seen.state),
        seen.prices,
        spot_enabled=seen.spot_enabled,
    )


def _plan_drains(seen: GroupSnapshot, steps: Plan) -> None:
    for swap in seen.state.swaps:
        member = seen.members[swap.instance_id]
        if not member.host or (member.drain and member.is_operators) or not member.is_alive:
            continue
        if swap.state == Swap.STATE_DRAINING:
            if not member.drain or member.drain.state == api.Drain.STATE_SCHEDULED:
                steps.drain.append(member)
        elif swap.reason == Swap.REASON_HINT and not member.drain:
            steps.avoid.append(member)

    leaving = {swap.instance_id for swap in seen.state.swaps}
    in_group = {instance.id for instance in seen.group.instances}
    in_use = {member.host for member in seen.members.values()}
    for name, drain in seen.view.drains.items():
        instance_id = drained_for(seen.group.name, drain)
        if instance_id is None or instance_id in leaving:
            continue
        host = seen.view.hosts.get(name)
        # Until a dying host is out of reach, it would be given tasks again.
        has_left = host is None or (host.unreachable and instance_id not in in_group)
        is_open = has_left or instance_id in seen.members or name in in_use
        (steps.reopen if is_open else steps.lingering).append(name)


def _due_terminations(seen: GroupSnapshot) -> list[Swap]:
    """A repeat could shrink the group twice, so the last attempt gets time to show."""
    times = seen.state.terminate_times
    due = []
    for swap in seen.state.swaps:
        if swap.state == Swap.STATE_TERMINATING and swap.instance_id not in times:
            times[swap.instance_id].CopyFrom(timestamp(seen.now))
            due.append(swap)
    return due


def _forget_old_terminations(seen: GroupSnapshot) -> None:
    times = seen.state.terminate_times
    for name in [name for name in times if seen.now - nanos(times[name]) >= _TO_SHOW]:
        del times[name]


def _plan_mix(seen: GroupSnapshot, steps: Plan, is_ours: bool) -> None:
    if is_ours:
        mix.remember_owners(seen, steps.advice)
    restore = mix.restoration(seen, steps.advice)
    steps.restore = None if steps.switch else restore  # Each sends the whole policy, as it reads.
    next_share = restore.split if restore else None
    if is_ours:
        next_share = mix.SHARES[steps.advice.market]
    steps.protect, steps.unprotect, steps.protect_new = protection.review(seen, next_share)


def _plan_rebalancing(seen: GroupSnapshot, steps: Plan, is_ours: bool) -> None:
    """Any swap can leave the zones uneven, and the cloud would even them out with no drain."""
    if is_ours and seen.group.rebalances_zones and len(seen.group.zones) > 1:
        seen.state.paused_rebalancing, steps.rebalancing = True, False
    elif seen.hands_off and seen.state.paused_rebalancing and not seen.state.swaps:
        if seen.group.rebalances_zones:
            seen.state.paused_rebalancing = False
        else:
            steps.rebalancing = True
