"""Counts each slot's failures in a row, and says how long its next task must wait."""

from collections.abc import Container, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from changeover import api
from changeover.fastcore import TaskFacts
from changeover.internal.v1.state_pb2 import AppState, FailureStreak
from changeover.specs.units import MINUTE, SECOND, nanos, set_time

# A task that served for this long, beyond min_uptime, was not failing in a loop.
_GOOD_RUN = MINUTE
_FREE_LOST_OFFERS = 3
_REMEMBERED_HOSTS = 5
# A crash loop is this many failures in one slot, with no run between them longer than the window.
_CRASHES_IN_A_LOOP = 3
_CRASH_WINDOW = 10 * MINUTE


class Streak(NamedTuple):
    """One slot's FailureStreak, with what is asked of every slot read out once."""

    retry_at: int
    failures: int
    crashes: int
    calm_at: int
    whole: FailureStreak


class Streaks:
    """An index of the streaks in an app's state. Thousands of its slots may have one."""

    def __init__(self, state: AppState) -> None:
        self.state = state
        self._by_version: dict[str, dict[int, Streak]] = {}
        for key, whole in sorted(state.failures.items()):
            version, _, slot = key.rpartition("/")
            self.note(version, int(slot), whole)

    def note(self, version: str, slot: int, whole: FailureStreak) -> None:
        streak = Streak(
            nanos(whole.retry_time), whole.count, whole.crashes, nanos(whole.calm_time), whole
        )
        self._by_version.setdefault(version, {})[slot] = streak

    def is_current(self, state: AppState) -> bool:
        """Apart from `count_failures`, the only change that streaks meet is being cleared."""
        indexed = sum(map(len, self._by_version.values()))
        return state is self.state and indexed == len(state.failures)

    def __bool__(self) -> bool:
        return bool(self._by_version)

    def of(self, version: str) -> Mapping[int, Streak]:
        """By slot."""
        return self._by_version.get(version, {})

    def failed_slots(self, version: str) -> set[int]:
        return {slot for slot, streak in self.of(version).items() if streak.failures}

    def worst(self, version: str) -> FailureStreak:
        streaks = self.of(version).values()
        return max(streaks, key=attrgetter("failures")).whole if streaks else FailureStreak()

    def crash_loops(self, versions: Sequence[str], size: int, now: int) -> list[Streak]:
        """One for each slot that keeps failing. It ends with a run twice as long as the last."""
        by_slot = {
            slot: streak
            for version in versions
            for slot, streak in self.of(version).items()
            if slot < size and streak.crashes >= _CRASHES_IN_A_LOOP and streak.calm_at > now
        }
        return list(by_slot.values())

    def unlucky_hosts(self, now: int) -> set[str]:
        """Where tasks have lately failed early. Being emptiest, spreading would favour them."""
        return {
            host
            for streaks in self._by_version.values()
            for streak in streaks.values()
            if now - streak.retry_at < 10 * _GOOD_RUN
            for host in streak.whole.hosts[:]
        }


def count_failures(
    streaks: Streaks, tasks: Sequence[TaskFacts], on_record: Container[str], now: int
) -> list[TaskFacts]:
    """Returns those of the tasks that have failed, and had not been counted yet."""
    state = streaks.state
    failed = [task for task in tasks if not task.is_withdrawn and _has_failed(state, task)]
    if not failed:
        return []
    counted = dict.fromkeys(state.failed_task_ids[:])
    if failed := [task for task in failed if task.id not in counted]:
        kept = [task_id for task_id in counted if task_id in on_record]
        if len(kept) < len(counted):
            state.failed_task_ids[:] = kept
        state.failed_task_ids.extend(task.id for task in failed)
    for task in failed:
        streaks.note(task.version, task.slot, _count_failure(state, task, now))
    return failed


def _has_failed(state: AppState, task: TaskFacts) -> bool:
    if task.end_reason in (api.Task.END_REASON_EXITED, api.Task.END_REASON_OFFER_LOST):
        return task.ended_at >= nanos(state.app.rollout.start_time)
    return task.health == api.Task.HEALTH_FAILING


def _count_failure(state: AppState, task: TaskFacts, now: int) -> FailureStreak:
    spec = state.app.spec
    failed_at = task.ended_at or now
    served = failed_at - (task.first_healthy_at or failed_at)
    streak = state.failures[f"{task.version}/{task.slot}"]
    ran_for = max(now - nanos(streak.retry_time), 0)
    if task.end_reason == api.Task.END_REASON_OFFER_LOST:
        # No failure, but an engine that turns every launch away must not be asked in a tight loop.
        is_fresh = ran_for > _GOOD_RUN
        streak.lost_offers = 1 if is_fresh else streak.lost_offers + 1
        delay = float(min(max(streak.lost_offers - _FREE_LOST_OFFERS, 0), 10) * SECOND)
    elif served > _GOOD_RUN + nanos(spec.sla.min_uptime):
        streak.count, delay = 1, 0.0
        del streak.hosts[:]
    else:
        streak.hosts[:] = [*streak.hosts[:], task.host][-_REMEMBERED_HOSTS:]
        streak.count += 1
        delay = nanos(spec.backoff.initial) * spec.backoff.factor ** min(streak.count - 1, 100)
    retry_at = now + int(min(delay, nanos(spec.backoff.max)))
    set_time(streak.retry_time, retry_at)
    if task.end_reason != api.Task.END_REASON_OFFER_LOST:
        streak.crashes = streak.crashes + 1 if ran_for <= _CRASH_WINDOW else 1
        proof = min(max(2 * ran_for, _GOOD_RUN), _CRASH_WINDOW)
        set_time(streak.calm_time, retry_at + proof)
    streak.message = task.record().message
    return streak
