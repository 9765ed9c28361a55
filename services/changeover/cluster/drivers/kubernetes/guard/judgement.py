"""How a workload can be moved, and its floor. Pure: the guard and `guard check` both ask here."""

import hashlib
from functools import lru_cache

from changeover import api
from changeover.appfiles.native import read_policy
from changeover.cluster.drivers.kubernetes.guard.namespace import Allowance, Namespace
from changeover.cluster.drivers.kubernetes.guard.objects import (
    GUARD_KEY,
    NODE_LABEL,
    SLA_KEY,
    STATEFUL_SET,
    AffinityTerm,
    Workload,
)
from changeover.specs.policies import has_rule, policy_floor
from changeover.specs.tasks import MAX_INSTANCES
from changeover.specs.text import listed
from changeover.specs.units import SECOND, duration
from changeover.yamlfiles.documents import FileError, parse_documents

Method = api.GuardedWorkload

_LONGEST_APP = 128
_LONGEST_POLICY = 4096  # It is parsed on the event loop, and anyone with a namespace can write it.


def judge(workload: Workload, namespace: Namespace, no_room: str = "") -> api.GuardedWorkload:
    """`no_room` is for the live guard: why a replacement that was tried could not run."""
    obstacle = _obstacle_to_a_second_copy(workload, namespace)
    judged = api.GuardedWorkload(
        app=app_name(workload.metadata.namespace, workload.metadata.name),
        kind=workload.kind,
        size=min(workload.size, MAX_INSTANCES),
        method=Method.METHOD_GATE_ONLY if obstacle else Method.METHOD_REPLACE_FIRST,
        no_surge_reason=obstacle or no_room,
    )
    allowances = namespace.allowances(workload)
    _set_policy(judged, workload)
    _set_floor(judged, allowances)
    judged.eviction_refusal = _eviction_refusal(allowances, can_surge=not judged.no_surge_reason)
    return judged


def app_name(*parts: str) -> str:
    name = ".".join(parts)
    if len(name) <= _LONGEST_APP:
        return name
    return f"{name[: _LONGEST_APP - 11]}-{hashlib.sha256(name.encode()).hexdigest()[:10]}"


def terms_against_itself(workload: Workload) -> list[AffinityTerm]:
    """The required anti-affinity that keeps its pods apart from one another."""
    terms = workload.spec.template.spec.affinity.pod_anti_affinity.required
    return [t for t in terms if t.label_selector and t.label_selector.selects(workload.pod_labels)]


def single_writer_claims(workload: Workload, namespace: Namespace) -> list[str]:
    """A claim that cannot be found is taken for one, as most are."""
    known = namespace.claims
    return [n for n in workload.claim_names if n not in known or not known[n].is_shareable]


def pinned_node(workload: Workload) -> str:
    pod = workload.spec.template.spec
    return pod.node_name or pod.node_selector.get(NODE_LABEL, "")


def _obstacle_to_a_second_copy(workload: Workload, namespace: Namespace) -> str:
    if workload.kind == STATEFUL_SET:
        return "a StatefulSet never runs two copies of a pod"
    if workload.is_recreated:
        return "its strategy is Recreate, which asks that an old pod never overlap a new one"
    if claims := single_writer_claims(workload, namespace):
        return f"its claim {claims[0]} takes a single writer"
    if node := pinned_node(workload):
        return f"it is pinned to the node {node}"
    # A drained node takes no replacement anyway, so keeping pods on separate nodes costs nothing.
    # But replicas that are kept in separate zones seldom leave a zone to spare.
    for term in terms_against_itself(workload):
        if term.topology_key != NODE_LABEL and workload.size > 1:
            return f"its required anti-affinity allows one pod in each {term.topology_key}"
    return ""


def _set_policy(judged: api.GuardedWorkload, workload: Workload) -> None:
    annotations = workload.metadata.annotations
    if annotations.guard not in (None, "enabled", "disabled"):
        mistake = f"the annotation {GUARD_KEY} must be `disabled`, not {annotations.guard[:50]!r}"
        judged.warnings.append(f"{mistake}, so it is ignored")
    if annotations.sla is not None:
        match _parsed_policy(annotations.sla):
            case str(mistake):
                judged.warnings.append(
                    f"the annotation {SLA_KEY} is wrong, so the default policy applies: {mistake}"
                )
            case policy:
                judged.policy.CopyFrom(policy)
    if judged.policy.count > judged.size:  # An autoscaler may scale it below its count at any time.
        judged.policy.count = judged.size
    if workload.spec.min_ready_seconds and not judged.policy.HasField("min_uptime"):
        seconds = min(workload.spec.min_ready_seconds, 10**8)
        judged.policy.min_uptime.CopyFrom(duration(seconds * SECOND))


@lru_cache(4096)
def _parsed_policy(text: str) -> api.SlaPolicy | str:
    """Or what is wrong with it."""
    if len(text) > _LONGEST_POLICY:
        return f"it is longer than {_LONGEST_POLICY} characters"
    try:
        documents = parse_documents(text.encode(), SLA_KEY)
        if len(documents) != 1:
            return "expected one mapping, such as {percentage: 90}"
        return read_policy(documents[0])
    except FileError as error:
        return "; ".join(what for _, what in error.problems)[:500]


def _set_floor(judged: api.GuardedWorkload, allowances: list[Allowance]) -> None:
    # Where nothing can surge, a floor of the whole size would stop even its own rollouts. A budget
    # that asks for that still refuses evictions by itself.
    highest = max(judged.size - 1, 0) if judged.no_surge_reason else judged.size
    if allowances:
        strictest = min(allowances, key=lambda each: each.disruptions or 0)
        judged.floor = max(min(judged.size - (strictest.disruptions or 0), highest), 0)
        judged.floor_source = f"the PodDisruptionBudget {strictest.budget}"
    elif not has_rule(judged.policy):
        judged.floor = highest
        judged.floor_source = "its size, less one" if judged.no_surge_reason else "its size"
    if has_rule(judged.policy) and policy_floor(judged.policy, judged.size).tasks >= judged.floor:
        judged.floor_source = "its annotation"


def _eviction_refusal(allowances: list[Allowance], can_surge: bool) -> str:
    if len(allowances) > 1:
        names = listed([each.budget for each in allowances])
        return f"Kubernetes evicts no pod that is under several PodDisruptionBudgets ({names})"
    for budget, disruptions in allowances:
        if disruptions is None:
            return f"the PodDisruptionBudget {budget} sets no limit, and so allows no eviction"
        if disruptions + can_surge <= 0:
            even = "even with a replacement running" if can_surge else "and nothing can surge"
            return f"the PodDisruptionBudget {budget} allows no eviction, {even}"
    return ""
