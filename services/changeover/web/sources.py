"""How each topic is read from the API. Every token may read all of this, so it can be shared."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from google.protobuf.message import Message

from changeover import api
from changeover.runtime.errors import Code, ServiceError
from changeover.runtime.rpc.paging import every_page
from changeover.runtime.wire import SERVICES
from changeover.specs.predicates import copy_of
from changeover.specs.units import nanos
from changeover.web.upstream import Caller

Row = Message | Mapping[str, Any]
Rows = Mapping[str, Row | None]  # By key. None is for one that has gone.

_MOST_ROWS = 500  # Of tasks and permits. A row under the empty key says that there are others.
_MOST_ENDED_TASKS = 20
_MOST_EVENTS = 200


class Poll(NamedTuple):
    """A source that is asked again and again, at most this often."""

    read: Callable[..., Awaitable[Rows]]
    seconds: float = 1


class Watch(NamedTuple):
    """A source that sends its changes. With each comes whether those are all the rows."""

    follow: Callable[[Caller], AsyncGenerator[tuple[Rows, bool]]]


def named(topic: str) -> Poll | Watch:
    """A topic is `KIND`, or `KIND/NAME`."""
    kind, _, name = topic.partition("/")
    if topic in _OF_EVERYTHING:
        return _OF_EVERYTHING[topic]
    if kind in _OF_ONE and name:
        return Poll(partial(_OF_ONE[kind].read, name=name), _OF_ONE[kind].seconds)
    raise ServiceError(Code.INVALID_ARGUMENT, f"there is no topic {topic!r}")


async def _apps(caller: Caller) -> AsyncGenerator[tuple[Rows, bool]]:
    rows: dict[str, Row | None] = {}
    async for update in caller.bounce.WatchApps(api.WatchAppsRequest()):
        rows |= dict.fromkeys(update.removed_names)
        rows |= {app.spec.name: _without_settings(app) for app in update.apps}
        if not update.more:
            yield rows, update.snapshot
            rows = {}


def _without_settings(app: api.App) -> api.App:
    spec = app.spec
    return api.App(
        spec=api.AppSpec(name=spec.name, instances=spec.instances, cluster=spec.cluster),
        version=app.version,
        stable_version=app.stable_version,
        rollout=app.rollout,
        deleting=app.deleting,
        status=app.status,
    )


async def _drains(caller: Caller) -> AsyncGenerator[tuple[Rows, bool]]:
    rows: dict[str, Row | None] = {}
    async for update in caller.bounce.WatchDrains(api.WatchDrainsRequest()):
        rows |= dict.fromkeys(update.removed_hosts)
        rows |= {drain.host: copy_of(drain) for drain in update.drains}
        if not update.more:
            yield rows, update.snapshot
            rows = {}


async def _services(caller: Caller) -> Rows:
    found = await asyncio.gather(*map(caller.upstream.health, SERVICES))
    return {
        name: {"name": name, "health": health} for name, health in zip(SERVICES, found, strict=True)
    }


async def _clusters(caller: Caller) -> Rows:
    clusters = (await caller.cluster.ListClusters(api.ListClustersRequest())).clusters
    for cluster in clusters:
        cluster.ClearField("admission")
    return {cluster.name: cluster for cluster in clusters}


async def _alerts(caller: Caller) -> Rows:
    pages = every_page(caller.alerts.ListAlerts, api.ListAlertsRequest())
    return {
        f"{alert.name}/{alert.app}/{alert.host}/{alert.cluster}/{alert.run}": alert
        async for page in pages
        for alert in page.alerts
    }


async def _guarded(caller: Caller) -> Rows:
    pages = every_page(caller.guard.ListGuardedWorkloads, api.ListGuardedWorkloadsRequest())
    return {each.workload.app: each async for page in pages for each in page.workloads}


async def _runs(caller: Caller) -> Rows:
    pages = every_page(caller.maintenance.ListRuns, api.ListRunsRequest())
    return {run.spec.name: run async for page in pages for run in page.runs}


async def _freezes(caller: Caller) -> Rows:
    answer = await caller.sla.GetFreeze(api.GetFreezeRequest())
    on_all = {"": answer.freeze} if answer.HasField("freeze") else {}
    return on_all | {freeze.app: freeze for freeze in answer.app_freezes}


async def _hosts(caller: Caller) -> Rows:
    pages = every_page(caller.cluster.ListHosts, api.ListHostsRequest())
    return {each.host.name: _host_in_short(each) async for page in pages for each in page.hosts}


def _host_in_short(usage: api.HostUsage) -> Row:
    """There may be 10,000, so this is no place for whole messages."""
    host, capacity, free = usage.host, usage.host.capacity, usage.free
    return {
        "name": host.name,
        "cluster": host.cluster,
        "zone": host.attributes.get("zone", ""),
        "unreachable": host.unreachable,
        "cordoned": host.cordoned,
        "tasks": usage.tasks,
        "cpus": [capacity.cpus - free.cpus, capacity.cpus],
        "memory": [capacity.memory_bytes - free.memory_bytes, capacity.memory_bytes],
    }


async def _permits(caller: Caller) -> Rows:
    page = await caller.sla.ListPermits(api.ListPermitsRequest(page_size=_MOST_ROWS))
    return {**{permit.task_id: permit for permit in page.permits}, **_more(page.next_page_token)}


async def _budgets(caller: Caller) -> Rows:
    pages = every_page(caller.sla.ListBudgets, api.ListBudgetsRequest())
    return {usage.budget.name: usage async for page in pages for usage in page.budgets}


async def _groups(caller: Caller) -> Rows:
    pages = every_page(caller.capacity.ListScalingGroups, api.ListScalingGroupsRequest())
    return {group.name: group async for page in pages for group in page.groups}


async def _spot(caller: Caller) -> Rows:
    return {"": await caller.capacity.GetSpotSettings(api.GetSpotSettingsRequest())}


async def _timeline(caller: Caller, name: str) -> Rows:
    timeline = await caller.timelines.GetTimeline(api.GetTimelineRequest(app=name))
    points = {f"point/{nanos(point.time)}": point for point in timeline.points}
    return {**points, **{f"mark/{nanos(mark.time)}": mark for mark in timeline.marks}}


async def _history(caller: Caller, name: str) -> Rows:
    history = await caller.bounce.ListRollouts(api.ListRolloutsRequest(name=name))
    runs = {
        f"version/{version}": {"runs": task.image or task.command or " ".join(task.args)}
        for version, task in history.versions.items()
    }
    return {**runs, **{f"rollout/{rollout.number}": rollout for rollout in history.rollouts}}


async def _tasks(caller: Caller, app: str = "", host: str = "") -> Rows:
    request = api.ListTasksRequest(app=app, host=host, page_size=_MOST_ROWS)
    page = await caller.cluster.ListTasks(request)
    return {**{task.id: task for task in page.tasks}, **_more(page.next_page_token)}


async def _ended_tasks(caller: Caller, name: str) -> Rows:
    request = api.ListTasksRequest(app=name, show_ended=True)
    pages = every_page(caller.cluster.ListTasks, request)
    ended = [task async for page in pages for task in page.tasks if task.HasField("end_time")]
    ended.sort(key=lambda task: nanos(task.end_time))
    return {task.id: copy_of(task) for task in ended[-_MOST_ENDED_TASKS:]}


async def _events(caller: Caller, app: str = "", host: str = "") -> Rows:
    events: list[api.Event] = []
    for service, audit in _EVENT_STREAMS:
        request = api.ListEventsRequest(filter=api.EventFilter(app=app, host=host, audit=audit))
        async for page in every_page(caller.events[service].ListEvents, request):
            events += page.events
    events.sort(key=lambda event: nanos(event.time))
    return {f"{event.service}/{event.sequence}": event for event in events[-_MOST_EVENTS:]}


async def _run(caller: Caller, name: str) -> Rows:
    run = (await caller.maintenance.GetRun(api.GetRunRequest(run=name, all_hosts=True))).run
    hosts = {f"host/{host.host}": copy_of(host) for host in run.hosts}
    run.ClearField("hosts")
    return {"": run, **hosts}


def _more(next_page_token: str) -> Rows:
    return {"": {"more": True}} if next_page_token else {}


_EVENT_STREAMS = [
    *((service, False) for service in ("bounce", "sla", "cluster", "offers")),
    *((service, True) for service in ("bounce", "sla")),
]
_OF_EVERYTHING: dict[str, Poll | Watch] = {
    "apps": Watch(_apps),
    "drains": Watch(_drains),
    "services": Poll(_services, 2),
    "clusters": Poll(_clusters, 2),
    "alerts": Poll(_alerts, 2),
    "guarded": Poll(_guarded),
    "runs": Poll(_runs, 2),
    "freezes": Poll(_freezes, 2),
    "hosts": Poll(_hosts),
    "permits": Poll(_permits),
    "budgets": Poll(_budgets, 2),
    "groups": Poll(_groups, 10),
    "spot": Poll(_spot, 10),
}
_OF_ONE = {
    "timeline": Poll(_timeline),
    "history": Poll(_history, 3),
    "tasks": Poll(lambda caller, name: _tasks(caller, app=name)),
    "ended-tasks": Poll(_ended_tasks, 3),
    "events": Poll(lambda caller, name: _events(caller, app=name), 3),
    "host-tasks": Poll(lambda caller, name: _tasks(caller, host=name)),
    "host-events": Poll(lambda caller, name: _events(caller, host=name), 3),
    "run": Poll(_run),
}
