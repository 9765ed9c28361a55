"""`changeover up` as real processes, driven the way that a user drives it."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from changeover.cli import demo_app
from changeover.client import Client, Tls
from changeover.runtime.config.home import Home, read_token
from changeover.runtime.wire import SERVICES

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
RELEASE = ROOT / "build/release/bin"  # The Makefile installs release 0.1.0 there.

_given_ports = set()


def until(condition, within=90):
    deadline = time.monotonic() + within
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.02)
    return result


def free_port():
    """Never the same one twice, since the last may not be in use yet."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        if port not in _given_ports:
            _given_ports.add(port)
            return port


def require(program):
    """CI installs every real thing that the tests use, so there a missing one is a failure."""
    if found := shutil.which(program, path=f"{os.environ['PATH']}:{ROOT}/.tools/bin:/usr/sbin"):
        return found
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return None


class Deployment:
    def __init__(self, folder, *arguments, config=None, descriptors=None, programs=BIN):
        """`descriptors` is the limit on open files, as SOFT:HARD or SOFT: alone."""
        self._command = programs / "changeover"
        self.folder = folder
        self.home = Home(folder / "home")
        self.journal = folder / "journal"
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("CHANGEOVER_")}
        self.environment |= {
            "CHANGEOVER_HOME": str(self.home.path),
            "PAASTA_SYSTEM_CONFIG_DIR": str(folder / "paasta"),
            "PATH": f"{BIN}:{os.environ['PATH']}",
        }
        self._limited = ["prlimit", f"--nofile={descriptors}"] if descriptors else []
        self._arguments = ["--port", "0", *arguments]
        if config:
            self._arguments += ["--config", self.write("config.json", config)]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.client.close()
        self.run("down")
        self.up.communicate()

    def start(self):
        command = [*self._limited, self._command, "up", *self._arguments]
        self.up = subprocess.Popen(command, env=self.environment, stdout=subprocess.PIPE, text=True)
        for line in self.up.stdout:
            if line.startswith("web "):  # The first release has no page.
                self.page = line.split()[1]
            elif "ready" in line:
                break
        else:
            raise AssertionError("`up` ended before it was ready")
        self.addresses = {name: self.home.running(name).address for name in SERVICES}
        self.token = read_token(self.home.token_file)
        files = self.home.running("cluster").tls
        self.tls = Tls(**files) if files else None
        self.client = Client(self.addresses, self.token, tls=self.tls, retry_for=60)

    def upgrade(self):
        """To today's code, as the manual says to."""
        self.client.close()
        self.up.terminate()
        self.up.communicate()
        self._command = BIN / "changeover"
        self.start()

    def run(self, *arguments, status=0, stdin=None):
        command = [self._command, *arguments]
        done = subprocess.run(
            command,
            env=self.environment,
            cwd=self.folder,
            input=stdin,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr if status else done.stdout

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json"))

    def write(self, name, document):
        (self.folder / name).write_text(json.dumps(document, indent=1))
        return str(self.folder / name)

    def web(self, greeting, name="web", **fields):
        """The file of an HTTP app whose tasks note in the journal when they start and stop."""
        command = f"exec {shlex.join([sys.executable, '-I', '-S', demo_app.__file__])}"
        environment = {"GREETING": greeting, "JOURNAL": str(self.journal)}
        check = {"http": "/", "interval": "1s", "timeout": "30s"}
        app = {"name": name, "command": command, "env": environment, "health_check": check}
        return self.write(f"{name}.json", {**app, **fields})

    def journal_entries(self, event):
        return [line.split()[2] for line in self.journal.read_text().splitlines() if event in line]

    def lowest_serving(self, since):
        """By the tasks' own word, with none of changeover's code."""
        entries = sorted(
            (int(line.split()[0]), line.split()[1])
            for line in self.journal.read_text().splitlines()
        )

        def serving_at(moment):
            return sum(1 if event == "serving" else -1 for when, event in entries if when <= moment)

        return min(map(serving_at, [since, *(when for when, _ in entries if when > since)]))
