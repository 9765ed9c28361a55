"""Takes a maintenance run's hosts as they become ready, and runs the operator's command on each."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable
from typing import NamedTuple

from changeover import api
from changeover.client import Client, ServiceError
from changeover.specs.units import SECOND, duration, format_duration

Finish = api.FinishHostRequest

_LEASE = 20 * SECOND
_RENEW_EVERY = 5 * SECOND
_KILL_GRACE = 10 * SECOND


class Command(NamedTuple):
    text: str
    timeout: int


class _Job:
    """The command, on one host."""

    def __init__(self, command: Command, host: api.RunHost, say: Callable[[str], None]) -> None:
        self.host = host
        self.renewed_at = time.monotonic_ns()
        self.report = Finish(
            run=host.run, host=host.host, handover_id=host.handover.id, request_id=uuid.uuid4().hex
        )
        self._say = say
        self._timeout = command.timeout
        self._stop_at = self.renewed_at + command.timeout
        self._why_stopped = ""
        # Not a pipe, which would kill a patch halfway through if we died.
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._read, self._unfinished_line = 0, b""
        self._process = subprocess.Popen(
            ["sh", "-c", command.text],
            env=os.environ | {"CHANGEOVER_HOST": host.host, "CHANGEOVER_RUN": host.run},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def has_ended(self) -> bool:
        """If so, `report` says how."""
        if self._output.closed:
            return True
        status, now = self._process.poll(), time.monotonic_ns()
        self._pass_on_output(is_last=status is not None)
        if status is None:
            if now >= self._stop_at:
                self.stop(f"the command took longer than {format_duration(self._timeout)}")
            if now >= self._stop_at + _KILL_GRACE:
                self._signal(signal.SIGKILL)
            return False
        self._output.close()
        if self._why_stopped:
            self._signal(signal.SIGKILL)  # Its children may have outlived it.
        if self._why_stopped or status:
            ended = f"exited with status {status}" if status > 0 else f"got signal {-status}"
            self.report.outcome = Finish.OUTCOME_FAILED
            self.report.message = self._why_stopped or f"the command {ended}"
        return True

    def stop(self, why: str) -> None:
        if not self._why_stopped:
            self._why_stopped, self._stop_at = why, time.monotonic_ns()
            self._signal(signal.SIGTERM)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def _pass_on_output(self, is_last: bool) -> None:
        size = os.fstat(self._output.fileno()).st_size
        fresh = os.pread(self._output.fileno(), max(size - self._read, 0), self._read)
        self._read += len(fresh)
        *lines, self._unfinished_line = (self._unfinished_line + fresh).split(b"\n")
        if is_last and self._unfinished_line:
            lines.append(self._unfinished_line)
        for line in lines:
            self._say(f"{self.host.host} | {line.decode(errors='replace').rstrip()}")


class Runner:
    """Its caller keeps calling `tend` and `take`. After an error, either can be called again."""

    def __init__(
        self, client: Client, run: str, command: Command, say: Callable[[str], None]
    ) -> None:
        self.jobs: list[_Job] = []
        self._stub = client.maintenance
        self._command = command
        self._say = say
        name = f"process {os.getpid()} on {os.uname().nodename}"
        self._request = api.TakeHostRequest(run=run, runner=name, lease=duration(_LEASE))

    def take(self, run: api.Run) -> None:
        ready = sum(each.state == api.RunHost.STATE_READY for each in run.hosts)
        # A request that got no answer may have got a host, so it is asked again as it was.
        for _ in range(ready or bool(self._request.request_id)):
            self._request.request_id = self._request.request_id or uuid.uuid4().hex
            response = self._stub.TakeHost(self._request)
            self._request.request_id = ""
            if not response.HasField("host"):
                return
            self.jobs.append(_Job(self._command, response.host, self._say))

    def tend(self) -> None:
        # Timeouts first, since they must hold even while no call gets through.
        for job, has_ended in [(job, job.has_ended()) for job in self.jobs]:
            try:
                if has_ended:
                    self._stub.FinishHost(job.report)
                elif time.monotonic_ns() >= job.renewed_at + _RENEW_EVERY:
                    self._renew(job)
            except ServiceError as error:
                if error.reason != "NOT_HANDED_OVER":
                    raise
                self._say(error.message)
                # Someone else answers for the host now, and two must never work on it at once.
                if not has_ended:
                    job.stop(error.message)
            if has_ended:
                self.jobs.remove(job)

    def _renew(self, job: _Job) -> None:
        job.renewed_at, host = time.monotonic_ns(), job.host
        request = api.RenewHandoverRequest(
            run=host.run, host=host.host, handover_id=host.handover.id
        )
        self._stub.RenewHandover(request)
