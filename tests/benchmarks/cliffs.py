"""Shapes of work that could cost more than in proportion, each at a size and at ten times it."""

import contextlib
import threading
import time
from dataclasses import dataclass

import psutil

from changeover import api
from changeover.fastcore import NEVER, OfferBook, TaskTable
from changeover.load.callers import call_all
from changeover.load.fleet import Fleet
from changeover.load.scheduler import idle_task
from tests.benchmarks.results import Figure, Row, simulated
from tests.benchmarks.scale import (
    PATIENCE,
    cpu_seconds,
    figure,
    longest_stall_milliseconds,
    peak_gibibytes,
    template,
)
from tests.end_to_end.deployment import until

CRASHING_SECONDS = 30


@dataclass
class Cost:
    cpu_seconds: float = 0
    gibibytes: float = 0
    stall_milliseconds: float = 0


@contextlib.contextmanager
def measured(deployment):
    """The stall and the memory are of the deployment's whole life, its setting up included."""
    cost, before = Cost(), cpu_seconds(deployment)
    yield cost
    cost.cpu_seconds, cost.gibibytes = cpu_seconds(deployment) - before, peak_gibibytes(deployment)
    cost.stall_milliseconds = longest_stall_milliseconds(deployment)


def apply_all(client, specs, callers=8):
    applied = []
    call_all(lambda spec: applied.append(client.apply(spec)), specs, callers)
    return applied


def one_budget(apps):
    """Redeploy {:,} two-task, stop-first apps under one budget"""
    stop_first = api.AppSpec(
        instances=2, task=idle_task(), bounce={"max_surge": {"count": 0}}, sla={"count": 1}
    )
    with simulated(apps // 5, start_time="100ms") as deployment:
        fleet = Fleet(deployment.client, stop_first, apps)
        fleet.deploy(PATIENCE)
        budget = api.Budget(name="all", apps=fleet.names, max_unavailable=20)
        deployment.client.sla.SetBudget(api.SetBudgetRequest(budget=budget))
        with measured(deployment) as cost:
            fleet.deploy(PATIENCE)
    return cost


def crash_loop(tasks):
    """One app whose {:,} tasks all crash, again and again"""
    spec = api.AppSpec(name="web", instances=tasks, task=idle_task(), bounce={"max_failures": 999})
    with simulated(tasks // 20, failure_rate=1) as deployment, measured(deployment) as cost:
        deployment.client.apply(spec)
        time.sleep(CRASHING_SECONDS)
    return cost


def no_room(apps):
    """{:,} apps that do not fit, and another's scale-down"""
    specs = [api.AppSpec(name=f"big-{n}", instances=2, task=idle_task()) for n in range(apps)]
    for spec in specs:
        spec.task.resources.cpus = 1000

    def are_all_stuck():
        pages = client.pages(client.bounce.ListApps, api.ListAppsRequest())
        time.sleep(0.5)
        phases = [app.status.phase for page in pages for app in page.apps]
        return phases.count(api.AppStatus.PHASE_STUCK) == apps

    with simulated(10) as deployment:
        client = deployment.client
        other = Fleet(client, template(20), 1)
        other.deploy(PATIENCE)
        with measured(deployment) as cost:
            apply_all(client, specs)
            until(are_all_stuck, PATIENCE)
            scale = api.ScaleAppRequest(name=other.names[0], instances=10)
            client.wait_for_apps([client.bounce.ScaleApp(scale).app], PATIENCE)
            time.sleep(3)
    return cost


def endpoint_watchers(watchers):
    """Bounce 1,000 tasks with {:,} endpoint watchers"""

    def follow(watch):
        with contextlib.suppress(Exception):  # It ends with the deployment.
            for _ in watch:
                pass

    with simulated(100) as deployment:
        fleet = Fleet(deployment.client, template(1000), 1)
        fleet.deploy(PATIENCE)
        request = api.WatchEndpointsRequest(app=fleet.names[0])
        for _ in range(watchers):
            watch = deployment.client.cluster.WatchEndpoints(request)
            threading.Thread(target=follow, args=[watch], daemon=True).start()
        with measured(deployment) as cost:
            fleet.deploy(PATIENCE)
    return cost


def dependencies(apps):
    """Apply {:,} apps with three dependencies each"""
    specs = [api.AppSpec(name=f"app-{n}", task=idle_task()) for n in range(apps)]
    for number, spec in enumerate(specs[3:], 3):
        spec.dependencies.extend(f"app-{number // 4 + n}" for n in range(3))
    with simulated(50, start_time="100ms") as deployment, measured(deployment) as cost:
        applied = apply_all(deployment.client, specs, callers=1)
        deployment.client.wait_for_apps(applied, PATIENCE)
    return cost


def listing(tasks):
    """List {:,} tasks, a page at a time"""
    with simulated(tasks // 10) as deployment:
        client, listed = deployment.client, 0
        Fleet(client, template(100), tasks // 100).deploy(PATIENCE)
        request = api.ListTasksRequest(page_size=100)
        with measured(deployment) as cost:
            while not listed or request.page_token:
                page = client.cluster.ListTasks(request)
                listed, request.page_token = listed + len(page.tasks), page.next_page_token
        assert listed == tasks
    return cost


def canaries(apps):
    """Roll {:,} apps through a canary step"""
    spec = template(4)
    spec.canary.steps.add(count=1, hold={"seconds": 2})
    with simulated(apps // 2) as deployment:
        fleet = Fleet(deployment.client, spec, apps)
        fleet.deploy(PATIENCE)
        with measured(deployment) as cost:
            fleet.deploy(PATIENCE)
    return cost


def at_both_sizes(shape, size):
    def benchmark(runs):
        small, large = ([shape(n) for _ in range(runs)] for n in (size // 10, size))
        for quantity, work, unit in (
            ("cpu_seconds", f"{shape.__doc__.format(size)}: cpu time", "s"),
            ("gibibytes", "… memory", "GiB"),
        ):
            ours, other = (figure(each, quantity, unit) for each in (large, small))
            yield Row(work, ours, at_most=13, other=other, other_is="a tenth")
        yield Row("… longest stall", figure(large, "stall_milliseconds", "ms"), at_most=250)

    benchmark.__name__ = f"cliff_{shape.__name__}"
    return benchmark


def cliff_departed_hosts(_):
    table, book, process = TaskTable(), OfferBook([None], 1), psutil.Process()
    before = process.memory_info().rss
    for number in range(200_000):
        host = f"ip-{number}.internal"
        table.put("web.1", "web", "1", host, 0, 0, 0, NEVER, 0)
        book.set_host(host, {"instance_id": f"i-{number:017x}"}, 0, NEVER)
        book.remove_host(host)
    kept = (process.memory_info().rss - before) / 2**20
    yield Row("Memory kept for 200,000 hosts that came and went", Figure([kept], "MiB"), at_most=5)


ALL = (
    at_both_sizes(one_budget, 1000),
    at_both_sizes(crash_loop, 10_000),
    at_both_sizes(no_room, 300),
    at_both_sizes(endpoint_watchers, 20),
    at_both_sizes(dependencies, 400),
    at_both_sizes(listing, 30_000),
    at_both_sizes(canaries, 500),
    cliff_departed_hosts,
)
