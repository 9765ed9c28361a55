"""What a canary step changes in an app's plan.

The step's canaries and enough of the stable version to make up the app's size all count as staying,
so drains, crashes and scaling are planned as ever. The stable tasks that the canaries would replace
are spared as far as max_surge allows, so that giving up costs no capacity.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from changeover.fastcore import Survey, TaskFacts


class Split(NamedTuple):
    """How a step divides an app between its two versions."""

    wanted: int  # Canaries.
    canaries: Sequence[str]  # Those that stay.
    available: int  # Of those.
    spares_wanted: int
    spares: Sequence[str]  # Stable tasks beyond the app's size.


class Terms(NamedTuple):
    """What a split is to achieve."""

    size: int
    canaries: int
    surge: int
    is_stateful: bool
    failed_slots: Collection[int]  # A canary that failed tries its own slot again.


def split(
    survey: Survey, tasks: Mapping[str, TaskFacts], terms: Terms, is_stable: Callable[[str], bool]
) -> tuple[Survey, Split]:
    """`survey` wants the new version everywhere. `is_stable` is for old tasks that could stay."""
    new = _best_first(survey.staying_happy, survey.staying_unhappy)
    if terms.is_stateful:  # Data that the new version has touched stays with it.
        canaries = [name for name in new if tasks[name].slot < terms.size]
    else:
        canaries = new[: terms.canaries]
    wanted = max(terms.canaries, len(canaries))
    old = list(filter(is_stable, _best_first(survey.leaving_happy, survey.leaving_unhappy)))
    old.sort(key=lambda name: tasks[name].slot in terms.failed_slots)

    holders: dict[int, str] = {}  # By slot.
    misnumbered = [name for name in canaries if not _take(holders, tasks[name], terms.size)]
    stable: list[str] = []
    for name in old:
        if len(stable) < terms.size - wanted and _take(holders, tasks[name], terms.size):
            stable.append(name)
    if not terms.is_stateful:  # After a scale-down, a task from a higher slot can move down.
        beyond = [name for name in old if tasks[name].slot >= terms.size]
        moving_down = beyond[: terms.size - wanted - len(stable)]
        stable += moving_down
        misnumbered += moving_down

    staying, spares_wanted = {*canaries, *stable}, min(wanted, terms.surge)
    spares = [name for name in old if name not in staying][:spares_wanted]
    regrouped = _regroup(survey, staying, spares)._replace(
        misnumbered=misnumbered, contested_slots=_contested(survey, holders, terms.size)
    )
    available = len(staying.intersection(survey.staying_happy))
    return regrouped, Split(wanted, canaries, available, spares_wanted, spares)


def _best_first(happy: Sequence[str], unhappy: Sequence[str]) -> list[str]:
    return [*reversed(happy), *reversed(unhappy)]


def _take(holders: dict[int, str], task: TaskFacts, size: int) -> bool:
    return task.slot < size and holders.setdefault(task.slot, task.id) == task.id


def _regroup(survey: Survey, staying: Collection[str], spares: Sequence[str]) -> Survey:
    last = set(spares)

    def leaving(task_ids: Sequence[str]) -> list[str]:
        return sorted((name for name in task_ids if name not in staying), key=last.__contains__)

    happy = [*survey.staying_happy, *survey.leaving_happy]
    unhappy = [*survey.staying_unhappy, *survey.leaving_unhappy]
    return survey._replace(
        staying_happy=[name for name in happy if name in staying],
        staying_unhappy=[name for name in unhappy if name in staying],
        leaving_happy=leaving(happy),
        leaving_unhappy=leaving(unhappy),
    )


def _contested(survey: Survey, holders: Collection[int], size: int) -> list[int]:
    vacant = set(survey.vacant_slots)
    slots = dict.fromkeys((*survey.contested_slots, *range(size)))
    return [slot for slot in slots if slot not in holders and slot not in vacant]
