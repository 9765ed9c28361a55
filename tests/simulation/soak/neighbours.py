"""Who else is about: another scheduler on the same hosts, coordinators, and a load balancer."""

import asyncio
import contextlib
import itertools
from unittest import mock

from changeover import api
from changeover.bounce.traffic.balancer import Finding
from changeover.bounce.traffic.sync import Traffic
from changeover.runtime.errors import ServiceError
from changeover.sla.coordinator import CoordinatorClient
from changeover.specs.predicates import is_endpoint
from changeover.specs.traffic import has_balancer
from changeover.specs.units import SECOND
from tests.simulation.soak.checker import Terms

APP, SIZE, FLOOR = "batch", 3, 2


class OtherScheduler:
    """It registers one app and keeps it at its size. It also leaves tasks that nothing covers."""

    def __init__(self, world, checker, random):
        self._world, self._checker, self._random = world, checker, random
        self._numbers = itertools.count()
        self._strays = []
        self._keeping_up = None

    async def move_in(self):
        terms = Terms(cpus=0.5, surge=SIZE, count=FLOOR, owner="theirs", sizes=[(0, SIZE)])
        self._checker.terms[APP] = terms
        record = api.AppRecord(app=APP, owner="theirs", size=SIZE, policy={"count": FLOOR})
        await self._world.sla.SetAppRecord(api.SetAppRecordRequest(record=record))
        self._keeping_up = asyncio.create_task(self._keep_up())
        await self._world.until(lambda: len(self._world.engine.serving(APP)) == SIZE)

    def leave_a_stray(self, apps):
        """Under a name of its own, or under that of one of changeover's apps."""
        engine, app = self._world.engine, self._random.choice(["cron", *apps])
        hosts = [host for host in engine.hosts if host.startswith("h")]
        task_id, host = f"stray.{next(self._numbers)}", self._random.choice(hosts)
        self._checker.adopted(task_id, app, host)
        self._strays.append(engine.adopt(task_id, app, host))

    def tidy_up(self):
        for process in self._strays:
            self._world.engine.crash(process)

    async def stop_replacing(self):
        self._keeping_up.cancel()
        await asyncio.wait([self._keeping_up])

    async def _keep_up(self):
        ids = {}  # By slot.
        while True:
            with contextlib.suppress(ServiceError):
                await self._take_a_step(ids)
            await asyncio.sleep(2)

    async def _take_a_step(self, ids):
        engine = self._world.engine
        for process in engine.live(APP):
            if process.health == api.Task.HEALTH_FAILING:
                engine.crash(process)
        request = api.ListTasksRequest(app=APP, show_ended=True)
        known = {task.id: task for task in (await self._world.cluster.ListTasks(request)).tasks}
        for slot in range(SIZE):
            task = known.get(ids.get(slot))
            if slot not in ids or (task and task.state == api.Task.STATE_ENDED):
                ids[slot] = f"{APP}.{next(self._numbers)}"
        tasks = [{"id": task_id, "slot": s} for s, task_id in ids.items() if task_id not in known]
        if tasks:
            spec = {"command": "x", "resources": {"cpus": 0.5}}
            group = api.TaskGroup(app=APP, owner="theirs", spec=spec, tasks=tasks)
            await self._world.offers.PlaceTasks(api.PlaceTasksRequest(groups=[group]))


class Coordinators:
    """Stands in for the HTTP exchange, which cannot run on virtual time. All share one URL."""

    def __init__(self, checker, random):
        self.always_agree = False
        self._checker, self._random = checker, random

    def answering(self):
        async def exchange(_, task, *__):
            self._checker.coordinator_asked(task.id)
            await asyncio.sleep(self._random.choice([0.01, 0.5, 3]))
            if not self.always_agree and self._random.random() < 0.3:
                return "success", "said no"
            self._checker.coordinator_approved(task.id)
            return "success", ""

        return mock.patch.object(CoordinatorClient, "_exchange", exchange)


class LoadBalancer:
    """Stands in for every app's balancer. It takes its time, and at times cannot be reached."""

    poll_at_rest = 5 * SECOND

    def __init__(self, checker, random):
        self.is_reachable = True
        self._checker, self._random = checker, random

    def in_front(self):
        def balancer_of(_, spec):
            return self if has_balancer(spec.drain) else None

        return mock.patch.object(Traffic, "_balancer", balancer_of)

    async def align(self, tasks):
        await asyncio.sleep(self._random.choice([0.001, 0.001, 0.3]))
        findings = {}
        for task in tasks:
            is_leaving = task.HasField("withdrawal")
            if not (is_leaving or is_endpoint(task)):
                continue
            has_connections = (
                is_leaving and not task.withdrawal.drained and self._random.random() < 0.5
            )
            is_settled = self.is_reachable and not has_connections
            if is_settled:
                self._checker.routed(task.id, not is_leaving)
            if self.is_reachable or is_leaving or task.routing != api.Task.ROUTING_ROUTED:
                findings[task.id] = Finding(is_settled, "the stand-in says so")
        return findings
