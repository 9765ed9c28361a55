"""What the canary tests on virtual time have in common."""

import asyncio
import contextlib
from collections import Counter
from unittest import mock

from changeover import api
from changeover.bounce.analysis.sources import HttpSources

MANUAL = {"instances": 1, "hold": "manual"}
JUDGED = {"checks": [{"http": "http://judge.example/verdict"}]}


class Judge:
    """Stands in for the network between the bounce service and a judge."""

    def __init__(self):
        self.status, self.body, self.asked = 200, '{"verdict": "pass"}', []

    @contextlib.contextmanager
    def answering(self):
        with mock.patch.object(HttpSources, "_post", self._post):
            yield self

    async def _post(self, _who, _url, json):
        self.asked.append(json)
        await asyncio.sleep(0.2)
        return self.status, self.body.encode()


def settings(*steps, instances=4, canary=None, **more):
    canary = {"steps": list(steps or [MANUAL]), **(canary or {})}
    return {"instances": instances, "canary": canary, **more}


def builds(world):
    return dict(Counter(world.builds()))


def process_of(world, build):
    return next(each for each in world.engine.serving("web") if each.env["BUILD"] == build)


async def holding(world, step=1):
    """The app, some time after that step's hold has begun."""

    async def has_begun():
        canary = (await world.app()).rollout.canary
        return canary.step == step and canary.HasField("hold_start_time")

    await world.until(has_begun)
    await asyncio.sleep(10)
    return await world.app()


async def begin(world, *steps, **more):
    """Build 2 is holding at its first step, beside build 1."""
    await world.deploy(**settings(*steps, **more))
    asked = await world.apply(build="2", **settings(*steps, **more))
    await holding(world)
    return asked


async def promote(world, **fields):
    return (await world.rollouts.PromoteCanary(api.PromoteCanaryRequest(name="web", **fields))).app


async def outcome(world, asked=None):
    request = api.WaitForAppRequest(name="web", change=asked and asked.last_change)
    response = await world.rollouts.WaitForApp(request, timeout=3600)
    return response.Outcome.Name(response.outcome).removeprefix("OUTCOME_"), response.message
