"""Real HAProxy, with its retries switched off, in front of an app that does not stop gracefully."""

import contextlib
import http.client
import itertools
import re
import signal
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from changeover import api
from tests.end_to_end.deployment import free_port, require, until

CONFIG = """
global
  stats socket {folder}/admin level admin
  stats socket {folder}/user level user
defaults
  mode http
  retries 0
  retry-on none
  timeout connect 30s
  timeout client 3m
  timeout server 3m
frontend web
  bind 127.0.0.1:{port}
  default_backend web
backend web
  balance roundrobin
  {lines}
  # changeover: servers of web
  server someone-elses 127.0.0.1:1 disabled
"""


class Haproxy:
    """Its runtime API is reached through a relay, which can refuse changes or hold them back."""

    def __init__(self, folder, lines):
        self.folder, self.port = folder, free_port()
        self.refuses, self.applies_changes = False, threading.Event()
        self.applies_changes.set()
        self.changes = []
        self.config = folder / "haproxy.cfg"
        self.as_written = CONFIG.format(folder=folder, port=self.port, lines="\n  ".join(lines))
        self.config.write_text(self.as_written)
        haproxy = self

        class Relay(socketserver.StreamRequestHandler):
            def handle(self):
                command = self.rfile.readline()
                if command.startswith(b"set") and b"drain" in command:
                    haproxy.changes.append(command)
                    haproxy.applies_changes.wait()
                with contextlib.suppress(OSError):
                    is_refused = haproxy.refuses and not command.startswith(b"show")
                    self.wfile.write(b"Permission denied\n" if is_refused else haproxy.ask(command))

        self.relay = socketserver.ThreadingUnixStreamServer(str(folder / "relay"), Relay)
        threading.Thread(target=self.relay.serve_forever, args=[0.05]).start()
        self.start()

    def start(self):
        (self.folder / "admin").unlink(missing_ok=True)
        master = ["-W", "-S", self.folder / "master"]
        self.process = subprocess.Popen([require("haproxy"), "-q", *master, "-f", self.config])
        until(self._worker)

    def reload(self):
        """As systemd does it."""
        before = until(self._worker)
        self.process.send_signal(signal.SIGUSR2)
        until(lambda: self._worker() not in (None, before))

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def _worker(self):
        """The master answers only once it is ready for a signal."""
        with contextlib.suppress(OSError):
            found = re.search(rb"\nPid: (\d+)", self.ask(b"@1 show info\n", "master"))
            return found and found[1]
        return None

    def ask(self, command, through="admin"):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(self.folder / through))
            connection.sendall(command)
            connection.shutdown(socket.SHUT_WR)
            return connection.makefile("rb").read()

    def servers(self):
        rows = [line.split(",") for line in self.ask(b"show stat -1 4 -1\n").decode().splitlines()]
        return {row[1]: row[17] for row in rows if row[0] == "web"}

    def get(self, path="/"):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.read().decode() if response.status == 200 else response.status


@contextlib.contextmanager
def running(deployment, *lines):
    """These are added to the backend. Afterwards the app must leave nothing behind."""
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        haproxy = Haproxy(Path(folder), lines)
        try:
            yield haproxy
            deployment.run("delete", "web", "--wait")
            until(lambda: haproxy.servers() == {"someone-elses": "MAINT"})
            until(lambda: haproxy.config.read_text() == haproxy.as_written)
        finally:
            haproxy.applies_changes.set()
            haproxy.stop()
            haproxy.relay.shutdown()
            haproxy.relay.server_close()


def app(deployment, haproxy, build, instances=2, through="relay", in_file=False, **more):
    settings = {"sockets": [str(haproxy.folder / through)]}
    if in_file:
        settings["server_file"] = str(haproxy.config)
    fields = {
        "name": "web",
        "instances": instances,
        "args": [sys.executable, "-I", "-S", str(Path(__file__).with_name("slow_app.py"))],
        "env": {"BUILD": build, "RELEASE": str(haproxy.folder / "release")},
        "health_check": {"http": "/", "timeout": "30s"},
        "drain": {"method": "haproxy", "haproxy": settings},
    }
    for key, value in more.items():
        fields[key] = fields.get(key, {}) | value if isinstance(value, dict) else value
    return deployment.write("web.json", fields)


@contextlib.contextmanager
def steady_load(haproxy):
    answers, done = Counter(), threading.Event()

    def call(path):
        found = Counter()
        for _ in itertools.takewhile(lambda _: not done.wait(0.01), range(20_000)):
            found[haproxy.get(path)] += 1
        return found

    with ThreadPoolExecutor(5) as threads:
        callers = [threads.submit(call, path) for path in ("/", "/", "/slow", "/slow", "/slow")]
        try:
            yield answers
        finally:
            done.set()
        for caller in callers:
            answers.update(caller.result())


def signalled(deployment, among):
    tasks = deployment.client.tasks("web", show_ended=True)
    return {task.id for task in tasks if task.id in among and task.HasField("kill_time")}


def explanation(deployment):
    return str(deployment.client.bounce.Explain(api.ExplainRequest(name="web")))
