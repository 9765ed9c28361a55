"""Kubernetes Events on workloads, so that `kubectl describe` tells each move's story."""

import asyncio
import contextlib

from changeover.cluster.drivers.kubernetes import names
from changeover.cluster.drivers.kubernetes.api_client import ApiClient, ApiError
from changeover.cluster.drivers.kubernetes.guard.objects import Workload
from changeover.runtime.environment import Environment
from changeover.specs.pods import Json
from changeover.specs.units import format_time

_MOST_UNSENT = 10_000


class Events:
    """Sends them in order, and tries each once. No move ever waits for one."""

    def __init__(self, env: Environment, server: ApiClient) -> None:
        self._env = env
        self._server = server
        self._unsent = asyncio.Queue[Json](_MOST_UNSENT)
        self._last_stamp = 0

    def normal(self, workload: Workload, reason: str, message: str) -> None:
        self._add(workload, "Normal", reason, message)

    def warning(self, workload: Workload, reason: str, message: str) -> None:
        self._add(workload, "Warning", reason, message)

    async def run(self) -> None:
        last_trouble = None
        while True:
            event = await self._unsent.get()
            path = names.path_of(event["involvedObject"]["namespace"], "events")
            try:
                await self._server.call("POST", path, event)
            except ApiError as error:
                if error.code != last_trouble:
                    self._env.log.warning("an Event was not written", reason=str(error))
                last_trouble = error.code

    def _add(self, workload: Workload, kind: str, reason: str, message: str) -> None:
        metadata, now = workload.metadata, self._env.clock()
        # Events of one second are listed by name, so the names must sort as they happened.
        self._last_stamp = max(now, self._last_stamp + 1)
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": f"{metadata.name[:200].rstrip('.-')}.{self._last_stamp:x}"},
            "involvedObject": {
                "apiVersion": "apps/v1",
                "kind": workload.kind,
                "namespace": metadata.namespace,
                "name": metadata.name,
                "uid": metadata.uid,
            },
            "type": kind,
            "reason": reason,
            "message": message[:1000],
            "source": {"component": "changeover"},
            "firstTimestamp": format_time(now),
            "lastTimestamp": format_time(now),
            "count": 1,
        }
        with contextlib.suppress(asyncio.QueueFull):
            self._unsent.put_nowait(event)
