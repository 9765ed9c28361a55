"""What the SLA service requires of requests for removals, and the defaults that it fills in."""

from changeover import api
from changeover.runtime.mirror import ClusterMirror
from changeover.specs.policies import check_force, complete_policy, complete_record
from changeover.specs.validation import Problems

_MOST_TASKS = 10**8


def complete_removals(
    request: api.AcquirePermitsRequest | api.KillTasksRequest, mirror: ClusterMirror
) -> None:
    with Problems() as problems:
        problems.name("holder", request.holder)
        for index, app in enumerate(request.apps):
            here = problems.under(f"apps[{index}]")
            here.name("app", app.app)
            if app.HasField("fallback_policy"):
                complete_policy(app.fallback_policy, None, here.under("fallback_policy"))
            for removal in app.removals[:]:
                task = mirror.tasks.get(removal.task_id)
                if task and task.app != app.app:
                    here.add("removals.task_id", f"{task.id} belongs to {task.app}")
                here.enum("removals.cause", api.Cause, removal.cause)
                if removal.HasField("force_time"):
                    here.time("removals.force_time", removal.force_time)
                if removal.HasField("force"):
                    check_force(removal.force, here.under("removals.force"))


def complete_preview(request: api.PreviewRemovalsRequest) -> None:
    with Problems() as problems:
        problems.duration("after", request.after)
        problems.time("calendar_time", request.calendar_time)
        for index, supposed in enumerate(request.apps):
            here = problems.under(f"apps[{index}]")
            if supposed.HasField("record") or not supposed.app:
                complete_record(supposed.record, here.under("record"))
            if supposed.HasField("fallback_policy"):
                complete_policy(supposed.fallback_policy, None, here.under("fallback_policy"))
            here.between("available", supposed.available, 0, _MOST_TASKS)
            here.between("open_zone.spent", supposed.open_zone.spent, 0, _MOST_TASKS)
            for host, count in supposed.unavailable_by_host.items():
                here.between(f"unavailable_by_host[{host}]", count, 0, _MOST_TASKS)
            for removal in supposed.removals:
                here.enum("removals.cause", api.Cause, removal.cause)
