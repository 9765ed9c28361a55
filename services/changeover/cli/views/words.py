"""The word or two that a table gives to the state of an app, a rollout or a task."""

from changeover import api
from changeover.specs.apps import describe_versions
from changeover.specs.text import word


def app_version(app: api.App) -> str:
    """After a failed or aborted rollout, what runs is not what was asked for."""
    return describe_versions(app.status) if app.status.available_by_version else app.version


def app_state(app: api.App) -> str:
    status, rollout = app.status, app.rollout
    if status.phase == api.AppStatus.PHASE_STUCK:
        return "blocked"
    if app.deleting:
        return "deleting"
    if any(blocker.kind == api.Blocker.KIND_CRASH_LOOP for blocker in status.blockers):
        return "crash-looping"
    was_given_up = rollout.state in (api.Rollout.STATE_FAILED, api.Rollout.STATE_ABORTED)
    if (was_given_up and app.version != app.stable_version) or not rollout.HasField("end_time"):
        return rollout_state(rollout)
    if any(blocker.kind == api.Blocker.KIND_DISCONNECTED for blocker in status.blockers):
        return "disconnected"
    if status.phase == api.AppStatus.PHASE_CHANGING and status.available < status.floor:
        return "below its floor"
    return word(api.AppStatus.Phase, status.phase)


def rollout_state(rollout: api.Rollout) -> str:
    if rollout.state == api.Rollout.STATE_ACTIVE:
        return "rolling back" if rollout.rollback_version else "rolling out"
    state = word(api.Rollout.State, rollout.state)
    is_cut_short = rollout.rollback_version and rollout.state != api.Rollout.STATE_ROLLED_BACK
    return f"{state} while rolling back" if is_cut_short else state


def task_state(task: api.Task) -> str:
    if task.state == api.Task.STATE_ENDED:
        return word(api.Task.EndReason, task.end_reason)
    if task.state != api.Task.STATE_UNREACHABLE and task.HasField("withdrawal"):
        return "stopping" if task.HasField("kill_time") else "draining"
    if task.state != api.Task.STATE_RUNNING:
        return word(api.Task.State, task.state)
    is_starting = task.health == api.Task.HEALTH_UNKNOWN and not task.HasField("first_healthy_time")
    state = "starting" if is_starting else word(api.Task.Health, task.health)
    if task.unready and task.health == api.Task.HEALTH_SUSPECT:
        state = "not ready"
    return f"{state}, to be evicted" if task.eviction_requested else state
