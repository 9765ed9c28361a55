"""The checker's rules on canaries and one-off tasks. They too take only the product's messages."""

import math
from collections import Counter, defaultdict

from changeover.internal.v1.state_pb2 import AppState, OneOffState
from changeover.v1.one_off_service_pb2 import OneOff

_ROUNDING = 0.01


def canaries_at(step, size):
    return min(step.count or math.ceil(step.percentage * size / 100), size)


class CanarySteps:
    """A new version gets no further than its step, and a step ends only when that is earned."""

    def __init__(self, checker):
        self._checker = checker
        self._apps = {}  # By name, as last stored.
        self._allowed = defaultdict(int)  # By app and build: the most tasks that it has been given.
        self._promotions = Counter()  # By app: those that were asked for, and have not shown.
        self._passed_at = {}  # By app, version and step: when the judge last said so.
        self._moving = set()  # Tasks that have had cause to be replaced.

    def promotion_asked(self, app):
        self._promotions[app] += 1

    def judge_passed(self, app, version, step, at):
        """`at` is in nanoseconds, as the stored times are."""
        self._passed_at[app, version, step] = at

    def may_move(self, task_ids):
        self._moving.update(task_ids)

    def launched(self, task, build):
        if not (task.app in self._apps and self._apps[task.app].spec.canary.steps):
            return
        # A task with data cannot move to a lower slot, so one beyond the size is on its way out.
        is_stateful = self._checker.terms[task.app].stateful
        slots = self._apps[task.app].spec.instances if is_stateful else math.inf
        staying = [
            life.id
            for life in self._checker.live(task.app)
            if life.version == task.version and life.id not in self._moving
            if life.granted_at == math.inf and life.slot < slots
            if not life.is_broken and life.broken_until == -math.inf
        ]
        allowed = self._allowed[task.app, build]
        details = f"{staying} run build {build}, which may have {allowed}"
        self._checker.require(len(staying) <= allowed, "more canaries than the step", details)

    def app_stored(self, name, body):
        state = AppState.FromString(body or b"")
        app, before = state.app, self._apps.get(name)
        self._apps[name] = app
        if not app.spec.canary.steps:
            return
        self.may_move(state.replacements)
        rollout, key = app.rollout, (name, app.spec.task.env["BUILD"])
        if rollout.HasField("canary") and not (rollout.canary.passed or rollout.rollback_version):
            step = app.spec.canary.steps[rollout.canary.step - 1]
            self._allowed[key] = max(self._allowed[key], canaries_at(step, app.spec.instances))
        else:
            is_untried = app.stable_version and key not in self._allowed
            self._checker.require(
                rollout.canary.passed or not is_untried, "skipped its canary steps", key
            )
            self._allowed[key] = math.inf
        if before and (before.uid, before.rollout.number) == (app.uid, rollout.number):
            self._check_promotion(before, rollout.canary)

    def _check_promotion(self, before, progress):
        earlier, name = before.rollout.canary, before.spec.name
        if (earlier.step, earlier.passed) == (progress.step, progress.passed) or not earlier.step:
            return
        self._checker.note(f"{name} leaves canary step {earlier.step}")
        step = before.spec.canary.steps[earlier.step - 1]
        ends_at = earlier.hold_start_time.ToNanoseconds() + step.hold.ToNanoseconds()
        passed_at = self._passed_at.get((name, before.version, earlier.step), -math.inf)
        if step.manual or passed_at < ends_at:
            details = f"{name} {before.version} from step {earlier.step}"
            self._checker.require(self._promotions[name] > 0, "promoted unearned", details)
            self._promotions[name] -= 1


class OneOffs:
    """Each runs at most once, is left to finish, and has its true result stored."""

    def __init__(self, checker, clock, beginning):
        self._checker, self._clock, self._beginning = checker, clock, beginning
        self._by_task = {}  # As last stored.
        self._launched = {}  # The task's id, by the one-off's.
        self._builds = {}  # By task.
        self._statuses = {}  # By task: what it really exited with.
        self._stopped = set()  # Tasks.
        self._needs_preparing = set()  # Apps.
        self._prepared = set()  # Apps and builds, whose command really succeeded.
        self._known_prepared = set()  # Apps' uids and builds, whose success has been stored.
        self._deleted = set()  # Apps' uids.
        self._uids = {}  # By app.

    def app_stored(self, name, body):
        app = AppState.FromString(body or b"").app
        if name in self._uids and self._uids[name] != app.uid:
            self._deleted.add(self._uids[name])
        self._uids[name] = app.uid
        if app.deleting:
            self._deleted.add(app.uid)
        if app.spec.HasField("before_rollout"):
            self._needs_preparing.add(name)

    def stored(self, body):
        if body is None:
            return
        state = OneOffState.FromString(body)
        one_off, task_id = state.one_off, state.one_off.task_id
        before, self._by_task[task_id] = self._by_task.get(task_id), state
        if not one_off.HasField("end_time") or (before and before.one_off.HasField("end_time")):
            return
        self._checker.note(f"{task_id} {one_off.message}")
        true = self._statuses.get(task_id)
        told = one_off.exit_status if one_off.HasField("exit_status") else None
        was_cut_short = told is None and (task_id in self._stopped or self._is_unwanted(state))
        has_succeeded = one_off.state == OneOff.STATE_SUCCEEDED
        is_true = (told == true or was_cut_short) and has_succeeded == (told == 0)
        self._checker.require(is_true, "a result was lost", f"{task_id}: {told}, not {true}")
        if has_succeeded and one_off.before_rollout:
            self._known_prepared.add((state.app_uid, self._builds.get(task_id)))

    def launched(self, task, build):
        require = self._checker.require
        if task.app in self._needs_preparing:
            require((task.app, build) in self._prepared, "started unprepared", task.id)
        if task.owner != "one-off":
            return
        require(task.id in self._by_task, "launched before it was stored", task.id)
        if state := self._by_task.get(task.id):
            self._builds[task.id] = build
            first = self._launched.setdefault(state.one_off.id, task.id)
            require(first == task.id, "run twice", f"as {first} and {task.id}")
            is_repeat = (state.app_uid, build) in self._known_prepared
            require(not (is_repeat and state.one_off.before_rollout), "run twice", f"for {build}")

    def exited(self, task_id, status):
        self._statuses[task_id] = status
        state = self._by_task.get(task_id)
        if state and state.one_off.before_rollout and status == 0:
            self._prepared.add((state.one_off.app, self._builds[task_id]))

    def may_force(self, task_id):
        self._stopped.add(task_id)
        state = self._by_task.get(task_id)
        return state is not None and self._is_unwanted(state)

    def under_way(self):
        latest = {state.one_off.id: state.one_off for state in self._by_task.values()}
        return [name for name, one_off in latest.items() if not one_off.HasField("end_time")]

    def _is_unwanted(self, state):
        one_off = state.one_off
        deadline = (one_off.create_time.ToNanoseconds() + one_off.timeout.ToNanoseconds()) / 1e9
        has_timed_out = self._clock() >= deadline - self._beginning - _ROUNDING
        return has_timed_out or bool(one_off.stop_reason) or state.app_uid in self._deleted
