"""How a task's record changes, in plain Python on parsed messages: the compiled record's oracle."""

from changeover import api
from changeover.specs.predicates import is_live
from changeover.specs.units import nanos, set_time

_RUNNING = api.Task.STATE_RUNNING
_UNKNOWN, _HEALTHY = api.Task.HEALTH_UNKNOWN, api.Task.HEALTH_HEALTHY


def apply_status(task: api.Task, status: api.TaskStatus, has_check: bool, now: int) -> bool:
    """Returns whether the task changed."""
    if not is_live(task):
        # Only a task that its engine had forgotten can turn out to be running after all.
        if task.end_reason != api.Task.END_REASON_GONE or status.state != api.Task.STATE_RUNNING:
            return False
        task.ClearField("end_time")
        task.ClearField("end_reason")
    if task.state == api.Task.STATE_RUNNING and status.state == api.Task.STATE_STARTING:
        return False

    health = _health(task, status, has_check)
    message = status.message[:1000]
    changed = False
    if status.address and status.address != task.address:
        task.address, changed = status.address, True
    is_news = status.eviction_requested != task.eviction_requested
    if is_news and status.HasField("eviction_requested"):
        task.eviction_requested, changed = status.eviction_requested, True
    if status.HasField("exit_status") and not task.HasField("exit_status"):
        task.exit_status, changed = status.exit_status, True
    if (unready := _is_unready(task, status, health)) != task.unready:
        task.unready, changed = unready, True
    if (task.state, task.health, task.message) == (status.state, health, message):
        return changed
    if status.state != api.Task.STATE_UNREACHABLE:
        task.ClearField("unreachable_time")
    elif task.state != api.Task.STATE_UNREACHABLE:
        set_time(task.unreachable_time, now)
    task.state, task.health, task.message = status.state, health, message

    if health == api.Task.HEALTH_HEALTHY:
        since = min(nanos(status.healthy_time), now) if status.HasField("healthy_time") else now
        for field in ("healthy_time", "first_healthy_time"):
            if not task.HasField(field):
                set_time(getattr(task, field), since)
    elif health != api.Task.HEALTH_UNKNOWN or task.state != api.Task.STATE_RUNNING:
        # A gap in our knowledge does not end a healthy spell; bad news does.
        task.ClearField("healthy_time")

    if status.state == api.Task.STATE_ENDED:
        set_time(task.end_time, now)
        task.end_reason = status.end_reason or api.Task.END_REASON_EXITED
        if task.HasField("kill_time") and task.end_reason == api.Task.END_REASON_EXITED:
            task.end_reason = api.Task.END_REASON_KILLED
    return True


def apply_order(task: api.Task, order: api.TaskOrder, now: int) -> bool:
    """Returns whether the order was taken."""
    if not is_live(task) or task.HasField("kill_time") or order.sequence < task.order_sequence:
        return False
    task.order_sequence = order.sequence
    if order.action == api.TaskOrder.ACTION_RESTORE:
        task.ClearField("withdrawal")
        return True
    if not task.HasField("withdrawal"):
        task.withdrawal.CopyFrom(order.withdrawal)
        set_time(task.withdrawal.time, now)
    if order.action == api.TaskOrder.ACTION_KILL:
        set_time(task.kill_time, now)
    return True


def apply_mark(task: api.Task, mark: api.TrafficMark) -> bool:
    """Returns whether the mark was taken."""
    if not is_live(task) or mark.order_sequence != task.order_sequence:
        return False
    task.routing = mark.routing
    if task.HasField("withdrawal"):
        task.withdrawal.drained = mark.drained
    return True


def _health(task: api.Task, status: api.TaskStatus, has_check: bool) -> api.Task.Health.ValueType:
    if status.state != _RUNNING:
        return _UNKNOWN
    health = status.health or (task.health if has_check else _HEALTHY)
    if status.unready and health == _HEALTHY:
        return api.Task.HEALTH_SUSPECT if task.HasField("first_healthy_time") else _UNKNOWN
    return health


def _is_unready(task: api.Task, status: api.TaskStatus, health: api.Task.Health.ValueType) -> bool:
    """A gap in our knowledge does not put a task back in the endpoints."""
    is_gap = health == _UNKNOWN or (not status.health and health != _HEALTHY)
    return status.unready or (task.unready and is_gap)
