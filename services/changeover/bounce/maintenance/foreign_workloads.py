"""On a shared host, a drain also waits for the engine to evict other people's workloads."""

from collections.abc import Iterable

from changeover import api
from changeover.runtime.mirror import ClusterMirror
from changeover.specs.text import counted, listed


def is_shared(name: str, mirror: ClusterMirror) -> bool:
    host = mirror.hosts.get(name)
    cluster = mirror.clusters.get(host.cluster) if host else None
    return cluster is not None and cluster.features.evacuations


def waiting_for_others(name: str, mirror: ClusterMirror) -> list[api.Blocker]:
    """None is ever stuck or forced: those budgets are not ours to judge, or to override."""
    if not is_shared(name, mirror):
        return []
    host = mirror.hosts[name]
    evacuation, messages = host.evacuation, []
    if not host.HasField("evacuation"):
        messages.append(f"waiting for cluster {host.cluster} to close {name} to other workloads")
    if evacuation.refusal:
        messages.append(f"{name} could not be closed to other workloads: {evacuation.refusal}")
    if evacuation.remaining:
        names = listed([workload.name for workload in evacuation.workloads])
        left = counted(evacuation.remaining, "other workload")
        messages.append(f"waiting for {left} to leave {name}" + (f": {names}" if names else ""))
    blockers = [api.Blocker(kind=api.Blocker.KIND_OTHER_WORKLOADS, message=m) for m in messages]
    blockers += _refusals(evacuation.workloads)
    disconnection = mirror.disconnection(host.cluster) if blockers else None
    return [disconnection, *blockers] if disconnection else blockers


def add_evictions(preview: api.PreviewEvictionsResponse, forecast: api.Forecast) -> None:
    forecast.evictions.extend(preview.workloads)
    if refusals := _refusals(preview.workloads):
        forecast.blockers.extend(refusals)
        forecast.finishes = False
    if any(not workload.refusal for workload in preview.workloads):
        forecast.caveats.append(
            "each eviction was tried alone; those that share a disruption budget wait for one "
            "another's replacements, whose room and start times were not checked"
        )
    if preview.unchecked_hosts:
        forecast.caveats.append(
            f"other workloads on {listed(preview.unchecked_hosts)} are evicted too. Their "
            "disruption budgets were not all checked, and can hold the drain for good"
        )


def _refusals(workloads: Iterable[api.Workload]) -> list[api.Blocker]:
    messages = (f"{each.name} is not evicted: {each.refusal}" for each in workloads if each.refusal)
    return [api.Blocker(kind=api.Blocker.KIND_OTHER_WORKLOADS, message=m) for m in messages]
