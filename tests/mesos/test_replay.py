"""A real master's events go in. Out come our reports, and calls like those that it was sent."""

import itertools
from types import SimpleNamespace

import pytest

from changeover import api
from changeover.cluster.drivers.mesos.framework import Framework
from changeover.cluster.drivers.mesos.resources import RESERVATION_LABEL, capacity_of
from changeover.internal.v1.mesos_pb2 import MesosConfig
from changeover.runtime.events import EventLog
from changeover.runtime.storage.store import Store
from changeover.specs.tasks import complete_task_spec
from changeover.specs.text import word
from changeover.specs.units import SECOND, duration, nanos
from changeover.specs.validation import Problems
from tests.mesos import ledger
from tests.mesos.stories import kind_of, story, unknown_fields
from tests.simulation.network import MemoryDatabase

MIB = 2**20
AS_OURS = ('"key":"instance"', f'"key":"{RESERVATION_LABEL}"')


class Replay:
    """Whenever the recorded scheduler launched tasks, the driver is asked to launch the same."""

    def __init__(self, lines):
        self.lines = [line for line in lines if line.get("client", "a") == "a"]
        self.reports, self.calls, self.offers, self.hosts = [], [], {}, []
        self.launches = []  # Each recorded ACCEPT, with ours.
        store, clock, numbers = Store(MemoryDatabase()), lambda: 10**18, itertools.count()
        events = EventLog("cluster", clock, store)
        env = SimpleNamespace(store=store, clock=clock, events=events, new_id=numbers.__next__)
        config = MesosConfig(role="web", principal="example")
        self.framework = Framework(env, "mesos", config, self)

    def report(self, report):
        self.reports.append(report)
        self.hosts += report.hosts
        for offer_id in report.rescinded_offer_ids:
            del self.offers[offer_id]
        self.offers |= {offer.id: offer for offer in report.offers}

    async def carry_out(self, **operation):
        self.framework.carry_out(api.Operation(**operation))
        return await self._take_calls()

    async def _take_calls(self):
        self.framework.calls.add("SUPPRESS")  # So that there is something to take.
        calls = (await self.framework.calls.take())[:-1]
        assert not [field for call in calls for field in unknown_fields(call)]
        self.calls += calls
        return calls

    async def play(self, until_note=None, launching=True):
        await self.carry_out(demand={"wanted": True})
        while self.lines:
            line = self.lines.pop(0)
            if line["dir"] == "note" and until_note and line["text"].startswith(until_note):
                break
            if line["dir"] == "event":
                self.framework.take_event(line["body"])
                await self._take_calls()
            elif kind_of(line) == "ACCEPT" and launching:
                await self.launch_likewise(line["body"]["accept"])
            elif kind_of(line) == "ACCEPT":
                [used] = line["body"]["accept"]["offer_ids"]
                await self.carry_out(decline={"offer_id": used["value"]})
        return self

    async def launch_likewise(self, accept):
        infos = [i for o in accept["operations"] for i in o.get("launch", {}).get("task_infos", [])]
        calls = await self.carry_out(
            accept={
                "offer_id": accept["offer_ids"][0]["value"],
                "tasks": map(assignment_like, infos),
                "refuse_for": duration(accept.get("filters", {}).get("refuse_seconds", 5) * SECOND),
            }
        )
        self.launches += [(accept, call["accept"]) for call in calls if call["type"] == "ACCEPT"]

    def life_of(self, task_id):
        statuses = (s for report in self.reports for s in report.tasks if s.task_id == task_id)
        return " ".join(map(in_a_word, statuses))

    def bodies(self, kind):
        return [call[kind.lower()] for call in self.calls if call["type"] == kind]


def in_a_word(status):
    if status.state == api.Task.STATE_ENDED:
        return word(api.Task.EndReason, status.end_reason).replace(" ", "_")
    if status.health > api.Task.HEALTH_UNKNOWN:
        return word(api.Task.Health, status.health)
    return word(api.Task.State, status.state)


