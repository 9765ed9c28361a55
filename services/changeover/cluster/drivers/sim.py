"""A cluster that exists only in memory, for load tests. Its tasks run nothing."""

import asyncio
from collections.abc import Sequence
from random import Random

from changeover import api
from changeover.cluster.delays import Delays
from changeover.cluster.drivers.interface import Reporter, ended, made_up_hosts
from changeover.internal.v1.config_pb2 import ClusterConfig
from changeover.runtime.clock import Clock
from changeover.specs.clusters import all_task_options
from changeover.specs.units import nanos

_STARTING, _RUNNING = api.Task.STATE_STARTING, api.Task.STATE_RUNNING
_HEALTHY = api.Task.HEALTH_HEALTHY
_HOSTS_PER_REPORT = 2000


class SimDriver:
    """A Driver whose tasks exist only in memory."""

    name = "sim"
    makes_offers = False
    runs_images = True

    _reporter: Reporter

    def __init__(self, config: ClusterConfig, clock: Clock, random: Random) -> None:
        self._config = config
        self._random = random
        self._starting = Delays(clock, nanos(config.start_time))
        self._stopping = Delays(clock, nanos(config.stop_time))
        self._running: set[str] = set()

    async def run(self, reporter: Reporter) -> None:
        self._reporter = reporter
        hosts = made_up_hosts(self._config)
        reporter.report(api.Report(features=all_task_options()))
        for start in range(0, len(hosts), _HOSTS_PER_REPORT):
            reporter.report(api.Report(hosts=hosts[start : start + _HOSTS_PER_REPORT]))
            await asyncio.sleep(0)
        reporter.connected({host.name for host in hosts})
        async with asyncio.TaskGroup() as group:
            group.create_task(self._finish_starting())
            group.create_task(self._finish_stopping())

    def submit(self, operations: Sequence[api.Operation]) -> None:
        report = api.Report()
        for operation in operations:
            kind = operation.WhichOneof("kind")
            if kind == "accept":
                for assignment in operation.accept.tasks[:]:
                    if (task_id := assignment.task.id) not in self._running:
                        self._starting.start(task_id)
            elif kind == "kill":
                self._starting.cancel(operation.kill.task_id)
                self._stopping.start(operation.kill.task_id)
            elif kind == "reconcile":
                for assignment in operation.reconcile.tasks[:]:
                    self._reconcile(assignment.task, report)
            elif kind == "destroy":
                report.destroy_outcomes.add(reservation_id=operation.destroy.reservation.id)
        self._reporter.report(report)

    async def read_log(self, task_id: str, offset: int | None, max_bytes: int) -> None:
        return None

    async def _finish_starting(self) -> None:
        failure_rate = self._config.failure_rate
        while True:
            report = api.Report()
            for task_id in await self._starting.due():
                if self._random.random() < failure_rate:
                    failure = ended(task_id, api.Task.END_REASON_EXITED, "a simulated failure")
                    report.tasks.append(failure)
                else:
                    self._run(task_id, report)
            self._reporter.report(report)

    async def _finish_stopping(self) -> None:
        state, reason = api.Task.STATE_ENDED, api.Task.END_REASON_KILLED
        while True:
            report = api.Report()
            for task_id in await self._stopping.due():
                self._running.discard(task_id)
                report.tasks.add(task_id=task_id, state=state, end_reason=reason)
            self._reporter.report(report)

    def _reconcile(self, task: api.Task, report: api.Report) -> None:
        if (task_id := task.id) in self._starting:
            report.tasks.add(task_id=task_id, state=_STARTING)
        # Real tasks outlive the control plane, so one that was running is taken to be so still.
        elif task.state == _RUNNING or task_id in self._running:
            self._run(task_id, report)
        else:
            report.tasks.append(ended(task_id, api.Task.END_REASON_GONE))

    def _run(self, task_id: str, report: api.Report) -> None:
        self._running.add(task_id)
        report.tasks.add(task_id=task_id, state=_RUNNING, health=_HEALTHY)
