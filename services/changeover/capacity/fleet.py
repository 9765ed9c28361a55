"""Finds the groups, and keeps a loop running for each."""

import asyncio

from changeover.capacity.cloud import CloudError, Instance
from changeover.capacity.group_controller import GroupController, Shared
from changeover.internal.v1.capacity_pb2 import GroupState, PriceHistory
from changeover.specs.units import SECOND, nanos

_BETWEEN_TRACES_SECONDS = 5


class Fleet:
    """Every managed group, each with its controller."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._env = env = shared.env
        self._config = env.config.capacity
        self._changed = asyncio.Event()
        self._unknown: set[str] = set()  # Instances that notices have named.
        self._has_unknown = asyncio.Event()
        states, histories = (
            env.store.load("group", GroupState),
            env.store.load("history", PriceHistory),
        )
        names = {*shared.settings.groups, *states, *histories, *shared.settings.touched}
        if not self._config.region:
            names.clear()
        self.controllers = {
            name: GroupController(
                shared, name, states.get(name, GroupState()), histories.get(name, PriceHistory())
            )
            for name in sorted(names)
        }
        self._to_start = list(self.controllers.values())
        shared.settings.listeners.append(self._follow_settings)
        shared.notices.listeners.append(self._follow_notice)

    def find(self, instance_id: str) -> tuple[str, Instance] | None:
        for name, controller in self.controllers.items():
            if controller.group and self._shared.settings.manages(name):
                for instance in controller.group.instances:
                    if instance.id == instance_id:
                        return name, instance
        return None

    async def run(self) -> None:
        async with asyncio.TaskGroup() as loops:
            while True:
                self._changed.clear()
                while self._to_start:
                    loops.create_task(self._keep(self._to_start.pop(0)))
                await self._changed.wait()

    async def discover(self) -> None:
        """A failure leaves the groups that were last found."""
        tags = dict(sorted(self._config.tags.items()))
        while tags:
            try:
                found = await self._shared.cloud.find_groups(tags)
                self._shared.settings.set_tagged(found)
                wanted = ", ".join(f"{key}={value}" for key, value in tags.items())
                failure = None if found else CloudError(f"no group has the tags {wanted}")
            except CloudError as error:
                failure = error
            self._shared.errors.report("discovery", failure)
            await asyncio.sleep(nanos(self._config.interval) / SECOND)

    async def trace_notices(self) -> None:
        """An instance that no group is known to have may have been launched since the last look.

        Most are other people's, as the queue has the whole region's, so one call asks about many.
        """
        while True:
            await self._has_unknown.wait()
            self._has_unknown.clear()
            asked = sorted(self._unknown.intersection(self._shared.notices.current()))
            self._unknown.clear()
            try:
                for name in await self._shared.cloud.groups_of(asked):
                    if name in self.controllers:
                        self.controllers[name].wake()
                self._shared.errors.report("tracing", None)
            except CloudError as error:
                self._shared.errors.report("tracing", error)
                self._unknown.update(asked)
                self._has_unknown.set()
            await asyncio.sleep(_BETWEEN_TRACES_SECONDS)

    async def _keep(self, controller: GroupController) -> None:
        await controller.run()
        del self.controllers[controller.name]
        self._env.store.delete("group", controller.name)
        self._env.store.delete("history", controller.name)
        self._shared.errors.forget("group", controller.name)
        self._env.events.record("spot.released", f"group {controller.name} is its owner's again")
        self._shared.prices.set_needs(controller.name, [])
        self._add_keepers()  # It may have been added again meanwhile.

    def _add_keepers(self) -> None:
        for name in self._shared.settings.groups:
            if name not in self.controllers:
                self.controllers[name] = GroupController(
                    self._shared, name, GroupState(), PriceHistory()
                )
                self._to_start.append(self.controllers[name])
                self._changed.set()

    def _follow_settings(self) -> None:
        self._add_keepers()
        for controller in self.controllers.values():
            controller.wake()

    def _follow_notice(self, instance_id: str) -> None:
        if found := self.find(instance_id):
            self.controllers[found[0]].wake()
        else:
            self._unknown.add(instance_id)
            self._has_unknown.set()
