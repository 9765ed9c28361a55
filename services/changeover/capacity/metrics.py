"""The capacity service's own metrics."""

from collections.abc import Callable, Iterable

from prometheus_client import CollectorRegistry, Counter
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from changeover import api
from changeover.capacity.planning.snapshot import PendingEvent
from changeover.specs.text import word
from changeover.specs.units import SECOND, nanos

_GAUGES: dict[str, tuple[str, Callable[[api.ScalingGroup], float]]] = {
    "spot_instances": ("Spot instances.", lambda g: g.spot_instances),
    "on_demand_instances": ("On-demand instances.", lambda g: g.on_demand_instances),
    "ready_instances": ("Instances that are reachable hosts.", lambda g: g.ready_instances),
    "desired_instances": ("The desired size.", lambda g: g.desired_size),
    "swaps_under_way": ("Swaps under way.", lambda g: len(g.swaps)),
    "hourly_cost_dollars": ("What the priced instances cost.", lambda g: g.cost.price),
    "hourly_saving_dollars": ("How much less than on demand.", lambda g: g.cost.saving),
    "last_look_timestamp_seconds": ("When it was seen.", lambda g: nanos(g.look_time) / SECOND),
}


class Metrics(Collector):
    def __init__(self, registry: CollectorRegistry) -> None:
        # The owner sets this. Gauges are made from it on each scrape, so none outlives its group.
        self.groups: Callable[[], list[api.ScalingGroup]] = list
        self.messages = Counter(
            "changeover_capacity_messages", "Messages from the queue.", ["kind"], registry=registry
        )
        self._swaps = Counter(
            "changeover_capacity_swaps",
            "Swaps that have ended.",
            ["group", "reason", "outcome"],
            registry=registry,
        )
        self._fallbacks = Counter(
            "changeover_capacity_fallbacks",
            "Falls back to on-demand.",
            ["group"],
            registry=registry,
        )
        registry.register(self)

    def count(self, group: str, event: PendingEvent) -> None:
        if event.swap_reason:
            reason = word(api.Swap.Reason, event.swap_reason).replace(" ", "_")
            self._swaps.labels(group, reason, event.kind.removeprefix("spot.swap_")).inc()
        elif event.kind == "spot.fell_back":
            self._fallbacks.labels(group).inc()

    def collect(self) -> Iterable[GaugeMetricFamily]:
        groups = self.groups()
        for name, (meaning, value_of) in _GAUGES.items():
            family = GaugeMetricFamily(f"changeover_capacity_{name}", meaning, labels=["group"])
            for group in groups:
                family.add_metric([group.name], value_of(group))
            yield family
