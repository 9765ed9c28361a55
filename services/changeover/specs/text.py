"""Small pieces of the sentences that people read."""

import difflib
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, Protocol


class ProtoEnum(Protocol):
    @property
    def DESCRIPTOR(self) -> Any: ...  # noqa: N802


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def listed(names: Sequence[str], most: int = 5) -> str:
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def suggestion(typed: str, known: Iterable[str]) -> str:
    """A clause that names the nearest known name, or nothing if none is near."""
    by_lowercase = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(typed[:200].lower(), by_lowercase, n=1)
    return f"; did you mean {by_lowercase[nearest[0]]!r}?" if nearest else ""


@cache
def enum_words(descriptor: Any) -> dict[int, str]:
    """Each value without its prefix, in lower case: STATE_ROLLED_BACK is `rolled_back`."""
    prefix = descriptor.values[0].name.removesuffix("UNSPECIFIED")
    return {value.number: value.name.removeprefix(prefix).lower() for value in descriptor.values}


def word(enum: ProtoEnum, value: int) -> str:
    return enum_words(enum.DESCRIPTOR).get(value, "unknown").replace("_", " ")
