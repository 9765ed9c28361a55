"""What a benchmark found, beside its target."""

import contextlib
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.end_to_end.deployment import BIN, Deployment


@dataclass
class Figure:
    """One quantity, measured several times."""

    samples: list[float]
    unit: str

    @property
    def median(self):
        return statistics.median(self.samples)

    def __str__(self):
        digits = f"{self.median:,.0f}" if self.median >= 100 else f"{self.median:.3g}"
        return f"{digits} {self.unit}".replace(" /", "/").replace(" %", "%")


@dataclass
class Row:
    work: str
    ours: Figure
    at_least: float | None = None
    at_most: float | None = None
    other: Figure | None = None  # With one, the target is for the ratio.
    other_is: str = ""
    times_faster: bool = False  # The figures are durations, and the ratio is theirs over ours.

    @property
    def value(self):
        if self.other is None:
            return self.ours.median
        ratio = self.ours.median / self.other.median
        return 1 / ratio if self.times_faster else ratio

    @property
    def is_met(self):
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most

    def cells(self):
        unit = "x" if self.other else f" {self.ours.unit}".replace(" %", "%")
        bound = self.at_least if self.at_least is not None else self.at_most
        return [
            self.work,
            str(self.ours),
            f"{self.other_is}: {self.other}" if self.other else "",
            f"{self.value:.3g}x" if self.other else "",
            "" if bound is None else f"{'≤' if self.at_least is None else '≥'} {bound:g}{unit}",
            {True: "yes", False: "**no**", None: ""}[self.is_met],
        ]


def table(rows):
    lines = [["Work", "changeover", "Beside", "Ratio", "Target", "Met"], ["---"] * 6]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines + [row.cells() for row in rows])


def seconds_for(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


@contextlib.contextmanager
def deployed(*arguments, **settings):
    """`changeover up`, with its usual stores on this machine's disk."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Deployment(Path(folder), *arguments, **settings) as deployment,
    ):
        yield deployment


def simulated(hosts, programs=BIN, **settings):
    cluster = {"driver": "sim", "hosts": hosts, "zones": list("abc"), **settings}
    return deployed(config={"clusters": [cluster]}, programs=programs)
