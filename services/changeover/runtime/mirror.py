"""A service's own copy of the cluster's record, kept current by a watch."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

from changeover import api
from changeover.fastcore import TaskFacts
from changeover.fastcore.task_table import MirroredTasks
from changeover.runtime.environment import Environment
from changeover.runtime.errors import Code, ServiceError, not_found
from changeover.runtime.rpc.watch import SILENCE_SECONDS
from changeover.specs.predicates import copy_of, is_draining

_SNAPSHOT_SECONDS = 60  # A large one is slow to begin, and asking again would only add to that.
_RECONNECT_SECONDS = 0.1
_CATCH_UP_SECONDS = 10


@dataclass
class Changes:
    """What one update touched. Anything named here may be gone from the mirror."""

    # The watch, or some cluster, has connected or disconnected.
    connection: bool = False
    admission: bool = False  # What some cluster asks of its tasks.
    hosts: list[str] = field(default_factory=list)
    tasks: list[TaskFacts] = field(default_factory=list)
    offers: list[api.Offer] = field(default_factory=list)
    removed_offers: list[api.Offer] = field(default_factory=list)
    workloads: list[str] = field(default_factory=list)

    @cached_property
    def apps(self) -> list[str]:
        """Those of the tasks, once each."""
        return list(dict.fromkeys([task.app for task in self.tasks]))


# What a service knows of a task beyond the record, as the table's flags. None is for a stranger: a
# task that only shares its app's name, and so must not be counted with that app.
FlagsOf = Callable[[TaskFacts], int | None]


class ClusterMirror:
    """Clusters, hosts, offers and tasks as last seen. Its listeners hear of each change."""

    def __init__(
        self, env: Environment, request: api.WatchClusterRequest, flags_of: FlagsOf | None = None
    ) -> None:
        self.connected = False
        self.clusters: dict[str, api.Cluster] = {}
        self.hosts: dict[str, api.Host] = {}
        self.offers: dict[str, api.Offer] = {}
        self.workloads: dict[str, api.GuardedWorkload] = {}
        self._tasks = MirroredTasks(flags_of)
        self.tasks = self._tasks.by_id  # Recently ended ones too.
        self.table = self._tasks.table
        self.live_task, self.tasks_on = self._tasks.live, self._tasks.live_on
        self.refresh, self.refresh_app = self._tasks.refresh, self._tasks.refresh_app
        self.listeners: list[Callable[[Changes], None]] = []

        self._env = env
        self._request = copy_of(request)
        self._request.encoded_tasks = self._request.encoded_offers = True
        self._stub = env.peers.cluster()
        self._position = (0, 0)
        self._advanced = asyncio.Event()

    @property
    def revision(self) -> api.Revision:
        return api.Revision(epoch=self._position[0], sequence=self._position[1])

    def tasks_of(self, app: str) -> list[TaskFacts]:
        return list(self.table.tasks(app).values())

    def cluster_named(self, name: str) -> api.Cluster:
        """The default cluster if the name is empty."""
        for cluster in self.clusters.values():
            if cluster.name == name or (not name and cluster.is_default):
                return cluster
        raise not_found("cluster", name, self.clusters)

    def disconnection(self, cluster: str) -> api.Blocker | None:
        if not self.connected:
            message = f"the {self._env.name} service has lost its watch on the cluster service"
        elif cluster not in self.clusters:
            message = f"cluster {cluster} is not in the config; put it back to manage its tasks"
            return api.Blocker(kind=api.Blocker.KIND_DISCONNECTED, message=message, stuck=True)
        elif not self.clusters[cluster].connected:
            message = f"cluster {cluster} is not connected to its engine"
        else:
            return None
        return api.Blocker(kind=api.Blocker.KIND_DISCONNECTED, message=message)

    async def reach(self, revision: api.Revision | None = None) -> None:
        """Wait until the watch is up and has shown this revision."""
        wanted = (revision.epoch, revision.sequence) if revision else (0, 0)
        if self.connected and self._position >= wanted:
            return
        try:
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                while not (self.connected and self._position >= wanted):
                    await self._advanced.wait()
        except TimeoutError:
            message = f"the {self._env.name} service has no current view of the cluster service"
            raise ServiceError(Code.UNAVAILABLE, message, "NO_CLUSTER_VIEW") from None

    async def run(self) -> None:
        last_reason = ""
        while True:
            try:
                await self._follow()
                reason = "the stream ended"
            except (ServiceError, TimeoutError) as error:
                reason = str(error) or "the cluster service fell silent"
            if self.connected or reason != last_reason:
                report = self._env.log.warning if self.connected else self._env.log.info
                report("no watch on the cluster service", reason=reason)
            last_reason = reason
            if self.connected:
                self.connected = False
                self._announce(Changes(connection=True))
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _follow(self) -> None:
        stream = cast(
            AsyncGenerator[api.WatchClusterResponse], self._stub.WatchCluster(self._request)
        )
        parts = []
        async with contextlib.aclosing(stream), asyncio.timeout(_SNAPSHOT_SECONDS) as silence:
            async for part in stream:
                parts.append(part)
                if not part.more:
                    self._apply(parts)
                    parts = []
                silence.reschedule(asyncio.get_running_loop().time() + SILENCE_SECONDS)

    def _apply(self, parts: list[api.WatchClusterResponse]) -> None:
        changes = Changes(connection=not self.connected)
        if is_snapshot := parts[0].snapshot:
            parts.insert(0, self._removals_implied_by(parts))
            self.clusters.clear()
        for part in parts:
            for cluster in part.clusters:
                self._apply_cluster(cluster, changes)
            self._apply_hosts(part, changes)
            self._apply_workloads(part, changes)
            changes.tasks += self._tasks.remove(part.removed_task_ids)
            for offer_id in part.removed_offer_ids:
                if removed := self.offers.pop(offer_id, None):
                    changes.removed_offers.append(removed)
            for offer in map(api.Offer.FromString, part.encoded_offers[:]):
                self.offers[offer.id] = offer
                changes.offers.append(offer)
        changed = [task for part in parts for task in self._tasks.take(part.encoded_tasks[:])]
        if is_snapshot:
            changes.tasks += self._tasks.remove(self._tasks_missing_from(parts))
        changes.tasks += changed
        self.connected = True
        self._position = (parts[-1].revision.epoch, parts[-1].revision.sequence)
        self._announce(changes)

    def _apply_cluster(self, cluster: api.Cluster, changes: Changes) -> None:
        known = self.clusters.get(cluster.name)
        if known and known.admission != cluster.admission:
            known.admission.CopyFrom(cluster.admission)
            changes.admission = True
            if known == cluster:
                return  # That changes often, and need not wake every app.
        self.clusters[cluster.name] = copy_of(cluster)
        changes.connection = True

    def _apply_hosts(self, part: api.WatchClusterResponse, changes: Changes) -> None:
        for name in part.removed_hosts:
            self.hosts.pop(name, None)
            self.table.set_host_draining(name, False)
            changes.hosts.append(name)
        for host in part.hosts:
            if host == self.hosts.get(host.name):
                continue
            self.hosts[host.name] = copy_of(host)
            self.table.set_host_draining(host.name, is_draining(host))
            changes.hosts.append(host.name)

    def _apply_workloads(self, part: api.WatchClusterResponse, changes: Changes) -> None:
        for app in part.removed_workloads:
            self.workloads.pop(app, None)
            changes.workloads.append(app)
        for workload in map(copy_of, part.workloads):
            self.workloads[workload.app] = workload
            changes.workloads.append(workload.app)

    def _tasks_missing_from(self, snapshot: list[api.WatchClusterResponse]) -> list[str]:
        """Once its tasks have been taken."""
        if len(self.tasks) == sum(len(part.encoded_tasks) for part in snapshot):
            return []
        present = {encoded for part in snapshot for encoded in part.encoded_tasks[:]}
        return [task.id for task in self.tasks.values() if task.encoded not in present]

    def _removals_implied_by(
        self, snapshot: list[api.WatchClusterResponse]
    ) -> api.WatchClusterResponse:
        def missing(known: Iterable[str], present: set[str]) -> list[str]:
            return [name for name in known if name not in present]

        return api.WatchClusterResponse(
            removed_hosts=missing(self.hosts, {h.name for part in snapshot for h in part.hosts}),
            removed_offer_ids=missing(
                self.offers, {o.id for part in snapshot for o in part.offers}
            ),
            removed_workloads=missing(
                self.workloads, {w.app for part in snapshot for w in part.workloads}
            ),
        )

    def _announce(self, changes: Changes) -> None:
        for listener in self.listeners:
            listener(changes)
        self._advanced.set()
        self._advanced.clear()
