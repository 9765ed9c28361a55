"""Shares reads among viewers. A topic is a set of rows, read once however many look at it."""

import asyncio
import contextlib
import json
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass, field

import structlog
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from changeover.runtime.errors import Code, ServiceError
from changeover.runtime.rpc.watch import SILENCE_SECONDS
from changeover.specs.redaction import redacted
from changeover.web import sources
from changeover.web.sessions import Session
from changeover.web.sources import Row, Rows

MOST_TOPICS = 2000
_LINGER_SECONDS = 10  # Whoever leaves one screen often wants the same topic on the next.
_RETRY_SECONDS = 1
_LONGEST_PAUSE = 60
_PAUSE_PER_COST = 100  # A topic should take a hundredth of a service's time at most.
_POLLS_PER_SECOND = 4  # Of all the topics that are about one app, host or run.


@dataclass(eq=False)
class Viewer:
    """One open page. It queues only keys, so a slow one costs no more memory than a fast one."""

    session: Session
    news: dict["Topic", set[str] | None] = field(default_factory=dict)  # None is for all rows.
    woken: asyncio.Event = field(default_factory=asyncio.Event)

    def tell(self, topic: "Topic", keys: Sequence[str] | None) -> None:
        known = self.news.setdefault(topic, set())
        if keys is None:
            self.news[topic] = None
        elif known is not None:
            known.update(keys)
        self.woken.set()

    @property
    def has_seen_all(self) -> bool:
        """Whether its news is only of changes, which can wait for more to come."""
        return None not in self.news.values()

    def take_news(self) -> list[str]:
        """As a JSON object for each topic."""
        news, self.news = self.news, {}
        self.woken.clear()
        return [topic.describe(keys) for topic, keys in news.items()]


