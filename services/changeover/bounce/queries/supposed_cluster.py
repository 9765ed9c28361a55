"""A copy of some apps' tasks, for a preview to start and stop tasks in."""

from collections import Counter
from collections.abc import Iterable, Sequence

from changeover import api
from changeover.bounce import OWNER
from changeover.fastcore import TaskFacts, TaskTable
from changeover.runtime.mirror import FlagsOf
from changeover.specs.units import timestamp

_LONG_AGO = timestamp(1)


class SupposedCluster:
    """It remembers how it differs from the real one, which is all that placement needs to know."""

    def __init__(self, tasks: Iterable[TaskFacts], flags_of: FlagsOf) -> None:
        self.table = TaskTable()
        self.tasks: dict[str, TaskFacts] = {}
        self.changed_apps: set[str] = set()  # For the caller to clear.
        self._flags_of = flags_of
        self._draining: set[str] = set()
        self._on_host = Counter[str]()
        self._ended: list[str] = []
        self._started: dict[tuple[str, str], tuple[api.TaskGroup, dict[str, api.PlacedTask]]] = {}
        for task in tasks:
            self._put(task)

    def is_draining(self, host: str) -> bool:
        return host in self._draining

    def count_on(self, host: str) -> int:
        """Tasks that a drain of the host waits for."""
        return self._on_host[host]

    def placement_request(
        self, groups: Sequence[api.TaskGroup], also_ended: Sequence[str]
    ) -> api.PreviewPlacementRequest:
        request = api.PreviewPlacementRequest(
            groups=groups, ended_task_ids=[*self._ended, *also_ended]
        )
        gone = set(also_ended)
        for group, placed in self._started.values():
            tasks = [task for task_id, task in placed.items() if task_id not in gone]
            request.started.add(group=group, tasks=tasks)
        return request

    def drain(self, host: str) -> None:
        if host not in self._draining:
            self._draining.add(host)
            self.table.set_host_draining(host, True)
            self.changed_apps.update(task.app for task in self.tasks.values() if task.host == host)

    def start(self, group: api.TaskGroup, placed: api.PlacedTask, now: int) -> TaskFacts:
        """The group has no tasks in it."""
        _, started = self._started.setdefault((group.app, group.version), (group, {}))
        started[placed.task_id] = placed
        task = api.Task(
            id=placed.task_id,
            app=group.app,
            owner=OWNER,
            version=group.version,
            slot=placed.slot,
            host=placed.host,
            state=api.Task.STATE_STARTING,
            create_time=timestamp(now),
        )
        return self.write(task)

    def make_available(self, task_id: str) -> None:
        task = self.tasks[task_id].record()
        task.state, task.health = api.Task.STATE_RUNNING, api.Task.HEALTH_HEALTHY
        task.ClearField("routing")
        task.healthy_time.CopyFrom(_LONG_AGO)
        task.first_healthy_time.CopyFrom(_LONG_AGO)
        self.write(task)

    def revive(self, task_id: str) -> None:
        task = self.tasks[task_id].record()
        task.ClearField("withdrawal")
        self.write(task)

    def renumber(self, task_id: str, slot: int) -> None:
        task = self.tasks[task_id].record()
        task.slot = slot
        self.write(task)

    def kill(self, task_id: str) -> None:
        """A task on a lost host does not end for being killed."""
        task = self.tasks[task_id]
        if task.state == api.Task.STATE_UNREACHABLE:
            record = task.record()
            record.withdrawal.holder = OWNER
            record.kill_time.CopyFrom(_LONG_AGO)
            self.write(record)
            return
        self._remove(task_id)
        _, started = self._started.get(
            (task.app, task.version), (None, dict[str, api.PlacedTask]())
        )
        if started.pop(task_id, None) is None:
            self._ended.append(task_id)

    def write(self, record: api.Task) -> TaskFacts:
        task = TaskFacts(record.SerializeToString())
        if task.id in self.tasks and self.tasks[task.id].encoded == task.encoded:
            return task
        self._remove(task.id)
        self._put(task)
        return task

    def _put(self, task: TaskFacts) -> None:
        self.tasks[task.id] = task
        self._on_host[task.host] += not task.is_written_off
        self.changed_apps.add(task.app)
        if (flags := self._flags_of(task)) is not None:
            self.table.put_task(task, flags)

    def _remove(self, task_id: str) -> None:
        if task := self.tasks.pop(task_id, None):
            self._on_host[task.host] -= not task.is_written_off
            self.changed_apps.add(task.app)
            self.table.remove(task_id)
