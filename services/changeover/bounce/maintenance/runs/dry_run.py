"""Says what a run would do: its own choice of hosts, and a rehearsal of each wave's drain."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence

from changeover import api
from changeover.bounce.maintenance.drain_step import RUNS
from changeover.bounce.maintenance.runs.book import RunBook
from changeover.bounce.maintenance.runs.choice import choose
from changeover.bounce.maintenance.runs.fleet import Fleet
from changeover.bounce.maintenance.runs.requests import add_terms
from changeover.bounce.maintenance.runs.status import after_waves
from changeover.specs.predicates import copy_of
from changeover.specs.text import counted, listed
from changeover.specs.units import duration, format_duration, nanos

DrainForecast = Callable[[api.Drain, Sequence[str]], Awaitable[api.Forecast]]

_MOST_REHEARSED = 10  # Waves.
_MOST_BLOCKERS = 50


async def foresee(
    book: RunBook, fleet: Fleet, forecast: DrainForecast, now: int
) -> api.PlanRunResponse:
    plan = api.PlanRunResponse()
    blocked = await _form_waves(book, fleet, plan)
    caveats: list[str] = []
    longest_drain = 0
    for index, wave in enumerate(plan.waves[:_MOST_REHEARSED]):
        drain = await forecast(_asked(book.spec), wave.hosts)
        longest_drain = max(longest_drain, nanos(drain.estimate))
        if index == 0:
            caveats = drain.caveats[:]
        for blocker in map(copy_of, drain.blockers):
            blocker.message = f"{listed(wave.hosts)}: {blocker.message}"
            if blocker.stuck and len(wave.hosts) > 1:
                blocker.stuck = False
                blocker.message += " (the run would take fewer of them at a time)"
            plan.blockers.append(blocker)
    for host, blocker in blocked.items():
        plan.blockers.append(blocker)
        plan.blockers[-1].message = f"{host}: {blocker.message}"
    plan.blockers.sort(key=lambda blocker: not blocker.stuck)
    del plan.blockers[_MOST_BLOCKERS:]

    look = fleet.look()
    plan.moves = sum(look.apps_on(host).total() for host in book.hosts)
    if len(plan.waves) > 1:  # Its tasks find no host that is done.
        plan.moves += sum(n for app, n in plan.waves[0].moves.items() if not fleet.is_pinned(app))
    takes = max(book.host_time, longest_drain)
    waves = len(plan.waves) - (-len(blocked) // book.most_at_a_time)
    if (end := after_waves(book.spec.windows, now, waves, takes)) is not None:
        plan.estimate.CopyFrom(duration(end - now))
    plan.caveats.append(f"a host is supposed to take {format_duration(takes)}, work included")
    plan.caveats.append("each wave was rehearsed on the cluster as it is now")
    if len(plan.waves) > _MOST_REHEARSED:
        plan.caveats[-1] = f"only the first {counted(_MOST_REHEARSED, 'wave')} were rehearsed"
    plan.caveats.extend(caveats)
    return plan


async def _form_waves(
    book: RunBook, fleet: Fleet, plan: api.PlanRunResponse
) -> dict[str, api.Blocker]:
    """Returns the hosts that are in none."""
    queue, blocked = dict(book.pending), dict[str, api.Blocker]()
    while queue:
        look = fleet.look()
        choice = choose(queue.values(), [], book.most_at_a_time, None, look)
        blocked |= choice.blocked
        hosts = [each.host for each in choice.begin]
        if hosts:
            plan.waves.add(hosts=hosts, moves=sum(map(look.apps_on, hosts), Counter[str]()))
        for host in (*hosts, *choice.blocked):
            del queue[host]
        await asyncio.sleep(0)
    return blocked


def _asked(spec: api.RunSpec) -> api.Drain:
    drain = api.Drain(
        state=api.Drain.STATE_QUEUED, batch="dry run", owner=api.DrainOwner(name=RUNS)
    )
    add_terms(drain, spec)
    return drain
