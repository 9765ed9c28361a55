"""Tells an engine which tasks lack a host, so that whatever adds hosts to it can see the need."""

from collections.abc import Sequence

from changeover import api
from changeover.offers.placement import Decision
from changeover.runtime.environment import Environment
from changeover.runtime.errors import ServiceError
from changeover.runtime.mirror import Changes, ClusterMirror
from changeover.runtime.work_queue import WorkQueue
from changeover.specs.units import SECOND

_LASTS = 30 * SECOND  # Unless the scheduler asks again.
_SCHEDULERS_ASK_WITHIN = 10 * SECOND
_RETRY = SECOND
_MOST_TASKS = 500
_MOST_BYTES = 2**21


class Unplaced:
    """Each cluster's tasks without a host. Its engine is sent them all whenever they change."""

    def __init__(self, env: Environment, mirror: ClusterMirror) -> None:
        self._env = env
        self._mirror = mirror
        # By cluster, then by app and version; and until when.
        self._waiting: dict[str, dict[tuple[str, str], tuple[list[api.UnplacedTasks], int]]] = {}
        self._told: dict[str, api.SetUnplacedRequest] = {}
        self._queue = WorkQueue(env.clock)
        mirror.listeners.append(self._follow)

    def note(self, decisions: Sequence[Decision]) -> None:
        for decision in decisions:
            group, key = decision.group, (decision.group.app, decision.group.version)
            if not self._is_heard(group.cluster):
                continue
            waiting = self._waiting.setdefault(group.cluster, {})
            if decision.lacking_hosts:
                waiting[key] = _described(decision), self._env.clock() + _LASTS
            elif waiting.pop(key, None) is None:
                continue
            self._queue.soon(group.cluster)

    async def run(self) -> None:
        stub = self._env.peers.cluster()
        while True:
            for cluster in await self._queue.due():
                request = self._request(cluster)
                if self._told.get(cluster) == request:
                    continue
                self._told[cluster] = request
                try:
                    await stub.SetUnplaced(request)
                except ServiceError:
                    self._told.pop(cluster, None)
                    self._queue.after(cluster, _RETRY)

    def _request(self, cluster: str) -> api.SetUnplacedRequest:
        request, now = api.SetUnplacedRequest(cluster=cluster), self._env.clock()
        waiting = {k: each for k, each in self._waiting.get(cluster, {}).items() if each[1] > now}
        self._waiting[cluster] = waiting
        tasks, size = _MOST_TASKS, _MOST_BYTES
        for groups, until in waiting.values():
            self._queue.at(cluster, until)
            for group in groups:
                size -= group.ByteSize()
                if tasks > 0 and size > 0:
                    request.groups.append(group)
                    del request.groups[-1].task_ids[tasks:]
                    tasks -= len(group.task_ids)
        return request

    def _is_heard(self, cluster: str) -> bool:
        known = self._mirror.clusters.get(cluster)
        return known is not None and known.features.placeholders

    def _follow(self, changes: Changes) -> None:
        if changes.connection:  # A new connection remembers nothing, and nor do we after a restart.
            self._told.clear()
            for cluster in filter(self._is_heard, self._mirror.clusters):
                self._queue.after(cluster, _SCHEDULERS_ASK_WITHIN)


def _described(decision: Decision) -> list[api.UnplacedTasks]:
    group = decision.group
    spec = api.TaskSpec(
        image=group.spec.image, resources=group.spec.resources, constraints=group.spec.constraints
    )
    spec.pod_template.CopyFrom(group.spec.pod_template)
    return [
        api.UnplacedTasks(
            app=group.app,
            version=group.version,
            spec=spec,
            task_ids=[task.id for task in tasks[:_MOST_TASKS]],
            reservation_id=reservation_id,
        )
        for reservation_id, tasks in decision.lacking_hosts.items()
    ]
