"""Where an app, a guarded workload or a host stands, in a sentence."""

from collections.abc import Sequence

from changeover import api
from changeover.bounce.apps import canary_steps, rollouts
from changeover.bounce.maintenance.drain_step import FAILED_IN_RUN, RUNS
from changeover.fastcore import TaskFacts
from changeover.specs.apps import describe_versions
from changeover.specs.policies import describe_cause
from changeover.specs.text import counted, word
from changeover.specs.units import format_time, nanos


def app_summary(app: api.App) -> str:
    status, rollout = app.status, app.rollout
    if app.deleting:
        doing = "is being deleted"
    elif rollouts.is_live(rollout):
        doing = f"is rolling {'back' if rollout.rollback_version else 'forward'} to {app.version}"
        if canary_steps.current(app):
            doing += f", at {canary_steps.position(app)}"
    elif rollouts.was_given_up(rollout) and app.version != app.stable_version:
        how = word(api.Rollout.State, rollout.state)
        running = describe_versions(status)
        doing = (
            f"runs {running}, as its {how} rollout left it ({rollout.reason or 'no reason given'})"
        )
    else:
        doing = f"is at version {app.version}"
    outlook = {
        api.AppStatus.PHASE_STEADY: " It is waiting for nothing.",
        api.AppStatus.PHASE_STUCK: " No legal step exists.",
    }.get(status.phase, "")
    numbers = f"{status.available} of {app.spec.instances} available, and a floor of {status.floor}"
    return f"{app.spec.name} {doing}, with {numbers}.{outlook}"


def workload_summary(status: api.GuardStatus) -> str:
    workload = status.workload
    how = "Its pods are replaced before they go."
    if workload.no_surge_reason:
        how = f"Its pods only pass the gate, as {workload.no_surge_reason}."
    causes = sorted({describe_cause(move.cause) for move in status.moves})
    doing = f"It has {counted(len(status.moves), 'pod')} leaving, for {' and '.join(causes)}."
    if not status.moves:
        doing = "" if status.blockers else "It is waiting for nothing."
    warnings = [f"Warning: {warning}." for warning in workload.warnings]
    numbers = (
        f"{workload.app} is a guarded {workload.kind}, with {status.available} of {workload.size} "
        f"available, and a floor of {status.floor} from {workload.floor_source}."
    )
    return " ".join(filter(None, (numbers, how, doing, *warnings)))


def host_summary(host: api.Host, drain: api.Drain | None, tasks: Sequence[TaskFacts]) -> str:
    name, holds = host.name, counted(len(tasks), "task")
    if drain is None:
        state = "unreachable" if host.unreachable else "cordoned" if host.cordoned else "in service"
        evicted = sum(task.eviction_requested for task in tasks)
        moving = f" Its engine was asked to evict {counted(evicted, 'task')}." if evicted else ""
        return f"{name} is {state}, with {holds}.{moving}"
    summary = f"{name} is {word(api.Drain.State, drain.state)}, with {holds}."
    if drain.owner.name == RUNS:
        return f"{summary} That is {drain.reason}, which will reopen it."
    if drain.owner.name == FAILED_IN_RUN:
        return f"{summary} It stays closed until it is retried or undrained, as {drain.reason}."
    if drain.state == api.Drain.STATE_SCHEDULED and drain.HasField("start_time"):
        return f"{summary} Its drain begins at {format_time(nanos(drain.start_time))}."
    if drain.state == api.Drain.STATE_DRAINED:
        return f"{summary} It takes no work until it is undrained."
    if drain.HasField("deadline_time"):
        return f"{summary} SLAs are overridden at {format_time(nanos(drain.deadline_time))}."
    return summary
