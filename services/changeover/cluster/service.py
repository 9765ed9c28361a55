"""Puts the cluster service together."""

import asyncio
from functools import partial

from prometheus_client import Gauge

from changeover.cluster.connection import Connection
from changeover.cluster.drivers.external import ExternalDriver
from changeover.cluster.drivers.interface import Driver
from changeover.cluster.drivers.local.driver import LocalDriver
from changeover.cluster.drivers.sim import SimDriver
from changeover.cluster.pruning import prune_ended_tasks
from changeover.cluster.record import ClusterRecord
from changeover.cluster.scopes import scope_rules
from changeover.cluster.servicer import ClusterServicer
from changeover.cluster.watches import Watches
from changeover.internal.v1.config_pb2 import ClusterConfig
from changeover.runtime.auth.roles import ADMIN, OPERATORS, SCHEDULERS
from changeover.runtime.definition import Loop, Service, ServiceDefinition
from changeover.runtime.environment import Environment
from changeover.v1.cluster_service_pb2 import DESCRIPTOR


def build(env: Environment) -> Service:
    record = ClusterRecord(env)
    connections = {
        config.name: Connection(
            env, record, config.name, _driver(env, config), is_default=index == 0
        )
        for index, config in enumerate(env.config.clusters)
    }
    Gauge("changeover_hosts", "Hosts on record.", registry=env.metrics).set_function(
        lambda: len(record.hosts)
    )
    Gauge("changeover_tasks", "Tasks that have not ended.", registry=env.metrics).set_function(
        lambda: record.tasks.live_count
    )
    loops: list[Loop] = [partial(prune_ended_tasks, env, record, connections)]
    for connection in connections.values():
        loops += [connection.run_driver, connection.outbox.run, connection.outbox.run_reminders]
    watches = Watches(record, env.clock)
    loops.append(partial(watches.open, [each.outbox for each in connections.values()]))
    servicer = ClusterServicer(env, record, connections, watches)
    return Service(
        {"ClusterService": servicer},
        loops,
        lambda: True,
        record.load_tasks,
        scope_rules=scope_rules(record),
    )


def _driver(env: Environment, config: ClusterConfig) -> Driver:
    if config.driver == ClusterConfig.DRIVER_LOCAL:
        return LocalDriver(config, env.home.folder("clusters") / config.name)
    if config.driver == ClusterConfig.DRIVER_SIM:
        return SimDriver(config, env.clock, env.random)
    # These two bring libraries that are slow to import, and of no use to the others.
    if config.driver == ClusterConfig.DRIVER_KUBERNETES:
        from changeover.cluster.drivers.kubernetes.driver import KubernetesDriver

        return KubernetesDriver(env, config)
    if config.driver == ClusterConfig.DRIVER_MESOS:
        from changeover.cluster.drivers.mesos.driver import MesosDriver

        return MesosDriver(env, config)
    return ExternalDriver(makes_offers=not config.standing_offers)


DEFINITION = ServiceDefinition(
    name="cluster",
    build=build,
    own_apis=[DESCRIPTOR.services_by_name["ClusterService"]],
    grants={
        "ClusterService.AcceptOffers": ("offers",),
        "ClusterService.DeclineOffers": ("offers",),
        "ClusterService.SetUnplaced": ("offers",),
        "ClusterService.RemoveReservation": ("offers",),
        "ClusterService.SetDemand": ("offers",),
        "ClusterService.SurveyHosts": ("sla",),
        "ClusterService.OrderTasks": ("sla",),
        "ClusterService.OrderWorkloads": ("bounce",),
        "ClusterService.MarkTraffic": (*SCHEDULERS, "bounce"),
        "ClusterService.RenumberTasks": (*SCHEDULERS, "bounce"),
        "ClusterService.SetMaintenance": (*OPERATORS, "bounce"),
        "ClusterService.AttachEngine": (ADMIN, "engine"),
        "ClusterService.ReportEngine": (ADMIN, "engine"),
    },
    keeps_tokens=True,
    # It must not start the local driver's children with uvloop's plain fork.
    run_event_loop=asyncio.run,
)
