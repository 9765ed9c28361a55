"""The loop that takes every changed app one step towards what was last asked for.

It is the only writer to the cluster. Each step is one batched call for all the apps of a pass, and
is planned on a view that already shows the step before it.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from changeover import api
from changeover.bounce import OWNER
from changeover.bounce.apps.edits import sla_record
from changeover.bounce.maintenance.drain_step import removal_from
from changeover.bounce.one_offs.registry import OneOffs
from changeover.bounce.planning import diagnosis, planner, progress
from changeover.bounce.planning.feedback import Feedback, is_crowded
from changeover.bounce.planning.planner import Plan
from changeover.bounce.planning.snapshot import AppSnapshot
from changeover.bounce.planning.starts import Start
from changeover.bounce.reconcile.launches import Launches
from changeover.bounce.reconcile.removals import Removals
from changeover.bounce.reconcile.room import Room
from changeover.bounce.reconcile.snapshots import Snapshots
from changeover.bounce.registry import AppRegistry
from changeover.bounce.traffic.sync import Traffic
from changeover.fastcore import NEVER
from changeover.internal.v1.state_pb2 import AppState
from changeover.runtime.environment import Environment
from changeover.runtime.errors import Code, ServiceError
from changeover.specs.units import MINUTE, SECOND, nanos

_RETRY = SECOND // 2
_REFRESH_REFUSALS = 2 * SECOND  # The gate goes ahead by itself; this keeps its reasons current.
_RETRY_PLACEMENT = 5 * SECOND
_BACKSTOP = MINUTE
_APPS_PER_PASS = 100
_TASKS_PER_PASS = 2000
# The more apps wait, the less often each is looked at, so that waiting costs the same in all.
_PAUSE_PER_WAITING_APP = SECOND // 20
# Refusals that one app's part in a call can bring upon all of it.
_ABOUT_THE_REQUEST = (Code.INVALID_ARGUMENT, Code.INTERNAL, Code.RESOURCE_EXHAUSTED)


@dataclass
class _Work:
    """One app's part in a pass."""

    state: AppState
    name: str
    feedback: Feedback
    latest: tuple[AppSnapshot, Feedback, Plan] | None = None  # A plan, and what it was made from.
    expires_at: int = NEVER  # When time alone changes what the pass began with.
    interruption: api.Blocker | None = None  # Why nothing more is done for it in this pass.


_Step = Callable[[list[_Work]], Awaitable[None]]


