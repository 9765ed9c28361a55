"""Puts the SLA service together."""

import uvloop
from prometheus_client import Gauge

from changeover import api
from changeover.runtime.auth.roles import OPERATORS, SCHEDULERS
from changeover.runtime.definition import Service, ServiceDefinition
from changeover.runtime.environment import Environment
from changeover.runtime.mirror import ClusterMirror
from changeover.sla.approvals import Approvals
from changeover.sla.executor import Executor
from changeover.sla.freezes import Freezes
from changeover.sla.gate import Gate
from changeover.sla.ledger import Ledger, is_granted
from changeover.sla.scopes import scope_rules
from changeover.sla.servicer import SlaServicer
from changeover.sla.waiting_kills import WaitingKills
from changeover.v1.sla_service_pb2 import DESCRIPTOR


def build(env: Environment) -> Service:
    ledger = Ledger(env.store, env.epoch, env.clock)
    mirror = ClusterMirror(env, api.WatchClusterRequest(), ledger.flags_of)
    gate = Gate(env, ledger, mirror)
    approvals = Approvals(env, ledger)
    kills = WaitingKills(env, gate, approvals)
    executor = Executor(env, gate)
    freezes = Freezes(env, gate)

    permits = Gauge("changeover_sla_permits", "Permits now.", ["state"], registry=env.metrics)
    permits.labels("granted").set_function(lambda: sum(map(is_granted, [*ledger.permits.values()])))
    permits.labels("waiting").set_function(
        lambda: sum(not is_granted(permit) for permit in [*ledger.permits.values()])
    )
    permits.labels("abandoned").set_function(
        lambda: sum(permit.abandoned for permit in [*ledger.permits.values()])
    )
    Gauge(
        "changeover_sla_mass_failures",
        "Clusters where failing tasks are spared.",
        registry=env.metrics,
    ).set_function(gate.brake.clusters_held)
    return Service(
        {"SlaService": SlaServicer(env, gate, approvals, kills, executor, freezes)},
        [mirror.run, kills.run, kills.run_budgets, kills.run_questions, executor.run, freezes.run],
        lambda: mirror.connected,
        scope_rules=scope_rules(ledger),
    )


DEFINITION = ServiceDefinition(
    name="sla",
    build=build,
    own_apis=[DESCRIPTOR.services_by_name["SlaService"]],
    grants={
        "SlaService": (*SCHEDULERS, "bounce"),
        "SlaService.DeleteBudget": OPERATORS,
        "SlaService.SetBudget": OPERATORS,
        "SlaService.SetFreeze": OPERATORS,
    },
    # Its many small calls gain a tenth from uvloop. The other services make few and large ones.
    run_event_loop=uvloop.run,
)
