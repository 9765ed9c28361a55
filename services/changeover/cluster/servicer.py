"""The RPCs of ClusterService."""

import asyncio
from collections.abc import AsyncIterator, Mapping

from changeover import api
from changeover.cluster import accept, validation
from changeover.cluster.connection import Connection
from changeover.cluster.drivers.external import ExternalDriver
from changeover.cluster.record import ClusterRecord
from changeover.cluster.watches import Watches
from changeover.fastcore import TaskFacts
from changeover.runtime.environment import Environment
from changeover.runtime.errors import Code, ServiceError, not_found, refused
from changeover.runtime.rpc.paging import bounds_of, page
from changeover.specs.clusters import takes_surveys
from changeover.specs.predicates import is_draining
from changeover.specs.validation import Problems

_DEFAULT_LOG_BYTES = 64 * 2**10
_MAX_LOG_BYTES = 2**20
_DESTROY_SECONDS = 15


class ClusterServicer:
    def __init__(
        self,
        env: Environment,
        record: ClusterRecord,
        connections: Mapping[str, Connection],
        watches: Watches,
    ) -> None:
        self._env = env
        self._record = record
        self._connections = connections
        self._watches = watches

    # Reading

    async def ListClusters(self, _: api.ListClustersRequest) -> api.ListClustersResponse:
        return api.ListClustersResponse(clusters=self._record.clusters.values())

    async def ListHosts(self, request: api.ListHostsRequest) -> api.ListHostsResponse:
        record = self._record
        wanted = self._connection(request.cluster).cluster.name if request.cluster else None
        matching = (name for name, host in record.hosts.items() if wanted in (None, host.cluster))

        def usage_of(name: str) -> api.HostUsage:
            host, tasks = record.hosts[name], len(record.tasks.live_on(name))
            return api.HostUsage(host=host, free=record.standing_offer(host).free, tasks=tasks)

        usages, token = page(matching, request, usage_of)
        return api.ListHostsResponse(hosts=usages, next_page_token=token)

    async def ListTasks(self, request: api.ListTasksRequest) -> api.ListTasksResponse:
        known, (after, size) = self._record.tasks, bounds_of(request)
        if request.app:
            matching = known.ids_of(request.app, request.host, request.show_ended)
        elif request.host and not request.show_ended:
            matching = known.live_on(request.host)
        else:
            matching = known.ids_after(after, size + 1, request.host, request.show_ended)
        tasks, token = page(matching, request, self._task)
        return api.ListTasksResponse(tasks=tasks, next_page_token=token)

    async def GetTask(self, request: api.GetTaskRequest) -> api.GetTaskResponse:
        task = self._task(request.task_id)
        return api.GetTaskResponse(task=task, spec=self._record.spec_of(task))

    async def ReadLog(self, request: api.ReadLogRequest) -> api.ReadLogResponse:
        with Problems() as problems:
            problems.between("offset", request.offset, 0, 2**62)
            problems.between("max_bytes", request.max_bytes, 0, _MAX_LOG_BYTES)
        task = self._task(request.task_id)
        offset = request.offset if request.HasField("offset") else None
        driver = self._connection(task.cluster).driver
        log = await driver.read_log(task.id, offset, request.max_bytes or _DEFAULT_LOG_BYTES)
        if log is None:
            raise ServiceError(Code.UNIMPLEMENTED, f"the {driver.name} driver keeps no logs")
        return log

    async def PreviewEvictions(
        self, request: api.PreviewEvictionsRequest
    ) -> api.PreviewEvictionsResponse:
        response = api.PreviewEvictionsResponse()
        for connection in self._connections.values():
            response.MergeFrom(await connection.preview_evictions(request))
        return response

    def WatchCluster(
        self, request: api.WatchClusterRequest
    ) -> AsyncIterator[api.WatchClusterResponse]:
        return self._watches.of_cluster(request)

    def WatchEndpoints(
        self, request: api.WatchEndpointsRequest
    ) -> AsyncIterator[api.WatchEndpointsResponse]:
        with Problems() as problems:
            problems.name("app", request.app)
        return self._watches.of_endpoints(request.app)

    # For the offer service

    async def AcceptOffers(self, request: api.AcceptOffersRequest) -> api.AcceptOffersResponse:
        record = self._record
        specs = validation.checked_specs(request, record)
        batch = accept.Batch(
            record, self._connections, specs, request.refuse_for, self._env.clock()
        )
        refusals = batch.take_all(request.acceptances)
        return api.AcceptOffersResponse(refusals=refusals, revision=record.revision)

    async def DeclineOffers(self, request: api.DeclineOffersRequest) -> api.DeclineOffersResponse:
        for offer_id in request.offer_ids:
            if offer := self._record.engine_offers.get(offer_id):
                decline = api.Operation.Decline(offer_id=offer_id, refuse_for=request.refuse_for)
                self._connections[offer.cluster].intake.void_offer(offer_id)
                self._connections[offer.cluster].outbox.send(api.Operation(decline=decline))
        return api.DeclineOffersResponse(revision=self._record.revision)

    async def SetDemand(self, request: api.SetDemandRequest) -> api.SetDemandResponse:
        demand = api.Operation.Demand(wanted=request.wanted)
        self._connection(request.cluster).outbox.send(api.Operation(demand=demand))
        return api.SetDemandResponse()

    async def SetUnplaced(self, request: api.SetUnplacedRequest) -> api.SetUnplacedResponse:
        unplaced = api.Operation.Unplaced(groups=request.groups)
        self._connection(request.cluster).outbox.send(api.Operation(unplaced=unplaced))
        return api.SetUnplacedResponse()

    async def RemoveReservation(
        self, request: api.RemoveReservationRequest
    ) -> api.RemoveReservationResponse:
        offer = accept.offer_to_free(self._record, request)
        if isinstance(offer, str):
            raise refused("OFFER_GONE", offer)
        connection, name = self._connections[offer.cluster], request.reservation_id
        reservation = next((idle for idle in offer.reservations if idle.id == name), None)
        if reservation is None or name in connection.destroy_outcomes:
            raise refused("RESERVATION_BUSY", f"reservation {name!r} is not idle in the offer")
        outcome = connection.destroy_outcomes[name] = asyncio.get_running_loop().create_future()
        destroy = api.Operation.Destroy(offer_id=offer.id, host=offer.host, reservation=reservation)
        if not offer.standing:
            connection.intake.void_offer(offer.id)
        connection.outbox.send(api.Operation(destroy=destroy))
        try:
            refusal = await asyncio.wait_for(outcome, _DESTROY_SECONDS)
        except TimeoutError:
            raise ServiceError(Code.DEADLINE_EXCEEDED, "the engine has not answered") from None
        finally:
            del connection.destroy_outcomes[name]
        if refusal:
            raise refused("ENGINE_REFUSED", refusal)
        self._record.remove_reservation(offer.host, name)
        return api.RemoveReservationResponse(revision=self._record.revision)

    # For the SLA service, and for the owners of tasks

    async def SurveyHosts(self, _: api.SurveyHostsRequest) -> api.SurveyHostsResponse:
        asked = [each for each in self._connections.values() if takes_surveys(each.cluster)]
        await asyncio.gather(*(connection.surveys.ask() for connection in asked))
        return api.SurveyHostsResponse(revision=self._record.revision)

    async def OrderTasks(self, request: api.OrderTasksRequest) -> api.OrderTasksResponse:
        validation.check_orders(request)
        taken = self._record.tasks.take_orders(request.SerializeToString(), self._env.clock())
        self._record.publish()
        for task in map(TaskFacts, taken):
            if task.cluster in self._connections:
                self._connections[task.cluster].outbox.pass_on_order(task)
        return api.OrderTasksResponse(revision=self._record.revision)

    async def RenumberTasks(self, request: api.RenumberTasksRequest) -> api.RenumberTasksResponse:
        validation.check_slots(request)
        for task_id, slot in sorted(request.slots.items()):
            self._record.tasks.renumber(task_id, slot)
        self._record.publish()
        return api.RenumberTasksResponse(revision=self._record.revision)

    async def MarkTraffic(self, request: api.MarkTrafficRequest) -> api.MarkTrafficResponse:
        validation.check_marks(request)
        self._record.tasks.take_marks(request.SerializeToString())
        self._record.publish()
        return api.MarkTrafficResponse(revision=self._record.revision)

    async def SetMaintenance(
        self, request: api.SetMaintenanceRequest
    ) -> api.SetMaintenanceResponse:
        validation.check_maintenance(request)
        clusters = set()
        for name, maintenance in sorted(request.hosts.items()):
            if host := self._record.hosts.get(name):
                host.maintenance.CopyFrom(maintenance)
                if not is_draining(host):
                    host.ClearField("evacuation")
                self._record.put_host(host)
                clusters.add(host.cluster)
            elif request.also_absent_hosts or not maintenance.mode:
                self._record.set_absent_maintenance(name, maintenance)
        for cluster in sorted(clusters & self._connections.keys()):
            self._connections[cluster].outbox.pass_on_drains()
        return api.SetMaintenanceResponse(revision=self._record.revision)

    async def OrderWorkloads(
        self, request: api.OrderWorkloadsRequest
    ) -> api.OrderWorkloadsResponse:
        known = self._record.workloads
        for name, connection in self._connections.items():
            if connection.cluster.features.guards:
                orders = [
                    o for o in request.orders if o.app in known and known[o.app].cluster == name
                ]
                connection.outbox.send(api.Operation(guard=api.Operation.Guard(orders=orders)))
        return api.OrderWorkloadsResponse()

    # For integrations

    def AttachEngine(
        self, request: api.AttachEngineRequest
    ) -> AsyncIterator[api.AttachEngineResponse]:
        connection = self._connection(request.cluster)
        if not isinstance(connection.driver, ExternalDriver):
            raise refused(
                "NOT_EXTERNAL", f"cluster {request.cluster} has the {connection.driver.name} driver"
            )
        return connection.driver.attach(connection)

    async def ReportEngine(self, request: api.ReportEngineRequest) -> api.ReportEngineResponse:
        connection = self._connection(request.cluster)
        if not (isinstance(connection.driver, ExternalDriver) and connection.cluster.connected):
            raise refused(
                "NOT_ATTACHED",
                f"no integration is attached to cluster {request.cluster}; "
                "call AttachEngine, and keep its stream open",
            )
        validation.check_report(request.report, connection.cluster, self._record)
        connection.report(request.report)
        try:
            await self._env.store.commit()
        except ServiceError as error:
            # Later news is queued behind this report, so what we know can no longer be trusted.
            connection.driver.detach(error.message)
            raise
        return api.ReportEngineResponse(revision=self._record.revision)

    def _connection(self, cluster: str) -> Connection:
        if cluster not in self._connections:
            raise not_found("cluster", cluster, self._connections)
        return self._connections[cluster]

    def _task(self, task_id: str) -> api.Task:
        if task_id not in self._record.tasks.encoded:
            raise not_found("task", task_id)
        return api.Task.FromString(self._record.tasks.encoded[task_id])
