"""What every kind of balancer is asked, and what it answers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from changeover import api
from changeover.internal.v1.state_pb2 import TrafficHold
from changeover.runtime.environment import Environment
from changeover.specs.predicates import copy_of
from changeover.specs.units import timestamp


class BalancerError(Exception):
    """A balancer could not be asked, or refused. The text is for the app's owner."""


class Finding(NamedTuple):
    """Whether a task in service gets traffic, or a withdrawn one is rid of it; and if not, why."""

    is_settled: bool
    note: str = ""


class Balancer(Protocol):
    """Whatever sends an app's tasks their traffic."""

    poll_at_rest: int  # How often to look when nothing is changing.

    async def align(self, tasks: Sequence[api.Task]) -> dict[str, Finding]:
        """Take one step towards routing exactly the tasks in service, given all the live ones."""


class Holds:
    """The tasks that we took out of a balancer. One that an operator took out is left out."""

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._by_app: dict[str, dict[str, TrafficHold]] = {}
        for task_id, hold in env.store.load("traffic_hold", TrafficHold).items():
            self._by_app.setdefault(hold.task.app, {})[task_id] = hold

    def of(self, app: str) -> dict[str, TrafficHold]:
        return self._by_app.get(app, {})

    async def take(self, tasks: Sequence[api.Task]) -> None:
        """Stored before the balancer is told."""
        for task in tasks:
            if task.id not in self.of(task.app):
                hold = TrafficHold(task=copy_of(task), time=timestamp(self._env.clock()))
                self._by_app.setdefault(task.app, {})[task.id] = hold
                self._env.store.put("traffic_hold", task.id, hold)
        if tasks:
            await self._env.store.settle()

    def drop(self, app: str, task_id: str) -> None:
        if self.of(app).pop(task_id, None):
            self._env.store.delete("traffic_hold", task_id)
            if not self._by_app[app]:
                del self._by_app[app]
