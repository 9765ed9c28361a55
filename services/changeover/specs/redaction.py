"""Which fields hold secrets, and messages without them.

A field is secret if it has the option `debug_redact`, or is one of those named here.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.struct_pb2 import Struct

from changeover import api
from changeover.specs.checks import checks_by_field
from changeover.specs.one_offs import ONE_OFF
from changeover.specs.predicates import M, copy_of

REDACTED = "<redacted>"

# Nobody can tell which of an app's variables are secret, so all of them are.
_SECRET_NAMES = ("env", "pod_template")
_SECRET_FIELDS = ("changeover.v1.Container.parameters", "changeover.v1.Download.uri")
# The messages that say whose secrets they hold. In any other, they are no one's.
_APP_OF: dict[type, Callable[[Any], str]] = {
    api.App: lambda app: app.spec.name,
    api.OneOff: lambda one_off: one_off.app,
    api.GetTaskResponse: lambda response: response.task.app,
    api.ListRolloutsResponse: lambda response: response.name,
}


def is_secret(field: Any) -> bool:
    return (
        field.GetOptions().debug_redact
        or field.name in _SECRET_NAMES
        or field.full_name in _SECRET_FIELDS
    )


def redacted(message: M, but_for: Callable[[str], bool] = lambda app: False) -> M:
    """With each secret value replaced, and the keys of a map kept. It may be the same message."""
    if _leads_to_secrets(message.DESCRIPTOR):
        message = copy_of(message)
        _redact(message, but_for)
    return message


def placeholders_in(spec: api.TaskSpec) -> list[str]:
    """The fields that show it to be a redacted copy."""
    found = [f"env[{name}]" for name in sorted(spec.env) if spec.env[name] == REDACTED]
    found += ["container.parameters"] * (REDACTED in spec.container.parameters)
    found += ["fetch"] * any(download.uri == REDACTED for download in spec.fetch)
    checks = checks_by_field(spec).items()
    found += [f"{field}.headers" for field, check in checks if REDACTED in check.headers.values()]
    return found + ["pod_template"] * (REDACTED in spec.pod_template.fields)


def _redact(message: Any, but_for: Callable[[str], bool]) -> None:
    app_of = _APP_OF.get(type(message))
    if app_of and but_for(app_of(message)):
        return
    if isinstance(message, api.GetTaskResponse) and message.task.owner == ONE_OFF:
        message.spec.command = REDACTED  # As it is in the OneOff itself.
    for field in _leads_to_secrets(message.DESCRIPTOR):
        value = getattr(message, field.name)
        is_map = field.message_type and field.message_type.GetOptions().map_entry
        if is_secret(field):
            _blank(message, field, is_map)
        elif field.is_repeated:
            for child in value.values() if is_map else value:
                _redact(child, but_for)
        elif message.HasField(field.name):
            _redact(value, but_for)


def _blank(message: Any, field: Any, is_map: bool) -> None:
    value = getattr(message, field.name)
    held = field.message_type.fields_by_name["value"] if is_map else field
    if isinstance(value, Struct) and value.fields:
        value.Clear()
        value[REDACTED] = None
    elif held.type != FieldDescriptor.TYPE_STRING:
        message.ClearField(field.name)
    elif field.is_repeated:
        for key in list(value) if is_map else range(len(value)):
            value[key] = REDACTED
    elif value:
        setattr(message, field.name, REDACTED)


@cache
def _leads_to_secrets(descriptor: Any) -> list[Any]:
    def leads(field: Any, seen: set[str]) -> bool:
        if is_secret(field):
            return True
        kind = field.message_type
        if kind is None or kind.full_name in seen:
            return False
        seen.add(kind.full_name)
        return any(leads(inner, seen) for inner in kind.fields)

    return [field for field in descriptor.fields if leads(field, set())]
