"""What the cluster service requires of its callers. A request is taken whole or not at all."""

from changeover import api
from changeover.cluster.accept import Specs
from changeover.cluster.record import ClusterRecord
from changeover.fastcore.task_record import STANDING
from changeover.specs.addresses import is_host
from changeover.specs.clusters import own_ports
from changeover.specs.guarded import guard_record
from changeover.specs.policies import complete_record
from changeover.specs.predicates import copy_of
from changeover.specs.resources import check_capacity
from changeover.specs.tasks import (
    MAX_INSTANCES,
    MAX_TASK_ID,
    check_volumes,
    complete_task_spec,
    port_count,
    with_defaults,
)
from changeover.specs.validation import Problems

_MAX_HOST_NAME = 253
_MAX_WORKLOADS = 20

_KUBERNETES_ONLY = "is for the kubernetes driver alone"


def checked_specs(request: api.AcceptOffersRequest, record: ClusterRecord) -> Specs:
    specs, launchable = {}, {}
    with Problems() as problems:
        problems.duration("refuse_for", request.refuse_for)
        for index, given in enumerate(request.specs):
            here = problems.under(f"specs[{index}]")
            here.name("app", given.app)
            here.name("version", given.version)
            known = record.known_spec(f"{given.app}/{given.version}")
            spec = known if known and known == given.spec else _checked_spec(given, known, here)
            specs[given.app, given.version] = spec
            launchable[given.app, given.version] = spec, port_count(spec), bool(spec.volumes)
        for index, acceptance in enumerate(request.acceptances):
            here = problems.under(f"acceptances[{index}]")
            tasks = acceptance.tasks[:]
            if len(tasks) > 1 and len({task.id for task in tasks}) < len(tasks):
                here.add("tasks", "must not repeat an id")
            for reservation in acceptance.reservations[:]:
                here.name("reservations.id", reservation.id)
                check_capacity(reservation.reserved, here.under("reservations.reserved"))
                check_volumes(reservation.volumes, here.under("reservations"))
            for task in tasks:
                if needs := launchable.get((task.app, task.version)):
                    _check_launch(task, *needs, here)
                else:
                    here.add("tasks.version", "is not among the specs")
    return specs


def _checked_spec(
    given: api.VersionSpec, known: api.TaskSpec | None, problems: Problems
) -> api.TaskSpec:
    spec = copy_of(given.spec)
    complete_task_spec(spec, problems.under("spec"))
    if known:
        problems.require(with_defaults(known) == spec, "version", "already names another spec")
    return known or (copy_of(given.spec) if given.spec_is_complete else spec)


def _check_launch(
    task: api.Task, spec: api.TaskSpec, wanted: int, has_volumes: bool, problems: Problems
) -> None:
    problems.name("tasks.id", task.id, MAX_TASK_ID)
    problems.between("tasks.slot", task.slot, 0, MAX_INSTANCES)
    ports = task.ports[:]
    # A container may use one number for both TCP and UDP.
    if not (len(set(ports)) == len(ports) == wanted or ports == own_ports(spec)):
        problems.add("tasks.ports", f"must be {wanted} distinct ports")
    if has_volumes and not task.reservation_id:
        problems.add("tasks.reservation_id", "is required")