def assignment_like(info):
    reserved = [resource for resource in info["resources"] if "reservations" in resource]
    used = capacity_of(resource for resource in info["resources"] if resource not in reserved)
    spec = api.TaskSpec(command=info["command"]["value"])
    if check := info.get("health_check"):
        spec.health_check.http = check["http"]["path"]
        for field in ("interval", "timeout", "grace_period"):
            getattr(spec.health_check, field).FromSeconds(check[f"{field}_seconds"])
    complete_task_spec(spec, Problems())
    ports = [span.first for span in used.ports]
    del used.ports[:]
    task = api.Task(id=info["task_id"]["value"], app="web", ports=ports, used=used)
    task.reservation_id = "db.0" if reserved else ""
    return api.Assignment(task=task, spec=spec)


def assert_same_launch(theirs, ours):
    assert ours["offer_ids"] == theirs["offer_ids"]
    assert ours["filters"] == theirs.get("filters", {"refuse_seconds": 5})
    [their_launch], [our_launch] = theirs["operations"], ours["operations"]
    infos = (launch["launch"]["task_infos"] for launch in (their_launch, our_launch))
    for real, info in zip(*infos, strict=True):
        assert ledger.parse(info["resources"]) == ledger.parse(real["resources"])
        assert (info["task_id"], info["agent_id"]) == (real["task_id"], real["agent_id"])
        assert real["command"].items() <= info["command"].items()
        assert info["kill_policy"] == real.get("kill_policy", info["kill_policy"])
        if check := real.get("health_check"):
            assert info["health_check"] == check | {"consecutive_failures": 2**31 - 1}


@pytest.mark.parametrize("number", [2, 3, 5, 6, 7, 10, 11, 12, 13])
async def test_a_launch_is_the_one_that_a_real_master_took(number):
    replay = await Replay(story(number)).play()
    assert_same_launch(*replay.launches[0])


@pytest.mark.parametrize("number", [2, 3, 7, 8, 10, 11, 12, 13])
async def test_exactly_the_updates_that_were_acknowledged_are(number):
    replay = Replay(story(number))
    recorded = [line["body"] for line in replay.lines if line["dir"] == "request"]
    await replay.play()
    for kind in ("ACKNOWLEDGE", "ACKNOWLEDGE_OPERATION_STATUS"):
        theirs = [call[kind.lower()] for call in recorded if call["type"] == kind]
        assert {a["uuid"]: a for a in replay.bodies(kind)} == {a["uuid"]: a for a in theirs}
    assert replay.bodies("ACKNOWLEDGE")


@pytest.mark.parametrize(
    ("number", "task_id", "life"),
    [
        (2, "web.1", "starting starting starting running healthy suspect killed gone"),
        (3, "ok.1", "starting running exited"),
        (3, "exit.1", "starting running exited"),
        (3, "polite.1", "starting running suspect killed"),
        (3, "flap.1", "starting running healthy suspect suspect failing suspect killed"),
        (3, "dup.1", "starting running running"),
        (6, "stale.1", "offer_lost offer_lost"),
        (7, "web.1", "starting running healthy healthy healthy"),
        (7, "never.2", "gone"),
        (10, "web.1", "starting running running gone gone"),
        (11, "web.2", "starting running unreachable unreachable running running unreachable gone"),
    ],
)
async def test_what_updates_mean(number, task_id, life):
    assert (await Replay(story(number)).play()).life_of(task_id) == life


async def test_a_repeated_or_reconciled_failure_is_not_another_failure():
    replay = Replay(story(3))
    failure = next(line for line in replay.lines if "'healthy': False" in str(line))
    del replay.lines[replay.lines.index(failure) + 1 :]
    status = failure["body"]["update"]["status"]
    reconciled = {"status": {key: value for key, value in status.items() if key != "uuid"}}
    replay.lines += [failure, failure | {"body": {"type": "UPDATE", "update": reconciled}}] * 2
    assert (await replay.play()).life_of("sick.1") == "starting running" + " suspect" * 5


