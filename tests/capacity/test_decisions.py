"""The pure parts: advice, the mapping to hosts, the monitor, the price file and the config."""

import re
from dataclasses import replace

import pytest

from changeover import api
from changeover.capacity.cloud import ON_DEMAND, SPOT, Group, Instance, Launching, Life
from changeover.capacity.hosts import HostView
from changeover.capacity.planning import monitor, report
from changeover.capacity.planning.advice import advise, must_switch
from changeover.capacity.planning.snapshot import GroupSnapshot
from changeover.capacity.price_file import read_price_file
from changeover.internal.v1.capacity_pb2 import CapacityConfig, GroupState, PriceHistory
from changeover.runtime.config.capacity import complete_capacity
from changeover.runtime.config.loading import read_config
from changeover.specs.units import DAY, HOUR, MINUTE
from changeover.specs.validation import Problems
from changeover.yamlfiles.documents import FileError
from tests.end_to_end.deployment import ROOT

NOW = 20_000 * DAY


def instance(number, market=ON_DEMAND, age=HOUR):
    name, address = f"ip-10-0-0-{number}.ec2.internal", f"10.0.0.{number}"
    return Instance(f"i-{number}", "small", "a", market, Life.RUNNING, NOW - age, name, address)


def view(*hosts, **fields):
    return HostView({host.name: host for host in hosts}, "instance_id", **fields)


def snapshot(spot=None, launching=None, instances=(), hosts=None, **settings):
    config = CapacityConfig(**settings)
    complete_capacity(config, Problems())
    launching = Launching(**{"market": ON_DEMAND, "types": ["small"], **(launching or {})})
    group = Group("g", 0, len(instances), 9, ["a", "b"], instances, launching)
    prices = {"small": api.InstancePrice(on_demand=0.35, spot=spot)}
    return GroupSnapshot(config, NOW, group, hosts or view(), GroupState(), prices)


@pytest.mark.parametrize(
    ("now_in", "spot", "market", "replaces"),
    [
        (ON_DEMAND, {"a": 0.28, "b": 0.1}, SPOT, True),  # Exactly 80%, which floats get wrong.
        (ON_DEMAND, {"a": 0.1, "b": 0.2801}, ON_DEMAND, True),
        (ON_DEMAND, {"a": 0.1, "elsewhere": 0.35}, SPOT, True),
        (SPOT, {"a": 0.315}, SPOT, True),
        (SPOT, {"a": 0.3151}, ON_DEMAND, True),
        (SPOT, {}, ON_DEMAND, False),
    ],
)
def test_the_dearest_zone_decides_with_hysteresis(now_in, spot, market, replaces):
    advice = advise(snapshot(spot, {"market": now_in}))
    assert (advice.market, advice.replaces, advice.max_price) == (market, replaces, None)


@pytest.mark.parametrize(
    ("rare", "in_use", "market", "says"),
    [
        ({"a": 0.34}, "small", SPOT, "small in a costs"),
        ({"a": 0.34}, "rare", ON_DEMAND, "rare in a costs"),
        ({"b": 0.34}, "small", ON_DEMAND, "rare in b costs"),  # There is no other in that zone.
        ({}, "small", SPOT, "small in a costs"),
        ({}, "rare", ON_DEMAND, "no current spot price for rare"),
    ],
)
def test_only_the_pools_in_use_and_each_zones_best_are_judged(rare, in_use, market, says):
    running = [replace(instance(1, SPOT), type=in_use)]
    seen = snapshot({"a": 0.1}, {"market": SPOT, "types": ["small", "rare"]}, running)
    seen.prices["rare"] = api.InstancePrice(on_demand=0.35, spot=rare)
    advice = advise(seen)
    assert advice.market == market
    assert says in advice.reason


def test_a_bid_is_made_only_where_one_is_needed_or_set():
    bidding = {"market": SPOT, "needs_max_price": True}
    for bid, differs in ((0.35, False), (0.3, True)):
        seen = snapshot({"a": 0.1}, bidding | {"max_price": bid})
        assert (advise(seen).max_price, must_switch(seen, advise(seen))) == (0.35, differs)
    assert advise(snapshot({"a": 0.1}, advice={"max_price": 0.1})).max_price == 0.1
    assert advise(snapshot({"a": 0.11}, advice={"max_price": 0.1})).market == ON_DEMAND


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        ([{"name": "x", "attributes": {"instance_id": "aws:///us-east-1a/i-1"}}], "x"),
        ([{"name": "i-1.eu-west-1.compute.internal"}], "i-1.eu-west-1.compute.internal"),
        ([{"name": "x", "address": "10.0.0.1"}, {"name": "IP-10-0-0-1"}], "IP-10-0-0-1"),
        ([{"name": "10.0.0.1"}], "10.0.0.1"),
        ([{"name": "x", "attributes": {"provider_id": "aws:///us-east-1a/i-1"}}], "x"),
        ([{"name": "10.0.0.1", "attributes": {"provider_id": "aws:///us-east-1a/i-9"}}], None),
        ([{"name": "10.0.0.1", "attributes": {"provider_id": "k3s://node"}}], "10.0.0.1"),
        (
            [{"name": "old", "address": "10.0.0.1", "unreachable": True}, {"name": "10.0.0.1"}],
            "10.0.0.1",
        ),
        ([{"name": "ip-10-0-0-1.ec2.internal", "attributes": {"instance_id": "i-9"}}], None),
        ([{"name": "ip-10-0-0-11.ec2.internal", "address": "10.0.0.11"}, {"name": "i-11"}], None),
    ],
)
def test_an_instance_is_matched_by_the_surest_sign(hosts, expected):
    host, doubt = view(*(api.Host(**fields) for fields in hosts)).match(instance(1))
    assert (host and host.name, doubt) == (expected, "")


