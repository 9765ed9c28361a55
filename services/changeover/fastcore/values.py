"""What goes into and comes out of the compiled core. Times are nanoseconds since the epoch."""

from collections.abc import Collection, Mapping, Sequence
from enum import IntEnum
from typing import Final, NamedTuple

NEVER: Final = 2**63 - 1


class Flag:
    """Bits that describe a task. Plain integers, because they are combined for every change."""

    PROVEN: Final = 1  # It has been healthy at some time.
    FAILING: Final = 2
    DRAINING: Final = 4  # Withdrawn, or under a permit.
    CONDEMNED: Final = 8  # Its kill has been ordered.
    MARKED: Final = 16  # Named for replacement, or for eviction.
    PROBE_FAILED: Final = 32  # Whether it is draining could not be found out.
    PERMITTED: Final = 64  # Still in service, but someone else may stop it, so it is unhappy.


class Category(IntEnum):
    HAPPY = 0
    UNHAPPY = 1
    DRAINING = 2
    AT_RISK = 3


class Tally(NamedTuple):
    new: int
    old: int
    unhappy: int
    draining: int
    at_risk: int


class Survey(NamedTuple):
    """One app's tasks by what is to become of them. Each list has the first to remove first."""

    # Of the wanted version, with no reason to move.
    staying_happy: list[str]
    staying_unhappy: list[str]
    # Of another version, on a draining host, or named for replacement.
    leaving_happy: list[str]
    leaving_at_risk: list[str]
    leaving_unhappy: list[str]
    # Confirmed failing, or due to move without ever having been healthy.
    broken: list[str]
    draining: list[str]
    # Unreachable for too long. They no longer count as live, and have not been killed yet.
    lost: list[str]
    # Staying, but in a slot beyond the size or one that a better task has.
    misnumbered: list[str]
    # Slots with no live task.
    vacant_slots: list[int]
    # Slots whose tasks are all going, the most urgent first.
    contested_slots: list[int]
    live: int
    # When the longest-unreachable task that is not lost yet became so.
    first_unreachable_at: int


class Occupancy(NamedTuple):
    """One app's tasks on one host."""

    live: int
    remaining: int


class Rule(NamedTuple):
    attribute: str
    operator: str
    value: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, self))


class Demand(NamedTuple):
    """Identical tasks to place."""

    app: str
    group: str  # What bans are kept under.
    tasks: int
    amounts: Mapping[str, int]
    dynamic_ports: int = 0
    fixed_ports: Sequence[int] = ()
    rules: Sequence[Rule] = ()
    pack: bool = False
    avoid_scheduled: bool = False
    only_host: str | None = None
    last_resorts: Sequence[str] = ()
    # Hosts that are closed to these tasks, each with the (kind, subject) of its veto.
    barred: Mapping[str, tuple[str, str]] = {}
    # By attribute: the only values that GROUP_BY counts, since the others can take no task.
    open_values: Mapping[str, Collection[str]] = {}


class Spot(NamedTuple):
    host: str
    ports: list[int]


class Outcome(NamedTuple):
    spots: list[Spot]
    # How many hosts each (kind, subject) refused for the first task that did not fit.
    vetoes: dict[tuple[str, str], int]


class TaskChanges(NamedTuple):
    """What has changed in a TaskRecord. A dict with no values is a set that keeps its order."""

    to_store: dict[str, bytes | None]  # By task. None for one that is forgotten.
    tasks: dict[str, None]
    offers: dict[str, None]  # The ids of the standing offers whose room has changed.
    endpoints: dict[str, None]  # By app.
    # Tasks that have ended, each after the time that it did.
    killed: list[tuple[int, str]]
    failed: list[tuple[int, str]]
    unused_specs: list[str]  # As `APP/VERSION`.


class Reported(NamedTuple):
    """The tasks for which an engine's report calls for something more."""

    evicted: list[str]  # Their eviction has just been requested.
    to_kill: list[str]  # They were killed while out of reach, and are back.
    answered: list[str]  # Their start or their end is no longer awaited.
