"""Collects everything that is wrong with an input, so that it can all be reported at once."""

import re
from collections.abc import Sequence
from types import TracebackType
from typing import NamedTuple, Self

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

from changeover.specs.text import ProtoEnum, enum_words
from changeover.specs.units import DAY, SECOND, exact, format_duration, nanos

MAX_DURATION = 3650 * DAY
MAX_TIME = 200 * 365 * DAY  # Far enough inside 64 bits of nanoseconds to add any duration.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")


class Violation(NamedTuple):
    """One thing that is wrong with one field."""

    field: str
    description: str

    def __str__(self) -> str:
        return f"{self.field}: {self.description}" if self.field else self.description


class InvalidInputError(ValueError):
    """Everything that is wrong with an input."""

    def __init__(self, violations: Sequence[Violation]) -> None:
        super().__init__("; ".join(map(str, violations)))
        self.violations = violations


def invalid(field: str, description: str) -> InvalidInputError:
    return InvalidInputError([Violation(field, description)])


class Problems:
    """As a context manager, raises InvalidInputError on leaving if anything was added."""

    def __init__(self, prefix: str = "", found: list[Violation] | None = None) -> None:
        self._prefix = prefix
        self.found = [] if found is None else found

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        if kind is None and self.found:
            raise InvalidInputError(self.found[:20])

    def under(self, field: str) -> "Problems":
        return Problems(self._path(field), self.found)

    def add(self, field: str, description: str) -> None:
        self.found.append(Violation(self._path(field), description))

    def require(self, holds: object, field: str, description: str) -> bool:
        if not holds:
            self.add(field, description)
        return bool(holds)

    def name(self, field: str, value: str, longest: int = 128) -> None:
        """Names end up in paths, URLs and terminals, so they are kept plain."""
        if not value:
            self.add(field, "is required")
        elif len(value) > longest:
            self.add(field, f"must be at most {longest} characters")
        elif not _NAME.fullmatch(value):
            self.add(
                field,
                f"{value!r} must start with a letter or digit, then only those or . _ -",
            )

    def text(self, field: str, value: str, longest: int) -> None:
        self.require(len(value.encode()) <= longest, field, f"must be at most {longest} bytes")
        self.require("\0" not in value, field, "must not contain a NUL character")

    def between(self, field: str, value: float, least: float, most: float) -> bool:
        if least <= value <= most:
            return True
        self.add(field, f"must be between {least} and {most}, not {value}")
        return False

    def thousandths(self, field: str, value: float) -> None:
        if self.between(field, value, 0, 10**9):
            self.require(
                (exact(value) * 1000).denominator == 1, field, "must be a multiple of 0.001"
            )

    def duration(self, field: str, value: Duration, least: int = 0) -> None:
        self._fraction(field, value)
        if nanos(value) < least:
            self.add(field, f"must be at least {format_duration(least)}")
        self.require(nanos(value) <= MAX_DURATION, field, "must be at most ten years")

    def time(self, field: str, value: Timestamp) -> None:
        self._fraction(field, value)
        self.require(0 <= nanos(value) <= MAX_TIME, field, "must be between 1970 and 2169")

    def enum(self, field: str, enum: ProtoEnum, value: int, required: bool = False) -> bool:
        words = enum_words(enum.DESCRIPTOR)
        if value in words and (value or not required):
            return True
        self.add(field, f"must be one of {', '.join(list(words.values())[1:])}")
        return False

    def _fraction(self, field: str, value: Duration | Timestamp) -> None:
        """Protobuf carries any number here, and then cannot print it."""
        if not (0 <= value.nanos < SECOND and value.seconds >= 0) and nanos(value) >= 0:
            self.add(field, "must have `nanos` between 0 and 999999999")

    def _path(self, field: str) -> str:
        return f"{self._prefix}.{field}" if self._prefix and field else self._prefix or field
