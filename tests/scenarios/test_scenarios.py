"""Plays each story in this folder. README.md explains their language."""

import asyncio
import contextlib
from collections import Counter
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from changeover import api
from changeover.specs.text import word
from changeover.specs.units import SECOND, parse_duration
from tests.simulation.world import World, read
from tests.sla.coordinator import Coordinator


def stories():
    for file in sorted(Path(__file__).parent.glob("*.yaml")):
        story = YAML(typ="safe").load(file)
        marks = [pytest.mark.real_time] if story.get("clock") == "real" else []
        yield pytest.param(story, id=file.stem, marks=marks)


@pytest.mark.parametrize("story", list(stories()))
async def test_scenario(story):
    settings = {key: story[key] for key in ("makes_offers", "offers") if key in story}
    async with World(story["hosts"], **settings) as world, contextlib.AsyncExitStack() as cleanup:
        player = Player(world, cleanup)
        for number, step in enumerate(story["steps"], start=1):
            [(verb, argument)] = step.items()
            try:
                await getattr(player, f"do_{verb}")(argument)
            except Exception as error:
                error.add_note(f"in step {number}: {step}")
                raise


class Player:
    def __init__(self, world, cleanup):
        self.world, self.engine, self.cleanup = world, world.engine, cleanup
        self.apps = {}
        self.permitted = {}
        self.coordinator = None

    async def do_apply(self, fields):
        if "budget" in fields:
            return await self.world.sla.SetBudget(api.SetBudgetRequest(budget=read(fields)))
        if fields.get("sla", {}).get("coordinator"):
            fields["sla"]["coordinator"]["url"] = self.coordinator.url
        app = self.apps.setdefault(fields.get("name", "web"), {})
        app.update(fields)
        return await self.world.apply(**app)

    async def do_deploy(self, fields):
        app = await self.world.done(await self.do_apply(fields))
        self.world.watch(app.spec.name)

    async def do_add_hosts(self, hosts):
        for name, settings in hosts.items():
            self.engine.add_host(name, **settings)

        async def are_offered():
            return len((await self.world.offers.ListOffers(api.ListOffersRequest())).offers) == len(
                self.engine.hosts
            )

        await self.world.until(are_offered)

    async def do_lose(self, host):
        self.engine.set_reachable(host, False)

    async def do_regain(self, host):
        self.engine.set_reachable(host, True)

    async def do_curse(self, host):
        self.engine.cursed_hosts.add(host)
        for process in self.engine.live(host=host):
            self.engine.crash(process)

    async def do_cure(self, host):
        self.engine.cursed_hosts.remove(host)

    async def do_drain(self, fields):
        await self.world.bounce.DrainHosts(api.DrainHostsRequest(**fields))

    async def do_restart(self, services):
        await self.world.restart(*services)

    async def do_coordinator(self, answer):
        self.coordinator = self.coordinator or await self.cleanup.enter_async_context(Coordinator())
        self.coordinator.answer = answer

    async def do_pass(self, length):
        await asyncio.sleep(parse_duration(length) / SECOND)

    async def do_expect(self, facts):
        assert await self.observed(facts) == facts

    async def do_until(self, facts):
        within = parse_duration(facts.pop("within", "2m")) / SECOND

        async def hold():
            return await self.observed(facts) == facts

        try:
            await self.world.until(hold, within)
        except AssertionError:
            await self.do_expect(facts)  # For its account of the difference.
            raise

    async def do_preview(self, expected):
        request = api.PlanDrainRequest(hosts=expected.pop("hosts"))
        forecast = (await self.world.bounce.PlanDrain(request)).forecast
        assert expected.pop("says") in " ".join(blocker.message for blocker in forecast.blockers)
        assert expected == {
            "finishes": forecast.finishes,
            "starts": [step.host for step in forecast.steps if step.action == step.ACTION_START],
            "stops": [step.host for step in forecast.steps if step.action == step.ACTION_STOP],
        }

    async def do_permits(self, fields):
        request = api.AcquirePermitsRequest(holder="a-script")
        processes = [self.engine.serving(app)[0] for app in fields["ask"]]
        for process in processes:
            request.apps.add(app=process.task.app).removals.add(task_id=process.task.id)
        verdicts = (await self.world.sla.AcquirePermits(request)).verdicts
        granted = {
            p.task.app: p for p, verdict in zip(processes, verdicts, strict=True) if verdict.allowed
        }
        assert list(granted) == fields["granted"]
        self.permitted |= granted

    async def do_stop_permitted(self, app):
        self.engine.crash(self.permitted.pop(app))

    async def observed(self, facts):
        return {
            name: {fact: await self.fact(name, fact, value) for fact, value in wanted.items()}
            for name, wanted in facts.items()
        }

    async def fact(self, name, fact, wanted):
        world, engine = self.world, self.engine
        if fact == "says":
            said = await world.explain(name)
            return wanted if wanted in said else said
        if fact == "phase":
            app = await world.app(name)
            is_current = app.status.observed_revision == app.revision
            return word(api.AppStatus.Phase, app.status.phase) if is_current else "unknown"
        if fact == "state":
            state = (await world.drain_of(name)).state
            return word(api.Drain.State, state) if state else "in service"
        return {
            "serving": lambda: len(engine.serving(name)),
            "lowest": lambda: world.lowest[name],
            "most_live": lambda: world.most_live[name],
            "launches": lambda: len(engine.launches(name)),
            "kills": lambda: len(engine.kills(name)),
            "builds": lambda: dict(Counter(world.builds(name))),
            "layout": lambda: engine.layout(name),
            "spread": lambda: sorted(engine.layout(name).values()),
            "reservations_used": lambda: len(
                {p.task.reservation_id for p in engine.launches(name)}
            ),
            "volumes": lambda: sum(
                len(r.volumes) for r in engine.reservations.get(name, {}).values()
            ),
            "tasks": lambda: len(engine.live(host=name)),
        }[fact]()
