"""Placement in a supposed cluster, where tasks have ended or started, and hosts have closed."""

from collections.abc import Mapping
from dataclasses import replace

from changeover import api
from changeover.fastcore import Occupancy, TaskFacts
from changeover.offers.claims import Claims
from changeover.offers.placement import Occupancies, Placer
from changeover.offers.pool import Pool
from changeover.offers.quotas import Allowance, Quotas
from changeover.specs.clusters import (
    amounts_on,
    amounts_to_reserve,
    amounts_unreserved,
    with_overhead,
)
from changeover.specs.predicates import copy_of, is_draining
from changeover.specs.resources import Room, amounts_of


def preview(
    request: api.PreviewPlacementRequest, placer: Placer, pool: Pool, claims: Claims, quotas: Quotas
) -> list[api.GroupPlacement]:
    mirror = pool.mirror
    ended = [task for name in set(request.ended_task_ids) if (task := mirror.live_task(name))]
    closed = [mirror.hosts[name] for name in request.closed_hosts if name in mirror.hosts]

    def occupancy(group: api.TaskGroup) -> Occupancies:
        gone = [task for task in ended if task.app == group.app]
        leaving = [*group.leaving_task_ids, *(task.id for task in gone)]
        counts = mirror.table.occupancy(group.app, group.version, leaving)
        for task in gone:
            counts[task.host] = counts[task.host]._replace(live=counts[task.host].live - 1)
        for started in request.started:
            if started.group.app != group.app:
                continue
            for placed in started.tasks:
                live, remaining = counts.get(placed.host, (0, 0))
                stays = started.group.version == group.version
                counts[placed.host] = Occupancy(live + 1, remaining + stays)
        for host in closed:
            if host.name in counts:
                counts[host.name] = counts[host.name]._replace(remaining=0)
        return counts

    def allowance(cluster: str) -> Allowance:
        left = quotas.allowance(cluster, ended)
        for started in request.started:
            if started.group.cluster == cluster:
                left.take_for(started.group, len(started.tasks))
        return left

    rooms = _supposed_rooms(request, ended, pool, claims)
    with pool.supposing(rooms, [host for host in closed if not is_draining(host)]):
        decisions = replace(placer, occupancy_of=occupancy, allowance_of=allowance).decide(
            request.groups
        )
    return [
        api.GroupPlacement(
            placed=[
                api.PlacedTask(
                    task_id=pick.task.id,
                    host=pick.offer.host,
                    ports=pick.ports,
                    slot=pick.task.slot,
                )
                for pick in decision.picks
            ],
            unplaced_task_ids=[task.id for task in decision.unplaced],
            blocker=decision.blocker,
        )
        for decision in decisions
    ]


def _supposed_rooms(
    request: api.PreviewPlacementRequest, ended: list[TaskFacts], pool: Pool, claims: Claims
) -> Mapping[str, api.Offer]:
    offers: dict[str, api.Offer] = {}
    rooms: dict[str, Room] = {}

    def room_on(name: str) -> Room:
        if name not in rooms:
            host = pool.mirror.hosts.get(name)
            real = pool.shelves(host.cluster).room.offers.get(name) if host else None
            rooms[name] = Room.of(real.free) if real else Room({})
            if real:
                offers[name] = copy_of(real)
        return rooms[name]

    for task in map(TaskFacts.record, ended):
        cluster = pool.mirror.clusters.get(task.cluster, api.Cluster())
        amounts = with_overhead(cluster, task.app, task.version, amounts_of(task.used))
        room_on(task.host).give(amounts, task.ports)
        if task.reservation_id in claims.by_id and task.host in offers:
            offers[task.host].reservations.append(claims.by_id[task.reservation_id].reservation)
    for started in request.started:
        group = started.group
        cluster = pool.mirror.clusters.get(group.cluster, api.Cluster())
        held = claims.held_by(group.app, group.app_uid)
        for placed in started.tasks:
            claim = held.get(placed.slot)
            amounts = (
                amounts_unreserved(cluster, group.spec, claim.reservation)
                if claim and claim.host == placed.host
                else amounts_on(cluster, amounts_to_reserve(cluster, group.spec))
            )
            amounts = with_overhead(cluster, group.app, group.version, amounts)
            room_on(placed.host).take(amounts, placed.ports)
    for name, offer in offers.items():
        offer.free.CopyFrom(rooms[name].capacity())
    return offers
