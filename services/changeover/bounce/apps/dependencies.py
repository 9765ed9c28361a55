"""Whether the apps that an app depends on are ready for it to roll out, or to grow."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from changeover import api
from changeover.bounce.apps import rollouts
from changeover.bounce.apps.dependency_graph import DependencyGraph
from changeover.internal.v1.state_pb2 import AppState
from changeover.specs.units import nanos


class _Trouble(NamedTuple):
    name: str
    what: str
    stuck: bool


class Dependencies(NamedTuple):
    """Every app, as a dependency. Going back never waits for one, and nor does a repair."""

    states: Mapping[str, AppState]
    statuses: Mapping[str, api.AppStatus]
    graph: DependencyGraph

    def holding_rollout(self, app: api.App) -> list[api.Blocker]:
        if app.rollout.state != api.Rollout.STATE_ACTIVE or rollouts.is_going_back(app):
            return []
        return [_blocker(app, trouble) for trouble in self._for_rollout(app)]

    def holding_growth(self, state: AppState) -> list[api.Blocker]:
        if not state.HasField("growing_from") or rollouts.is_going_back(state.app):
            return []
        return [_blocker(state.app, trouble) for trouble in self._for_growth(state)]

    def _for_rollout(self, app: api.App) -> Iterator[_Trouble]:
        for wanted, names in self.graph.depended_on(app.spec).items():
            if not names:
                yield _Trouble(wanted, "which does not exist", stuck=True)
            for name in names:
                other = self.states[name].app
                ended_before = 0 < nanos(other.rollout.end_time) <= nanos(app.rollout.start_time)
                is_unfinished = rollouts.was_given_up(other.rollout) and (
                    other.version != other.stable_version
                )
                if other.rollout.rollback_version and not ended_before:
                    yield _Trouble(name, "which was rolled back", stuck=True)
                elif rollouts.is_live(other.rollout):
                    yield self._under_way(name, "rolling out")
                elif other.deleting or is_unfinished:
                    yield _Trouble(name, "whose rollout did not finish", stuck=True)
                elif self.states[name].HasField("growing_from"):
                    yield self._under_way(name, "scaling up")

    def _for_growth(self, state: AppState) -> Iterator[_Trouble]:
        """An app that is running already waits only for what is itself on its way up."""
        for wanted, names in self.graph.depended_on(state.app.spec).items():
            others = [self.states[name] for name in names]
            if not state.growing_from and not any(other.app.spec.instances for other in others):
                what = "which is scaled to 0" if names else "which does not exist"
                yield _Trouble(wanted, what, stuck=True)
            for name, other in zip(names, others, strict=True):
                if other.HasField("growing_from"):
                    yield self._under_way(name, "scaling up")
                elif other.app.spec.instances and not other.app.stable_version:
                    yield self._under_way(name, "on its first deploy")

    def _under_way(self, name: str, doing: str) -> _Trouble:
        status = self.statuses.get(name, api.AppStatus())
        is_current = status.observed_revision == self.states[name].app.revision
        if is_current and status.phase == api.AppStatus.PHASE_STUCK:
            return _Trouble(name, "which is blocked", stuck=True)
        return _Trouble(name, f"which is still {doing}", stuck=False)


def _blocker(app: api.App, trouble: _Trouble) -> api.Blocker:
    message = f"{app.spec.name} depends on {trouble.name}, {trouble.what}"
    return api.Blocker(kind=api.Blocker.KIND_DEPENDENCY, message=message, stuck=trouble.stuck)
