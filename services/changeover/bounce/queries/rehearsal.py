"""Plays the real planner, drain step, placement and gate forward, on a copy of the cluster.

It goes in rounds. In each, what was starting has become available and what was stopping has ended;
then every app's plan is carried out, with previews in place of the calls that the loop makes.
"""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from changeover import api
from changeover.bounce.apps import before_rollout
from changeover.bounce.apps.edits import sla_record
from changeover.bounce.gate_watch import GateWatch
from changeover.bounce.guard.rehearsal import SupposedWorkloads
from changeover.bounce.maintenance import drain_step
from changeover.bounce.maintenance.drain_step import HostFacts
from changeover.bounce.one_offs.step import group_for
from changeover.bounce.planning import planner, progress
from changeover.bounce.planning.feedback import Feedback
from changeover.bounce.planning.planner import Plan, Removal
from changeover.bounce.planning.progress import Progress
from changeover.bounce.planning.snapshot import AppSnapshot, View, flags_of
from changeover.bounce.queries.supposed_cluster import SupposedCluster
from changeover.bounce.queries.supposed_removals import SupposedRemovals
from changeover.fastcore import NEVER, TaskFacts
from changeover.internal.v1.state_pb2 import AppState
from changeover.runtime.environment import Environment
from changeover.runtime.mirror import ClusterMirror
from changeover.specs.guarded import GUARD
from changeover.specs.one_offs import ONE_OFF
from changeover.specs.predicates import copy_of, is_by_the_calendar, is_draining
from changeover.specs.units import nanos


class Cast(NamedTuple):
    """What is played. All of it is the rehearsal's own, to change."""

    states: dict[str, AppState]
    drains: dict[str, api.Drain]
    tasks_of_others: Sequence[TaskFacts]  # Every task of their apps, not only those to be drained.
    guarded: Sequence[api.GuardedWorkload]


@dataclass
class _Part:
    """One of our apps, as the rehearsal has left it."""

    state: AppState
    start_time: int | None  # How long its tasks have taken to become healthy, if any has.
    feedback: Feedback = field(default_factory=Feedback)
    snapshot: AppSnapshot | None = None
    progress: Progress | None = None

    def gist(self) -> tuple[bool, str, api.Rollout]:
        """If this changes in a round, something has happened."""
        return self.feedback.is_braked, self.state.app.version, copy_of(self.state.app.rollout)


