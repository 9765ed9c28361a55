"""What would go wrong for a workload in a drain, as `changeover guard check` says it. Pure."""

import re
from collections.abc import Iterator

from changeover import api
from changeover.cluster.drivers.kubernetes.guard import judgement
from changeover.cluster.drivers.kubernetes.guard.namespace import Namespace
from changeover.cluster.drivers.kubernetes.guard.objects import GUARD_KEY, Hook, Workload
from changeover.specs.guarded import guard_record
from changeover.specs.policies import record_floor
from changeover.specs.text import listed


def findings(workload: Workload, namespace: Namespace, judged: api.GuardedWorkload) -> list[str]:
    found = list(judged.warnings)
    if workload.opts_out:
        found.append(f"it is annotated `{GUARD_KEY}: disabled`, so it would be left unguarded")
    if not workload.pod_labels:
        found.append(
            "its pods have no labels yet, so no PodDisruptionBudget could be matched to it; "
            "check it as Kustomize or Helm renders it"
        )
    found += _of_its_numbers(workload, namespace, judged)
    found += _of_its_placement(workload, namespace)
    found += _of_its_pods(workload)
    return found


def _of_its_numbers(
    workload: Workload, namespace: Namespace, judged: api.GuardedWorkload
) -> Iterator[str]:
    if judged.size == 1 and judged.no_surge_reason:
        yield "it has one replica and no second can run, so a drain takes it down, guarded or not"
    elif judged.size == 1:
        yield "it has one replica, so an unguarded drain takes it down"
    if not judged.size:
        return
    for budget, disruptions in namespace.allowances(workload):
        if (disruptions or 0) <= 0:
            yield (
                f"the PodDisruptionBudget (PDB) {budget} allows nothing, so an unguarded drain "
                "never ends, and node autoscalers skip its nodes even when it is guarded"
            )
    if judged.eviction_refusal:
        yield f"even a guarded drain would never end: {judged.eviction_refusal}"
    if judged.no_surge_reason and record_floor(guard_record(judged)) >= judged.size:
        yield "its annotation's floor is its whole size, so no pod could go, even in a rollout"


def _of_its_placement(workload: Workload, namespace: Namespace) -> Iterator[str]:
    if workload.is_recreated:
        yield "its strategy is Recreate, so its own rollouts stop every pod, and pass no gate"
    for name in judgement.single_writer_claims(workload, namespace):
        if name in namespace.claims:
            yield f"{name} is a single-writer claim, so the old pod must stop before the new starts"
        else:
            yield f"the claim {name} was not found, so it is taken for a single-writer claim"
    for claim in workload.spec.volume_claim_templates:
        if not claim.is_shareable:
            yield (
                f"{claim.metadata.name} is a single-writer claim for each pod, which comes back "
                "only on a node that its volume can reach"
            )
    for term in judgement.terms_against_itself(workload):
        yield (
            f"required anti-affinity keeps its pods apart by {term.topology_key}, so a replacement "
            "runs only where there is one to spare"
        )
    if node := judgement.pinned_node(workload):
        yield f"it is pinned to the node {node}, so a drain leaves it nowhere else to run"


def _of_its_pods(workload: Workload) -> Iterator[str]:
    pod = workload.spec.template.spec
    if not pod.readiness_gates and all(each.readiness_probe is None for each in pod.containers):
        yield "it has no readiness probe, so a new pod counts as available before it can serve"
    hooks = [each.lifecycle.pre_stop for each in pod.containers if each.lifecycle.pre_stop]
    if not any(map(_sleeps, hooks)):
        unless = ", unless the hook that it has waits" if hooks else ""
        yield f"it has no preStop sleep, so requests may reach a pod that has stopped{unless}"
    if scratch := [volume.name for volume in pod.volumes if volume.empty_dir is not None]:
        yield (
            f"data in an emptyDir ({listed(scratch)}) is lost in a move, and kubectl drain needs "
            "--delete-emptydir-data"
        )


def _sleeps(hook: Hook) -> bool:
    return hook.sleep is not None or bool(re.search(r"\bsleep\b", " ".join(hook.exec.command)))
