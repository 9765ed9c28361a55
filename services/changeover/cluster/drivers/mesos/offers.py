"""The offers in hand. Mesos may make several for one agent; they are passed on as one."""

from dataclasses import dataclass, field

from changeover import api
from changeover.cluster.drivers.mesos.calls import Json
from changeover.cluster.drivers.mesos.resources import Stock


@dataclass
class Bundle:
    """All of Mesos's offers of one agent, as one."""

    agent_id: str
    role: str
    resources: dict[str, list[Json]] = field(default_factory=dict)  # By Mesos's offer id.
    # It gets a new id whenever it changes. An earlier one may be on its way back in an Accept.
    ids: list[str] = field(default_factory=list)

    def stock(self) -> Stock:
        return Stock.of((each for some in self.resources.values() for each in some), self.role)


class Offers:
    def __init__(self, role: str) -> None:
        self._role = role
        self._by_agent: dict[str, Bundle] = {}
        self._by_id: dict[str, Bundle] = {}  # By Mesos's ids and by ours.

    def on(self, agent_id: str) -> Bundle | None:
        return self._by_agent.get(agent_id)

    def named(self, offer_id: str) -> Bundle | None:
        return self._by_id.get(offer_id)

    def add(self, offer: Json) -> Bundle:
        agent_id, offer_id = offer["agent_id"]["value"], offer["id"]["value"]
        bundle = self._by_agent.setdefault(agent_id, Bundle(agent_id, self._role))
        bundle.resources[offer_id] = offer.get("resources", [])
        self._by_id[offer_id] = bundle
        return bundle

    def rescind(self, bundle: Bundle, offer_id: str) -> None:
        bundle.resources.pop(offer_id, None)
        if offer_id not in bundle.ids:
            del self._by_id[offer_id]

    def remove(self, bundle: Bundle) -> api.Report:
        del self._by_agent[bundle.agent_id]
        for offer_id in {*bundle.resources, *bundle.ids}:
            del self._by_id[offer_id]
        return api.Report(rescinded_offer_ids=bundle.ids[-1:])

    def announce(self, bundle: Bundle, host: str) -> api.Report:
        """Its present contents, in place of whatever was said of it before."""
        earlier, stock = bundle.ids[-1:], bundle.stock()
        first = bundle.ids[0] if earlier else next(iter(bundle.resources))
        bundle.ids.append(f"{first}.{len(bundle.ids)}" if earlier else first)
        self._by_id[bundle.ids[-1]] = bundle
        offer = api.Offer(
            id=bundle.ids[-1],
            host=host,
            free=stock.free_capacity(),
            reservations=stock.reservations(),
        )
        return api.Report(rescinded_offer_ids=earlier, offers=[offer])

    def clear(self) -> None:
        self._by_agent.clear()
        self._by_id.clear()
