"""The parent of one local task: `python -I -S shim.py FOLDER CONTROL_FD`.

It outlives the control plane, so that whatever becomes of that, the task's log stays bounded, its
exit status is kept, and its kill signal is followed by a SIGKILL. It holds the reading end of a
FIFO for as long as the task lives: a byte written there asks for a stop, and the reader's absence
proves that the task has ended, with no pid to mistake.

On Linux it adopts the task's orphans, so all that the task starts stays below it, and the task has
ended when it has no child left. Elsewhere it knows only the task's process group.

There is one for each task, and the task waits while it starts. So it imports only a little of the
standard library: `json` and `pathlib` alone would more than double that wait.
"""

import contextlib
import ctypes
import marshal
import os
import resource
import select
import signal
import sys
import time

_PR_SET_CHILD_SUBREAPER = 36
_RLIMIT_LOCKS = 10  # It holds a process's mark, as sweeper.py explains.
_STOPPING_POLL_SECONDS = 0.1
_IS_LINUX = sys.platform == "linux"


def set_limits(pid: int, mark: int, descriptors: int) -> bool:
    """Give a process its mark, and take back the descriptors that the service granted itself."""
    if not _IS_LINUX:
        return False
    try:
        for kind, soft in ((resource.RLIMIT_NOFILE, descriptors), (_RLIMIT_LOCKS, mark)):
            resource.prlimit(pid, kind, (soft, resource.prlimit(pid, kind)[1]))
    except (OSError, ValueError):
        return False
    return True


def mark_of(pid: int) -> int | None:
    try:
        return resource.prlimit(pid, _RLIMIT_LOCKS)[0] if _IS_LINUX else None
    except OSError:
        return None


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _children_of(parent: int) -> list[int]:
    children: list[int] = []
    if os.path.exists("/proc/thread-self/children"):
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{parent}/task"):
                with contextlib.suppress(OSError):
                    children += map(int, _read(f"/proc/{parent}/task/{thread}/children").split())
        return children
    for pid in _pids():  # Not every kernel is built with that file.
        with contextlib.suppress(OSError, IndexError):
            if int(_read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[1]) == parent:
                children.append(pid)
    return children


