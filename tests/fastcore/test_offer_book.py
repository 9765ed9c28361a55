import copy
import tracemalloc
from collections import Counter
from random import Random

import pytest

from changeover.fastcore import NEVER, Demand, Occupancy, OfferBook, Rule
from changeover.specs.resources import Room
from tests.fastcore.plain import Host, PlainBook

HOSTS = [f"h{number}" for number in range(9)]
HORIZON = 10
RULES = [
    Rule("hostname", "UNIQUE"),
    Rule("hostname", "MAX_PER", "2"),
    Rule("hostname", "GROUP_BY", "3"),
    Rule("hostname", "UNLIKE", "h[0-2]"),
    Rule("zone", "MAX_PER", "3"),
    Rule("zone", "GROUP_BY"),
    Rule("zone", "GROUP_BY", "2"),
    Rule("zone", "CLUSTER"),
    Rule("zone", "CLUSTER", "a"),
    Rule("zone", "IS", "ab"),
    Rule("zone", "LIKE", "a|b"),
    Rule("zone", "UNLIKE", "a"),
    Rule("power", "IN", "x, z"),
    Rule("power", "NOT_IN", "y"),
    Rule("power", "LIMIT", "2"),
    Rule("dedicated", "IN", "db"),
    Rule("dedicated", "UNLIKE", "web"),
]


def change_a_host(random, book, plain):
    name, change = random.choice(HOSTS), random.random()
    host = plain.hosts.get(name)
    if host is None or change < 0.2:
        choices = {"zone": ["a", "b", "ab", None], "power": ["x", "x,y", "y, z", None]}
        attributes = {key: random.choice(values) for key, values in choices.items()}
        attributes["dedicated"] = "db" if random.random() < 0.1 else None
        attributes = {key: value for key, value in attributes.items() if value}
        mode, unavailable_at = (
            random.choice([0] * 8 + [1, 1, 2]),
            random.choice([NEVER] * 8 + [5, 20, 30]),
        )
        book.set_host(name, attributes, mode, unavailable_at)
        host = plain.hosts.setdefault(name, Host(name, attributes, mode, unavailable_at))
        if attributes != host.attributes:
            host.banned.clear()
        host.attributes, host.mode, host.unavailable_at = attributes, mode, unavailable_at
    elif change < 0.8:
        host.lot = random.randrange(4)
        host.amounts = {"cpus": random.randrange(9), **random.choice([{}, {"gpus": 2}])}
        ranges = random.choice([[], [(80, 80), (100, 103)], [(90, 99), (200, 220)]])
        host.ports = {port for first, last in ranges for port in range(first, last + 1)}
        if random.random() < 0.5:
            book.put_offer(name, host.lot, host.amounts, ranges)
        else:
            capacity = Room(host.amounts, random.sample(ranges, len(ranges))).capacity()
            book.put_capacity(name, host.lot, capacity.SerializeToString())
    elif change < 0.88:
        book.ban(name, "g0")
        if host.amounts is not None:
            host.banned.add("g0")
    elif change < 0.95:
        book.remove_offer(name)
        host.amounts, host.banned = None, set()
    else:
        book.remove_host(name)
        del plain.hosts[name]


def random_demand(random, number):
    return Demand(
        app=random.choice("ab"),
        group=f"g{number % 3}",
        tasks=random.randrange(1, 7),
        amounts=random.choice([{"cpus": 1}, {"cpus": 2}, {"cpus": 1, "gpus": 1}]),
        dynamic_ports=random.choice([0, 0, 1, 2]),
        fixed_ports=random.choice([[], [], [], [80], [95, 210]]),
        rules=random.sample(RULES, random.randrange(3)),
        pack=random.random() < 0.2,
        avoid_scheduled=random.random() < 0.2,
        last_resorts=random.sample(HOSTS, random.choice([0, 0, 3])),
        barred=dict.fromkeys(random.sample(HOSTS, random.choice([0, 0, 2])), ("taint", "gpu")),
        only_host=random.choice(HOSTS) if random.random() < 0.1 else None,
        open_values=random.choice([{}, {"zone": {"a"}}, {"zone": {"a", "b"}, "hostname": set()}]),
    )


