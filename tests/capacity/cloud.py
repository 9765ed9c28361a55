"""A cloud in memory, whose instances join and leave the world's pretend engine as hosts.

It is deterministic. Like AWS it acts by itself: it launches into the emptiest zone, and if a group
is too large, uneven, or not as its mixed policy says, it terminates an unprotected instance
without asking. Whatever the service should never have caused is put in `violations`.
"""

import asyncio
import contextlib
import json
from collections import Counter
from dataclasses import replace

from changeover import api
from changeover.capacity.cloud import (
    ON_DEMAND,
    SPOT,
    CloudError,
    Group,
    Instance,
    Launching,
    Life,
    Message,
)
from changeover.capacity.service import build
from changeover.specs.units import HOUR, format_time
from tests.capacity.scaling_group import ScalingGroup
from tests.simulation.network import LOSE_REPLY, LOSE_REQUEST
from tests.simulation.world import World

TYPE, ZONES = "m5.large", ("us-east-1a", "us-east-1b")
INTERRUPTION = "EC2 Spot Instance Interruption Warning"
HINT = "EC2 Instance Rebalance Recommendation"
WRITES = (
    "switch",
    "resize",
    "terminate",
    "protect",
    "protect_new",
    "set_rebalancing",
    "restore_mix",
)

# A `capacity` section with short waits.
BRISK = {
    "region": "us-east-1",
    "groups": ["workers"],
    "swaps": {"min_age": "0s", "gap": "0s"},
    "notices": {"queue_url": "http://127.0.0.1:1/queue"},
}


def event(kind, instance_id, time):
    detail = {"instance-id": instance_id}
    if kind == INTERRUPTION:
        detail["instance-action"] = "terminate"
    fields = {"detail-type": kind, "source": "aws.ec2", "time": format_time(time), "detail": detail}
    return json.dumps({"version": "0", "region": "us-east-1", **fields})


def host_of(instance):
    return instance.dns_name


