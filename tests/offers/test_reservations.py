"""Stateful apps, claims and cleanup."""

import asyncio

import pytest

from changeover import api
from changeover.client import Code, NotDoneError
from changeover.offers.claims import CLAIM_LABEL, DEPLOYMENT_LABEL
from changeover.specs.text import word
from tests.offers.scheduler import group, held, offer_world, offered
from tests.simulation.network import LOSE_REPLY, LOSE_REQUEST
from tests.simulation.world import World, failure

DB = {"name": "db", "instances": 2, "volumes": [{"path": "data", "size": "1GiB"}]}

both_kinds_of_offer = pytest.mark.parametrize("makes_offers", [False, True])


def homes(world):
    return {(p.task.slot, p.task.host, p.task.reservation_id) for p in world.engine.launches("db")}


def reserved(world):
    return sorted(name for on_host in world.engine.reservations.values() for name in on_host)


def plant(world, name, volumes=(), **labels):
    reservation = api.Reservation(id=name, labels=labels, reserved={"cpus": 1}, volumes=volumes)
    world.engine.reservations.setdefault("h1", {})[name] = reservation


def ours(name):
    return {DEPLOYMENT_LABEL: "changeover", CLAIM_LABEL: name}


async def verdicts(world):
    found = (await world.offers.ListReservations(api.ListReservationsRequest())).reservations
    return {s.reservation.id: word(api.ReservationStatus.Verdict, s.verdict) for s in found}


def destroy(world, name):
    return world.offers.DestroyReservation(api.DestroyReservationRequest(reservation_id=name))


@both_kinds_of_offer
async def test_a_slot_returns_to_its_data_after_a_crash_a_bounce_and_scaling(makes_offers):
    async with World(makes_offers=makes_offers) as world:
        await world.deploy(**DB)
        first = homes(world)
        await world.done(await world.apply(build="2", resources={"cpus": 2}, **DB))
        assert (world.lowest["db"], world.most_live["db"]) == (1, 2)

        world.engine.crash(world.engine.live()[0])
        await world.restart("cluster", "offers", "bounce")
        await world.steady("db")
        await world.done(await world.scale(1, "db"))
        await asyncio.sleep(7200)
        await world.done(await world.scale(2, "db"))
        assert len(world.engine.launches("db")) == 6
        assert homes(world) == first


@both_kinds_of_offer
async def test_data_goes_only_after_the_app_is_deleted_and_the_grace_period_has_passed(
    makes_offers,
):
    async with World(makes_offers=makes_offers, offers={"reservation_grace": "10m"}) as world:
        await world.deploy(**DB)
        old = reserved(world)
        assert (await failure(destroy(world, old[0]))).reason == "CLAIMED"
        await world.done((await world.bounce.DeleteApp(api.DeleteAppRequest(name="db"))).app)
        await world.restart("offers")
        await world.deploy(**DB)
        await asyncio.sleep(560)
        assert len(reserved(world)) == 4
        assert {(await verdicts(world))[name] for name in old} == {"released"}

        await asyncio.sleep(120)
        assert reserved(world) == sorted(
            process.task.reservation_id for process in world.engine.live()
        )
        assert not set(old) & set(await verdicts(world))
        assert len(await world.events("offers", "reservation.destroyed")) == 2


async def test_a_drain_says_that_a_task_is_pinned_and_each_way_out_works():
    async with World() as world:
        await world.deploy(**DB)
        pinned = world.engine.live()[0].task
        await world.drain(pinned.host)
        await world.says(
            pinned.host, f"{pinned.id} is pinned to {pinned.host} by its volume", within=1
        )
        assert all(blocker.stuck for blocker in (await world.drain_of(pinned.host)).blockers)

        await world.bounce.ReplaceTask(api.ReplaceTaskRequest(task_id=pinned.id))
        await world.drained(pinned.host)
        await world.says("db", f"has its data on {pinned.host}, which is drained")
        assert len(world.engine.launches("db")) == 2

        await world.offers.ReleaseClaims(api.ReleaseClaimsRequest(app="db", slot=pinned.slot))
        await world.steady("db")
        assert pinned.host not in world.engine.layout("db")


