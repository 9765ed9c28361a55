"""Finds instances that never joined a cluster, or have stayed out of reach. Pure."""

from changeover.capacity.planning.snapshot import GroupSnapshot, Member
from changeover.specs.units import exact, nanos, timestamp


def overdue(seen: GroupSnapshot) -> list[Member]:
    """Those to replace, oldest first. One good look, or one doubtful one, forgives an instance."""
    config, times = seen.config.monitor, seen.state.not_ready_times
    judged = [m for m in seen.members.values() if m.is_alive and not (m.doubt or m.is_operators)]
    failing = {m.id: m for m in judged if not m.is_ready} if config.enabled else {}
    for name in sorted(times.keys() - failing.keys()):
        del times[name]
    for name in sorted(failing.keys() - times.keys()):
        times[name].CopyFrom(timestamp(seen.now))
    due = [
        member
        for member in failing.values()
        if seen.age(member) >= nanos(config.min_age)
        and seen.now - nanos(times[member.id]) >= nanos(config.not_ready_for)
    ]
    # So many at once is more likely a fault of the cluster, the network or the mapping.
    is_widespread = 100 * len(failing) > exact(config.brake_percentage) * len(judged)
    if due and (is_widespread or len(failing) == len(judged)):
        seen.notes.append(
            f"the monitor replaces nothing while {len(failing)} of {len(judged)} instances are "
            "not ready; check the cluster, and how instances map to hosts"
        )
        return []
    return due
