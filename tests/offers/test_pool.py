import asyncio
from collections import Counter
from random import Random

import pytest

from changeover import api
from changeover.client import Code
from changeover.specs.units import HOUR, MINUTE, timestamp
from tests.offers.scheduler import group, held, offer_world, offered, place, preview
from tests.simulation.world import World, failure


async def report(world, **fields):
    await world.cluster.ReportEngine(api.ReportEngineRequest(cluster="main", report=fields))
    await asyncio.sleep(0.1)


def vetoes(placement):
    kinds = api.Veto.Kind
    return {v.subject or kinds.Name(v.kind): v.hosts for v in placement.blocker.vetoes}


async def test_offers_are_listed_by_maintenance_then_by_the_configured_keys_in_pages():
    hosts = {name: {"cpus": cpus} for name, cpus in zip("abcdef", (1, 1, 1, 1, 4, 2), strict=True)}
    async with offer_world(hosts, offers={"order": ["cpu", "random"]}) as world:
        modes = {
            "a": api.Maintenance(mode="MODE_DRAINED"),
            "b": api.Maintenance(mode="MODE_DRAINING"),
            "c": api.Maintenance(mode="MODE_SCHEDULED", start_time=timestamp(world.now() + HOUR)),
            "d": api.Maintenance(mode="MODE_SCHEDULED"),
        }
        await world.cluster.SetMaintenance(api.SetMaintenanceRequest(hosts=modes))
        await asyncio.sleep(0.1)
        first = await world.offers.ListOffers(api.ListOffersRequest(page_size=4))
        rest = await held(world, page_token=first.next_page_token)
        assert [h.offer.host for h in first.offers] + [offer.host for offer in rest] == list(
            "fedcba"
        )


async def test_a_dry_run_counts_each_host_under_its_first_veto():
    hosts = {
        "mine": {"dedicated": "db", "cpus": 1},
        "going": {"rack": "r1"},
        "elsewhere": {"rack": "r2", "cpus": 1},
        "bare": {},
        "small": {"rack": "r1", "cpus": 1},
    }
    async with offer_world(hosts) as world:
        world.engine.hosts["going"].unavailable_time.CopyFrom(timestamp(world.now() + 5 * MINUTE))
        await report(world, hosts=[world.engine.hosts["going"]])
        needs = {"cpus": 2, "gpus": 1, "fixed_ports": [80]}
        [placement] = await preview(
            world, group("t", resources=needs, constraints=[["rack", "LIKE", "r[01]"]])
        )
        assert vetoes(placement) == {
            "KIND_DEDICATED": 1,
            "KIND_MAINTENANCE": 1,
            "rack LIKE r[01]": 2,
            "cpus": 1,
            "gpus": 1,
            "ports": 1,
        }
        [placement] = await preview(world, group("t", constraints=[["dedicated", "IN", "db,web"]]))
        assert [task.host for task in placement.placed] == ["mine"]
        assert not world.engine.processes


@pytest.mark.parametrize("makes_offers", [False, True])
async def test_ten_tasks_of_a_tenth_fit_on_one_offer_and_an_eleventh_does_not(makes_offers):
    async with offer_world({"h1": {"cpus": 1}}, makes_offers=makes_offers) as world:
        await world.until(lambda: held(world))
        groups = [
            group(*(f"{app}{n}" for n in range(count)), app=app)
            for app, count in (("a", 6), ("b", 5))
        ]
        first, second = await place(world, *groups)
        assert (len(first.placed), len(second.placed), second.unplaced_task_ids) == (6, 4, ["b4"])
        assert (second.blocker.kind, vetoes(second)) == (api.Blocker.KIND_NO_ROOM, {"cpus": 1})

        again, _ = await place(world, *groups)
        assert again == first
        await world.until(lambda: len(world.engine.live()) == 10)
        assert sum(operation.HasField("accept") for operation in world.engine.operations) == 1


