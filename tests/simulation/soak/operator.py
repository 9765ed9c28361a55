"""Asks for random changes, and remembers the last thing that it asked for."""

import asyncio
import contextlib
import itertools
from dataclasses import dataclass

from changeover import api
from changeover.runtime.errors import ServiceError
from tests.simulation.soak.checker import Terms
from tests.simulation.world import app_spec

SMALLEST, LARGEST = 3, 6
BAD_BUILDS = (
    {"FAULT": "crash"},
    {"FAULT": "never_healthy"},
    {"FAULT": "turns_bad", "BAD_AFTER": "2"},
)


@dataclass
class Intent:
    settings: dict
    size: int = 0
    build: str | None = None  # None once it is not certain which build should win.


def draw_terms(random, stateful):
    floor = random.choice(["count", "percentage", "margin_factor", "unset"])
    terms = Terms(
        cpus=random.choice([0.5, 1]),
        stateful=stateful,
        surge=random.choice([1, 3] if floor == "unset" else [0, 1, 3]),
        count=2 if floor == "count" else None,
        percentage=60 if floor in ("percentage", "margin_factor") else None,
        min_uptime=random.choice([0, 3]),
        drain_delay=random.choice([0, 2]),
        lost_after=random.choice([10, 300]),
        per_host=random.choice([None, 3]),
    )
    sla = {"min_uptime": f"{terms.min_uptime}s"}
    bounce = {"max_surge": terms.surge, "progress_deadline": "60s"}
    if floor == "margin_factor":
        bounce["margin_factor"] = terms.percentage / 100
    elif floor != "unset":
        sla[floor] = getattr(terms, floor)
        terms.one_zone_at_a_time = random.random() < 0.3
        terms.has_coordinator = random.random() < 0.2
        if terms.one_zone_at_a_time:
            sla["one_at_a_time"] = "zone"
        if terms.has_coordinator:
            sla["coordinator"] = {"url": "http://coordinator.example", "retry_after": "1s"}
        bounce["method"] = random.choice(["crossover", "crossover", "brutal"])
    settings = {
        "resources": {"cpus": terms.cpus},
        "sla": sla,
        "bounce": bounce,
        "drain": {"delay": f"{terms.drain_delay}s"},
        "lost_after": f"{terms.lost_after}s",
        "backoff": {"max": "10s"},
        "constraints": [["hostname", "MAX_PER", terms.per_host]] if terms.per_host else [],
    }
    if random.random() < 0.25:
        terms.has_balancer, settings["drain"]["method"] = True, "hacheck"
    if stateful:
        settings["volumes"] = [{"path": "data", "size": "1MiB"}]
        del bounce["max_surge"]
    return terms, settings


