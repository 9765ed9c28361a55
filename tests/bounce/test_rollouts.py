"""Steering a rollout, and rolling back."""

import asyncio

import pytest

from changeover import api
from changeover.client import NotDoneError
from tests.simulation.world import World, app_spec, failure

ONE_AT_A_TIME = {"instances": 4, "bounce": {"max_surge": 1}}
Rollout = api.Rollout


async def half_way(world, **fields):
    await world.deploy(**ONE_AT_A_TIME)
    await world.apply(build="2", **{**ONE_AT_A_TIME, **fields})
    await world.until(lambda: world.builds() == ["1", "1", "2", "2", "2"])


async def roll_back(world, **fields):
    return (await world.bounce.RollBackApp(api.RollBackAppRequest(name="web", **fields))).app


async def test_a_pause_holds_the_rollout_and_a_resume_finishes_it():
    async with World() as world:
        await half_way(world)
        await world.steer("pause")
        await world.restart("bounce", "sla")
        await asyncio.sleep(3600)
        assert world.builds() == ["1", "1", "2", "2", "2"]
        assert "is paused; `changeover resume web`" in await world.explain("web")

        await world.done((await world.steer("resume")).app)
        assert (world.builds(), world.lowest["web"]) == (["2"] * 4, 4)


async def test_drains_and_repairs_go_on_during_a_pause():
    async with World() as world:
        await half_way(world)
        await world.steer("pause")
        await asyncio.sleep(5)
        await world.drain("h1")
        await world.drained("h1")
        assert world.lowest["web"] == 4

        for process in world.engine.live()[:2]:
            world.engine.crash(process)
        await world.until(lambda: len(world.engine.serving("web")) == 4)
        assert (await world.app()).rollout.state == Rollout.STATE_PAUSED


async def test_a_rollout_with_a_pulse_timeout_moves_only_while_it_is_pulsed():
    settings = {
        "instances": 4,
        "bounce": {"max_surge": 1, "pulse_timeout": "15s"},
        "env": {"START": 10},
    }
    async with World() as world:
        await world.deploy(instances=4)
        asked = await world.apply(build="2", **settings)
        await asyncio.sleep(60)
        assert (asked.rollout.state, world.builds()) == (Rollout.STATE_AWAITING_PULSE, ["1"] * 4)

        assert not (await world.steer("pulse")).finished
        await asyncio.sleep(60)
        assert (await world.app()).rollout.state == Rollout.STATE_AWAITING_PULSE
        assert len(world.engine.kills("web")) == 1

        await world.steer("pause")
        assert (await world.steer("pulse")).app.rollout.state == Rollout.STATE_PAUSED
        await world.steer("resume")
        while not (await world.steer("pulse")).finished:
            await asyncio.sleep(5)
        assert world.builds() == ["2"] * 4


async def test_an_abort_leaves_working_tasks_and_applying_again_goes_on():
    async with World() as world:
        await half_way(world, env={"START": 10})
        await world.steer("abort")
        app = await world.steady()
        assert (app.rollout.state, world.builds()) == (Rollout.STATE_ABORTED, ["1", "1", "2", "2"])
        assert (await failure(world.steer("pause"))).reason == "NO_ROLLOUT"

        await world.done(await world.apply(build="2", env={"START": 10}, **ONE_AT_A_TIME))
        assert (world.builds(), world.lowest["web"]) == (["2"] * 4, 4)


async def test_a_rollback_after_an_abort_returns_to_the_last_good_version():
    async with World() as world:
        await half_way(world)
        await world.steer("abort")
        await world.done(await roll_back(world))
        assert (world.builds(), world.lowest["web"]) == (["1"] * 4, 4)


