"""One app at one moment: what is wanted, beside what is seen."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from changeover import api
from changeover.bounce import OWNER
from changeover.bounce.apps import backoff, before_rollout, canary_steps, rollouts
from changeover.bounce.apps.dependencies import Dependencies
from changeover.bounce.apps.edits import sla_record
from changeover.bounce.maintenance.drain_step import is_for_a_run
from changeover.bounce.planning import canary
from changeover.fastcore import NEVER, Flag, TaskFacts, TaskTable
from changeover.internal.v1.state_pb2 import AppState
from changeover.specs.affinities import has_another_host
from changeover.specs.apps import surge_of
from changeover.specs.canaries import canaries_in
from changeover.specs.policies import available_at, cutoff, record_floor, window_blocker
from changeover.specs.traffic import has_balancer
from changeover.specs.units import nanos


@dataclass(frozen=True)
class View:
    """The cluster, real or supposed."""

    table: TaskTable
    is_draining: Callable[[str], bool]  # Of a host.
    drains: Mapping[str, api.Drain]  # By host.
    permits: Mapping[str, api.Permit]  # By task: those whose holders are to stop it themselves.
    hosts: Mapping[str, api.Host]
    freeze: Callable[[str, int], api.Blocker | None]  # Why no rollout of an app may begin then.
    dependencies: Dependencies | None = None  # None supposes that all are met.
    streaks: Callable[[AppState], backoff.Streaks] = backoff.Streaks


def flags_of(
    states: Mapping[str, AppState], permits: Mapping[str, api.Permit], task: TaskFacts
) -> int | None:
    """What the task table must know of a task, beyond the cluster's record."""
    state = states.get(task.app)
    if state is None:
        return 0
    if task.owner != OWNER:
        return None
    return Flag.MARKED * (task.id in state.replacements) | Flag.PERMITTED * (task.id in permits)


def replaces_a_good_version(app: api.App) -> bool:
    """Such a rollout does not begin under a freeze, which would hold up its rollback too."""
    is_forward = rollouts.is_live(app.rollout) and not rollouts.is_going_back(app)
    return is_forward and bool(app.stable_version)


def _rollout_waits(state: AppState, view: View, now: int) -> list[api.Blocker]:
    waits = view.dependencies.holding_rollout(state.app) if view.dependencies else []
    if replaces_a_good_version(state.app):
        waits += _calendar_waits(state.app.spec, view, now)
    return waits


def _calendar_waits(spec: api.AppSpec, view: View, now: int) -> list[api.Blocker]:
    return [*filter(None, (view.freeze(spec.name, now), window_blocker(spec.name, spec.sla, now)))]


