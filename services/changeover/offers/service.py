"""Puts the offer service together."""

from functools import partial

from prometheus_client import Gauge

from changeover import api
from changeover.offers.claims import Claims
from changeover.offers.demand import OfferDemand, return_unused_offers
from changeover.offers.launcher import Launcher
from changeover.offers.pool import Pool
from changeover.offers.reservation_cleanup import ReservationCleanup
from changeover.offers.scopes import scope_rules
from changeover.offers.servicer import OfferServicer
from changeover.runtime.auth.roles import OPERATORS, SCHEDULERS
from changeover.runtime.definition import Service, ServiceDefinition
from changeover.runtime.environment import Environment
from changeover.runtime.mirror import ClusterMirror
from changeover.v1.offer_service_pb2 import DESCRIPTOR


def build(env: Environment) -> Service:
    mirror = ClusterMirror(env, api.WatchClusterRequest(engine_offers=True, standing_offers=True))
    pool = Pool(env, mirror)
    claims = Claims(env)
    offer_demand = OfferDemand(env, pool)
    cleanup = ReservationCleanup(env, pool, claims, offer_demand)
    launcher = Launcher(env, pool, claims, offer_demand)
    Gauge("changeover_outstanding_offers", "Offers in hand.", registry=env.metrics).set_function(
        lambda: sum(len(shelf.offers) for shelf in pool.held_shelves())
    )
    Gauge(
        "changeover_statically_banned_offers", "Banned offer and group pairs.", registry=env.metrics
    ).set_function(lambda: sum(shelf.book.ban_count() for shelf in pool.held_shelves()))
    return Service(
        {"OfferService": OfferServicer(env, pool, claims, offer_demand, launcher, cleanup)},
        [
            mirror.run,
            offer_demand.run,
            cleanup.run,
            launcher.unplaced.run,
            partial(return_unused_offers, env, pool),
        ],
        lambda: mirror.connected,
        scope_rules=scope_rules(mirror, claims),
    )


DEFINITION = ServiceDefinition(
    name="offers",
    build=build,
    own_apis=[DESCRIPTOR.services_by_name["OfferService"]],
    grants={
        "OfferService": (*SCHEDULERS, "bounce"),
        "OfferService.DestroyReservation": OPERATORS,
    },
)
