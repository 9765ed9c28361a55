"""Against a real HTTP server. Only an explicit yes kills."""

import pytest

from changeover import api
from changeover.specs.units import MILLISECOND, MINUTE, duration, timestamp
from tests.sla.coordinator import Coordinator
from tests.sla.scheduler import scheduler

pytestmark = pytest.mark.real_time


def asking(coordinator, **fields):
    return api.Coordinator(url=coordinator.url, **fields)


async def told(s, task_id, text):
    async def is_told():
        return text in (await s.permits())[task_id].blocker.message

    await s.world.until(is_told)


def outcomes(s, outcome):
    return s.world.metric(
        "sla", "changeover_sla_coordinator_outcomes_total", app="db", outcome=outcome
    )


async def test_a_yes_kills_and_the_question_is_in_auroras_form():
    async with scheduler() as s, Coordinator() as coordinator:
        settings = asking(coordinator, role="www", environment="devel")
        settings.url += "?key=a%26b"
        await s.run("db", 1, coordinator=settings)
        await s.kill(
            "db.0", cause=api.CAUSE_DRAIN, force_time=timestamp(s.world.now() + 10 * MINUTE)
        )
        await s.world.until(lambda: s.killed("db"))

        [(query, body)] = coordinator.questions
        assert query == {"key": "a&b", "task": "main/www/devel/db/0"}
        assert body["task"] == query["task"]
        assert 0 < int(body["forceMaintenanceCountdownMs"]) <= 600_000
        assigned = body["taskConfig"]["assignedTask"]
        assert (assigned["taskId"], assigned["slaveHost"], assigned["instanceId"]) == (
            "db.0",
            "h1",
            0,
        )
        assert assigned["task"]["job"] == {"role": "www", "environment": "devel", "name": "db"}
        assert outcomes(s, "success") == 1


@pytest.mark.parametrize(
    ("answer", "reason", "outcome"),
    [
        ("no", "said no", "success"),
        ("silent", "did not answer within", "error"),
        ("created", "HTTP status 201", "user_error"),
        ("broken", "HTTP status 500", "user_error"),
        *[
            (answer, "true or false under 'drain'", "malformed")
            for answer in ("quoted", "numeric", "another key", "a list", "not json")
        ],
    ],
)
async def test_anything_else_keeps_the_task(answer, reason, outcome):
    timeout = duration(100 * MILLISECOND if answer == "silent" else MINUTE)
    async with scheduler() as s, Coordinator(answer) as coordinator:
        await s.run("db", 1, coordinator=asking(coordinator, timeout=timeout))
        await s.kill("db.0")
        await told(s, "db.0", reason)

        permit = (await s.permits())["db.0"]
        assert (permit.state, s.killed("db"), outcomes(s, outcome)) == (permit.STATE_WAITING, [], 1)
        assert 0 < permit.blocker.until_time.ToNanoseconds() - s.world.now() <= 2 * MINUTE


async def test_a_coordinator_that_is_down_keeps_the_task():
    async with Coordinator() as coordinator:
        pass
    async with scheduler() as s:
        await s.run("db", 1, coordinator=asking(coordinator))
        [verdict] = await s.acquire("db.0")
        assert "could not be reached" in verdict.blocker.message
        assert not await s.permits()


async def test_the_status_key_can_be_chosen():
    async with scheduler() as s, Coordinator("another key") as coordinator:
        await s.run("db", 1, coordinator=asking(coordinator, status_key="safe"))
        assert (await s.acquire("db.0"))[0].allowed


async def test_one_question_is_outstanding_and_a_yes_is_checked_again():
    async with scheduler() as s, Coordinator() as coordinator:
        await s.run("db", 3, count=2, coordinator=asking(coordinator))
        coordinator.may_answer.clear()
        await s.kill("db.0", "db.1")
        await told(s, "db.1", "is busy with db.0")
        await s.world.until(lambda: coordinator.questions)
        s.engine.crash(s.engine.processes["db.2"])
        await s.available("db", 2)

        coordinator.may_answer.set()
        await s.world.until(lambda: outcomes(s, "success"))
        await told(s, "db.0", "2 available and must keep 2")
        assert (len(coordinator.questions), s.killed("db")) == (1, [])


async def test_a_no_is_asked_again_as_soon_as_availability_changes():
    async with scheduler() as s, Coordinator("no") as coordinator:
        await s.run("db", 1, coordinator=asking(coordinator, retry_after=duration(5 * MINUTE)))
        await s.kill("db.0")
        await told(s, "db.0", "said no")
        coordinator.answer = "yes"
        s.engine.adopt("db.1", "db", "h2")
        await s.world.until(lambda: s.killed("db"))


async def test_it_is_asked_about_a_failing_task_but_not_about_a_forced_one():
    async with scheduler() as s, Coordinator("no") as coordinator:
        await s.run("db", 1, coordinator=asking(coordinator))
        s.engine.set_health(s.engine.processes["db.0"], api.Task.HEALTH_FAILING)
        await s.available("db", 0)
        await s.kill("db.0", cause=api.CAUSE_HEALTH)
        await told(s, "db.0", "said no")

        await s.kill("db.0", force=api.Force(reason="it is corrupt"))
        await s.world.until(lambda: s.killed("db"))
        assert len(coordinator.questions) == 1


async def test_nothing_is_tried_while_a_second_question_waits_for_its_answer():
    async with scheduler() as s, Coordinator("no") as coordinator:
        await s.run(
            "db", 1, coordinator=asking(coordinator, retry_after=duration(10 * MILLISECOND))
        )
        await s.kill("db.0")
        await told(s, "db.0", "said no")
        coordinator.may_answer.clear()
        await s.world.until(lambda: len(coordinator.questions) > outcomes(s, "success"))

        attempts = s.world.metric("sla", "changeover_sla_kill_attempts_total", app="db")
        for _ in range(20):
            await s.permits()
        assert s.world.metric("sla", "changeover_sla_kill_attempts_total", app="db") == attempts


async def test_permits_too_wait_until_the_task_that_was_last_approved_has_ended():
    async with scheduler() as s, Coordinator() as coordinator:
        await s.run("db", 2, coordinator=asking(coordinator))
        first, second = await s.acquire("db.0", "db.1")
        assert (first.allowed, second.allowed) == (True, False)
        assert "is busy with db.0" in second.blocker.message
        [waiting] = await s.kill("db.1")
        assert "is busy with db.0" in waiting.blocker.message
        assert len(coordinator.questions) == 1

        s.engine.crash(s.engine.processes["db.0"])
        await s.world.until(lambda: s.killed("db") == ["db.1"])
