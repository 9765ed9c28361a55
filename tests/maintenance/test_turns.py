"""Drains that take turns under `max_parallel`."""

from collections import Counter

from changeover import api
from changeover.bounce.maintenance.drains import Drains
from tests.simulation.world import World


async def test_a_host_is_not_looked_at_again_for_each_turn_before_its_own(monkeypatch):
    looks, publish = Counter(), Drains.publish

    def counting(drains, drain, blockers):
        looks[drain.host] += 1
        publish(drains, drain, blockers)

    monkeypatch.setattr(Drains, "publish", counting)
    async with World(hosts=60) as world:
        await world.drain(*world.engine.hosts, max_parallel=2)
        await world.drained("h59", "h60")
    assert max(looks.values()) <= 12


async def test_the_whole_queue_is_stuck_while_the_host_ahead_is_and_no_longer():
    async with World(hosts=4) as world:
        await world.deploy(constraints=[["hostname", "IS", "h1"]])
        await world.drain("h1", "h2", "h3", "h4", max_parallel=1)
        await world.says("h2", "it is the turn of h1")
        await world.says("h4", "it is the turn of hosts that are blocked")
        assert (await world.drain_of("h4")).blockers[0].stuck

        await world.restart("bounce")
        await world.says("h4", "it is the turn of hosts that are blocked")
        await world.bounce.UndrainHosts(api.UndrainHostsRequest(hosts=["h1"]))
        await world.drained("h2", "h3", "h4", within=5)
