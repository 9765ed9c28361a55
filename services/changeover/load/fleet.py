"""Load from deploys: many apps, all bounced at once."""

import secrets
import time
from dataclasses import dataclass
from typing import Self

from changeover import api
from changeover.client import Client, Code, ServiceError
from changeover.load.availability import AvailabilityWatch
from changeover.load.callers import call_all
from changeover.specs.predicates import copy_of
from changeover.specs.units import percent_of

_CALLERS = 8


@dataclass(frozen=True)
class Bounce:
    tasks: int
    seconds: float
    per_second: float
    floor: int
    lowest: int  # The fewest that any app had in service.


class Fleet:
    """Its apps have names of their own, and are deleted when the block ends."""

    def __init__(self, client: Client, template: api.AppSpec, apps: int) -> None:
        self._client = client
        self._template = template
        prefix = f"load-{secrets.token_hex(2)}"
        self.names = [f"{prefix}-{number}" for number in range(apps)]
        self._builds = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        call_all(self._delete, self.names, _CALLERS)

    def deploy(self, timeout: float | None = None) -> float:
        """A new version of every app. Returns the seconds from the first apply to the last task."""
        self._builds += 1
        applied: list[api.App] = []

        def apply(name: str) -> None:
            spec = copy_of(self._template)
            spec.name, spec.task.env["BUILD"] = name, str(self._builds)
            applied.append(self._client.apply(spec))

        began = time.perf_counter()
        call_all(apply, self.names, _CALLERS)
        self._client.wait_for_apps(applied, timeout)
        return time.perf_counter() - began

    def bounce(self, timeout: float | None = None) -> Bounce:
        size = self._template.instances
        with AvailabilityWatch(self._client, self.names) as availability:
            seconds = self.deploy(timeout)
        tasks, floor = size * len(self.names), percent_of(self._template.sla.percentage, size)
        return Bounce(tasks, seconds, tasks / seconds, floor, availability.lowest)

    def _delete(self, name: str) -> None:
        try:
            self._client.bounce.DeleteApp(api.DeleteAppRequest(name=name))
        except ServiceError as error:
            if error.code != Code.NOT_FOUND:
                raise
