"""The compiled core beside plain Python. Each pair must agree before it is timed."""

import time
from random import Random

from changeover import api
from changeover.fastcore import NEVER, Demand, Flag, OfferBook
from changeover.fastcore.task_table import MirroredTasks
from changeover.specs.units import timestamp
from tests.benchmarks.results import Figure, Row, seconds_for
from tests.fastcore.plain import Host, Task

TASKS, OFFERS, REPEATS = 100_000, 10_000, 7
CUTOFF = 900


def plain_survey(tasks, draining_hosts, size):
    """Only the lists that a healthy bounce fills: a fairer baseline than the slow oracle."""
    staying, starting, old, at_risk, going = lists = [], [], [], [], []
    for task in sorted(tasks, key=lambda task: (task.created_at, task.id), reverse=True):
        if task.flags & Flag.DRAINING:
            going.append(task)
        elif task.healthy_since > CUTOFF:
            starting.append(task)
        elif task.host in draining_hosts:
            at_risk.append(task)
        else:
            (staying if task.version == "2" else old).append(task)
    taken = {task.slot for task in tasks}
    vacant = [slot for slot in range(size) if slot not in taken]
    return [[task.id for task in each] for each in lists], vacant


def plain_sort(hosts):
    return sorted(
        hosts,
        key=lambda h: (h.mode, -h.unavailable_at, h.amounts["cpus"], h.amounts["memory"], h.lot),
    )


def plain_first_fit(hosts, demand, horizon):
    """It stops at each host's first failed test, and says nothing of why."""
    needs = list(demand.amounts.items())
    for host in hosts:
        if demand.group in host.banned or "dedicated" in host.attributes:
            continue
        if host.mode >= 2 or horizon > host.unavailable_at:
            continue
        for name, need in needs:
            if host.amounts[name] < need:
                break
        else:
            if len(host.ports) >= demand.dynamic_ports:
                return host
    return None


def compare(work, ours, plain, runs, at_least, prepare=lambda: None):
    times = [], []
    for _ in range(runs * REPEATS):
        prepare()
        for samples, version in zip(times, (ours, plain), strict=True):
            samples.append(1000 * seconds_for(version))
    ours, plain = (Figure(samples, "ms") for samples in times)
    return Row(work, ours, at_least, other=plain, other_is="Python", times_faster=True)


def app_in_mid_bounce(size):
    """As a service's mirror holds it; and the same as plain objects."""
    random, mirrored, tasks = Random(0), MirroredTasks(None), []
    draining = {f"host-{number}" for number in range(0, 10_000, 50)}
    for host in draining:
        mirrored.table.set_host_draining(host, True)
    for slot in range(size):
        is_starting = random.random() < 0.05
        tasks.append(
            Task(
                f"web.{random.getrandbits(48):012x}",
                "web",
                "2" if is_starting else random.choice("12"),
                f"host-{random.randrange(1, 10_000, 2 if is_starting else 1)}",
                slot,
                slot // 1000,  # Tasks are launched in batches.
                NEVER if is_starting else random.randrange(CUTOFF),
                NEVER,
                Flag.PROVEN | (Flag.DRAINING if random.random() < 0.05 else 0),
            )
        )
    mirrored.take(map(encoded, tasks))
    return mirrored, tasks, draining


def encoded(task, message=""):
    record = api.Task(
        **{name: getattr(task, name) for name in ("id", "app", "version", "host", "slot")},
        state=api.Task.STATE_RUNNING,
        message=message,
        create_time=timestamp(task.created_at),
        withdrawal={} if task.flags & Flag.DRAINING else None,
    )
    if task.healthy_since != NEVER:
        record.health = api.Task.HEALTH_HEALTHY
        record.healthy_time.CopyFrom(timestamp(task.healthy_since))
    return record.SerializeToString()


def surveying(runs):
    """What the planner asks of the table, each time after one task has been replaced."""
    mirrored, tasks, draining = app_in_mid_bounce(TASKS)
    table = mirrored.table

    def replace_one():
        mirrored.remove([tasks[0].id])
        mirrored.take([encoded(tasks[0])])

    def ours():
        table.tasks("web"), table.available("web", CUTOFF), table.tally("web", "2", CUTOFF)
        table.count_by_version("web"), table.count_by_version("web", 1)
        found = table.survey("web", "2", TASKS, CUTOFF, 0)
        lists = [found.staying_happy, found.staying_unhappy, found.leaving_happy]
        return [*lists, found.leaving_at_risk, found.draining], found.vacant_slots

    def plain():
        return plain_survey(tasks, draining, TASKS)

    assert ours() == plain()
    row = compare(
        f"Survey an app of {TASKS:,} tasks for planning", ours, plain, runs, 10, replace_one
    )
    yield row
    yield Row("… which takes", row.ours, at_most=10)

    def change_and_count(mirrored, task):
        changes = [[encoded(task, str(number))] for number in range(1000)]
        began = time.perf_counter()
        for change in changes:
            mirrored.take(change)
            mirrored.table.available("web", CUTOFF)
        return 1000 * (time.perf_counter() - began)

    small, few, _ = app_in_mid_bounce(100)
    large, small = (
        Figure([change_and_count(*each) for _ in range(runs * REPEATS)], "µs")
        for each in ((mirrored, tasks[0]), (small, few[0]))
    )
    work = "… take one task's change, and count the available"
    yield Row(work, large, at_most=1.5, other=small, other_is="in an app of 100")


def offers(runs):
    random, book = Random(0), OfferBook(["cpus", "memory"], 0)
    hosts = [Host(f"host-{n}", {"zone": "abc"[n % 3]}, 0, NEVER) for n in range(OFFERS)]
    for host in hosts:
        book.set_host(host.name, host.attributes, host.mode, host.unavailable_at)

    def change_every_offer():
        for host, lot in zip(hosts, random.sample(range(2**32), OFFERS), strict=True):
            cpus, memory = 100 * random.randrange(1, 320), 2**26 * random.randrange(1, 256)
            host.lot, host.amounts, host.ports = lot, {"cpus": cpus, "memory": memory}, {80, 81}
            book.put_offer(host.name, host.lot, host.amounts, [(80, 81)])

    change_every_offer()
    assert book.hosts_in_order() == [host.name for host in plain_sort(hosts)]
    work = f"Sort {OFFERS:,} offers by cpus, then memory"
    yield compare(work, book.sort, lambda: plain_sort(hosts), runs, 10, change_every_offer)

    demand, in_order = (
        Demand("web", "web/1", 1, {"cpus": 100, "memory": 2**40}, 1),
        plain_sort(hosts),
    )

    def ours():
        return book.place([(demand, {})], 0, learn_bans=False)[0]

    assert ours() == ([], {("resource", "memory"): OFFERS})
    assert plain_first_fit(in_order, demand, 0) is None
    work = f"Match against {OFFERS:,} offers, none fitting"
    yield compare(work, ours, lambda: plain_first_fit(in_order, demand, 0), runs, 30)
