"""The stand-in's agents, and the stream of updates that each task has."""

import asyncio
import base64
import uuid
from collections import Counter, deque

from tests.mesos import ledger

TERMINAL = ("TASK_FINISHED", "TASK_FAILED", "TASK_KILLED")
_RETRY_SECONDS = 10


def new_uuid():
    return base64.b64encode(uuid.uuid4().bytes).decode()


class Agent:
    def __init__(self, agent_id, hostname, total, port, attributes):
        self.id, self.hostname, self.port = agent_id, hostname, port
        self.total, self.attributes = total, list(attributes)
        # To the master: registered, recovered (from the registry), unreachable, gone or down.
        self.state = "registered"
        self.is_deactivated = False
        self.is_connected = True  # It stays registered for minutes after its socket has broken.
        self.unavailability = None
        self.used_by_others = Counter()
        self.tasks = []

    @property
    def used(self):
        return sum((t.resources for t in self.tasks if not t.has_ended), self.used_by_others)

    @property
    def url(self):
        address = {"hostname": self.hostname, "ip": "127.0.0.1", "port": self.port}
        return {"scheme": "http", "address": address, "path": "/slave(1)"}

    def info(self):
        return {
            "id": {"value": self.id},
            "hostname": self.hostname,
            "port": self.port,
            "attributes": self.attributes,
        }

    def listing(self):
        """Its entry in GET_AGENTS."""
        return {
            "agent_info": self.info(),
            "active": self.is_connected and not self.is_deactivated,
            "deactivated": self.is_deactivated,
            "version": "1.12.0",
            "pid": f"slave(1)@127.0.0.1:{self.port}",
            "total_resources": ledger.render(self.total),
            "allocated_resources": ledger.render(self.used),
        }


class Task:
    def __init__(self, mesos, framework, agent, info):
        self.id, self.framework, self.agent = info["task_id"]["value"], framework, agent
        self.info, self.resources = info, ledger.parse(info["resources"])
        self.has_ended = False
        self.shown = {"state": "TASK_STAGING"}  # The update that the master saw last.
        self._clock, self._unacknowledged, self._retry = mesos.clock, deque(), None
        self.executor = mesos.executor(info, ledger.volumes(self.resources), self.tell)
        self.running = asyncio.create_task(self.executor.run())
        agent.tasks.append(self)

    def tell(self, state, **fields):
        self.has_ended |= state in TERMINAL
        update = {
            "task_id": {"value": self.id},
            "state": state,
            "source": "SOURCE_EXECUTOR",
            "agent_id": {"value": self.agent.id},
            "executor_id": {"value": self.id},
            "timestamp": self._clock() / 10**9,
            "uuid": new_uuid(),
        }
        self._unacknowledged.append(update | fields)
        if len(self._unacknowledged) == 1:
            self.forward()

    def forward(self):
        """Only the oldest update goes out, again and again, until it is acknowledged."""
        if self._retry:
            self._retry.cancel()
        if self._unacknowledged and self in self.agent.tasks:
            self._retry = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self.forward)
            if self.agent.state == "registered" and self.agent.is_connected:
                self.shown = self._unacknowledged[0]
                self.framework.send("UPDATE", status=self.shown)

    def acknowledge(self, acknowledged):
        if self._unacknowledged and self._unacknowledged[0]["uuid"] == acknowledged:
            if self._unacknowledged.popleft()["state"] in TERMINAL:
                self.agent.tasks.remove(self)
            self.forward()

    def summary(self):
        return {key: self.shown[key] for key in ("state", "healthy") if key in self.shown}

    def discard(self):
        """It is shut down, and nobody hears of it again."""
        self.agent.tasks.remove(self)
        self.executor.kill()
