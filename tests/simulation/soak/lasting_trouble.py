"""Trouble that lasts for minutes, while the checker listens for the alert."""

import asyncio

_MINUTES = 2
_LOOK_EVERY = 4


async def have_a_bad_day(world, checker, random):
    trouble = random.choice([_crash_slowly, _lose_most_hosts, _detach_the_engine])
    checker.note(f"lasting trouble: {trouble.__name__}")
    checker.silence.begin_watch()
    under_way = asyncio.create_task(trouble(world, checker, random))
    while not under_way.done():
        await asyncio.sleep(_LOOK_EVERY)
        is_connected = trouble is not _detach_the_engine
        checker.silence.look(checker.apps_below_their_floor(), is_connected)
    await under_way


async def _crash_slowly(world, checker, random):
    """One slot's tasks each come up, serve for a while, and fail."""
    serving = [p.task for p in world.engine.live() if p.is_serving and p.task.owner == "bounce"]
    if not serving:
        return
    victim = random.choice(serving)
    for _ in range(_MINUTES * 3):
        for process in world.engine.serving(victim.app):
            if process.task.slot == victim.slot:
                world.engine.crash(process)
        await asyncio.sleep(20)


async def _lose_most_hosts(world, checker, random):
    hosts = [host for host in world.engine.hosts if host.startswith("h")][1:]
    for host in hosts:
        world.engine.set_reachable(host, False)
    await asyncio.sleep(_MINUTES * 60)
    for host in hosts:
        world.engine.set_reachable(host, True)


async def _detach_the_engine(world, checker, random):
    await world.kill("engine")
    await asyncio.sleep(_MINUTES * 30)
    await world.restart("bounce")
    await asyncio.sleep(_MINUTES * 30)
    checker.silence.require_no_flapping("ChangeoverClusterDisconnected")
    world.start("engine")
