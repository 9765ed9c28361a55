"""An operator whose apps have canary steps and a `before_rollout`, and who runs one-off tasks."""

import asyncio
import contextlib
import json
import math
from collections import Counter
from unittest import mock

from changeover import api
from changeover.bounce.analysis.sources import HttpSources, SourceError
from changeover.runtime.errors import ServiceError
from changeover.specs.units import SECOND, duration
from tests.simulation.soak.canary_checker import canaries_at
from tests.simulation.soak.checker import Terms
from tests.simulation.soak.operator import Operator

_CHECKS = [{"http": "http://judge.example/verdict"}]
_BAD_COMMANDS = ("sleep 1; exit 3", "sleep 600; exit 0")


class CarefulOperator(Operator):
    """It is the judge of its canaries too."""

    def __init__(self, world, checker, random):
        super().__init__(world, checker, random)
        self._verdicts = {}  # By version.
        self._promoting = None

    @contextlib.contextmanager
    def at_work(self):
        with mock.patch.object(HttpSources, "_post", self._judge):
            yield

    def calm_down(self):
        self._promoting = asyncio.create_task(self._keep_promoting())

    async def do_something(self):
        actions = {self._promote: 3, self._run: 3, self._cut_short: 1, self._apply_unprepared: 1}
        [action] = self._random.choices(list(actions), actions.values())
        if self._random.random() < 0.3:
            await action(self._random.choice(list(self.intents)))
        else:
            await super().do_something()
        if self._random.random() < 0.2:  # Or few steps would last until their end.
            await asyncio.sleep(self._random.uniform(5, 20))

    def _draw_terms(self, name):
        terms, settings = super()._draw_terms(name)
        random = self._random
        steps = [
            {"instances": size, "hold": random.choice(["2s", "8s", "manual"])}
            for size in random.choice([[1], [1, "50%"], [2, "100%"]])
        ]
        settings["canary"] = {"steps": steps, "checks": _CHECKS, "interval": "1s"}
        if random.random() < 0.6:
            settings["before_rollout"] = {"command": "sleep 2; exit 0", "timeout": "30s"}
        self._checker.terms[f"{name}.one-off"] = Terms(
            terms.cpus, surge=math.inf, owner="one-off", sizes=[(0, 0)]
        )
        return terms, settings

    async def _judge(self, _who, _url, **body):
        asked, at = body["json"], self._world.now()
        version = asked["canary_version"]
        drawn = self._random.choice(["pass", "pass", "pass", "fail", "wait"])
        verdict = "pass" if self._promoting else self._verdicts.setdefault(version, drawn)
        await asyncio.sleep(self._random.choice([0.01, 0.5, 3]))
        if not self._promoting and self._random.random() < 0.2:
            raise SourceError("the judge cannot be reached")
        if verdict == "pass":
            self._checker.canaries.judge_passed(asked["app"], version, asked["step"], at)
        return 200, json.dumps({"verdict": verdict}).encode()

    async def _promote(self, name):
        self._checker.canaries.promotion_asked(name)
        request = api.PromoteCanaryRequest(name=name, all=self._random.random() < 0.3)
        await self.call(self._world.rollouts.PromoteCanary, request, name)

    async def _run(self, name):
        command = f"sleep {self._random.choice([1, 5, 600])}; exit {self._random.choice([0, 7])}"
        request = api.StartOneOffRequest(name=name, command=command, timeout=duration(20 * SECOND))
        await self.call(self._world.one_offs.StartOneOff, request, f"{name} {command}")

    async def _cut_short(self, name):
        running = self._world.engine.live(f"{name}.one-off")
        if running and self._random.random() < 0.5:
            self._world.engine.exit(self._random.choice(running), 137)
        elif under_way := self._checker.one_offs.under_way():
            request = api.CancelOneOffRequest(id=self._random.choice(under_way))
            await self.call(self._world.one_offs.CancelOneOff, request, request.id)

    async def _apply_unprepared(self, name):
        """A build whose command fails or hangs."""
        intent = self.intents[name]
        if good := intent.settings.get("before_rollout"):
            command = self._random.choice(_BAD_COMMANDS)
            intent.settings["before_rollout"] = {**good, "command": command}
            await self.apply(name)
            intent.settings["before_rollout"], intent.build = good, None

    async def _keep_promoting(self):
        """A manual hold must first come to the right numbers, or the run will not converge."""
        while True:
            await asyncio.sleep(5)
            for name in self.intents:
                with contextlib.suppress(ServiceError):
                    if self._holds_as_it_should(await self._world.app(name)):
                        await self._promote(name)

    def _holds_as_it_should(self, app):
        progress, name, size = app.rollout.canary, app.spec.name, app.spec.instances
        if progress.passed or not progress.HasField("hold_start_time"):
            return False
        step, terms = app.spec.canary.steps[progress.step - 1], self._checker.terms[name]
        if not step.manual or app.rollout.rollback_version or app.rollout.HasField("end_time"):
            return False
        serving = Counter(p.task.version == app.version for p in self._world.engine.serving(name))
        wanted = canaries_at(step, size)
        # A task with data keeps the new version, even if the step has since shrunk.
        has_canaries = serving[True] >= wanted if terms.stateful else serving[True] == wanted
        return has_canaries and size <= serving.total() <= size + min(wanted, terms.surge)