def check_batch(plain, batch, outcomes):
    """Follow the compiled book's choices, and check each against the plain one's."""
    order, placed = plain.in_order(), {"a": [], "b": []}
    tier = [(host.mode, host.unavailable_at) for host in order]
    in_turn = order[: tier.count(tier[0])] if order else []
    later = order[len(in_turn) :]
    for (demand, occupancy), outcome in zip(batch, outcomes, strict=True):
        known = [
            (plain.hosts[name], counts) for name, counts in occupancy.items() if name in plain.hosts
        ]
        live = [host for host, counts in known for _ in range(counts.live)]
        remaining = [host for host, counts in known for _ in range(counts.remaining)]
        candidates = [host for host in order if demand.only_host in (None, host.name)]
        takes_turns = plain.order[0] is None and not demand.pack and demand.only_host is None
        for name, ports in outcome.spots:
            state = (demand, live + placed[demand.app], remaining + placed[demand.app], HORIZON)
            host = plain.best(in_turn + later if takes_turns else candidates, *state)
            assert name == host.name
            if takes_turns and host in in_turn:
                after = in_turn.index(host) + 1
                in_turn = in_turn[after:] + in_turn[:after]
            assert ports[: len(demand.fixed_ports)] == demand.fixed_ports
            assert (
                len(set(ports) & host.ports)
                == len(ports)
                == len(demand.fixed_ports) + demand.dynamic_ports
            )
            host.ports -= set(ports)
            for resource, need in demand.amounts.items():
                host.amounts[resource] -= need
            placed[demand.app].append(host)
        state = (demand, live + placed[demand.app], remaining + placed[demand.app], HORIZON)
        if len(outcome.spots) < demand.tasks:
            assert plain.best(candidates, *state) is None
            assert outcome.vetoes == Counter(
                v for host in candidates for v in plain.vetoes(host, *state)
            )
        else:
            assert (len(outcome.spots), outcome.vetoes) == (demand.tasks, {})


@pytest.mark.parametrize("seed", range(20))
def test_the_book_agrees_with_plain_python_whatever_it_has_learned(seed):
    random = Random(seed)
    order = random.choice([[None], ["cpus"], ["gpus", None, "cpus"]])
    book, plain = OfferBook(order, seed), PlainBook(order)
    demands = [random_demand(random, number) for number in range(8)]
    placed = 0
    for _ in range(200):
        change_a_host(random, book, plain)
        assert book.hosts_in_order() == [host.name for host in plain.in_order()]

        busy = {
            name: Occupancy(2, random.randrange(3))
            for name in random.sample(HOSTS, random.randrange(3))
        }
        demand, known = random.choice(demands), [n for n in busy if n in plain.hosts]
        live = [plain.hosts[name] for name in known for _ in range(busy[name].live)]
        remaining = [plain.hosts[name] for name in known for _ in range(busy[name].remaining)]
        assert book.values_with_room(demand, busy, HORIZON, "zone") == plain.values_with_room(
            demand, live, remaining, HORIZON, "zone"
        )
        batch = [(demand, busy) for demand in random.sample(demands, 3)]
        outcomes = book.place(batch, HORIZON, learn_bans=random.random() < 0.8)
        check_batch(copy.deepcopy(plain), batch, outcomes)
        placed += sum(len(outcome.spots) for outcome in outcomes)
    assert placed > 100


def test_asking_for_what_no_host_has_leaves_nothing_behind():
    book = OfferBook([None], 0)
    book.set_host("h", {}, 0, NEVER)
    book.put_offer("h", 0, {"cpus": 1}, [])
    tracemalloc.start()
    for name in map("unheard-of-{}".format, range(2000)):
        demand = Demand("app", "group", 1, {name: 1}, rules=[Rule(name, "IS", "a")])
        assert not book.place([(demand, {})], 0, learn_bans=False)[0].spots
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 2000 * 10


def test_only_a_mismatch_that_cannot_change_is_learned():
    book = OfferBook([None], 0)
    for name, cpus in (("small", 0), ("taken", 9), ("used up", 1)):
        book.set_host(name, {}, 0, NEVER)
        book.put_offer(name, 0, {"cpus": cpus}, [])
    demand = Demand("app", "group", 3, {"cpus": 1}, rules=[Rule("hostname", "MAX_PER", "2")])
    book.place([(demand, {"taken": Occupancy(2, 2)})], 0, learn_bans=True)
    assert (book.hosts_in_order("group"), book.ban_count()) == (["taken", "used up"], 1)

    book.put_offer("small", 0, {"cpus": 1}, [])
    assert book.ban_count() == 0