class Rehearsal:
    """Changes nothing outside itself."""

    def __init__(
        self,
        env: Environment,
        mirror: ClusterMirror,
        gate: GateWatch,
        cast: Cast,
    ) -> None:
        self.began_at = self.now = env.clock()
        self.round = 0
        self.effort = 0  # Roughly, in tasks looked at.
        self.steps: list[api.Step] = []
        self.drains = cast.drains
        self.forced: list[TaskFacts] = []
        self.coordinated: dict[str, None] = {}  # Apps whose coordinators would be asked.
        self.refusals_of_others: dict[str, api.Blocker] = {}  # By task.

        ours = {name: mirror.tasks_of(name) for name in cast.states}
        guarded = [task for each in cast.guarded for task in mirror.tasks_of(each.app)]
        tasks = [
            *cast.tasks_of_others,
            *guarded,
            *(task for of_app in ours.values() for task in of_app),
        ]
        self.cluster = SupposedCluster(tasks, partial(flags_of, cast.states, gate.permits))
        self.guarded = SupposedWorkloads(cast.guarded, self.cluster, mirror.hosts, self.drains)
        self._copied = set(self.cluster.tasks)
        self._mirror = mirror
        self._offers, self._sla = env.peers.offers(), env.peers.sla()
        self._view = View(
            self.cluster.table,
            self.cluster.is_draining,
            self.drains,
            gate.permits,
            mirror.hosts,
            gate.freeze_blocker,
        )
        self._parts = {
            name: _Part(state, _start_time(ours[name])) for name, state in cast.states.items()
        }
        self._others = [task.id for task in cast.tasks_of_others]
        self._not_played = {
            host: sum(
                not (task.id in self.cluster.tasks or task.is_written_off or task.owner == ONE_OFF)
                for task in mirror.tasks_on(host)
            )
            for host in self.drains
        }
        self._zones: dict[str, api.OpenZone] = {}
        for host in {task.host for task in tasks}:
            if host in mirror.hosts and is_draining(mirror.hosts[host]):
                self.cluster.drain(host)

    def plan(self, name: str) -> tuple[AppSnapshot, Plan]:
        app = self._snapshot(name)
        return app, planner.plan(app, self._parts[name].feedback)

    def lacks_start_time(self, name: str) -> bool:
        return name in self._parts and self._parts[name].start_time is None

    async def play_round(self) -> bool:
        """Returns whether anything happened."""
        self.round += 1
        before, first_step = dict(self.cluster.tasks), len(self.steps)
        parts_before = [part.gist() for part in self._all()]
        self.effort += len(before) + len(self.drains)
        self._let_time_pass()
        drains_moved = self._step_drains()
        await self._run_before_rollout()
        self._tidy()
        await self._start()
        for task in self.guarded.start(self.now):
            self._step(
                api.Step.ACTION_START, task, self.cluster.table.available(task.app, NEVER - 1)
            )
        await self._stop()
        self._follow_progress()
        self.now += max(map(self._time_for, self.steps[first_step:]), default=0)
        parts_after = [part.gist() for part in self._all()]
        return drains_moved or before != self.cluster.tasks or parts_before != parts_after

    def wait_for_next_timer(self) -> bool:
        """Returns whether there is one: a lost host given up on, a deadline, or a window."""
        times = [drain_step.step(self.drains.values(), self._facts_of, self.now).wake_at]
        for name, part in self._parts.items():
            times.append(self._snapshot(name).expires_at)
            times.append(part.progress.deadline if part.progress else NEVER)
        refusals = [refusal for part in self._all() for refusal in part.feedback.refusals]
        for refusal in (*refusals, *self.refusals_of_others.values()):
            if is_by_the_calendar(refusal) and nanos(refusal.until_time) > self.now:
                times.append(nanos(refusal.until_time))
        if (when := min(times)) == NEVER:
            return False
        self.now = max(when, self.now)
        return True

    async def place(
        self, groups: Sequence[api.TaskGroup], also_ended: Sequence[str] = ()
    ) -> Sequence[api.GroupPlacement]:
        request = self.cluster.placement_request(groups, [*also_ended, *self._launched_since()])
        request.closed_hosts.extend(
            host for host, drain in self.drains.items() if drain.state != drain.STATE_SCHEDULED
        )
        return (await self._offers.PreviewPlacement(request)).groups

    def _launched_since(self) -> list[str]:
        """The real loop goes on meanwhile. What it starts, the rehearsal starts for itself."""
        live = (task_id for name in self._parts for task_id in self._mirror.table.task_ids(name))
        return [task_id for task_id in live if task_id not in self._copied]

    def _all(self) -> Iterator[_Part]:
        return iter(self._parts.values())

    def _snapshot(self, name: str) -> AppSnapshot:
        part = self._parts[name]
        is_stale = name in self.cluster.changed_apps
        if part.snapshot is None or is_stale or self.now >= part.snapshot.expires_at:
            part.snapshot = AppSnapshot(part.state, self._view, self.now)
            self.cluster.changed_apps.discard(name)
        part.snapshot.now = self.now
        return part.snapshot

    def _let_time_pass(self) -> None:
        self.guarded.let_time_pass()
        for name, part in self._parts.items():
            app = self._snapshot(name)
            spares = set(app.split.spares if app.split else ())
            starting = [name for name in app.survey.leaving_unhappy if name in spares]
            for task in map(app.tasks.__getitem__, (*app.survey.staying_unhappy, *starting)):
                if task.state != api.Task.STATE_UNREACHABLE:
                    self.cluster.make_available(task.id)
            for task in map(app.tasks.__getitem__, app.survey.leaving_unhappy):
                if task.health == api.Task.HEALTH_HEALTHY:
                    self.cluster.make_available(task.id)
            if progress.conclude(self._snapshot(name)):
                part.snapshot = None
        for task in list(self.cluster.tasks.values()):
            if task.is_condemned:
                self.cluster.kill(task.id)

    def _step_drains(self) -> bool:
        step = drain_step.step(self.drains.values(), self._facts_of, self.now)
        for host, state in step.states.items():
            self.drains[host].state = state
        for host, drain in self.drains.items():
            if drain.state >= api.Drain.STATE_DRAINING:
                self.cluster.drain(host)
        return bool(step.states)

    def _facts_of(self, host: str) -> HostFacts:
        return HostFacts(True, is_empty=not (self.cluster.count_on(host) + self._not_played[host]))

    async def _run_before_rollout(self) -> None:
        """The command is supposed to succeed at once, if there is room for it."""
        for name, part in self._parts.items():
            if not self.plan(name)[1].runs_before_rollout:
                continue
            app = part.state.app
            group = group_for(part.state, app.version, app.spec.before_rollout.command)
            group.tasks.add(id=f"{group.app}.trial")
            one_off = api.OneOff(version=app.version, state=api.OneOff.STATE_SUCCEEDED)
            [placement] = await self.place([group])
            if app.rollout.before_rollout.running or not placement.unplaced_task_ids:
                before_rollout.conclude(part.state, one_off, "", self.now)
            else:
                app.rollout.before_rollout.message = placement.blocker.message
            part.snapshot = None

    def _tidy(self) -> None:
        for name in self._parts:
            _, plan = self.plan(name)
            for task_id in plan.revivals:
                self.cluster.revive(task_id)
            for task_id, slot in plan.renumbering.items():
                self.cluster.renumber(task_id, slot)

    async def _start(self) -> None:
        groups: dict[tuple[str, str], api.TaskGroup] = {}
        for name, part in self._parts.items():
            app, plan = self.plan(name)
            part.feedback = Feedback(is_braked=part.feedback.is_braked)
            for slot, version in plan.starts:
                if (name, version) not in groups:
                    groups[name, version] = app.group(version)
                groups[name, version].tasks.add(id=f"{name}.new.{self.round}.{slot}", slot=slot)
        if not groups:
            return
        placements = await self.place(list(groups.values()))
        for group, placement in zip(groups.values(), placements, strict=True):
            if placement.unplaced_task_ids:
                self._parts[group.app].feedback = replace(
                    self._parts[group.app].feedback, placement=placement.blocker
                )
            del group.tasks[:]
            available = self._snapshot(group.app).available
            for placed in placement.placed:
                task = self.cluster.start(group, placed, self.now + self.round)
                self._step(api.Step.ACTION_START, task, available)

    async def _stop(self) -> None:
        asking = SupposedRemovals(self.cluster, self._zones, self.now)
        asking.add_drained(self._others, self.drains)
        for name in self.guarded.by_app:
            asked = self.guarded.step(name, self.now).removals
            removals = [
                Removal(r.task_id, r.cause, r.force if r.HasField("force") else None) for r in asked
            ]
            asking.add(name, removals).holder = GUARD
        for name, part in self._parts.items():
            app, plan = self.plan(name)
            while plan.question:
                part.feedback = await planner.answer(
                    plan.question, app, part.feedback, self._preview
                )
                plan = planner.plan(app, part.feedback)
            part.feedback = replace(part.feedback, placement=plan.placement)
            asking.add(name, plan.removals).record.CopyFrom(sla_record(app.app))
        request = asking.request
        if not any(supposed.removals for supposed in request.apps):
            return
        response = await self._sla.PreviewRemovals(request)
        self._zones.update(response.open_zones)
        verdicts = iter(response.verdicts)
        self.refusals_of_others.clear()
        for supposed in request.apps:
            refusals = self._carry_out(supposed, [next(verdicts) for _ in supposed.removals])
            if supposed.HasField("record"):
                part = self._parts[supposed.app]
                part.feedback = part.feedback.with_refusals(list(refusals.values()))
            else:
                self.refusals_of_others |= refusals

    def _carry_out(
        self, supposed: api.SupposedApp, verdicts: Sequence[api.Verdict]
    ) -> dict[str, api.Blocker]:
        """Returns the refusals, by task."""
        refusals, available = {}, supposed.available
        for removal, verdict in zip(supposed.removals, verdicts, strict=True):
            if (task := self.cluster.tasks.get(removal.task_id)) is None:
                continue  # It was asked for twice.
            if not verdict.allowed:
                refusals[task.id] = verdict.blocker
                continue
            if verdict.needs_coordinator:
                self.coordinated[task.app] = None
            if not removal.withdrawn:
                available -= removal.available
                self._step(api.Step.ACTION_STOP, task, available)
                self.forced += [task] if removal.forced else []
            self.cluster.kill(task.id)
        return refusals

    def _follow_progress(self) -> None:
        for name, part in self._parts.items():
            app, plan = self.plan(name)
            part.progress = progress.follow(part.progress, app, plan)
            if part.progress and part.progress.deadline <= self.now:
                progress.time_out(app, plan)
                part.snapshot = part.progress = None

    async def _preview(self, group: api.TaskGroup, ended: Sequence[str]) -> api.GroupPlacement:
        return (await self.place([group], ended))[0]

    def _step(self, action: api.Step.Action.ValueType, task: TaskFacts, available: int) -> None:
        step = api.Step(
            round=self.round,
            action=action,
            app=task.app,
            slot=task.slot,
            version=task.version,
            host=task.host,
            task_id=task.id if action == api.Step.ACTION_STOP else "",
            available=available,
        )
        self.steps.append(step)

    def _time_for(self, step: api.Step) -> int:
        if step.app in self.guarded.by_app and step.action == api.Step.ACTION_START:
            return nanos(self.guarded.by_app[step.app].policy.min_uptime)
        if step.app not in self._parts:
            return 0
        part = self._parts[step.app]
        if step.action == api.Step.ACTION_STOP:
            return nanos(part.state.app.spec.drain.delay)
        return (part.start_time or 0) + nanos(part.state.app.spec.sla.min_uptime)


def _start_time(tasks: Sequence[TaskFacts]) -> int | None:
    seen = [task.first_healthy_at - task.created_at for task in tasks if task.was_healthy]
    return int(statistics.median(seen)) if seen else None
