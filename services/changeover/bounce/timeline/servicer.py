"""The RPCs of TimelineService."""

from changeover import api
from changeover.bounce.timeline.recorder import Recorder
from changeover.bounce.timeline.store import Timelines
from changeover.runtime.errors import not_found
from changeover.specs.units import nanos


class TimelineServicer:
    def __init__(self, timelines: Timelines, recorder: Recorder) -> None:
        self._timelines = timelines
        self._recorder = recorder

    async def GetTimeline(self, request: api.GetTimelineRequest) -> api.GetTimelineResponse:
        if not self._recorder.knows(request.app):
            raise not_found("app", request.app, self._timelines.apps)
        return self._timelines.since(request.app, nanos(request.start_time))
