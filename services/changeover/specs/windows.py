"""Windows: hours that recur each week, by the wall clock of a time zone."""

import heapq
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, time, timedelta
from functools import cache, lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from dateutil import rrule, tz

from changeover.specs.text import suggestion
from changeover.specs.units import DAY, SECOND
from changeover.specs.validation import Problems

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_WINDOW = re.compile(
    r"(?:(?P<days>[A-Za-z][A-Za-z, -]*) )?"
    r"(?P<start>[0-9]{1,2}:[0-9]{2}) ?- ?(?P<end>[0-9]{1,2}:[0-9]{2}) (?P<zone>\S+)"
)
_MOST_WINDOWS = 32
_FORTNIGHT = 15 * DAY  # A change of the clocks can swallow one week's window, but not two.
_YEAR = 371 * DAY


class Span(NamedTuple):
    start: int
    end: int


class Window(NamedTuple):
    """A line such as `Mon-Fri 01:00-05:00 Europe/Berlin`. Its days are those that it opens on."""

    days: tuple[int, ...]
    start: timedelta  # Both after midnight, by the wall clock.
    end: timedelta
    zone: ZoneInfo

    def spans(self, since: int, until: int) -> Iterator[Span]:
        first = datetime.fromtimestamp(since // SECOND, self.zone).date() - timedelta(days=1)
        for day in rrule.rrule(rrule.WEEKLY, datetime.combine(first, time()), byweekday=self.days):
            span = Span(self._moment(day + self.start), self._moment(day + self.end))
            if span.start > until:
                return
            if span.end > max(span.start, since):
                yield span

    def _moment(self, on_the_wall: datetime) -> int:
        """When the clocks first show this time, or jump past it."""
        moment = on_the_wall.replace(tzinfo=self.zone)
        while not tz.datetime_exists(moment):
            moment += timedelta(minutes=1)
        return int(moment.timestamp()) * SECOND


@lru_cache(1024)
def parse_window(text: str) -> Window:
    """Raises ValueError."""
    found = _WINDOW.fullmatch(" ".join(text.split()))
    if not found:
        raise ValueError(
            f"expected a window such as 'Mon-Fri 01:00-05:00 UTC', with its time zone, not {text!r}"
        )
    if (zone := found["zone"]) not in _zones():
        raise ValueError(f"there is no time zone {zone!r}{suggestion(zone, _zones())}")
    start, end = _time_of_day(found["start"]), _time_of_day(found["end"])
    if start in (end, timedelta(days=1)):
        raise ValueError(f"{text!r} is never open; a whole day is 00:00-24:00")
    days = _days(found["days"] or "mon-sun")
    return Window(days, start, end + timedelta(days=end < start), ZoneInfo(zone))


def check_windows(windows: Sequence[str], problems: Problems) -> None:
    problems.require(len(windows) <= _MOST_WINDOWS, "windows", f"must be at most {_MOST_WINDOWS}")
    for index, text in enumerate(windows[:_MOST_WINDOWS]):
        try:
            parse_window(text[:200])
            problems.text(f"windows[{index}]", text, 200)
        except ValueError as error:
            problems.add(f"windows[{index}]", str(error))


def next_span(windows: Sequence[str], now: int, length: int = 0) -> Span | None:
    """The first open time from now on that lasts for `length`. None if there is never one."""
    for start, end in _fortnight(tuple(windows), now - now % DAY):
        if end > now and end - max(start, now) >= length:
            return Span(max(start, now), end)
    return None


def closed_until(windows: Sequence[str], now: int) -> int | None:
    """None while one is open, or if there are none."""
    span = next_span(windows, now) if windows else None
    return span.start if span and span.start > now else None


def ever_overlap(these: Sequence[str], those: Sequence[str], now: int) -> bool:
    """Within a year, since zones change their clocks on different days."""
    spans = heapq.merge(_spans(these, now, now + _YEAR), _spans(those, now, now + _YEAR))
    open_until = 0
    for start, end in spans:
        if start < open_until:
            return True
        open_until = end
    return False


@lru_cache(1024)  # The gate asks for every task.
def _fortnight(windows: tuple[str, ...], since: int) -> list[Span]:
    return list(_spans(windows, since, since + _FORTNIGHT))


def _spans(windows: Iterable[str], since: int, until: int) -> Iterator[Span]:
    """In order, with those that touch joined."""
    joined = None
    for span in heapq.merge(*(parse_window(text).spans(since, until) for text in windows)):
        if joined and span.start > joined.end:
            yield joined
            joined = None
        joined = Span(joined.start, max(joined.end, span.end)) if joined else span
    if joined:
        yield joined


@cache
def _zones() -> set[str]:
    return available_timezones() - {"localtime"}  # That one differs from replica to replica.


def _time_of_day(text: str) -> timedelta:
    hours, minutes = map(int, text.split(":"))
    if minutes > 59 or (hours, minutes) > (24, 0):
        raise ValueError(f"{text} is not a time of day")
    return timedelta(hours=hours, minutes=minutes)


def _days(text: str) -> tuple[int, ...]:
    days = set[int]()
    for part in text.split(","):
        first, dash, last = part.partition("-")
        start, end = _day(first), _day(last if dash else first)
        days.update((start + step) % 7 for step in range((end - start) % 7 + 1))
    return tuple(sorted(days))


def _day(text: str) -> int:
    for number, name in enumerate(_DAYS):
        if text.strip().lower() in (name, name[:3]):
            return number
    raise ValueError(f"{text.strip()!r} is not a day; write them as in Mon-Fri or Sat,Sun")
