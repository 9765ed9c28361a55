"""What happens around every call: access, fencing, audit, durability, errors and metrics."""

import asyncio
import contextlib
import re
import time
from collections import Counter as Tally
from collections.abc import AsyncGenerator, Callable
from functools import cache, lru_cache
from typing import Any

from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message
from prometheus_client import Counter, Histogram

from changeover.internal.v1 import state_pb2
from changeover.runtime import descriptors
from changeover.runtime.auth import audit, roles
from changeover.runtime.auth.audit import actor
from changeover.runtime.auth.credentials import digest_of
from changeover.runtime.auth.roles import Identity
from changeover.runtime.auth.scopes import Scope, harmless
from changeover.runtime.definition import Service, ServiceDefinition
from changeover.runtime.environment import Environment
from changeover.runtime.errors import Code, ServiceError, refused
from changeover.runtime.rpc.call_fencing import NUMBER_KEY, LateCalls
from changeover.runtime.serving.tokens import PREFIX, TokenFollower, TokenRegister
from changeover.runtime.wire import (
    ACTOR_KEY,
    AUTHORIZATION_KEY,
    CALLER_KEY,
    SERVICES,
    Metadata,
)
from changeover.specs.redaction import redacted
from changeover.specs.request_limits import check_list_sizes
from changeover.specs.validation import InvalidInputError, invalid

__all__ = ["Dispatcher", "Method", "actor"]

MAX_OPEN_CALLS = 6000  # For each token, streams included.
MAX_OPEN_WATCHES = 4000  # Fewer, so that watchers never leave their token unable to act.
MAX_CALLER_NAMES = 1000


class Method:
    """One RPC, with its handler and who may call it."""

    def __init__(
        self, descriptor: MethodDescriptor, servicer: object, grants: roles.Grants
    ) -> None:
        self.name: str = descriptor.name
        self.handler: Callable[[Any], Any] = getattr(servicer, descriptor.name)
        self.request_type: type[Message] = message_factory.GetMessageClass(descriptor.input_type)
        self.streams: bool = descriptor.server_streaming
        self.writes = roles.is_write(descriptor)
        self.roles = roles.roles_for(descriptor, grants)
        # A report only tells of a change, which has happened whether or not it can be stored.
        self.asks_for_change = self.writes and self.name != "ReportEngine"


