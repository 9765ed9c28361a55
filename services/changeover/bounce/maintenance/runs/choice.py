"""Which hosts can be out together. Pure: the loop and the dry run both come through here.

Taking a host out draws on limits: an app's surge or slack, a shared budget, a cluster's spare room.
A host is begun if it fits in all of them beside those that are out, so that none waits for another.
This only chooses well. Whatever is chosen, the gate keeps the floors.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

from changeover import api

ANY = 2**62
_MOST_MISFITS = 50  # After these, the rest are unlikely to fit either.


class Limit(NamedTuple):
    name: str
    together: int  # What the hosts that are out may draw in all.
    alone: int = ANY  # What one may draw if no other does, as its tasks can go in turn.


Needs = Mapping[Limit, int]


class Hosts(Protocol):
    def obstacle(self, each: api.RunHost) -> api.Blocker | None:
        """Why it cannot be drained now, whatever else is out."""

    def needs(self, each: api.RunHost) -> Needs: ...


class Choice(NamedTuple):
    begin: list[api.RunHost]
    blocked: dict[str, api.Blocker]  # By host.


def choose(
    queue: Iterable[api.RunHost],
    out: Iterable[api.RunHost],
    places: int,
    zone: str | None,
    hosts: Hosts,
) -> Choice:
    """`zone` is the one that the run is in, if it has hosts out."""
    choice, drawn, misfits = Choice([], {}), Counter[Limit](), 0
    for each in out:
        drawn.update(hosts.needs(each))
    for each in queue:
        if len(choice.begin) >= places or misfits >= _MOST_MISFITS:
            break
        if zone not in (None, each.zone):
            continue
        needs = hosts.needs(each)
        if blocker := hosts.obstacle(each) or _beyond_any_limit(needs):
            choice.blocked[each.host] = blocker
        elif any(drawn[limit] and drawn[limit] + n > limit.together for limit, n in needs.items()):
            misfits += 1
        else:
            choice.begin.append(each)
            drawn.update(needs)
            zone = each.zone
    return choice


def _beyond_any_limit(needs: Needs) -> api.Blocker | None:
    for limit, count in needs.items():
        if count > limit.alone:
            message = (
                f"{count} of its tasks would have to stop first, and {limit.name} can spare "
                f"{limit.alone}"
            )
            return api.Blocker(kind=api.Blocker.KIND_FLOOR, message=message, stuck=True)
    return None
