"""Accepting offers. This is the last word on what fits, whatever the caller believed."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from google.protobuf.duration_pb2 import Duration

from changeover import api
from changeover.cluster.connection import Connection
from changeover.cluster.record import ClusterRecord
from changeover.specs.clusters import amounts_unreserved
from changeover.specs.pods import tolerations_of, untolerated
from changeover.specs.predicates import copy_of, is_draining
from changeover.specs.resources import Amounts, Room, amounts_of
from changeover.specs.units import timestamp

Specs = Mapping[tuple[str, str], api.TaskSpec]  # By app and version.


def usable_offer(record: ClusterRecord, offer_id: str) -> api.Offer | str:
    """The offer, or why it cannot be used."""
    host = _offering_host(record, offer_id)
    if isinstance(host, str):
        return host
    return record.engine_offers.get(offer_id) or record.standing_offer(host)


def _offering_host(record: ClusterRecord, offer_id: str) -> api.Host | str:
    host = record.host_offering(offer_id)
    if host is None:
        return "the offer is gone"
    cluster = record.clusters.get(host.cluster)
    if cluster is None or not cluster.connected:
        return f"cluster {host.cluster} is not connected"
    if cluster.engine_makes_offers and offer_id not in record.engine_offers:
        return f"on cluster {host.cluster} only the engine's own offers can be used"
    return host


def offer_to_free(record: ClusterRecord, request: api.RemoveReservationRequest) -> api.Offer | str:
    """Volumes that can move are destroyed without the help of their host, which may have gone."""
    host = record.hosts.get(request.host)
    if host and request.reservation_id in host.volume_affinities:
        if not record.clusters.get(host.cluster, api.Cluster()).connected:
            return f"cluster {host.cluster} is not connected"
        return record.standing_offer(host)
    return usable_offer(record, request.offer_id)


class _TaskTemplate(NamedTuple):
    """What the like tasks of a batch have in common, worked out once."""

    key: str  # `APP/VERSION`.
    spec: api.TaskSpec
    amounts: Amounts
    encoded: bytes  # A Task, to be completed.


class Batch:
    """The acceptances of one call, each taken after those before it."""

    def __init__(
        self,
        record: ClusterRecord,
        connections: Mapping[str, Connection],
        specs: Specs,
        refuse_for: Duration,
        now: int,
    ) -> None:
        self._record = record
        self._connections = connections
        self._specs = specs
        self._refuse_for = refuse_for
        self._now = now
        self._templates: dict[tuple[str, str, str], _TaskTemplate] = {}

    def take_all(self, acceptances: Iterable[api.Acceptance]) -> dict[str, str]:
        """Returns why some were refused, by offer."""
        try:
            return {each.offer_id: why for each in acceptances if (why := self._take(each))}
        finally:
            self._record.publish()

    def _take(self, acceptance: api.Acceptance) -> str:
        """All of it, or none. Returns why not, or nothing."""
        host = _offering_host(self._record, offer_id := acceptance.offer_id)
        if isinstance(host, str):
            return host
        if is_draining(host):
            return f"{host.name} is draining"
        if host.cordoned:
            return f"{host.name} is cordoned"
        connection = self._connections[host.cluster]
        launches = self._fitted(acceptance, host, connection.cluster)
        if isinstance(launches, str):
            return launches
        if offer_id in self._record.engine_offers:
            connection.intake.void_offer(offer_id)
        self._launch(acceptance, launches, host, connection)
        return ""

    def _fitted(
        self, acceptance: api.Acceptance, host: api.Host, cluster: api.Cluster
    ) -> list[tuple[api.Task, _TaskTemplate]] | str:
        record, launches = self._record, []
        if offer := record.engine_offers.get(acceptance.offer_id):
            room, idle = Room.of(offer.free), {each.id: each for each in offer.reservations}
        else:
            room, idle = Room(*record.tasks.room(host.name)), record.idle_reservations(host.name)
        for reservation in acceptance.reservations[:]:
            if reservation.id in idle or reservation.id in record.reservations.get(host.name, ()):
                return f"reservation {reservation.id} exists already"
            if short := room.lacks(amounts := amounts_of(reservation.reserved)):
                return f"the offer lacks {', '.join(short)}"
            room.take(amounts)
            idle[reservation.id] = reservation
        for task in acceptance.tasks[:]:
            if task.id in record.tasks.encoded:
                return f"task {task.id} exists already"
            reserved = idle.pop(task.reservation_id, None)
            if task.reservation_id and reserved is None:
                return f"reservation {task.reservation_id} is not in the offer"
            template = self._template(task, reserved, cluster)
            if host.taints and (taint := untolerated(host.taints, tolerations_of(template.spec))):
                return f"{host.name} has the taint {taint}"
            ports = () if cluster.features.own_addresses else task.ports[:]
            if short := room.lacks(template.amounts, ports):
                return f"the offer lacks {', '.join(short)}"
            room.take(template.amounts, ports)
            launches.append((task, template))
        return launches

    def _template(
        self, task: api.Task, reserved: api.Reservation | None, cluster: api.Cluster
    ) -> _TaskTemplate:
        key = (task.app, task.version, cluster.name)
        if reserved is None and key in self._templates:
            return self._templates[key]
        spec = self._specs[key[:2]]
        amounts = amounts_unreserved(cluster, spec, reserved)
        common = api.Task(
            app=task.app,
            version=task.version,
            reservation_id=task.reservation_id,
            cluster=cluster.name,
            state=api.Task.STATE_STARTING,
            health=api.Task.HEALTH_UNKNOWN,
            create_time=timestamp(self._now),
            used=Room(amounts).capacity(),
        )
        template = _TaskTemplate(
            f"{task.app}/{task.version}", spec, amounts, common.SerializeToString()
        )
        if reserved is None:
            self._templates[key] = template
        return template

    def _launch(
        self,
        acceptance: api.Acceptance,
        launches: list[tuple[api.Task, _TaskTemplate]],
        host: api.Host,
        connection: Connection,
    ) -> None:
        operation = api.Operation()
        accept = operation.accept
        accept.offer_id, accept.host = acceptance.offer_id, host.name
        accept.refuse_for.CopyFrom(self._refuse_for)
        for reservation in acceptance.reservations[:]:
            if connection.cluster.features.pods:  # Its volumes may have come from another host.
                for former in [
                    h for h, held in self._record.reservations.items() if reservation.id in held
                ]:
                    self._record.remove_reservation(former, reservation.id)
            self._record.put_reservation(host.name, copy_of(reservation))
            accept.reservations.append(reservation)
        for asked, template in launches:
            self._record.keep_spec(template.key, template.spec)
            encoded = self._record.tasks.launch(
                template.encoded, asked.SerializeToString(), host.name, host.address
            )
            accept.tasks.add(spec=template.spec).task.MergeFromString(encoded)
            connection.outbox.expect_answer(asked.id)
        connection.outbox.send(operation)
