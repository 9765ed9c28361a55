"""Makes a task's pod, once its volumes are ready for it and its placeholder is out of the way."""

from typing import NamedTuple

from changeover import api
from changeover.cluster.drivers.kubernetes.admission import Admission, is_over_quota
from changeover.cluster.drivers.kubernetes.api_client import ApiError
from changeover.cluster.drivers.kubernetes.manifests import pod_for
from changeover.cluster.drivers.kubernetes.nodes import Nodes
from changeover.cluster.drivers.kubernetes.placeholders import Placeholders
from changeover.cluster.drivers.kubernetes.volumes import Volumes
from changeover.cluster.drivers.kubernetes.writer import PodWriter
from changeover.internal.v1.kubernetes_pb2 import KubernetesConfig
from changeover.specs.affinities import is_selected
from changeover.specs.units import MINUTE, SECOND

Task = api.Task

_QUOTA_CATCHES_UP_WITHIN = 3 * SECOND  # Its controller counts a pod for a moment after its end.
_CLAIM_BINDS_WITHIN = MINUTE


class Outcome(NamedTuple):
    """The pod's uid, or why there is no pod. With neither, it is to be tried again shortly."""

    uid: str = ""
    refusal: str = ""
    end_reason: Task.EndReason.ValueType = Task.END_REASON_EXITED
    name_is_taken: bool = False


class Launcher:
    """Takes one attempt at a launch."""

    def __init__(
        self,
        config: KubernetesConfig,
        writer: PodWriter,
        nodes: Nodes,
        volumes: Volumes,
        admission: Admission,
        placeholders: Placeholders,
    ) -> None:
        self._config = config
        self._writer = writer
        self._nodes = nodes
        self._volumes = volumes
        self._admission = admission
        self._placeholders = placeholders

    async def attempt(self, assignment: api.Assignment, waited: int) -> Outcome:
        """Raises ApiError if the pod may or may not have been made."""
        try:
            return await self._attempt(assignment, waited)
        except ApiError as error:
            if not error.is_refusal:
                raise
            refusal = str(error)
            if not is_over_quota(refusal):
                return Outcome(refusal=refusal, name_is_taken=error.reason == "AlreadyExists")
        await self._placeholders.free_quota()
        if waited < _QUOTA_CATCHES_UP_WITHIN:
            return Outcome()
        self._admission.see_refusal(assignment, refusal)
        return Outcome(refusal=refusal, end_reason=Task.END_REASON_OFFER_LOST)

    async def _attempt(self, assignment: api.Assignment, waited: int) -> Outcome:
        task = assignment.task
        affinity = await self._volumes.affinity_of_template(assignment)
        if affinity is None and waited < _CLAIM_BINDS_WITHIN:
            return Outcome()
        if affinity and task.host in self._nodes.by_name:
            self._admission.see_affinity(task, affinity)
            if not is_selected(self._nodes.host(task.host), affinity):
                refusal = f"a claim in its pod template cannot be mounted on {task.host}"
                return Outcome(refusal=refusal, end_reason=Task.END_REASON_OFFER_LOST)
        if refusal := await self._volumes.prepare(assignment):
            return Outcome(refusal=refusal)
        await self._placeholders.make_way_for(task)
        return Outcome(uid=await self._writer.create(pod_for(assignment, self._config)))
