"""The loop that launches each one-off's task once, follows it, and stops it through the gate."""

import asyncio
from collections.abc import Mapping

from changeover import api
from changeover.bounce.apps import before_rollout
from changeover.bounce.maintenance.drain_step import force_of
from changeover.bounce.one_offs import step
from changeover.bounce.one_offs.registry import OneOffs
from changeover.bounce.registry import AppRegistry
from changeover.fastcore import TaskFacts
from changeover.internal.v1.state_pb2 import AppState, OneOffState
from changeover.runtime.environment import Environment
from changeover.runtime.errors import Code, ServiceError
from changeover.runtime.mirror import Changes
from changeover.specs.one_offs import ONE_OFF
from changeover.specs.predicates import copy_of
from changeover.specs.units import SECOND, timestamp

_RETRY = 2 * SECOND
_LOG_BYTES, _LOG_LINES = 1000, 10


class OneOffLoop:
    """Each look is a task of its own, so that a slow log or launch holds up no other one-off."""

    def __init__(
        self,
        env: Environment,
        apps: AppRegistry,
        one_offs: OneOffs,
        drains: Mapping[str, api.Drain],
    ) -> None:
        self._env = env
        self._apps = apps
        self._one_offs = one_offs
        self._drains = drains
        self._mirror = apps.mirror
        self._queue = one_offs.to_look_at  # Of one-offs' ids, and of tasks that have none.
        self._under_way: dict[str, bool] = {}  # Whether news has come during the look.
        self._cluster = env.peers.cluster()
        self._offers = env.peers.offers()
        self._sla = env.peers.sla()
        apps.listeners.append(self._follow_app)
        apps.mirror.listeners.append(self._follow_cluster)

    async def run(self) -> None:
        for state in self._one_offs.by_task.values():
            self._queue.soon(state.one_off.id)
        async with asyncio.TaskGroup() as group:
            while True:
                for name in await self._queue.due():
                    is_under_way = self._under_way[name] = name in self._under_way
                    if not is_under_way:
                        group.create_task(self._look(name))

    async def _look(self, name: str) -> None:
        try:
            await self._mirror.reach()
            state, task = self._one_offs.by_id.get(name), self._mirror.live_task(name)
            if state and step.is_live(state.one_off):
                await self._step(state)
            elif task and name not in self._one_offs.by_task:  # A late launch, or a pod's sidecars.
                await self._stop(task, api.Force(reason="its one-off has ended", actor=ONE_OFF))
        except Exception as error:
            if not isinstance(error, ServiceError):
                self._env.report_bug(error, one_off=name)
            self._queue.after(name, _RETRY)
        if self._under_way.pop(name):
            self._queue.soon(name)

    async def _step(self, state: OneOffState) -> None:
        one_off, now = state.one_off, self._env.clock()
        app, task = self._app_of(state), self._mirror.tasks.get(one_off.task_id)
        stop_reason = step.reason_to_stop(one_off, app is None or app.app.deleting, now)
        if ending := step.ending_of(one_off, task, stop_reason):
            await self._end(state, ending)
        elif task is None:
            await self._launch(state)
        elif step.was_turned_away(task):
            self._one_offs.give_new_task(state)
            self._queue.after(one_off.id, _RETRY)
        else:
            self._note(state, api.OneOff.STATE_RUNNING, task.record().message)
            drain = self._drains.get(task.host)
            if stop_reason:
                await self._stop(task, api.Force(reason=f"it {stop_reason}", actor=ONE_OFF))
            elif force := force_of(drain, now):
                await self._stop(task, force)
            # A drain's deadline can be set or brought forward at any time.
            self._queue.at(
                one_off.id, now + _RETRY if drain or stop_reason else step.deadline_of(one_off)
            )

    async def _launch(self, state: OneOffState) -> None:
        """The id is stored, so asking again after any error launches nothing twice."""
        request = api.PlaceTasksRequest(groups=[state.group], min_revision=self._mirror.revision)
        request.groups[0].tasks.add(id=state.one_off.task_id)
        await self._env.store.commit()
        try:
            response = await self._offers.PlaceTasks(request)
        except ServiceError as error:
            if error.code != Code.INVALID_ARGUMENT:
                raise
            await self._end(state, step.Ending(f"was refused: {error.message}"))
            return
        await self._mirror.reach(response.revision)
        if response.groups[0].unplaced_task_ids:
            self._note(state, api.OneOff.STATE_PENDING, response.groups[0].blocker.message)
        self._queue.after(state.one_off.id, _RETRY)

    async def _stop(self, task: TaskFacts, force: api.Force) -> None:
        """It serves nobody, so no SLA covers it, and the gate records it as forced."""
        if not task.is_condemned:
            await self._env.store.commit()  # Or a restart could forget why it was stopped.
            removal = api.Removal(task_id=task.id, cause=api.CAUSE_DELETE, force=force)
            request = api.KillTasksRequest(holder=ONE_OFF, min_revision=self._mirror.revision)
            request.apps.add(app=task.app, removals=[removal])
            await self._sla.KillTasks(request)
            self._queue.after(task.id, _RETRY)

    async def _end(self, state: OneOffState, ending: step.Ending) -> None:
        """Its result, and what that does to the rollout, are stored together."""
        one_off, has_succeeded = state.one_off, ending.exit_status == 0
        log = (
            await self._end_of_log(one_off) if one_off.before_rollout and not has_succeeded else ""
        )
        now = self._env.clock()
        one_off.state = one_off.STATE_SUCCEEDED if has_succeeded else one_off.STATE_FAILED
        one_off.message = ending.message
        one_off.end_time.CopyFrom(timestamp(now))
        if ending.exit_status is not None:
            one_off.exit_status = ending.exit_status
        state.ClearField("group")
        self._one_offs.save(state)
        kind = "one_off.succeeded" if has_succeeded else "one_off.failed"
        self._env.events.record(kind, f"{one_off.task_id} {ending.message}", app=one_off.app)
        if one_off.before_rollout and (app := self._app_of(state)):
            app = copy_of(app)
            self._apps.save(app, before_rollout.conclude(app, one_off, log, now))
        self._queue.soon(one_off.task_id)

    async def _end_of_log(self, one_off: api.OneOff) -> str:
        request = api.ReadLogRequest(task_id=one_off.task_id, max_bytes=_LOG_BYTES)
        try:
            log = (await self._cluster.ReadLog(request)).data
        except ServiceError:  # The failure stands without it.
            return ""
        return "\n".join(log.decode(errors="replace").strip().splitlines()[-_LOG_LINES:])

    def _note(self, state: OneOffState, stage: api.OneOff.State.ValueType, message: str) -> None:
        one_off = state.one_off
        if (one_off.state, one_off.message) != (stage, message):
            one_off.state, one_off.message = stage, message
            self._one_offs.save(state)
        app = self._app_of(state)
        if one_off.before_rollout and app and before_rollout.note(app.app, one_off):
            self._apps.save(app)

    def _app_of(self, state: OneOffState) -> AppState | None:
        app = self._apps.states.get(state.one_off.app)
        return app if app and app.app.uid == state.app_uid else None

    def _follow_app(self, name: str) -> None:
        app = self._apps.states.get(name)
        if app is None or app.app.deleting:
            for state in self._one_offs.of(name):
                self._queue.soon(state.one_off.id)

    def _follow_cluster(self, changes: Changes) -> None:
        for task in changes.tasks:
            if task.owner == ONE_OFF:
                state = self._one_offs.by_task.get(task.id)
                self._queue.soon(state.one_off.id if state else task.id)
        for host in changes.hosts if self._one_offs.by_task else ():
            for task in self._mirror.tasks_on(host):
                if state := self._one_offs.by_task.get(task.id):
                    self._queue.soon(state.one_off.id)
