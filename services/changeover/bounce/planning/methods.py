"""The five bounce methods, as arithmetic on counts."""

from typing import NamedTuple

from changeover import api

Settings = api.BounceSettings


class Old(NamedTuple):
    """Tasks that are to go, in the order in which they are worth keeping."""

    happy: int = 0
    at_risk: int = 0
    unhappy: int = 0


def all_but(keep: int, old: Old) -> Old:
    drained = []
    for count in old:
        kept = min(count, max(keep, 0))
        drained.append(count - kept)
        keep -= kept
    return Old(*drained)


def to_drain(method: int, instances: int, needed: int, happy_new: int, old: Old) -> Old:
    """`needed` is how many tasks, old or new, a crossover keeps."""
    if method == Settings.METHOD_UPTHENDOWN:
        return old if happy_new >= instances else Old()
    if method in (Settings.METHOD_BRUTAL, Settings.METHOD_DOWNTHENUP, Settings.METHOD_DOWN):
        return old
    return all_but(needed - happy_new, old)


def may_start(method: int, old_tasks: int) -> bool:
    """Whether a version that has no task yet may get its first."""
    if method == Settings.METHOD_DOWNTHENUP:
        return old_tasks == 0
    return method != Settings.METHOD_DOWN
