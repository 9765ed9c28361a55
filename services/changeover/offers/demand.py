"""Manners towards engines that make offers: return what is unused, and ask only when in need."""

from changeover import api
from changeover.offers.pool import Pool
from changeover.runtime.environment import Environment
from changeover.runtime.errors import ServiceError
from changeover.runtime.mirror import Changes
from changeover.runtime.work_queue import WorkQueue
from changeover.specs.units import SECOND

_DEMAND_LASTS = 30 * SECOND  # Unless it is repeated, so a scheduler that dies stops asking.
_LOOK_ROUND_FOR = 5 * SECOND
_RETRY = SECOND


async def return_unused_offers(env: Environment, pool: Pool) -> None:
    cluster = env.peers.cluster()
    while True:
        offers = [pool.mirror.offers.get(offer_id) for offer_id in await pool.expiries.due()]
        request = api.DeclineOffersRequest(refuse_for=env.config.offers.refuse_for)
        for offer in filter(None, offers):
            pool.shelves(offer.cluster).held.remove(offer)
            request.offer_ids.append(offer.id)
        try:
            await cluster.DeclineOffers(request)
        except ServiceError:
            for offer_id in request.offer_ids:
                pool.expiries.after(offer_id, _RETRY)


class OfferDemand:
    """Who wants offers from which cluster. Its engine is told when that becomes some or none."""

    def __init__(self, env: Environment, pool: Pool) -> None:
        self._env = env
        self._pool = pool
        self._mirror = pool.mirror
        self._wanted_until: dict[str, dict[str, int]] = {}  # By cluster, then by who, until when.
        self._told: dict[str, bool] = {}
        self._queue = WorkQueue(env.clock)
        pool.mirror.listeners.append(self._follow)

    def add(self, cluster: str, who: str, lasting: int = _DEMAND_LASTS) -> None:
        if cluster in self._mirror.clusters and self._mirror.clusters[cluster].engine_makes_offers:
            self._wanted_until.setdefault(cluster, {})[who] = self._env.clock() + lasting
            self._queue.soon(cluster)

    def drop(self, cluster: str, who: str) -> None:
        if self._wanted_until.get(cluster, {}).pop(who, None):
            self._queue.soon(cluster)

    async def run(self) -> None:
        stub = self._env.peers.cluster()
        while True:
            for cluster in await self._queue.due():
                now = self._env.clock()
                wanted_until = {
                    who: end for who, end in self._wanted_until[cluster].items() if end > now
                }
                self._wanted_until[cluster] = wanted_until
                if wanted_until:
                    self._queue.at(cluster, max(wanted_until.values()))
                self._pool.set_demand(cluster, bool(wanted_until))
                if self._told.get(cluster) == bool(wanted_until):
                    continue
                self._told[cluster] = bool(wanted_until)
                try:
                    await stub.SetDemand(
                        api.SetDemandRequest(cluster=cluster, wanted=bool(wanted_until))
                    )
                except ServiceError:
                    self._told.pop(cluster, None)
                    self._queue.after(cluster, _RETRY)

    def _follow(self, changes: Changes) -> None:
        if changes.connection:
            # A new connection remembers nothing; and reservations are only seen in offers.
            self._told.clear()
            for cluster in self._mirror.clusters:
                self.add(cluster, "a look for stray reservations", _LOOK_ROUND_FOR)
