"""Leaves out of a translated app what its cluster cannot run and its owner never wrote for it.

A Marathon file cannot be told to use one check only, so to refuse it would leave no way to deploy
it on an engine that runs one. Our own format is never trimmed: it is refused.
"""

from collections.abc import Iterator

from changeover import api
from changeover.appfiles.native import Entry
from changeover.specs.checks import checks_by_field
from changeover.specs.clusters import misfits


def fit(entry: Entry, task: api.TaskSpec, cluster: api.Cluster) -> Iterator[str]:
    """Change the entry's task in place, and yield a warning for each thing left out."""
    refused = {misfit.field for misfit in misfits(task, cluster)}

    def is_dropped(field: str) -> bool:
        return field in refused and field.rpartition(".")[2] in entry.optional

    def warning(field: str, outcome: str) -> str:
        where = entry.binding.where(f"task.{field}")
        return f"{where}: {where.key}: cluster {cluster.name} cannot honour it, so {outcome}"

    if is_dropped("readiness_checks"):
        yield warning("readiness_checks", "it is ignored")
        task.ClearField("readiness_checks")
    for field, check in checks_by_field(task).items():
        if is_dropped(f"{field}.statuses"):
            yield warning(f"{field}.statuses", "200 to 399 pass")
            check.ClearField("statuses")
    if is_dropped("health_checks"):
        yield warning("health_checks", "only the first is used")
        task.health_check.CopyFrom(task.health_checks[0])
        task.ClearField("health_checks")
    if is_dropped("fetch"):
        yield warning("fetch", "it is ignored")
        task.ClearField("fetch")
