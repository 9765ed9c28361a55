"""What a service is handed.

A service reaches time, chance, storage and its peers only through its Environment, so the same
code runs as a process of its own or, with all the others, in one process on virtual time.
"""

import contextlib
from collections.abc import Callable, Iterator
from random import Random

import prometheus_client
import structlog

from changeover.internal.v1.config_pb2 import Config
from changeover.internal.v1.state_pb2 import Counter
from changeover.runtime.auth.credentials import Credentials
from changeover.runtime.clock import Clock
from changeover.runtime.config.home import Home
from changeover.runtime.events import EventLog
from changeover.runtime.rpc.peers import Peers, Transport
from changeover.runtime.storage.store import Database, Store
from changeover.specs.units import MILLISECOND


class Environment:
    """One service's clock, randomness, store, peers, events and metrics, for one term."""

    def __init__(
        self,
        name: str,
        config: Config,
        home: Home,
        clock: Clock,
        random: Random,
        database: Database,
        connect: Callable[[str], Transport],
        leads: Callable[[], bool] = lambda: True,
    ) -> None:
        self.name = name
        self.config = config
        self.home = home
        self.credentials = Credentials.of(name, config, home)
        self.clock = clock
        self.random = random
        self.store = Store(database, leads)
        # Seeded from the time, so that it still grows after a restore from an old backup.
        last_epoch = self.store.load("counter", Counter).get("epoch", Counter()).value
        self.epoch = max(last_epoch + 1, clock() // MILLISECOND)
        self.store.put("counter", "epoch", Counter(value=self.epoch))
        self.peers = Peers(connect, self.credentials.token, name, self.epoch)
        self.events = EventLog(name, clock, self.store)
        self.metrics = prometheus_client.CollectorRegistry()
        self.log = structlog.get_logger(service=name)
        self._bugs = prometheus_client.Counter(
            "changeover_bugs", "Exceptions that were not expected.", registry=self.metrics
        )

    def report_bug(self, error: Exception, **subject: str) -> str:
        """Logs and counts it, and returns what to tell whoever it held up."""
        self._bugs.inc()
        self.log.error("a bug", exc_info=error, **subject)
        return f"a bug in the {self.name} service; see its log"

    @contextlib.contextmanager
    def containing_bugs(self, **subject: str) -> Iterator[None]:
        """Around the work for one app, host or group, so that its trouble holds up no other."""
        try:
            yield
        except Exception as error:
            self.report_bug(error, **subject)

    def new_id(self) -> str:
        return f"{self.random.getrandbits(48):012x}"
