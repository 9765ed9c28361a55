"""The order in which to remove like tasks, so that those which remain are still spread out."""

from collections import Counter
from collections.abc import Iterable, Sequence

from changeover import api
from changeover.bounce.planning.snapshot import AppSnapshot
from changeover.specs.predicates import attribute_of


def most_crowded_first(
    app: AppSnapshot, candidates: Sequence[str], remaining: Iterable[str] = ()
) -> list[str]:
    """`remaining` stay whatever happens. Candidates that are equally crowded keep their order."""
    ordered, remaining = list(candidates), list(remaining)
    # Each sort breaks its ties by the one before, so the attribute that matters most comes last.
    for attribute in reversed(_spread_over(app.spec.task)):
        values = {task_id: _value(app, task_id, attribute) for task_id in (*ordered, *remaining)}
        counts, crowd = Counter(values.values()), {}
        for task_id in ordered:  # How many share its place, once those before it have gone.
            crowd[task_id] = counts[values[task_id]]
            counts[values[task_id]] -= 1
        ordered.sort(key=crowd.__getitem__, reverse=True)
    return ordered


def _spread_over(spec: api.TaskSpec) -> list[str]:
    """As placement has it: first what the constraints demand, then what it prefers."""
    grouped = [c.attribute for c in spec.constraints if c.operator == c.OPERATOR_GROUP_BY]
    preferred = ["hostname", "zone"] if spec.placement == spec.PLACEMENT_SPREAD else []
    return list(dict.fromkeys([*grouped, *preferred]))


def _value(app: AppSnapshot, task_id: str, attribute: str) -> str:
    host = app.hosts.get(app.tasks[task_id].host)
    return attribute_of(host, attribute) if host else ""
