"""One group's loop: look, decide, store, call. Each group has its own, so none holds up another."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from changeover import api
from changeover.capacity.cloud import Cloud, CloudError, Group, Life
from changeover.capacity.errors import ErrorLog
from changeover.capacity.hosts import OWNER, Hosts, drain_owner, drain_reason
from changeover.capacity.metrics import Metrics
from changeover.capacity.notices import Notices
from changeover.capacity.planning import report
from changeover.capacity.planning.planner import Plan, plan
from changeover.capacity.planning.sizes import Sizes
from changeover.capacity.planning.snapshot import GroupSnapshot, PendingEvent
from changeover.capacity.prices import Prices
from changeover.capacity.settings import Settings
from changeover.internal.v1.capacity_pb2 import GroupState, PriceHistory
from changeover.runtime.clock import wait_for_event
from changeover.runtime.environment import Environment
from changeover.runtime.errors import ServiceError
from changeover.specs.markets import market_name
from changeover.specs.predicates import copy_of
from changeover.specs.units import SECOND, nanos

_AFTER_A_CALL = SECOND
_FIRST_PRICES_SECONDS = 30


@dataclass(frozen=True)
class Shared:
    """What all the groups' loops use."""

    env: Environment
    cloud: Cloud
    hosts: Hosts
    settings: Settings
    prices: Prices
    notices: Notices
    errors: ErrorLog
    metrics: Metrics


