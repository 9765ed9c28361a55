"""Carries calls from one service to another."""

import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TYPE_CHECKING, Any, Protocol, cast

import grpc

from changeover.runtime.config.tls import Tls
from changeover.runtime.errors import require_leading
from changeover.runtime.rpc.call_fencing import CallNumbers
from changeover.runtime.rpc.route import Attempts, Route
from changeover.runtime.wire import CALLER_KEY, Metadata, bearer
from changeover.v1 import (
    access_service_pb2_grpc,
    bounce_service_pb2_grpc,
    cluster_service_pb2_grpc,
    offer_service_pb2_grpc,
    sla_service_pb2_grpc,
)

if TYPE_CHECKING:
    from changeover.v1.access_service_pb2_grpc import AccessServiceAsyncStub
    from changeover.v1.bounce_service_pb2_grpc import BounceServiceAsyncStub
    from changeover.v1.cluster_service_pb2_grpc import ClusterServiceAsyncStub
    from changeover.v1.offer_service_pb2_grpc import OfferServiceAsyncStub
    from changeover.v1.sla_service_pb2_grpc import SlaServiceAsyncStub

CALL_TIMEOUT_SECONDS = 20.0


class Transport(Protocol):
    """Carries bytes to one service. Every failure is a ServiceError."""

    async def call(
        self, path: str, request: bytes, metadata: Metadata, timeout: float
    ) -> bytes: ...

    def stream(self, path: str, request: bytes, metadata: Metadata) -> AsyncGenerator[bytes]: ...


class GrpcTransport:
    """Carries bytes over gRPC to whichever of a service's replicas leads."""

    def __init__(
        self, service: str, addresses: str, tls: Tls | None, leads: Callable[[], bool]
    ) -> None:
        self._route = Route(service, addresses)
        self._credentials = tls and tls.channel_credentials()
        self._leads = leads
        self._channels: dict[str, Any] = {}
        # A new leader finds out now, and of all its peers at once, which replicas are frozen.
        if len(self._route.replicas) > 1:
            for address in self._route.replicas:
                self._channel(address).get_state(try_to_connect=True)

    async def call(self, path: str, request: bytes, metadata: Metadata, timeout: float) -> bytes:
        attempts = Attempts(self._route)
        while True:
            require_leading(self._leads)
            with attempts as address:
                method = self._channel(address).unary_unary(path)
                return cast(bytes, await method(request, metadata=metadata, timeout=timeout))

    async def stream(self, path: str, request: bytes, metadata: Metadata) -> AsyncGenerator[bytes]:
        attempts = Attempts(self._route)
        while True:
            with attempts as address:
                call = self._channel(address).unary_stream(path)(request, metadata=metadata)
                try:
                    while (message := await call.read()) is not grpc.aio.EOF:
                        attempts.answered()
                        yield message
                    return
                finally:
                    call.cancel()

    async def close(self) -> None:
        for channel in list(self._channels.values()):
            await channel.close(None)

    def _channel(self, address: str) -> Any:
        if address not in self._channels:
            options = self._route.channel_options
            self._channels[address] = (
                grpc.aio.secure_channel(address, self._credentials, options)
                if self._credentials
                else grpc.aio.insecure_channel(address, options)
            )
        return self._channels[address]


class StubChannel:
    """As much of a channel as a generated stub needs, over any transport."""

    def __init__(
        self, transport: Transport, metadata: Metadata, numbers: CallNumbers | None = None
    ) -> None:
        self._numbers = numbers or CallNumbers()
        self._transport = transport
        self._metadata = metadata

    def unary_unary(
        self, path: str, request_serializer: Any, response_deserializer: Any, **_: object
    ) -> Callable[..., Awaitable[Any]]:
        async def call(request: Any, timeout: float = CALL_TIMEOUT_SECONDS) -> Any:
            payload = request_serializer(request)
            with self._numbers.next() as number:
                reply = await self._transport.call(
                    path, payload, (*self._metadata, number), timeout
                )
            return response_deserializer(reply)

        return call

    def unary_stream(
        self, path: str, request_serializer: Any, response_deserializer: Any, **_: object
    ) -> Callable[..., AsyncGenerator[Any]]:
        async def stream(request: Any) -> AsyncGenerator[Any]:
            replies = self._transport.stream(path, request_serializer(request), self._metadata)
            async with contextlib.aclosing(replies):
                async for reply in replies:
                    yield response_deserializer(reply)

        return stream


class Peers:
    """Typed stubs whose calls carry the token, and the caller's name and epoch."""

    def __init__(
        self, connect: Callable[[str], Transport], token: str, caller: str, epoch: int
    ) -> None:
        self._connect = connect
        self._numbers: dict[str, CallNumbers] = {}
        self._metadata = (bearer(token), (CALLER_KEY, f"{caller}/{epoch}"))

    def cluster(self) -> "ClusterServiceAsyncStub":
        return cluster_service_pb2_grpc.ClusterServiceStub(self._channel("cluster"))

    def access(self) -> "AccessServiceAsyncStub":
        return access_service_pb2_grpc.AccessServiceStub(self._channel("cluster"))

    def offers(self) -> "OfferServiceAsyncStub":
        return offer_service_pb2_grpc.OfferServiceStub(self._channel("offers"))

    def sla(self) -> "SlaServiceAsyncStub":
        return sla_service_pb2_grpc.SlaServiceStub(self._channel("sla"))

    def bounce(self) -> "BounceServiceAsyncStub":
        return bounce_service_pb2_grpc.BounceServiceStub(self._channel("bounce"))

    def _channel(self, service: str) -> grpc.aio.Channel:
        numbers = self._numbers.setdefault(service, CallNumbers())
        return cast(grpc.aio.Channel, StubChannel(self._connect(service), self._metadata, numbers))
