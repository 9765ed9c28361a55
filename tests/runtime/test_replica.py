"""A replica's own part in a call, with a real store beneath it."""

import asyncio

import pytest

from changeover.cluster.service import DEFINITION
from changeover.runtime.config.home import Home, read_token
from changeover.runtime.config.loading import complete_config, read_config
from changeover.runtime.serving import replica
from changeover.runtime.storage.backends import backend_of
from changeover.runtime.wire import bearer
from changeover.specs.units import MILLISECOND
from changeover.specs.validation import Problems
from tests.simulation.world import failure


@pytest.mark.real_time
async def test_a_watch_whose_caller_stops_reading_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(replica, "MAX_LAG", MILLISECOND)
    (tmp_path / "config.yaml").write_text("clusters: [{driver: sim}]")
    home, config, serving = Home(tmp_path), read_config(tmp_path / "config.yaml"), asyncio.Event()
    complete_config(config, Problems())

    async def set_serving(_):
        serving.set()

    async def never_take(_):
        await asyncio.Event().wait()

    backend = backend_of("cluster", config, home)
    leader = replica.Replica(DEFINITION, "here:1", config, home, backend, set_serving)
    running = asyncio.create_task(leader.run())
    async with asyncio.timeout(60):
        await serving.wait()
        path, token = "/changeover.v1.ClusterService/WatchCluster", read_token(home.token_file)
        error = await failure(leader.stream(path, b"", [bearer(token)], never_take))
    running.cancel()
    await asyncio.wait([running])
    backend.close()
    assert error.reason == "SLOW_WATCHER"