class Dispatcher:
    """A service seen from outside: bytes in, bytes out, and every failure a ServiceError."""

    def __init__(self, env: Environment, definition: ServiceDefinition, service: Service) -> None:
        self._env = env
        self._definition = definition
        self._service = service
        self._tokens = TokenRegister(env) if definition.keeps_tokens else TokenFollower(env)
        servicers = {"EventService": env.events, "AccessService": self._tokens, **service.servicers}
        self.methods = {
            f"/{api.full_name}/{method.name}": Method(
                method, servicers[api.name], definition.grants
            )
            for api in definition.apis
            for method in api.methods
        }
        self._scope_rules = {**harmless("ListEvents", "WatchEvents"), **service.scope_rules}
        self._epochs = env.store.load("caller", state_pb2.Counter)
        self._late_calls = LateCalls(env.store)
        self._open_calls = Tally[str]()
        self._open_streams = Tally[str]()
        calls = Counter(
            "changeover_rpc_calls", "Calls answered.", ["method", "code"], registry=env.metrics
        )
        seconds = Histogram(
            "changeover_rpc_seconds", "Time to answer a call.", ["method"], registry=env.metrics
        )
        self._calls, self._seconds = cache(calls.labels), cache(seconds.labels)

    async def run(self) -> None:
        """Run the store and the service's loops. One that fails takes the service down with it."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._env.store.run())
            await self._env.store.settle()  # The new epoch is stored before anyone hears of it.
            for loop in (self._tokens.run, *self._service.loops):
                group.create_task(loop())

    async def call(self, path: str, payload: bytes, metadata: Metadata) -> bytes:
        method, headers, started = self.methods[path], dict(metadata), time.perf_counter()
        is_on_record = False
        try:
            identity = self._identify(headers) or await self._identify_patiently(headers)
            request = self._admit(method, identity, payload, headers)
            if identity.scope:
                await self._require_in_scope(method, identity.name, identity.scope, request)
            is_on_record = method.asks_for_change and self._begin_change(method, identity, request)
            self._open_calls[identity.name] += 1
            try:
                response: Message = await method.handler(request)
                if method.writes:
                    await self._env.store.commit()
            finally:
                self._open_calls[identity.name] -= 1
        except Exception as error:
            raise self._failure(method, error, is_on_record) from None
        self._calls(method.name, "OK").inc()
        self._seconds(method.name).observe(time.perf_counter() - started)
        return _as_shown_to(identity, response).SerializeToString()

    async def stream(self, path: str, payload: bytes, metadata: Metadata) -> AsyncGenerator[bytes]:
        method, headers = self.methods[path], dict(metadata)
        is_on_record = False
        try:
            identity = self._identify(headers) or await self._identify_patiently(headers)
            request = self._admit(method, identity, payload, headers)
            if identity.scope:
                await self._require_in_scope(method, identity.name, identity.scope, request)
            is_on_record = method.asks_for_change and self._begin_change(method, identity, request)
            self._open_calls[identity.name] += 1
            self._open_streams[identity.name] += 1
            try:
                async with contextlib.aclosing(method.handler(request)) as responses:
                    async for response in responses:
                        if not self._identify(headers):  # It may have been revoked meanwhile.
                            await self._identify_patiently(headers)
                        # An engine is told what to run, secrets and all.
                        shown = response if method.writes else _as_shown_to(identity, response)
                        yield shown.SerializeToString()
            finally:
                self._open_calls[identity.name] -= 1
                self._open_streams[identity.name] -= 1
        except Exception as error:
            raise self._failure(method, error, is_on_record) from None
        self._calls(method.name, "OK").inc()

    def _identify(self, headers: dict[str, str]) -> Identity | None:
        digest = digest_of(_token_in(headers))
        return self._env.credentials.known.get(digest) or self._tokens.identify(digest)

    async def _identify_patiently(self, headers: dict[str, str]) -> Identity:
        is_named = _token_in(headers).startswith(PREFIX)
        if is_named:
            await self._tokens.catch_up()
        if identity := self._identify(headers):
            return identity
        raise ServiceError(
            Code.UNAUTHENTICATED,
            "the token has been revoked, or was never issued here"
            if is_named
            else "the token is missing or wrong: send the header 'authorization: Bearer TOKEN', "
            "with the token that `changeover token` prints",
        )

    def _admit(
        self, method: Method, identity: Identity, payload: bytes, headers: dict[str, str]
    ) -> Message:
        actor.set(audit.actor_of(identity.name, headers.get(ACTOR_KEY, "")))
        audit.token_name.set(identity.name)
        audit.token_role.set(identity.role)
        if identity.role not in method.roles:
            raise self._denied(roles.denial(identity, method.name, method.roles))
        if self._open_calls[identity.name] >= MAX_OPEN_CALLS and not identity.is_service:
            message = (
                f"the token {identity.name!r} has {MAX_OPEN_CALLS} calls and watches open here; "
                "wait for some, or use more tokens"
            )
            raise ServiceError(Code.RESOURCE_EXHAUSTED, message, "TOO_MANY_CALLS")
        if method.streams and not (method.writes or identity.is_service):
            self._require_room_to_watch(identity.name)
        if CALLER_KEY in headers:
            caller, epoch = self._fence(identity, headers[CALLER_KEY])
            if method.writes and NUMBER_KEY in headers:
                self._late_calls.refuse_if_late(caller, epoch, headers[NUMBER_KEY])
        try:
            request = method.request_type.FromString(payload)
        except DecodeError:
            raise invalid("", f"the request is not a {method.request_type.__name__}") from None
        check_list_sizes(request, len(payload))
        request.DiscardUnknownFields()
        return request

    async def _require_in_scope(
        self, method: Method, token: str, scope: Scope, request: Message
    ) -> None:
        rule = self._scope_rules.get(method.name)
        if objection := await scope.objection(method.name, rule, request):
            raise self._denied(f"the token {token!r} {objection}")

    def _denied(self, why: str) -> ServiceError:
        self._env.events.record("audit.denied", why, actor=actor.get())
        return ServiceError(Code.PERMISSION_DENIED, why)

    def _require_room_to_watch(self, token: str) -> None:
        if self._open_streams[token] >= MAX_OPEN_WATCHES:
            why = f"the token {token!r} has {MAX_OPEN_WATCHES} watches open here; use more tokens"
        elif descriptors.are_half_used():
            why = (
                f"half of this service's {descriptors.limit()} file descriptors are in use, so it "
                "takes no more watches; raise its `ulimit -n`, or share connections"
            )
        else:
            return
        raise ServiceError(Code.RESOURCE_EXHAUSTED, why, "TOO_MANY_CALLS")

    def _fence(self, identity: Identity, header: str) -> tuple[str, int]:
        """Refuse a call from an earlier life of its caller, which may have been long delayed."""
        name, epoch = _parse_caller(header)
        if name in SERVICES and name != identity.name:
            raise invalid(CALLER_KEY, f"{name!r} is the name of one of changeover's services")
        key = f"{identity.name}/{name}"  # Or one token could lock another's holder out.
        latest = self._epochs[key].value if key in self._epochs else -1
        if epoch < latest:
            raise refused("STALE_EPOCH", f"{name} has restarted since it made this call")
        if epoch > latest and identity.role != "read-only":
            in_use = sum(each.startswith(f"{identity.name}/") for each in self._epochs)
            if latest < 0 and in_use >= MAX_CALLER_NAMES:
                message = f"{MAX_CALLER_NAMES} caller names are in use; keep yours across restarts"
                raise ServiceError(Code.RESOURCE_EXHAUSTED, message)
            self._epochs[key] = state_pb2.Counter(value=epoch)
            self._env.store.put("caller", key, self._epochs[key])
        return key, epoch

    def _begin_change(self, method: Method, identity: Identity, request: Message) -> bool:
        """Record who asks first, so that no crash can keep the change and lose that.

        What the services ask of one another follows from these, and has events of its own.
        """
        self._env.store.require_writable()
        if identity.is_service or getattr(request, "validate_only", False):
            return False
        text, app, host = audit.describe(request, self._definition.app_fields)
        self._env.events.record(f"audit.{method.name}", text, app=app, host=host, actor=actor.get())
        return True

    def _failure(self, method: Method, error: Exception, is_on_record: bool) -> ServiceError:
        if isinstance(error, ServiceError) and error.is_misdirected:
            # It is about a peer. Passed on as it is, it would send our caller to that peer.
            failure = ServiceError(error.code, error.message, "DEPENDENCY_UNAVAILABLE")
        elif isinstance(error, ServiceError):
            failure = error
        elif isinstance(error, InvalidInputError):
            failure = ServiceError(Code.INVALID_ARGUMENT, str(error), violations=error.violations)
        else:
            failure = ServiceError(Code.INTERNAL, self._env.report_bug(error, method=method.name))
        self._calls(method.name, failure.code.name).inc()
        if is_on_record:
            outcome = f"{method.name} ended in {failure.reason}"
            self._env.events.record("audit.failed", outcome, actor=actor.get())
        return failure


def _as_shown_to(identity: Identity, response: Message) -> Message:
    if identity.may_read_secrets:
        return response
    return redacted(response, but_for=identity.may_read_secrets_of)


def _token_in(headers: dict[str, str]) -> str:
    scheme, _, token = headers.get(AUTHORIZATION_KEY, "").partition(" ")
    return token if scheme.lower() == "bearer" else ""


@lru_cache(1024)
def _parse_caller(header: str) -> tuple[str, int]:
    match = re.fullmatch(r"([\w.-]{1,64})/([0-9]{1,18})", header)
    if not match:
        raise invalid(CALLER_KEY, "must be NAME/EPOCH")
    return match[1], int(match[2])
