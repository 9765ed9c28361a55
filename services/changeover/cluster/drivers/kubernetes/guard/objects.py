"""The parts of workloads, budgets and claims that guarding reads, from a file or the API server.

Only the fields named here are kept, so a change to any other compares as no change.
"""

from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, field

from changeover.specs.pods import OUR_PREFIX, Json

GUARD_KEY = f"{OUR_PREFIX}guard"  # A namespace's label, and a workload's annotation.
SLA_KEY = f"{OUR_PREFIX}sla"
DEPLOYMENT, STATEFUL_SET = "Deployment", "StatefulSet"
NODE_LABEL = "kubernetes.io/hostname"

Count = Annotated[int, Meta(ge=0, lt=2**31)]
CountOrShare = Count | Annotated[str, Meta(pattern=r"\A[0-9]{1,10}%?\Z")]


class Part(msgspec.Struct, frozen=True, rename="camel", gc=False):
    """An object, or a piece of one, under the field names that Kubernetes uses."""


T = TypeVar("T", bound=Part)


def read(found: Json, kind: type[T]) -> T:
    """Raises msgspec.ValidationError. Numbers may be text, as they are in a parsed file."""
    return msgspec.convert(found, kind, strict=False)


class Annotations(Part, frozen=True):
    sla: str | None = field(name=SLA_KEY, default=None)
    guard: str | None = field(name=GUARD_KEY, default=None)


class Metadata(Part, frozen=True):
    name: str
    namespace: str = "default"
    uid: str = ""
    generation: int = 0
    annotations: Annotations = Annotations()


class Requirement(Part, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def is_met_by(self, labels: dict[str, str]) -> bool:
        if self.operator in ("Exists", "DoesNotExist"):
            return (self.key in labels) == (self.operator == "Exists")
        return (labels.get(self.key) in self.values) == (self.operator == "In")


class Selector(Part, frozen=True):
    match_labels: dict[str, str] = field(default_factory=dict)
    match_expressions: tuple[Requirement, ...] = ()

    def selects(self, labels: dict[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(
            each.is_met_by(labels) for each in self.match_expressions
        )


# Pod templates


class Present(Part, frozen=True):
    """Something of which it matters only that it is there."""


class Exec(Part, frozen=True):
    command: tuple[str, ...] = ()


class Hook(Part, frozen=True):
    sleep: Present | None = None
    exec: Exec = Exec()


class Lifecycle(Part, frozen=True):
    pre_stop: Hook | None = None


class Container(Part, frozen=True):
    readiness_probe: Present | None = None
    lifecycle: Lifecycle = Lifecycle()


class ClaimReference(Part, frozen=True):
    claim_name: str


class Volume(Part, frozen=True):
    name: str
    empty_dir: Present | None = None
    persistent_volume_claim: ClaimReference | None = None


class AffinityTerm(Part, frozen=True):
    topology_key: str
    label_selector: Selector | None = None


class AntiAffinity(Part, frozen=True):
    required: tuple[AffinityTerm, ...] = field(
        name="requiredDuringSchedulingIgnoredDuringExecution", default=()
    )


class Affinity(Part, frozen=True):
    pod_anti_affinity: AntiAffinity = AntiAffinity()


class PodSpec(Part, frozen=True):
    containers: tuple[Container, ...] = ()
    volumes: tuple[Volume, ...] = ()
    readiness_gates: tuple[Present, ...] = ()
    affinity: Affinity = Affinity()
    node_name: str = ""
    node_selector: dict[str, str] = field(default_factory=dict)


class TemplateMetadata(Part, frozen=True):
    labels: dict[str, str] = field(default_factory=dict)


class Template(Part, frozen=True):
    metadata: TemplateMetadata = field(default_factory=TemplateMetadata)
    spec: PodSpec = field(default_factory=PodSpec)


# Whole objects


class ClaimSpec(Part, frozen=True):
    access_modes: tuple[str, ...] = ()


class Claim(Part, frozen=True):
    """A PersistentVolumeClaim."""

    metadata: Metadata
    spec: ClaimSpec = ClaimSpec()

    @property
    def is_shareable(self) -> bool:
        return not {"ReadWriteMany", "ReadOnlyMany"}.isdisjoint(self.spec.access_modes)


class Partition(Part, frozen=True):
    partition: Count = 0


class Strategy(Part, frozen=True):
    type: str = "RollingUpdate"
    rolling_update: Partition = Partition()


class Ordinals(Part, frozen=True):
    start: Count = 0


class WorkloadSpec(Part, frozen=True):
    replicas: Count | None = None
    min_ready_seconds: Count = 0
    template: Template = field(default_factory=Template)
    strategy: Strategy = Strategy()  # A Deployment's. The rest are a StatefulSet's.
    update_strategy: Strategy = Strategy()
    ordinals: Ordinals = Ordinals()
    volume_claim_templates: tuple[Claim, ...] = ()


class WorkloadStatus(Part, frozen=True):
    observed_generation: int = 0
    update_revision: str = ""


class Workload(Part, frozen=True):
    """A Deployment or a StatefulSet."""

    kind: str
    metadata: Metadata
    spec: WorkloadSpec = field(default_factory=WorkloadSpec)
    status: WorkloadStatus = WorkloadStatus()

    @property
    def size(self) -> int:
        return 1 if self.spec.replicas is None else self.spec.replicas

    @property
    def pod_labels(self) -> dict[str, str]:
        return self.spec.template.metadata.labels

    @property
    def claim_names(self) -> list[str]:
        # A StatefulSet puts a claim of its own in place of any volume that has its name.
        own = [claim.metadata.name for claim in self.spec.volume_claim_templates]
        volumes = [volume for volume in self.spec.template.spec.volumes if volume.name not in own]
        return [v.persistent_volume_claim.claim_name for v in volumes if v.persistent_volume_claim]

    @property
    def is_recreated(self) -> bool:
        return self.spec.strategy.type == "Recreate"

    @property
    def opts_out(self) -> bool:
        return self.metadata.annotations.guard == "disabled"


class BudgetSpec(Part, frozen=True):
    selector: Selector | None = None
    min_available: CountOrShare | None = None
    max_unavailable: CountOrShare | None = None


class DisruptionBudget(Part, frozen=True):
    """A PodDisruptionBudget."""

    metadata: Metadata
    spec: BudgetSpec = BudgetSpec()

    def covers(self, workload: Workload) -> bool:
        return self.spec.selector is not None and self.spec.selector.selects(workload.pod_labels)


# Where the API server lists each kind, across all namespaces.
COLLECTIONS: dict[str, tuple[str, type[Workload | DisruptionBudget | Claim]]] = {
    DEPLOYMENT: ("/apis/apps/v1/deployments", Workload),
    STATEFUL_SET: ("/apis/apps/v1/statefulsets", Workload),
    "PodDisruptionBudget": ("/apis/policy/v1/poddisruptionbudgets", DisruptionBudget),
    "PersistentVolumeClaim": ("/api/v1/persistentvolumeclaims", Claim),
}
