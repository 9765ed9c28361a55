"""What a one-off runs, and what its task's record says of it. Pure."""

from typing import NamedTuple

from changeover import api
from changeover.fastcore import TaskFacts
from changeover.internal.v1.state_pb2 import AppState
from changeover.specs.one_offs import ONE_OFF
from changeover.specs.predicates import copy_of
from changeover.specs.tasks import version_of
from changeover.specs.units import format_duration, nanos

OneOff = api.OneOff


class Ending(NamedTuple):
    """How a one-off has ended."""

    message: str
    exit_status: int | None = None


def is_live(one_off: OneOff) -> bool:
    return one_off.state in (OneOff.STATE_PENDING, OneOff.STATE_RUNNING)


def group_for(state: AppState, version: str, command: str) -> api.TaskGroup:
    """The version's image, variables and constraints, without what makes a task a server."""
    spec = copy_of(state.versions[version].task)
    spec.command = command
    spec.env.setdefault("CHANGEOVER_VERSION", version)  # The app's, not that of this spec.
    del spec.args[:], spec.health_checks[:], spec.readiness_checks[:], spec.volumes[:]
    del spec.resources.fixed_ports[:], spec.resources.port_names[:]
    spec.resources.ports = 0
    spec.ClearField("health_check")
    spec.ClearField("haproxy_server_options")
    spec.ClearField("serve_after_deletion")
    if spec.HasField("container"):
        del spec.container.ports[:]
    return api.TaskGroup(
        app=f"{state.app.spec.name[:120]}.{ONE_OFF}",
        version=f"{version}-{version_of(spec)}",  # Each command makes another spec.
        spec=spec,
        spec_is_complete=True,
        cluster=state.versions[version].cluster,
        owner=ONE_OFF,
    )


def deadline_of(one_off: OneOff) -> int:
    return nanos(one_off.create_time) + nanos(one_off.timeout)


def reason_to_stop(one_off: OneOff, app_is_gone: bool, now: int) -> str:
    if one_off.stop_reason:
        return one_off.stop_reason
    if app_is_gone:
        return "was stopped, as its app was deleted"
    if now >= deadline_of(one_off):
        return f"timed out after {format_duration(nanos(one_off.timeout))}"
    return ""


def was_turned_away(task: TaskFacts | None) -> bool:
    """It never ran, so it may be launched again."""
    return task is not None and task.end_reason == api.Task.END_REASON_OFFER_LOST


def ending_of(one_off: OneOff, facts: TaskFacts | None, stop_reason: str) -> Ending | None:
    """None while it may still run. `facts` is None if the cluster has no record of its task."""
    if facts is None and one_off.state == OneOff.STATE_RUNNING:
        return Ending("is no longer on the cluster's record, so its result is unknown")
    if facts is None or was_turned_away(facts):
        waited_for = f": {one_off.message}" if one_off.message else ""
        return Ending(f"{stop_reason} before it started{waited_for}") if stop_reason else None
    task = facts.record()
    # A pod's other containers may run on after the command has exited.
    if facts.is_live and not (task.HasField("exit_status") or facts.is_written_off):
        return None
    if facts.is_condemned:
        stopped = stop_reason or "was stopped by force"
        return Ending(f"{stopped}; its host is unreachable" if facts.is_written_off else stopped)
    if task.HasField("exit_status"):
        return Ending(f"exited with status {task.exit_status}", task.exit_status)
    return Ending(f"ended with no exit status: {task.message or 'no reason given'}")


def waiting_for_one_off(task: TaskFacts) -> api.Blocker:
    """For a drain. Stopping it would lose its work, and it cannot be moved."""
    message = f"waiting for the one-off task {task.id} to end or time out"
    return api.Blocker(kind=api.Blocker.KIND_STOPPING, message=message)
