"""Makes old records safe to wake up to.

They may ask for removals that have since been called off, and they know nothing of what has been
deployed since. A freeze holds most of those until a person has looked. The rest pass a freeze, so
they are taken out here.
"""

from collections.abc import Iterator, Mapping

from changeover import api
from changeover.internal.v1.capacity_pb2 import FleetState
from changeover.internal.v1.state_pb2 import AppState
from changeover.specs.predicates import M
from changeover.specs.units import timestamp

Records = dict[tuple[str, str], bytes]  # By kind and name.


def call_off_removals(stores: Mapping[str, Records], reason: str, now: int) -> None:
    """In place."""
    sla = stores["sla"]
    freeze = api.Freeze(reason=reason, actor="restore", time=timestamp(now))
    sla["freeze", "all"] = freeze.SerializeToString()
    waiting = []
    for permit in _editing(sla, "permit", api.Permit):
        if permit.state == api.Permit.STATE_WAITING:
            waiting.append(permit.task_id)
        elif permit.kill and permit.state != api.Permit.STATE_KILLING:
            permit.state = api.Permit.STATE_RELEASING
    for task_id in waiting:
        sla.pop(("permit", task_id), None)

    for drain in _editing(stores["bounce"], "drain", api.Drain):
        drain.ClearField("deadline_time")
    # Hosts have been patched since, and those that were out may be in any condition.
    for run in _editing(stores["bounce"], "run", api.Run):
        if run.state == api.Run.STATE_RUNNING:
            run.state = api.Run.STATE_PAUSED
    for host in _editing(stores["bounce"], "run_host", api.RunHost):
        if host.state in (api.RunHost.STATE_WORKING, api.RunHost.STATE_RETURNING):
            host.state, host.message = (
                api.RunHost.STATE_FAILED,
                "it was out when the backup was made",
            )
            host.ClearField("handover")
    for state in _editing(stores["bounce"], "app", AppState):
        state.ClearField("replacements")
    for task in _editing(stores["cluster"], "task", api.Task):
        if task.HasField("unreachable_time"):  # Its host may have come back long ago.
            task.unreachable_time.CopyFrom(timestamp(now))
    # A swap that is found half done must not terminate a host that has filled up again.
    for fleet in _editing(stores["capacity"], "fleet", FleetState):
        fleet.dry_run = True


def _editing(records: Records, kind: str, message_type: type[M]) -> Iterator[M]:
    for key in [key for key in records if key[0] == kind]:
        yield (message := message_type.FromString(records[key]))
        records[key] = message.SerializeToString()
