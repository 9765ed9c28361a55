"""One local task as seen from outside its shim: a folder, and a FIFO in it."""

import asyncio
import contextlib
import errno
import hashlib
import json
import marshal
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf.message import DecodeError

from changeover import api
from changeover.cluster.drivers.interface import ended
from changeover.cluster.drivers.local.sweeper import Sweeper
from changeover.runtime.descriptors import INHERITED_LIMIT, is_shortage
from changeover.specs.checks import checks_of
from changeover.specs.tasks import MAX_CHECKS
from changeover.specs.units import SECOND, nanos
from changeover.specs.variables import variables_of

# The rest of our environment, which may hold credentials, is not the task's business.
_INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "TZ", "TMPDIR")
_SHIM = str(Path(__file__).with_name("shim.py"))
_SLOWEST_POLL_SECONDS = 0.1
_UNWATCHED_POLL_SECONDS = 0.5

T = TypeVar("T")


async def patiently(attempt: Callable[[], T]) -> T:
    """Running out of descriptors for a moment must not lose a kill, or an exit status."""
    while True:
        try:
            return attempt()
        except OSError as error:
            if not is_shortage(error):
                raise
        await asyncio.sleep(_SLOWEST_POLL_SECONDS)


async def exit_status(child: "subprocess.Popen[bytes]") -> int:
    """By polling, since asyncio would spend a thread or a descriptor on each child."""
    pause = 0.002
    while (status := child.poll()) is None:
        await asyncio.sleep(pause)
        pause = min(2 * pause, _SLOWEST_POLL_SECONDS)
    return status


def not_started(task_id: str, error: OSError) -> api.TaskStatus:
    if is_shortage(error):  # No fault of the app's.
        why = f"this machine is short of descriptors, processes or memory: {error.strerror}"
        return ended(task_id, api.Task.END_REASON_OFFER_LOST, why)
    return ended(task_id, api.Task.END_REASON_EXITED, f"it could not be started: {error}")