class Topic:
    """The latest rows of one read, or why it fails."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.viewers: list[Viewer] = []
        self.left_at = 0.0
        self.wanted_now = asyncio.Event()
        self.is_known = False
        self._rows: dict[str, Row] = {}
        self._encoded: dict[str, str] = {}  # Made when first sent, and then kept for the others.
        self._error: dict[str, str] | None = None

    def take(self, rows: Rows, is_whole: bool) -> None:
        if is_whole:
            rows = {**dict.fromkeys(self._rows), **rows}
        changed = [key for key, row in rows.items() if row != self._rows.get(key)]
        for key in changed:
            self._encoded.pop(key, None)
        for key, row in rows.items():  # Even an equal one, as each holds on to its whole reply.
            if row is None:
                self._rows.pop(key, None)
            else:
                self._rows[key] = row
        if changed or self._error or not self.is_known:
            self._error = None
            self._announce(changed)

    def fail(self, error: ServiceError) -> None:
        """The rows stay as they were last known."""
        described = {"code": error.code.name, "message": error.message}
        if described != self._error:
            self._error = described
            self._announce([])

    def describe(self, keys: set[str] | None) -> str:
        head = {"topic": self.name, "whole": keys is None, "error": self._error}
        rows = ",".join(map(self._encode, self._rows if keys is None else keys))
        return f'{json.dumps(head)[:-1]},"rows":{{{rows}}}}}'

    def _announce(self, keys: Sequence[str]) -> None:
        for viewer in self.viewers:
            viewer.tell(self, keys if self.is_known else None)
        self.is_known = True

    def _encode(self, key: str) -> str:
        if key not in self._rows:
            return f"{json.dumps(key)}:null"
        if key not in self._encoded:
            row = self._rows[key]
            # It may have been read with an operator's token, and be shown to anyone.
            plain = MessageToDict(redacted(row)) if isinstance(row, Message) else row
            self._encoded[key] = f"{json.dumps(key)}:{json.dumps(plain, separators=(',', ':'))}"
        return self._encoded[key]


class Topics:
    """Reads each topic for as long as anyone looks at it, with the token of one who does."""

    def __init__(self) -> None:
        self._topics: dict[str, Topic] = {}
        self._readers: set[asyncio.Task[None]] = set()

    @contextlib.contextmanager
    def viewing(self, session: Session, names: Sequence[str]) -> Iterator[Viewer]:
        viewer, topics = Viewer(session), [self._topic(name) for name in dict.fromkeys(names)]
        for topic in topics:
            if not topic.viewers:
                topic.wanted_now.set()
            topic.viewers.append(viewer)
            if topic.is_known:
                viewer.tell(topic, None)
        try:
            yield viewer
        finally:
            for topic in topics:
                topic.viewers.remove(viewer)
                topic.left_at = time.monotonic()

    def refresh(self, session: Session) -> None:
        """So that whoever has changed something sees that at once."""
        for topic in self._topics.values():
            if any(viewer.session is session for viewer in topic.viewers):
                topic.wanted_now.set()

    async def close(self) -> None:
        for reader in self._readers:
            reader.cancel()
        await asyncio.gather(*self._readers, return_exceptions=True)

    def _topic(self, name: str) -> Topic:
        if name not in self._topics:
            source = sources.named(name)
            if len(self._topics) >= MOST_TOPICS:
                raise ServiceError(Code.RESOURCE_EXHAUSTED, "too many different pages are open")
            self._topics[name] = Topic(name)
            reader = asyncio.create_task(self._read(self._topics[name], source))
            self._readers.add(reader)
            reader.add_done_callback(self._readers.discard)
        return self._topics[name]

    async def _read(self, topic: Topic, source: sources.Poll | sources.Watch) -> None:
        costs = deque[float](maxlen=5)
        while _is_wanted(topic):
            topic.wanted_now.clear()
            pause: float = _RETRY_SECONDS
            if session := next((v.session for v in topic.viewers if not v.session.has_ended), None):
                with _reporting_to(topic, session):
                    if isinstance(source, sources.Watch):
                        await _follow(topic, source.follow(session.caller))
                    else:
                        began = time.monotonic()
                        topic.take(await source.read(session.caller), is_whole=True)
                        costs.append(time.monotonic() - began)
                        # The least, since the rest of a call's time went on waiting its turn.
                        pause = self._pause(topic, source, min(costs))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(topic.wanted_now.wait(), pause)
        del self._topics[topic.name]

    def _pause(self, topic: Topic, source: sources.Poll, cost: float) -> float:
        """Only topics about one thing multiply with the viewers, so only they take turns."""
        rivals = sum("/" in name for name in self._topics) if "/" in topic.name else 0
        fair_share = rivals / _POLLS_PER_SECOND
        return max(source.seconds, fair_share, min(cost * _PAUSE_PER_COST, _LONGEST_PAUSE))


def _is_wanted(topic: Topic) -> bool:
    return bool(topic.viewers) or time.monotonic() < topic.left_at + _LINGER_SECONDS


async def _follow(topic: Topic, updates: AsyncGenerator[tuple[Rows, bool]]) -> None:
    async with contextlib.aclosing(updates):
        while _is_wanted(topic):
            async with asyncio.timeout(SILENCE_SECONDS):
                update = await anext(updates, None)
            if update is None:
                return
            topic.take(*update)


@contextlib.contextmanager
def _reporting_to(topic: Topic, session: Session) -> Iterator[None]:
    try:
        yield
    except ServiceError as error:
        if error.code == Code.UNAUTHENTICATED:  # That is one viewer's trouble. Another's will do.
            session.has_ended = True
            topic.wanted_now.set()
        else:
            topic.fail(error)
    except TimeoutError:
        topic.fail(ServiceError(Code.UNAVAILABLE, "the bounce service has fallen silent"))
    except Exception as error:
        structlog.get_logger().exception("a read for the page failed", topic=topic.name)
        topic.fail(ServiceError(Code.INTERNAL, f"this is a bug in changeover: {error!r}"))
