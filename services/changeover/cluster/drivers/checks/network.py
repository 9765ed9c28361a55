"""Makes one TCP, HTTP or gRPC probe. Each returns why it failed, or nothing."""

import asyncio
import socket
from typing import Any

import aiohttp
import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from yarl import URL

from changeover import api
from changeover.specs.addresses import join_address

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 10
# A shared subchannel would remember an earlier refusal, and back off.
_CHANNEL_OPTIONS = (("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1))


async def probe(http: aiohttp.ClientSession, task: api.Task, check: api.HealthCheck) -> str:
    """Raises OSError if no connection can be made."""
    port = check.port or task.ports[check.port_index]
    if check.tcp:
        _, writer = await asyncio.open_connection(task.address, port)
        writer.close()
        return ""
    where = join_address(task.address, port)
    if check.grpc:
        return await _ask_health_service(where, check.grpc_service)
    scheme = "https" if check.https else "http"
    try:
        return await _get(
            http, URL(f"{scheme}://{where}{check.http or check.https}", encoded=True), check
        )
    except aiohttp.ClientSSLError:
        return "no valid TLS handshake"
    except aiohttp.ClientConnectorError as error:
        raise error.os_error from None
    except OSError:
        raise
    except (aiohttp.ClientError, ValueError):
        return "no valid HTTP reply"


async def _get(http: aiohttp.ClientSession, url: URL, check: api.HealthCheck) -> str:
    """As a kubelet does, it follows a redirect only as long as that stays on the same host."""
    headers, after = dict(check.headers), ""
    for _ in range(_MAX_REDIRECTS):
        async with http.get(url, headers=headers, allow_redirects=False, ssl=False) as response:
            await response.content.read(2**16)  # So that a small reply is not cut off mid-write.
        status, location = response.status, response.headers.get("Location")
        if status in check.statuses:
            return ""
        target = url.join(URL(location)) if status in _REDIRECTS and location else None
        if target is None or target.host != url.host:
            passes = 200 <= status < 400 and not check.statuses
            return "" if passes else f"HTTP status {status}{after}"
        url, after = target, f" after a redirect to {target.raw_path[:100]}"
    return f"stopped after {_MAX_REDIRECTS} redirects"


async def _ask_health_service(where: str, service: str) -> str:
    socket.socket().close()  # gRPC would report our own lack of descriptors as UNAVAILABLE.
    request = health_pb2.HealthCheckRequest(service=service)
    async with grpc.aio.insecure_channel(f"dns:///{where}", _CHANNEL_OPTIONS) as channel:
        try:
            stub: Any = health_pb2_grpc.HealthStub(channel)
            response = await stub.Check(request)
        except grpc.aio.AioRpcError as error:
            return f"gRPC status {error.code().name}"
    statuses = health_pb2.HealthCheckResponse.ServingStatus
    if response.status == statuses.Value("SERVING"):
        return ""
    is_known = response.status in statuses.values()
    return f"it is {statuses.Name(response.status) if is_known else 'UNKNOWN'}"