async def test_a_rollback_keeps_the_current_size_and_policy_and_is_in_the_history():
    async with World() as world:
        first = await world.deploy(instances=2)
        second = await world.deploy(build="2", instances=3, sla={"count": 3})
        app = await world.done(await roll_back(world, reason="it is slow"))

        assert (world.builds(), app.spec.sla.count) == (["1"] * 3, 3)
        history = await world.bounce.ListRollouts(api.ListRolloutsRequest(name="web"))
        assert [(r.number, r.state, r.to_version) for r in history.rollouts] == [
            (3, Rollout.STATE_ROLLED_BACK, second.version),
            (2, Rollout.STATE_ROLLED_FORWARD, second.version),
            (1, Rollout.STATE_ROLLED_FORWARD, first.version),
        ]
        assert history.rollouts[0].rollback_version == first.version
        assert history.rollouts[0].reason == "it is slow"
        assert history.versions[second.version].env["BUILD"] == "2"
        assert (await failure(roll_back(world))).reason == "NO_EARLIER_VERSION"

        await world.done(await roll_back(world, version=second.version))
        assert world.builds() == ["2"] * 3


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ({"FAULT": "crash"}, "failed 3 times in a row"),
        ({"FAULT": "never_healthy"}, "made no progress for 1m"),
        ({"FAULT": "turns_bad", "BAD_AFTER": 4}, "failed 3 times in a row"),
    ],
)
async def test_a_bad_version_is_rolled_back_without_costing_a_task(env, reason):
    settings = {
        "instances": 4,
        "sla": {"count": 2, "min_uptime": "5s"},
        "bounce": {"progress_deadline": "1m"},
    }
    async with World() as world:
        await world.deploy(**settings)
        originals = world.engine.live()
        with pytest.raises(NotDoneError, match=f"rolled back.*{reason}"):
            await world.done(await world.apply(build="2", env=env, **settings), within=200)
        assert world.engine.live() == originals

        refusal = await failure(world.apply(build="2", env=env, **settings))
        assert "--allow-rolled-back" in refusal.message
        again = await world.apply(build="2", env=env, allow_rolled_back=True, **settings)
        assert again.rollout.state == Rollout.STATE_ACTIVE


async def test_without_auto_rollback_a_failed_rollout_stops_where_it_is():
    async with World() as world:
        await world.deploy(instances=2)
        asked = await world.apply(
            build="2", instances=2, env={"FAULT": "crash"}, bounce={"auto_rollback": False}
        )
        with pytest.raises(NotDoneError, match="the rollout of web failed"):
            await world.done(asked)
        await world.steady()
        assert world.builds() == ["1", "1"]


async def test_a_first_version_that_fails_keeps_being_tried_and_can_recover():
    async with World(hosts=1) as world:
        world.engine.cursed_hosts.add("h1")
        with pytest.raises(NotDoneError, match="failed 3 times"):
            await world.done(await world.apply())
        world.engine.cursed_hosts.clear()
        app = await world.steady()
        assert app.stable_version == app.version


async def test_waiting_at_the_gate_is_not_held_against_a_version():
    async with World() as world:
        await world.deploy()
        asked = await world.apply(build="2", bounce={"progress_deadline": "10s"})
        await world.until(lambda: "2" in world.builds())
        await world.sla.SetFreeze(api.SetFreezeRequest(frozen=True))
        await asyncio.sleep(600)
        await world.sla.SetFreeze(api.SetFreezeRequest(frozen=False))
        await world.done(asked, within=1)


async def test_replacing_a_task_starts_its_successor_first_unless_forced():
    async with World() as world:
        await world.deploy(instances=2)
        first, second = world.engine.live()
        asked = await world.bounce.ReplaceTask(api.ReplaceTaskRequest(task_id=first.task.id))
        await world.done(asked.app)
        assert (world.engine.kills("web"), world.lowest["web"]) == ([first], 2)

        force = api.Force(reason="it leaks secrets")
        asked = await world.bounce.ReplaceTask(
            api.ReplaceTaskRequest(task_id=second.task.id, force=force)
        )
        await world.done(asked.app)
        assert world.lowest["web"] == 1
        [event] = await world.events("sla", "sla.forced")
        assert "forced out by tester: it leaks secrets" in event.message


