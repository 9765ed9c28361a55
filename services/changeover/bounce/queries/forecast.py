"""Says what a deploy or a drain would do, from a rehearsal of it, and what cannot be known."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from changeover import api
from changeover.bounce.apps import before_rollout, canary_steps, rollouts
from changeover.bounce.gate_watch import GateWatch
from changeover.bounce.maintenance import drain_step
from changeover.bounce.maintenance.drains import Drains
from changeover.bounce.maintenance.foreign_workloads import add_evictions, is_shared
from changeover.bounce.planning import diagnosis
from changeover.bounce.planning.feedback import is_crowded
from changeover.bounce.planning.planner import trial_group
from changeover.bounce.queries.rehearsal import Cast, Rehearsal
from changeover.bounce.registry import AppRegistry
from changeover.bounce.traffic.preflight import check_balancer
from changeover.fastcore import TaskFacts
from changeover.internal.v1.state_pb2 import AppState
from changeover.runtime.environment import Environment
from changeover.specs.canaries import canaries_in, is_judged
from changeover.specs.guarded import GUARD
from changeover.specs.one_offs import ONE_OFF
from changeover.specs.predicates import copy_of, is_in_place
from changeover.specs.text import counted, listed
from changeover.specs.units import duration, format_duration, nanos

# A long rehearsal repeats itself, so it is cut short: after this much effort, or so many rounds.
_MOST_EFFORT = 40_000
_FEWEST_ROUNDS, _MOST_ROUNDS = 6, 500
_MOST_BYSTANDERS = 50


class Forecaster:
    """Other apps that are changing are played too, since they share room and budgets."""

    def __init__(
        self, env: Environment, apps: AppRegistry, drains: Drains, gate: GateWatch
    ) -> None:
        self._env = env
        self._apps = apps
        self._mirror = apps.mirror
        self._drains = drains
        self._gate = gate

    async def of_app(self, state: AppState) -> api.Forecast:
        """`state` is the app as it would be stored."""
        state, name, version = copy_of(state), state.app.spec.name, state.app.version
        forecast = api.Forecast(caveats=self._unknowns_of_app(state.app))
        if rollouts.is_live(state.app.rollout):
            state.app.rollout.state = api.Rollout.STATE_ACTIVE
        state.app.spec.bounce.ClearField("pulse_timeout")
        for step in state.app.spec.canary.steps:
            if step.manual:
                step.hold.SetInParent()
        rehearsal = self._rehearsal({name: state}, self._copy_drains(), [], forecast)
        blockers: Sequence[api.Blocker] = ()

        def has_failed() -> bool:
            return state.app.version != version or rollouts.was_given_up(state.app.rollout)

        def is_over() -> bool:
            nonlocal blockers
            if has_failed():
                return True  # What follows is the rollback.
            app, plan = rehearsal.plan(name)
            blockers = plan.blockers
            app.app.status.CopyFrom(diagnosis.status_of(app, blockers))
            return is_in_place(app.app)

        if await _play(rehearsal, is_over):
            forecast.finishes = is_over() and not has_failed()
            forecast.blockers.extend([] if forecast.finishes else blockers)
        else:
            await _check_the_rest(rehearsal, {name: _to_replace(rehearsal, name)}, forecast)
        self._sum_up(rehearsal, [name], forecast)
        await check_balancer(state.app.spec, forecast)
        return forecast

    async def of_drain(self, asked: api.Drain, hosts: Sequence[str]) -> api.Forecast:
        drains, now = self._copy_drains(), self._env.clock()
        for each in drain_step.batch_of(asked, hosts):
            drains[each.host] = drain_step.requested(drains.get(each.host), each, now)
        batches = {drains[host].batch for host in hosts}
        taking_turns = [host for host, drain in drains.items() if drain.batch in batches]
        tasks = [task for host in taking_turns for task in self._drains.left_on(host)]
        one_offs = [task.id for task in tasks if task.owner == ONE_OFF]
        tasks = [task for task in tasks if task.owner != ONE_OFF]
        names = list(dict.fromkeys(task.app for task in tasks))
        ours = {
            name: copy_of(self._apps.states[name]) for name in names if name in self._apps.states
        }
        workloads = self._mirror.workloads
        guarded = {
            t.app: workloads[t.app] for t in tasks if t.owner == GUARD and t.app in workloads
        }
        others = {t.id: t for t in tasks if not (self._apps.owns(t) or t.app in guarded)}
        for name in names:
            if name not in ours and name not in guarded:
                others |= {task.id: task for task in self._mirror.tasks_of(name)}
        forecast = api.Forecast(caveats=self._unknowns_of_drain(others.values(), list(guarded)))
        if one_offs:
            caveat = f"the estimate omits the wait for one-off tasks to end: {listed(one_offs)}"
            forecast.caveats.append(caveat)
        rehearsal = self._rehearsal(
            ours, drains, list(others.values()), forecast, list(guarded.values())
        )

        def are_drained() -> bool:
            return all(drains[host].state == api.Drain.STATE_DRAINED for host in hosts)

        def is_over() -> bool:
            return are_drained() and all(rehearsal.plan(name)[0].is_at_rest for name in ours)

        has_ended = await _play(rehearsal, is_over, is_worth_waiting=lambda: not are_drained())
        left = [
            task
            for task in rehearsal.cluster.tasks.values()
            if task.host in drains and drains[task.host].batch in batches
            if not task.is_written_off
        ]
        if has_ended or are_drained():
            forecast.finishes = are_drained()
            _explain_drain(rehearsal, list(ours), [] if forecast.finishes else left, forecast)
        else:
            moves = {name: [t.id for t in left if t.app == name] for name in ours}
            await _check_the_rest(rehearsal, moves, forecast)
        self._sum_up(rehearsal, names, forecast)
        if shared := [host for host in hosts if is_shared(host, self._mirror)]:
            insistent = [host for host in shared if drains[host].evict_protected]
            request = api.PreviewEvictionsRequest(hosts=shared, evict_protected_on=insistent)
            add_evictions(await self._env.peers.cluster().PreviewEvictions(request), forecast)
        return forecast

    def _copy_drains(self) -> dict[str, api.Drain]:
        drains = self._drains.by_host.items()
        return {host: copy_of(drain) for host, drain in drains if drain.state >= drain.STATE_QUEUED}

    def _rehearsal(
        self,
        states: dict[str, AppState],
        drains: dict[str, api.Drain],
        tasks_of_others: Sequence[TaskFacts],
        forecast: api.Forecast,
        guarded: Sequence[api.GuardedWorkload] = (),
    ) -> Rehearsal:
        known = self._apps.states
        changing = [name for name in known if name not in states and not self._apps.is_steady(name)]
        states = states | {name: copy_of(known[name]) for name in changing[:_MOST_BYSTANDERS]}
        if unplayed := changing[_MOST_BYSTANDERS:]:
            apps = counted(len(unplayed), "other app")
            forecast.caveats.append(f"what {apps} will do meanwhile is not foreseen")
        for state in states.values():
            state.failures.clear()  # Every new task is supposed to become available.
            if state.app.spec.HasField("canary"):  # And every canary to be found good.
                state.app.spec.canary.ClearField("compare_errors")
                state.app.spec.canary.ClearField("checks")
        cast = Cast(states, drains, tasks_of_others, guarded)
        return Rehearsal(self._env, self._mirror, self._gate, cast)

    def _sum_up(self, rehearsal: Rehearsal, names: Sequence[str], forecast: api.Forecast) -> None:
        shown = set(names)
        forecast.steps.extend(step for step in rehearsal.steps if step.app in shown)
        played = len(forecast.steps)
        whole = (played + forecast.omitted_steps) / played if played else 1
        forecast.estimate.CopyFrom(duration(int((rehearsal.now - rehearsal.began_at) * whole)))
        for name in names:
            if name in rehearsal.coordinated:
                forecast.caveats.append(f"the coordinator of {name} must approve each stop")
            if rehearsal.lacks_start_time(name):
                caveat = f"no task of {name} has started yet, so the estimate omits that time"
                forecast.caveats.append(caveat)
        if forced := [task.id for task in rehearsal.forced if task.app in shown]:
            tasks = counted(len(forced), "task")
            forecast.caveats.append(
                f"{tasks} would go by force, whatever the SLA: {listed(forced)}"
            )

    def _unknowns_of_app(self, app: api.App) -> Iterator[str]:
        spec = app.spec
        if rollouts.is_suspended(app.rollout):
            yield f"the rollout of {spec.name} moves only while it is resumed and pulsed"
        if before_rollout.is_awaited(app):
            yield "before_rollout runs first; it is supposed to succeed, and the estimate omits it"
        yield from _canary_steps_ahead(app)
        if spec.dependencies:
            yield f"{spec.name} begins only after {', '.join(spec.dependencies)}"
        if self._mirror.clusters.get(spec.cluster, api.Cluster()).features.pods:
            yield (
                f"admission webhooks on cluster {spec.cluster} were not checked, nor quotas that "
                "have a scope, count limits or cannot be read"
            )

    def _unknowns_of_drain(
        self, others: Iterable[TaskFacts], guarded: Sequence[str]
    ) -> Iterator[str]:
        if guarded:
            yield (
                f"Kubernetes places the new pods of guarded workloads ({listed(guarded)}), so "
                "their room was not checked, and the estimate omits their start times"
            )
        if apps := sorted({task.app for task in others}):
            yield (
                f"other schedulers' tasks ({listed(apps)}) are supposed not to be replaced; "
                "if they are, more of them can go"
            )


def _canary_steps_ahead(app: api.App) -> Iterator[str]:
    if canary_steps.current(app) is None:
        return
    canary, first = app.spec.canary, app.rollout.canary.step
    for number, step in enumerate(canary.steps[first - 1 :], first):
        tasks = counted(canaries_in(step, app.spec.instances), "task")
        hold = f"for {format_duration(nanos(step.hold))}"
        if step.manual:
            hold = f"until `changeover promote {app.spec.name}`, which the estimate omits"
        yield f"canary step {number} holds at {tasks} of the new version {hold}"
    if is_judged(canary):
        yield "the canary is supposed to pass each step; the evidence may hold it or roll it back"


async def _play(
    rehearsal: Rehearsal,
    is_over: Callable[[], bool],
    is_worth_waiting: Callable[[], bool] = lambda: True,
) -> bool:
    """Until it is over or nothing more can happen. False if it was cut short."""
    while not is_over():
        is_long = rehearsal.effort > _MOST_EFFORT or rehearsal.round >= _MOST_ROUNDS
        if is_long and rehearsal.round >= _FEWEST_ROUNDS:
            return False
        has_moved = await rehearsal.play_round()
        if not (has_moved or (is_worth_waiting() and rehearsal.wait_for_next_timer())):
            break
    return True


def _explain_drain(
    rehearsal: Rehearsal, ours: Sequence[str], left: Sequence[TaskFacts], forecast: api.Forecast
) -> None:
    in_the_way = {task.app for task in left}
    for name in ours:
        _, plan = rehearsal.plan(name)
        if is_crowded(plan.placement):
            forecast.apps_without_room.append(name)
        if name in in_the_way:
            forecast.blockers.extend(plan.blockers)
        else:
            forecast.caveats.extend(blocker.message for blocker in plan.blockers)
    refusals = dict(rehearsal.refusals_of_others)
    for name in [name for name in rehearsal.guarded.by_app if name in in_the_way]:
        its = [refusals.pop(task.id) for task in left if task.app == name and task.id in refusals]
        for blocker in rehearsal.guarded.blockers(name, its, rehearsal.now):
            if blocker not in forecast.blockers:
                forecast.blockers.append(blocker)
    for task in left:
        refusal = refusals.get(task.id)
        if refusal and refusal not in forecast.blockers:
            forecast.blockers.append(refusal)


def _to_replace(rehearsal: Rehearsal, name: str) -> list[str]:
    app, _ = rehearsal.plan(name)
    stable = [task for task in app.staying if app.split and task not in app.split.canaries]
    return [*app.leaving, *stable]


async def _check_the_rest(
    rehearsal: Rehearsal, to_replace: dict[str, list[str]], forecast: api.Forecast
) -> None:
    """For a rehearsal that was cut short while still moving: does its end state fit?"""
    groups, ended = [], list[str]()
    for name, task_ids in to_replace.items():
        app, _ = rehearsal.plan(name)
        going = [task_id for task_id in task_ids if task_id in app.tasks]
        ended += going
        lacking = app.size - len(set(app.staying).difference(going))
        slots = [*app.survey.vacant_slots, *(app.tasks[task_id].slot for task_id in going)]
        group = trial_group(app, list(dict.fromkeys(slots) if app.is_stateful else slots)[:lacking])
        for task in group.tasks:
            task.id = f"{name}.{task.id}"
        groups.append(group)
        forecast.omitted_steps += len(going) + len(group.tasks)
    placements = await rehearsal.place(groups, ended)
    forecast.blockers.extend(each.blocker for each in placements if each.unplaced_task_ids)
    forecast.finishes = not forecast.blockers
    forecast.caveats.append(
        f"only the first {rehearsal.round} rounds were played; the other "
        f"{counted(forecast.omitted_steps, 'step')} were checked for room alone"
    )
