"""Joins the parts: watches come in and become reports, and operations go to whoever does them."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from http import HTTPStatus

from changeover import api
from changeover.cluster.drivers.interface import Reporter
from changeover.cluster.drivers.kubernetes import logs, names, webhook
from changeover.cluster.drivers.kubernetes.admission import Admission
from changeover.cluster.drivers.kubernetes.api_client import ApiClient, ApiError
from changeover.cluster.drivers.kubernetes.credentials import load_credentials
from changeover.cluster.drivers.kubernetes.evacuator import Evacuator
from changeover.cluster.drivers.kubernetes.guard.guard import Guard
from changeover.cluster.drivers.kubernetes.informer import Informer, Key, Watch
from changeover.cluster.drivers.kubernetes.launcher import Launcher
from changeover.cluster.drivers.kubernetes.nodes import Nodes, node_of, tenant_of
from changeover.cluster.drivers.kubernetes.placeholders import Placeholders
from changeover.cluster.drivers.kubernetes.pod_status import note_on, sighting_of
from changeover.cluster.drivers.kubernetes.pods import Pods
from changeover.cluster.drivers.kubernetes.volumes import Volumes
from changeover.cluster.drivers.kubernetes.writer import PodWriter
from changeover.internal.v1.config_pb2 import ClusterConfig
from changeover.runtime.environment import Environment
from changeover.runtime.errors import Code, ServiceError
from changeover.runtime.work_queue import WorkQueue
from changeover.specs.clusters import all_task_options
from changeover.specs.guarded import GUARD
from changeover.specs.pods import MAIN_CONTAINER, Json
from changeover.specs.predicates import copy_of

_WARNINGS_ABOUT_PODS = "type=Warning,involvedObject.kind=Pod"


class KubernetesDriver:
    """The Driver for one Kubernetes cluster."""

    name = "kubernetes"
    makes_offers = False
    runs_images = True

    _reporter: Reporter
    _group: asyncio.TaskGroup

    def __init__(self, env: Environment, config: ClusterConfig) -> None:
        self._env = env
        self._cluster = config.name
        self._config = settings = config.kubernetes
        self._server = server = ApiClient(partial(load_credentials, settings))
        self._nodes = Nodes()
        self._hosts_to_report = WorkQueue(env.clock)
        self._admission_to_report = WorkQueue(env.clock)
        self._admission = Admission(env.clock, partial(self._admission_to_report.at, config.name))
        self._volumes = Volumes(env, server, config.name, settings, self._hosts_to_report.soon)
        self._writer = writer = PodWriter(server, config.name, settings)
        self._placeholders = Placeholders(
            env, config.name, settings, writer, self._admission, self._volumes
        )
        launcher = Launcher(
            settings, writer, self._nodes, self._volumes, self._admission, self._placeholders
        )
        self._pods = Pods(env, settings, writer, launcher, self._nodes)
        identity = f"{settings.namespace}/{config.name}"
        self._evacuator = Evacuator(
            env, server, self._nodes, identity, self._hosts_to_report.soon, self._is_guarded
        )
        watches: list[Watch] = [("/api/v1/nodes", self._see_node), ("/api/v1/pods", self._see_pod)]
        if not settings.guard.only:
            slices = f"/apis/discovery.k8s.io/v1/namespaces/{settings.namespace}/endpointslices"
            watches.append((slices, self._see_slice))
        self._guard = None
        if settings.HasField("guard"):
            self._guard = Guard(env, config, server, self._nodes, self._report)
            watches += self._guard.watches()
        self._informers = [Informer(server, *watch, self._review_connection) for watch in watches]
        # These only add to what is known, so an installation without the right to them still works.
        self._extras: list[Informer] = []
        if not settings.guard.only:
            self._add_extra("events", self._see_event, fieldSelector=_WARNINGS_ABOUT_PODS)
            self._add_extra("resourcequotas", self._see_quota)
        self._is_connected = False
        self._connecting: asyncio.Task[None] | None = None
        self._troubles: set[str] = {informer.trouble for informer in self._informers}

    async def run(self, reporter: Reporter) -> None:
        self._reporter = reporter
        features = api.Features(
            own_addresses=True,
            secrets=True,
            pods=True,
            needs_images=not self._config.default_image,
            withdrawals=True,
            evacuations=True,
            placeholders=self._config.placeholders and not self._config.guard.only,
            autoscaled=self._config.autoscaled,
            guards=self._guard is not None,
            guards_only=self._config.guard.only,
        )
        features.MergeFrom(all_task_options())
        features.check_statuses = False  # A kubelet passes 200 to 399, and nothing else.
        reporter.report(api.Report(features=features))
        async with self._server, asyncio.TaskGroup() as self._group:
            for informer in (*self._informers, *self._extras):
                self._group.create_task(informer.run())
            for part in (self._pods, self._evacuator, self._volumes, self._placeholders):
                self._group.create_task(part.workers.run())
            self._group.create_task(self._keep_reporting_admission())
            self._group.create_task(self._keep_reporting_hosts())
            self._group.create_task(self._keep_reporting_tasks())
            judges: dict[str, webhook.Judge] = {webhook.PATH: self.judge}
            if self._guard:
                self._group.create_task(self._guard.run())
                judges[webhook.GUARD_PATH] = self._guard.judge
            if self._config.HasField("webhook"):
                self._group.create_task(webhook.serve(self._env, self._config.webhook, judges))
            else:
                self._env.log.warning(
                    "with no `kubernetes.webhook`, evictions do not pass the SLA gate",
                    cluster=self._cluster,
                )

    def submit(self, operations: Sequence[api.Operation]) -> None:
        for operation in operations:
            match operation.WhichOneof("kind"):
                case "accept":
                    for assignment in operation.accept.tasks:
                        self._volumes.follow(assignment)
                        self._pods.launch(assignment)
                case "reconcile":
                    for assignment in operation.reconcile.tasks:
                        if self._guard and assignment.task.owner == GUARD:
                            self._guard.reconcile(assignment.task)
                        else:
                            self._volumes.follow(assignment)
                            self._pods.reconcile(assignment.task)
                        if assignment.task.host not in self._nodes.by_name:
                            self._hosts_to_report.soon(assignment.task.host)
                case "withdraw":
                    self._pods.set_serving(operation.withdraw.task_id, False)
                case "restore":
                    self._pods.set_serving(operation.restore.task_id, True)
                case "kill":
                    self._kill(operation.kill)
                case "guard" if self._guard:
                    self._guard.take_orders(operation.guard)
                case "forget":
                    for task_id in operation.forget.task_ids:
                        self._pods.forget(task_id)
                case "evacuate":
                    evacuate = operation.evacuate
                    self._evacuator.want(evacuate.hosts, evacuate.evict_protected_on)
                case "unplaced":
                    self._placeholders.want(operation.unplaced)
                case "destroy":
                    self._group.create_task(self._destroy(copy_of(operation.destroy)))

    async def read_log(
        self, task_id: str, offset: int | None, max_bytes: int
    ) -> api.ReadLogResponse:
        name = names.object_name(task_id)
        container = self._pods.container_with_log(name)
        try:
            if container or not self._is_connected:
                path = names.path_of(self._config.namespace, "pods", name, "log")
                return await logs.read_log(
                    self._server, path, container or MAIN_CONTAINER, offset, max_bytes
                )
        except ApiError as error:
            # Those two are for a container that has not started, and for a pod that has just gone.
            if error.code not in (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND):
                code = Code.FAILED_PRECONDITION if error.is_refusal else Code.UNAVAILABLE
                raise ServiceError(code, f"the log of {task_id} cannot be read: {error}") from None
        return api.ReadLogResponse(next_offset=offset or 0)

    async def preview_evictions(
        self, request: api.PreviewEvictionsRequest
    ) -> api.PreviewEvictionsResponse:
        return await self._evacuator.preview(request)

    def judge(self, request: webhook.Request) -> str:
        """Why this pod of ours may not be evicted, or nothing."""
        if not request.is_eviction or request.namespace != self._config.namespace:
            return ""
        if not self._is_connected:
            return "changeover has no current view of this cluster, so it cannot move the pod yet"
        if not self._pods.needs_gate(request.name):
            return ""
        if not request.is_dry_run:
            self._pods.request_eviction(request.name)
        return (
            "changeover is replacing this pod, and will stop it when its app's SLA allows; "
            f"`changeover explain {self._pods.node_of(request.name)}` says what it is waiting for"
        )

    def _is_guarded(self, pod: Key) -> bool:
        return self._guard is not None and self._guard.is_guarded(pod)

    def _kill(self, kill: api.Operation.Kill) -> None:
        was_guarded = self._guard and self._guard.kill(kill.task_id)
        if not was_guarded and not self._config.guard.only:
            self._pods.kill(kill)

    async def _destroy(self, destroy: api.Operation.Destroy) -> None:
        self._pods.forget_users_of(destroy.reservation.id)
        outcome = await self._volumes.destroy(destroy.reservation)
        self._reporter.report(api.Report(destroy_outcomes=[outcome]))

    # From the watches

    def _add_extra(
        self, kind: str, on_change: Callable[[Key, Json | None], None], **filters: str
    ) -> None:
        def warn() -> None:
            if informer.trouble:
                log = self._env.log
                log.warning(f"no view of {kind}", cluster=self._cluster, reason=informer.trouble)

        path = names.path_of(self._config.namespace, kind)
        informer = Informer(self._server, path, on_change, warn, **filters)
        self._extras.append(informer)

    def _see_event(self, _: Key, found: Json | None) -> None:
        if found:
            self._pods.see_event(found)

    def _see_quota(self, key: Key, found: Json | None) -> None:
        self._admission.see_quota(key[1], found)

    def _see_node(self, key: Key, found: Json | None) -> None:
        name = key[1]
        before, node = self._nodes.by_name.pop(name, None), node_of(found) if found else None
        if node:
            self._nodes.by_name[name] = node
        if node != before:
            self._host_changed(name)
            was_reopened = bool(before and before.is_cordoned and node and not node.is_cordoned)
            self._pods.node_changed(name, was_reopened)
            if self._guard and was_reopened:
                self._guard.node_reopened(name)

    def _see_pod(self, key: Key, found: Json | None) -> None:
        namespace, name = key
        if self._guard:
            self._guard.see_pod(key, found)
        note = None
        if namespace == self._config.namespace and not self._config.guard.only:
            if self._placeholders.see(name, found):
                return
            note = note_on(found, self._cluster) if found else None
            self._admission.see_pod(name, found, note)
            self._pods.see(name, sighting_of(found, note) if found and note else None)
        for node in self._nodes.put_tenant(key, tenant_of(found, note) if found else None):
            if node in self._nodes.by_name:
                self._host_changed(node)

    def _see_slice(self, key: Key, found: Json | None) -> None:
        self._pods.see_slice(key[1], found)

    def _host_changed(self, name: str) -> None:
        self._hosts_to_report.soon(name)
        self._evacuator.review(name)

    # To the record

    def _report(self, report: api.Report) -> None:
        self._reporter.report(report)

    def _review_connection(self) -> None:
        troubles = {informer.trouble for informer in self._informers} - {""}
        for trouble in sorted(troubles - self._troubles):
            self._env.log.warning("no view of Kubernetes", cluster=self._cluster, reason=trouble)
        self._troubles = troubles
        if self._is_connected == (not troubles):
            return
        self._is_connected = not troubles
        if troubles:
            self._evacuator.forget_wishes()
            self._writer.doubt_owner()
            if self._connecting:
                self._connecting.cancel()
            if self._guard:
                self._guard.disconnect()
            self._reporter.disconnected()
        else:
            self._report_hosts(list(dict.fromkeys((*self._nodes.by_name, *self._volumes.nodes()))))
            self._report_admission()
            self._report_tasks(self._pods.names())
            self._connecting = self._group.create_task(self._finish_connecting())

    async def _finish_connecting(self) -> None:
        if self._guard:
            await self._guard.connect()
        self._reporter.connected(self._nodes.by_name)

    async def _keep_reporting_hosts(self) -> None:
        while True:
            self._report_hosts(await self._hosts_to_report.due())

    async def _keep_reporting_tasks(self) -> None:
        while True:
            self._report_tasks(await self._pods.to_report.due())

    async def _keep_reporting_admission(self) -> None:
        while True:
            await self._admission_to_report.due()
            self._report_admission()

    def _report_admission(self) -> None:
        if self._is_connected:
            admission = self._admission.report()
            if (ports := self._admission.host_ports()) != self._nodes.host_ports:
                self._nodes.host_ports = ports
                self._report_hosts(list(self._nodes.by_name))
            self._reporter.report(api.Report(admission=admission))

    def _report_hosts(self, changed: list[str]) -> None:
        if not self._is_connected:
            return
        report = api.Report()
        for name in changed:
            if name in self._nodes.by_name:
                report.hosts.append(self._nodes.host(name))
            elif self._volumes.are_on(name):  # A node of that name may return, to its data.
                report.hosts.add(name=name, unreachable=True)
            else:
                report.removed_hosts.append(name)
                continue
            for reservation_id, affinity in self._volumes.affinities_on(name).items():
                report.hosts[-1].volume_affinities[reservation_id].CopyFrom(affinity)
            if (evacuation := self._evacuator.progress(name)) is not None:
                report.hosts[-1].evacuation.CopyFrom(evacuation)
        self._reporter.report(report)

    def _report_tasks(self, changed: list[str]) -> None:
        if self._is_connected:
            statuses = filter(None, map(self._pods.status_of, changed))
            self._reporter.report(api.Report(tasks=statuses))
