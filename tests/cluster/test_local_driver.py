"""Real processes."""

import json
import os
import shutil
import signal
import socket
import subprocess

import psutil
import pytest

from changeover import api
from changeover.cluster.drivers.local.process import TaskProcess, stop_all
from tests.cluster.local import is_running, kill, local, log, once, pid_in, start

pytestmark = pytest.mark.real_time

Task = api.Task


async def test_a_task_gets_its_own_environment_and_none_of_our_secrets(monkeypatch):
    monkeypatch.setenv("CHANGEOVER_TOKEN", "secret")
    async with local() as world:
        await start(world, "env; exit 3", env={"TEXT": "$(echo no) 'é'"}, resources={"ports": 2})
        task = await once(world, state=Task.STATE_ENDED)
        seen = dict(line.split("=", 1) for line in (await log(world)).data.decode().splitlines())

        assert (task.end_reason, task.message) == (Task.END_REASON_EXITED, "exited with status 3")
        assert [int(seen[name]) for name in ("PORT", "PORT0", "PORT1")] == [
            task.ports[0],
            *task.ports,
        ]
        assert (seen["CHANGEOVER_TASK_ID"], seen["CHANGEOVER_HOST"]) == ("t", task.host)
        assert seen["TEXT"] == "$(echo no) 'é'"
        assert "CHANGEOVER_TOKEN" not in seen


async def test_a_group_that_ignores_sigterm_is_killed_even_with_the_service_down():
    async with local() as world:
        child = "trap 'echo > termed' TERM; echo \\$\\$ > child; while :; do sleep 0.05; done"
        folder = await start(world, f'sh -c "{child}" & wait', kill_grace="3s")
        pid = await pid_in(world, folder / "work/child")
        await kill(world)
        await world.until((folder / "work/termed").exists)
        await world.kill("cluster")
        await world.until(lambda: not is_running(pid))

        world.start("cluster")
        assert (await once(world, state=Task.STATE_ENDED)).end_reason == Task.END_REASON_KILLED


async def test_a_task_has_not_ended_while_a_child_is_still_finishing():
    async with local() as world:
        child = "trap 'echo > termed; until [ -e go ]; do sleep 0.01; done; exit' TERM; echo > up"
        folder = await start(world, f'sh -c "sleep 600 & {child}; wait" & wait', kill_grace="10m")
        await world.until((folder / "work/up").exists)
        await kill(world)
        await world.until((folder / "work/termed").exists)
        assert TaskProcess(folder).is_alive()
        (folder / "work/go").touch()
        await once(world, state=Task.STATE_ENDED)


async def test_a_task_whose_shim_is_killed_is_not_left_running_unseen():
    async with local() as world:
        folder = await start(world, "echo $$ > pid; exec sleep 600")
        pid = await pid_in(world, folder / "work/pid")
        await world.until((folder / "started.json").exists)
        os.kill(psutil.Process(pid).ppid(), signal.SIGKILL)
        assert (await once(world, state=Task.STATE_ENDED)).end_reason == Task.END_REASON_GONE
        assert not is_running(pid)


async def test_a_reused_pid_is_not_our_task():
    async with local() as world:
        folder = await start(world, "exec sleep 600")
        await once(world, state=Task.STATE_RUNNING)
        await world.kill("cluster")
        await stop_all(world.home.path / "clusters")
        # As after a power cut: no record of an exit, and the numbers now belong to a stranger.
        with subprocess.Popen(["sleep", "600"], start_new_session=True) as stranger:
            (folder / "exit.json").unlink()
            (folder / "started.json").write_text(json.dumps({"group": stranger.pid}))
            world.start("cluster")
            task = await once(world, state=Task.STATE_ENDED)
            survived = stranger.poll() is None
            stranger.kill()
        assert (task.end_reason, survived) == (Task.END_REASON_GONE, True)


async def test_a_log_is_bounded_and_can_be_followed_by_offset():
    async with local(max_log_size="4KiB") as world:
        folder = await start(world, "seq 100000")
        await once(world, state=Task.STATE_ENDED)
        whole = "".join(f"{number}\n" for number in range(1, 100_001)).encode()

        assert sum(file.stat().st_size for file in folder.glob("log.*")) <= 4096
        assert (await log(world, max_bytes=7)).data == b"100000\n"
        first = await log(world, offset=0, max_bytes=1000)
        rest = await log(world, offset=first.next_offset)
        assert len(first.data + rest.data) >= 2048
        assert whole.endswith(first.data + rest.data)
        assert rest.next_offset == len(whole)


async def test_a_port_that_another_program_holds_is_a_lost_offer():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        async with local(hosts=1, host_capacity={"ports": [taken.getsockname()[1]]}) as world:
            await start(world, "exec sleep 600")
            assert (
                await once(world, state=Task.STATE_ENDED)
            ).end_reason == Task.END_REASON_OFFER_LOST


async def test_a_missing_volume_fails_the_task_rather_than_being_made_again_empty():
    volumes = [{"path": "deep/data", "size": "1MiB"}]
    async with local() as world:
        await start(world, "touch deep/data/file", volumes=volumes)
        assert (await once(world, state=Task.STATE_ENDED)).message == "exited with status 0"
        shutil.rmtree(world.home.path / "clusters/local/volumes")
        await start(world, "touch deep/data/file", name="next", volumes=volumes)
        assert "is missing" in (await once(world, "next", state=Task.STATE_ENDED)).message


async def test_a_host_that_leaves_the_config_keeps_its_tasks_and_takes_no_more():
    async with local(hosts=3) as world:
        await start(world, "exec sleep 600", constraints=[["hostname", "IS", "host-3"]])
        await once(world, state=Task.STATE_RUNNING)
        world.config.clusters[0].hosts = 1
        await world.restart("cluster", down_for=0)
        await once(world, health=Task.HEALTH_HEALTHY)
        hosts = (await world.cluster.ListHosts(api.ListHostsRequest())).hosts
        assert [(usage.host.name, usage.free.cpus) for usage in hosts] == [
            ("host-1", 8),
            ("host-3", 0),
        ]
