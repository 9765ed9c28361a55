"""What a service declares about itself, so that the runtime need not know it by name."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from google.protobuf.descriptor import ServiceDescriptor

from changeover.runtime.auth.roles import Grants
from changeover.runtime.auth.scopes import Rules
from changeover.runtime.environment import Environment
from changeover.v1 import access_service_pb2, event_service_pb2

Loop = Callable[[], Coroutine[Any, Any, None]]


@dataclass(frozen=True)
class Service:
    """A service that has been built, for one term as leader."""

    # By the name of the gRPC service. Each has a method for each RPC, which takes the request.
    servicers: Mapping[str, object]
    loops: Sequence[Loop]
    is_ready: Callable[[], bool]
    load: Loop | None = None  # What is too slow for `build`. It ends before all else begins.
    # The calls that are open to a token that is limited to some apps.
    scope_rules: Rules = field(default_factory=dict)


@dataclass(frozen=True)
class ServiceDefinition:
    """What is known of a service before it is built. A standby serves from this alone."""

    name: str
    build: Callable[[Environment], Service]
    own_apis: Sequence[ServiceDescriptor]
    grants: Grants
    keeps_tokens: bool = False  # It serves AccessService, and the others follow its list.
    app_fields: Sequence[str] = ()  # Where its requests name an app, besides the usual places.
    run_event_loop: Callable[[Coroutine[Any, Any, None]], None] = asyncio.run

    @property
    def apis(self) -> list[ServiceDescriptor]:
        """Every gRPC service on its port."""
        access = access_service_pb2.DESCRIPTOR.services_by_name["AccessService"]
        events = event_service_pb2.DESCRIPTOR.services_by_name["EventService"]
        return [*self.own_apis, *([access] if self.keeps_tokens else []), events]


def joined(*parts: object) -> object:
    """One servicer from several objects, each of which has some of a gRPC service's RPCs."""
    rpcs = {name: getattr(part, name) for part in parts for name in dir(part) if name[0].isupper()}
    return SimpleNamespace(**rpcs)