@pytest.mark.parametrize("makes_offers", [False, True])
async def test_of_two_callers_racing_for_one_offer_exactly_one_wins(makes_offers):
    async with offer_world(1, makes_offers=makes_offers) as world:
        [offer] = await world.until(lambda: held(world))
        requests = [
            api.LaunchOnOfferRequest(
                offer_id=offer.id, offer_version=offer.version, group=group(name)
            )
            for name in "ab"
        ]
        won, lost = await asyncio.gather(
            *map(world.offers.LaunchOnOffer, requests), return_exceptions=True
        )
        assert (won.placed[0].host, lost.code) == ("h1", Code.ABORTED)
        assert world.metric("offers", "changeover_offer_accept_races_total") == 1
        assert (await world.offers.LaunchOnOffer(requests[0])).placed == won.placed


async def test_a_launch_on_a_named_offer_is_all_or_nothing():
    async with offer_world({"h1": {"cpus": 1}, "h2": {}}) as world:
        offer = (await world.offers.GetOffer(api.GetOfferRequest(host="h1"))).offer.offer
        tasks = group("a", "b", resources={"cpus": 1})
        request = api.LaunchOnOfferRequest(
            offer_id=offer.id, offer_version=offer.version, group=tasks
        )
        assert "lack of cpus" in (await failure(world.offers.LaunchOnOffer(request))).message
        assert not await world.tasks()


async def test_bans_are_per_group_and_end_when_the_hosts_attributes_change():
    async with offer_world({"h1": {}, "h2": {}, "tiny": {"cpus": 0}}) as world:
        job, name = group("a", "b", "c"), api.GroupName(app="job", version="1")
        job.version = "1"
        for offer_id in ("standing:h1", "no such offer"):
            await world.offers.BanOffer(api.BanOfferRequest(offer_id=offer_id, group=name))
        [placement] = await place(world, job)
        assert {task.host for task in placement.placed} == {"h2"}
        assert [offer.host for offer in await held(world, usable_by=name)] == ["h2"]
        assert world.metric("offers", "changeover_statically_banned_offers") == 2
        assert (
            len(await held(world)) == world.metric("offers", "changeover_outstanding_offers") == 3
        )

        world.engine.add_host("h1", rack="new")
        world.engine.add_host("tiny", cpus=1)
        await asyncio.sleep(1)
        assert len(await held(world, usable_by=name)) == 3


async def test_a_second_offer_for_a_host_sends_both_back():
    async with offer_world(1, makes_offers=True, offers={"hold_forever": True}) as world:
        await asyncio.sleep(10)
        [first] = await held(world)
        second = world.engine.offer_now("h1")
        await asyncio.sleep(1)
        declines = [op.decline for op in world.engine.operations if op.HasField("decline")]
        assert {(d.offer_id, d.refuse_for.seconds) for d in declines} == {
            (first.id, 5),
            (second.id, 5),
        }
        assert not await held(world)


async def test_a_rescind_forgets_an_offer_even_if_it_arrives_first():
    async with offer_world(2, makes_offers=True, offers={"hold_forever": True}) as world:
        await asyncio.sleep(10)
        await report(
            world, rescinded_offer_ids=["early", *(offer.id for offer in await held(world))]
        )
        await report(world, offers=[api.Offer(id="early", host="h1")])
        assert not await held(world)
        assert not any(operation.HasField("decline") for operation in world.engine.operations)


async def test_a_lost_connection_voids_the_offers():
    async with offer_world(2, makes_offers=True) as world:
        await world.until(lambda: held(world))
        await world.kill("engine")
        await asyncio.sleep(1)
        assert not await held(world)
        [placement] = await place(world, group("a"))
        assert placement.blocker.kind == api.Blocker.KIND_DISCONNECTED


async def test_idle_offers_go_back_and_we_ask_again_only_when_there_is_work():
    """After https://github.com/HubSpot/Singularity/issues/1532."""
    async with World(makes_offers=True, offers={"hold": "5s", "hold_jitter": "0s"}) as world:
        await asyncio.sleep(30)
        await offered(world, "h1", "h2", "h3")
        await asyncio.sleep(5.01)
        assert (world.engine.offers, world.engine.wants_offers) == ({}, False)
        await asyncio.sleep(600)
        assert (world.engine.offers, world.engine.wants_offers) == ({}, False)

        await world.apply()
        await world.until(world.engine.live, within=0.5)
        await world.until(lambda: not world.engine.wants_offers, within=0.5)


