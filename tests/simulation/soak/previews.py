"""An ending that asks for a preview, then does the thing with no faults, and compares the two."""

import asyncio

from changeover import api
from changeover.runtime.errors import ServiceError
from changeover.specs.predicates import is_in_place
from changeover.specs.units import MINUTE, duration
from tests.simulation.soak.operator import LARGEST, SMALLEST
from tests.simulation.soak.story import run
from tests.simulation.world import app_spec

PATIENCE = 600  # Longer than any timer of the apps: lost_after, and then a progress deadline.


def run_to_a_preview(seed):
    # Every fifth story has a cloud group, whose swaps no preview covers.
    return run(seed + seed // 4, _preview_then_do, steps=seed % 16)


async def _preview_then_do(stage):
    if stage.other_scheduler:
        await stage.other_scheduler.stop_replacing()  # As a preview says that it supposes.
    await _add_lasting_trouble(stage)
    stage.world.engine.cure_all()
    await asyncio.sleep(stage.random.choice([2, 10]))
    ask = stage.random.choice([_deploy, _drain])
    try:
        forecast, is_done = await ask(stage)
    except ServiceError as refusal:
        stage.checker.note(f"verdict: refused: {refusal}")
        return
    stage.checker.note(f"verdict: {'finishes' if forecast.finishes else 'blocked'}")
    stage.checker.note(f"foreseen: {forecast}")
    has_finished = False
    for _ in range(PATIENCE // 5):
        await asyncio.sleep(5)
        if has_finished := await is_done():
            break
    blockers = [blocker.message for blocker in forecast.blockers]
    details = f"{ask.__name__} finished: {has_finished}; foreseen blockers: {blockers}"
    stage.checker.require(forecast.finishes == has_finished, "the preview was wrong", details)


async def _add_lasting_trouble(stage):
    world, random = stage.world, stage.random
    if random.random() < 0.3:
        world.engine.set_reachable(random.choice(list(world.engine.hosts)), False)
    if random.random() < 0.6:
        await stage.operator.set_freeze(False)


async def _deploy(stage):
    world, name = stage.world, stage.random.choice(list(stage.operator.intents))
    size = stage.random.randint(SMALLEST, LARGEST)
    spec = app_spec(name, "previewed", instances=size, **stage.operator.intents[name].settings)
    stage.checker.terms[name].sizes.append((asyncio.get_running_loop().time(), size))
    stage.checker.note(f"previewing {name} at {size}")
    forecast = (await world.bounce.PlanApp(api.PlanAppRequest(spec=spec))).forecast
    asked = (await world.bounce.ApplyApp(api.ApplyAppRequest(spec=spec))).app

    async def is_done():
        app = await world.app(name)
        is_current = app.version == asked.version and app.status.observed_revision == app.revision
        return is_current and is_in_place(app)

    return forecast, is_done


async def _drain(stage):
    world, random = stage.world, stage.random
    hosts = random.sample(list(world.engine.hosts), random.randint(1, 3))
    terms = {"hosts": hosts, "max_parallel": random.randint(0, 1)}
    if random.random() < 0.3:
        terms["fallback_policy"] = api.SlaPolicy(percentage=0)
    if random.random() < 0.15:
        terms["deadline"] = duration(2 * MINUTE)
        stage.checker.doomed_hosts.update(hosts)
    stage.checker.note(f"previewing a drain: {terms}")
    forecast = (await world.bounce.PlanDrain(api.PlanDrainRequest(**terms))).forecast
    await world.bounce.DrainHosts(api.DrainHostsRequest(**terms))

    async def is_done():
        return all([(await world.drain_of(h)).state == api.Drain.STATE_DRAINED for h in hosts])

    return forecast, is_done
