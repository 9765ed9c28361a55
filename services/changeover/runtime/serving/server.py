"""Runs one replica of a service as a process: its ports, its log and its shutdown."""

import asyncio
import contextlib
import gc
import os
import signal
import sys
from dataclasses import asdict
from typing import Any

import grpc
import prometheus_client
import structlog
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from changeover.internal.v1.config_pb2 import Config, ReplicaConfig
from changeover.runtime import descriptors
from changeover.runtime.auth.credentials import Credentials
from changeover.runtime.config.home import Home, Registration, SetupError, process_name
from changeover.runtime.config.loading import replicas_of
from changeover.runtime.config.tls import Tls, check_exposure, is_loopback, server_credentials
from changeover.runtime.definition import ServiceDefinition
from changeover.runtime.errors import ServiceError
from changeover.runtime.serving.dispatch import MAX_OPEN_WATCHES
from changeover.runtime.serving.replica import Replica
from changeover.runtime.storage.backends import backend_of
from changeover.runtime.storage.interface import Backend
from changeover.runtime.storage.store import StorageError
from changeover.runtime.wire import MAX_MESSAGE_BYTES
from changeover.specs.addresses import split_address

_SHUTDOWN_SECONDS = 0.5
_IDLE_MILLISECONDS = 3000
_SERVER_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Or two servers silently share a port.
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Notice a caller that vanished without closing its stream.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # And let callers notice the same of us.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.keepalive_permit_without_calls", 1),
)


def serve(
    definition: ServiceDefinition,
    number: int,
    config: Config,
    home: Home,
    *,
    allow_plaintext: bool,
    stop_with_stdin: bool,
) -> None:
    """Until SIGTERM or SIGINT; or until standard input closes, if a supervisor holds it."""
    _configure_log()
    descriptors.raise_limit()
    name = definition.name
    collect_garbage_seldom()
    own, tls = replicas_of(config, name)[number - 1], Tls.of(config)
    check_exposure(config, own, allow_plaintext)
    Credentials.of(name, config, home)  # A standby must not find them wanting only when it leads.
    registration = Registration(os.getpid(), own.address, own.metrics, asdict(tls) if tls else None)
    with home.register(process_name(name, number), registration):
        try:
            backend = backend_of(name, config, home)
        except StorageError as error:
            raise SetupError(f"the {name} service cannot open its store: {error}") from None
        try:
            definition.run_event_loop(
                _serve(definition, own, config, home, backend, stop_with_stdin)
            )
        except ExceptionGroup as errors:
            raise _first_of(errors.subgroup(SetupError) or errors) from None


def collect_garbage_seldom() -> None:
    """A batch makes many objects and few cycles, so collecting every 700 of them is wasted work."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


async def _serve(
    definition: ServiceDefinition,
    own: ReplicaConfig,
    config: Config,
    home: Home,
    backend: Backend,
    stop_with_stdin: bool,
) -> None:
    stopping, log = _stop_signal(stop_with_stdin), structlog.get_logger(service=definition.name)
    health_servicer: Any = health.aio.HealthServicer()

    async def set_serving(serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for each in ("", *(api.full_name for api in definition.apis)):
            await health_servicer.set(each, statuses.SERVING if serving else statuses.NOT_SERVING)

    await set_serving(False)
    replica = Replica(definition, own.address, config, home, backend, set_serving)
    server = _grpc_server(definition, replica, health_servicer)
    try:
        if config.HasField("tls"):
            server.add_secure_port(own.listen, server_credentials(config))
        else:
            server.add_insecure_port(own.listen)
    except RuntimeError:
        raise SetupError(f"cannot listen on {own.listen}; is the port in use?") from None
    _serve_metrics(replica, config, own.metrics)
    await server.start()
    log.info("listening", address=own.listen, metrics=own.metrics)
    async with asyncio.TaskGroup() as group:
        work = [group.create_task(replica.stalls.run()), group.create_task(replica.run())]
        try:
            await stopping.wait()
        finally:
            await health_servicer.enter_graceful_shutdown()
            await server.stop(_SHUTDOWN_SECONDS)
        await replica.flush()
        for task in work:
            task.cancel()
    log.info("stopped")


def _first_of(error: BaseException) -> BaseException:
    return _first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _stop_signal(stop_with_stdin: bool) -> asyncio.Event:
    stopping, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)

    def supervisor_gone() -> None:
        loop.remove_reader(sys.stdin)
        stopping.set()

    if stop_with_stdin:
        loop.add_reader(sys.stdin, supervisor_gone)
    return stopping


class _StandardError:
    """A full disk, or a reader that has gone, costs a service its log and not its life."""

    def _write(self, line: str) -> None:
        with contextlib.suppress(OSError):
            os.write(2, f"{line}\n".encode())

    debug = info = warning = error = critical = _write


def _configure_log() -> None:
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso", key="time"),
            structlog.processors.format_exc_info,
            structlog.processors.EventRenamer("message"),
            structlog.processors.JSONRenderer(),
        ],
        logger_factory=lambda *_: _StandardError(),
        cache_logger_on_first_use=True,
    )


def _grpc_server(
    definition: ServiceDefinition, replica: Replica, health_servicer: Any
) -> grpc.aio.Server:
    connections = descriptors.shares().connections
    options = [*_SERVER_OPTIONS, ("grpc.max_allowed_incoming_connections", connections)]
    if connections < MAX_OPEN_WATCHES:  # Or watchers that were refused would keep their places.
        options.append(("grpc.max_connection_idle_ms", _IDLE_MILLISECONDS))
    server = grpc.aio.server(options=options)
    handlers = {
        api.full_name: {
            method.name: _handler(
                replica, f"/{api.full_name}/{method.name}", method.server_streaming
            )
            for method in api.methods
        }
        for api in definition.apis
    }
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(*service) for service in handlers.items()]
    )
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    names = [*handlers, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    return server


def _handler(replica: Replica, path: str, streams: bool) -> Any:
    async def call(request: bytes, context: Any) -> bytes | None:
        try:
            return await replica.call(path, request, context.invocation_metadata())
        except ServiceError as error:
            await context.abort_with_status(error.to_status())
            return None

    async def stream(request: bytes, context: Any) -> None:
        try:
            await replica.stream(path, request, context.invocation_metadata(), context.write)
        except ServiceError as error:
            await context.abort_with_status(error.to_status())

    if streams:
        return grpc.unary_stream_rpc_method_handler(stream)
    return grpc.unary_unary_rpc_method_handler(call)


def _serve_metrics(replica: Replica, config: Config, address: str) -> None:
    registry = prometheus_client.CollectorRegistry()
    registry.register(replica)
    prometheus_client.ProcessCollector(registry=registry)
    host, port = split_address(address)
    tls: dict[str, Any] = {}
    if config.HasField("tls") and not is_loopback(address):
        tls = {"certfile": config.tls.certificate_file, "keyfile": config.tls.key_file}
        tls |= {"client_cafile": config.tls.ca_file, "client_auth_required": config.tls.mutual}
    try:
        prometheus_client.start_http_server(port, host.strip("[]"), registry, **tls)
    except OSError as error:
        raise SetupError(f"cannot serve metrics on {address}: {error.strerror}") from None
