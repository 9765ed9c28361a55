"""What an unready task means to the planner and the gate, and which clusters take what."""

import asyncio

import pytest

from changeover import api
from changeover.specs.clusters import all_task_options, misfits
from changeover.specs.redaction import redacted
from changeover.yamlfiles.documents import FileError
from tests.simulation.world import World, app_spec, failure

READY = {"readiness_checks": [{"http": "/ready"}]}


async def report(world, **fields):
    await world.cluster.ReportEngine(api.ReportEngineRequest(cluster="main", report=fields))


async def make_unready(world, processes):
    """An engine need only add the flag to what it would have said."""
    said = {"state": "STATE_RUNNING", "health": "HEALTH_HEALTHY", "unready": True}
    await report(world, tasks=[{"task_id": each.task.id, **said} for each in processes])


async def test_an_unready_task_is_not_available_and_not_replaced_and_holds_up_the_others():
    async with World() as world:
        await report(world, features=all_task_options())
        await world.deploy(instances=3, sla={"count": 2}, **READY)
        unready, other, _ = world.engine.live()
        await make_unready(world, [unready])
        await asyncio.sleep(3600)

        assert (await world.app()).status.available == 2
        assert (len(world.engine.launches("web")), len(world.engine.kills("web"))) == (3, 0)
        watch = world.cluster.WatchEndpoints(api.WatchEndpointsRequest(app="web"))
        assert unready.task.id not in str(await anext(watch))
        await watch.aclose()
        asked = api.CheckRemovalsRequest(task_ids=[other.task.id], cause=api.CAUSE_DRAIN)
        assert "must keep 2" in str(await world.sla.CheckRemovals(asked))

        world.engine.set_health(unready, api.Task.HEALTH_HEALTHY)
        await world.steady()


@pytest.mark.parametrize("fields", [{}, {"bounce": {"max_surge": 1}}])
async def test_a_fix_rolls_out_over_tasks_that_are_all_unready(fields):
    async with World() as world:
        await report(world, features=all_task_options())
        await world.deploy(instances=3, **READY, **fields)
        await make_unready(world, world.engine.live())
        await world.deploy(build="2", instances=3, **READY, **fields)
        assert world.builds() == ["2"] * 3


async def test_a_bad_version_costs_no_unready_task_that_might_yet_recover():
    async with World() as world:
        await report(world, features=all_task_options())
        await world.deploy(instances=3, **READY)
        old = world.engine.live()
        await make_unready(world, old)
        await world.apply(build="2", instances=3, env={"FAULT": "never_healthy"}, **READY)
        await asyncio.sleep(3600)
        assert all(process.is_live for process in old)


async def test_an_engine_that_has_not_declared_a_feature_is_not_given_the_app():
    async with World() as world:
        refusal = await failure(world.apply(kill_signal="QUIT"))
        assert "kill_signal: cluster main cannot honour it" in refusal.message
        await world.deploy(kill_signal="TERM", health_check=None, health_checks=[{"http": "/"}])


@pytest.mark.parametrize(
    ("driver", "fields", "refused"),
    [
        (
            "local",
            {"health_checks": [{"command": "a"}, {"command": "b"}], "kill_signal": "INT"},
            [],
        ),
        ("mesos", {"health_checks": [{"command": "a"}] * 2}, ["health_checks[1].command"]),
        (
            "mesos",
            {"kill_signal": "INT", "kill_main_only": True},
            ["kill_signal", "kill_main_only"],
        ),
        ("mesos", {"kill_signal": "INT", "image": "i", "working_dir": "a"}, ["working_dir"]),
        (
            "kubernetes",
            {"readiness_checks": [{"command": "a"}] * 2},
            ["readiness_checks[1].command"],
        ),
        (
            "kubernetes",
            {"kill_signal": "INT", "pod_template": {"spec": {"shareProcessNamespace": True}}},
            ["kill_signal"],
        ),
    ],
)
def test_what_each_driver_refuses(driver, fields, refused):
    cluster = api.Cluster(driver=driver, runs_images=True, features=all_task_options())
    cluster.features.pods = driver == "kubernetes"
    assert [
        each.field for each in misfits(app_spec(health_check=None, **fields).task, cluster)
    ] == refused


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kill_signal": "SIGSTOP"}, "kill_signal: must be one of SIGTERM"),
        ({"working_dir": "a/../.."}, "working_dir: must be an absolute path, or"),
        ({"health_check": {"tcp": True}, "health_checks": [{"tcp": True}]}, "cannot be set with"),
        ({"health_checks": [{"tcp": True}] * 9}, "must be at most 8"),
        ({"readiness_checks": [{"tcp": True, "max_failures": 0}]}, "must be at least 1"),
        ({"health_check": {"tcp": True, "statuses": [200]}}, "only for http and https"),
        ({"health_check": {"http": "/", "statuses": [20]}}, "between 200 and 599"),
        ({"health_check": {"http": "/", "headers": {"A": "b\r\nC: d"}}}, "one line of ASCII"),
        ({"health_check": {"http": "/", "headers": {"Host": "a", "host": "b"}}}, "given twice"),
        ({"health_check": {"tcp": True, "grpc_service": "a"}}, "needs `grpc: true`"),
    ],
)
def test_settings_that_make_no_sense(fields, message):
    with pytest.raises(FileError, match=message):
        app_spec(**{"health_check": None, **fields})


def test_a_checks_headers_are_secret():
    spec = app_spec(readiness_checks=[{"http": "/", "headers": {"Authorization": "sesame"}}])
    assert "sesame" not in str(redacted(spec))
