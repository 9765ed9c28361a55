"""A Pending pod for each task that has no room, since that is all that node autoscalers act on.

A placeholder is never the task. When room comes, it is deleted just before the task's pod is made.
"""

import contextlib
from dataclasses import dataclass

from changeover import api
from changeover.cluster.drivers.kubernetes import names
from changeover.cluster.drivers.kubernetes.admission import Admission
from changeover.cluster.drivers.kubernetes.api_client import ApiError
from changeover.cluster.drivers.kubernetes.placeholder_manifest import placeholder_for
from changeover.cluster.drivers.kubernetes.volumes import Volumes
from changeover.cluster.drivers.kubernetes.workers import Workers
from changeover.cluster.drivers.kubernetes.writer import PodWriter
from changeover.internal.v1.kubernetes_pb2 import KubernetesConfig
from changeover.runtime.environment import Environment
from changeover.specs.clusters import version_key
from changeover.specs.pods import Json
from changeover.specs.predicates import copy_of
from changeover.specs.units import MINUTE, SECOND

_AT_ONCE = 4
_HOLDS_A_NODE_FOR = 10 * SECOND  # If its task has not come by then, it cannot use that node.
_REST = MINUTE


@dataclass
class _Placeholder:
    """One that exists."""

    uid: str
    node: str = ""
    gives_up_at: int = 0  # Set once it has a node.


class Placeholders:
    """The placeholders that are wanted, beside those that exist, by name."""

    def __init__(
        self,
        env: Environment,
        cluster: str,
        config: KubernetesConfig,
        writer: PodWriter,
        admission: Admission,
        volumes: Volumes,
    ) -> None:
        self.workers = Workers(env, _AT_ONCE, self._step)
        self._env = env
        self._cluster = cluster
        self._config = config
        self._writer = writer
        self._admission = admission
        self._volumes = volumes
        self._is_told = not config.placeholders  # Until we are, none is deleted.
        self._wanted: dict[str, api.UnplacedTasks] = {}
        self._existing: dict[str, _Placeholder] = {}
        self._rests_until: dict[str, int] = {}

    def want(self, operation: api.Operation.Unplaced) -> None:
        self._is_told = True
        groups = map(copy_of, operation.groups)
        self._wanted = {names.placeholder_name(id_): g for g in groups for id_ in g.task_ids}
        self._rests_until = {n: at for n, at in self._rests_until.items() if n in self._wanted}
        for name in (*self._wanted, *self._existing):
            self.workers.queue.soon(name)

    def see(self, name: str, found: Json | None) -> bool:
        """Returns whether that pod is, or was, one of ours."""
        labels = found["metadata"].get("labels", {}) if found else {}
        is_ours = labels.get(names.CLUSTER_LABEL) == names.label_value(self._cluster)
        if found and is_ours and names.PLACEHOLDER_LABEL in labels:
            known = self._existing.setdefault(name, _Placeholder(""))
            known.uid = found["metadata"]["uid"]
            if not known.node and (node := found["spec"].get("nodeName")):
                known.node, known.gives_up_at = node, self._env.clock() + _HOLDS_A_NODE_FOR
        elif self._existing.pop(name, None) is None:
            return False
        self.workers.queue.soon(name)
        return True

    async def make_way_for(self, task: api.Task) -> None:
        """The kubelet counts those on the task's node, though placement does not."""
        own = names.placeholder_name(task.id)
        self._wanted.pop(own, None)
        await self._remove(
            [n for n, p in self._existing.items() if n == own or p.node == task.host]
        )

    async def free_quota(self) -> None:
        """They count against it like any pod, and a real one needs it more."""
        with contextlib.suppress(ApiError):
            await self._remove(list(self._existing))

    async def _remove(self, doomed: list[str]) -> None:
        for name in doomed:
            if name in self._wanted:
                self._rests_until[name] = self._env.clock() + _REST
            if known := self._existing.get(name):
                await self._writer.delete(name, known.uid, grace_seconds=0)
                self._existing.pop(name, None)

    async def _step(self, name: str) -> None:
        known, now = self._existing.get(name), self._env.clock()
        if not self._is_told:
            return
        if known and (name not in self._wanted or 0 < known.gives_up_at <= now):
            await self._remove([name])
        elif known and known.gives_up_at:
            self.workers.queue.at(name, known.gives_up_at)
        if name in self._existing or name not in self._wanted:
            return
        if now < self._rests_until.get(name, 0):
            self.workers.queue.at(name, self._rests_until[name])
        else:
            await self._create(name, self._wanted[name])

    async def _create(self, name: str, group: api.UnplacedTasks) -> None:
        version = version_key(group.app, group.version)
        affinities = [
            self._admission.affinity_of(version),
            self._volumes.affinity_of(group.reservation_id),
        ]
        overhead = self._admission.overhead_of(version)
        pod = placeholder_for(name, group, self._cluster, self._config, overhead, affinities)
        try:
            uid = await self._writer.create(pod)
        except ApiError as error:
            if not error.is_refusal:
                raise
            self._env.log.warning("a placeholder was refused", app=group.app, reason=str(error))
            self._rests_until[name] = self._env.clock() + _REST
            self.workers.queue.after(name, _REST)
            return
        self._existing.setdefault(name, _Placeholder(uid))
