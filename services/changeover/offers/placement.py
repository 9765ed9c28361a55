"""Decides where tasks go. It launches nothing and stores nothing, so previews run it too."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from google.protobuf.struct_pb2 import Struct

from changeover import api
from changeover.fastcore import Demand, Occupancy, Rule, TaskFacts
from changeover.offers import reasons
from changeover.offers.claims import Claims
from changeover.offers.pool import Shelf
from changeover.offers.quotas import Allowance
from changeover.runtime.mirror import ClusterMirror
from changeover.specs.affinities import unselected
from changeover.specs.clusters import (
    amounts_on,
    amounts_to_reserve,
    amounts_unreserved,
    misfits,
    own_ports,
    version_key,
    with_overhead,
)
from changeover.specs.predicates import attribute_of, is_draining
from changeover.specs.resources import Room, amounts_of
from changeover.specs.tasks import port_count

Occupancies = dict[str, Occupancy]  # By host.

_NO_NEEDS = api.VersionNeeds()


class Pick(NamedTuple):
    task: api.NewTask
    offer: api.Offer
    ports: list[int]
    claim: api.Claim | None  # None for a slot that has none, or none yet.


@dataclass
class Decision:
    group: api.TaskGroup
    picks: list[Pick] = field(default_factory=list)
    unplaced: list[api.NewTask] = field(default_factory=list)
    blocker: api.Blocker | None = None
    # Those of the unplaced that another host would help, by their reservation if they have one.
    lacking_hosts: dict[str, list[api.NewTask]] = field(default_factory=dict)

    def refuse(self, tasks: Sequence[api.NewTask], blocker: api.Blocker) -> None:
        self.unplaced += tasks
        self.blocker = self.blocker or blocker


class _Question(NamedTuple):
    decision: Decision
    tasks: Sequence[api.NewTask]
    claim: api.Claim | None
    demand: Demand
    occupancy: Occupancies


@dataclass(frozen=True)
class Placer:
    mirror: ClusterMirror
    claims: Claims
    shelf_of: Callable[[str], Shelf]  # By cluster.
    room_of: Callable[[str], Shelf]  # Each host's room, whether or not it is on offer.
    occupancy_of: Callable[[api.TaskGroup], Occupancies]
    allowance_of: Callable[[str], Allowance]  # By cluster.
    horizon: int  # Hosts that go before this are refused.
    learn_bans: bool
    only_host: str | None = None

    def decide(self, groups: Sequence[api.TaskGroup]) -> list[Decision]:
        decisions = [Decision(group) for group in groups]
        by_cluster: dict[str, list[_Question]] = {}
        for decision in decisions:
            group = decision.group
            if blocker := self.mirror.disconnection(group.cluster):
                decision.refuse(group.tasks, blocker)
            elif misfit := next(misfits(group.spec, self.mirror.clusters[group.cluster]), None):
                decision.refuse(group.tasks, reasons.misfit(group.app, misfit))
            else:
                by_cluster.setdefault(group.cluster, []).extend(self._questions(decision))
        for cluster, questions in by_cluster.items():
            self._answer(self.shelf_of(cluster), self.allowance_of(cluster), questions)
        return decisions

    def _questions(self, decision: Decision) -> list[_Question]:
        group = decision.group
        claims = self.claims.held_by(group.app, group.app_uid)
        occupancy = self.occupancy_of(group)
        demand = self._demand(group)
        questions = []
        unclaimed = []
        for task in group.tasks:
            if (claim := claims.get(task.slot)) is None:
                unclaimed.append(task)
            elif isinstance(pinned := self._pin(demand, group, claim), Demand):
                questions.append(_Question(decision, [task], claim, pinned, occupancy))
            else:
                decision.refuse([task], pinned)
        if unclaimed:
            asked = {question.tasks[0].slot for question in questions}
            occupancy = self._with_absent_claimants(occupancy, claims, asked)
            open_values = self._open_values(group, demand, occupancy)
            demand = demand._replace(tasks=len(unclaimed), open_values=open_values)
            questions.append(_Question(decision, unclaimed, None, demand, occupancy))
        return questions

    def _demand(self, group: api.TaskGroup) -> Demand:
        spec, cluster = group.spec, self.mirror.clusters[group.cluster]
        shares_ports = not cluster.features.own_addresses
        exact_ports = list(filter(None, spec.resources.fixed_ports))
        needs = cluster.admission.needs.get(version_key(group.app, group.version), _NO_NEEDS)
        amounts = amounts_on(cluster, amounts_to_reserve(cluster, spec))
        barred = self.shelf_of(group.cluster).barred_to(spec)
        return Demand(
            app=group.app,
            group=version_key(group.app, group.version),
            tasks=len(group.tasks),
            amounts=with_overhead(cluster, group.app, group.version, amounts),
            dynamic_ports=port_count(spec) - len(exact_ports) if shares_ports else 0,
            fixed_ports=exact_ports if shares_ports else [],
            rules=[_rule(constraint) for constraint in spec.constraints],
            pack=spec.placement == api.TaskSpec.PLACEMENT_PACK,
            avoid_scheduled=group.avoid_scheduled_hosts,
            only_host=self.only_host,
            last_resorts=[*group.last_resort_hosts, *needs.refused_hosts],
            barred=self._out_of_reach(needs.affinity) | barred,
        )

    def _out_of_reach(self, affinity: Struct) -> dict[str, tuple[str, str]]:
        hosts = unselected(self.mirror.hosts.values(), affinity) if affinity.fields else []
        return dict.fromkeys(hosts, ("volume", ""))

    def _open_values(
        self, group: api.TaskGroup, demand: Demand, occupancy: Occupancies
    ) -> dict[str, set[str]]:
        """Where a task could go: now, or once a task of its app that is leaving has made room."""
        grouped = [rule.attribute for rule in demand.rules if rule.operator == "GROUP_BY"]
        if not grouped:
            return {}
        room = self.room_of(group.cluster)
        vacating = [
            self.mirror.hosts[name]
            for name, (live, remaining) in occupancy.items()
            if live > remaining and room.is_in_service(name) and name not in demand.barred
        ]
        return {
            attribute: room.book.values_with_room(demand, occupancy, self.horizon, attribute)
            | {value for host in vacating if (value := attribute_of(host, attribute))}
            for attribute in grouped
        }

    def _pin(self, demand: Demand, group: api.TaskGroup, claim: api.Claim) -> Demand | api.Blocker:
        """The demand of a slot that must return to its reservation, or why it cannot now."""
        if moved := self._move(demand, group, claim):
            return moved
        host = self.mirror.hosts.get(claim.host)
        offer = self.shelf_of(group.cluster).offers.get(claim.host)
        if host is None or host.unreachable:
            return reasons.pinned(claim, "which cannot be reached", stuck=False)
        if host.cluster != group.cluster or self.only_host not in (None, claim.host):
            return reasons.pinned(claim, "and can run nowhere else", stuck=True)
        if is_draining(host):
            return reasons.pinned(claim, "which is drained", stuck=not host.maintenance.in_run)
        if host.cordoned:
            return reasons.pinned(claim, "which is cordoned", stuck=False)
        if _paths(group.spec.volumes) - _paths(claim.reservation.volumes):
            return reasons.pinned(claim, "where it has other volumes than these", stuck=True)
        if offer is None:
            return reasons.not_offered(group.app, claim.host)
        # An engine may keep less than was claimed, such as the volumes alone.
        kept = next((each for each in offer.reservations if each.id == claim.id), None)
        if kept is None:
            if user := self._user_of(claim):
                return reasons.pinned(claim, f"where {user.id} still uses it", stuck=False)
            if claim.confirmed and offer.standing:
                return reasons.pinned(claim, "but its reservation there is gone", stuck=True)
            if claim.confirmed:
                return reasons.not_offered(group.app, claim.host)
        return demand._replace(
            tasks=1,
            only_host=claim.host,
            amounts=self._amounts_beyond(group, kept) if kept else demand.amounts,
            # It has no choice of host, so spreading must not keep it from its data.
            rules=[rule for rule in demand.rules if rule.operator != "GROUP_BY"],
            avoid_scheduled=False,
        )

    def _move(self, demand: Demand, group: api.TaskGroup, claim: api.Claim) -> Demand | None:
        """The demand of a slot whose volumes can leave their host, if that host will not do."""
        home = self.mirror.hosts.get(claim.host)
        if home is None or home.cluster != group.cluster or claim.id not in home.volume_affinities:
            return None
        shelf, beyond = self.shelf_of(group.cluster), self._amounts_beyond(group, claim.reservation)
        offer = shelf.offers.get(home.name)
        if offer and is_on_offer(claim, offer):
            is_open = shelf.is_in_service(home.name) and home.name not in demand.barred
            if is_open and not Room.of(offer.free).lacks(beyond):
                return None
        elif self._user_of(claim):
            return None
        return demand._replace(
            tasks=1,
            amounts=Counter(beyond) + Counter(amounts_of(claim.reservation.reserved)),
            rules=[rule for rule in demand.rules if rule.operator != "GROUP_BY"],
            barred={**self._out_of_reach(home.volume_affinities[claim.id]), **demand.barred},
        )

    def _amounts_beyond(self, group: api.TaskGroup, kept: api.Reservation) -> dict[str, int]:
        cluster = self.mirror.clusters[group.cluster]
        amounts = amounts_unreserved(cluster, group.spec, kept)
        return with_overhead(cluster, group.app, group.version, amounts)

    def _user_of(self, claim: api.Claim) -> TaskFacts | None:
        tasks = self.mirror.tasks_on(claim.host)
        return next((task for task in tasks if task.reservation_id == claim.id), None)

    def _with_absent_claimants(
        self, occupancy: Occupancies, claims: Mapping[int, api.Claim], asked: set[int]
    ) -> Occupancies:
        """A slot with no task will come back to its host, so constraints must leave it room."""
        occupancy = dict(occupancy)
        for slot, claim in claims.items():
            if slot not in asked and not self._user_of(claim):
                live, remaining = occupancy.get(claim.host, (0, 0))
                occupancy[claim.host] = Occupancy(live + 1, remaining + 1)
        return occupancy

    def _answer(self, shelf: Shelf, allowance: Allowance, questions: list[_Question]) -> None:
        demands = []
        for decision, tasks, _, demand, occupancy in questions:
            allowed, _ = allowance.allows(decision.group, len(tasks))
            demands.append((demand._replace(tasks=allowed), occupancy))
        outcomes = shelf.book.place(demands, self.horizon, self.learn_bans)
        for (decision, tasks, claim, demand, _), outcome in zip(questions, outcomes, strict=True):
            group, cluster = decision.group, self.mirror.clusters[decision.group.cluster]
            # Those before it in the batch may have had some of the quota.
            allowed, quota = allowance.allows(group, len(tasks))
            spots = outcome.spots[:allowed]
            allowance.take_for(group, len(spots))
            own = own_ports(group.spec) if cluster.features.own_addresses else []
            for task, (host, ports) in zip(tasks, spots, strict=False):
                in_order = own or _as_asked(ports, group.spec.resources.fixed_ports)
                decision.picks.append(Pick(task, shelf.offers[host], in_order, claim))
            if left := tasks[len(spots) : allowed]:
                blocker = reasons.no_room(group, len(left), outcome.vetoes)
                blocker.message += f"; {cluster.warning}" if cluster.warning else ""
                decision.refuse(left, blocker)
                if demand.only_host is None and not cluster.warning:
                    decision.lacking_hosts[claim.id if claim else ""] = list(left)
            if quota:
                decision.refuse(
                    tasks[allowed:], reasons.over_quota(group, len(tasks) - allowed, quota)
                )


def is_on_offer(claim: api.Claim, offer: api.Offer) -> bool:
    return any(reservation.id == claim.id for reservation in offer.reservations)


def _as_asked(ports: list[int], fixed: Sequence[int]) -> list[int]:
    """The book gives the exact ports first; put picked ones where the spec has a 0."""
    picked = (port for port in ports if port not in fixed)
    return [*(port or next(picked) for port in fixed), *picked]


def _paths(volumes: Sequence[api.Volume]) -> set[str]:
    return {volume.path for volume in volumes}


def _rule(constraint: api.Constraint) -> Rule:
    operator = api.Constraint.Operator.Name(constraint.operator).removeprefix("OPERATOR_")
    return Rule(constraint.attribute, operator, constraint.value)
