"""Permits for tasks that the caller stops itself, and the same questions with nothing granted."""

from collections.abc import Sequence

from changeover import api
from changeover.sla.approvals import Approvals
from changeover.sla.assessment import Assessment, Removal, coordinator_for, no_such_task
from changeover.sla.gate import Gate
from changeover.sla.ledger import is_granted
from changeover.specs.units import nanos


async def acquire(
    asked: Sequence[api.Permit], gate: Gate, approvals: Approvals
) -> list[api.Verdict]:
    """Grant what can be granted now, and keep nothing of the rest."""
    assessment, verdicts, granted = gate.assess(), [], []
    for permit in asked:
        held = gate.ledger.permits.get(permit.task_id)
        if held and is_granted(held):
            verdicts.append(_verdict(permit, assessment.objection_to_holder(permit)))
            continue
        removal, blocker = _judge(permit, gate, assessment)
        if removal and removal.task and not blocker and (coordinator := coordinator_for(removal)):
            blocker = approvals.take_turn(removal.task, coordinator)
            if not blocker:
                no = await approvals.ask(removal.task, permit, coordinator)
                assessment = gate.assess()  # The world has moved on while the coordinator thought.
                removal, blocker = _judge(permit, gate, assessment)
                blocker = no or blocker
        if removal and not blocker:
            gate.grant(assessment, removal)
            granted.append(permit)
        verdicts.append(_verdict(permit, blocker))
    gate.announce("sla.passed", "a permit was granted", granted)
    return verdicts


def check(request: api.CheckRemovalsRequest, gate: Gate) -> list[api.Verdict]:
    assessment, verdicts = gate.assess(), dict[str, api.Verdict]()
    asked = request.task_ids[:]
    for task_id in dict.fromkeys(asked):
        permit = api.Permit(task_id=task_id, cause=request.cause)
        if task := gate.mirror.tasks.get(task_id):
            permit.app = task.app
        removal, blocker = _judge(permit, gate, assessment)
        # Spending matters only to the tasks that follow, and most checks are of one.
        if removal and not blocker and len(asked) > 1:
            assessment.spend(removal)
        verdicts[task_id] = _verdict(permit, blocker, removal)
    return [verdicts[task_id] for task_id in asked]


def preview(request: api.PreviewRemovalsRequest, gate: Gate) -> api.PreviewRemovalsResponse:
    assessment = gate.assess(nanos(request.after), nanos(request.calendar_time))
    response = api.PreviewRemovalsResponse()
    apps = [assessment.suppose(supposed) for supposed in request.apps]
    for supposed, app in zip(request.apps, apps, strict=True):
        name = supposed.record.app or supposed.app
        for each in supposed.removals:
            removal = assessment.supposed(each, name, supposed.holder or request.holder, app)
            if each.withdrawn:
                blocker = assessment.objection_to_kill(removal.permit, each.free)
                response.verdicts.append(_verdict(removal.permit, blocker))
                continue
            is_named = bool(removal.permit.holder)
            blocker = assessment.objection_to_holder(removal.permit) if is_named else None
            if not (blocker := blocker or assessment.objection(removal)):
                assessment.spend(removal)
            response.verdicts.append(_verdict(removal.permit, blocker, removal))
        if app and app.record.policy.one_at_a_time:
            zone = api.OpenZone(zone=app.open_zone, spent=app.spent_in_zone)
            response.open_zones[name].CopyFrom(zone)
    return response


def _judge(
    permit: api.Permit, gate: Gate, assessment: Assessment
) -> tuple[Removal | None, api.Blocker | None]:
    task = gate.mirror.live_task(permit.task_id)
    if task is None:
        return None, no_such_task(permit)
    removal = assessment.real(task, permit)
    return removal, assessment.objection_to_holder(permit) or assessment.objection(removal)


def _verdict(
    permit: api.Permit, blocker: api.Blocker | None, unasked: Removal | None = None
) -> api.Verdict:
    return api.Verdict(
        task_id=permit.task_id,
        allowed=not blocker,
        blocker=blocker,
        needs_coordinator=bool(unasked and coordinator_for(unasked)),
    )
