"""Chooses which of a timeline's points to keep, so that it stays small and still shows its dips."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from changeover.specs.units import MILLISECOND

MOST_POINTS = 400
_KEPT_WHOLE = 100  # The latest.
_KEPT_THINNED = 200


class Point(NamedTuple):
    """A TimelinePoint, with what thinning needs of it. As a message it would be twice the size."""

    time: int
    available: int
    floor: int
    follows_gap: bool
    encoded: bytes


def thinned(points: Sequence[Point]) -> list[Point]:
    """Cuts the older points into the shortest stretches of time that leave few enough."""
    older, latest = points[:-_KEPT_WHOLE], points[-_KEPT_WHOLE:]
    kept, stretch = list(older), 64 * MILLISECOND
    while len(kept) > _KEPT_THINNED:
        kept = [point for inside in _cut(kept, stretch) for point in _telling(inside)]
        stretch *= 2
    return [*kept, *latest]


def _cut(points: list[Point], stretch: int) -> list[list[Point]]:
    return [list(inside) for _, inside in groupby(points, lambda point: point.time // stretch)]


def _telling(points: list[Point]) -> list[Point]:
    """The worst of one stretch, and how it ends. The two lows differ only if the floor moved."""
    places = range(len(points))
    fewest = min(places, key=lambda place: points[place].available)
    tightest = min(places, key=lambda place: points[place].available - points[place].floor)
    gaps = [place for place in places if points[place].follows_gap]
    # With the point after a low, a short dip does not come to look like a long one.
    wanted = {fewest, fewest + 1, tightest, tightest + 1, *gaps[:1], places[-1]}
    return [points[place] for place in places if place in wanted]
