"""Checks requests about hosts, and turns them into the drains that they ask for."""

from collections.abc import Container, Sequence

from changeover import api
from changeover.runtime.errors import not_found
from changeover.runtime.mirror import ClusterMirror
from changeover.specs.policies import complete_policy
from changeover.specs.units import nanos, timestamp
from changeover.specs.validation import Problems, invalid

_LONGEST_TEXT = 1024
_MOST_LABELS = 16


def asked_schedule(request: api.ScheduleHostsRequest, batch: str, actor: str) -> api.Drain:
    with Problems() as problems:
        drain = _common(request, api.Drain.STATE_SCHEDULED, batch, actor, problems)
        problems.time("start_time", request.start_time)
    if request.HasField("start_time"):
        drain.start_time.CopyFrom(request.start_time)
    return drain


def asked_drain(request: api.DrainHostsRequest, batch: str, actor: str, now: int) -> api.Drain:
    with Problems() as problems:
        drain = _common(request, api.Drain.STATE_QUEUED, batch, actor, problems)
        drain.evict_protected = request.evict_protected
        problems.duration("deadline", request.deadline)
        if request.HasField("fallback_policy"):
            drain.fallback_policy.CopyFrom(request.fallback_policy)
            complete_policy(drain.fallback_policy, None, problems.under("fallback_policy"))
    if request.HasField("deadline"):
        drain.deadline_time.CopyFrom(timestamp(now + nanos(request.deadline)))
    return drain


async def known_hosts(
    hosts: Sequence[str], mirror: ClusterMirror, drained: Container[str]
) -> list[str]:
    """Without repeats. A host that has left the cluster is still known by its drain."""
    if not hosts:
        raise invalid("hosts", "must name at least one host")
    await mirror.reach()
    for host in hosts:
        if host not in mirror.hosts and host not in drained:
            raise not_found("host", host, mirror.hosts)
    return list(dict.fromkeys(hosts))


def _common(
    request: api.ScheduleHostsRequest | api.DrainHostsRequest,
    state: api.Drain.State.ValueType,
    batch: str,
    actor: str,
    problems: Problems,
) -> api.Drain:
    problems.between("max_parallel", request.max_parallel, 0, 10**6)
    problems.text("reason", request.reason, _LONGEST_TEXT)
    drain = api.Drain(
        state=state,
        batch=batch,
        max_parallel=request.max_parallel,
        reason=request.reason,
        actor=actor,
    )
    if request.HasField("owner"):
        drain.owner.CopyFrom(request.owner)
        problems.name("owner.name", request.owner.name)
        labels = request.owner.labels
        problems.require(
            len(labels) <= _MOST_LABELS, "owner.labels", f"must be at most {_MOST_LABELS}"
        )
        for key, value in sorted(labels.items())[:_MOST_LABELS]:
            problems.name("owner.labels", key)
            problems.text(f"owner.labels[{key}]", value, _LONGEST_TEXT)
    return drain
