"""Checks what is asked of a run, fills in its defaults, and picks its hosts."""

from collections.abc import Mapping

from changeover import api
from changeover.runtime.errors import not_found
from changeover.specs.policies import complete_policy
from changeover.specs.predicates import attribute_of, copy_of
from changeover.specs.tasks import default
from changeover.specs.units import MINUTE, SECOND, format_duration, nanos
from changeover.specs.validation import Problems, invalid
from changeover.specs.windows import check_windows, next_span


def completed(given: api.RunSpec, name_if_none: str, now: int) -> api.RunSpec:
    spec = copy_of(given)
    spec.name = spec.name or name_if_none
    spec.max_failures = spec.max_failures or 1
    if spec.WhichOneof("limit") is None:
        spec.max_parallel = 1
    default(spec, "host_time", 10 * MINUTE)
    default(spec, "drain_patience", 10 * MINUTE)
    default(spec, "return_timeout", 15 * MINUTE)
    with Problems() as problems:
        problems.name("name", spec.name)
        ways = sum(map(bool, (spec.hosts, spec.attributes, spec.all_hosts)))
        problems.require(ways == 1, "hosts", "pick them in one way: by name, by attribute, or all")
        if spec.HasField("max_parallel"):
            problems.between("max_parallel", spec.max_parallel, 1, 10**6)
        else:
            problems.between("max_parallel_percentage", spec.max_parallel_percentage, 0.001, 100)
        problems.between("max_failures", spec.max_failures, 1, 10**6)
        problems.text("one_at_a_time", spec.one_at_a_time, 512)
        problems.text("reason", spec.reason, 512)
        for field in ("host_time", "drain_patience", "return_timeout"):
            problems.duration(field, getattr(spec, field), least=SECOND)
        problems.duration("settle", spec.settle)
        check_windows(spec.windows, problems)
        if spec.HasField("fallback_policy"):
            complete_policy(spec.fallback_policy, None, problems.under("fallback_policy"))
    if spec.windows and next_span(spec.windows, now, nanos(spec.host_time)) is None:
        needed = format_duration(nanos(spec.host_time))
        raise invalid(
            "windows", f"none lasts the {needed} that a host is expected to take (host_time)"
        )
    return spec


def add_terms(drain: api.Drain, spec: api.RunSpec) -> None:
    """What the run allows to be done to other people's workloads."""
    drain.evict_protected |= spec.evict_protected
    if spec.HasField("fallback_policy"):
        drain.fallback_policy.CopyFrom(spec.fallback_policy)


def hosts_for(spec: api.RunSpec, known: Mapping[str, api.Host]) -> list[api.RunHost]:
    """In the order of their turns."""
    for name in spec.hosts:
        if name not in known:
            raise not_found("host", name, known)
    wanted = spec.attributes.items()
    hosts = [known[name] for name in dict.fromkeys(spec.hosts) or sorted(known)]
    hosts = [host for host in hosts if all(attribute_of(host, k) == v for k, v in wanted)]
    if not hosts:
        raise invalid("attributes" if wanted else "all_hosts", "no host matches")
    zones = {host.name: attribute_of(host, spec.one_at_a_time) for host in hosts}
    if spec.one_at_a_time and (lacking := [name for name, zone in zones.items() if not zone]):
        raise invalid("one_at_a_time", f"{lacking[0]} has no attribute {spec.one_at_a_time!r}")
    return [
        api.RunHost(
            run=spec.name,
            host=host.name,
            state=api.RunHost.STATE_PENDING,
            position=position,
            cluster=host.cluster,
            zone=zones[host.name],
        )
        for position, host in enumerate(sorted(hosts, key=lambda host: zones[host.name]))
    ]
