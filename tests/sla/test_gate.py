import asyncio

import pytest

from changeover import api
from changeover.client import Code
from changeover.specs.units import MINUTE, SECOND, duration
from tests.simulation.network import DELIVER_LATE
from tests.simulation.world import failure
from tests.sla.scheduler import scheduler

Blocker, Permit = api.Blocker, api.Permit


async def test_a_hundred_racing_callers_get_exactly_the_budget():
    async with scheduler() as s:
        ids = await s.run("web", 100, count=97)
        verdicts = await asyncio.gather(*(s.acquire(i, holder=f"caller-{i}") for i in ids))
        assert sum(verdict.allowed for [verdict] in verdicts) == 3
        assert len(await s.permits()) == 3


async def test_a_refusal_gives_the_numbers_and_the_holders_and_a_release_returns_the_budget():
    async with scheduler() as s:
        await s.run("web", 3, count=2)
        granted, refused = await s.acquire("web.0", "web.1", cause=api.CAUSE_DRAIN)
        assert (granted.allowed, refused.allowed) == (True, False)
        assert (refused.blocker.available, refused.blocker.required) == (2, 2)
        assert "permits are held on web.0 by theirs for a drain" in refused.blocker.message
        assert (await s.acquire("web.0"))[0].allowed
        assert (await s.acquire("web.0", holder="rival"))[0].blocker.kind == Blocker.KIND_HELD

        await s.world.restart("sla")
        assert not (await s.acquire("web.1"))[0].allowed
        await s.release("web.0")
        assert (await s.acquire("web.1"))[0].allowed
        assert not s.killed("web")


async def test_a_check_counts_earlier_tasks_of_its_batch_and_spends_nothing():
    async with scheduler() as s:
        ids = await s.run("web", 100, percentage=57)
        for _ in range(2):
            response = await s.sla.CheckRemovals(api.CheckRemovalsRequest(task_ids=[*ids, "nope"]))
            assert [verdict.allowed for verdict in response.verdicts] == [True] * 43 + [False] * 58
        assert not await s.permits()


async def test_the_floor_is_taken_on_the_configured_size_not_on_what_is_left():
    async with scheduler() as s:
        await s.run("web", 10, percentage=80)
        for process in s.engine.live()[-2:]:
            s.engine.crash(process)
        await s.available("web", 8)
        assert not (await s.acquire("web.0"))[0].allowed


async def test_nothing_is_granted_on_old_news_while_the_engine_cannot_be_heard():
    async with scheduler() as s:
        await s.run("web", 4, count=2)
        s.world.databases["cluster"].is_full = True
        for process in s.engine.live()[-2:]:  # The second waits behind the first one's report.
            s.engine.set_health(process, api.Task.HEALTH_FAILING)
            await asyncio.sleep(1)
        assert not (await s.acquire("web.0"))[0].allowed

        s.world.databases["cluster"].is_full = False
        await s.available("web", 2)


async def test_an_app_with_no_rule_keeps_everything_and_one_with_no_record_goes_only_by_force():
    async with scheduler() as s:
        await s.run("web", 2)
        s.engine.adopt("stray.0", "stray", "h1")
        await asyncio.sleep(1)
        verdicts = await s.acquire("web.0", "stray.0")
        assert [v.blocker.kind for v in verdicts] == [Blocker.KIND_FLOOR, Blocker.KIND_UNKNOWN]
        assert (await failure(s.kill("web.0", force=api.Force()))).code == Code.INVALID_ARGUMENT

        await s.kill("web.0", "stray.0", force=api.Force(reason="on fire"))
        await s.world.until(lambda: len(s.engine.live()) == 1, within=1)
        assert [e.actor for e in await s.world.events("sla", "sla.forced")] == ["tester", "tester"]


async def test_a_waiting_kill_survives_a_restart_and_goes_the_moment_min_uptime_is_reached():
    async with scheduler() as s:
        await s.run("web", 2, count=2, min_uptime=duration(30 * SECOND))
        for _ in range(2):
            [permit] = await s.kill("web.0")
            assert permit.state == Permit.STATE_WAITING
        await s.world.restart("sla")
        s.engine.adopt("web.2", "web", "h2")
        await asyncio.sleep(29.9)
        assert (await s.permits())["web.0"].blocker.HasField("until_time")
        assert not s.killed("web")
        await asyncio.sleep(0.2)
        assert s.killed("web") == ["web.0"]

        kinds = [event.type for event in await s.world.events("sla")]
        assert kinds == ["sla.checking", "sla.passed"]
        assert s.world.metric("sla", "changeover_sla_kill_successes_total", app="web") == 1
        assert s.world.metric("sla", "changeover_sla_kill_attempts_total", app="web") > 1


