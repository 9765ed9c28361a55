"""The metrics of guarded workloads."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from changeover.bounce.guard.statuses import GuardStatuses


class GuardGauges(Collector):
    def __init__(self, statuses: GuardStatuses) -> None:
        self._statuses = statuses

    def collect(self) -> Iterator[GaugeMetricFamily]:
        gauges = [
            GaugeMetricFamily(f"changeover_guard_{name}", meaning, labels=["app"])
            for name, meaning in (
                ("available", "Available pods of a guarded workload."),
                ("floor", "The floor in force."),
                ("moves", "Its pods that are on their way out."),
                ("held", "Its pods that are held while replacements start."),
                ("stuck", "1 with no legal step."),
            )
        ]
        for app, status in list(self._statuses.by_app.items()):
            is_stuck = any(blocker.stuck for blocker in status.blockers)
            moves, held = len(status.moves), len(status.workload.held_tasks)
            values = (status.available, status.floor, moves, held, is_stuck)
            for gauge, value in zip(gauges, values, strict=True):
                gauge.add_metric([app], value)
        yield from gauges