class TaskProcess:
    """A task's folder, and through it the shim, which another process may have started."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.work = folder / "work"
        self._shim: subprocess.Popen[bytes] | None = None

    def working_dir(self, spec: api.TaskSpec) -> Path:
        return self.work / spec.working_dir

    def environment(self, assignment: api.Assignment) -> dict[str, str]:
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        return inherited | variables_of(assignment, str(self.work))

    @cached_property
    def marks(self) -> range:
        """The mark of the task's processes, then one for each check. No other folder has them."""
        identity = self.folder.name
        with contextlib.suppress(OSError):
            identity += f" {self.folder.stat().st_ino}"
        digest = hashlib.sha256(identity.encode())
        first = 2**61 + int.from_bytes(digest.digest()[:7])
        return range(first, first + 1 + 2 * MAX_CHECKS)

    def start(
        self, assignment: api.Assignment, volumes: Mapping[str, Path], max_log_bytes: int
    ) -> None:
        spec = assignment.spec
        self.work.mkdir(parents=True)
        for path, target in volumes.items():
            (self.work / path).parent.mkdir(parents=True, exist_ok=True)
            (self.work / path).symlink_to(target)
        if not Path(spec.working_dir).is_absolute():
            self.working_dir(spec).mkdir(parents=True, exist_ok=True)
        elif not self.working_dir(spec).is_dir():
            raise NotADirectoryError(f"its working_dir {spec.working_dir} is not a directory")
        mark, *check_marks = self.marks
        launch = {
            "command": spec.command or f"exec {shlex.join(spec.args)}",
            "env": self.environment(assignment),
            "working_dir": str(self.working_dir(spec).absolute()),
            "kill_signal": signal.Signals[spec.kill_signal or "SIGTERM"].value,
            "main_only": spec.kill_main_only,
            "grace_seconds": nanos(spec.kill_grace) / SECOND,
            "max_log_bytes": max_log_bytes,
            "descriptors": INHERITED_LIMIT,
            "mark": mark,
            "check_marks": check_marks if any(check.command for check in checks_of(spec)) else [],
        }
        (self.folder / "launch").write_bytes(marshal.dumps(launch))
        (self.folder / "assignment").write_bytes(assignment.SerializeToString())
        os.mkfifo(self.folder / "control", 0o600)
        # Opened here and inherited, so there is no moment at which a shim exists unseen.
        control = os.open(self.folder / "control", os.O_RDWR)
        try:
            with (self.folder / "shim.log").open("wb") as errors:
                self._shim = subprocess.Popen(
                    [sys.executable, "-I", "-S", _SHIM, str(self.folder.absolute()), str(control)],
                    stdin=subprocess.DEVNULL,
                    stdout=errors,
                    stderr=errors,
                    env={},
                    pass_fds=[control],
                    start_new_session=True,
                )
        finally:
            os.close(control)

    def assignment(self) -> api.Assignment | None:
        encoded = self._read("assignment")
        try:
            return api.Assignment.FromString(encoded) if encoded else None
        except DecodeError:
            return None

    async def started(self) -> bool:
        """Wait until its program runs. Returns False if it has ended instead."""
        while await patiently(self.is_alive):
            if (self.folder / "started.json").exists():
                return True
            await asyncio.sleep(0.01)
        return False

    def is_alive(self) -> bool:
        if (control := self._open_control()) is not None:
            os.close(control)
        return control is not None

    def ask_to_stop(self) -> None:
        if (control := self._open_control()) is not None:
            with contextlib.suppress(BrokenPipeError, BlockingIOError):
                os.write(control, b"x")
            os.close(control)

    async def watch(self) -> None:
        """Wait for the shim to end, at the cost of a descriptor."""
        if (control := await patiently(self._open_control)) is not None:
            loop, closed = asyncio.get_running_loop(), asyncio.Event()
            loop.add_reader(control, closed.set)  # A writer is woken when the last reader goes.
            try:
                await closed.wait()
            finally:
                loop.remove_reader(control)
                os.close(control)

    async def outcome(self, sweeper: Sweeper) -> api.TaskStatus:
        """Wait until nothing of the task is left."""
        while await patiently(self.is_alive):
            await asyncio.sleep(_UNWATCHED_POLL_SECONDS)
        if self._shim:
            await exit_status(self._shim)
        task_id = self.folder.name
        started = await patiently(lambda: self._facts("started.json"))
        result = await patiently(lambda: self._facts("exit.json"))
        if started and not started.get("marked"):  # By an earlier release, or not on Linux.
            await sweeper.kill_all(self.marks, task_id)
        elif not result:  # Its shim was killed.
            await sweeper.kill_all(self.marks)
        if not result:
            return ended(task_id, api.Task.END_REASON_GONE, "its process is gone")
        if number := result.get("errno"):
            return not_started(task_id, OSError(number, os.strerror(number)))
        reason = api.Task.END_REASON_KILLED if result["stopped"] else api.Task.END_REASON_EXITED
        code = result["code"] or 0
        how = f"exited with status {code}" if code >= 0 else f"ended by signal {-code}"
        status = None if result["code"] is None else code if code >= 0 else 128 - code
        return ended(task_id, reason, how, status)

    def read_log(self, offset: int | None, max_bytes: int) -> api.ReadLogResponse:
        with contextlib.ExitStack() as files:
            segments = []
            for path in self.folder.glob("log.*"):
                with contextlib.suppress(FileNotFoundError):  # It has just been rotated away.
                    segments.append((int(path.suffix[1:]), files.enter_context(path.open("rb"))))
            if offset is None:
                end = max(
                    (start + file.seek(0, os.SEEK_END) for start, file in segments), default=0
                )
                offset = max(end - max_bytes, 0)
            data = b""
            for start, file in sorted(segments):
                offset = max(offset, start) if len(data) < max_bytes else offset
                file.seek(max(offset - start, 0))
                piece = file.read(max_bytes - len(data))
                data, offset = data + piece, offset + len(piece)
        return api.ReadLogResponse(data=data, next_offset=offset)

    def _open_control(self) -> int | None:
        try:
            return os.open(self.folder / "control", os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno in (errno.ENXIO, errno.ENOENT):
                return None
            raise

    def _read(self, name: str) -> bytes:
        try:
            return (self.folder / name).read_bytes()
        except OSError as error:
            if is_shortage(error):
                raise
            return b""

    def _facts(self, name: str) -> Any:
        try:
            return json.loads(self._read(name))
        except ValueError:
            return {}


async def stop_all(clusters: Path) -> int:
    """Stop every task of every local cluster under this folder. Returns how many there were."""
    processes = [TaskProcess(folder) for folder in clusters.glob("*/tasks/*")]
    running = [process for process in processes if not (process.folder / "exit.json").exists()]
    for process in running:
        process.ask_to_stop()
    for process in running:
        await process.watch()
    sweeper = Sweeper()
    async with asyncio.TaskGroup() as group:
        sweeping = group.create_task(sweeper.run())
        outcomes = await asyncio.gather(*(process.outcome(sweeper) for process in running))
        sweeping.cancel()
    return sum(outcome.end_reason == api.Task.END_REASON_KILLED for outcome in outcomes)