async def test_a_pause_holds_only_the_rollouts_kills():
    async with scheduler() as s:
        await s.run("web", 3, count=1)
        await s.register("web", 3, policy=api.SlaPolicy(count=1), paused=True)
        [held] = await s.kill("web.0", cause=api.CAUSE_ROLLOUT)
        await s.kill("web.1", cause=api.CAUSE_DRAIN)
        await asyncio.sleep(600)
        assert (held.blocker.kind, s.killed("web")) == (Blocker.KIND_PAUSED, ["web.1"])

        await s.register("web", 3, policy=api.SlaPolicy(count=1))
        await s.world.until(lambda: s.killed("web") == ["web.0", "web.1"], within=0.1)
        assert len(await s.world.events("sla", "sla.checking")) == 2


async def test_records_are_versioned_and_owned():
    async with scheduler() as s:
        await s.run("web", 2, count=1)
        record = await s.register("web", 2, floor=2)
        assert (await failure(s.kill("web.0", record_version=1))).code == Code.ABORTED
        stale = api.SetAppRecordRequest(record=record, expected_version=1)
        assert (await failure(s.sla.SetAppRecord(stale))).code == Code.ABORTED
        record.owner = "rival"
        taken = await failure(s.sla.SetAppRecord(api.SetAppRecordRequest(record=record)))
        assert taken.reason == "OTHER_OWNER"
        assert (
            "can never hold" in (await failure(s.register("web", 2, policy={"count": 3}))).message
        )


@pytest.mark.parametrize(
    ("health", "is_free"),
    [(api.Task.HEALTH_FAILING, True), (api.Task.HEALTH_SUSPECT, False)],
)
async def test_below_the_floor_only_a_confirmed_failure_goes_free(health, is_free):
    async with scheduler() as s:
        await s.run("web", 2, count=2)
        s.engine.set_health(s.engine.processes["web.0"], health)
        await s.available("web", 1)
        assert (await s.acquire("web.0"))[0].allowed == is_free


async def test_a_release_voids_a_withdrawal_that_arrives_late():
    async with scheduler() as s:
        await s.run("web", 2, count=1)
        s.world.network.fault = lambda method: DELIVER_LATE if method == "OrderTasks" else None
        await failure(s.kill("web.0"))
        await failure(s.release("web.0"))
        assert (await s.acquire("web.1"))[0].blocker.kind == Blocker.KIND_FLOOR

        s.world.network.fault = lambda _: None
        await asyncio.sleep(10)
        assert not any(task.HasField("withdrawal") for task in await s.world.tasks())
        assert not await s.permits()


async def test_a_kill_cannot_be_taken_back_but_a_withdrawal_can():
    async with scheduler() as s:
        await s.run("web", 3, count=1)
        await s.register("web", 3, policy={"count": 1}, drain_delay=duration(MINUTE))
        s.engine.processes["web.0"].env["STOP"] = 600
        await s.kill("web.0")
        await asyncio.sleep(61)
        await s.kill("web.1")
        response = await s.release("web.0", "web.1")
        assert (response.killing_task_ids, response.released_task_ids) == (["web.0"], ["web.1"])
        await asyncio.sleep(120)
        assert s.killed("web") == ["web.0"]
        await s.available("web", 2)


async def test_an_abandoned_permit_is_reported_and_still_counts():
    async with scheduler() as s:
        await s.run("web", 2, count=1)
        await s.acquire("web.0")
        await asyncio.sleep(3600)
        assert (await s.permits())["web.0"].abandoned
        assert len(await s.world.events("sla", "sla.abandoned")) == 1
        assert not (await s.acquire("web.1"))[0].allowed


async def test_a_freeze_holds_even_a_withdrawn_task_but_not_a_failed_one():
    async with scheduler() as s:
        await s.run("web", 3, count=0)
        await s.register("web", 3, policy={"count": 0}, drain_delay=duration(10 * SECOND))
        await s.kill("web.0")
        await s.sla.SetFreeze(api.SetFreezeRequest(frozen=True))
        await s.world.restart("sla")
        s.engine.set_health(s.engine.processes["web.2"], api.Task.HEALTH_FAILING)
        await s.kill("web.1", "web.2", cause=api.CAUSE_HEALTH)
        await asyncio.sleep(600)
        assert s.killed("web") == ["web.2"]

        await s.sla.SetFreeze(api.SetFreezeRequest(frozen=False))
        await s.world.until(lambda: len(s.killed("web")) == 3, within=11)


async def test_nothing_is_granted_without_a_view_of_the_cluster():
    async with scheduler() as s:
        await s.run("web", 3, count=1)
        await s.world.kill("engine")
        await asyncio.sleep(1)
        assert (await s.acquire("web.0"))[0].blocker.kind == Blocker.KIND_DISCONNECTED
        await s.world.kill("cluster")
        await asyncio.sleep(1)
        assert (await failure(s.acquire("web.0"))).code == Code.UNAVAILABLE


