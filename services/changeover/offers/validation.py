"""What the offer service requires of a group, and the defaults that it fills in."""

from collections.abc import Iterable

from changeover import api
from changeover.runtime.mirror import ClusterMirror
from changeover.specs.predicates import copy_of
from changeover.specs.tasks import MAX_INSTANCES, MAX_TASK_ID, complete_task_spec, version_of
from changeover.specs.validation import Problems


def complete_group(
    group: api.TaskGroup, mirror: ClusterMirror, problems: Problems, needs_ids: bool = True
) -> None:
    problems.name("app", group.app)
    problems.name("owner", group.owner)
    spec = copy_of(group.spec) if group.spec_is_complete else group.spec
    complete_task_spec(spec, problems.under("spec"))
    if not group.version and not problems.found:
        group.version = version_of(group.spec)
    if group.version:
        problems.name("version", group.version)
    # A named cluster that is unknown is a reason to wait, and must not fail the rest of a batch.
    group.cluster = group.cluster or mirror.cluster_named("").name
    if group.spec.volumes or not needs_ids:
        problems.name("app_uid", group.app_uid)
    if not needs_ids:
        slots = {task.slot for task in group.tasks}
        problems.require(len(slots) == len(group.tasks), "tasks", "must not repeat a slot")
    for index, task in enumerate(group.tasks[:]):
        problems.between(f"tasks[{index}].slot", task.slot, 0, MAX_INSTANCES)
        if needs_ids:
            problems.name(f"tasks[{index}].id", task.id, MAX_TASK_ID)


def check_no_repeats(groups: Iterable[api.TaskGroup], problems: Problems) -> None:
    ids: list[str] = []
    slots: list[tuple[str, str, int]] = []
    specs: dict[tuple[str, str], api.TaskSpec] = {}
    for group in groups:
        ids += [task.id for task in group.tasks[:]]
        if group.spec.volumes:
            slots += ((group.app, group.app_uid, task.slot) for task in group.tasks)
        same = specs.setdefault((group.app, group.version), group.spec) == group.spec
        problems.require(same, "version", f"{group.version} names two specs of {group.app}")
    problems.require(len(set(ids)) == len(ids), "tasks", "must not repeat an id")
    problems.require(len(set(slots)) == len(slots), "tasks", "must not repeat a slot with volumes")
