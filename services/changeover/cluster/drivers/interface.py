"""What a driver is. It speaks the same Operations and Reports as an external integration does."""

from collections.abc import Collection, Sequence
from typing import Protocol, runtime_checkable

from changeover import api
from changeover.internal.v1.config_pb2 import ClusterConfig


class Reporter(Protocol):
    """What a driver tells of its engine."""

    def connected(self, all_hosts: Collection[str] | None = None) -> None:
        """Operations may flow. With `all_hosts`, any other host on record is retired."""

    def disconnected(self) -> None:
        """Voids the cluster's offers, and makes its tasks' health unknown."""

    def report(self, report: api.Report) -> None: ...


class Driver(Protocol):
    """Connects one cluster to its engine."""

    name: str
    makes_offers: bool
    runs_images: bool

    async def run(self, reporter: Reporter) -> None:
        """Connect and report. Cancelling it leaves the tasks running."""

    def submit(self, operations: Sequence[api.Operation]) -> None:
        """Start carrying these out, in order. Results come as reports."""

    async def read_log(
        self, task_id: str, offset: int | None, max_bytes: int
    ) -> api.ReadLogResponse | None:
        """None if this driver keeps no logs."""


@runtime_checkable
class PreviewsEvictions(Protocol):
    """A driver that can tell what an Evacuate would do."""

    async def preview_evictions(
        self, request: api.PreviewEvictionsRequest
    ) -> api.PreviewEvictionsResponse: ...


def made_up_hosts(config: ClusterConfig) -> list[api.Host]:
    """The hosts of a driver that has no real ones, dealt round the zones."""
    hosts = []
    for index in range(config.hosts):
        host = api.Host(name=f"{config.host_prefix}-{index + 1}", capacity=config.host_capacity)
        host.attributes["pool"] = "default"  # Every PaaSTA app asks for a pool.
        if config.zones:
            host.attributes["zone"] = config.zones[index % len(config.zones)]
        if host.name in config.attributes:
            host.attributes.update(config.attributes[host.name].values)
        hosts.append(host)
    return hosts


def ended(
    task_id: str,
    reason: api.Task.EndReason.ValueType,
    message: str = "",
    exit_status: int | None = None,
) -> api.TaskStatus:
    return api.TaskStatus(
        task_id=task_id,
        state=api.Task.STATE_ENDED,
        end_reason=reason,
        message=message,
        exit_status=exit_status,
    )
