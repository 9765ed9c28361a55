"""Every app's points and marks, within their bounds, in memory and in the store."""

import asyncio
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence

from google.protobuf.message import Message

from changeover import api
from changeover.bounce.timeline.thinning import MOST_POINTS, Point, thinned
from changeover.runtime.environment import Environment
from changeover.runtime.rpc.paging import numbered
from changeover.specs.units import DAY, nanos, set_time

MOST_MARKS = 100
_POINT, _MARK = "timeline_point", "timeline_mark"
_SAVE_SECONDS = 2


class Timelines:
    """Each point and mark is a stored record of its own, so a change costs one small write."""

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._points = defaultdict[str, list[Point]](list)
        self._marks = defaultdict[str, list[api.TimelineMark]](list)
        self._unsaved: dict[tuple[str, str], Message | None] = {}
        self._has_unsaved = asyncio.Event()
        for key, point in env.store.load(_POINT, api.TimelinePoint).items():
            self._points[key.rpartition("/")[0]].append(_packed(point))
        for key, mark in env.store.load(_MARK, api.TimelineMark).items():
            self._marks[key.rpartition("/")[0]].append(mark)

    @property
    def apps(self) -> list[str]:
        return list({**self._points, **self._marks})

    def has_points(self, app: str) -> bool:
        return app in self._points

    def add_point(self, app: str, point: api.TimelinePoint) -> None:
        points = self._points[app]
        time = self._time_after(points[-1].time if points else 0)
        set_time(point.time, time)
        points.append(_packed(point))
        self._save(_POINT, app, time, point)
        while len(points) > 1 and points[1].time <= time - DAY:
            self._save(_POINT, app, points.pop(0).time, None)
        if len(points) > MOST_POINTS:
            self._points[app] = thinned(points)
            for dropped in sorted(set(points).difference(self._points[app])):
                self._save(_POINT, app, dropped.time, None)

    def add_mark(self, app: str, mark: api.TimelineMark) -> None:
        marks = self._marks[app]
        time = self._time_after(nanos(marks[-1].time) if marks else 0)
        set_time(mark.time, time)
        marks.append(mark)
        self._save(_MARK, app, time, mark)
        while len(marks) > MOST_MARKS or nanos(marks[0].time) <= time - DAY:
            self._save(_MARK, app, nanos(marks.pop(0).time), None)

    def forget(self, app: str) -> None:
        for point in self._points.pop(app, ()):
            self._save(_POINT, app, point.time, None)
        for mark in self._marks.pop(app, ()):
            self._save(_MARK, app, nanos(mark.time), None)

    def since(self, app: str, start: int) -> api.GetTimelineResponse:
        start = max(start, self._env.clock() - DAY)
        points: Sequence[Point] = self._points.get(app, ())
        first = max(bisect_right(points, start, key=_time_of) - 1, 0)
        response = api.GetTimelineResponse(
            marks=[mark for mark in self._marks.get(app, ()) if nanos(mark.time) >= start]
        )
        for point in points[first:]:
            response.points.add().MergeFromString(point.encoded)
        return response

    async def run(self) -> None:
        """Saves in batches. The reconcile loop waits for the store, which we must not keep busy."""
        while True:
            await self._has_unsaved.wait()
            await asyncio.sleep(_SAVE_SECONDS)
            self._has_unsaved.clear()
            unsaved, self._unsaved = self._unsaved, {}
            for (kind, key), message in unsaved.items():
                self._env.store.put(kind, key, message)

    def _time_after(self, latest: int) -> int:
        """Times are keys, so they grow even if the clock stands still or steps back."""
        return max(self._env.clock(), latest + 1)

    def _save(self, kind: str, app: str, time: int, message: Message | None) -> None:
        self._unsaved[kind, f"{app}/{numbered(time)}"] = message
        self._has_unsaved.set()


def _time_of(point: Point) -> int:
    return point.time


def _packed(point: api.TimelinePoint) -> Point:
    encoded = point.SerializeToString()
    return Point(nanos(point.time), point.available, point.floor, point.follows_gap, encoded)
