"""The compiled record, against parsed messages and plain Python, on seeded random changes."""

from contextlib import suppress
from random import Random

import pytest

from changeover import api
from changeover.fastcore.task_record import TaskRecord
from changeover.specs.predicates import copy_of, is_endpoint, is_live
from changeover.specs.resources import Room, amounts_of
from changeover.specs.units import SECOND, nanos, timestamp
from tests.fastcore.plain_lifecycle import apply_mark, apply_order, apply_status

Task = api.Task
HOSTS, APPS = ("h1", "h2"), ("web", "api")
IDS = [f"{letter}{number}" for letter in "bAé" for number in range(4)]


def some_capacity(random, most):
    capacity = api.Capacity(cpus=random.randrange(most) / 10, memory_bytes=random.randrange(most))
    for name in random.sample(["gpus", "pods"], random.randrange(3)):
        capacity.scalars[name] = random.randrange(most) / 1000
    return capacity


class Pair:
    """The record, and beside it what it should hold."""

    def __init__(self, random):
        self.random, self.record, self.now = random, TaskRecord(), 10**18
        self.tasks, self.stored, self.capacities = {}, {}, {}
        for host in HOSTS:
            self.resize(host)

    def resize(self, host=None):
        host = host or self.random.choice(HOSTS)
        capacity = self.capacities[host] = some_capacity(self.random, 99)
        for first in self.random.sample(range(1, 12), 3):
            capacity.ports.add(first=first, last=first + self.random.randrange(3))
        self.record.set_host(host, "main", capacity.SerializeToString())

    def launch(self):
        random = self.random
        if (task_id := random.choice(IDS)) in self.tasks:
            return
        common = Task(app=random.choice(APPS), version="1", cluster="main", health="HEALTH_UNKNOWN")
        common.MergeFrom(Task(state=Task.STATE_STARTING, used=some_capacity(random, 20)))
        own = Task(id=task_id, slot=random.randrange(3), ports=random.sample(range(1, 14), 2))
        asked, host = copy_of(own), random.choice(HOSTS)
        asked.MergeFrom(Task(state=Task.STATE_ENDED, host="not for the caller to say"))
        self.record.launch(common.SerializeToString(), asked.SerializeToString(), host, "10.0.0.1")
        common.MergeFrom(own)
        common.host, common.address = host, "10.0.0.1"
        self.tasks[task_id] = common

    def report(self):
        random, report = self.random, api.Report()
        for task_id in random.choices(IDS, k=4):
            report.tasks.add(
                task_id=task_id,
                state=random.choice([1, 2, 2, 2, 2, 2, 3, 4]),
                health=random.choice([0, 1, 2, 2, 3, 4]),
                end_reason=random.randrange(5),
                message=random.choice(["", "", "why", "é" * 1001]),
                address=random.choice(["", "", "10.0.0.2"]),
                eviction_requested=random.choice([None, False, True]),
                unready=random.random() < 0.2,
                healthy_time=random.choice([None, *(timestamp(self.now + n) for n in (-7, 7))]),
                exit_status=random.choice([None, 0, -9]),
            )
        reported = self.record.take_statuses(
            report.SerializeToString(), "main", self.now, "web/1".__eq__, pytest.fail
        )
        evicted = []
        for status in report.tasks:
            if task := self.tasks.get(status.task_id):
                was_evicted = task.eviction_requested
                apply_status(task, status, task.app == "web", self.now)
                evicted += [task.id] * (task.eviction_requested and not was_evicted)
        assert reported.evicted == evicted

    def order(self):
        random = self.random
        order = api.TaskOrder(
            task_id=random.choice(IDS),
            action=random.choice([1, 1, 2, 2, 3]),
            sequence=random.randrange(3),
            withdrawal=random.choice([None, {"holder": "me", "time": {"seconds": 1}}]),
        )
        request = api.OrderTasksRequest(orders=[order]).SerializeToString()
        taken = list(map(Task.FromString, self.record.take_orders(request, self.now)))
        task = self.tasks.get(order.task_id)
        assert taken == ([task] if task and apply_order(task, order, self.now) else [])

    def mark(self):
        choice = self.random.choice
        mark = api.TrafficMark(task_id=choice(IDS), order_sequence=choice([0, 1, 2]))
        mark.routing, mark.drained = choice([0, 1, 2]), choice([False, True])
        self.record.take_marks(api.MarkTrafficRequest(marks=[mark]).SerializeToString())
        if task := self.tasks.get(mark.task_id):
            apply_mark(task, mark)

    def forget(self):
        ended = [task.id for task in self.tasks.values() if not is_live(task)][:2]
        self.record.forget(ended)
        for task_id in ended:
            del self.tasks[task_id]

    def step(self):
        before = {task.id: copy_of(task) for task in self.tasks.values()}
        endpoints = {app: self.record.endpoints(app) for app in APPS}
        self.now += self.random.randrange(SECOND)
        steps = [self.resize, self.launch, self.report, self.order, self.mark, self.forget]
        self.random.choices(steps, [1, 4, 4, 3, 2, 1])[0]()
        changes = self.record.take_changes()
        self.stored |= changes.to_store
        assert set(changes.tasks) >= {n for n in IDS if before.get(n) != self.tasks.get(n)}
        assert set(changes.endpoints) >= {
            a for a in APPS if endpoints[a] != self.record.endpoints(a)
        }
        for task in self.tasks.values():
            if not is_live(task) and is_live(before[task.id]):
                assert (nanos(task.end_time), task.id) in changes.killed + changes.failed

    def compare(self):
        record, tasks = self.record, [self.tasks[name] for name in sorted(self.tasks)]
        assert {name: Task.FromString(each) for name, each in record.encoded.items()} == self.tasks
        live = list(filter(is_live, tasks))
        assert record.live_count == len(live) == len(record.live_in("main"))
        assert record.ids_after("A1", 5, "", True) == [t.id for t in tasks if t.id > "A1"][:5]
        assert sorted(record.ids_of("web", "h1", False)) == [
            task.id for task in live if (task.app, task.host) == ("web", "h1")
        ]
        assert list(api.WatchEndpointsResponse.FromString(record.endpoints("web")).endpoints) == [
            api.Endpoint(task_id=t.id, host=t.host, address=t.address, ports=t.ports, version="1")
            for t in live
            if t.app == "web" and is_endpoint(t)
        ]
        encoded, changing = record.reconciliation(
            sorted(IDS), lambda key: api.TaskSpec(image=key).SerializeToString()
        )
        assert list(api.Operation.Reconcile.FromString(encoded).tasks) == [
            api.Assignment(task=task, spec={"image": f"{task.app}/1"}) for task in live
        ]
        assert changing == [
            t.id for t in live if t.HasField("kill_time") or t.state == Task.STATE_STARTING
        ]
        for host, capacity in self.capacities.items():
            room = Room.of(capacity)
            for task in live:
                if task.host == host:
                    room.take(amounts_of(task.used), task.ports)
            offered = Room.of(api.Offer.FromString(record.standing_offer(host, 0)).free)
            assert positive(offered) == positive(Room(*record.room(host))) == positive(room)


