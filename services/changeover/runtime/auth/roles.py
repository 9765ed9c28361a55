"""Who may make which call."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf.descriptor_pb2 import MethodOptions

from changeover import api
from changeover.runtime.auth.scopes import Scope
from changeover.runtime.wire import SERVICES
from changeover.specs.text import enum_words

# By the words that people use for them. Besides these, each service is a role of its own.
ROLES = {
    word.replace("_", "-"): number
    for number, word in enum_words(api.Role.DESCRIPTOR).items()
    if number
}
ADMIN = "admin"

OPERATORS = (ADMIN, "operator")
SCHEDULERS = (*OPERATORS, "scheduler")

# The roles that may make a call, by `Service.Method` or `Service`. A call's own line comes first.
# Failing that, anyone may read, and a write goes by its service's line. A write with neither is
# refused to everyone.
Grants = Mapping[str, tuple[str, ...]]

_TOKEN_GRANTS = {
    "AccessService": (ADMIN,),
    "AccessService.ListTokens": (ADMIN,),
    "AccessService.WatchTokens": SERVICES,
}


@dataclass(frozen=True, eq=False)
class Identity:
    """Whose token a call came with."""

    name: str
    role: str
    scope: Scope | None = None  # If it is limited to some apps.

    @property
    def is_service(self) -> bool:
        return self.role in SERVICES

    @property
    def may_read_secrets(self) -> bool:
        """Every app's."""
        return self.scope is None and (self.role in OPERATORS or self.is_service)

    def may_read_secrets_of(self, app: str) -> bool:
        if self.scope is None:
            return self.may_read_secrets
        return self.role in OPERATORS and self.scope.covers(app)


def is_write(method: Any) -> bool:
    return bool(method.GetOptions().idempotency_level != MethodOptions.NO_SIDE_EFFECTS)


def roles_for(method: Any, grants: Grants) -> tuple[str, ...]:
    service, grants = method.containing_service.name, {**_TOKEN_GRANTS, **grants}
    usual = grants.get(service, ()) if is_write(method) else (*ROLES, *SERVICES)
    return grants.get(f"{service}.{method.name}", usual)


def denial(identity: Identity, method: str, allowed: tuple[str, ...]) -> str:
    if roles := [role for role in allowed if role in ROLES]:
        needs = f"needs the role {' or '.join(roles)}"
    elif len(allowed) == 1:
        needs = f"is for the {allowed[0]} service alone"
    else:
        needs = "is for changeover's own services" if allowed else "is open to no one"
    return f"{method} {needs}, and the token {identity.name!r} has the role {identity.role}"
