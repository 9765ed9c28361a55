"""Runs a local task's check command, so that nothing which the command starts is left behind."""

import asyncio
import contextlib
import os
import signal
import subprocess

from changeover import api
from changeover.cluster.drivers.local.process import TaskProcess, exit_status
from changeover.cluster.drivers.local.shim import set_limits
from changeover.runtime.descriptors import INHERITED_LIMIT

# It waits for a line, which is sent once it has been marked.
_GATED = 'read -r line && exec /bin/sh -c -- "$1" < /dev/null'


async def run_check(
    command: str, assignment: api.Assignment, process: TaskProcess, mark: int
) -> str:
    """Returns why it failed, or nothing. Whatever has left its group still carries the mark."""
    shell = subprocess.Popen(
        ["/bin/sh", "-c", _GATED, "sh", command],
        cwd=process.working_dir(assignment.spec),
        env=process.environment(assignment),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    )
    assert shell.stdin
    try:
        with shell.stdin as gate:
            set_limits(shell.pid, mark, INHERITED_LIMIT)
            gate.write(b"\n")
        status = await exit_status(shell)
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(shell.pid, signal.SIGKILL)
        with contextlib.suppress(TimeoutError):  # One that is stuck in the kernel is reaped later.
            async with asyncio.timeout(1):  # Python 3.11's `wait_for` can lose a cancellation.
                await exit_status(shell)
    return f"the command exited with status {status}" if status else ""