def check_report(report: api.Report, cluster: api.Cluster, record: ClusterRecord) -> None:
    with Problems("report") as problems:
        problems.require(not report.HasField("admission"), "admission", _KUBERNETES_ONLY)
        reported = {host.name for host in report.hosts}

        def check_known(where: Problems, name: str) -> None:
            known = name in record.hosts and record.hosts[name].cluster == cluster.name
            where.require(known or name in reported, "host", f"{name!r} has not been reported")

        for index, host in enumerate(report.hosts):
            here = problems.under(f"hosts[{index}]")
            _check_host(host, here)
            here.require(not host.volume_affinities, "volume_affinities", _KUBERNETES_ONLY)
            other = record.hosts.get(host.name)
            if other and other.cluster != cluster.name and record.is_in_use(other):
                here.add("name", f"belongs to cluster {other.cluster}")
        problems.require(
            cluster.engine_makes_offers or not report.offers,
            "offers",
            f"cluster {cluster.name} has standing offers, so report only its hosts",
        )
        for index, offer in enumerate(report.offers):
            here = problems.under(f"offers[{index}]")
            here.require(offer.id, "id", "is required")
            here.require(not offer.id.startswith(STANDING), "id", f"must not start with {STANDING}")
            check_known(here, offer.host)
            check_capacity(offer.free, here.under("free"))
            for reservation in offer.reservations:
                here.require(reservation.id, "reservations.id", "is required")
                here.text("reservations.id", reservation.id, 512)
                check_capacity(reservation.reserved, here.under("reservations.reserved"))
        for index, status in enumerate(report.tasks):
            here = problems.under(f"tasks[{index}]")
            here.enum("state", api.Task.State, status.state, required=True)
            here.enum("health", api.Task.Health, status.health)
            here.enum("end_reason", api.Task.EndReason, status.end_reason)
            here.time("healthy_time", status.healthy_time)
            _check_address(status.address, here)
            if status.HasField("adoption"):
                here.name("task_id", status.task_id, MAX_TASK_ID)
                here.name("adoption.app", status.adoption.app)
                if status.adoption.owner:
                    here.name("adoption.owner", status.adoption.owner)
                here.between("adoption.slot", status.adoption.slot, 0, MAX_INSTANCES)
                check_capacity(status.adoption.used, here.under("adoption.used"))
                check_known(here.under("adoption"), status.adoption.host)
        for index, workload in enumerate(report.workloads):
            _check_workload(workload, problems.under(f"workloads[{index}]"))


def _check_workload(workload: api.GuardedWorkload, problems: Problems) -> None:
    problems.enum("method", api.GuardedWorkload.Method, workload.method, required=True)
    complete_record(guard_record(workload), problems)
    for held in workload.held_tasks:
        problems.time("held_tasks.hold_time", held.hold_time)
        problems.time("held_tasks.patience_time", held.patience_time)


def _check_host(host: api.Host, problems: Problems) -> None:
    problems.name("name", host.name, _MAX_HOST_NAME)
    _check_address(host.address, problems)
    problems.time("unavailable_time", host.unavailable_time)
    check_capacity(host.capacity, problems.under("capacity"))
    for index, taint in enumerate(host.taints):
        here = problems.under(f"taints[{index}]")
        here.require(taint.key, "key", "is required")
        is_known = taint.effect in ("NoSchedule", "NoExecute")
        here.require(is_known, "effect", "must be NoSchedule or NoExecute")
    evacuation, here = host.evacuation, problems.under("evacuation")
    here.text("refusal", evacuation.refusal, 1000)
    here.between("remaining", evacuation.remaining, len(evacuation.workloads), 2**31)
    is_short = len(evacuation.workloads) <= _MAX_WORKLOADS
    here.require(is_short, "workloads", f"must be at most {_MAX_WORKLOADS}")
    for workload in evacuation.workloads:
        here.require(workload.name, "workloads.name", "is required")
        here.text("workloads.refusal", workload.refusal, 1000)


def _check_address(address: str, problems: Problems) -> None:
    if address and not is_host(address):
        problems.add("address", "must be a host name or an IP address")


def check_orders(request: api.OrderTasksRequest) -> None:
    with Problems("orders") as problems:
        for action in {order.action for order in request.orders}:
            problems.enum("action", api.TaskOrder.Action, action, required=True)


def check_marks(request: api.MarkTrafficRequest) -> None:
    with Problems("marks") as problems:
        for routing in {mark.routing for mark in request.marks}:
            problems.enum("routing", api.Task.Routing, routing)


def check_slots(request: api.RenumberTasksRequest) -> None:
    with Problems() as problems:
        for task_id, slot in request.slots.items():
            problems.between(f"slots[{task_id}]", slot, 0, MAX_INSTANCES)


def check_maintenance(request: api.SetMaintenanceRequest) -> None:
    with Problems() as problems:
        for name, maintenance in request.hosts.items():
            if request.also_absent_hosts:
                problems.text("hosts", name, _MAX_HOST_NAME)
            problems.enum(f"hosts[{name}].mode", api.Maintenance.Mode, maintenance.mode)
            problems.time(f"hosts[{name}].start_time", maintenance.start_time)
