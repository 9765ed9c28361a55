"""The stored one-offs."""

from changeover import api
from changeover.bounce.one_offs import step
from changeover.internal.v1.state_pb2 import AppState, OneOffState
from changeover.runtime.environment import Environment
from changeover.runtime.errors import not_found
from changeover.runtime.work_queue import WorkQueue
from changeover.specs.apps import before_rollout_timeout
from changeover.specs.units import duration, nanos, timestamp

_KEPT_FOR_EACH_APP = 20


class OneOffs:
    """Those under way, and each app's latest. Saving one under way puts it down to be looked at."""

    def __init__(self, env: Environment) -> None:
        self.by_id = env.store.load("one_off", OneOffState)
        self.by_task: dict[str, OneOffState] = {}  # Those under way.
        self.to_look_at = WorkQueue(env.clock)
        self._env = env
        self._by_app: dict[str, dict[str, OneOffState]] = {}
        for state in self.by_id.values():
            self._index(state)

    def named(self, one_off_id: str) -> OneOffState:
        if one_off_id not in self.by_id:
            raise not_found("one-off", one_off_id)
        return self.by_id[one_off_id]

    def of(self, app: str) -> list[OneOffState]:
        return list(self._by_app.get(app, {}).values())

    def create(
        self, app: AppState, version: str, command: str, timeout: int, actor: str
    ) -> OneOffState:
        group = step.group_for(app, version, command)
        task_id = f"{group.app}.{self._env.new_id()}"
        one_off = api.OneOff(
            id=task_id,
            task_id=task_id,
            app=app.app.spec.name,
            version=version,
            command=command,
            state=api.OneOff.STATE_PENDING,
            actor=actor,
            create_time=timestamp(self._env.clock()),
            timeout=duration(timeout),
        )
        state = OneOffState(one_off=one_off, group=group, app_uid=app.app.uid)
        self.save(state)
        message = f"running {task_id} at version {version}"
        self._env.events.record("one_off.started", message, app=one_off.app, actor=actor)
        return state

    def ask_before_rollout(self, app: AppState) -> None:
        """One at a time for each app: a migration that has begun is left to finish."""
        known = [each.one_off for each in self.of(app.app.spec.name)]
        if not any(each.before_rollout and step.is_live(each) for each in known):
            settings, rollout = app.app.spec.before_rollout, app.app.rollout
            timeout = before_rollout_timeout(settings)
            state = self.create(app, app.app.version, settings.command, timeout, rollout.actor)
            state.one_off.before_rollout = True
            self.save(state)

    def give_new_task(self, state: OneOffState) -> None:
        del self.by_task[state.one_off.task_id]
        state.one_off.task_id = f"{state.group.app}.{self._env.new_id()}"
        state.one_off.state = api.OneOff.STATE_PENDING
        self._store(state)

    def save(self, state: OneOffState) -> None:
        self._store(state)
        if step.is_live(state.one_off):
            self.to_look_at.soon(state.one_off.id)
            return
        ended = [each.one_off for each in self.of(state.one_off.app)]
        ended = [each for each in ended if not step.is_live(each)]
        ended.sort(key=lambda each: nanos(each.end_time))
        for old in ended[:-_KEPT_FOR_EACH_APP]:
            del self.by_id[old.id], self._by_app[old.app][old.id]
            self._env.store.delete("one_off", old.id)

    def _store(self, state: OneOffState) -> None:
        self.by_id[state.one_off.id] = state
        self._index(state)
        self._env.store.put("one_off", state.one_off.id, state)

    def _index(self, state: OneOffState) -> None:
        one_off = state.one_off
        self._by_app.setdefault(one_off.app, {})[one_off.id] = state
        if step.is_live(one_off):
            self.by_task[one_off.task_id] = state
        else:
            self.by_task.pop(one_off.task_id, None)