class GroupController:
    """Keeps one group in the market that it should be in, by swapping its hosts."""

    def __init__(self, shared: Shared, name: str, state: GroupState, history: PriceHistory) -> None:
        self.name = name
        self.status = api.ScalingGroup(name=name, swaps=state.swaps)
        self.instances: dict[str, api.CloudInstance] = {}
        self.history = history
        self.group: Group | None = None  # As last seen.
        self._shared = shared
        self._env = shared.env
        self._cloud = shared.cloud
        self._config = shared.env.config.capacity
        self._state = state
        self._woken = asyncio.Event()
        self._pricing: asyncio.Task[None] | None = None
        self._rehearsed: list[str] = []
        self._last_plan: Plan | None = None
        self._is_handed_back = False

    @property
    def types(self) -> list[str]:
        group = self.group or Group(self.name)
        return sorted({*group.launching.types, *(each.type for each in group.instances)} - {""})

    def wake(self) -> None:
        self.status.settled = False
        self._woken.set()

    async def run(self) -> None:
        """Returns once the group is no longer managed, and all that we changed is put back."""
        failures = 0
        async with asyncio.TaskGroup() as self._helpers:
            while True:
                self._woken.clear()
                try:
                    wait, failures = await self._step(), 0
                    self._shared.errors.report("group", None, self.name)
                except Exception as error:
                    if not isinstance(error, CloudError | ServiceError):
                        self._env.report_bug(error, group=self.name)
                    self._shared.errors.report("group", error, self.name)
                    self.status.settled, failures = False, failures + 1
                    busy = self._state.swaps or self._state.HasField("own_sizes")
                    wait = min(SECOND << min(failures, 16), self._interval(bool(busy)))
                if self._is_handed_back and not self._shared.settings.manages(self.name):
                    return
                await wait_for_event(self._woken, wait)

    async def _step(self) -> int:
        """Returns how long to wait before the next."""
        began = self._env.clock()
        self._is_handed_back = self.name not in self._shared.settings.touched
        if self._is_handed_back and not self._shared.settings.manages(self.name):
            return 0
        self.group = found = await self._cloud.describe(self.name)
        if found is None:
            self._state = GroupState()
            self._env.store.delete("group", self.name)
        group = found or Group(self.name, obstacle="it does not exist")
        await self._refresh_prices()
        launch_failure = await self._launch_failure(group)
        seen = await self._snapshot(group, since=began)
        steps = plan(seen, launch_failure)
        if launch_failure:
            seen.notes.append(f"its last launch failed: {launch_failure}")
        self._keep(seen, steps)
        await self._env.store.commit()
        await self._carry_out(group, steps)
        if found is None and self._shared.settings.manages(self.name):
            raise CloudError(
                f"there is no auto scaling group of this name in {self._config.region}"
            )

        # A call that is asked for twice running has had no effect yet, and is not hurried.
        is_news, self._last_plan = steps != self._last_plan, steps
        is_busy = seen.state.swaps or seen.state.HasField("short_time") or steps.has_calls
        is_swapping = nanos(seen.state.swap_end_time) + nanos(self._config.swaps.gap) > seen.now
        interval = self._interval(bool(is_busy or is_swapping))
        if steps.has_calls and is_news:
            return min(_AFTER_A_CALL, interval)
        return interval - self._env.clock() % interval  # In step with the others, to share a view.

    def _interval(self, is_busy: bool) -> int:
        idle = nanos(self._config.interval)
        return min(nanos(self._config.busy_interval), idle) if is_busy else idle

    async def _refresh_prices(self) -> None:
        """On the side, so that a slow price list never delays a swap."""
        prices = self._shared.prices
        prices.set_needs(self.name, self.types)
        if self._pricing is None or self._pricing.done():
            self._pricing = self._helpers.create_task(prices.refresh(self.types))
        if prices.are_unasked(self.types):
            await asyncio.wait([self._pricing], timeout=_FIRST_PRICES_SECONDS)

    async def _launch_failure(self, group: Group) -> str:
        if sum(instance.life != Life.OUT for instance in group.instances) < group.desired:
            with contextlib.suppress(CloudError):  # It only adds to an explanation.
                return await self._cloud.launch_failure(self.name)
        return ""

    async def _snapshot(self, group: Group, since: int) -> GroupSnapshot:
        view, settings = await self._shared.hosts.view(since), self._shared.settings
        hands_off = "this is a dry run" if settings.dry_run else ""
        return GroupSnapshot(
            self._config,
            self._env.clock(),
            group,
            view,
            copy_of(self._state),
            self._shared.prices.current(self.types),
            self._shared.notices.current(),
            settings.enabled,
            hands_off if settings.manages(self.name) else "the group is no longer managed",
            settings.manages(self.name),
        )

    def _keep(self, seen: GroupSnapshot, steps: Plan) -> None:
        state, store = seen.state, self._env.store
        if state != self._state:
            self._state = state
            store.put("group", self.name, state)
        if report.sample(seen, self.history):
            store.put("history", self.name, self.history)
        is_dry_run = self._shared.settings.dry_run and self._shared.settings.manages(self.name)
        rehearsal = report.rehearsal(seen, steps) if is_dry_run else []
        if rehearsal and rehearsal != self._rehearsed:
            seen.events.append(PendingEvent("spot.dry_run", "; ".join(rehearsal)))
        self._rehearsed, seen.notes = rehearsal, rehearsal + seen.notes
        for event in seen.events:
            self._announce(event)

        instances = report.instances_of(seen)
        self.instances = {instance.id: instance for instance in instances}
        self.status = report.describe(seen, steps, instances)
        self.status.settled &= not self._woken.is_set()
        owes = state.swaps or state.protected_instances or state.paused_rebalancing
        has_changed = (
            state.HasField("own_sizes")
            or state.HasField("own_mix")
            or state.HasField("protects_new")
        )
        self._is_handed_back = not (owes or has_changed or steps.has_calls or steps.lingering)
        self._shared.settings.set_touched(self.name, not self._is_handed_back)

    def _announce(self, event: PendingEvent) -> None:
        message = f"group {self.name} {event.message}"
        self._env.events.record(event.kind, message, host=event.host)
        self._shared.metrics.count(self.name, event)

    async def _carry_out(self, group: Group, steps: Plan) -> None:
        """The clusters' side goes ahead even if the cloud's fails, and the other way round."""
        failures = []
        parts: list[Callable[[Group, Plan], Awaitable[None]]] = [
            self._tell_bounce,
            self._tell_cloud,
        ]
        for part in parts:
            try:
                await part(group, steps)
            except (CloudError, ServiceError) as error:
                failures.append(error)
        if failures:
            raise failures[0]

    async def _tell_bounce(self, _: Group, steps: Plan) -> None:
        if not (steps.reopen or steps.avoid or steps.drain):
            return
        bounce, config = self._env.peers.bounce(), self._config.swaps
        if steps.reopen:
            await bounce.UndrainHosts(api.UndrainHostsRequest(hosts=steps.reopen, owner=OWNER))
        for member in steps.avoid:
            await bounce.ScheduleHosts(
                api.ScheduleHostsRequest(
                    hosts=[member.host],
                    reason=drain_reason(self.name, member.id),
                    owner=drain_owner(self.name, member.id),
                )
            )
        for member in steps.drain:
            request = api.DrainHostsRequest(
                hosts=[member.host],
                reason=drain_reason(self.name, member.id),
                owner=drain_owner(self.name, member.id),
                evict_protected=config.evict_protected,
            )
            if config.HasField("fallback_percentage"):
                request.fallback_policy.percentage = config.fallback_percentage
            await bounce.DrainHosts(request)

    async def _tell_cloud(self, group: Group, steps: Plan) -> None:
        cloud, name, advice = self._cloud, self.name, steps.advice
        if steps.rebalancing is not None:
            await cloud.set_rebalancing(name, steps.rebalancing)
        if steps.protect_new is not None:
            await cloud.protect_new(name, steps.protect_new)
        if steps.protect:
            await cloud.protect(name, steps.protect, True)
        await self._resize(group, steps.shrink)
        for swap in steps.terminate:
            await self._require_leading()
            await cloud.terminate(swap.instance_id, shrink=swap.enlarges_group)
        if steps.unprotect:
            await cloud.protect(name, steps.unprotect, False)
        try:
            if steps.restore:
                await cloud.restore_mix(name, *steps.restore)
            if steps.switch:
                await cloud.switch(name, advice.market, advice.max_price)
                message = f"now launches {market_name(advice.market)}: {advice.reason}"
                self._announce(PendingEvent("spot.switched", message))
        except CloudError:
            await self._resize(group, steps.grow)  # Any replacement is better than none.
            raise
        await self._resize(group, steps.grow)

    async def _require_leading(self) -> None:
        """The cloud cannot refuse a deposed replica, as our own services do. The store can."""
        await self._env.store.commit()

    async def _resize(self, group: Group, sizes: Sizes | None) -> None:
        if sizes is not None:
            await self._require_leading()
            await self._cloud.resize(
                self.name,
                None if sizes.desired == group.desired else sizes.desired,
                None if sizes.max == group.max_size else sizes.max,
            )