class MemoryCloud:
    def __init__(self, world):
        self.groups = {}
        self.on_demand = {TYPE: 0.1}
        self.spot = {TYPE: dict.fromkeys(ZONES, 0.03)}
        self.has_spot = True
        self.joins = True  # Whether instances launched from now on become hosts.
        self.ignores_market = False  # Every launch is on demand.
        # To mend a mix it goes above the desired size, even if no old instance can then go.
        self.launches_first = False
        self.stale_seconds = 0  # After a termination, a group is described as it was before.
        self.full_zones = []
        self.join_seconds = 30
        self.launched = []
        self.calls = []  # Each a name and its arguments.
        self.violations = []
        self.fault = lambda name, *arguments: None  # LOSE_REQUEST, LOSE_REPLY, or seconds to hang.
        self.queue = {}  # By receipt: the body, and when it is next visible.
        self._world, self._count, self._sent = world, 0, 0
        self._stale = {}  # By group: a description, and until when it is given.
        self._arrival = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        world.builders["capacity"] = lambda env: build(env, self)

    # What is true

    def instances(self, group="workers"):
        return self.groups[group].counted()

    def markets(self, group="workers"):
        counts = Counter(instance.market for instance in self.instances(group))
        return {"spot": counts[SPOT], "on_demand": counts[ON_DEMAND]}

    def sizes(self, group="workers"):
        spec = self.groups[group].spec
        return spec.min_size, spec.desired, spec.max_size

    def writes(self):
        return [call for call in self.calls if call[0] in WRITES]

    # What happens to it

    def add_group(self, name="workers", size=4, market=ON_DEMAND, tags=None, mixed=False, **fields):
        """It starts at its maximum size, with instances that are an hour old and have joined."""
        launching = Launching(market, [TYPE], converts_itself=mixed)
        usual = {"min_size": size, "max_size": size, "zones": ZONES, "launching": launching}
        spec = Group(name, desired=size, rebalances_zones=True, **usual | fields)
        group = self.groups[name] = ScalingGroup(spec, tags or {})
        for _ in range(size):
            self._join(group, self._create(group, self._world.now() - HOUR).id)

    def change(self, name="workers", **fields):
        """As its owner would."""
        group = self.groups[name]
        group.spec = replace(group.spec, **fields)
        self._loop.call_later(2, self._settle, group)

    def send(self, body):
        self._sent += 1
        self.queue[str(self._sent)] = (body, 0)
        self._arrival.set()

    def hint(self, instance):
        self.send(event(HINT, instance.id, self._world.now()))

    def interrupt(self, instance):
        self.send(event(INTERRUPTION, instance.id, self._world.now()))
        self._loop.call_later(120, self.reclaim, instance)

    def reclaim(self, instance):
        """Its group takes a while to notice."""
        group = self._group_of(instance.id)
        if group and group.instances[instance.id].life in (Life.PENDING, Life.RUNNING):
            self._set(group, instance.id, life=Life.DEAD)
            self._leave(host_of(instance))
            self._loop.call_later(60, self._remove, group, instance.id)

    def set_protected(self, instance):
        self._set(self._group_of(instance.id), instance.id, is_protected=True)

    # The Cloud protocol

    async def find_groups(self, tags):
        async with self._call("find_groups"):
            return [name for name, each in self.groups.items() if tags.items() <= each.tags.items()]

    async def groups_of(self, instances):
        async with self._call("groups_of", instances):
            return sorted({group.spec.name for group in map(self._group_of, instances) if group})

    async def describe(self, group):
        async with self._call("describe", group):
            stale, until = self._stale.get(group, (None, 0))
            return stale if self._loop.time() < until else self._described(group)

    async def launch_failure(self, group):
        async with self._call("launch_failure", group):
            return self.groups[group].failure

    async def switch(self, group, market, max_price):
        async with self._call("switch", group, market, max_price):
            before = self.groups[group].spec.launching
            if before.converts_itself:  # A policy is edited in place.
                max_price = max_price or before.max_price
            after = replace(before, market=market, max_price=max_price, split=None)
            self.change(group, launching=after)

    async def restore_mix(self, group, split, max_price):
        async with self._call("restore_mix", group, split, max_price):
            launching = self.groups[group].spec.launching
            if split is not None:
                launching = replace(launching, market=api.MARKET_UNSPECIFIED, split=split)
            if max_price is not None:
                launching = replace(launching, max_price=max_price or None)
            self.change(group, launching=launching)

    async def resize(self, group, desired, max_size):
        async with self._call("resize", group, desired, max_size):
            spec = self.groups[group].spec
            desired = spec.desired if desired is None else desired
            max_size = spec.max_size if max_size is None else max_size
            if not spec.min_size <= desired <= max_size:
                raise CloudError("the desired capacity must be between the min and max sizes")
            self.change(group, desired=desired, max_size=max_size)

    async def terminate(self, instance, shrink):
        async with self._call("terminate", instance, shrink):
            group = self._group_of(instance)
            if not group or group.instances[instance].life == Life.OUT:
                raise CloudError(f"no managed instance found for {instance}")
            if shrink and group.spec.desired == group.spec.min_size:
                raise CloudError("terminating it would violate the group's min size")
            name = group.spec.name
            self._stale[name] = self._described(name), self._loop.time() + self.stale_seconds
            self.change(name, desired=group.spec.desired - shrink)
            self._terminate(group, instance, "the service")

    async def protect(self, group, instances, protected):
        async with self._call("protect", group, instances, protected):
            found = self.groups[group]
            if any(
                n not in found.instances or found.instances[n].life == Life.OUT for n in instances
            ):
                raise CloudError("an instance is not in service")
            for name in instances:
                self._set(found, name, is_protected=protected)
            self.change(group)

    async def protect_new(self, group, protected):
        async with self._call("protect_new", group, protected):
            self.change(group, protects_all=protected)

    async def set_rebalancing(self, group, allowed):
        async with self._call("set_rebalancing", group, allowed):
            self.change(group, rebalances_zones=allowed)

    async def on_demand_price(self, instance_type):
        async with self._call("on_demand_price", instance_type):
            return self.on_demand.get(instance_type)

    async def spot_prices(self, instance_type):
        async with self._call("spot_prices", instance_type):
            return dict(self.spot.get(instance_type, {}))

    async def receive(self):
        self._arrival.clear()
        if not self._visible():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._arrival.wait(), 10 if self.queue else 20)
        async with self._call("receive"):
            messages = self._visible()[:10]
            for receipt, body in messages:
                self.queue[receipt] = (body, self._loop.time() + 10)
            return messages

    async def acknowledge(self, receipts):
        async with self._call("acknowledge"):
            for receipt in receipts:
                self.queue.pop(receipt, None)

    # Its workings

    @contextlib.asynccontextmanager
    async def _call(self, name, *arguments):
        self.calls.append((name, *arguments))
        fault = self.fault(name, *arguments)
        await asyncio.sleep(fault if isinstance(fault, int) else 0.02)
        if fault == LOSE_REQUEST:
            raise CloudError(f"{name} failed with Throttling: Rate exceeded")
        yield
        await asyncio.sleep(0.02)
        if fault == LOSE_REPLY:
            raise CloudError(f"{name} timed out")

    def _described(self, name):
        found = self.groups.get(name)
        return found and replace(found.spec, instances=list(found.instances.values()))

    def _visible(self):
        now = self._loop.time()
        return [Message(name, body) for name, (body, at) in self.queue.items() if at <= now]

    def _group_of(self, instance_id):
        return next((each for each in self.groups.values() if instance_id in each.instances), None)

    def _set(self, group, instance_id, **fields):
        group.instances[instance_id] = replace(group.instances[instance_id], **fields)

    def _settle(self, group):
        spec, group.failure = group.spec, ""
        while len(group.counted()) < spec.desired:
            if not self._launch(group):
                return

        counted, unwanted = group.counted(), group.unwanted_market()
        if self.launches_first and unwanted and len(counted) == spec.desired:
            self._launch(group)
        if self.launches_first and any(each.life == Life.PENDING for each in group.counted()):
            self._loop.call_later(self.join_seconds + 2, self._settle, group)
            return
        for instance in group.to_terminate()[:1]:
            self._terminate(group, instance.id, "the cloud")
            self._loop.call_later(2, self._settle, group)

    def _launch(self, group):
        if self._next_market(group) == SPOT and not self.has_spot:
            group.failure = "There is no Spot capacity available that matches your request."
            self._loop.call_later(60, self._settle, group)
            return False
        instance = self._create(group, self._world.now())
        self.launched.append(instance)
        self._loop.call_later(self.join_seconds, self._join, group, instance.id, self.joins)
        return True

    def _next_market(self, group):
        if self.ignores_market:
            return ON_DEMAND
        if not group.spec.launching.converts_itself:
            return group.spec.launching.market
        return ON_DEMAND if group.on_demand() < group.on_demand_wanted() else SPOT

    def _create(self, group, launch_time):
        self._count += 1
        in_zone = Counter(each.zone for each in group.counted())
        instance = Instance(
            f"i-{self._count:017x}",
            group.spec.launching.types[0],
            min(group.spec.zones, key=lambda zone: (zone in self.full_zones, in_zone[zone])),
            self._next_market(group),
            Life.PENDING,
            launch_time,
            f"ip-10-0-0-{self._count}.ec2.internal",
            f"10.0.0.{self._count}",
            group.spec.protects_all,
        )
        group.instances[instance.id] = instance
        return instance

    def _join(self, group, instance_id, joins=True):
        instance = group.instances.get(instance_id)
        if instance and instance.life == Life.PENDING:
            self._set(group, instance_id, life=Life.RUNNING)
            if joins:
                self._world.engine.add_host(host_of(instance), zone=instance.zone)

    def _terminate(self, group, instance_id, who):
        engine, host = self._world.engine, host_of(group.instances[instance_id])
        if engine.live(host=host) and not engine.hosts[host].unreachable:
            self.violations.append(f"{who} terminated {host} with tasks on it")
        self._set(group, instance_id, life=Life.OUT)
        self._loop.call_later(5, self._leave, host)
        self._loop.call_later(20, self._remove, group, instance_id)

    def _remove(self, group, instance_id):
        group.instances.pop(instance_id, None)
        self._settle(group)

    def _leave(self, host):
        leave(self._world.engine, host)
        self._loop.call_later(30, leave, self._world.engine, host, True)


