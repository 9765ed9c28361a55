"""Keeps each receiver told of the alerts, in the background, so a dead one holds nothing up."""

import asyncio

import aiohttp

from changeover.bounce.alerts.firing import FiringAlerts
from changeover.bounce.alerts.receivers import REPEAT_EVERY, Alertmanager, Receiver, Sensu
from changeover.runtime.clock import wait_for_event
from changeover.runtime.environment import Environment
from changeover.specs.units import HOUR, nanos

_SEND_SECONDS = 5
_OWED_FOR = HOUR  # How long a dead receiver's news of an ended alert is kept for it.


class Delivery:
    """An alert that has ended is forgotten once every receiver has heard so."""

    def __init__(self, env: Environment, alerts: FiringAlerts) -> None:
        self._env = env
        self._alerts = alerts
        config = env.config.alerts
        receivers: list[Receiver] = [Alertmanager(url) for url in config.alertmanagers]
        receivers += [] if config.sensu == "off" else [Sensu(config.sensu)]
        self._news = {receiver: asyncio.Event() for receiver in receivers}
        self._heard_until = dict.fromkeys(receivers, 0)
        self._to_forget = asyncio.Event()
        alerts.listeners.append(self._follow)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for receiver in self._news:
                group.create_task(self._keep_told(receiver))
            while True:
                await self._to_forget.wait()
                self._to_forget.clear()
                now = self._env.clock()
                heard = min(self._heard_until.values(), default=now + 1)
                self._alerts.forget_ended(before=max(heard, now - _OWED_FOR))

    def _follow(self) -> None:
        for news in (*self._news.values(), self._to_forget):
            news.set()

    async def _keep_told(self, receiver: Receiver) -> None:
        news, was_reachable = self._news[receiver], True
        while True:
            news.clear()
            now, heard = self._env.clock(), self._heard_until[receiver]
            owed = [a for a in self._alerts.stored.values() if not 0 < nanos(a.end_time) < heard]
            try:
                async with asyncio.timeout(_SEND_SECONDS):
                    await receiver.send(owed, now)
                self._heard_until[receiver], was_reachable = now, True
            except (OSError, aiohttp.ClientError, ValueError) as error:
                if was_reachable:
                    reason = str(error) or "no answer"
                    self._env.log.warning(
                        "alerts are not getting through", to=receiver.name, reason=reason
                    )
                was_reachable = False
            self._to_forget.set()
            await wait_for_event(news, REPEAT_EVERY if self._alerts.stored else None)
