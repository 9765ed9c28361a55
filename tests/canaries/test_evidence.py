"""What a judge's verdicts do to a rollout."""

import asyncio
import contextlib

import pytest

from tests.canaries.story import JUDGED, Judge, begin, builds, outcome, promote, settings
from tests.simulation.world import World, failure

TIMED = {"instances": 1, "hold": "1m"}


@contextlib.asynccontextmanager
async def judging():
    with Judge().answering() as judge:
        async with World() as world:
            yield world, judge


@pytest.mark.parametrize(
    ("status", "body", "says"),
    [
        (200, '{"verdict": "wait", "message": "warming up"}', "the judge says wait: warming up"),
        (200, "ok", "has no `verdict`"),
        (200, "{}", "has no `verdict`"),
        (503, '{"verdict": "pass"}', "the judge answered 503"),
    ],
)
async def test_anything_but_a_pass_waits_says_so_and_alerts_in_the_end(status, body, says):
    async with judging() as (world, judge):
        asked = await begin(world, TIMED, canary=JUDGED | {"interval": "30s"})
        judge.status, judge.body = status, body
        await asyncio.sleep(120)
        assert says in await world.explain("web")
        assert not await world.firing()
        await asyncio.sleep(world.config.alerts.stuck_after.seconds)
        assert (await world.firing(), builds(world)) == ({"CanaryUndecided"}, {"1": 4, "2": 1})
        judge.status, judge.body = 200, '{"verdict": "pass"}'
        await world.done(asked)
        assert not await world.firing()
        versions = {"canary_version": asked.version, "stable_version": asked.stable_version}
        assert judge.asked[-1] == {"app": "web", "step": 1, **versions}


@pytest.mark.parametrize("meanwhile", ["nothing", "a pause", "a restart"])
async def test_a_failed_canary_is_rolled_back_at_once_alerts_and_stays_out(meanwhile):
    async with judging() as (world, judge):
        fields = {"canary": JUDGED, "bounce": {"auto_rollback": False}}
        await begin(world, **fields)
        if meanwhile == "a pause":
            await world.steer("pause")
        if meanwhile == "a restart":
            await world.restart("bounce")
        judge.body = '{"verdict": "fail", "message": "carts are empty"}'
        await asyncio.sleep(6)
        assert (builds(world), world.lowest["web"]) == ({"1": 4}, 4)
        kind, message = await outcome(world)
        assert kind == "FAILED"
        assert "canary step 1 of 1: check 1: the judge says fail: carts are empty" in message
        assert await world.firing() == {"DeployFailed"}
        again = await failure(world.apply(build="2", **settings(**fields)))
        assert again.reason == "ROLLED_BACK_VERSION"


async def test_a_person_can_promote_a_canary_that_cannot_be_judged():
    async with judging() as (world, judge):
        judge.status = 500
        await begin(world, TIMED, canary=JUDGED)
        await world.done(await promote(world))
