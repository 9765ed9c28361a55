"""Questions that several services ask of the cluster's records."""

from collections.abc import Iterable
from typing import TypeVar

from google.protobuf.message import Message

from changeover import api

M = TypeVar("M", bound=Message)

# Looking these up costs more than comparing with them.
_ENDED, _DRAINING = api.Task.STATE_ENDED, api.Maintenance.MODE_DRAINING


def copy_of(message: M) -> M:
    """Also the way to keep part of a large message without keeping all of it alive."""
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def is_live(task: api.Task) -> bool:
    return task.state != _ENDED


def is_endpoint(task: api.Task) -> bool:
    return (
        task.state == api.Task.STATE_RUNNING
        and task.HasField("first_healthy_time")
        and task.health != api.Task.HEALTH_FAILING
        and not task.unready
        and not task.HasField("withdrawal")
    )


def is_draining(host: api.Host) -> bool:
    return host.maintenance.mode >= _DRAINING


def is_stuck(drain: api.Drain) -> bool:
    return bool(drain.blockers) and all(blocker.stuck for blocker in drain.blockers)


def attribute_of(host: api.Host, name: str) -> str:
    return host.name if name == "hostname" else host.attributes.get(name, "")


def is_in_place(app: api.App) -> bool:
    """What was asked of it has been done. A drain that is stuck does not undo that."""
    status, rollout = app.status, app.rollout
    if status.phase != api.AppStatus.PHASE_STUCK:
        return status.phase == api.AppStatus.PHASE_STEADY
    finished = (api.Rollout.STATE_ROLLED_FORWARD, api.Rollout.STATE_ROLLED_BACK)
    is_rolled_out = rollout.state in finished or app.stable_version == app.version
    only_drains = bool(status.at_risk) and not (status.replacing or app.deleting)
    return is_rolled_out and only_drains and status.available >= app.spec.instances


def has_obstacle(blockers: Iterable[api.Blocker]) -> bool:
    """Something is in the way, beyond tasks that are starting or stopping."""
    moving = (api.Blocker.KIND_STARTING, api.Blocker.KIND_STOPPING)
    return any(blocker.kind not in moving for blocker in blockers)


def is_by_the_calendar(blocker: api.Blocker) -> bool:
    """It is a wait that someone has planned: for a window, or for the end of a freeze."""
    planned = (api.Blocker.KIND_WINDOW, api.Blocker.KIND_FROZEN)
    return blocker.kind in planned and blocker.HasField("until_time")
