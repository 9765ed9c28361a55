"""Carries out operations with processes and folders."""

import asyncio
import shutil
import socket
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from changeover import api
from changeover.cluster.drivers.checks.prober import Prober
from changeover.cluster.drivers.interface import Reporter, ended, made_up_hosts
from changeover.cluster.drivers.local.monitor import Monitor
from changeover.cluster.drivers.local.process import TaskProcess, not_started, patiently
from changeover.cluster.drivers.local.sweeper import Sweeper
from changeover.internal.v1.config_pb2 import ClusterConfig
from changeover.runtime.fair_share import FairShare
from changeover.specs.clusters import all_task_options
from changeover.specs.resources import Room

# Below the ports that Linux hands to outgoing connections.
_DEFAULT_PORTS = range(20_000, 32_000)
_FIRST_UNPRIVILEGED_PORT = 1024
# A thousand shims that start at once would starve the tasks that are serving, and their checks.
_STARTING_AT_ONCE = 8


class LocalDriver:
    """Runs each task under a shim of its own, in a folder of its own."""

    name = "local"
    makes_offers = False
    runs_images = False

    _reporter: Reporter
    _group: asyncio.TaskGroup
    _monitor: Monitor

    def __init__(self, config: ClusterConfig, folder: Path) -> None:
        self._config = config
        self._folder = folder
        self._statuses: dict[str, api.TaskStatus] = {}  # Of the tasks being followed.
        self._starting = FairShare(_STARTING_AT_ONCE)
        self._queued: dict[str, asyncio.Task[None]] = {}  # Accepted, and waiting their turn.

    async def run(self, reporter: Reporter) -> None:
        self._reporter = reporter
        async with Prober() as prober, asyncio.TaskGroup() as self._group:
            sweeper = Sweeper()
            self._group.create_task(sweeper.run())
            self._monitor = Monitor(prober, sweeper, self._update)
            hosts = _hosts(self._config)
            found = await patiently(lambda: list(self._found_running()))
            reporter.report(api.Report(features=all_task_options(), hosts=hosts, tasks=found))
            reporter.connected({host.name for host in hosts})
            await asyncio.Event().wait()

    def submit(self, operations: Sequence[api.Operation]) -> None:
        for operation in operations:
            match operation.WhichOneof("kind"):
                case "accept":
                    self._accept(operation.accept)
                case "kill":
                    self._kill(operation.kill.task_id)
                case "reconcile":
                    for assignment in operation.reconcile.tasks:
                        self._follow(assignment, may_start=False)
                case "destroy":
                    self._group.create_task(self._destroy(operation.destroy.reservation.id))
                case "forget":
                    folders = [self._process(name).folder for name in operation.forget.task_ids]
                    self._group.create_task(asyncio.to_thread(_remove, folders))

    async def read_log(
        self, task_id: str, offset: int | None, max_bytes: int
    ) -> api.ReadLogResponse:
        return self._process(task_id).read_log(offset, max_bytes)

    def _found_running(self) -> Iterator[api.TaskStatus]:
        """A record that was restored from a backup lacks some of these. The rest are no news."""
        for process in map(TaskProcess, sorted(self._folder.glob("tasks/*"))):
            if process.is_alive() and (assignment := process.assignment()):
                task = assignment.task
                adoption = api.Adoption(
                    app=task.app,
                    host=task.host,
                    slot=task.slot,
                    ports=task.ports,
                    used=task.used,
                    owner=task.owner,
                )
                yield api.TaskStatus(
                    task_id=task.id, state=api.Task.STATE_STARTING, adoption=adoption
                )

    def _process(self, task_id: str) -> TaskProcess:
        return TaskProcess(self._folder / "tasks" / task_id)

    def _volume(self, reservation_id: str, volume: api.Volume) -> Path:
        return self._folder / "volumes" / reservation_id / volume.path

    def _accept(self, accept: api.Operation.Accept) -> None:
        try:
            for reservation in accept.reservations:
                for volume in reservation.volumes:
                    self._volume(reservation.id, volume).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            failure = f"its volume could not be made: {error}"
            for assignment in accept.tasks:
                self._report(ended(assignment.task.id, api.Task.END_REASON_EXITED, failure))
            return
        for assignment in accept.tasks:
            self._follow(assignment, may_start=True)

    def _kill(self, task_id: str) -> None:
        if queued := self._queued.pop(task_id, None):
            queued.cancel()
            self._update(ended(task_id, api.Task.END_REASON_KILLED, "it was never started"))
        else:
            self._group.create_task(patiently(self._process(task_id).ask_to_stop))

    def _follow(self, assignment: api.Assignment, may_start: bool) -> None:
        task_id = assignment.task.id
        if task_id in self._statuses:
            self._report(self._statuses[task_id])
            return
        self._statuses[task_id] = api.TaskStatus(task_id=task_id, state=api.Task.STATE_STARTING)
        process = self._process(task_id)
        if may_start and not process.folder.exists():
            self._queued[task_id] = self._group.create_task(self._launch(assignment, process))
        else:
            self._group.create_task(self._monitor.follow(assignment, process))

    async def _launch(self, assignment: api.Assignment, process: TaskProcess) -> None:
        async with self._starting.slot(assignment.task.app):
            del self._queued[assignment.task.id]
            try:
                refusal = self._start(assignment, process)
            except OSError as error:
                refusal = not_started(assignment.task.id, error)
            if refusal:
                self._update(refusal)
                return
            await process.started()
        await self._monitor.follow(assignment, process)

    def _start(self, assignment: api.Assignment, process: TaskProcess) -> api.TaskStatus | None:
        task, spec = assignment.task, assignment.spec
        if spec.image or spec.fetch:
            return ended(
                task.id,
                api.Task.END_REASON_EXITED,
                "the local driver runs no images, and fetches nothing",
            )
        for port in task.ports:
            if not _is_free(port):
                # Another try draws another port, unless the app asked for this very one.
                fixed = port in spec.resources.fixed_ports
                reason = api.Task.END_REASON_EXITED if fixed else api.Task.END_REASON_OFFER_LOST
                return ended(task.id, reason, f"port {port} is in use by another program")
        volumes = {v.path: self._volume(task.reservation_id, v) for v in spec.volumes}
        for folder in volumes.values():
            if not folder.is_dir():
                return ended(task.id, api.Task.END_REASON_EXITED, f"its volume {folder} is missing")
        process.start(assignment, volumes, self._config.max_log_size_bytes)
        return None

    async def _destroy(self, reservation_id: str) -> None:
        outcome = api.DestroyOutcome(reservation_id=reservation_id)
        folder = self._folder / "volumes" / reservation_id
        try:
            if folder.exists():
                await asyncio.to_thread(shutil.rmtree, folder)
        except OSError as error:
            outcome.refusal = str(error)
        self._reporter.report(api.Report(destroy_outcomes=[outcome]))

    def _update(self, status: api.TaskStatus) -> None:
        if status != self._statuses[status.task_id]:
            self._statuses[status.task_id] = status
            self._report(status)
        if status.state == api.Task.STATE_ENDED:
            del self._statuses[status.task_id]

    def _report(self, status: api.TaskStatus) -> None:
        self._reporter.report(api.Report(tasks=[status]))


def _hosts(config: ClusterConfig) -> list[api.Host]:
    """They share this machine's ports, so each gets a slice of them."""
    configured = Room.of(config.host_capacity).ports
    ports = [p for first, last in configured for p in range(first, last + 1)] or _DEFAULT_PORTS
    hosts = made_up_hosts(config)
    for index, host in enumerate(hosts):
        share = Room({})
        share.give(
            {}, ports[index * len(ports) // len(hosts) : (index + 1) * len(ports) // len(hosts)]
        )
        if index == 0 and not configured:  # For apps that ask for a fixed port, such as 8080.
            share.give({}, range(_FIRST_UNPRIVILEGED_PORT, _DEFAULT_PORTS.start))
        host.address = "127.0.0.1"
        host.capacity.ClearField("ports")
        host.capacity.ports.extend(share.capacity().ports)
    return hosts


def _remove(folders: Iterable[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True
