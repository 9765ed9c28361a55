"""Which groups are managed, and how: the config, under what operators have said since."""

from collections.abc import Callable, Sequence

from changeover import api
from changeover.internal.v1.capacity_pb2 import FleetState
from changeover.runtime.environment import Environment
from changeover.specs.text import listed


class Settings:
    """The settings in force."""

    def __init__(self, env: Environment) -> None:
        self.listeners: list[Callable[[], None]] = []
        self._env = env
        self._config = env.config.capacity
        self._state = env.store.load("fleet", FleetState).get("fleet", FleetState())
        if not self._config.tags:
            self._state.ClearField("tagged")
        self.groups = self._managed()

    @property
    def enabled(self) -> bool:
        return not self._state.disabled

    @property
    def dry_run(self) -> bool:
        return self._state.dry_run if self._state.HasField("dry_run") else self._config.dry_run

    @property
    def touched(self) -> Sequence[str]:
        return self._state.touched

    def manages(self, group: str) -> bool:
        return group in self.groups

    def described(self) -> api.SpotSettings:
        return api.SpotSettings(
            enabled=self.enabled,
            dry_run=self.dry_run,
            groups=self.groups,
            removed_groups=self._state.removed,
            region=self._config.region,
        )

    def update(self, request: api.UpdateSpotSettingsRequest, actor: str) -> None:
        state, changes = self._state, []
        if request.HasField("enabled") and request.enabled != self.enabled:
            state.disabled = not request.enabled
            changes.append(f"spot is {'on' if request.enabled else 'off'}")
        if request.HasField("dry_run"):
            if request.dry_run != self.dry_run:
                changes.append(f"dry run is {'on' if request.dry_run else 'off'}")
            state.dry_run = request.dry_run
            if state.dry_run == self._config.dry_run:
                state.ClearField("dry_run")  # So that the config file has a say again.
        if added := [name for name in request.add_groups if not self.manages(name)]:
            changes.append(f"added {listed(added)}")
        if removed := [name for name in request.remove_groups if self.manages(name)]:
            changes.append(f"removed {listed(removed)}")
        state.added[:] = sorted({*state.added, *request.add_groups} - {*request.remove_groups})
        state.removed[:] = sorted({*state.removed, *request.remove_groups} - {*request.add_groups})
        if changes:
            self._env.events.record("spot.settings_changed", "; ".join(changes), actor=actor)
        self._changed()

    def set_tagged(self, groups: Sequence[str]) -> None:
        if sorted(groups) != self._state.tagged:
            self._state.tagged[:] = sorted(groups)
            self._changed()

    def set_touched(self, group: str, is_touched: bool) -> None:
        if is_touched != (group in self._state.touched):
            self._state.touched[:] = sorted({*self._state.touched} ^ {group})
            self._env.store.put("fleet", "fleet", self._state)

    def _changed(self) -> None:
        self._env.store.put("fleet", "fleet", self._state)
        self.groups = self._managed()
        for listener in self.listeners:
            listener()

    def _managed(self) -> list[str]:
        state = self._state
        named = {*self._config.groups, *state.added, *state.tagged} - {*state.removed}
        return sorted(named) if self._config.region else []
