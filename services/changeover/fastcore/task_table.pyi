from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Final

from changeover.fastcore.values import Category, Occupancy, Survey, Tally
from changeover.v1.common_pb2 import Cause
from changeover.v1.task_pb2 import Task

class TaskFacts:
    encoded: Final[bytes]
    id: Final[str]
    app: Final[str]
    version: Final[str]
    slot: Final[int]
    owner: Final[str]
    cluster: Final[str]
    host: Final[str]
    reservation_id: Final[str]
    state: Final[Task.State.ValueType]
    health: Final[Task.Health.ValueType]
    end_reason: Final[Task.EndReason.ValueType]
    routing: Final[Task.Routing.ValueType]
    eviction_requested: Final[bool]
    unready: Final[bool]
    created_at: Final[int]
    first_healthy_at: Final[int]
    healthy_at: Final[int]
    unreachable_at: Final[int]
    ended_at: Final[int]
    is_live: Final[bool]
    was_healthy: Final[bool]
    is_free_to_remove: Final[bool]
    is_condemned: Final[bool]
    is_written_off: Final[bool]
    is_withdrawn: Final[bool]
    # Of its withdrawal.
    holder: Final[str]
    cause: Final[Cause.ValueType]
    is_forced: Final[bool]
    is_drained: Final[bool]

    def __init__(self, encoded: bytes) -> None: ...
    def record(self) -> Task: ...

class TaskTable:
    def __len__(self) -> int: ...
    def put(
        self,
        task_id: str,
        app: str,
        version: str,
        host: str,
        slot: int,
        created_at: int,
        healthy_since: int,
        unreachable_since: int,
        flags: int,
    ) -> None: ...
    def put_task(self, task: TaskFacts, flags: int = 0) -> None: ...
    def remove(self, task_id: str) -> None: ...
    def set_host_draining(self, host: str, draining: bool) -> None: ...
    def task_ids(self, app: str) -> list[str]: ...
    def tasks(self, app: str) -> Mapping[str, TaskFacts]: ...
    def count_by_version(self, app: str, lost_before: int = 0) -> dict[str, int]: ...
    def available(self, app: str, cutoff: int) -> int: ...
    def is_available(self, task_id: str, cutoff: int) -> bool: ...
    def next_warming(self, app: str, cutoff: int) -> int: ...
    def unavailable_by_host(self, app: str, cutoff: int) -> dict[str, int]: ...
    def occupancy(
        self, app: str, version: str, leaving: Collection[str]
    ) -> dict[str, Occupancy]: ...
    def categorize(self, app: str, cutoff: int) -> list[tuple[Category, bool]]: ...
    def tally(self, app: str, version: str, cutoff: int) -> Tally: ...
    def survey(
        self, app: str, version: str | None, size: int, cutoff: int, lost_before: int
    ) -> Survey: ...

class MirroredTasks:
    by_id: Final[Mapping[str, TaskFacts]]
    table: Final[TaskTable]

    def __init__(self, flags_of: Callable[[TaskFacts], int | None] | None) -> None: ...
    def take(self, encodings: Iterable[bytes]) -> list[TaskFacts]: ...
    def remove(self, task_ids: Iterable[str]) -> list[TaskFacts]: ...
    def live(self, task_id: str) -> TaskFacts | None: ...
    def live_on(self, host: str) -> list[TaskFacts]: ...
    def refresh(self, task_id: str) -> None: ...
    def refresh_app(self, app: str) -> None: ...
