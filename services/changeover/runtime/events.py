"""What a service did and why, for people: stored, logged, and served as EventService."""

from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence

import structlog

from changeover import api
from changeover.runtime.auth.audit import token_name
from changeover.runtime.clock import Clock
from changeover.runtime.rpc.paging import numbered, page
from changeover.runtime.rpc.watch import Feed, Part
from changeover.runtime.storage.store import Store
from changeover.specs.units import timestamp

KEPT_EVENTS = 10_000
_LONGEST_MESSAGE = 4096
_MOST_TASK_IDS = 1000


class EventLog:
    """One service's latest events, and the RPCs of EventService."""

    def __init__(self, service: str, clock: Clock, store: Store) -> None:
        self.listeners: list[Callable[[api.Event], None]] = []
        self._service = service
        self._clock = clock
        self._store = store
        self._events = store.load("event", api.Event)
        self._sequence = int(max(self._events, default=0))
        self._by_type = defaultdict[str, deque[str]](deque)
        for key, event in self._events.items():
            self._by_type[event.type].append(key)
        self._feed = Feed[str](clock)
        self._log = structlog.get_logger(service=service)

    def record(
        self,
        kind: str,
        message: str,
        *,
        app: str = "",
        host: str = "",
        task_ids: Sequence[str] = (),
        actor: str = "",
    ) -> None:
        self._sequence += 1
        key, message = numbered(self._sequence), message[:_LONGEST_MESSAGE]
        event = self._events[key] = api.Event(
            sequence=self._sequence,
            time=timestamp(self._clock()),
            service=self._service,
            type=kind,
            message=message,
            app=app,
            host=host,
            task_ids=task_ids[:_MOST_TASK_IDS],
            actor=actor,
            token_name=token_name.get(),
        )
        self._store.put("event", key, event)
        self._feed.touch(key)
        self._by_type[kind].append(key)
        if len(self._events) > KEPT_EVENTS:
            # From the commonest type, so that a flood pushes out only its own kind.
            expired = max(self._by_type.values(), key=len).popleft()
            del self._events[expired]
            self._store.delete("event", expired)
        subjects = {"app": app, "host": host, "actor": actor, "token_name": token_name.get()}
        self._log.info(message, type=kind, **{k: v for k, v in subjects.items() if v})
        for listener in self.listeners:
            listener(event)

    async def ListEvents(self, request: api.ListEventsRequest) -> api.ListEventsResponse:
        keys = self._matching(self._events, request.filter)
        events, token = page(keys, request, self._events.__getitem__)
        return api.ListEventsResponse(events=events, next_page_token=token)

    def WatchEvents(
        self, request: api.WatchEventsRequest
    ) -> AsyncIterator[api.WatchEventsResponse]:
        def render(part: Part[str]) -> api.WatchEventsResponse:
            keys = self._matching(part.keys, request.filter)
            return api.WatchEventsResponse(events=[self._events[key] for key in keys])

        after = numbered(request.after_sequence)
        return self._feed.watch(lambda: [key for key in self._events if key > after], render)

    def _matching(self, keys: Iterable[str], wanted: api.EventFilter) -> list[str]:
        return [
            key
            for key in keys
            if (event := self._events.get(key))
            and wanted.audit == event.type.startswith("audit.")
            and wanted.app in ("", event.app)
            and wanted.host in ("", event.host)
        ]
