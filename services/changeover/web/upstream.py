"""The page's connections to the services. It has no token of its own, and calls with a viewer's."""

from collections.abc import Mapping
from typing import cast
from urllib.parse import quote

import grpc
from grpc_health.v1 import health_pb2

from changeover import api
from changeover.runtime.config.tls import Tls
from changeover.runtime.errors import ServiceError
from changeover.runtime.rpc.peers import GrpcTransport, StubChannel
from changeover.runtime.wire import ACTOR_KEY, bearer
from changeover.v1.alert_service_pb2_grpc import AlertServiceStub
from changeover.v1.bounce_service_pb2_grpc import BounceServiceStub
from changeover.v1.capacity_service_pb2_grpc import CapacityServiceStub
from changeover.v1.cluster_service_pb2_grpc import ClusterServiceStub
from changeover.v1.event_service_pb2_grpc import EventServiceStub
from changeover.v1.guard_service_pb2_grpc import GuardServiceStub
from changeover.v1.maintenance_service_pb2_grpc import MaintenanceServiceStub
from changeover.v1.rollout_service_pb2_grpc import RolloutServiceStub
from changeover.v1.sla_service_pb2_grpc import SlaServiceStub
from changeover.v1.timeline_service_pb2_grpc import TimelineServiceStub

_HEALTH = "/grpc.health.v1.Health/Check"
_HEALTH_SECONDS = 10
_ACTOR = "the web page"


class Upstream:
    """One connection to each service, which all viewers share."""

    def __init__(self, addresses: Mapping[str, str], tls: Tls | None) -> None:
        self.transports = {
            name: GrpcTransport(name, address, tls, leads=lambda: True)
            for name, address in addresses.items()
        }
        self._replicas = {
            name: [GrpcTransport(name, each, tls, lambda: True) for each in address.split(",")]
            for name, address in addresses.items()
        }

    async def health(self, service: str) -> str:
        """`serving`, `not serving` or `unreachable`, as the best of its replicas is."""
        found = "unreachable"
        for replica in self._replicas[service]:
            try:
                answer = await replica.call(_HEALTH, b"", (), _HEALTH_SECONDS)
            except ServiceError:
                continue
            reply = health_pb2.HealthCheckResponse.FromString(answer)
            if reply.status == reply.SERVING:
                return "serving"
            found = "not serving"
        return found

    async def close(self) -> None:
        for name, transport in self.transports.items():
            for each in (transport, *self._replicas[name]):
                await each.close()


class Caller:
    """Typed stubs whose calls carry one token."""

    def __init__(self, upstream: Upstream, token: str) -> None:
        metadata = (bearer(token), (ACTOR_KEY, quote(_ACTOR)))
        channels = {
            name: cast(grpc.aio.Channel, StubChannel(transport, metadata))
            for name, transport in upstream.transports.items()
        }
        self.upstream = upstream
        self.cluster = ClusterServiceStub(channels["cluster"])
        self.sla = SlaServiceStub(channels["sla"])
        self.bounce = BounceServiceStub(channels["bounce"])
        self.rollouts = RolloutServiceStub(channels["bounce"])
        self.alerts = AlertServiceStub(channels["bounce"])
        self.guard = GuardServiceStub(channels["bounce"])
        self.maintenance = MaintenanceServiceStub(channels["bounce"])
        self.timelines = TimelineServiceStub(channels["bounce"])
        self.capacity = CapacityServiceStub(channels["capacity"])
        self.events = {name: EventServiceStub(channel) for name, channel in channels.items()}

    async def check_token(self) -> None:
        """Raises ServiceError. Either service can vouch, so one that is down locks nobody out."""
        try:
            await self.cluster.ListClusters(api.ListClustersRequest())
        except ServiceError as error:
            if not error.is_transient:
                raise
            await self.sla.GetFreeze(api.GetFreezeRequest())
