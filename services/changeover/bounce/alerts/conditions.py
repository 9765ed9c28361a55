"""When an app, a guarded workload, a drain, a run or a cluster needs a person. Pure."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from changeover import api
from changeover.bounce.apps import before_rollout, canary_steps, rollouts
from changeover.bounce.maintenance.drain_step import is_for_a_run
from changeover.internal.v1.config_pb2 import AlertConfig
from changeover.internal.v1.state_pb2 import AppState
from changeover.specs.apps import before_rollout_timeout, slow_start_of
from changeover.specs.predicates import has_obstacle, is_by_the_calendar
from changeover.specs.units import MINUTE, nanos

DEPLOY_FAILED = "ChangeoverDeployFailed"
BELOW_FLOOR = "ChangeoverAppBelowFloor"
CRASH_LOOPING = "ChangeoverAppCrashLooping"
APP_STUCK = "ChangeoverAppStuck"
MASS_FAILURE = "ChangeoverMassFailure"
CANARY_UNDECIDED = "ChangeoverCanaryUndecided"
DRAIN_STUCK = "ChangeoverDrainStuck"
RUN_FAILED = "ChangeoverMaintenanceFailed"
RUN_STUCK = "ChangeoverMaintenanceStuck"
DISCONNECTED = "ChangeoverClusterDisconnected"

# These causes come and go, so each must stay away this long before its alert resolves.
RESOLVE_AFTER = dict.fromkeys((BELOW_FLOOR, CRASH_LOOPING, DISCONNECTED), MINUTE // 2)


class Condition(NamedTuple):
    """A reason for an alert, which holds at this moment."""

    alert: api.Alert
    after: int | None = 0  # How long it must hold before it fires. None only keeps it firing.
    # If set, the work that is left. Each fall starts the wait afresh, and resolves the alert.
    left: int | None = None


def of_app(state: AppState, status: api.AppStatus, config: AlertConfig) -> Iterator[Condition]:
    app, spec = state.app, state.app.spec

    def alert(name: str, message: str) -> api.Alert:
        return for_app(spec, name, message)

    for blocker in status.blockers:
        if blocker.kind == api.Blocker.KIND_MASS_FAILURE:
            yield Condition(alert(MASS_FAILURE, blocker.message))
        elif blocker.kind == api.Blocker.KIND_CRASH_LOOP:
            yield Condition(alert(CRASH_LOOPING, blocker.message))
    if status.phase == api.AppStatus.PHASE_STEADY:
        return
    yield from _of_canary(app, config)
    size = 0 if app.deleting else spec.instances
    is_coming_up = rollouts.is_live(app.rollout) or state.HasField("growing_from")
    warm_up = nanos(spec.sla.min_uptime) + (slow_start_of(spec) if is_coming_up else 0)
    if app.rollout.HasField("before_rollout") and is_coming_up and not app.stable_version:
        warm_up += before_rollout_timeout(spec.before_rollout)
    if status.available < min(max(status.floor, 1), size):
        numbers = f"{status.available} of {size} available, and a floor of {status.floor}"
        message = f"{spec.name} has {numbers}: {_reasons(status.blockers)}"
        yield Condition(alert(BELOW_FLOOR, message), nanos(config.down_after) + warm_up)
    if status.available < size:  # A new version or a restart proves nothing until it is up.
        yield Condition(alert(CRASH_LOOPING, ""), after=None)

    stuck = alert(APP_STUCK, f"{spec.name} is stuck: {_reasons(status.blockers)}")
    patience = nanos(config.stuck_after) + warm_up + nanos(spec.drain.delay)
    is_stuck = status.phase == api.AppStatus.PHASE_STUCK
    yield from standstill(stuck, _work_left(app, status, size), patience, is_stuck, status.blockers)


def of_guarded(status: api.GuardStatus, config: AlertConfig) -> Iterator[Condition]:
    workload, reasons = status.workload, _reasons(status.blockers)

    def alert(name: str, message: str) -> api.Alert:
        return api.Alert(name=name, app=workload.app, cluster=workload.cluster, message=message)

    warm_up = nanos(workload.policy.min_uptime)
    if status.available < min(max(status.floor, 1), workload.size) and not status.name_is_taken:
        numbers = f"{status.available} of {workload.size} available, and a floor of {status.floor}"
        why = workload.start_trouble or "`kubectl describe` may say why"
        message = f"{workload.app} has {numbers}: {why}"
        yield Condition(alert(BELOW_FLOOR, message), nanos(config.down_after) + warm_up)
    # Every held pod is one of the moves, so none stays held for long unnoticed.
    stuck = alert(APP_STUCK, f"{workload.app} is stuck: {reasons}")
    is_stuck = any(blocker.stuck for blocker in status.blockers)
    patience = nanos(config.stuck_after) + warm_up
    yield from standstill(stuck, len(status.moves), patience, is_stuck, status.blockers)


def of_drain(drain: api.Drain, config: AlertConfig) -> Iterator[Condition]:
    if is_for_a_run(drain):  # The run passes over a host that is stuck, and has its own alerts.
        return
    message = f"the drain of {drain.host} is stuck: {_reasons(drain.blockers)}"
    alert = api.Alert(name=DRAIN_STUCK, host=drain.host, message=message)
    is_stuck = any(blocker.stuck for blocker in drain.blockers)
    # Other workloads are not counted, so with no task left there may still be work.
    left = drain.tasks_left + 1 if drain.state == api.Drain.STATE_DRAINING else 0
    yield from standstill(alert, left, nanos(config.stuck_after), is_stuck, drain.blockers)


def of_run(
    run: api.Run, failed_and_closed: Sequence[str], config: AlertConfig
) -> Iterator[Condition]:
    name, reasons = run.spec.name, _reasons(run.blockers[:5])
    if run.state == api.Run.STATE_STOPPED or failed_and_closed:
        message = f"the maintenance run {name} has hosts that failed: {reasons}"
        yield Condition(api.Alert(name=RUN_FAILED, run=name, message=message))
    stuck = api.Alert(
        name=RUN_STUCK, run=name, message=f"the maintenance run {name} is stuck: {reasons}"
    )
    is_runner_silent = any(b.stuck and b.kind == b.KIND_HANDOVER for b in run.blockers)
    if run.stuck or is_runner_silent:
        yield Condition(stuck)
    # Each new try of a blocked host is no news, so only a host that is finished counts.
    if run.state == api.Run.STATE_RUNNING and not any(map(is_by_the_calendar, run.blockers)):
        left = run.hosts_total - run.hosts_done - run.hosts_failed
        usual = max(nanos(run.host_time), nanos(run.spec.host_time))
        yield Condition(stuck, nanos(config.stuck_after) + 2 * usual, left)
        yield Condition(stuck, after=None, left=left)


def of_cluster(
    name: str, disconnection: api.Blocker | None, config: AlertConfig
) -> Iterator[Condition]:
    if disconnection:
        message = f"{disconnection.message}, so no task there is watched or replaced"
        alert = api.Alert(name=DISCONNECTED, cluster=name, message=message)
        yield Condition(alert, nanos(config.down_after))


def standstill(
    alert: api.Alert, left: int, patience: int, is_stuck: bool, blockers: Sequence[api.Blocker]
) -> Iterator[Condition]:
    """Work that has no legal step, or of which as much has been left for too long."""
    if is_stuck:
        yield Condition(alert)
    if any(map(is_by_the_calendar, blockers)):
        return
    if left:
        yield Condition(alert, patience, left)
    if has_obstacle(blockers) and left:  # The verdict wavers each time that it is looked at again.
        yield Condition(alert, after=None, left=left)


def for_app(spec: api.AppSpec, name: str, message: str) -> api.Alert:
    return api.Alert(
        name=name, app=spec.name, cluster=spec.cluster, message=message, monitoring=spec.monitoring
    )


def _of_canary(app: api.App, config: AlertConfig) -> Iterator[Condition]:
    step, evidence = canary_steps.current(app), app.rollout.canary.evidence
    lacking = [each.message for each in evidence if each.result != each.RESULT_PASSING]
    if step is not None and lacking:
        where = f"{app.spec.name} cannot be judged at {canary_steps.position(app)}"
        alert = for_app(app.spec, CANARY_UNDECIDED, f"{where}: {'; '.join(lacking)}")
        yield Condition(alert, nanos(step.hold) + nanos(config.stuck_after))


def _work_left(app: api.App, status: api.AppStatus, size: int) -> int:
    """A rollout that is paused, holds at a canary step or runs its command is not work."""
    is_preparing = before_rollout.is_awaited(app) and app.rollout.before_rollout.running
    is_waiting = canary_steps.is_holding(app) or is_preparing
    if app.rollout.state == api.Rollout.STATE_ACTIVE and not is_waiting:
        return status.old + status.at_risk + status.draining + max(size - status.new, 0)
    return status.at_risk + status.draining + max(size - status.available, 0)


def _reasons(blockers: Sequence[api.Blocker]) -> str:
    return "; ".join(blocker.message for blocker in blockers) or "no reason is known"
