"""A whole simulated fleet taken out in turn: by a maintenance run, and by a plain loop."""

from dataclasses import dataclass

from changeover import api
from changeover.load.availability import AvailabilityWatch
from changeover.load.fleet import Fleet
from tests.benchmarks.results import Figure, Row, seconds_for, simulated
from tests.benchmarks.scale import PATIENCE, cpu_seconds, figure, metric_values, template

TASK_CPUS = 0.56  # Ten of them fill 70% of a host.


@dataclass
class Cost:
    seconds: float
    cpu_seconds: float
    moves: float  # For each task.
    lowest: int


def by_a_run(deployment, _):
    deployment.run("maintain", "--all", "--max-parallel", "5%", "--run", "true")


def by_a_loop(deployment, hosts):
    client, at_a_time = deployment.client, len(hosts) // 20
    for first in range(0, len(hosts), at_a_time):
        some = hosts[first : first + at_a_time]
        client.bounce.DrainHosts(api.DrainHostsRequest(hosts=some))
        client.wait_for_drains(some, PATIENCE)
        client.bounce.UndrainHosts(api.UndrainHostsRequest(hosts=some))


def half_by_one_drain(deployment, hosts):
    half = hosts[: len(hosts) // 2]
    deployment.client.bounce.DrainHosts(api.DrainHostsRequest(hosts=half, max_parallel=10))
    deployment.client.wait_for_drains(half, PATIENCE)


def tasks_removed(deployment):
    return sum(metric_values(deployment, "sla", "changeover_sla_permits_granted_total"))


def measure(work, hosts, tasks, app_size=100):
    spec = template(app_size)
    spec.task.resources.cpus = TASK_CPUS
    with simulated(hosts) as deployment:
        fleet = Fleet(deployment.client, spec, tasks // app_size)  # It goes with the deployment.
        fleet.deploy(PATIENCE)
        names = [f"host-{number}" for number in range(1, hosts + 1)]
        with AvailabilityWatch(deployment.client, fleet.names) as availability:
            before = cpu_seconds(deployment)
            seconds = seconds_for(lambda: work(deployment, names))
            spent = cpu_seconds(deployment) - before
        cost = Cost(seconds, spent, tasks_removed(deployment) / tasks, availability.lowest)
    print(f"  {hosts:,} hosts {work.__name__.replace('_', ' ')}: {cost}", flush=True)
    return cost


def growth(what, small, large):
    ours, other = (figure(runs, "cpu_seconds", "s") for runs in (large, small))
    return Row(f"{what}: cpu time", ours, at_most=13, other=other, other_is="a tenth")


def patching(runs):
    small, large, plain = (
        [measure(work, hosts, 10 * hosts) for _ in range(runs)]
        for work, hosts in ((by_a_run, 100), (by_a_run, 1000), (by_a_loop, 1000))
    )
    work = "Patch 1,000 hosts with 10,000 tasks, 5% at a time"
    yield Row(work, figure(large, "moves", "moves a task"), at_most=1.1)
    yield Row("… by a plain drain-and-undrain loop", figure(plain, "moves", "moves a task"))
    lowest = min(each.lowest for each in large)
    yield Row("… the fewest in service in any app, in any run", Figure([lowest], "of 100"), 90)
    ours, other = (figure(each, "seconds", "s") for each in (large, plain))
    yield Row("… time", ours, other=other, other_is="the loop")
    yield growth("Patch 1,000 hosts", small, large)


def draining(runs):
    """Its apps are small, so that ten hosts have about as many apps at either size."""
    small, large = (
        [measure(half_by_one_drain, hosts, hosts, app_size=10) for _ in range(runs)]
        for hosts in (200, 2000)
    )
    yield growth("Drain 1,000 hosts of 2,000, 10 at a time", small, large)