async def test_a_kill_waiting_on_a_shared_budget_goes_when_the_other_app_recovers():
    async with scheduler() as s:
        await s.run("a", 2, count=0)
        await s.run("b", 2, count=0)
        budget = api.Budget(name="joint", apps=["a", "b"], max_unavailable=1)
        await s.sla.SetBudget(api.SetBudgetRequest(budget=budget))
        _, waiting = await s.kill("a.0", "b.0")
        assert waiting.blocker.budget == "joint"
        assert "allows 1 unavailable, and 1 of a already is" in waiting.blocker.message
        await asyncio.sleep(10)
        s.engine.adopt("a.2", "a", "h1")
        await s.world.until(lambda: s.killed("b"), within=0.1)


async def test_a_zone_stays_shut_while_tasks_are_down_in_another_for_any_reason():
    async with scheduler({"a1": {"zone": "a"}, "b1": {"zone": "b"}}) as s:
        await s.run("web", 6, hosts=("a1", "b1"), one_at_a_time="zone")
        s.engine.set_health(s.engine.processes["web.1"], api.Task.HEALTH_SUSPECT)
        await s.available("web", 5)
        assert [v.allowed for v in await s.acquire("web.0", "web.3")] == [False, True]

        s.engine.set_health(s.engine.processes["web.1"], api.Task.HEALTH_HEALTHY)
        s.engine.crash(s.engine.processes["web.3"])
        await s.world.restart("sla")
        assert not (await s.acquire("web.0"))[0].allowed
        s.engine.adopt("web.6", "web", "b1")
        await s.available("web", 6)
        assert (await s.acquire("web.0"))[0].allowed


@pytest.mark.parametrize("rule", ["zone", "budget"])
@pytest.mark.parametrize("doubt", ["suspect", "unknown", "warming"])
async def test_a_task_that_may_be_serving_is_covered_by_zones_and_budgets(rule, doubt):
    async with scheduler({"a1": {"zone": "a"}, "b1": {"zone": "b"}}) as s:
        policy = {"one_at_a_time": "zone"} if rule == "zone" else {"count": 0}
        await s.run("web", 2, hosts=("a1", "b1"), **policy)
        if rule == "budget":
            budget = api.Budget(name="joint", apps=["web"], max_unavailable=1)
            await s.sla.SetBudget(api.SetBudgetRequest(budget=budget))
        await s.kill("web.0", "web.1")
        survivor = s.engine.processes["web.1"]
        if doubt == "warming":
            await s.register("web", 2, policy={**policy, "min_uptime": duration(60 * MINUTE)})
        elif doubt == "suspect":
            s.engine.set_health(survivor, api.Task.HEALTH_SUSPECT)
        else:
            survivor.health = api.Task.HEALTH_UNKNOWN  # As until its first probe after a restart.
            await s.world.restart("cluster")
        await s.available("web", 0)
        await asyncio.sleep(120)
        assert s.killed("web") == ["web.0"]


async def test_hosts_without_the_attribute_are_not_one_big_zone():
    async with scheduler() as s:
        await s.run("web", 2, hosts=("h1", "h2"), one_at_a_time="zone")
        assert [verdict.allowed for verdict in await s.acquire("web.0", "web.1")] == [True, False]


async def test_a_withdrawn_task_is_killed_once_the_record_that_held_it_is_deleted():
    async with scheduler() as them:
        first, _ = await them.run("db", 2, count=1)
        await them.register("db", 2, floor=1, awaits_drained=True)
        await them.kill(first)
        await asyncio.sleep(5)
        assert not them.killed("db")
        await them.sla.DeleteAppRecord(api.DeleteAppRecordRequest(app="db", owner="theirs"))
        await them.world.until(lambda: them.killed("db"), within=1)


async def test_a_kill_whose_wake_up_is_lost_still_goes_ahead(monkeypatch):
    monkeypatch.setattr("changeover.sla.gate.Gate.record_changed", lambda *_: None)
    async with scheduler() as them:
        first, second = await them.run("db", 2, count=1)
        await them.register("db", 2, floor=1, awaits_drained=True)
        await them.kill(first, second)
        await asyncio.sleep(5)
        await them.register("db", 2, floor=0)
        await them.world.until(lambda: them.killed("db") == [first, second], within=65)


async def test_a_withdrawn_task_that_was_thought_gone_can_still_be_put_back_in_service():
    async with scheduler() as s:
        await s.run("web", 3, count=2)
        await s.register("web", 3, policy={"count": 2}, drain_delay={"seconds": 3600})
        [permit] = await s.kill("web.0")
        assert permit.state == Permit.STATE_WITHDRAWN
        [process] = [each for each in s.engine.live("web") if each.task.id == "web.0"]
        s.engine.change(process, api.Task.STATE_ENDED, end_reason=api.Task.END_REASON_GONE)
        await asyncio.sleep(1)
        s.engine.adopt("web.0", "web", "h1")
        await asyncio.sleep(1)
        assert not await s.permits()
        await s.available("web", 2)

        anothers = api.ReleasePermitsRequest(task_ids=["web.0"], holder="rival")
        assert not (await s.sla.ReleasePermits(anothers)).released_task_ids
        assert (await s.release("web.0", "web.1")).released_task_ids == ["web.0"]
        await s.available("web", 3)
        assert not await s.permits()
