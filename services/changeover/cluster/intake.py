"""Writes what one cluster's engine reports of hosts, offers and tasks into the record."""

from collections.abc import Collection
from functools import cache

from changeover import api
from changeover.cluster.outbox import Outbox
from changeover.cluster.record import ClusterRecord
from changeover.runtime.environment import Environment
from changeover.specs.checks import checks_of
from changeover.specs.predicates import copy_of, is_draining
from changeover.specs.units import timestamp

_REMEMBERED_OFFERS = 100_000


class Intake:
    """Takes one cluster's news. It ignores whatever is said of another cluster's hosts."""

    def __init__(
        self, env: Environment, record: ClusterRecord, cluster: api.Cluster, outbox: Outbox
    ) -> None:
        self._env = env
        self._record = record
        self._cluster = cluster
        self._outbox = outbox
        # Spent and rescinded, so that a repeated or overtaken offer is not taken for a new one.
        self._void_offers: dict[str, None] = {}

    # Hosts

    def take_host(self, host: api.Host) -> None:
        known = self._record.hosts.get(host.name)
        if known and known.cluster != self._cluster.name and self._record.is_in_use(known):
            self._env.log.error("two clusters report one host", host=host.name, kept=known.cluster)
            return
        host.cluster = self._cluster.name
        if known and host.unreachable and not (host.address or host.attributes):
            host.address = known.address  # An engine may remember no more than its name.
            host.attributes.update(known.attributes)
        host.address = host.address or host.name
        host.ClearField("maintenance")
        if known and known.HasField("maintenance"):
            host.maintenance.CopyFrom(known.maintenance)
        elif not known and (kept := self._record.take_absent_maintenance(host.name)):
            host.maintenance.CopyFrom(kept)
        if not is_draining(host):
            host.ClearField("evacuation")
        if host == known:
            return
        self._record.put_host(host)
        if host.unreachable == bool(known and known.unreachable):
            return
        change = "unreachable" if host.unreachable else "reachable"
        self._env.events.record(f"host.{change}", f"{host.name} is {change}", host=host.name)
        if host.unreachable:
            self._lose_host(host.name, api.Task.STATE_UNREACHABLE, "its host is unreachable")
        else:
            self._outbox.reconcile(self._record.tasks.live_on(host.name))

    def remove_host(self, name: str) -> None:
        if self._is_ours(name):
            self._lose_host(name, api.Task.STATE_ENDED, "its host was removed")
            self._record.remove_host(name)

    def retire_hosts_except(self, kept: Collection[str]) -> None:
        for host in list(self._record.hosts.values()):
            if host.cluster != self._cluster.name or host.name in kept:
                continue
            if self._record.holds_anything(host.name):
                host.ClearField("capacity")  # It takes nothing new, and can still be drained.
                self._record.put_host(host)
            else:
                self._record.remove_host(host.name)

    def _lose_host(self, name: str, state: api.Task.State.ValueType, why: str) -> None:
        for offer in list(self._record.engine_offers.values()):
            if offer.host == name:
                self.void_offer(offer.id)
        report, gone = api.Report(), api.Task.END_REASON_GONE
        for task_id in self._record.tasks.live_on(name):
            report.tasks.add(task_id=task_id, state=state, end_reason=gone, message=why)
        self.take_statuses(report)

    def _is_ours(self, host: str) -> bool:
        return host in self._record.hosts and self._record.hosts[host].cluster == self._cluster.name

    # Offers

    def take_offer(self, offer: api.Offer) -> None:
        if offer.id in self._void_offers or offer.id in self._record.engine_offers:
            return
        if not self._is_ours(offer.host):
            self._outbox.send(api.Operation(decline=api.Operation.Decline(offer_id=offer.id)))
            return
        offer.cluster, offer.standing, offer.version = self._cluster.name, False, 0
        self._record.put_engine_offer(offer)
        # The engine knows best what is reserved, and the host's room depends on it.
        kept = {task.reservation_id for task in self._record.tasks_on(offer.host)}
        kept.update(reservation.id for reservation in offer.reservations)
        for reservation_id in list(self._record.reservations.get(offer.host, ())):
            if reservation_id not in kept:
                self._record.remove_reservation(offer.host, reservation_id)
        for reservation in offer.reservations:
            self._record.put_reservation(offer.host, copy_of(reservation))

    def void_offer(self, offer_id: str) -> None:
        offer = self._record.engine_offers.get(offer_id)
        if offer and offer.cluster == self._cluster.name:
            self._record.remove_engine_offer(offer_id)
        self._void_offers[offer_id] = None
        if len(self._void_offers) > _REMEMBERED_OFFERS:
            del self._void_offers[next(iter(self._void_offers))]

    def forget_offers(self) -> None:
        for offer in list(self._record.engine_offers.values()):
            if offer.cluster == self._cluster.name:
                self._record.remove_engine_offer(offer.id)
        self._void_offers.clear()

    # Guarded workloads

    def take_workload(self, workload: api.GuardedWorkload) -> None:
        known = self._record.workloads.get(workload.app)
        workload.cluster = self._cluster.name
        if known and known.cluster != workload.cluster:
            self._env.log.error("two clusters guard one app", app=known.app, kept=known.cluster)
        elif workload != known:
            self._record.put_workload(workload)

    def remove_workload(self, app: str) -> None:
        known = self._record.workloads.get(app)
        if known and known.cluster == self._cluster.name:
            self._record.remove_workload(app)

    # Tasks

    def take_statuses(self, report: api.Report) -> None:
        record = self._record
        reported = record.tasks.take_statuses(
            report.SerializeToString(),
            self._cluster.name,
            self._env.clock(),
            has_check=cache(lambda key: bool(checks_of(record.known_spec(key) or api.TaskSpec()))),
            adopt=lambda place: self._adopt(report.tasks[place]),
        )
        record.publish()
        for task in record.facts_of(reported.evicted):
            message = f"cluster {task.cluster} was asked to evict {task.id}"
            self._env.events.record(
                "task.eviction_requested", message, app=task.app, host=task.host, task_ids=[task.id]
            )
        for task in record.facts_of(reported.to_kill):
            self._outbox.kill(task)
        self._outbox.answered(reported.answered)

    def _adopt(self, status: api.TaskStatus) -> None:
        found = status.adoption
        if status.state == api.Task.STATE_ENDED or not self._is_ours(found.host):
            return
        task = api.Task(
            id=status.task_id,
            app=found.app,
            slot=found.slot,
            owner=found.owner,
            cluster=self._cluster.name,
            host=found.host,
            address=self._record.hosts[found.host].address,
            ports=found.ports,
            used=found.used,
            state=api.Task.STATE_STARTING,
            health=api.Task.HEALTH_UNKNOWN,
            create_time=timestamp(self._env.clock()),
        )
        self._record.tasks.add(task.SerializeToString())
