"""Turns readings of ever-growing counters into what happened between them. Pure."""

from collections.abc import Mapping
from typing import NamedTuple

from changeover.bounce.analysis.sequential import Look, Traffic

Counters = Mapping[str, Traffic]  # By server or by series.


class Reading(NamedTuple):
    """One source's counters for both versions, at one moment."""

    canary: Counters
    stable: Counters
    generation: str = ""  # Readings of different ones, such as two processes, cannot be compared.


class Meter:
    """Follows one source. After a reset, both versions lose that look, so neither is favoured."""

    def __init__(self) -> None:
        self._last: Reading | None = None

    def read(self, reading: Reading) -> Look:
        last, self._last = self._last, reading
        if last is None or last.generation != reading.generation:
            return Look()
        canary, stable = _growth(last.canary, reading.canary), _growth(last.stable, reading.stable)
        if canary is None or stable is None:
            return Look()
        return Look(canary, stable)


def _growth(before: Counters, after: Counters) -> Traffic | None:
    """None if any has fallen. One that is new counts from here on, as its past is unknown."""
    total = Traffic()
    for name in sorted(before.keys() & after.keys()):
        requests = after[name].requests - before[name].requests
        errors = after[name].errors - before[name].errors
        if requests < 0 or errors < 0:
            return None
        total = total.plus(Traffic(requests, errors))
    return total
