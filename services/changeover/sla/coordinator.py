"""Asks an app's coordinator about one task, by Aurora's protocol. Only an explicit yes is a yes."""

import asyncio
import json
from typing import Any

import aiohttp
from yarl import URL

from changeover import api
from changeover.runtime.environment import Environment
from changeover.sla.counters import AppCounter
from changeover.sla.ledger import Ledger
from changeover.specs.units import MILLISECOND, SECOND, format_duration, nanos

_PARALLEL_QUESTIONS = 10
_MAX_REPLY_BYTES = 2**20


def task_key(task: api.Task, coordinator: api.Coordinator) -> str:
    return f"{task.cluster}/{coordinator.role}/{coordinator.environment}/{task.app}/{task.slot}"


def question(
    task: api.Task, permit: api.Permit, coordinator: api.Coordinator, now: int
) -> dict[str, Any]:
    """`taskConfig` has the shape of Aurora's ScheduledTask."""
    job = {"role": coordinator.role, "environment": coordinator.environment, "name": task.app}
    ports = {f"port{index}": port for index, port in enumerate(task.ports)}
    body: dict[str, Any] = {
        "task": task_key(task, coordinator),
        "taskConfig": {
            "assignedTask": {
                "taskId": task.id,
                "slaveId": task.host,
                "slaveHost": task.host,
                "task": {"job": job},
                "assignedPorts": {"http": task.ports[0], **ports} if task.ports else {},
                "instanceId": task.slot,
            }
        },
    }
    if permit.HasField("force_time") or permit.cause == api.CAUSE_DRAIN:
        # A drain with no deadline says that it will wait as long as the field can express.
        left = nanos(permit.force_time) - now if permit.HasField("force_time") else 2**63 - 1
        body["forceMaintenanceCountdownMs"] = str(max(left, 0) // MILLISECOND)
    return body


class CoordinatorClient:
    """Makes the HTTP calls, and counts their outcomes."""

    def __init__(self, env: Environment, ledger: Ledger) -> None:
        self._clock = env.clock
        self._slots = asyncio.Semaphore(_PARALLEL_QUESTIONS)
        self._attempts = AppCounter(
            env, ledger, "changeover_sla_coordinator_attempts", "Questions put."
        )
        self._outcomes = AppCounter(
            env,
            ledger,
            "changeover_sla_coordinator_outcomes",
            "By outcome: success, user_error, error, malformed or lock_starvation.",
            "outcome",
        )

    def count_busy(self, app: str) -> None:
        self._outcomes.add(app, "lock_starvation")

    async def ask(self, task: api.Task, permit: api.Permit, coordinator: api.Coordinator) -> str:
        """Why not, or nothing if the coordinator approves."""
        async with self._slots:
            self._attempts.add(task.app)
            outcome, refusal = await self._exchange(task, permit, coordinator)
        self._outcomes.add(task.app, outcome)
        return refusal

    async def _exchange(
        self, task: api.Task, permit: api.Permit, coordinator: api.Coordinator
    ) -> tuple[str, str]:
        try:
            url = URL(coordinator.url).update_query(task=task_key(task, coordinator))
            body = question(task, permit, coordinator, self._clock())
            async with (
                asyncio.timeout(nanos(coordinator.timeout) / SECOND),
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as http,
                http.post(url, json=body, allow_redirects=False) as response,
            ):
                if response.status != 200:
                    return "user_error", f"answered with HTTP status {response.status}"
                reply = b""
                while len(reply) <= _MAX_REPLY_BYTES and (
                    piece := await response.content.readany()
                ):
                    reply += piece
        except TimeoutError:
            return "error", f"did not answer within {format_duration(nanos(coordinator.timeout))}"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return "error", f"could not be reached ({type(error).__name__})"
        try:
            answer = json.loads(reply)[coordinator.status_key]
        except (ValueError, LookupError, TypeError, RecursionError):
            answer = None
        if not isinstance(answer, bool):
            return (
                "malformed",
                f"did not answer with true or false under {coordinator.status_key!r}",
            )
        return "success", "" if answer else "said no"