def positive(room):
    return {name: amount for name, amount in room.amounts.items() if amount > 0}, room.ports


@pytest.mark.parametrize("seed", range(20))
def test_the_record_follows_plain_python_and_comes_back_whole_from_what_it_stored(seed):
    pair = Pair(Random(seed))
    for _ in range(200):
        pair.step()
        pair.compare()

    restarted = TaskRecord()
    restarted.load(filter(None, pair.stored.values()))
    pair.record.forget_health(pair.tasks)
    assert restarted.encoded == pair.record.encoded
    assert not restarted.take_changes().to_store


def test_a_live_task_is_not_forgotten_and_none_is_added_twice():
    record, encoded = TaskRecord(), Task(id="a", state=Task.STATE_RUNNING).SerializeToString()
    record.add(encoded)
    with pytest.raises(ValueError, match="exists already"):
        record.add(encoded)
    with pytest.raises(ValueError, match="no ended task"):
        record.forget(["a"])


def test_damaged_bytes_are_an_error_and_never_a_crash():
    random = Random(0)
    task = Task(id="a", host="h", cluster="c", ports=[300, 5], used=some_capacity(random, 99))
    report = api.Report(tasks=[{"task_id": "a", "state": 4, "message": "é"}])
    outcomes = set()
    for _ in range(5000):
        damaged = [bytearray(each.SerializeToString()) for each in (task, report)]
        victim = random.choice(damaged)
        victim[random.randrange(len(victim))] = random.randrange(256)
        record = TaskRecord()
        record.set_host("h", "c", b"")
        with suppress(ValueError):
            record.load([bytes(damaged[0])])
            record.take_statuses(bytes(damaged[1]), "c", 0, bool, bool)
            outcomes.add(record.live_count)
    assert outcomes == {0, 1}