def test_nothing_is_concluded_from_two_matches_or_a_disconnected_cluster():
    twins = (api.Host(name=name, address="10.0.0.1") for name in "xy")
    assert view(*twins).match(instance(1)) == (None, "both x and y match it")
    assert view(disconnected=["main"]).match(instance(1)).doubt == "cluster main is not connected"


@pytest.mark.parametrize(
    ("size", "joined", "age", "settings", "due"),
    [
        (4, 2, 10, {}, ["i-2", "i-3"]),
        (4, 2, 9, {}, []),
        (4, 2, 10, {"enabled": False}, []),
        (4, 1, 10, {}, []),
        (1, 0, 10, {"brake_percentage": 100}, []),
    ],
)
def test_the_monitor_waits_and_has_a_brake(size, joined, age, settings, due):
    instances = [instance(number, age=age * MINUTE) for number in range(size)]
    hosts = view(*(api.Host(name=each.id) for each in instances[:joined]))
    seen = snapshot(instances=instances, hosts=hosts, monitor=settings)
    assert monitor.overdue(seen) == []
    seen.now += 15 * MINUTE
    assert [member.id for member in monitor.overdue(seen)] == due


def test_a_node_that_kubernetes_calls_not_ready_is_not_ready():
    sick = api.Host(name="i-1", taints=[{"key": "node.kubernetes.io/not-ready"}])
    seen = snapshot(instances=[instance(1), instance(2)], hosts=view(sick, api.Host(name="i-2")))
    assert [member.is_ready for member in seen.members.values()] == [False, True]


def test_a_day_of_samples_is_kept_and_an_unknown_price_is_unset():
    history, seen = PriceHistory(), snapshot({}, instances=[instance(1, SPOT), instance(2)])
    history.instances["i-vanished"].samples.add()
    for _ in range(60):
        report.sample(seen, history)
        seen.now += 30 * MINUTE
    assert sorted(history.instances) == ["i-1", "i-2"]
    assert [s.price for s in history.instances["i-2"].samples] == [0.35] * 24
    assert history.instances["i-2"].samples[0].time.ToNanoseconds() == NOW + 6 * HOUR
    assert not any(s.HasField("price") for s in history.instances["i-1"].samples)
    assert [each.HasField("cost") for each in report.instances_of(seen)] == [False, True]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "must hold one document"),
        ("m5.large: 1", ":1: m5.large: unknown key"),
        ("prices:\n  m5.large: {on_demand: '0,096'}", ":2: .*expected a number, not '0,096'"),
        ("prices:\n  m5.large: {on_demand: 0}", ":2: .*must be between"),
        ("prices:\n  M5 Large: {on_demand: 1}", "is not an instance type"),
        ("prices:\n  m5.large:\n    spot: {us-east-1: 1}", ":3: .*is not a zone's name"),
        ("prices:\n  m5.large:\n    spot: {use1-az1: 1}", "is not a zone's name"),
    ],
)
def test_a_bad_price_file_is_refused_by_line(tmp_path, text, complaint):
    (tmp_path / "prices.yaml").write_text(text)
    with pytest.raises(FileError, match=complaint):
        read_price_file(str(tmp_path / "prices.yaml"))


@pytest.mark.parametrize(
    ("section", "complaint"),
    [
        ("{groups: [workers]}", "capacity.region: must name an AWS region"),
        ("{region: us-east-1a}", "capacity.region"),
        ("{region: us-east-1, groups: ['arn:aws:autoscaling']}", "not its ARN"),
        ("{advice: {threshold_percentage: 120}}", "must be between 0 and 100"),
        ("{swaps: {max_parallel: 0}}", "capacity.swaps.max_parallel"),
        ("{interval: 0s}", "capacity.interval: must be at least"),
    ],
)
def test_a_bad_section_is_refused(tmp_path, section, complaint):
    (tmp_path / "config.yaml").write_text(f"capacity: {section}")
    with pytest.raises(FileError, match=complaint):
        read_config(tmp_path / "config.yaml")


def test_the_manual_gives_the_true_defaults(tmp_path):
    block = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/spot.md").read_text(), re.DOTALL)[-1]
    (tmp_path / "whole.yaml").write_text(block)
    read_config(tmp_path / "whole.yaml")
    (tmp_path / "defaults.yaml").write_text(re.sub(r"(?mi)^.*#.*default.*\n", "", block))
    defaults = CapacityConfig()
    complete_capacity(defaults, Problems())
    assert read_config(tmp_path / "defaults.yaml").capacity == defaults
    assert read_config(ROOT / "examples/spot.yaml").capacity.dry_run
