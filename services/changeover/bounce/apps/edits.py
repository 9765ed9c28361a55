"""What each request does to an app's state. They work on a copy, which the caller then keeps."""

from changeover import api
from changeover.bounce import OWNER
from changeover.bounce.apps import before_rollout, canary_steps, rollouts
from changeover.bounce.apps.rollouts import PendingEvent
from changeover.internal.v1.state_pb2 import AppState, Version
from changeover.runtime.errors import refused
from changeover.specs.apps import complete_app_spec, own_floor
from changeover.specs.predicates import copy_of
from changeover.specs.tasks import MAX_INSTANCES, version_of, with_defaults
from changeover.specs.validation import InvalidInputError, Problems, invalid


def apply(
    state: AppState, spec: api.AppSpec, allow_rolled_back: bool, actor: str, now: int
) -> PendingEvent | None:
    app = state.app
    if app.version:
        _require_data_stays(app.spec, spec)
    version = _version_for(state, spec)
    if version in state.versions and state.versions[version].rolled_back and not allow_rolled_back:
        raise refused(
            "ROLLED_BACK_VERSION",
            f"version {version} of {spec.name} was rolled back; to deploy it again, pass "
            "--allow-rolled-back (allow_rolled_back in the API)",
        )
    before = copy_of(app.spec)
    app.spec.CopyFrom(spec)
    if version in state.versions:
        app.spec.task.CopyFrom(state.versions[version].task)  # Without any defaults added since.
    if app.version:
        _note_growth(state, before.instances)
    if version == app.version == app.stable_version:
        state.deploy_failure = ""
    if version not in state.versions:
        state.versions[version].CopyFrom(Version(task=spec.task, cluster=spec.cluster))
    if version != app.version or (
        rollouts.was_given_up(app.rollout) and version != app.stable_version
    ):
        event = rollouts.begin(state, version, actor, now)
        _add_precautions(state)
        return event
    canary_steps.note_new_settings(app, before.canary)
    if before.instances != spec.instances:
        return _scaled(before.instances, spec.instances)
    message = "its settings changed, with no bounce"
    return PendingEvent("app.updated", message) if app.spec != before else None


def scale(state: AppState, instances: int) -> PendingEvent | None:
    spec, before = state.app.spec, state.app.spec.instances
    spec.instances = instances
    try:
        with Problems() as problems:
            complete_app_spec(copy_of(spec), problems)
    except InvalidInputError as error:
        found = error.violations[0]
        raise invalid(
            "instances", found.description if found.field == "instances" else str(found)
        ) from None
    _note_growth(state, before)
    return _scaled(before, instances) if before != instances else None


def scale_by(state: AppState, change: int) -> PendingEvent | None:
    size = state.app.spec.instances
    if not 0 <= size + change <= MAX_INSTANCES:
        raise invalid("by", f"{size}{change:+} instances is not between 0 and {MAX_INSTANCES}")
    return scale(state, size + change)


def restart(state: AppState, actor: str, now: int) -> PendingEvent:
    source = state.app.version
    if rollouts.was_given_up(state.app.rollout):
        source = rollouts.last_good_version(state) or source
    task, cluster = copy_of(state.versions[source].task), state.versions[source].cluster
    state.restarts += 1
    version = f"{version_of(task, cluster)}-r{state.restarts}"
    state.versions[version].CopyFrom(Version(task=task, cluster=cluster))
    event = rollouts.restart(state, version, actor, now)
    _add_precautions(state)
    return event


def delete(state: AppState, now: int) -> PendingEvent | None:
    if state.app.deleting:
        return None
    state.app.deleting = True
    if rollouts.is_live(state.app.rollout):
        rollouts.steer(state, api.SteerRolloutRequest.ACTION_ABORT, "the app is being deleted", now)
    return PendingEvent("app.deleting", "stopping every task, to delete the app")


def undelete(state: AppState) -> PendingEvent:
    state.app.deleting = state.is_releasing_data = False
    state.failures.clear()
    return PendingEvent("app.undeleted", "the deletion is taken back")


def mark_for_replacement(state: AppState, task_id: str, force: api.Force | None) -> PendingEvent:
    replacement = state.replacements[task_id]
    if force is not None:
        replacement.force.CopyFrom(force)
    return PendingEvent("task.replacing", f"replacing {task_id}" + (" by force" if force else ""))


def require_not_deleting(state: AppState) -> None:
    if state.app.deleting:
        raise refused("DELETING", f"{state.app.spec.name} is being deleted; wait until it is gone")


def sla_record(app: api.App) -> api.AppRecord:
    """What the SLA service must know before anything is done to the app."""
    record = api.AppRecord(
        app=app.spec.name,
        owner=OWNER,
        own_tasks_only=True,
        size=app.spec.instances,
        policy=copy_of(app.spec.sla),
        floor=own_floor(app.spec),
        paused=rollouts.is_suspended(app.rollout),
        going_back=bool(app.spec.sla.windows) and rollouts.is_going_back(app),
        drain_delay=app.spec.drain.delay,
        awaits_drained=app.spec.drain.method != api.DrainSettings.METHOD_NOOP,
    )
    if rollouts.is_rolling_back(app.rollout) and app.rollout.HasField("passed_freeze_time"):
        record.passed_freeze_time.CopyFrom(app.rollout.passed_freeze_time)
    if app.deleting:
        record.size = record.floor = 0
        record.policy.ClearField("count")
    return record


def _add_precautions(state: AppState) -> None:
    """What a rollback skips."""
    before_rollout.begin(state)
    canary_steps.begin(state)


def _scaled(before: int, after: int) -> PendingEvent:
    return PendingEvent("app.scaled", f"scaled from {before} to {after}")


def _note_growth(state: AppState, before: int) -> None:
    smallest = min(before, state.growing_from) if state.HasField("growing_from") else before
    state.ClearField("growing_from")
    if smallest < state.app.spec.instances:
        state.growing_from = smallest


def _version_for(state: AppState, spec: api.AppSpec) -> str:
    """Going back to what already runs must keep its tasks, whatever a restart has named it."""
    for name in (state.app.version, state.app.stable_version, *sorted(state.versions)):
        known = state.versions.get(name)
        if known and known.cluster == spec.cluster and with_defaults(known.task) == spec.task:
            return name
    return version_of(spec.task, spec.cluster)


def _require_data_stays(before: api.AppSpec, after: api.AppSpec) -> None:
    if with_defaults(before.task).volumes != after.task.volumes:
        raise invalid("spec.task.volumes", "cannot change; deploy an app of another name instead")
    if before.task.volumes and before.cluster != after.cluster:
        raise invalid("spec.cluster", f"cannot change: the app's volumes are on {before.cluster}")
