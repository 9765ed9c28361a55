"""Groups, instances and their costs, as people are told of them. Pure."""

from collections.abc import Iterable
from fractions import Fraction

from changeover import api
from changeover.capacity.cloud import ON_DEMAND, SPOT, Instance
from changeover.capacity.planning import monitor
from changeover.capacity.planning.advice import is_cooling_down, must_switch
from changeover.capacity.planning.choices import misplaced
from changeover.capacity.planning.planner import Plan, supposed
from changeover.capacity.planning.snapshot import GroupSnapshot
from changeover.internal.v1.capacity_pb2 import PriceHistory
from changeover.specs.markets import market_name
from changeover.specs.text import listed
from changeover.specs.units import HOUR, exact, nanos, timestamp

KEPT_SAMPLES = 24
_MOST_NOTES = 20


def instances_of(seen: GroupSnapshot) -> list[api.CloudInstance]:
    found = []
    for member in seen.members.values():
        instance, price = member.instance, _price(seen, member.instance)
        on_demand = seen.prices.get(instance.type, api.InstancePrice()).on_demand
        found.append(
            api.CloudInstance(
                id=instance.id,
                group=seen.group.name,
                instance_type=instance.type,
                zone=instance.zone,
                market=instance.market,
                launch_time=timestamp(instance.launch_time),
                host=member.host,
                ready=member.is_ready,
                cost=_cost([(price, on_demand)]) if price and on_demand else None,
            )
        )
    return found


def describe(
    seen: GroupSnapshot, plan: Plan, instances: list[api.CloudInstance]
) -> api.ScalingGroup:
    group, state = seen.group, seen.state
    costs = [(i.cost.price, i.cost.on_demand_price) for i in instances if i.HasField("cost")]
    is_as_advised = not (must_switch(seen, plan.advice) or misplaced(seen, plan.advice))
    is_busy = plan.has_calls or state.swaps or state.HasField("own_sizes")
    ready = sum(instance.ready for instance in instances)
    notes = [group.obstacle, *seen.notes, *group.hazards]
    return api.ScalingGroup(
        name=group.name,
        market=group.launching.market,
        advice=plan.advice.market,
        advice_reason=plan.advice.reason,
        cool_down_end_time=state.cool_down_end_time if is_cooling_down(seen) else None,
        min_size=group.min_size,
        desired_size=group.desired,
        max_size=group.max_size,
        spot_instances=sum(instance.market == SPOT for instance in instances),
        on_demand_instances=sum(instance.market == ON_DEMAND for instance in instances),
        ready_instances=ready,
        swaps=state.swaps,
        notes=[note for note in dict.fromkeys(notes) if note][:_MOST_NOTES],
        settled=is_as_advised and not is_busy and ready >= group.desired,
        look_time=timestamp(seen.now),
        cost=_cost(costs),
        unpriced_instances=len(instances) - len(costs),
    )


def rehearsal(seen: GroupSnapshot, plan: Plan) -> list[str]:
    """What would be done, were this not a dry run."""
    if seen.group.obstacle:
        return []
    seen, advice = supposed(seen), plan.advice
    steps = []
    if must_switch(seen, advice):
        steps.append(f"would switch to {market_name(advice.market)}")
    wrong = misplaced(seen, advice)
    if free := [member.label for member in wrong if not seen.why_it_must_stay(member)]:
        steps.append(f"would swap {listed(free)}, {seen.config.swaps.max_parallel} at a time")
    steps += [f"would keep {m.label}: {why}" for m in wrong if (why := seen.why_it_must_stay(m))]
    if wrong and (unready := [m.label for m in seen.staying if not m.is_ready]):
        steps.append(f"would first wait for {listed(unready)}, which no reachable host matches")
    if failing := [member.label for member in monitor.overdue(seen)]:
        steps.append(f"would replace {listed(failing)} for not being ready")
    return steps


def sample(seen: GroupSnapshot, history: PriceHistory) -> bool:
    """Add the samples that are due, and drop those of vanished instances. Says if any changed."""
    vanished = sorted(history.instances.keys() - seen.members.keys())
    for name in vanished:
        del history.instances[name]
    has_changed = bool(vanished)
    for member in seen.members.values():
        samples = history.instances[member.id].samples
        # By the hour of the clock, so that a group's samples are stored together.
        if not samples or nanos(samples[-1].time) // HOUR < seen.now // HOUR:
            samples.add(time=timestamp(seen.now), price=_price(seen, member.instance))
            del samples[:-KEPT_SAMPLES]
            has_changed = True
    return has_changed


def _price(seen: GroupSnapshot, instance: Instance) -> float | None:
    price = seen.prices.get(instance.type, api.InstancePrice())
    return price.spot.get(instance.zone) if instance.market == SPOT else price.on_demand or None


def _cost(prices: Iterable[tuple[float, float]]) -> api.Cost:
    paid = full = Fraction()
    for price, on_demand in prices:
        paid, full = paid + exact(price), full + exact(on_demand)
    return api.Cost(price=float(paid), on_demand_price=float(full), saving=float(full - paid))
