"""What a driver and the guard loop must agree on about a guarded workload."""

from changeover import api
from changeover.specs.units import SECOND

GUARD = "guard"  # The owner of guarded workloads' tasks, SLA records and permits.
# The guard is heard from this often, so an engine can tell that it has stopped, and fail open.
GUARD_HEARTBEAT = 10 * SECOND


def guard_record(workload: api.GuardedWorkload) -> api.AppRecord:
    """What the SLA service must know before any of the workload's tasks can go."""
    return api.AppRecord(
        app=workload.app,
        owner=GUARD,
        size=workload.size,
        policy=workload.policy,
        floor=workload.floor,
        own_tasks_only=True,
    )
