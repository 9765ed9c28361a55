"""Puts the bounce service together."""

from functools import partial

from changeover import api
from changeover.bounce.alerts.delivery import Delivery
from changeover.bounce.alerts.firing import FiringAlerts
from changeover.bounce.alerts.loop import AlertLoop
from changeover.bounce.alerts.servicer import AlertServicer
from changeover.bounce.analysis.loop import AnalysisLoop
from changeover.bounce.gate_watch import GateWatch
from changeover.bounce.guard.loop import GuardLoop
from changeover.bounce.guard.metrics import GuardGauges
from changeover.bounce.guard.servicer import GuardServicer
from changeover.bounce.guard.statuses import GuardStatuses
from changeover.bounce.maintenance.drain_loop import DrainLoop
from changeover.bounce.maintenance.drains import Drains
from changeover.bounce.maintenance.runs.fleet import Fleet
from changeover.bounce.maintenance.runs.handover import HandoverServicer
from changeover.bounce.maintenance.runs.loop import RunLoop
from changeover.bounce.maintenance.runs.servicer import RunServicer
from changeover.bounce.maintenance.runs.store import Runs
from changeover.bounce.maintenance.servicer import DrainServicer
from changeover.bounce.metrics import Gauges
from changeover.bounce.one_offs.loop import OneOffLoop
from changeover.bounce.one_offs.registry import OneOffs
from changeover.bounce.one_offs.servicer import OneOffServicer
from changeover.bounce.planning.snapshot import flags_of
from changeover.bounce.queries.forecast import Forecaster
from changeover.bounce.queries.servicer import QueryServicer
from changeover.bounce.reconcile.failures import note_failures
from changeover.bounce.reconcile.loop import Reconciler
from changeover.bounce.reconcile.snapshots import Snapshots
from changeover.bounce.registry import AppRegistry
from changeover.bounce.scopes import scope_rules
from changeover.bounce.servicer import AppServicer
from changeover.bounce.timeline.recorder import Recorder
from changeover.bounce.timeline.servicer import TimelineServicer
from changeover.bounce.timeline.store import Timelines
from changeover.bounce.traffic.sync import Traffic
from changeover.internal.v1.state_pb2 import AppState
from changeover.runtime.auth.roles import OPERATORS
from changeover.runtime.definition import Service, ServiceDefinition, joined
from changeover.runtime.environment import Environment
from changeover.runtime.mirror import ClusterMirror
from changeover.runtime.rpc.request_ids import RequestIds
from changeover.v1 import (
    alert_service_pb2,
    bounce_service_pb2,
    guard_service_pb2,
    maintenance_service_pb2,
    one_off_service_pb2,
    rollout_service_pb2,
    timeline_service_pb2,
)


def build(env: Environment) -> Service:
    states, gate = env.store.load("app", AppState), GateWatch(env)
    watched = api.WatchClusterRequest(engine_offers=True, workloads=True)
    mirror = ClusterMirror(env, watched, partial(flags_of, states, gate.permits))
    apps = AppRegistry(env, mirror, states)
    drains = Drains(env, mirror)
    snapshots = Snapshots(env.clock, apps, drains.by_host, gate)
    mirror.listeners.append(partial(note_failures, env, apps))
    guarded = GuardStatuses(env, mirror)
    guard = GuardLoop(env, mirror, drains.by_host, guarded)
    drain_loop = DrainLoop(env, apps, drains, guarded)
    traffic = Traffic(env, apps)
    firing = FiringAlerts(env)
    runs, fleet = Runs(env, drains), Fleet(env, apps, drains, gate)
    run_loop = RunLoop(env, runs, fleet)
    alerts, delivery = AlertLoop(env, firing, apps, drains, guarded, runs), Delivery(env, firing)
    one_offs = OneOffs(env)
    one_off_loop = OneOffLoop(env, apps, one_offs, drains.by_host)
    reconciler = Reconciler(env, apps, snapshots, traffic, one_offs)
    analysis = AnalysisLoop(env, apps)
    timelines = Timelines(env)
    recorder = Recorder(env, timelines, apps, guarded, gate)
    request_ids = RequestIds(env.store)
    forecaster = Forecaster(env, apps, drains, gate)
    servicer = joined(
        AppServicer(env, apps, alerts, request_ids),
        DrainServicer(env, mirror, drains, drain_loop, request_ids),
        QueryServicer(env, apps, drains, guarded, forecaster),
    )
    env.metrics.register(Gauges(env.clock, apps, drains, firing))
    env.metrics.register(GuardGauges(guarded))
    loops = [mirror.run, gate.run, reconciler.run, drain_loop.run, traffic.run, alerts.run]
    loops += [run_loop.run_hosts, run_loop.run_choices, recorder.run, timelines.run]
    return Service(
        {
            "BounceService": servicer,
            "RolloutService": servicer,
            "OneOffService": OneOffServicer(apps, one_offs, request_ids),
            "GuardService": GuardServicer(guarded),
            "AlertService": AlertServicer(firing),
            "TimelineService": TimelineServicer(timelines, recorder),
            "MaintenanceService": joined(
                RunServicer(env, runs, fleet, request_ids, forecaster.of_drain),
                HandoverServicer(env, runs, fleet, request_ids),
            ),
        },
        [*loops, analysis.run, one_off_loop.run, delivery.run, guard.run, guard.run_heartbeat],
        lambda: mirror.connected,
        scope_rules=scope_rules(mirror, one_offs),
    )


DEFINITION = ServiceDefinition(
    name="bounce",
    build=build,
    own_apis=[
        bounce_service_pb2.DESCRIPTOR.services_by_name["BounceService"],
        guard_service_pb2.DESCRIPTOR.services_by_name["GuardService"],
        one_off_service_pb2.DESCRIPTOR.services_by_name["OneOffService"],
        rollout_service_pb2.DESCRIPTOR.services_by_name["RolloutService"],
        alert_service_pb2.DESCRIPTOR.services_by_name["AlertService"],
        maintenance_service_pb2.DESCRIPTOR.services_by_name["MaintenanceService"],
        timeline_service_pb2.DESCRIPTOR.services_by_name["TimelineService"],
    ],
    grants={
        "BounceService": OPERATORS,
        "MaintenanceService": OPERATORS,
        "RolloutService": OPERATORS,
        "OneOffService": OPERATORS,
        "BounceService.DrainHosts": (*OPERATORS, "capacity"),
        "BounceService.ScheduleHosts": (*OPERATORS, "capacity"),
        "BounceService.UndrainHosts": (*OPERATORS, "capacity"),
    },
    app_fields=["name"],
)
