"""Reads the queue of interruption notices and rebalance hints, and keeps those that still hold."""

import asyncio
from collections.abc import Callable, Mapping

from changeover.capacity.aws.eventbridge import Notice, read_notice
from changeover.capacity.cloud import Cloud, CloudError
from changeover.capacity.errors import ErrorLog
from changeover.capacity.metrics import Metrics
from changeover.capacity.settings import Settings
from changeover.internal.v1.capacity_pb2 import Warnings
from changeover.runtime.environment import Environment
from changeover.runtime.errors import ServiceError
from changeover.specs.units import MINUTE, nanos, timestamp

NOTICE = 2 * MINUTE  # From an interruption's event to the end of its instance.

_RETRY_SECONDS = 2


class Notices:
    """The warnings that the cloud has given, by instance."""

    def __init__(
        self,
        env: Environment,
        cloud: Cloud,
        settings: Settings,
        errors: ErrorLog,
        metrics: Metrics,
    ) -> None:
        self.listeners: list[Callable[[str], None]] = []  # Called with an instance's id.
        self._env = env
        self._config = env.config.capacity.notices
        self._cloud = cloud
        self._settings = settings
        self._errors = errors
        self._metrics = metrics
        self._warnings = env.store.load("warnings", Warnings)
        self._settings_changed = asyncio.Event()
        settings.listeners.append(self._settings_changed.set)

    def current(self) -> Mapping[str, Warnings]:
        """By instance. Whose they are is not asked here: the instance may be too new to know."""
        now = self._env.clock()
        for name, warnings in list(self._warnings.items()):
            if nanos(warnings.reclaim_time) <= now:
                warnings.ClearField("reclaim_time")
            if nanos(warnings.hint_time) + nanos(self._config.hint_timeout) <= now:
                warnings.ClearField("hint_time")
            if not warnings.ListFields():
                del self._warnings[name]
                self._env.store.delete("warnings", name)
        return self._warnings

    async def run(self) -> None:
        while self._config.queue_url:
            # Even receiving hides a message from whatever else reads the queue.
            while self._settings.dry_run or not self._settings.groups:
                self._errors.forget("notices")
                self._settings_changed.clear()
                await self._settings_changed.wait()
            try:
                await self._receive()
                self._errors.report("notices", None)
            except (CloudError, ServiceError) as error:
                self._errors.report("notices", error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _receive(self) -> None:
        messages = await self._cloud.receive()
        if not messages or self._settings.dry_run:
            return
        for message in messages:
            try:
                notice = read_notice(message.body)
                outcome = self._take(notice) if notice else "other"
            except ValueError as error:
                self._env.log.warning("a message in the queue is dropped", reason=str(error))
                outcome = "malformed"
            self._metrics.messages.labels(outcome).inc()
        await self._env.store.commit()
        await self._cloud.acknowledge([message.receipt for message in messages])

    def _take(self, notice: Notice) -> str:
        now, name = self._env.clock(), notice.instance_id
        time = min(notice.time, now)
        lasts = NOTICE if notice.is_interruption else nanos(self._config.hint_timeout)
        if time + lasts <= now:
            return "late"
        warnings = self.current().get(name, Warnings())
        field = warnings.reclaim_time if notice.is_interruption else warnings.hint_time
        if nanos(field):
            return "duplicate"
        field.CopyFrom(timestamp(time + NOTICE if notice.is_interruption else time))
        self._warnings[name] = warnings
        self._env.store.put("warnings", name, warnings)
        for listener in self.listeners:
            listener(name)
        return "interruption" if notice.is_interruption else "hint"
