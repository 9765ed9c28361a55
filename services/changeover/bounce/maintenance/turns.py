"""The drains that take turns under `max_parallel`, indexed so that a step never reads a queue."""

from dataclasses import dataclass, field

from sortedcontainers import SortedList

from changeover import api

Drain = api.Drain


@dataclass
class Batch:
    """These are the unfinished drains of one request."""

    limit: int
    draining: dict[str, Drain] = field(default_factory=dict)  # By host.
    queue: SortedList[tuple[int, str]] = field(default_factory=SortedList)  # Positions and hosts.
    is_stuck: bool = False  # As its queue was last told.

    def first(self, count: int | None = None) -> list[str]:
        return [host for _, host in self.queue.islice(0, count)]


class Turns:
    """This holds every batch that has a limit, and a drain that is queued or draining."""

    def __init__(self) -> None:
        self.batches: dict[str, Batch] = {}
        self._places: dict[str, tuple[str, int]] = {}  # By host: its batch and its position.

    def file(self, host: str, drain: Drain | None) -> Batch | None:
        """After any change of a host's drain. Returns the batch that it was in before."""
        name, position = self._places.pop(host, ("", 0))
        if before := self.batches.get(name):
            before.draining.pop(host, None)
            before.queue.discard((position, host))
            if not (before.draining or before.queue):
                del self.batches[name]
        if (
            drain
            and drain.max_parallel
            and drain.state in (Drain.STATE_QUEUED, Drain.STATE_DRAINING)
        ):
            batch = self.batches.setdefault(drain.batch, Batch(drain.max_parallel))
            self._places[host] = (drain.batch, drain.position)
            if drain.state == Drain.STATE_QUEUED:
                batch.queue.add((drain.position, host))
            else:
                batch.draining[host] = drain
        return before