@pytest.mark.parametrize(
    "fields",
    [
        {"bounce": {"max_surge": 2}},
        {"bounce": {"max_surge": 0}, "sla": {"count": 3}},
        {"bounce": {"method": "downthenup"}},
        {"constraints": [["hostname", "UNIQUE"]], "sla": {"count": 4}},
    ],
)
async def test_a_plan_foretells_the_bounce_and_changes_nothing(fields):
    settings = {"instances": 5, "drain": {"delay": "3s"}, **fields}
    async with World(hosts=5) as world:
        await world.deploy(**settings)
        stored = {name: dict(database.rows) for name, database in world.databases.items()}
        plan = await world.bounce.PlanApp(api.PlanAppRequest(spec=app_spec(build="2", **settings)))
        assert {name: database.rows for name, database in world.databases.items()} == stored
        assert [(d.field, d.before, d.after) for d in plan.differences] == [
            ("env.BUILD", "<redacted>", "<redacted>")
        ]

        began = world.now()
        app = await world.done(await world.apply(build="2", **settings))
        steps = plan.forecast.steps
        assert (plan.forecast.finishes, plan.to_version, len(steps)) == (True, app.version, 10)
        assert {s.task_id for s in steps if s.task_id} == {
            p.task.id for p in world.engine.kills("web")
        }
        assert min(step.available for step in steps) == world.lowest["web"]
        assert plan.forecast.estimate.ToNanoseconds() == pytest.approx(world.now() - began, rel=0.2)


async def test_a_plan_that_cannot_finish_says_why():
    async with World() as world:
        spec = app_spec(instances=4, constraints=[["hostname", "UNIQUE"]])
        forecast = (await world.bounce.PlanApp(api.PlanAppRequest(spec=spec))).forecast
        assert (forecast.finishes, len(forecast.steps)) == (False, 3)
        assert "[hostname UNIQUE] refused 3 hosts" in forecast.blockers[0].message


async def test_a_restart_does_not_hide_a_version_from_rollback_or_from_its_guard():
    async with World() as world:
        await world.deploy()
        await world.deploy(build="2")
        await world.done((await world.bounce.RestartApp(api.RestartAppRequest(name="web"))).app)
        await world.done(await roll_back(world))
        assert world.builds() == ["1"]
        assert (await failure(world.apply(build="2"))).reason == "ROLLED_BACK_VERSION"


@pytest.mark.parametrize("action", ["pause", "abort"])
async def test_new_tasks_that_hang_in_a_held_rollout_give_way_to_repairs(action):
    async with World() as world:
        await world.deploy(instances=4)
        await world.apply(build="2", instances=4, env={"FAULT": "never_healthy"})
        await asyncio.sleep(5)
        await world.steer(action)
        for process in world.engine.serving("web")[:3]:
            world.engine.crash(process)
        await world.until(lambda: len(world.engine.serving("web")) == 4, within=10)


@pytest.mark.parametrize("fields", [{"instances": 0}, {"bounce": {"method": "down"}}])
async def test_a_version_that_never_ran_is_not_the_last_good_one(fields):
    async with World() as world:
        first = await world.deploy()
        app = await world.done(await world.apply(build="2", **fields))
        assert (app.rollout.state, app.stable_version) == (
            Rollout.STATE_ROLLED_FORWARD,
            first.version,
        )

        app = await world.done(await world.apply(build="2", instances=1))
        assert app.stable_version == app.version


async def test_a_replacement_with_no_room_is_not_done():
    async with World(hosts=1) as world:
        await world.deploy(constraints=[["hostname", "UNIQUE"]])
        request = api.ReplaceTaskRequest(task_id=world.engine.live()[0].task.id)
        with pytest.raises(NotDoneError, match="no legal step"):
            await world.done((await world.bounce.ReplaceTask(request)).app)


async def test_an_app_waits_for_what_it_depends_on_and_stays_put_if_that_is_rolled_back():
    needs = {"dependencies": ["store"]}
    async with World() as world:
        with pytest.raises(NotDoneError, match="depends on store, which does not exist"):
            await world.done(asked := await world.apply(**needs))
        await world.apply("store.db", env={"START": 20})
        await asyncio.sleep(19)
        assert not world.engine.launches("web")
        await world.done(asked, within=3)
        assert "circle" in (await failure(world.apply("store.db", dependencies=["web"]))).message

        await world.apply("store.db", "2", env={"FAULT": "crash"})
        with pytest.raises(NotDoneError, match=r"depends on store\.db, which was rolled back"):
            await world.done(await world.apply(build="2", **needs))
        assert world.builds() == ["1"]


async def test_a_great_deal_of_work_is_done_in_several_passes(monkeypatch):
    monkeypatch.setattr("changeover.bounce.reconcile.loop._TASKS_PER_PASS", 10)
    async with World(hosts=4) as world:
        apps = await asyncio.gather(*(world.apply(f"app{n}", instances=4) for n in range(7)))
        for app in apps:
            await world.done(app, within=2)
        assert world.network.calls.count("PlaceTasks") == 4
