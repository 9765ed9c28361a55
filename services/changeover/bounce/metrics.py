"""The bounce service's gauges, read from its state at each scrape."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from changeover import api
from changeover.bounce.alerts.firing import FiringAlerts
from changeover.bounce.apps import rollouts
from changeover.bounce.maintenance.drains import Drains
from changeover.bounce.registry import AppRegistry
from changeover.runtime.clock import Clock
from changeover.specs.text import word
from changeover.specs.units import SECOND, nanos

_BY_APP = {
    "available": "Available tasks.",
    "instances": "The size that is wanted.",
    "floor": "The floor in force.",
    "stuck": "1 with no legal step.",
    "crash_looping": "1 while its tasks keep failing.",
}


class Gauges(Collector):
    """A scrape runs on a thread of its own, so each dictionary is copied before it is read."""

    def __init__(
        self, clock: Clock, apps: AppRegistry, drains: Drains, alerts: FiringAlerts
    ) -> None:
        self._clock = clock
        self._apps = apps
        self._drains = drains
        self._alerts = alerts

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield from self._of_apps()
        yield self._countdowns()
        yield self._connections()
        yield self._firing()

    def _of_apps(self) -> Iterator[GaugeMetricFamily]:
        gauges = {name: _gauge(f"app_{name}", text, "app") for name, text in _BY_APP.items()}
        states = _gauge("app_rollout_state", "1 for the latest rollout's state.", "app", "state")
        for name, stored in list(self._apps.states.items()):
            if (status := self._apps.statuses.get(name)) is None:
                continue
            app, kinds = stored.app, {blocker.kind for blocker in status.blockers}
            values = {
                "available": status.available,
                "instances": 0 if app.deleting else app.spec.instances,
                "floor": status.floor,
                "stuck": status.phase == api.AppStatus.PHASE_STUCK,
                "crash_looping": api.Blocker.KIND_CRASH_LOOP in kinds,
            }
            for gauge, value in values.items():
                gauges[gauge].add_metric([name], value)
            state = word(api.Rollout.State, app.rollout.state).replace(" ", "_")
            states.add_metric(
                [name, "rolling_back" if rollouts.is_rolling_back(app.rollout) else state], 1
            )
        yield from (*gauges.values(), states)

    def _countdowns(self) -> GaugeMetricFamily:
        gauge = _gauge("maintenance_countdown_seconds", "Until a drain is forced.", "host")
        for host, drain in list(self._drains.by_host.items()):
            if drain.HasField("deadline_time") and drain.state != api.Drain.STATE_DRAINED:
                left = max(nanos(drain.deadline_time) - self._clock(), 0)
                gauge.add_metric([host], left / SECOND)
        return gauge

    def _connections(self) -> GaugeMetricFamily:
        gauge = _gauge("cluster_connected", "1 while its tasks can be seen.", "cluster")
        mirror = self._apps.mirror
        for name, cluster in list(mirror.clusters.items()):
            gauge.add_metric([name], mirror.connected and cluster.connected)
        return gauge

    def _firing(self) -> GaugeMetricFamily:
        gauge = _gauge(
            "alert_firing", "1 for each alert.", "alert", "app", "host", "cluster", "run"
        )
        for alert in self._alerts.firing():
            gauge.add_metric([alert.name, alert.app, alert.host, alert.cluster, alert.run], 1)
        return gauge


def _gauge(name: str, description: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"changeover_{name}", description, labels=labels)
