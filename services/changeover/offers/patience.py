"""Where an engine makes the offers, those in hand are only a part of the hosts' room."""

from collections import Counter
from collections.abc import Mapping, Sequence

from changeover import api
from changeover.offers import reasons
from changeover.offers.placement import Decision, Occupancies, Pick, Placer
from changeover.runtime.environment import Environment
from changeover.specs.units import SECOND, nanos, timestamp

_TIME_TO_OFFER = 2 * SECOND  # For an engine that is free to, as Mesos does once a second.
_STALE_AFTER = 30 * SECOND  # A caller that comes back this late has a new wait before it.


class Patience:
    """Amends decisions that were made on the offers in hand, by what the room would allow."""

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._waiting_until: dict[str, int] = {}  # By app.

    def amend(self, decisions: Sequence[Decision], on_room: Placer) -> None:
        now = self._env.clock()
        self._waiting_until = {
            app: until for app, until in self._waiting_until.items() if now < until + _STALE_AFTER
        }
        possibles = on_room.decide([decision.group for decision in decisions])
        for decision, possible in zip(decisions, possibles, strict=True):
            cluster = on_room.mirror.clusters.get(decision.group.cluster)
            if cluster and decision.blocker:
                decision.blocker = _why_unplaced(decision, decision.blocker, possible, cluster)
            if until := self._time_to_wait_for(decision, possible, on_room):
                decision.unplaced += [pick.task for pick in decision.picks]
                decision.picks = []
                decision.blocker = reasons.better_offers(decision.group, timestamp(until))

    def _time_to_wait_for(self, decision: Decision, possible: Decision, on_room: Placer) -> int:
        """Until when to hold out for offers that spread the app better, or 0."""
        group, now = decision.group, self._env.clock()
        if not decision.picks:
            return 0
        if group.spec.placement != api.TaskSpec.PLACEMENT_PACK:
            occupancy, hosts = on_room.occupancy_of(group), on_room.mirror.hosts
            best = possible.picks[: len(decision.picks)]
            if _crowding(best, occupancy, hosts) < _crowding(decision.picks, occupancy, hosts):
                # What is left of an offer that was just used is withheld for `refuse_for`.
                patience = nanos(self._env.config.offers.refuse_for) + _TIME_TO_OFFER
                until = self._waiting_until.setdefault(group.app, now + patience)
                if now < until:
                    return until
        self._waiting_until.pop(group.app, None)
        return 0


def _why_unplaced(
    decision: Decision, blocker: api.Blocker, possible: Decision, cluster: api.Cluster
) -> api.Blocker:
    """Not fitting the offers in hand does not mean that there is no room."""
    if possible.blocker and len(possible.picks) <= len(decision.picks):
        return possible.blocker
    waiting = reasons.room_not_offered(decision.group.app, cluster)
    waiting.vetoes.extend(blocker.vetoes)
    return waiting


def _crowding(
    picks: Sequence[Pick], occupancy: Occupancies, hosts: Mapping[str, api.Host]
) -> tuple[int, int]:
    """Lowest when the app's tasks are even over zones, and then over hosts."""
    by_host = Counter({host: tasks.remaining for host, tasks in occupancy.items()})
    by_host.update(pick.offer.host for pick in picks)
    by_zone = Counter[str]()
    for host, count in by_host.items():
        by_zone[hosts[host].attributes.get("zone", "") if host in hosts else ""] += count
    return sum(n * n for n in by_zone.values()), sum(n * n for n in by_host.values())
