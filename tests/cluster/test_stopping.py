"""How local tasks are stopped, and that nothing which they started outlives them."""

import asyncio
import json
import os
import signal

import psutil
import pytest

from changeover import api
from changeover.cluster.drivers.local.process import TaskProcess
from tests.cluster.local import is_running, kill, local, log, once, pid_in, start
from tests.offers.scheduler import group, place

pytestmark = pytest.mark.real_time

Task = api.Task
SLEEP = "exec sleep 600"
IDLE = "while :; do sleep 0.02 & wait; done"
STUBBORN = "sh -c 'trap \"\" TERM; echo $$ > child; cd /; exec sleep 600'"
ESCAPES = {
    "a group of its own": f"bash -c 'set -m; \"$@\" & wait' - {STUBBORN} &",
    "a bare daemon": f"(env -i setsid {STUBBORN} > /dev/null 2>&1 &);",
}


@pytest.mark.parametrize("escape", ESCAPES)
@pytest.mark.parametrize("end", ["killed", "exits", "shim killed"])
async def test_a_process_that_leaves_the_group_ends_with_its_task(escape, end):
    async with local() as world:
        command = f"echo $$ > main; {ESCAPES[escape]} {SLEEP}"
        folder = await start(world, command, kill_grace="50ms")
        main, child = [await pid_in(world, folder / "work" / name) for name in ("main", "child")]
        assert os.getpgid(child) != os.getpgid(main)
        await world.until((folder / "started.json").exists)
        if end == "killed":
            await kill(world)
        else:
            os.kill(main if end == "exits" else psutil.Process(main).ppid(), signal.SIGKILL)
        await once(world, state=Task.STATE_ENDED)
        assert not is_running(main)
        assert not is_running(child)


async def test_a_daemon_is_asked_to_stop_before_it_is_killed():
    async with local() as world:
        daemon = f"trap 'echo flushed; exit' TERM; echo > up; {IDLE}"
        folder = await start(world, f'(setsid sh -c "{daemon}" &); {SLEEP}', kill_grace="10m")
        await world.until((folder / "work/up").exists)
        await kill(world)
        await once(world, state=Task.STATE_ENDED)
        assert b"flushed" in (await log(world)).data


@pytest.mark.parametrize("then", ["true", SLEEP])
async def test_what_a_check_command_starts_ends_with_that_run(then):
    command = f"[ -e child ] || {{ {ESCAPES['a bare daemon']} }}; "
    command += f"until [ -s child ]; do sleep 0.01; done; {then}"
    async with local() as world:
        check = {"command": command, "interval": "20ms", "timeout": "500ms"}
        folder = await start(world, SLEEP, health_check=check)
        child = await pid_in(world, folder / "work/child")
        await world.until(lambda: not is_running(child))
        assert TaskProcess(folder).is_alive()


async def test_a_check_command_ends_with_its_task_though_the_service_is_down():
    async with local() as world:
        check = {"command": f"{ESCAPES['a bare daemon']} {SLEEP}", "timeout": "10m"}
        folder = await start(world, SLEEP, health_check=check)
        child = await pid_in(world, folder / "work/child")
        await world.kill("cluster")
        TaskProcess(folder).ask_to_stop()
        await world.until(lambda: not is_running(child))


async def test_a_task_that_an_earlier_shim_left_unmarked_is_found_by_its_variable():
    name = f"unmarked-{os.getpid()}"
    async with local() as world:
        folder = await start(world, SLEEP, name=name)
        await once(world, name, state=Task.STATE_RUNNING)
        started = json.loads((folder / "started.json").read_text())
        (folder / "started.json").write_text(json.dumps({"group": started["group"]}))
        escaped, stranger = [
            await asyncio.create_subprocess_exec("sleep", "600", env={"CHANGEOVER_TASK_ID": each})
            for each in (name, f"{name}x")
        ]
        await kill(world, name)
        await once(world, name, end_reason=Task.END_REASON_KILLED)
        assert (is_running(escaped.pid), is_running(stranger.pid)) == (False, True)
        stranger.kill()
        await asyncio.gather(escaped.wait(), stranger.wait())


async def test_the_kill_signal_is_sent_instead_of_sigterm():
    async with local() as world:
        command = f"trap 'exit 7' QUIT; trap 'exit 8' TERM; echo > up; {IDLE}"
        folder = await start(world, command, kill_signal="quit", kill_grace="10m")
        await world.until((folder / "work/up").exists)
        await kill(world)
        assert (await once(world, state=Task.STATE_ENDED)).message == "exited with status 7"


@pytest.mark.parametrize("command", ["exec sh worker", "sh worker; echo never"])
async def test_a_worker_that_is_stopped_alone_finishes_its_job(command, tmp_path):
    (tmp_path / "worker").write_text(
        "sh -c 'echo > up; until [ -e go ]; do sleep 0.01; done; echo job done' &\n"
        "trap 'echo > asked' TERM; echo > trapped; wait; wait; echo worker done\n"
    )
    async with local() as world:
        await start(
            world, command, kill_main_only=True, kill_grace="10m", working_dir=str(tmp_path)
        )
        await world.until(lambda: (tmp_path / "up").exists() and (tmp_path / "trapped").exists())
        await kill(world)
        await world.until((tmp_path / "asked").exists)
        (tmp_path / "go").touch()
        await once(world, state=Task.STATE_ENDED)
        assert (await log(world)).data == b"job done\nworker done\n"


async def test_a_task_and_its_check_start_in_the_working_dir():
    async with local() as world:
        folder = await start(
            world,
            f'echo "$CHANGEOVER_TASK_DIR" > here; {SLEEP}',
            working_dir="data/a b",
            volumes=[{"path": "data", "size": "1MiB"}],
            health_check={"command": "test -s here"},
        )
        await once(world, health=Task.HEALTH_HEALTHY)
        [written] = world.home.path.glob("clusters/local/volumes/*/data/a b/here")
        assert written.read_text() == f"{folder / 'work'}\n"

        await start(world, SLEEP, name="lost", app="other", working_dir="/no/such/place")
        task = await once(world, "lost", end_reason=Task.END_REASON_EXITED)
        assert "its working_dir /no/such/place is not a directory" in task.message


async def test_a_kill_reaches_tasks_that_still_wait_their_turn_to_start():
    names = [f"t{number}" for number in range(16)]
    async with local() as world:
        await place(world, group(*names, command=SLEEP))
        orders = [api.TaskOrder(task_id=name, action="ACTION_KILL") for name in names]
        await world.cluster.OrderTasks(api.OrderTasksRequest(orders=orders))
        for name in names:
            task = await once(world, name, state=Task.STATE_ENDED)
            assert task.end_reason == Task.END_REASON_KILLED
            assert not TaskProcess(world.home.path / "clusters/local/tasks" / name).is_alive()


async def test_tasks_end_even_if_their_checks_end_at_the_same_moment():
    names = [f"t{number}" for number in range(16)]
    async with local() as world:
        check = {"command": SLEEP, "interval": "10ms", "timeout": "10ms"}
        await place(world, group(*names, command=SLEEP, health_check=check))
        for name in names:
            await once(world, name, state=Task.STATE_RUNNING)
        for name in names:
            await kill(world, name)
        for name in names:
            await once(world, name, state=Task.STATE_ENDED)