async def test_a_slot_whose_reservation_has_vanished_is_not_started_empty():
    async with World(makes_offers=True) as world:
        await world.deploy(**DB)
        process = world.engine.live()[0]
        world.engine.reservations[process.task.host].clear()
        world.engine.crash(process)
        await asyncio.sleep(600)
        assert (len(world.engine.launches("db")), len(reserved(world))) == (2, 1)
        assert "but its reservation there is gone" in await world.explain("db")


@pytest.mark.parametrize("fault", [LOSE_REQUEST, LOSE_REPLY])
async def test_a_lost_launch_makes_no_second_reservation(fault):
    async with World() as world:
        faults = iter([fault])
        world.network.fault = lambda method: (
            next(faults, None) if method == "AcceptOffers" else None
        )
        await world.deploy(**DB)
        assert len(reserved(world)) == len(await verdicts(world)) == 2


async def test_a_slot_whose_first_offer_expired_is_free_to_go_elsewhere():
    async with World(
        {"h1": {"cpus": 1}, "h2": {}}, makes_offers=True, offers={"order": ["cpu"]}
    ) as world:
        await world.until(lambda: held(world))
        world.engine.expiring_hosts.add("h1")
        await world.deploy(**{**DB, "instances": 1})
        assert (world.engine.layout("db"), world.engine.expiring_hosts) == ({"h2": 1}, set())


async def test_a_bounce_to_a_size_that_its_host_cannot_hold_stops_nothing():
    async with World({"h1": {"cpus": 1}, "h2": {"cpus": 1}}) as world:
        await world.deploy(**DB)
        with pytest.raises(NotDoneError, match="lack of cpus"):
            await world.done(await world.apply(resources={"cpus": 2}, **DB))
        assert not world.engine.kills("db")


async def test_volumes_cannot_be_changed_or_dropped():
    async with World() as world:
        await world.deploy(**DB)
        assert (await failure(world.apply("db"))).violations[0].field == "spec.task.volumes"


async def test_cleanup_frees_only_proven_orphans():
    """After https://github.com/d2iq-archive/marathon/pull/6071."""
    async with offer_world(1, makes_offers=True) as world:
        await world.until(lambda: held(world))
        [claim] = (await world.offers.ReserveSlots(api.ReserveSlotsRequest(group=group("")))).claims
        plant(world, "ownerless", [api.Volume(path="data", size_bytes=1)], **ours("ownerless"))
        plant(world, "garbled", **{DEPLOYMENT_LABEL: "changeover"})
        plant(world, "theirs", framework="marathon")
        plant(world, "a-sibling", **{**ours("a-sibling"), DEPLOYMENT_LABEL: "another-changeover"})
        await world.until(lambda: claim.id in reserved(world))
        await world.offers.ReleaseClaims(api.ReleaseClaimsRequest(app="job", app_uid="uid"))
        await asyncio.sleep(7200)

        assert reserved(world) == ["a-sibling", "garbled", "ownerless", "theirs"]
        assert await verdicts(world) == {"ownerless": "orphaned", "garbled": "malformed"}
        assert len(await world.events("offers", "reservation.orphaned")) == 1
        assert (await failure(destroy(world, "theirs"))).code == Code.NOT_FOUND
        assert (await failure(destroy(world, "garbled"))).reason == "MALFORMED"

        assert (await failure(destroy(world, "ownerless"))).reason == "NOT_ON_OFFER"
        await world.until(lambda: held(world))
        await destroy(world, "ownerless")
        assert reserved(world) == ["a-sibling", "garbled", "theirs"]


async def test_orphans_go_at_a_set_age_and_a_refusal_is_an_event_and_is_retried():
    async with offer_world(1, makes_offers=True, offers={"destroy_orphans_after": "1h"}) as world:
        await asyncio.sleep(600)
        plant(world, "ownerless", **ours("ownerless"))
        await offered(world, "h1")
        world.engine.destroy_refusal = "the disk is busy"
        await asyncio.sleep(3590)
        assert not await world.events("offers", "reservation.rejected")
        await asyncio.sleep(30)
        [event] = await world.events("offers", "reservation.rejected")
        assert "the disk is busy" in event.message

        world.engine.destroy_refusal = ""
        await world.until(lambda: not reserved(world))
