"""The planner's two first questions, for schedulers that keep their own tasks."""

from changeover import api
from changeover.bounce.planning import methods
from changeover.fastcore import NEVER, Flag, TaskTable
from changeover.specs.apps import check_margin_factor, margin_of
from changeover.specs.units import nanos
from changeover.specs.validation import Problems

_PROBE_FLAGS = {
    api.ObservedTask.DRAIN_PROBE_UNSPECIFIED: 0,
    api.ObservedTask.DRAIN_PROBE_DRAINING: Flag.DRAINING,
    api.ObservedTask.DRAIN_PROBE_FAILED: Flag.PROBE_FAILED,
}
_MOST_TASKS = 10**9


def categorize(request: api.CategorizeTasksRequest, now: int) -> api.CategorizeTasksResponse:
    with Problems() as problems:
        problems.duration("min_uptime", request.min_uptime)
        problems.time("time", request.time)
        for index, task in enumerate(request.tasks):
            here = problems.under(f"tasks[{index}]")
            here.enum("state", api.Task.State, task.state, required=True)
            here.enum("drain_probe", api.ObservedTask.DrainProbe, task.drain_probe)
            here.time("start_time", task.start_time)

    table = TaskTable()
    table.set_host_draining("draining", True)
    for index, task in enumerate(request.tasks):
        passing = any(task.health_results) or not (task.health_results or request.has_health_checks)
        healthy = passing and task.state == api.Task.STATE_RUNNING and task.HasField("start_time")
        since = nanos(task.start_time) if healthy else NEVER
        host = "draining" if task.host_draining else ""
        table.put(str(index), "", "", host, 0, 0, since, NEVER, _PROBE_FLAGS[task.drain_probe])

    now = nanos(request.time) if request.HasField("time") else now
    cutoff = now - nanos(request.min_uptime) if request.HasField("min_uptime") else NEVER
    response = api.CategorizeTasksResponse()
    for task, (category, happy) in zip(request.tasks, table.categorize("", cutoff), strict=True):
        failed = task.drain_probe == api.ObservedTask.DRAIN_PROBE_FAILED
        response.tasks.add(
            category=f"CATEGORY_{category.name}",
            happy=happy,
            warning="the drain probe failed, so the task counts as unhappy" if failed else "",
        )
    return response


def decide(request: api.DecideBounceRequest) -> api.DecideBounceResponse:
    method = request.method or api.BounceSettings.METHOD_CROSSOVER
    has_margin = method == api.BounceSettings.METHOD_CROSSOVER and request.HasField("margin_factor")
    old = methods.Old(request.old.happy, request.old.at_risk, request.old.unhappy)
    with Problems() as problems:
        problems.enum("method", api.BounceSettings.Method, method)
        if has_margin:
            check_margin_factor(request.margin_factor, problems)
        for field in ("instances", "happy_new", "old_draining"):
            problems.between(field, getattr(request, field), 0, _MOST_TASKS)
        for field, count in old._asdict().items():
            problems.between(f"old.{field}", count, 0, _MOST_TASKS)

    size, started = request.instances, request.new_version_started
    needed = margin_of(request.margin_factor, size) if has_margin else size
    drain = methods.to_drain(method, size, needed, request.happy_new, old)
    if method == api.BounceSettings.METHOD_UPTHENDOWN and not started:
        drain = methods.Old()
    return api.DecideBounceResponse(
        start_new_version=not started
        and methods.may_start(method, sum(old) + request.old_draining),
        drain=api.OldTasks(happy=drain.happy, at_risk=drain.at_risk, unhappy=drain.unhappy),
    )
