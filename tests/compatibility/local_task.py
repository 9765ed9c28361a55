"""A real deployment's home with one local task in it, packed so that both can be brought back."""

import io
import json
import marshal
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import psutil

from tests.end_to_end.deployment import Deployment, until

APP = {
    "name": "survivor",
    "command": "echo started; trap 'echo stopping; exit 0' TERM; while :; do sleep 1 & wait; done",
    "resources": {"ports": 0},
    "health_check": {"command": "true", "interval": "1s", "timeout": "30s"},
}
_INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "TMPDIR")  # They describe the recording machine.


def pack(folder):
    """The stores, what the task's folder held before it started, and the shim that ran it."""
    with Deployment(folder) as deployment:
        deployment.run("apply", deployment.write("app.json", APP), "--wait")
        [task] = deployment.home.path.glob("clusters/*/tasks/*")
        group = json.loads((task / "started.json").read_text())["group"]
        shim = next(word for word in psutil.Process(group).parent().cmdline() if ".py" in word)
        deployment.up.terminate()  # Which leaves the task running.
        deployment.up.wait()
        launch = marshal.loads((task / "launch").read_bytes())
        launch["env"] = {k: v for k, v in launch["env"].items() if k not in _INHERITED}
        files = {
            str(file.relative_to(folder)): file.read_bytes()
            for file in (*deployment.home.path.glob("state/*.db*"), task / "assignment")
            if file.suffix != ".lock"
        }
    files[str(task.relative_to(folder) / "launch")] = marshal.dumps(launch)
    files["shim.py"] = Path(shim).read_bytes()
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, data in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o600
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def unpack_and_start(packed, folder):
    """Start the task under the packed shim. Returns its id, and the shim's process."""
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        for member in archive:
            (folder / member.name).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    [task] = folder.glob("home/clusters/*/tasks/*")
    (task / "work").mkdir()
    os.mkfifo(task / "control", 0o600)
    control = os.open(task / "control", os.O_RDWR)
    command = [sys.executable, "-I", "-S", folder / "shim.py", task, str(control)]
    shim = subprocess.Popen(command, env={}, pass_fds=[control], start_new_session=True)
    os.close(control)
    until((task / "started.json").exists)
    return task.name, shim