class Reconciler:
    """Carries out each app's plan, and publishes its status."""

    def __init__(
        self,
        env: Environment,
        apps: AppRegistry,
        snapshots: Snapshots,
        traffic: Traffic,
        one_offs: OneOffs,
    ) -> None:
        self._env = env
        self._apps = apps
        self._snapshots = snapshots
        self._traffic = traffic
        self._one_offs = one_offs
        self._mirror = apps.mirror
        self._cluster = env.peers.cluster()
        self._offers = env.peers.offers()
        self._launches = Launches(env, apps.mirror)
        self._removals = Removals(env, apps.mirror, OWNER, apps.states)
        self._room = Room(env, apps, snapshots)
        self._progress: dict[str, progress.Progress] = {}
        self._braked: set[str] = set()
        self._waiting: set[str] = set()  # For the gate, or for room.

    async def run(self) -> None:
        self._apps.to_plan.sweep(self._apps.states)
        while True:
            names = await self._apps.to_plan.due(_APPS_PER_PASS)
            await self._pass(self._take_some(names))

    def _take_some(self, names: list[str]) -> list[_Work]:
        """As many as can be handled without keeping callers waiting. The rest are put back."""
        batch, load = list[_Work](), 0
        for name in filter(self._apps.states.__contains__, names):
            state = self._apps.compacted(name)
            size, status = state.app.spec.instances, self._apps.statuses.get(name)
            # Roughly: what it lacks, or one wave of a bounce.
            load += max(size - (status.available if status else 0), size // 4)
            if batch and load > _TASKS_PER_PASS:
                self._apps.to_plan.soon(name)
                continue
            feedback = Feedback(self._room.lacking.get(name), is_braked=name in self._braked)
            batch.append(_Work(state, name, feedback))
        return batch

    async def _pass(self, batch: list[_Work]) -> None:
        self._room.begin_pass()
        for step in (
            self._conclude,
            self._write_records,
            self._run_before_rollout,
            self._tidy,
            self._start,
            self._stop,
            self._finish_deleting,
        ):
            await self._take(step, batch)
        for work in filter(self._is_current, batch):
            try:
                self._report(work)
            except Exception as error:
                self._report_interruption(work, self._blocker_from(error, work))
        for work in batch:
            self._snapshots.invalidate(work.name)

    async def _take(self, step: _Step, batch: list[_Work]) -> None:
        """If one app may be to blame for a failure, halve the batch until it stands alone."""
        batch = self._workable(batch)
        try:
            if batch:
                await step(batch)
        except Exception as error:
            is_everyones = isinstance(error, ServiceError) and error.code not in _ABOUT_THE_REQUEST
            if len(batch) > 1 and not is_everyones:
                await self._take(step, batch[: len(batch) // 2])
                await self._take(step, batch[len(batch) // 2 :])
                return
            for work in batch:
                work.interruption = self._blocker_from(error, work)

    def _is_current(self, work: _Work) -> bool:
        """A request replaces an app's state with a new one, and puts it down for the next pass."""
        return self._apps.states.get(work.name) is work.state

    def _workable(self, batch: list[_Work]) -> list[_Work]:
        return [work for work in batch if not work.interruption and self._is_current(work)]

    def _plan(self, work: _Work) -> tuple[AppSnapshot, Plan]:
        app = self._snapshots.of(work.state)
        if (traffic := self._traffic.blockers_of(work.name)) or work.feedback.traffic:
            work.feedback = replace(work.feedback, traffic=traffic)
        if work.latest is None or work.latest[:2] != (app, work.feedback):
            work.latest = app, work.feedback, planner.plan(app, work.feedback)
        return app, work.latest[2]

    # The steps of a pass

    async def _conclude(self, batch: list[_Work]) -> None:
        for work in batch:
            app = work.state.app
            if not (app.deleting and self._mirror.connected) or self._mirror.tasks_of(work.name):
                work.interruption = self._mirror.disconnection(app.spec.cluster)
        await self._snapshots.refresh(work.state for work in self._workable(batch))
        for work in self._workable(batch):
            snapshot = self._snapshots.of(work.state)
            work.expires_at = snapshot.expires_at
            if event := progress.conclude(snapshot):
                self._apps.save(work.state, event)
        await self._env.store.settle()

    async def _write_records(self, batch: list[_Work]) -> None:
        errors = await self._removals.write_records([sla_record(work.state.app) for work in batch])
        for work in batch:
            error = errors.get(work.name)
            # An app can be deleted without a record of its own.
            if error and not (error.reason == "OTHER_OWNER" and work.state.app.deleting):
                work.interruption = self._blocker_from(error, work)

    async def _run_before_rollout(self, batch: list[_Work]) -> None:
        for work in batch:
            if self._plan(work)[1].runs_before_rollout:
                self._one_offs.ask_before_rollout(work.state)

    async def _tidy(self, batch: list[_Work]) -> None:
        plans = [self._plan(work)[1] for work in batch]
        await self._removals.release([name for plan in plans for name in plan.revivals])
        if slots := {name: slot for plan in plans for name, slot in plan.renumbering.items()}:
            response = await self._cluster.RenumberTasks(api.RenumberTasksRequest(slots=slots))
            await self._mirror.reach(response.revision)

    async def _start(self, batch: list[_Work]) -> None:
        wanted = [(app, _starts_for_one_pass(app, plan)) for app, plan in map(self._plan, batch)]
        repeated = [work.name for work in batch if work.name in self._launches.in_doubt]
        try:
            blockers = await self._launches.start(wanted)
        except ServiceError as error:
            if error.code in _ABOUT_THE_REQUEST:
                raise
            for work, (_, starts) in zip(batch, wanted, strict=True):
                if starts or work.name in self._launches.in_doubt:
                    work.interruption = self._blocker_from(error, work)
            return
        for work in batch:
            work.feedback = work.feedback.with_placement(blockers.get(work.name))
        for name in repeated:  # Their own plans have yet to be carried out.
            if blockers.get(name, api.Blocker()).kind != api.Blocker.KIND_ERROR:
                self._apps.to_plan.soon(name)

    async def _stop(self, batch: list[_Work]) -> None:
        wanted = {}
        for work in batch:
            try:
                wanted[work.name] = await self._removals_for(work)
            except ServiceError as error:
                work.interruption = self._blocker_from(error, work)
        batch = self._workable(batch)
        refusals = await self._removals.ask({work.name: wanted[work.name] for work in batch})
        for work in batch:
            work.feedback = work.feedback.with_refusals(refusals.get(work.name, ()))
            (self._braked.add if work.feedback.is_braked else self._braked.discard)(work.name)

    async def _removals_for(self, work: _Work) -> list[api.Removal]:
        app, plan = self._plan(work)
        while plan.question:
            work.feedback = await planner.answer(
                plan.question, app, work.feedback, self._room.preview
            )
            plan = planner.plan(app, work.feedback)
        work.feedback = work.feedback.with_placement(plan.placement)
        if plan.placement and is_crowded(plan.placement) and any(b.stuck for b in plan.blockers):
            is_coming = await self._room.is_coming(app, plan.placement)
            work.feedback = replace(work.feedback, room_is_coming=is_coming)
        return [
            removal_from(app.drains.get(app.tasks[task_id].host), task_id, cause, force)
            for task_id, cause, force in plan.removals
        ]

    async def _finish_deleting(self, batch: list[_Work]) -> None:
        for work in batch:
            app = work.state.app
            if (
                app.deleting
                and self._is_current(work)
                and self._snapshots.of(work.state).is_at_rest
            ):
                if not work.state.is_releasing_data:  # From here on, an undelete has to wait.
                    work.state.is_releasing_data = True
                    self._apps.save(work.state)
                if app.spec.task.volumes:
                    await self._env.store.commit()
                    request = api.ReleaseClaimsRequest(app=work.name, app_uid=app.uid)
                    await self._offers.ReleaseClaims(request)
                await self._removals.delete_record(work.name)
                self._progress.pop(work.name, None)
                self._waiting.discard(work.name)
                self._braked.discard(work.name)
                self._room.note(work.name, None)
                self._apps.forget(work.name)

    # After a pass

    def _report(self, work: _Work) -> None:
        queue, before = self._apps.to_plan, self._progress.pop(work.name, None)
        if work.interruption:
            if before:
                self._progress[work.name] = before.stopped(self._env.clock())
            self._report_interruption(work, work.interruption)
            return
        self._room.note(work.name, work.feedback.placement)
        if work.expires_at <= self._env.clock():
            queue.soon(work.name)
        if queue.is_ready(work.name):
            work.feedback = replace(work.feedback, is_overtaken=True)
        app, plan = self._plan(work)
        if following := progress.follow(before, app, plan):
            self._progress[work.name] = following
        deadline = following.deadline if following else NEVER
        if deadline <= app.now:
            self._apps.save(work.state, progress.time_out(app, plan))
            return
        self._apps.publish(work.name, diagnosis.status_of(app, plan.blockers))
        is_waiting = work.feedback.refusals or plan.placement
        (self._waiting.add if is_waiting else self._waiting.discard)(work.name)
        least = len(self._waiting) * _PAUSE_PER_WAITING_APP
        if (when := min(deadline, _next_look(app, plan, work.feedback, least))) != NEVER:
            queue.at(work.name, when)

    def _report_interruption(self, work: _Work, blocker: api.Blocker) -> None:
        app, blocker.app = work.state.app, work.name
        status = api.AppStatus(
            observed_revision=app.revision, phase=api.AppStatus.PHASE_STUCK, blockers=[blocker]
        )
        with self._env.containing_bugs(app=work.name):  # Even counting its tasks may be at fault.
            status = diagnosis.status_of(self._snapshots.of(work.state), [blocker])
        self._apps.publish(work.name, status)
        # A connection's return wakes every app, so there is no need to keep trying for that.
        can_wait = blocker.stuck or self._mirror.disconnection(app.spec.cluster)
        self._apps.to_plan.after(work.name, _BACKSTOP if can_wait else _RETRY)

    def _blocker_from(self, error: Exception, work: _Work) -> api.Blocker:
        if not isinstance(error, ServiceError):
            message = self._env.report_bug(error, app=work.name)
            return api.Blocker(kind=api.Blocker.KIND_ERROR, message=message, stuck=True)
        if error.reason == "OTHER_OWNER":
            return api.Blocker(kind=api.Blocker.KIND_HELD, message=error.message, stuck=True)
        if error.code in _ABOUT_THE_REQUEST:
            return api.Blocker(kind=api.Blocker.KIND_ERROR, message=error.message, stuck=True)
        return api.Blocker(kind=api.Blocker.KIND_DISCONNECTED, message=error.message)


def _starts_for_one_pass(app: AppSnapshot, plan: Plan) -> Sequence[Start]:
    """A slot with data may have to wait for its own host, and must not hold up those behind it."""
    return plan.starts if app.is_stateful else plan.starts[:_TASKS_PER_PASS]


def _next_look(app: AppSnapshot, plan: Plan, feedback: Feedback, least: int) -> int:
    """When to plan again, should no news come first. No mere retry comes sooner than `least`."""
    expiries = [nanos(b.until_time) for b in plan.blockers if b.kind == b.KIND_BACKOFF]
    if (plan.starts and not plan.placement) or min(expiries, default=NEVER) <= app.now:
        return app.now  # A back-off has run out during the pass.
    times = [
        app.expires_at,
        *(nanos(blocker.until_time) for blocker in plan.blockers if not blocker.budget),
        app.now + max(_REFRESH_REFUSALS, least) if feedback.refusals else NEVER,
        app.now + max(_RETRY_PLACEMENT, least) if plan.placement else NEVER,
        app.now + max(_BACKSTOP, least) if plan.blockers or not app.is_at_rest else NEVER,
    ]
    return min(time for time in (*times, NEVER) if time > app.now)
