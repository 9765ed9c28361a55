"""One seed's run: requests and faults at random, then calm, in which everything must converge."""

import asyncio
import traceback
from collections import Counter
from dataclasses import dataclass
from random import Random

import async_solipsism

from changeover import api
from tests.simulation.soak.bad_day_checker import DOWN_AFTER
from tests.simulation.soak.canaries import CarefulOperator
from tests.simulation.soak.checker import Checker
from tests.simulation.soak.faults import Faults
from tests.simulation.soak.lasting_trouble import have_a_bad_day
from tests.simulation.soak.market import SETTINGS, Market
from tests.simulation.soak.neighbours import Coordinators, LoadBalancer, OtherScheduler
from tests.simulation.soak.operator import Operator
from tests.simulation.soak.witness import WitnessedEngine, witness_writes
from tests.simulation.world import BEGINNING, World

STEPS = 30
PATIENCE = 900


@dataclass
class Stage:
    """A run as its faults have left it, for an ending to take over."""

    world: World
    checker: Checker
    random: Random
    operator: Operator
    coordinators: Coordinators
    balancer: LoadBalancer
    other_scheduler: OtherScheduler | None = None
    market: Market | None = None


def run(seed, ending=None, steps=STEPS):
    return checked(lambda checker: _play(seed, checker, steps, ending or calm))


def breaks(seed, rule):
    """Whether the seed breaks that rule. A faulty product may spin, so it stops there."""

    def is_broken(checker):
        return any(violation.startswith(rule) for violation in checker.violations)

    async def play(checker):
        playing = asyncio.create_task(_play(seed, checker, STEPS, calm))
        while not (playing.done() or is_broken(checker)):
            await asyncio.wait([playing], timeout=0.5)
        playing.cancel()
        await asyncio.gather(playing, return_exceptions=True)

    return is_broken(checked(play))


def checked(play):
    """Returns the checker, with its trace and whatever violations it found."""
    with asyncio.Runner(loop_factory=async_solipsism.EventLoop) as runner:
        checker = Checker(runner.get_loop().time, BEGINNING / 10**9)
        try:
            runner.run(play(checker))
        except Exception:
            checker.require(False, "the run failed", traceback.format_exc(-3))
    return checker


async def _play(seed, checker, steps, ending):
    random = Random(seed)
    hosts = {f"h{n}": {"cpus": 6, "zone": "ab"[n % 2]} for n in range(random.randint(4, 6))}
    config = {
        "offers": {"reservation_grace": "5s"},
        "alerts": {"sensu": "off", "down_after": DOWN_AFTER},
    }
    if has_cloud := seed % 5 == 4:
        config["capacity"] = SETTINGS
    world = World(hosts, makes_offers=random.random() < 0.3, seed=seed, **config)
    operator = (CarefulOperator if seed % 4 == 3 else Operator)(world, checker, random)
    coordinators = Coordinators(checker, random)
    stage = Stage(world, checker, random, operator, coordinators, LoadBalancer(checker, random))
    if has_cloud:
        stage.market = Market(world, checker, random)
    if seed % 3 == 1:
        stage.other_scheduler = OtherScheduler(world, checker, random)
    world.make_engine = lambda *arguments: WitnessedEngine(checker, *arguments)
    for service, database in world.databases.items():
        witness_writes(checker, service, database)
    with coordinators.answering(), stage.balancer.in_front(), operator.at_work():
        async with world:
            await _move_in(stage)
            await storm(stage, steps)
            coordinators.always_agree = True
            operator.calm_down()
            await ending(stage)


async def _move_in(stage):
    if stage.market:
        await stage.market.open()
    if stage.other_scheduler:
        await stage.other_scheduler.move_in()
    # Data would not survive its host's being reclaimed.
    await stage.operator.move_in(["web", "api"] if stage.market else ["web", "api", "db"])
    if stage.market:
        await stage.market.begin()