class Operator:
    def __init__(self, world, checker, random):
        self.intents = {}
        self.drained = {}  # A set that keeps its order.
        self._world, self._checker, self._random = world, checker, random
        self._numbers = itertools.count(1)

    async def move_in(self, names):
        random = self._random
        for name in sorted(random.sample(names, random.randint(1, len(names)))):
            self._checker.terms[name], settings = self._draw_terms(name)
            self.intents[name] = Intent(settings)
            await self._world.done(await self.apply(name))
        if len(self.intents) > 1 and random.random() < 0.5:
            budget = api.Budget(name="all", apps=self.intents, max_unavailable=random.randint(1, 2))
            await self._world.sla.SetBudget(api.SetBudgetRequest(budget=budget))
            for name in self.intents:
                self._checker.terms[name].budget = budget.max_unavailable

    def at_work(self):
        """Whatever must be in place while the services run."""
        return contextlib.nullcontext()

    def calm_down(self):
        """The faults are over."""

    async def do_something(self):
        actions = {
            self.apply: 6,
            self._apply_again: 1,
            self._apply_bad: 2,
            self._scale: 3,
            self._steer: 3,
            self._roll_back: 2,
            self._restart: 1,
            self._replace: 2,
            self._delete: 0.4,
            self._drain: 3,
            self._undrain: 2,
            self._freeze: 1,
        }
        [action] = self._random.choices(list(actions), actions.values())
        await action(self._random.choice(list(self.intents)))

    async def apply(self, name, build=None, env=None):
        intent, build = self.intents[name], build or str(next(self._numbers))
        size = intent.size if build == intent.build else self._random.randint(SMALLEST, LARGEST)
        spec = app_spec(name, build, env, instances=size, **intent.settings)
        self._asks_for_size(name, size)
        request = api.ApplyAppRequest(spec=spec, allow_rolled_back=True)
        self._checker.going_back.applied(name, build)
        reply = await self.call(self._world.bounce.ApplyApp, request, f"{name} {build} {env}")
        self._checker.going_back.applied(name, build)  # It may have been rejected meanwhile.
        if app := reply.app if reply else await self._made_by_a_late_copy(name):
            intent.size, intent.build = size, None if env else build
            return app
        self._asks_for_size(name, intent.size)
        return None

    async def steer(self, name, action):
        request = api.SteerRolloutRequest(name=name, action=f"ACTION_{action}")
        if await self.call(self._world.bounce.SteerRollout, request, f"{name} {action}"):
            self.intents[name].build = None if action == "ABORT" else self.intents[name].build

    async def undrain(self, hosts):
        request = api.UndrainHostsRequest(hosts=hosts)
        if hosts and await self.call(self._world.bounce.UndrainHosts, request, hosts):
            for host in hosts:
                self.drained.pop(host, None)

    async def set_freeze(self, frozen):
        if not frozen:
            self._checker.going_back.freeze_is(False)
        await self.call(self._world.sla.SetFreeze, api.SetFreezeRequest(frozen=frozen), frozen)
        self._checker.going_back.freeze_is(frozen)

    async def _made_by_a_late_copy(self, name):
        """An apply that is refused during a deletion would be taken once the app has gone."""
        if self.intents[name].size:
            return None
        reply = await self.call(self._world.bounce.GetApp, api.GetAppRequest(name=name), name)
        return reply.app if reply and not reply.app.deleting else None

    def _draw_terms(self, name):
        return draw_terms(self._random, stateful=name == "db")

    async def _apply_again(self, name):
        await self.apply(name, self.intents[name].build)

    async def _apply_bad(self, name):
        await self.apply(name, env=self._random.choice(BAD_BUILDS))

    async def _scale(self, name):
        intent, size = self.intents[name], self._random.randint(SMALLEST, LARGEST)
        self._asks_for_size(name, size)
        request = api.ScaleAppRequest(name=name, instances=size)
        if await self.call(self._world.bounce.ScaleApp, request, f"{name} {size}"):
            intent.size = size
        self._asks_for_size(name, intent.size)

    async def _steer(self, name):
        await self.steer(name, self._random.choice(["PAUSE", "RESUME", "ABORT"]))

    async def _roll_back(self, name):
        request = api.RollBackAppRequest(name=name, despite_freeze=self._random.random() < 0.3)
        if request.despite_freeze:
            self._checker.going_back.may_pass_freeze.add(name)
        if await self.call(self._world.bounce.RollBackApp, request, name):
            self.intents[name].build = None

    async def _restart(self, name):
        if await self.call(self._world.bounce.RestartApp, api.RestartAppRequest(name=name), name):
            self.intents[name].build = None

    async def _replace(self, name):
        if live := self._checker.live(name):
            request = api.ReplaceTaskRequest(task_id=self._random.choice(live).id)
            await self.call(self._world.bounce.ReplaceTask, request, request.task_id)

    async def _delete(self, name):
        self._asks_for_size(name, 0)
        await self.call(self._world.bounce.DeleteApp, api.DeleteAppRequest(name=name), name)
        size = self.intents[name].size
        self.intents[name].size, self.intents[name].build = 0, None
        if size and self._random.random() < 0.5:
            await asyncio.sleep(self._random.uniform(0, 8))
            self._asks_for_size(name, size)
            request = api.UndeleteAppRequest(name=name)
            if reply := await self.call(self._world.bounce.UndeleteApp, request, name):
                self.intents[name].size = reply.app.spec.instances
            self._asks_for_size(name, self.intents[name].size)

    async def _drain(self, _):
        hosts = self._random.sample(self._own_hosts(), self._random.randint(1, 2))
        request = api.DrainHostsRequest(hosts=hosts, max_parallel=self._random.randint(0, 1))
        if self._random.random() < 0.3:
            request.fallback_policy.percentage = 0
        if await self.call(self._world.bounce.DrainHosts, request, hosts):
            self.drained.update(dict.fromkeys(hosts))

    async def _undrain(self, _):
        await self.undrain([self._random.choice(list(self.drained) or self._own_hosts())])

    async def _freeze(self, _):
        await self.set_freeze(self._random.random() < 0.4)

    def _own_hosts(self):
        return [host for host in self._world.engine.hosts if host.startswith("h")]

    def _asks_for_size(self, name, size):
        self._checker.terms[name].sizes.append((asyncio.get_running_loop().time(), size))

    async def call(self, method, request, what):
        """As the client does it: the same request again until it is answered. None if refused."""
        self._checker.note(f"asking: {type(request).__name__} {what}")
        if hasattr(request, "request_id"):
            request.request_id = f"request-{next(self._numbers)}"
        while True:
            try:
                return await method(request)
            except ServiceError as error:
                if not error.is_transient:
                    self._checker.note(f"refused: {error}")
                    # A late copy of it may fare better, and that would be nobody's fault.
                    await asyncio.sleep(self._world.network.lateness)
                    return None
            await asyncio.sleep(0.2)
