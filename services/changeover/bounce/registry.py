"""The stored apps, their latest statuses, and who is told when either changes."""

from collections import Counter
from collections.abc import Callable

from changeover import api
from changeover.bounce import OWNER
from changeover.bounce.apps import admission, canary_steps
from changeover.bounce.apps.backoff import Streaks
from changeover.bounce.apps.dependency_graph import DependencyGraph
from changeover.bounce.apps.rollouts import PendingEvent
from changeover.bounce.deleted_apps import DeletedApps
from changeover.fastcore import TaskFacts
from changeover.internal.v1.state_pb2 import AppState
from changeover.runtime.environment import Environment
from changeover.runtime.errors import not_found
from changeover.runtime.mirror import ClusterMirror
from changeover.runtime.rpc.watch import Feed
from changeover.runtime.work_queue import WorkQueue
from changeover.specs.predicates import copy_of, has_obstacle

_SAVES_BEFORE_COMPACTING = 10


class AppRegistry:
    """Every app that the bounce service runs. Saving one puts it down to be planned."""

    def __init__(
        self, env: Environment, mirror: ClusterMirror, states: dict[str, AppState]
    ) -> None:
        self.mirror = mirror
        self.states = states
        self.graph = DependencyGraph(state.app.spec for state in states.values())
        self.deleted = DeletedApps(env)
        self.statuses: dict[str, api.AppStatus] = {}
        self.to_plan = WorkQueue(env.clock)
        self.feed = Feed[str](env.clock)
        self.listeners: list[Callable[[str], None]] = []  # Of any change to the app of that name.
        self.state_listeners: list[Callable[[str], None]] = []  # Of those that are stored.
        self._env = env
        self._said_stuck: set[str] = set()
        self._saves = Counter[str]()  # Since each state was last compacted.
        self._streaks: dict[str, Streaks] = {}

    def named(self, name: str) -> AppState:
        if name not in self.states:
            raise not_found("app", name, self.states)
        return self.states[name]

    async def admit(self, given: api.AppSpec) -> tuple[AppState, api.AppSpec]:
        """The app as it is, or a new one that is not saved yet; and the spec, checked and whole."""
        await self.mirror.reach()
        spec = admission.completed(given, self.states.get(given.name))
        admission.fit_to_cluster(spec, self.mirror)
        admission.check_among(spec, self.states, self.graph, self.mirror)
        return self.states.get(spec.name) or AppState(app=api.App(uid=self._env.new_id())), spec

    def owns(self, task: TaskFacts) -> bool:
        """A name alone proves nothing: another scheduler's task may have that of one of ours."""
        return task.owner == OWNER and task.app in self.states

    def described(self, state: AppState) -> api.App:
        app = copy_of(state.app)
        app.status.CopyFrom(self.statuses.get(app.spec.name, api.AppStatus()))
        return app

    def streaks_of(self, state: AppState) -> Streaks:
        name = state.app.spec.name
        if name not in self._streaks or not self._streaks[name].is_current(state):
            self._streaks[name] = Streaks(state)
        return self._streaks[name]

    def is_steady(self, name: str) -> bool:
        status = self.statuses.get(name)
        return (
            status is not None
            and status.phase == api.AppStatus.PHASE_STEADY
            and status.observed_revision == self.states[name].app.revision
        )

    def save(self, state: AppState, event: PendingEvent | None = None, actor: str = "") -> None:
        name = state.app.spec.name
        self.states[name] = state
        self.graph.put(state.app.spec)
        self._saves[name] += 1
        self._env.store.put("app", name, state)
        if event:
            self._env.events.record(event.kind, event.message, app=name, actor=actor)
            if event.kind == "canary.promoted" or not canary_steps.current(state.app):
                self._forget_canary_wait(name)
        for task_id in state.replacements:
            self.mirror.refresh(task_id)
        self._state_changed(name)
        self.to_plan.soon(name)

    def compacted(self, name: str) -> AppState:
        """A message keeps the memory of all that was ever written to it, until it is copied."""
        if self._saves[name] >= _SAVES_BEFORE_COMPACTING:
            self.states[name] = copy_of(self.states[name])
            del self._saves[name]
        return self.states[name]

    def forget(self, name: str) -> None:
        self.deleted.keep(self.states.pop(name))
        self.graph.remove(name)
        del self._saves[name]
        self.statuses.pop(name, None)
        self._streaks.pop(name, None)
        self._said_stuck.discard(name)
        self.mirror.refresh_app(name)
        self._env.store.delete("app", name)
        self._env.events.record("app.deleted", "the app is deleted", app=name)
        self._state_changed(name)

    def publish(self, name: str, status: api.AppStatus) -> None:
        before = self.statuses.get(name, api.AppStatus())
        if status == before:
            return
        self.statuses[name] = status
        self._changed(name)
        # A verdict that is only being looked at again is not news when it comes back.
        if not has_obstacle(status.blockers):
            self._said_stuck.discard(name)
        if status.phase == api.AppStatus.PHASE_STUCK and name not in self._said_stuck:
            self._said_stuck.add(name)
            reasons = "; ".join(blocker.message for blocker in status.blockers if blocker.stuck)
            self._env.events.record("app.stuck", reasons, app=name)

    def _forget_canary_wait(self, name: str) -> None:
        """Until the next plan, watchers would see the new step beside the reason of the old one."""
        status = self.statuses.get(name, api.AppStatus())
        others = [each for each in status.blockers if each.kind != api.Blocker.KIND_CANARY]
        if len(others) < len(status.blockers):
            self.statuses[name] = status = copy_of(status)
            del status.blockers[:]
            status.blockers.extend(others)

    def _state_changed(self, name: str) -> None:
        self._changed(name)
        for listener in self.state_listeners:
            listener(name)

    def _changed(self, name: str) -> None:
        self.feed.touch(name)
        for listener in self.listeners:
            listener(name)