async def test_offers_are_held_while_a_caller_asks_for_them_and_go_back_soon_after():
    async with World(makes_offers=True) as world:
        await asyncio.sleep(30)
        await world.offers.RequestOffers(api.RequestOffersRequest())
        await asyncio.sleep(29)
        assert len(await held(world)) == 3
        await asyncio.sleep(4)
        assert not world.engine.offers


async def test_offers_can_be_held_for_ever():
    async with offer_world(makes_offers=True, offers={"hold_forever": True}) as world:
        await asyncio.sleep(3600)
        assert len(await held(world)) == 3


async def test_a_stale_offer_is_not_the_apps_fault():
    """After https://github.com/HubSpot/Singularity/issues/1622."""
    hosts = {"h1": {"cpus": 1}, "h2": {"cpus": 2}}
    async with World(hosts, makes_offers=True, offers={"order": ["cpu"]}) as world:
        await world.until(lambda: held(world))
        world.engine.expiring_hosts.add("h1")
        asked = await world.apply(
            backoff={"initial": "1h", "max": "1h"}, bounce={"max_failures": 1}
        )
        await world.done(asked, within=5)

        assert not world.engine.expiring_hosts
        assert [process.task.host for process in world.engine.launches("web")] == ["h2"]
        assert not await world.events("bounce", "task.failed")


async def test_a_bad_group_refuses_the_whole_batch_and_names_the_field():
    async with offer_world() as world:
        bad = group("../escape", app="other")
        error = await failure(place(world, group("fine"), bad))
        assert [violation.field for violation in error.violations] == ["groups[1].tasks[0].id"]
        assert not await world.tasks()


@pytest.mark.parametrize("seed", range(10))
async def test_racing_schedulers_never_spend_an_offer_a_resource_or_a_port_twice(seed):
    random = Random(seed)
    hosts = {f"h{n}": {"cpus": 2, "scalars": {"gpus": 1}} for n in range(3)}
    async with offer_world(hosts, makes_offers=seed % 2 == 0, offers={"refuse_for": "0s"}) as world:

        async def schedule(app):
            for attempt in range(12):
                needs = {"cpus": random.choice([0.1, 0.7]), "gpus": random.choice([0, 0.5])}
                needs |= random.choice([{"ports": 30}, {"fixed_ports": [31099]}])
                tasks = group(f"{app}.{attempt}.a", f"{app}.{attempt}.b", app=app, resources=needs)
                if (offers := await held(world)) and random.random() < 0.5:
                    request = api.LaunchOnOfferRequest(
                        offer_id=offers[0].id, offer_version=offers[0].version, group=tasks
                    )
                    await asyncio.gather(
                        world.offers.LaunchOnOffer(request), return_exceptions=True
                    )
                else:
                    await place(world, tasks)
                if world.engine.live() and random.random() < 0.6:
                    world.engine.crash(random.choice(world.engine.live()))
                await asyncio.sleep(random.choice([0, 0, 1]))

        await asyncio.gather(*map(schedule, "abcd"))

        # On leaving, the world also fails the test if the engine was ever overcommitted.
        assert len(world.engine.processes) > 10
        accepted = Counter(
            op.accept.offer_id for op in world.engine.operations if op.HasField("accept")
        )
        assert all(count == 1 or name.startswith("standing:") for name, count in accepted.items())


async def test_tasks_are_spread_although_the_engine_offers_its_hosts_one_by_one():
    async with World(makes_offers=True) as world:
        world.engine.offers_singly = True
        await asyncio.sleep(30)
        await world.deploy(instances=6)
        assert world.engine.layout("web") == {"h1": 2, "h2": 2, "h3": 2}
