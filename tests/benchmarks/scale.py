"""Every service under a large simulated cluster, with every app bounced at once."""

import contextlib
import itertools
import os
import re
import signal
import threading
import time
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import psutil
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from prometheus_client.parser import text_string_to_metric_families

from changeover import api
from changeover.load.fleet import Fleet
from changeover.load.scheduler import idle_task
from changeover.runtime.rpc.route import Route
from changeover.runtime.wire import SERVICES
from tests.benchmarks.results import Figure, Row, seconds_for, simulated
from tests.end_to_end.deployment import BIN, RELEASE, until

IDLE_SECONDS = 30
PATIENCE = 3600


@dataclass
class Run:
    seconds: float
    cpu_seconds: float
    gibibytes: float
    lowest: int
    idle_percent: float | None = None
    restart_seconds: dict[str, float] = field(default_factory=dict)
    silent_seconds: float | None = None  # The cluster service's longest, in its restart.


def processes(deployment):
    pids = (deployment.home.running(name).pid for name in ("up", *SERVICES))
    return [psutil.Process(pid) for pid in pids]


def cpu_seconds(deployment):
    return sum(sum(process.cpu_times()[:2]) for process in processes(deployment))


def peak_gibibytes(deployment):
    statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in processes(deployment))
    return sum(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses) / 2**20


def metric_values(deployment, service, name):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{deployment.home.running(service).metrics}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return [each.value for family in families for each in family.samples if each.name == name]


def longest_stall_milliseconds(deployment):
    metric = "changeover_longest_stall_cpu_seconds"
    stalls = [value for name in SERVICES for value in metric_values(deployment, name, metric)]
    assert len(stalls) == len(SERVICES)
    return 1000 * max(stalls)


def template(instances):
    return api.AppSpec(
        instances=instances,
        task=idle_task(),
        bounce={"max_surge": {"percentage": 25}},
        sla={"percentage": 90},
    )


def seconds_to_recover(deployment, name, canary):
    """From `kill -9` until a small app has been bounced, which takes four of the services."""
    before = deployment.home.running(name).pid

    def restart():
        os.kill(before, signal.SIGKILL)
        until(lambda: (now := deployment.home.running(name)) and now.pid != before)
        until(lambda: deployment.client.health(name) == "serving", PATIENCE)
        canary.deploy(PATIENCE)

    return seconds_for(restart)


@contextlib.contextmanager
def times_of_health_answers(address):
    """Any answer counts, `not serving` too."""
    times, is_over = [time.perf_counter()], threading.Event()

    def keep_asking():
        with grpc.insecure_channel(address, Route("", address).channel_options) as channel:
            while not is_over.wait(0.1):
                with contextlib.suppress(grpc.RpcError):
                    HealthStub(channel).Check(HealthCheckRequest(), timeout=PATIENCE)
                    times.append(time.perf_counter())

    asking = threading.Thread(target=keep_asking)
    asking.start()
    try:
        yield times
    finally:
        is_over.set()
        asking.join()


def run(hosts, apps, instances, in_full=False, programs=BIN):
    with simulated(hosts, programs) as deployment:
        fleet = Fleet(deployment.client, template(instances), apps)  # It goes with the deployment.
        fleet.deploy(PATIENCE)
        idle = None
        if in_full:
            time.sleep(2)
            before = cpu_seconds(deployment)
            time.sleep(IDLE_SECONDS)
            idle = 100 * (cpu_seconds(deployment) - before) / IDLE_SECONDS
        before = cpu_seconds(deployment)
        bounce = fleet.bounce(PATIENCE)
        spent, memory = cpu_seconds(deployment) - before, peak_gibibytes(deployment)
        found = Run(bounce.seconds, spent, memory, bounce.lowest, idle)
        if in_full:
            canary = Fleet(deployment.client, template(1), 1)
            canary.deploy(PATIENCE)
            for name in SERVICES:
                with times_of_health_answers(deployment.addresses[name]) as times:
                    found.restart_seconds[name] = seconds_to_recover(deployment, name, canary)
                if name == "cluster":
                    found.silent_seconds = max(b - a for a, b in itertools.pairwise(times))
        print(f"  {hosts:,} hosts, {apps:,} apps of {instances:,}: {found}", flush=True)
        return found


def figure(runs, quantity, unit):
    return Figure([getattr(each, quantity) for each in runs], unit)


def growth(what, small, large):
    for quantity, name, unit in (
        ("seconds", "time", "s"),
        ("cpu_seconds", "cpu time", "s"),
        ("gibibytes", "memory", "GiB"),
    ):
        ours, other = (figure(runs, quantity, unit) for runs in (large, small))
        yield Row(f"{what}: {name}", ours, at_most=13, other=other, other_is="a tenth")


def beside_the_release(work, ours, released, quantity, at_least=None):
    ours, other = (figure(runs, quantity, "s") for runs in (ours, released))
    return Row(work, ours, at_least, other=other, other_is="0.1.0", times_faster=True)


def restarts(ours, released, at_least=None):
    for name in SERVICES:
        here, other = (
            Figure([each.restart_seconds[name] for each in runs], "s") for runs in (ours, released)
        )
        work, target = (
            f"… {name} back at work after `kill -9`",
            at_least if name == "cluster" else None,
        )
        yield Row(work, here, target, other=other, other_is="0.1.0", times_faster=True)
    work = "… the longest that cluster answered no health check meanwhile"
    yield beside_the_release(work, ours, released, "silent_seconds")


def fleet(runs):
    small = [run(1000, 100, 100) for _ in range(runs)]
    large = [run(10_000, 1000, 100, in_full=True) for _ in range(runs)]
    released = [run(10_000, 1000, 100, in_full=True, programs=RELEASE) for _ in range(runs)]
    work = "Bounce 100,000 tasks in 1,000 apps on 10,000 hosts"
    yield beside_the_release(work, large, released, "seconds")
    yield beside_the_release("… cpu time", large, released, "cpu_seconds", 3)
    lowest = min(each.lowest for each in large)
    yield Row("… the fewest in service in any app, in any run", Figure([lowest], "of 100"), 90)
    yield Row("… peak memory of all processes", figure(large, "gibibytes", "GiB"), at_most=1.2)
    yield Row("… that of 0.1.0", figure(released, "gibibytes", "GiB"))
    yield Row("… use of a core when idle", figure(large, "idle_percent", "%"), at_most=2)
    yield from restarts(large, released)
    yield from growth("10,000 hosts, 100,000 tasks", small, large)


def one_app(runs):
    small, large = ([run(size, 1, size) for _ in range(runs)] for size in (1000, 10_000))
    yield from growth("One app of 10,000 instances", small, large)


def million(_):
    """Once, and only when it is asked for by name."""
    found = [run(50_000, 10_000, 100, in_full=True)]
    released = [run(50_000, 10_000, 100, in_full=True, programs=RELEASE)]
    yield beside_the_release(
        "Bounce 1,000,000 tasks on 50,000 hosts", found, released, "seconds", 3
    )
    yield Row("… peak memory of all processes", figure(found, "gibibytes", "GiB"), at_most=4)
    yield Row("… use of a core when idle", figure(found, "idle_percent", "%"))
    yield from restarts(found, released, 5)