def leave(engine, host, for_good=False):
    """The machine is gone, with whatever ran on it. The engine may not forget it at once."""
    if host not in engine.hosts:
        return
    for process in engine.live(host=host):
        engine.change(process, api.Task.STATE_ENDED, end_reason=api.Task.END_REASON_GONE)
    if for_good:
        del engine.hosts[host]
        engine._report().removed_hosts.append(host)
    else:
        engine.set_reachable(host, False)


@contextlib.asynccontextmanager
async def spot_world(hosts=0, capacity=None, **settings):
    """A world and its cloud, which has no group yet. `capacity` is laid over BRISK."""
    section = dict(BRISK)
    for key, value in (capacity or {}).items():
        section[key] = section.get(key, {}) | value if isinstance(value, dict) else value
    world = World(hosts, capacity=section, **settings)
    cloud = MemoryCloud(world)
    async with world:
        yield world, cloud
    assert not cloud.violations


async def group_of(world, name="workers"):
    return (await world.capacity.GetScalingGroup(api.GetScalingGroupRequest(name=name))).group


async def patiently(world, question, within):
    """Ask once a second at most: groups change slowly, and asking is most of a test's time."""

    async def ask():
        return await question() or await asyncio.sleep(1)

    return await world.until(ask, within)


async def settled(world, market, name="workers", within=3600):
    """Wait until the group says that it is as advised, in this market."""

    async def is_settled():
        group = await group_of(world, name)
        return group.settled and group.advice == market and group

    return await patiently(world, is_settled, within)


async def set_spot(world, **fields):
    request = api.UpdateSpotSettingsRequest(**fields)
    return (await world.capacity.UpdateSpotSettings(request)).settings
