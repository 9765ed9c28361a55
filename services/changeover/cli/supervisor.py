"""Keeps the services running as children of `changeover up`, and stops them for `down`."""

import asyncio
import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from changeover.cli.output import say
from changeover.client import Client
from changeover.internal.v1.config_pb2 import Config
from changeover.runtime.auth.credentials import Credentials
from changeover.runtime.config.home import Home, Registration, SetupError, process_name
from changeover.runtime.config.loading import (
    METRICS_PORT_OFFSET,
    addresses_of,
    config_text,
    replicas_of,
    service_config,
)
from changeover.runtime.config.tls import Tls, check_exposure, https_context, is_loopback
from changeover.runtime.wire import DEFAULT_PORT, SERVICES
from changeover.specs.addresses import split_address
from changeover.web import on_demand
from changeover.web.listener import PORT_OFFSET, listen

_POLL_SECONDS = 0.05
_STOP_SECONDS = 10
_LONGEST_RESTART_WAIT = 10
_MAX_LOG_BYTES = 16 * 2**20
# Clear of tasks' ports, of outgoing connections, and of the ports that each other's metrics take.
_SPARE_PORTS = [port for port in range(10_000, 17_000, 10) if port // METRICS_PORT_OFFSET % 2 == 0]


def assign_ports(config: Config, first: int | None) -> None:
    """Give the services consecutive ports. With no `first`, those that the config names stay."""

    def ports(start: int) -> range:
        return range(start, start + len(SERVICES))

    while first == 0:
        trial = random.choice(_SPARE_PORTS)
        if _claim(trial) and all(_can_listen(f"127.0.0.1:{port}") for port in ports(trial)):
            first = trial
    for name, port in zip(SERVICES, ports(first or DEFAULT_PORT), strict=True):
        service = service_config(config, name)
        if service.replicas or (first is None and service.address):
            continue
        service.address = f"127.0.0.1:{port}"
        if first is not None:
            service.ClearField("listen")
        # Metrics matter less than starting, so they give way to whatever has their port.
        metrics = port + METRICS_PORT_OFFSET
        while not service.metrics and not _can_listen(f"127.0.0.1:{metrics}"):
            metrics = random.choice(_SPARE_PORTS) + len(SERVICES) + SERVICES.index(name)
        service.metrics = service.metrics or f"127.0.0.1:{metrics}"


def _claim(first_port: int) -> bool:
    """Keeps any other `up` off these ports while this one lives.

    They look free until the services have started, and again whenever one is being restarted.
    """
    with socket.socket(socket.AF_UNIX) as claim:
        try:
            claim.bind(f"\0changeover-ports-{first_port}")
        except OSError:
            return False
        claim.detach()
    return True


class _Child:
    def __init__(self, name: str, arguments: list[str], home: Home, log: Path | None) -> None:
        self.name = name
        self.log = log
        self._command = [sys.executable, "-P", "-m", "changeover", "serve", *arguments]
        self._command += ["--supervised", "--verbose"]
        self._environment = {**os.environ, "CHANGEOVER_HOME": str(home.path)}
        self._wait = 0.0
        self._restart_at: float | None = None
        self._start()

    def _start(self) -> None:
        with self.log.open("ab") if self.log else contextlib.nullcontext() as log:
            # It stops when this pipe closes, so it cannot outlive us. Ctrl-C is for us alone.
            self.process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._environment,
                process_group=0,
            )
        self._started_at = time.monotonic()

    def keep_running(self) -> None:
        now = time.monotonic()
        if self._restart_at is None and self.process.poll() is not None:
            ran_well = now - self._started_at > _LONGEST_RESTART_WAIT
            self._wait = 0 if ran_well else min(2 * self._wait + 0.1, _LONGEST_RESTART_WAIT)
            self._restart_at = now + self._wait
            with contextlib.suppress(OSError):  # Whoever was reading our output may have gone.
                say(f"the {self.name} service died (status {self.process.returncode}); restarting")
        if self._restart_at is not None and now >= self._restart_at:
            self.stop()
            self._restart_at = None
            self._start()
        with contextlib.suppress(OSError):
            if self.log and self.log.stat().st_size > _MAX_LOG_BYTES:
                shutil.copyfile(self.log, self.log.with_suffix(".log.1"))
                os.truncate(self.log, 0)

    def last_words(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines() if self.log else []
        return lines[-1].removeprefix("error: ") if lines else "see above"

    def stop(self) -> None:
        try:
            self.process.communicate(timeout=_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


class Supervisor:
    """Starts each service as a child process, and starts it again if it dies."""

    def __init__(
        self, config: Config, home: Home, logs_to_terminal: bool, allow_plaintext: bool
    ) -> None:
        self._config = config
        self._allow_plaintext = allow_plaintext
        self._replicas = {
            (name, number): replica
            for name in SERVICES
            for number, replica in enumerate(replicas_of(config, name), 1)
        }
        self._addresses = {name: addresses_of(config, name) for name in SERVICES}
        self._home = home
        self._logs_to_terminal = logs_to_terminal
        self._stopping = threading.Event()

    def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, lambda *_: self._stopping.set())
        home = self._home
        with home.register("up", Registration(os.getpid())), contextlib.ExitStack() as cleanup:
            self._check_ports()
            Credentials.of(SERVICES[0], self._config, home)  # Made, or found wanting, just once.
            config_file = home.up_config_file
            config_file.write_text(config_text(self._config))
            children = []
            flags = ["--config", str(config_file)] + ["--allow-plaintext"] * self._allow_plaintext
            for service, replica in self._replicas:
                name = process_name(service, replica)
                log = None if self._logs_to_terminal else home.folder("logs") / f"{name}.log"
                children.append(_Child(name, [service, f"--replica={replica}", *flags], home, log))
                cleanup.callback(children[-1].stop)
            if self._wait_until_serving(children):
                self._announce(self._serve_page(cleanup))
            while not self._stopping.wait(4 * _POLL_SECONDS):
                for child in children:
                    child.keep_running()
        with contextlib.suppress(OSError):
            say("the services have stopped; tasks run on until `changeover down`")

    def _check_ports(self) -> None:
        # The services of an `up` that was killed a moment ago are still on their way out.
        _wait_until_gone(self._home, self._home.running_services(), seconds=3)
        for replica in self._replicas.values():
            check_exposure(self._config, replica, self._allow_plaintext)
        for replica in self._replicas.values():
            if not _can_listen(address := replica.listen):
                raise SetupError(f"cannot listen on {address}; is it in use? --port picks others")

    def _wait_until_serving(self, children: list[_Child]) -> bool:
        with Client(self._addresses, token="", tls=Tls.of(self._config)) as client:
            while any(client.health(name) != "serving" for name in SERVICES):
                for child in children:
                    if child.process.poll() is not None:
                        raise SetupError(
                            f"the {child.name} service did not start: {child.last_words()}"
                        )
                if self._stopping.wait(_POLL_SECONDS):
                    return False
        return True

    def _serve_page(self, cleanup: contextlib.ExitStack) -> str:
        """Beside the first service, and as open as that is. Returns its URL."""
        first, tls = self._replicas[SERVICES[0], 1], Tls.of(self._config)
        host, port = split_address(first.listen)
        https = https_context(self._config.tls) if tls else None
        names = [split_address(first.address)[0]]
        listener = listen(f"{host}:{port + PORT_OFFSET}", https, names, or_any_port=True)
        cleanup.enter_context(on_demand.serving(listener, self._addresses, tls))
        return listener.url

    def _announce(self, page: str) -> None:
        for (name, _), replica in self._replicas.items():
            is_secure = self._config.HasField("tls") and not is_loopback(replica.metrics)
            metrics = f"{'https' if is_secure else 'http'}://{replica.metrics}/metrics"
            say(f"{name:9}{replica.address}  metrics {metrics}")
        say(f"{'web':9}{page}")
        say(f"changeover is ready; its state, token and logs are in {self._home.path}")


def stop_everything(home: Home) -> tuple[int, int]:
    """Returns how many services and how many tasks were stopped."""
    from changeover.cluster.drivers.local.process import stop_all

    services = home.running_services()
    for name in ("up", *reversed([name for each in SERVICES for name in home.processes(each)])):
        for number in (signal.SIGTERM, signal.SIGKILL):
            if running := home.running(name):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(running.pid, number)
                _wait_until_gone(home, [name], seconds=2 * _STOP_SECONDS)
    return len(services), asyncio.run(stop_all(home.path / "clusters"))


def _wait_until_gone(home: Home, names: Sequence[str], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(home.running, names)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _can_listen(address: str) -> bool:
    host, port = split_address(address)
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), port), family=family).close()
    except OSError:
        return False
    return True