async def test_an_offer_brings_its_host():
    replay = await Replay(story(1)).play()
    whole = api.Capacity(
        cpus=4,
        memory_bytes=4096 * MIB,
        disk_bytes=10240 * MIB,
        ports=[{"first": 31000, "last": 31099}],
    )
    attributes = {"rack": "r1", "zone": "1"}
    assert replay.hosts == [
        api.Host(name="agent1.example", address="127.0.0.1", attributes=attributes, capacity=whole)
    ]
    assert [(offer.host, offer.free) for offer in replay.offers.values()] == [
        ("agent1.example", whole)
    ]


async def test_agents_of_the_master_s_region_are_hosts_with_their_fault_domain():
    def placed(region, zone):
        return {"domain": {"fault_domain": {"region": {"name": region}, "zone": {"name": zone}}}}

    def listed(name, *domain):
        info = {"id": {"value": name}, "hostname": name, **placed(*domain)}
        return {"agent_info": info, "active": True, "pid": "slave(1)@10.0.0.1:5051"}

    replay, agents = Replay([]), [listed("near", "east", "b"), listed("far", "west", "c")]
    master, nothing = placed("east", "a"), api.Capacity()
    await replay.framework.agents.surveyed({"agents": agents}, master, lambda _: nothing)
    replay.framework.report()
    assert [(host.name, host.address, host.attributes) for host in replay.hosts] == [
        ("near", "10.0.0.1", {"region": "east", "zone": "b"})
    ]


async def test_two_offers_of_one_agent_are_passed_on_and_used_as_one():
    replay = await Replay(story(5)).play("a task that fits only in both")
    [offer] = replay.offers.values()
    assert (offer.free.cpus, offer.free.memory_bytes) == (4, 4096 * MIB)
    await replay.play("offers of two different agents")
    assert_same_launch(*replay.launches[1])
    assert {offer.host for offer in replay.offers.values()} == {"agent1.example", "agent2.example"}


@pytest.mark.parametrize(("rescinded", "cpus_left"), [(1, 3), (2, 1)])
async def test_what_is_left_when_one_of_two_offers_is_rescinded(rescinded, cpus_left):
    replay = await Replay(story(5)).play("a task that fits only in both")
    [before], prefix = replay.offers, replay.launches[0][0]["offer_ids"][0]["value"][:-1]
    rescind = {"offer_id": {"value": f"{prefix}{rescinded}"}}
    replay.framework.take_event({"type": "RESCIND", "rescind": rescind})
    [offer] = replay.offers.values()
    assert (offer.free.cpus, offer.id in (before, f"{prefix}1")) == (cpus_left, False)

    too_big = {"task": {"id": "late", "used": {"cpus": 3.5}}}
    [call] = await replay.carry_out(accept={"offer_id": before, "tasks": [too_big]})
    assert call["decline"]["offer_ids"] == [{"value": f"{prefix}{3 - rescinded}"}]
    assert (replay.life_of("late"), replay.offers) == ("offer_lost", {})


async def test_a_repeated_accept_launches_nothing_and_ends_nothing():
    replay = await Replay(story(13)).play("agent process frozen")
    [(recorded, _)], life = replay.launches, replay.life_of("web.1")
    await replay.launch_likewise(recorded)
    assert (len(replay.launches), replay.life_of("web.1")) == (1, life)


async def test_a_kill_and_a_reconciliation_name_the_agent():
    replay = await Replay(story(13)).play("implicit and explicit")
    recorded = [line["body"] for line in replay.lines if kind_of(line) in ("RECONCILE", "KILL")]
    [asking] = await replay.carry_out(reconcile={"tasks": [{"task": {"id": "web.1"}}]})
    [killing] = await replay.carry_out(kill={"task_id": "web.1"})
    assert asking["reconcile"]["tasks"] == recorded[1]["reconcile"]["tasks"][:1]
    assert killing["kill"] == recorded[2]["kill"]


