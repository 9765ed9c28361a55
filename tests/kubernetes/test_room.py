"""Room as Kubernetes sees it: after admission, within quota, and with autoscalers to add more."""

import asyncio

import pytest

from changeover import api
from tests.kubernetes.managed import ZONE, cpus, managed
from tests.kubernetes.pretend import NAMESPACE, foreign_pod
from tests.simulation.world import app_spec

HALF = {"cpus": 0.5}


def inject(pod):
    sidecar = {"name": "proxy", "resources": {"requests": {"cpu": "100m"}}}
    pod["spec"]["containers"].append(sidecar)


async def hosts_of(world, app="web"):
    return sorted(task.host for task in await world.tasks(app))


# Admission


async def test_a_pod_is_placed_by_what_it_takes_once_a_sidecar_is_injected():
    async with managed() as world:
        world.server.mutate = inject
        world.server.put("pods", foreign_pod("big", "n1", cpu="3450m"))
        await asyncio.sleep(1)
        await world.deploy(instances=2, resources=HALF)
        assert (await hosts_of(world), world.server.turned_away) == (["n2", "n2"], ["n1"])

        await asyncio.sleep(600)
        await world.scale(7)
        await world.says("web", "no room for 1 task of web: lack of cpus refused 2 hosts")
        assert world.server.turned_away == ["n1"]


async def test_a_node_that_turns_a_pod_away_is_tried_last():
    async with managed() as world:
        world.server.refuses = lambda node: "UnexpectedAdmissionError" if node == "n1" else ""
        await world.deploy(instances=2)
        assert (await hosts_of(world), world.server.turned_away) == (["n2", "n2"], ["n1"])


async def test_a_host_port_is_room_that_a_bounce_makes_by_stopping_first():
    ports = [{"containerPort": 80, "hostPort": 80}]
    fields = {"pod_template": {"spec": {"containers": [{"name": "main", "ports": ports}]}}}
    async with managed("aaa") as world:
        ingress = foreign_pod("ingress", "n1")
        ingress["spec"]["containers"][0]["ports"] = ports
        world.server.put("pods", ingress)
        await world.deploy(instances=2, sla={"count": 1}, **fields)
        await world.deploy(build="2", instances=2, sla={"count": 1}, **fields)
        assert (await hosts_of(world), len(world.server.turned_away) < 6) == (["n2", "n3"], True)
        await world.scale(3)
        await world.says("web", "lack of host port 80/TCP refused 3 hosts")


# Quota


@pytest.mark.parametrize("forbidden", [(), ["resourcequotas"]])
async def test_under_a_full_quota_a_deploy_and_a_drain_stop_first(forbidden):
    fields = {"instances": 4, "resources": HALF, "sla": {"count": 3}}
    async with managed(forbidden=forbidden) as world:
        world.server.set_quota({"requests.cpu": "2"})
        await world.deploy(**fields)
        app = await world.deploy(build="2", **fields)
        assert app.rollout.state == api.Rollout.STATE_ROLLED_FORWARD
        await world.drain("n1")
        await world.drained("n1")
        await world.steady()
        assert await hosts_of(world) == ["n2"] * 4


async def test_a_quota_on_limits_that_admission_fills_in_is_learnt_from_a_refusal():
    def limit_range(pod):
        pod["spec"]["containers"][0]["resources"]["limits"] = {"cpu": "1"}

    async with managed() as world:
        world.server.mutate = limit_range
        world.server.set_quota({"limits.cpu": "2"})
        await world.deploy(instances=2, sla={"count": 1})
        await world.deploy(build="2", instances=2, sla={"count": 1})


async def test_a_full_quota_is_foreseen_and_named_and_asks_for_no_node():
    async with managed() as world:
        server, theirs = world.server, foreign_pod("theirs", "n1", namespace=NAMESPACE)
        server.put("pods", theirs)
        server.set_quota({"requests.cpu": "2"})
        await world.deploy(instances=2, resources=HALF)
        spec = app_spec(build="2", instances=2, resources=HALF)
        forecast = (await world.bounce.PlanApp(api.PlanAppRequest(spec=spec))).forecast
        assert not forecast.finishes
        assert "the quota compute has too little left of cpus" in forecast.blockers[0].message

        await world.apply(build="2", instances=2, resources=HALF)
        await world.says("web", "the quota compute")
        await asyncio.sleep(60)
        assert (server.over_quota, server.placeholders()) == (0, [])
        server.remove("pods", "theirs")
        await world.steady(within=10)


# Placeholders


async def test_each_task_with_no_room_has_a_placeholder_until_a_node_comes():
    async with managed("a") as world:
        server = world.server
        await world.apply(instances=4, resources={"cpus": 2})
        await asyncio.sleep(300)
        assert [(cpus(p), p["spec"].get("nodeName")) for p in server.placeholders()] == [
            (2000, None)
        ] * 2
        assert len(server.called("POST", "/pods")) == 4
        assert not any("changeover/app" in p["metadata"]["labels"] for p in server.placeholders())

        server.add_node("n2")  # The scheduler gives it to the placeholders at once.
        await world.steady(within=5)
        assert (server.placeholders(), server.turned_away) == ([], [])


async def test_placeholders_go_when_their_tasks_are_no_longer_wanted_even_across_a_restart():
    async with managed("a") as world:
        await world.apply(instances=3, resources={"cpus": 2})
        await world.until(world.server.placeholders)
        await world.kill("offers")
        await world.scale(2)
        await world.restart("cluster")
        world.start("offers")
        await world.until(lambda: not world.server.placeholders())


async def test_a_placeholder_asks_for_a_node_that_its_task_could_use():
    constraints = [["zone", "IS", "b"], ["hostname", "UNIQUE"]]
    async with managed("a") as world:
        await world.apply(constraints=constraints)
        [pod] = await world.until(world.server.placeholders)
        affinity = pod["spec"]["affinity"]
        required = "requiredDuringSchedulingIgnoredDuringExecution"
        [term] = affinity["nodeAffinity"][required]["nodeSelectorTerms"]
        assert term["matchExpressions"] == [{"key": ZONE, "operator": "In", "values": ["b"]}]
        keys = [term["topologyKey"] for term in affinity["podAntiAffinity"][required]]
        assert keys == ["kubernetes.io/hostname"] * 2

        # This scheduler binds it regardless. It does not stay, nor come back in a tight loop.
        await world.until(lambda: not world.server.placeholders(), within=15)
        await asyncio.sleep(600)
        assert len(world.server.called("POST", "/pods")) < 12


@pytest.mark.parametrize("autoscaled", [False, True])
async def test_no_room_is_not_for_good_where_an_autoscaler_adds_nodes(autoscaled):
    async with managed("a", autoscaled=autoscaled) as world:
        await world.apply(instances=3, resources={"cpus": 2})
        await asyncio.sleep(60)
        assert ((await world.app()).status.phase == api.AppStatus.PHASE_STUCK) != autoscaled


async def test_placeholders_can_be_turned_off():
    async with managed("a", placeholders=False) as world:
        await world.apply(instances=3, resources={"cpus": 2})
        await asyncio.sleep(60)
        assert len(world.pods()) == 2
