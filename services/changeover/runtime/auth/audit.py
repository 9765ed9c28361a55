"""Who is asking, and the few words that the audit trail keeps of what they asked."""

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any
from urllib.parse import unquote

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message

from changeover.runtime.auth.roles import ADMIN
from changeover.specs.redaction import is_secret
from changeover.specs.text import enum_words
from changeover.specs.units import format_duration, nanos

# Who the current call is from, for people to read. Some of it is the caller's own word.
actor: ContextVar[str] = ContextVar("actor", default="")
# The name of the current call's token, which is proven.
token_name: ContextVar[str] = ContextVar("token_name", default="")
token_role: ContextVar[str] = ContextVar("token_role", default="")

_DEEPEST = 3
_MOST_ITEMS = 3
_MOST_FIELDS = 16
_LONGEST_VALUE = 100
# Where a request may name its app or its hosts.
_APP_FIELDS = ("spec.name", "app", "record.app", "apps.app", "groups.app", "group.app")


@lru_cache(1024)
def actor_of(token: str, claimed: str) -> str:
    """The admin token is shared by whoever can read its file, so its name says little."""
    claimed = unquote(claimed[:768])[:64]
    if not claimed or claimed == token:
        return token
    return claimed if token == ADMIN else f"{token} ({claimed})"


def describe(request: Message, app_fields: Sequence[str]) -> tuple[str, str, str]:
    """The request in short, at a cost that does not grow with it; and its app and its host."""
    values: dict[str, list[str]] = {}
    for path, value in _values(request, "", _DEEPEST):
        if path not in values and len(values) == _MOST_FIELDS:
            break
        values.setdefault(path, []).append(value)

    def sole(*paths: str) -> str:
        return next((values[path][0] for path in paths if len(values.get(path, ())) == 1), "")

    text = " ".join(f"{path}={','.join(found)}" for path, found in values.items())
    return (
        text or "an empty request",
        sole(*app_fields, *_APP_FIELDS),
        sole("hosts"),
    )


def _values(message: Message, prefix: str, depth: int) -> Iterator[tuple[str, str]]:
    for field, value in message.ListFields():
        if not _is_told(field):
            continue
        path = prefix + field.name
        items = value[:_MOST_ITEMS] if field.is_repeated else (value,)
        for item in items:
            if isinstance(item, Duration):
                yield path, format_duration(nanos(item))
            elif field.message_type:
                yield from _values(item, f"{path}.", depth - 1) if depth else ()
            elif field.enum_type:
                yield path, enum_words(field.enum_type).get(item, str(item))
            else:
                yield path, str(item)[:_LONGEST_VALUE]
        if field.is_repeated and len(value) > _MOST_ITEMS:
            yield path, f"({len(value)} in all)"


@cache
def _is_told(field: Any) -> bool:
    """Not what a task runs, nor URLs: people put passwords in both."""
    kind = field.message_type
    if kind and (kind.GetOptions().map_entry or kind.name in ("TaskSpec", "Revision")):
        return False
    return not (is_secret(field) or field.name == "request_id" or field.name.endswith("url"))
