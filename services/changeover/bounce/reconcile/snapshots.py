"""Takes apps' snapshots from the mirror, and puts down for planning the apps that news touches."""

from collections.abc import Iterable, Mapping, Sequence

from changeover import api
from changeover.bounce.apps import rollouts
from changeover.bounce.apps.dependencies import Dependencies
from changeover.bounce.gate_watch import GateWatch
from changeover.bounce.planning.snapshot import AppSnapshot, View, replaces_a_good_version
from changeover.bounce.registry import AppRegistry
from changeover.internal.v1.state_pb2 import AppState
from changeover.runtime.clock import Clock
from changeover.runtime.mirror import Changes
from changeover.specs.predicates import copy_of, is_draining


class Snapshots:
    """Keeps each app's snapshot until the app, its tasks or a host changes."""

    def __init__(
        self, clock: Clock, apps: AppRegistry, drains: Mapping[str, api.Drain], gate: GateWatch
    ) -> None:
        self._clock = clock
        self._apps = apps
        self._mirror = apps.mirror
        self._gate = gate
        self._view = View(
            apps.mirror.table,
            self._is_draining,
            drains,
            gate.permits,
            apps.mirror.hosts,
            gate.freeze_blocker,
            Dependencies(apps.states, apps.statuses, apps.graph),
            apps.streaks_of,
        )
        self._kept: dict[str, AppSnapshot] = {}
        self._dependents: dict[str, None] = {}  # Apps that are waiting for others.
        apps.listeners.append(self._follow_app)
        apps.mirror.listeners.append(self._follow_cluster)
        gate.listeners.append(self._follow_gate)
        gate.freeze_listeners.append(self._follow_freeze)

    def of(self, state: AppState) -> AppSnapshot:
        name, now = state.app.spec.name, self._clock()
        seen = self._kept.get(name)
        if seen is None or seen.state is not state or now >= seen.expires_at:
            seen = self._kept[name] = AppSnapshot(state, self._view, now)
            waits = (*seen.rollout_waits, *seen.growth_waits)
            if any(blocker.kind == api.Blocker.KIND_DEPENDENCY for blocker in waits):
                self._dependents[name] = None
        seen.now = now
        return seen

    async def refresh(self, states: Iterable[AppState]) -> None:
        """Make sure of the freeze, if one of these apps is about to begin a rollout."""
        if any(replaces_a_good_version(s.app) and not self.of(s).has_begun for s in states):
            await self._gate.refresh_freeze()

    def invalidate(self, name: str) -> None:
        self._kept.pop(name, None)

    def _replan(self, name: str) -> None:
        self.invalidate(name)
        if name in self._apps.states:
            self._apps.to_plan.soon(name)

    def _is_draining(self, host: str) -> bool:
        return host in self._mirror.hosts and is_draining(self._mirror.hosts[host])

    def _follow_app(self, name: str) -> None:
        self.invalidate(name)
        for dependent in self._apps.graph.dependents_of(name):
            if dependent in self._dependents:
                del self._dependents[dependent]
                self._replan(dependent)

    def _follow_gate(self, permits: Sequence[api.Permit]) -> None:
        for permit in permits:
            if permit.app in self._apps.states:
                self._mirror.refresh(permit.task_id)
                self._replan(permit.app)

    def _follow_freeze(self) -> None:
        for name, state in self._apps.states.items():
            if rollouts.is_live(state.app.rollout):
                self._replan(name)

    def _follow_cluster(self, changes: Changes) -> None:
        if changes.hosts or changes.connection:
            self._kept.clear()
        for name in changes.apps:
            self._replan(name)
        on_hosts = [task.app for host in changes.hosts for task in self._mirror.tasks_on(host)]
        for name in dict.fromkeys(on_hosts):
            self._replan(name)
            self._doubt_verdict(name)
        if changes.connection:
            self._apps.to_plan.sweep(self._apps.states)

    def _doubt_verdict(self, name: str) -> None:
        """That no step was legal says nothing now that one of the app's hosts has changed."""
        status = self._apps.statuses.get(name)
        if status and status.phase == api.AppStatus.PHASE_STUCK:
            status = copy_of(status)
            status.phase = api.AppStatus.PHASE_CHANGING
            for blocker in status.blockers:
                blocker.stuck = False
            self._apps.publish(name, status)
