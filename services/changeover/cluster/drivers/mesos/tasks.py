"""Follows tasks: reads their updates, and asks and kills again until Mesos shows that it heard."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from changeover import api
from changeover.cluster.drivers.interface import ended
from changeover.cluster.drivers.mesos.calls import Calls, Json, id_of
from changeover.cluster.drivers.mesos.checks import agents_check, is_all_up_to_the_agent
from changeover.cluster.drivers.mesos.resources import total
from changeover.internal.v1.mesos_pb2 import MesosTask
from changeover.runtime.environment import Environment
from changeover.runtime.work_queue import WorkQueue
from changeover.specs.units import HOUR, SECOND, nanos, timestamp

Task = api.Task

_FIRST_RETRY = SECOND
_LONGEST_RETRY = 16 * SECOND
_RECONCILE_BATCH = 1000
# With no health check, a command that fails at once must not count as having been healthy.
_UNCHECKED_START = SECOND
_KEEP_ENDED = 2 * HOUR  # Longer than the cluster's record does.

_END_REASONS = {
    "TASK_FINISHED": Task.END_REASON_EXITED,
    "TASK_FAILED": Task.END_REASON_EXITED,
    "TASK_ERROR": Task.END_REASON_EXITED,
    "TASK_KILLED": Task.END_REASON_KILLED,
    "TASK_DROPPED": Task.END_REASON_OFFER_LOST,
    "TASK_LOST": Task.END_REASON_GONE,
    "TASK_GONE": Task.END_REASON_GONE,
    "TASK_GONE_BY_OPERATOR": Task.END_REASON_GONE,
    "TASK_UNKNOWN": Task.END_REASON_GONE,
}
ALIVE = ("TASK_RUNNING", "TASK_KILLING")


@dataclass
class _Followed:
    record: MesosTask
    state: str = ""  # As Mesos has it, once heard on this subscription.
    is_asked_about: bool = False
    is_to_be_killed: bool = False
    retry: int = _FIRST_RETRY
    has_settled: bool = False
    failures: int = 0
    last_failure: str = ""  # Its uuid: an update is repeated until it is acknowledged.
    # Failures queue up while we are out of touch, and the task may have recovered since.
    counting_since: int = 0
    unreserved_because: str = ""


class Tasks:
    def __init__(self, env: Environment, cluster: str, calls: Calls) -> None:
        self._env = env
        self._calls = calls
        self._kind = f"mesos_task/{cluster}"
        self._followed: dict[str, _Followed] = {}
        self._live_by_agent: dict[str, dict[str, MesosTask]] = {}
        self._retries = WorkQueue(env.clock)
        self._settling = WorkQueue(env.clock)
        for task_id, record in env.store.load(self._kind, MesosTask).items():
            self._followed[task_id] = _Followed(record)
            self._index(task_id, record)

    def record_of(self, task_id: str) -> MesosTask | None:
        return self._followed[task_id].record if task_id in self._followed else None

    def live(self) -> dict[str, MesosTask]:
        return {k: v for on_agent in self._live_by_agent.values() for k, v in on_agent.items()}

    def agent_ids(self) -> Iterable[str]:
        return self._live_by_agent

    def live_on(self, agent_id: str) -> Mapping[str, MesosTask]:
        return self._live_by_agent.get(agent_id, {})

    def running_on(self, agent_id: str) -> list[api.TaskStatus]:
        return [
            api.TaskStatus(task_id=task_id, state=Task.STATE_RUNNING)
            for task_id in self.live_on(agent_id)
            if self._followed[task_id].state in ALIVE
        ]

    def start_afresh(self) -> None:
        """For a new subscription, on which nothing has been asked or heard."""
        now = self._env.clock()
        for task_id, task in self._followed.items():
            self._followed[task_id] = _Followed(
                task.record, has_settled=task.has_settled, counting_since=now
            )

    def follow(self, assignment: api.Assignment, agent_id: str, reserved: api.Capacity) -> None:
        task, spec = assignment.task, assignment.spec
        ports = api.Capacity(ports=[api.PortRange(first=port, last=port) for port in task.ports])
        record = MesosTask(
            agent_id=agent_id, host=task.host, used=total([task.used, ports]), reserved=reserved
        )
        if check := agents_check(spec):
            record.max_failures = check.max_failures
        record.has_own_checks = not is_all_up_to_the_agent(spec)
        self._followed[task.id] = _Followed(record)
        self._store(task.id, record)

    def note_unreserved(self, task_id: str, why: str) -> None:
        if task := self._followed.get(task_id):
            task.unreserved_because = task.unreserved_because or why

    def forget_long_ended(self) -> None:
        for task_id, task in list(self._followed.items()):
            if 0 < nanos(task.record.end_time) < self._env.clock() - _KEEP_ENDED:
                del self._followed[task_id]
                self._env.store.delete(self._kind, task_id)

    # Towards Mesos, which drops both calls without a word while it waits for an agent

    def reconcile(self, task_ids: Iterable[str]) -> None:
        asked = list(task_ids)
        for task_id in asked:
            self._followed[task_id].is_asked_about = True
            self._retries.after(task_id, self._followed[task_id].retry)
        for start in range(0, len(asked), _RECONCILE_BATCH):
            batch = asked[start : start + _RECONCILE_BATCH]
            self._calls.add("RECONCILE", tasks=[self._naming(task_id) for task_id in batch])

    def kill(self, task_id: str) -> None:
        self._calls.add("KILL", **self._naming(task_id))
        if task := self._followed.get(task_id):
            task.is_to_be_killed = True
            self._retries.after(task_id, task.retry)

    async def run_retries(self) -> None:
        while True:
            due = {k: self._followed[k] for k in await self._retries.due() if k in self._followed}
            for task_id, task in due.items():
                task.retry = min(2 * task.retry, _LONGEST_RETRY)
                if task.is_to_be_killed:
                    self.kill(task_id)
            self.reconcile(task_id for task_id, task in due.items() if task.is_asked_about)

    def _naming(self, task_id: str) -> Json:
        record = self.record_of(task_id)
        agent = {"agent_id": id_of(record.agent_id)} if record and record.agent_id else {}
        return {"task_id": id_of(task_id), **agent}

    # From Mesos

    def read(self, update: Json) -> api.TaskStatus | None:
        """What an update means, if anything."""
        task_id, state = update["task_id"]["value"], update["state"]
        message = update.get("message", "")
        if state == "TASK_ERROR" and message.startswith("Task has duplicate ID"):
            return None  # It is about a second launch. The first is running still.
        task = self._followed.get(task_id) or _Followed(MesosTask())
        task.state, task.is_asked_about = state, False
        # A kill that meets an unreachable task is forgotten. It is ordered again on its return.
        if state in ("TASK_KILLING", "TASK_UNREACHABLE", *_END_REASONS):
            task.is_to_be_killed = False
        if not task.is_to_be_killed:
            task.retry = _FIRST_RETRY
            self._retries.cancel(task_id)

        if state in _END_REASONS:
            self.end(task_id)
            if state == "TASK_ERROR" and task.unreserved_because:
                return ended(task_id, Task.END_REASON_OFFER_LOST, task.unreserved_because)
            return ended(task_id, _END_REASONS[state], _cause_of_end(update), _exit_status(update))
        if state in ("TASK_STAGING", "TASK_STARTING"):
            return api.TaskStatus(task_id=task_id, state=Task.STATE_STARTING)
        if state == "TASK_UNREACHABLE":
            why = "Mesos cannot reach its agent"
            return api.TaskStatus(task_id=task_id, state=Task.STATE_UNREACHABLE, message=why)
        if state not in ALIVE:
            return None
        if task.record.HasField("end_time"):  # Mesos had lost track of it.
            task.record.ClearField("end_time")
            self._store(task_id, task.record)
        health, why = self._health(task_id, task, update)
        return api.TaskStatus(task_id=task_id, state=Task.STATE_RUNNING, health=health, message=why)

    def end(self, task_id: str) -> None:
        record = self.record_of(task_id)
        if record and not record.HasField("end_time"):
            record.end_time.CopyFrom(timestamp(self._env.clock()))
            self._store(task_id, record)

    async def settled(self) -> list[api.TaskStatus]:
        """Wait for tasks with no health check that have run for long enough to be healthy."""
        statuses = []
        for task_id in await self._settling.due():
            if (task := self._followed.get(task_id)) and task.state == "TASK_RUNNING":
                task.has_settled = True
                statuses.append(
                    api.TaskStatus(
                        task_id=task_id, state=Task.STATE_RUNNING, health=Task.HEALTH_HEALTHY
                    )
                )
        return statuses

    def _health(
        self, task_id: str, task: _Followed, update: Json
    ) -> tuple[Task.Health.ValueType, str]:
        if task.state == "TASK_KILLING":  # Perhaps not by our order, so it must stop counting.
            return Task.HEALTH_SUSPECT, "it is being stopped"
        if update.get("reason") == "REASON_AGENT_REREGISTERED":
            task.failures, task.counting_since = 0, self._env.clock()
        if "healthy" not in update:
            if task.record.HasField("max_failures"):
                return Task.HEALTH_UNSPECIFIED, ""
            if not task.has_settled:
                self._settling.after(task_id, _UNCHECKED_START)
                return Task.HEALTH_UNKNOWN, ""
        elif not update["healthy"]:
            # Each failed check is an update of its own. What has no uuid only repeats the last.
            is_new = update.get("uuid", task.last_failure) != task.last_failure
            if is_new and update.get("timestamp", 0) * SECOND >= task.counting_since:
                task.failures, task.last_failure = task.failures + 1, update["uuid"]
            is_confirmed = 0 < task.record.max_failures <= task.failures
            health = Task.HEALTH_FAILING if is_confirmed else Task.HEALTH_SUSPECT
            return health, "health check: failed; the stderr in its Mesos sandbox says how"
        task.failures = 0
        return Task.HEALTH_HEALTHY, ""

    def _store(self, task_id: str, record: MesosTask) -> None:
        self._env.store.put(self._kind, task_id, record)
        self._index(task_id, record)

    def _index(self, task_id: str, record: MesosTask) -> None:
        on_agent = self._live_by_agent.setdefault(record.agent_id, {})
        on_agent[task_id] = record
        if record.HasField("end_time"):
            del on_agent[task_id]
        if not on_agent:
            del self._live_by_agent[record.agent_id]


def _exit_status(update: Json) -> int | None:
    """Mesos has no field for it, but its executors say it in words."""
    if said := re.search(r"exited with status ([0-9]{1,3})$", update.get("message", "")):
        return int(said[1])
    return 0 if update["state"] == "TASK_FINISHED" else None


def _cause_of_end(update: Json) -> str:
    return str(update.get("message") or update.get("reason") or update["state"])
