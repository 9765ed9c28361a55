"""What goes wrong: in the cluster, on the network, and to the services themselves."""

import asyncio

from changeover import api
from tests.simulation.network import DELIVER_LATE, DELIVER_TWICE, LOSE_REPLY, LOSE_REQUEST


class Faults:
    def __init__(self, world, checker, random, balancer=None):
        self._balancer = balancer
        self._world, self._checker, self._random = world, checker, random
        self._engine = world.engine
        self._under_way = []
        self._busy = set()  # The services and hosts that a fault under way has to restore.
        self._call_rate = random.choice([0, 0.02, 0.1])
        self._crash_rate = random.choice([0, 0.01, 0.03])
        self._engine.offers_singly = random.random() < 0.5
        self._hosts_die_unnoticed = random.random() < 0.3
        if self._hosts_die_unnoticed:
            self._engine.take_surveys()

    def begin(self):
        self._world.network.fault = self._meddle

    async def end(self):
        self._world.network.fault = lambda _: None
        await asyncio.gather(*self._under_way)
        await asyncio.sleep(self._world.network.lateness + 1)

    def strike(self):
        faults = [
            self._crash_task,
            self._sicken_task,
            self._blind_probes,
            self._lose_host,
            self._rescind_offers,
            self._restart_service,
            self._fill_disk,
            self._cut_watches,
            *([self._lose_balancer] if self._balancer else []),
        ]
        self._start(self._random.choice(faults)())

    def _start(self, fault):
        self._under_way.append(asyncio.create_task(fault))

    def _meddle(self, method):
        # Calls cluster where the work is, so a crash beside one lands in the middle of a step.
        if self._random.random() < self._crash_rate:
            self._start(self._restart_service(after=self._random.uniform(0, 0.003)))
        if self._random.random() >= self._call_rate:
            return None
        fault = self._random.choice([LOSE_REQUEST, LOSE_REPLY, DELIVER_LATE, DELIVER_TWICE])
        self._checker.note(f"fault: {method}: {fault}")
        return fault

    def _take(self, names):
        free = [name for name in names if name not in self._busy]
        name = self._random.choice(free) if free else None
        self._busy.add(name)
        return name

    def _some_task(self):
        healthy = [process for process in self._engine.live() if process.is_serving]
        return self._random.choice(healthy) if healthy else None

    async def _crash_task(self):
        if process := self._some_task():
            self._engine.crash(process)

    async def _sicken_task(self):
        if process := self._some_task():
            self._engine.set_health(process, api.Task.HEALTH_FAILING)

    async def _blind_probes(self):
        self._checker.note("fault: every probe times out")
        blinded = [process for process in self._engine.live() if process.is_serving]
        for process in blinded:
            self._engine.set_health(process, api.Task.HEALTH_FAILING)
        await asyncio.sleep(self._random.uniform(1, 8))
        for process in blinded:
            self._engine.set_health(process, api.Task.HEALTH_HEALTHY)

    async def _lose_host(self):
        if host := self._take(name for name in self._engine.hosts if name.startswith("h")):
            if self._hosts_die_unnoticed:
                self._engine.lose_unnoticed(host)
                await asyncio.sleep(self._random.uniform(2, 8))
                self._engine.notice_losses()
            else:
                self._engine.set_reachable(host, False)
            await asyncio.sleep(self._random.choice([2, 8, 20]))
            self._engine.set_reachable(host, True)
            self._busy.remove(host)

    async def _rescind_offers(self):
        self._checker.note("fault: offers are rescinded")
        for host in list(self._engine.offers):
            self._engine.rescind(host)

    async def _restart_service(self, after=0):
        await asyncio.sleep(after)
        if service := self._take(self._world.environments):
            self._checker.note(f"fault: kill -9 {service}")
            await self._world.restart(service, down_for=self._random.choice([0, 0.3, 3]))
            self._busy.remove(service)

    async def _fill_disk(self):
        service = self._random.choice(list(self._world.environments))
        self._checker.note(f"fault: the disk of {service} is full")
        self._world.databases[service].is_full = True
        await asyncio.sleep(self._random.uniform(0.1, 4))
        self._world.databases[service].is_full = False

    async def _cut_watches(self):
        service = self._random.choice(list(self._world.environments))
        self._checker.note(f"fault: connections to {service} are reset")
        await self._world.network.reset(service)

    async def _lose_balancer(self):
        self._checker.note("fault: the balancer cannot be reached")
        self._balancer.is_reachable = False
        await asyncio.sleep(self._random.uniform(1, 10))
        self._balancer.is_reachable = True