class AppSnapshot:
    """All that planning may know of one app. Its lists hold task ids, which `tasks` resolves."""

    def __init__(self, state: AppState, view: View, now: int) -> None:
        app, spec, table = state.app, state.app.spec, view.table
        self.state, self.app, self.spec, self.name, self.now = state, app, spec, spec.name, now
        self.is_draining, self.drains, self.permits = view.is_draining, view.drains, view.permits
        self.is_stateful, self.is_deleting = bool(spec.task.volumes), app.deleting
        self.replacements, self.streaks = state.replacements, view.streaks(state)
        self.tasks = table.tasks(self.name)
        version = self.version = app.version
        has_begun = self.has_begun = version in table.count_by_version(self.name)
        self.hosts = view.hosts
        self.good_version = rollouts.last_good_version(state)
        self.is_rolling_back = rollouts.is_rolling_back(app.rollout)
        # Why its rollout may not begin, and why it may not grow.
        self.rollout_waits = [] if has_begun else _rollout_waits(state, view, now)
        self.is_unprepared = before_rollout.is_awaited(app) and not app.deleting
        is_active = app.rollout.state == api.Rollout.STATE_ACTIVE
        self.may_prepare = self.is_unprepared and is_active and not self.rollout_waits
        if self.may_prepare:
            self.rollout_waits.append(before_rollout.blocker_of(app))
        self.growth_waits = view.dependencies.holding_growth(state) if view.dependencies else []
        self.is_suspended = rollouts.is_suspended(app.rollout) or bool(self.rollout_waits)
        # While a rollout is held, a task of any version is good enough to stay.
        self.is_held = self.is_suspended or rollouts.was_given_up(app.rollout)
        self.surge = surge_of(spec)
        self.floor = record_floor(sla_record(app))

        goes_down = spec.bounce.method == api.BounceSettings.METHOD_DOWN and not self.is_held
        self.size = 0 if app.deleting or (goes_down and not has_begun) else spec.instances
        since = cutoff(spec.sla, now)
        self.available = table.available(self.name, since)
        self.tally = table.tally(self.name, version, since)
        # A task with data is waited for, however long its host is away.
        waits = self.is_stateful and not app.deleting
        lost_before = 0 if waits else now - nanos(spec.lost_after)
        self.version_to_keep = self._version_to_keep()
        self.survey = table.survey(self.name, self.version_to_keep, self.size, since, lost_before)
        # How many live tasks are of other versions.
        of_version = table.count_by_version(self.name, lost_before).get(version, 0)
        self.outdated = self.survey.live - of_version
        self.is_going_back = rollouts.is_going_back(app)
        self.split = self._split_for_canary()
        # What keeps a rollout from beginning also keeps a canary from its next step.
        self.step_waits = _calendar_waits(spec, view, now) if self.split else []

        changes_at = [rollouts.pulse_expiry(app) or NEVER, canary_steps.hold_ends_at(app) or NEVER]
        changes_at += [
            nanos(blocker.until_time) for blocker in self.rollout_waits + self.step_waits
        ]
        if (warming := table.next_warming(self.name, since)) != NEVER:
            changes_at.append(available_at(spec.sla, warming))
        if self.survey.first_unreachable_at != NEVER:
            changes_at.append(self.survey.first_unreachable_at + nanos(spec.lost_after) + 1)
        # When the passing of time alone will make this out of date.
        self.expires_at = min((time for time in changes_at if time > now), default=NEVER)

    def _version_to_keep(self) -> str | None:
        """None if any will do. Canaries never outlast their rollout."""
        rollout = self.app.rollout
        if rollouts.was_given_up(rollout) and canary_steps.is_unfinished(rollout):
            return self.good_version or None
        return None if self.is_held else self.version

    def _split_for_canary(self) -> canary.Split | None:
        """At a canary step, this also regroups the survey."""
        step = canary_steps.current(self.app)
        if step is None or self.is_held or not (self.size and self.good_version):
            return None
        stable_versions = rollouts.alike(self.state, self.good_version)

        def is_stable(task_id: str) -> bool:
            task = self.tasks[task_id]
            must_move = self.must_leave_host(task) or task_id in self.replacements
            return task.version in stable_versions and not must_move

        terms = canary.Terms(
            self.size,
            canaries_in(step, self.size),
            self.surge,
            self.is_stateful,
            self.streaks.failed_slots(self.version),
        )
        self.survey, split = canary.split(self.survey, self.tasks, terms, is_stable)
        return split

    @cached_property
    def staying(self) -> list[str]:
        """The least worth keeping first."""
        return self.survey.staying_unhappy + self.survey.staying_happy

    @property
    def staying_count(self) -> int:
        return len(self.survey.staying_unhappy) + len(self.survey.staying_happy)

    @property
    def has_tasks_to_remove(self) -> bool:
        """Among those that are leaving."""
        survey = self.survey
        leaving = (survey.leaving_unhappy, survey.leaving_at_risk, survey.leaving_happy)
        return any(map(self.unpinned, leaving))

    @cached_property
    def leaving(self) -> list[str]:
        survey = self.survey
        return survey.leaving_unhappy + survey.leaving_at_risk + survey.leaving_happy

    @cached_property
    def moving(self) -> list[str]:
        """At least every task that is on a draining host, evicted, or named for replacement."""
        survey = self.survey
        unwell = (*survey.leaving_unhappy, *survey.broken, *survey.lost)
        return [*survey.leaving_at_risk, *unwell, *survey.draining]

    @cached_property
    def starting(self) -> list[str]:
        """Staying, and on their way to being available."""
        return [name for name in self.survey.staying_unhappy if name not in self.permits]

    @property
    def version_to_start(self) -> str:
        return (self.is_held and self.good_version) or self.version

    @property
    def is_at_rest(self) -> bool:
        survey = self.survey
        return survey.live == len(survey.staying_happy) == self.size and not survey.lost

    @property
    def has_converged(self) -> bool:
        return self.available >= self.size and not (
            self.outdated or self.split or self.is_unprepared
        )

    def is_outdated(self, task_id: str) -> bool:
        return self.tasks[task_id].version != self.version

    def must_leave_host(self, task: TaskFacts) -> bool:
        return task.eviction_requested or self.is_draining(task.host)

    def is_pinned(self, task_id: str) -> bool:
        """It must leave its host, and it could start nowhere else."""
        task = self.tasks[task_id]
        return (
            self.is_stateful
            and task.slot < self.size
            and self.must_leave_host(task)
            and task_id not in self.replacements
            and not is_for_a_run(self.drains.get(task.host))  # It returns with its host.
            and not has_another_host(
                self.hosts.get(task.host),
                task.reservation_id,
                self.hosts.values(),
                self.is_draining,
            )
        )

    def unpinned(self, task_ids: list[str]) -> list[str]:
        if not self.is_stateful:
            return task_ids
        return [name for name in task_ids if not self.is_pinned(name)]

    def group(self, version: str) -> api.TaskGroup:
        """For the offer service, with no tasks in it yet."""
        known = self.state.versions[version]
        leaving = (*self.survey.leaving_unhappy, *self.survey.leaving_at_risk)
        moving = list(filter(self.must_leave_host, map(self.tasks.__getitem__, leaving)))
        evicting = {task.host for task in moving if task.eviction_requested}
        return api.TaskGroup(
            app=self.name,
            version=version,
            spec=known.task,
            spec_is_complete=True,
            cluster=known.cluster,
            owner=OWNER,
            app_uid=self.app.uid,
            last_resort_hosts=sorted({*evicting, *self.streaks.unlucky_hosts(self.now)}),
            awaits_routing=has_balancer(self.spec.drain),
            leaving_task_ids=sorted(self.replacements),
            avoid_scheduled_hosts=bool(moving),
        )