async def test_an_agent_is_unreachable_from_its_failure_until_it_is_heard_from():
    replay = await Replay(story(11)).play()
    assert [host.unreachable for host in replay.hosts] == [False, True, False, True]


async def test_maintenance_is_known_to_the_nanosecond_and_accepted_only_of_an_empty_host():
    replay = await Replay(story(10)).play("the operator takes the machine down")
    times = [nanos(host.unavailable_time) for host in replay.hosts]
    assert times == [0, 1798177735037459256, 0, 1798174146041073062]
    assert not replay.bodies("ACCEPT_INVERSE_OFFERS")


async def test_other_frameworks_reservations_are_neither_free_nor_ours():
    replay = await Replay(story(8)).play("launch with other", launching=False)
    [offer] = replay.offers.values()
    assert (list(offer.reservations), offer.free.cpus) == ([], 3)


def without_ids(operations):
    """Ours are not theirs, and we reserve a volume's disk apart from the rest."""
    marked = [(op["type"], *op[op["type"].lower()].values(), "id" in op) for op in operations]
    for _, resources, _ in marked:
        for resource in resources:
            resource.get("disk", {}).get("persistence", {}).pop("id", None)
    return [(kind, ledger.parse(resources), has_id) for kind, resources, has_id in marked]


async def test_a_reservation_is_made_used_and_destroyed_as_recorded():
    lines = story(8, replacing=AS_OURS)
    accepts = [line["body"]["accept"] for line in lines if kind_of(line) == "ACCEPT"]
    reservation = api.Reservation(
        id="db.0",
        labels={"app": "db"},
        reserved={"cpus": 1, "memory_bytes": 256 * MIB, "disk_bytes": 512 * MIB},
        volumes=[{"path": "data", "size_bytes": 512 * MIB}],
    )
    replay = await Replay(lines).play("RESERVE and CREATE")
    [offer_id] = replay.offers
    [call] = await replay.carry_out(accept={"offer_id": offer_id, "reservations": [reservation]})
    assert without_ids(call["accept"]["operations"]) == without_ids(accepts[0]["operations"])

    await replay.play("launch with other", launching=False)
    assert [list(offer.reservations) for offer in replay.offers.values()] == [[reservation]]
    await replay.play("a second task")
    assert_same_launch(*replay.launches[1])

    replay = Replay([line | {"client": "a"} for line in lines if line.get("client") == "b"])
    outcomes = [line for line in replay.lines if kind_of(line) == "UPDATE_OPERATION_STATUS"]
    del replay.lines[list(map(kind_of, replay.lines)).index("ACCEPT") :]
    [offer_id] = (await replay.play()).offers
    [call] = await replay.carry_out(destroy={"offer_id": offer_id, "reservation": reservation})
    for operation, line in zip(call["accept"]["operations"], outcomes, strict=True):
        assert not replay.reports[-1].destroy_outcomes
        line["body"]["update_operation_status"]["status"]["operation_id"] = operation["id"]
        replay.framework.take_event(line["body"])
    assert list(replay.reports[-1].destroy_outcomes) == [api.DestroyOutcome(reservation_id="db.0")]
    assert without_ids(call["accept"]["operations"]) == without_ids(accepts[-1]["operations"])


async def test_events_and_states_from_a_later_mesos_are_acknowledged_and_otherwise_ignored():
    replay = await Replay(story(13)).play("agent process frozen")
    status = replay.bodies("ACKNOWLEDGE")[0] | {"state": "TASK_HIBERNATING"}
    events = [{}, {"type": "NEWS", "news": {}}, {"type": "UPDATE", "update": {"status": status}}]
    events.append({"type": "FAILURE", "failure": {**status, "executor_id": status["task_id"]}})
    replay.lines, replay.reports = [{"dir": "event", "body": event} for event in events], []
    await replay.play()
    assert (replay.reports, replay.calls[-1]["type"]) == ([], "ACKNOWLEDGE")