def _send(target: int, number: int) -> bool:
    """To a process, or to the group whose number is its negative."""
    try:
        os.kill(target, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


class Log:
    """A task's output, in two segments at most, each named by the offset of its first byte."""

    def __init__(self, folder: str, max_bytes: int) -> None:
        self._folder = folder
        self._segment_bytes = max_bytes // 2
        self._offset = 0

    def write(self, data: bytes) -> None:
        while data:
            used = self._offset % self._segment_bytes
            start, piece = self._offset - used, data[: self._segment_bytes - used]
            # A full disk costs the task its log, not its life.
            with contextlib.suppress(OSError):
                if not used:
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(f"{self._folder}/log.{start - 2 * self._segment_bytes}")
                with open(f"{self._folder}/log.{start}", "ab") as segment:
                    segment.write(piece)
            self._offset += len(piece)
            data = data[len(piece) :]


class Shim:
    """Starts one task, and stays until nothing of it is left."""

    def __init__(self, folder: str, control: int) -> None:
        self._folder = folder
        self._control = control
        self._launch = marshal.loads(_read(f"{folder}/launch"))
        self._log = Log(folder, self._launch["max_log_bytes"])
        self._exit_code: int | None = None
        self._asked_to_stop = False
        self._signalled: set[int] = set()

    def run(self) -> None:
        # The service's number for it may be too high for select().
        inherited, self._control = self._control, os.dup(self._control)
        os.close(inherited)
        if _IS_LINUX:
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        signals, signals_in = os.pipe()
        os.set_blocking(signals_in, False)
        signal.set_wakeup_fd(signals_in, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: os.write(self._control, b"x"))
        try:
            output = self._start()
        except OSError as error:
            self._publish("exit.json", {"code": None, "stopped": False, "errno": error.errno})
            return
        self._supervise(output, signals)
        if select.select([output], [], [], 0)[0]:
            self._log.write(os.read(output, 2**20))
        self._kill_check_commands()
        self._publish("exit.json", {"code": self._exit_code, "stopped": self._asked_to_stop})

    def _start(self) -> int:
        output, output_in = os.pipe()
        os.chdir(self._launch["working_dir"])
        is_marked = set_limits(0, self._launch["mark"], self._launch["descriptors"])
        self._main = os.posix_spawn(
            "/bin/sh",
            ["sh", "-c", "--", self._launch["command"]],
            self._launch["env"],
            file_actions=[(os.POSIX_SPAWN_DUP2, output_in, 1), (os.POSIX_SPAWN_DUP2, output_in, 2)],
            setpgroup=0,
            # A shell cannot trap a signal that it was started ignoring, as under `nohup`.
            setsigdef=signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP},
            setsigmask=(),
        )
        os.close(output_in)
        self._publish("started.json", {"group": self._main, "marked": is_marked})
        return output

    def _supervise(self, output: int, signals: int) -> None:
        sources = [output, self._control, signals]
        kill_at = None
        while True:
            timeout = None if kill_at is None else _STOPPING_POLL_SECONDS
            ready = select.select(sources, [], [], timeout)[0]
            for source in ready:
                data = os.read(source, 65536)
                if not data:
                    sources.remove(source)
                elif source == output:
                    self._log.write(data)
                elif source == self._control and self._exit_code is None:
                    self._asked_to_stop = True
            if not self._reap():
                return
            now = time.monotonic()
            if kill_at is None and (self._asked_to_stop or self._exit_code is not None):
                kill_at = now + self._launch["grace_seconds"]
                self._ask_to_stop()
            elif kill_at is not None and self._launch["main_only"] and signals in ready:
                self._ask_to_stop()
            if kill_at is not None and now >= kill_at and not self._signal_all(signal.SIGKILL):
                return  # What is left runs as another user.

    def _ask_to_stop(self) -> None:
        number = self._launch["kill_signal"]
        if not self._launch["main_only"]:
            self._signal_all(number)
            return
        # Once the main process has gone, whatever it leaves without a parent takes its place.
        if self._exit_code is None:
            targets = {self._main}
        else:
            targets = set(_children_of(os.getpid())) if _IS_LINUX else {-self._main}
        for target in targets - self._signalled:
            _send(target, number)
        self._signalled |= targets

    def _signal_all(self, number: int) -> bool:
        """By group, which also reaches a process that was forked a moment ago."""
        if not _IS_LINUX:
            return _send(-self._main, number)
        targets, unvisited = set(), _children_of(os.getpid())
        while unvisited:
            pid = unvisited.pop()
            unvisited += _children_of(pid)
            with contextlib.suppress(ProcessLookupError):
                group = os.getpgid(pid)
                targets.add(pid if group == os.getpgrp() else -group)
        return sum(_send(target, number) for target in targets) > 0

    def _reap(self) -> bool:
        """Returns whether anything of the task is left."""
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == self._main:
                    self._exit_code = os.waitstatus_to_exitcode(child[1])
        except ChildProcessError:
            return not _IS_LINUX and _send(-self._main, 0)
        return True

    def _kill_check_commands(self) -> None:
        """They are the service's children, and it may not be there to do this."""
        if _IS_LINUX and (marks := self._launch["check_marks"]):
            for pid in _pids():
                if mark_of(pid) in marks:
                    _send(pid, signal.SIGKILL)

    def _publish(self, name: str, facts: dict[str, int | None]) -> None:
        import json  # Only once the task is on its way.

        with contextlib.suppress(OSError):
            with open(f"{self._folder}/draft", "w") as draft:
                json.dump(facts, draft)
            os.replace(draft.name, f"{self._folder}/{name}")


if __name__ == "__main__":
    Shim(sys.argv[1], int(sys.argv[2])).run()
