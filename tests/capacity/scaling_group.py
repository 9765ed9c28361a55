"""A group of the cloud in memory, and which of its instances the cloud would take away."""

import math
from collections import Counter
from dataclasses import dataclass, field

from changeover.capacity.cloud import ON_DEMAND, SPOT, Group, Life


@dataclass
class ScalingGroup:
    spec: Group
    tags: dict
    instances: dict = field(default_factory=dict)
    failure: str = ""

    def counted(self):
        return [each for each in self.instances.values() if each.life != Life.OUT]

    def on_demand(self):
        return sum(each.market == ON_DEMAND for each in self.counted())

    def on_demand_wanted(self):
        launching, size = self.spec.launching, self.spec.desired
        share = {ON_DEMAND: 100, SPOT: 0}.get(launching.market, launching.split)
        base = min(launching.on_demand_base, size)
        return base + math.ceil((size - base) * share / 100)

    def unwanted_market(self):
        """The one that a mixed policy would replace an instance of."""
        if not self.spec.launching.converts_itself:
            return None
        if self.on_demand() < self.on_demand_wanted():
            return SPOT
        has_enough_spot = len(self.counted()) - self.on_demand() >= (
            self.spec.desired - self.on_demand_wanted()
        )
        return None if has_enough_spot else ON_DEMAND

    def to_terminate(self):
        spec, unwanted = self.spec, self.unwanted_market()
        in_zone = Counter(dict.fromkeys(spec.zones, 0))
        in_zone.update(each.zone for each in self.counted())
        free = [each for each in self.counted() if not each.is_protected]
        is_uneven = max(in_zone.values()) - min(in_zone.values()) > 1
        if len(self.counted()) > spec.desired or (is_uneven and spec.rebalances_zones):
            return sorted(free, key=lambda each: (each.market != unwanted, -in_zone[each.zone]))
        return [each for each in free if each.market == unwanted]