async def storm(stage, steps):
    random, faults = stage.random, Faults(stage.world, stage.checker, stage.random, stage.balancer)
    faults.begin()
    fault_share = random.choice([0.1, 0.3, 0.5])
    for _ in range(steps):
        if stage.market and random.random() < 0.15:
            stage.market.move()
        elif stage.other_scheduler and random.random() < 0.1:
            stage.other_scheduler.leave_a_stray(stage.operator.intents)
        elif random.random() < fault_share:
            faults.strike()
        else:
            await stage.operator.do_something()
        await asyncio.sleep(random.expovariate(random.choice([0.3, 1, 100])))
    await faults.end()


async def calm(stage):
    world, operator = stage.world, stage.operator
    if not stage.market and stage.random.random() < 0.3:
        await have_a_bad_day(world, stage.checker, stage.random)
    stage.checker.note("calm")
    if stage.other_scheduler:
        stage.other_scheduler.tidy_up()
    await converge(world, operator)
    if stage.market:
        stage.market.calm_down()
        await stage.market.converge()
        await converge(world, operator)
    await _check_the_end(world, stage.checker, operator)


async def converge(world, operator):
    """Lift what holds work up by design. An app whose last request can be met gets no new one."""
    await operator.set_freeze(False)
    has_data = "db" in operator.intents  # It pins its hosts, so their drains cannot finish.
    await operator.undrain(list(operator.drained)[0 if has_data else 1 :])
    for name in operator.intents:
        await operator.steer(name, "RESUME")

    async def is_settled():
        apps = {a.spec.name: a for a in (await world.bounce.ListApps(api.ListAppsRequest())).apps}
        settled = True
        for name, intent in operator.intents.items():
            app = apps.get(name)
            if intent.size == 0:
                settled &= app is None
            elif intent.build is None or _gave_up(app.rollout):
                await operator.apply(name)
                settled = False
            else:
                settled &= app.status.observed_revision == app.revision
                settled &= app.status.phase == api.AppStatus.PHASE_STEADY
        return settled

    await world.until(is_settled, PATIENCE)
    await world.drained(*operator.drained, within=PATIENCE)
    await asyncio.sleep(5)  # For the last tasks to be told to stop, should any be left over.


def _gave_up(rollout):
    """The faults can make a good build look bad, and then it is rightly rolled back."""
    return rollout.state == api.Rollout.STATE_FAILED or rollout.rollback_version


async def _check_the_end(world, checker, operator):
    await world.until(lambda: not checker.one_offs.under_way(), PATIENCE)
    recorded = await world.tasks()
    for name, intent in operator.intents.items():
        builds, wanted = Counter(world.builds(name)), Counter({intent.build: intent.size})
        checker.require(builds == wanted, "not as last asked", f"{name}: {builds}, not {wanted}")
        slots = sorted(task.slot for task in recorded if task.app == name)
        checker.require(slots == list(range(intent.size)), "slots are not one each", slots)
    running = {life.id for life in checker.live() if life.is_well}
    unmatched = sorted(running ^ {task.id for task in recorded})
    checker.require(not unmatched, "the record and the truth differ", unmatched)
    permits = (await world.sla.ListPermits(api.ListPermitsRequest())).permits
    checker.require(not permits, "permits were left", [permit.task_id for permit in permits])
    drains = (await world.bounce.ListDrains(api.ListDrainsRequest())).drains
    closed = {drain.host for drain in drains if drain.host.startswith("h")}
    checker.require(closed == set(operator.drained), "not as last asked", f"drains: {closed}")
    for host in operator.drained:
        checker.require(not checker.live(host=host), "a drained host has tasks", host)
    await world.until(lambda: not checker.silence.left_firing(), within=35)
    if "db" in operator.intents and operator.intents["db"].size == 0:
        await world.until(lambda: not any(world.engine.reservations.values()), PATIENCE)
