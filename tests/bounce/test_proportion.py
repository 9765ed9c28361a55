"""What a step costs goes by what changed. These count the work; `make bench` times it."""

import asyncio

from changeover import api
from changeover.bounce.planning import planner
from tests.simulation.world import World, failure
from tests.sla.scheduler import scheduler


def series_of(world, app):
    families = world.environments["sla"].metrics.collect()
    return [sample for each in families for sample in each.samples if app in sample.labels.values()]


async def test_the_apps_under_a_spent_budget_go_in_turn_and_are_not_all_tried_at_each_turn():
    apps = [f"app{number}" for number in range(40)]
    async with scheduler() as s:
        for app in apps:
            await s.run(app, 2, count=1)
        budget = api.Budget(name="all", apps=apps, max_unavailable=1)
        await s.sla.SetBudget(api.SetBudgetRequest(budget=budget))
        await s.kill(*(f"{app}.0" for app in apps))
        for number, app in enumerate(apps):
            await s.world.until(lambda app=app: len(s.engine.live(app)) == 1, within=1)
            assert not any(map(s.killed, apps[number + 1 :]))
            s.engine.adopt(f"{app}.2", app, "h1")
        tries = [s.world.metric("sla", "changeover_sla_kill_attempts_total", app=a) for a in apps]
        assert max(tries) <= 8


async def test_a_deleted_app_leaves_no_metrics():
    async with World() as world:
        await world.deploy()
        await world.deploy(build="2")
        assert series_of(world, "web")
        await world.bounce.DeleteApp(api.DeleteAppRequest(name="web"))
        await world.until(lambda: not series_of(world, "web"))


async def test_a_mass_of_failures_is_stored_and_told_together():
    async with World({"h1": {"cpus": 50}}) as world:
        await world.deploy(instances=60)
        for process in world.engine.live():
            world.engine.crash(process)
        await world.says("web", "60 tasks of web failed")
        events = await world.events("bounce", "task.failed")
        assert (len(events), events[-1].message) == (21, "40 more tasks failed at the same time")


async def test_a_crowd_that_lacks_room_is_not_planned_again_for_every_task_that_ends(monkeypatch):
    planned, plan = [], planner.plan
    async with World() as world:
        await world.deploy(instances=20, bounce={"max_surge": 1}, env={"START": "0.01"})
        for number in range(60):
            await world.apply(f"big{number}", resources={"cpus": 99})
        await asyncio.sleep(1)
        monkeypatch.setattr(planner, "plan", lambda *a: planned.append(a[0]) or plan(*a))
        for process in world.engine.live():
            world.engine.crash(process)
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.5)
        assert 1 <= len({id(app) for app in planned if app.name == "big0"}) <= 3
        world.engine.add_host("huge", cpus=100)
        await world.until(lambda: world.engine.live(host="huge"), within=1)


async def test_a_circle_is_refused_whichever_app_closes_it_even_through_a_group():
    async with World() as world:
        await world.apply("a", dependencies=["team"])
        await world.apply("b", dependencies=["a"])
        refusal = await failure(world.apply("team.c", dependencies=["b"]))
        assert "go round in a circle" in refusal.message
        await world.apply("b")
        await world.apply("team.c", dependencies=["b"])
