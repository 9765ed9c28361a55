"""One app's trouble is its own, and a later release does not disturb what an earlier one began."""

import asyncio

import pytest

from changeover import api
from changeover.bounce.planning import planner
from changeover.runtime.wire import SERVICES
from changeover.sla.assessment import Assessment
from changeover.specs import tasks
from tests.simulation.world import World, app_spec, failure


async def test_an_app_that_placement_refuses_holds_up_no_other_and_can_be_corrected():
    async with World(hosts=2) as world:
        request = api.ApplyAppRequest(spec=app_spec("bad", instances=2), validate_only=True)
        version = (await world.bounce.ApplyApp(request)).app.version
        # The version's name is taken, by a task that ran something else.
        group = api.TaskGroup(
            app="bad", owner="bounce", version=version, spec={"command": "y"}, tasks=[{"id": "b"}]
        )
        await world.offers.PlaceTasks(api.PlaceTasksRequest(groups=[group]))
        await world.until(lambda: world.engine.live("bad"))

        names = ["a", "b", "bad", "c", "d"]
        await asyncio.gather(*(world.apply(name, instances=2) for name in names))
        for name in ("a", "b", "c", "d"):
            await world.steady(name, within=5)
        await world.says("bad", "the tasks of bad were refused: specs[0].version: already names")
        await world.deploy("bad", build="2", instances=2)


async def test_a_bug_in_one_apps_plan_holds_up_no_other(monkeypatch):
    plan = planner.plan
    monkeypatch.setattr(
        planner, "plan", lambda app, seen: plan(app, seen if app.name != "b" else 0)
    )
    async with World() as world:
        world.expects_bugs = True
        await asyncio.gather(*(world.apply(name) for name in "abc"))
        await world.steady("a", within=5)
        await world.steady("c", within=5)
        [blocker] = (await world.app("b")).status.blockers
        assert (blocker.kind, blocker.stuck) == (api.Blocker.KIND_ERROR, True)
        assert "a bug in the bounce service" in blocker.message

        monkeypatch.undo()
        await world.steady("b")


async def test_a_bug_in_judging_one_app_leaves_the_gate_open_to_the_others(monkeypatch):
    objection = Assessment.objection
    async with World() as world:
        world.expects_bugs = True
        await asyncio.gather(world.deploy("a"), world.deploy("b"))
        monkeypatch.setattr(
            Assessment,
            "objection",
            lambda self, r: objection(self, r if r.permit.app == "a" else 0),
        )
        await world.apply("b", build="2")
        await world.deploy("a", build="2")
        assert world.builds("b") == ["1", "2"]


@pytest.fixture
def add_a_default(monkeypatch):
    complete = tasks._complete_resources

    def as_a_later_release_would(resources, problems):
        resources.disk_bytes = resources.disk_bytes or 1
        complete(resources, problems)

    return lambda: monkeypatch.setattr(tasks, "_complete_resources", as_a_later_release_would)


async def test_a_new_default_changes_neither_a_version_nor_what_it_runs(add_a_default):
    async with World(hosts=2) as world:
        before = await world.deploy(instances=2)
        add_a_default()
        await world.restart(*SERVICES)
        await world.until(lambda: world.steady())
        world.engine.crash(world.engine.live("web")[0])
        await world.until(lambda: len(world.engine.serving("web")) == 2, within=10)

        again = await world.bounce.ApplyApp(api.ApplyAppRequest(spec=app_spec(instances=2)))
        assert (again.app.revision, list(again.differences)) == (before.revision, [])

        await world.done(await world.scale(0))
        await asyncio.sleep(2 * 3600)  # Until the cluster service has forgotten the version.
        after = await world.done(await world.scale(1))
        assert (after.version, after.spec.task) == (before.version, before.spec.task)
        assert not any(process.task.used.disk_bytes for process in world.engine.launches("web"))

        await world.deploy(build="2")
        assert [process.task.used.disk_bytes for process in world.engine.live("web")] == [1]


async def test_a_new_default_does_not_stop_another_scheduler_from_adding_to_a_version(
    add_a_default,
):
    async with World() as world:

        async def place(task_id):
            group = {"app": "job", "owner": "me", "version": "v1", "spec": {"command": "x"}}
            request = api.PlaceTasksRequest(groups=[group | {"tasks": [{"id": task_id}]}])
            return (await world.offers.PlaceTasks(request)).groups[0].placed

        assert await place("job.1")
        add_a_default()
        assert await place("job.2")


async def test_a_different_request_under_a_used_id_is_refused():
    async with World() as world:
        apply = api.ApplyAppRequest(spec=app_spec(), request_id="once")
        drain = api.DrainHostsRequest(hosts=["h1"], request_id="once")
        budget = api.SetBudgetRequest(budget={"name": "b", "apps": ["web"]}, request_id="once")
        freeze = api.SetFreezeRequest(frozen=True, request_id="once")
        token = api.IssueTokenRequest(name="t", role="ROLE_READ_ONLY", request_id="once")
        for _ in range(2):  # The same request again is fine, even after a restart.
            await world.until(lambda: world.bounce.ApplyApp(apply))
            await world.bounce.DrainHosts(drain)
            await world.sla.SetBudget(budget)
            await world.sla.SetFreeze(freeze)
            await world.access.IssueToken(token)
            await world.restart("bounce", "sla")

        drain.hosts.append("h2")
        token.role = api.ROLE_ADMIN
        for call in (
            world.bounce.ScaleApp(api.ScaleAppRequest(name="web", instances=5, request_id="once")),
            world.bounce.ApplyApp(api.ApplyAppRequest(spec=app_spec(build="2"), request_id="once")),
            world.bounce.DrainHosts(drain),
            world.sla.DeleteBudget(api.DeleteBudgetRequest(name="b", request_id="once")),
            world.sla.SetFreeze(api.SetFreezeRequest(request_id="once")),
            world.access.IssueToken(token),
        ):
            assert (await failure(call)).reason == "REQUEST_ID_REUSED"
