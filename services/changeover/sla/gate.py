"""Grants permits. Checking and spending happen together, with no await between them."""

from collections.abc import Sequence

from changeover import api
from changeover.runtime.environment import Environment
from changeover.runtime.mirror import Changes, ClusterMirror
from changeover.runtime.work_queue import WorkQueue
from changeover.sla.assessment import Assessment, Removal
from changeover.sla.brake import Brake
from changeover.sla.budgets import BudgetIndex
from changeover.sla.counters import AppCounter
from changeover.sla.ledger import Ledger
from changeover.specs.clusters import takes_surveys
from changeover.specs.text import counted, listed, word
from changeover.specs.units import MILLISECOND, set_time

_SURVEY_LASTS = 100 * MILLISECOND  # So that a grant and its withdrawal share one.


class Gate:
    """Grants and drops permits, and wakes the loops whose work that changes."""

    def __init__(self, env: Environment, ledger: Ledger, mirror: ClusterMirror) -> None:
        self.ledger = ledger
        self.mirror = mirror
        self.brake = Brake(env, mirror)
        self.apps_to_review = WorkQueue(env.clock)  # Their waiting kills may pass now.
        self.budgets_to_review = WorkQueue(env.clock)  # So may those that they hold up.
        self.permits_to_advance = WorkQueue(env.clock)
        self._env = env
        self._budgets = BudgetIndex(ledger, mirror.table)
        self._cluster = env.peers.cluster()
        self._surveyed_at = 0
        self._health_kills: dict[str, list[int]] = {}
        self._granted = AppCounter(
            env, ledger, "changeover_sla_permits_granted", "Permits granted."
        )
        mirror.listeners.append(self._follow)

    def assess(self, after: int = 0, calendar_time: int = 0) -> Assessment:
        config, now = self._env.config.sla, self._env.clock()
        parts = self.ledger, self.mirror, self.brake, self._budgets, config, self._health_kills
        return Assessment(*parts, now, after, calendar_time or now)

    async def survey_hosts(self) -> None:
        """Some engines go on calling a dead host's tasks healthy until they are asked."""
        is_fresh = self._env.clock() < self._surveyed_at + _SURVEY_LASTS
        if not is_fresh and any(map(takes_surveys, self.mirror.clusters.values())):
            response = await self._cluster.SurveyHosts(api.SurveyHostsRequest())
            await self.mirror.reach(response.revision)
            self._surveyed_at = self._env.clock()

    def grant(self, assessment: Assessment, removal: Removal) -> None:
        permit, app = removal.permit, removal.app
        task_id, name = permit.task_id, permit.app
        assessment.spend(removal)
        if app:
            self.ledger.set_open_zone(name, app.open_zone, app.spent_in_zone)
            if removal.candidate.failing:
                self._health_kills[name] = list(app.health_kills_until)
        permit.state = api.Permit.STATE_GRANTED
        permit.sequence = self.ledger.next_sequence()
        set_time(permit.grant_time, assessment.now)
        permit.ClearField("blocker")
        self.ledger.put_permit(permit)
        self.mirror.refresh(task_id)
        self._budgets.app_changed(name)
        self.permits_to_advance.soon(task_id)
        self._granted.add(name)

    def drop(self, permit: api.Permit) -> None:
        self._forget(permit)
        self.review_around(permit.app)

    def _forget(self, permit: api.Permit) -> None:
        self.ledger.drop_permit(permit)
        self.mirror.refresh(task_id := permit.task_id)
        self.permits_to_advance.cancel(task_id)

    def review_around(self, app: str) -> None:
        """Something that the app's removals, or those of apps that share its budgets, depend on."""
        self._budgets.app_changed(app)
        self.apps_to_review.soon(app)
        for budget in self.ledger.budgets_of(app):
            self.budgets_to_review.soon(budget.name)

    def record_changed(self, app: str) -> None:
        self.review_around(app)
        for permit in self.ledger.granted(app):
            self.permits_to_advance.soon(permit.task_id)  # It may have less to wait for.

    def review_everything(self) -> None:
        self._budgets.start_afresh()
        for app in self.ledger.apps_with_permits():
            self.apps_to_review.soon(app)
        for task_id in self.ledger.permits:
            self.permits_to_advance.soon(task_id)

    def announce(
        self, kind: str, what: str, permits: Sequence[api.Permit], actor: str = ""
    ) -> None:
        """One event for each app and cause among the permits, or for each that is forced."""
        alike: dict[tuple[str, int, str, tuple[str, str]], list[api.Permit]] = {}
        for each in permits:
            force = (each.force.actor, each.force.reason) if each.HasField("force") else ("", "")
            alike.setdefault((each.app, each.cause, each.holder, force), []).append(each)
        for (app, cause, holder, (forcer, reason)), group in alike.items():
            ids = [permit.task_id for permit in group]
            subject = f"{counted(len(ids), 'task')} ({listed(ids, 3)})"
            is_forced = bool(reason) and kind == "sla.passed"
            outcome = f"forced out by {forcer}: {reason}" if is_forced else what
            hosts = {permit.host for permit in group}
            self._env.events.record(
                "sla.forced" if is_forced else kind,
                f"{word(api.Cause, cause) if cause else 'removal'} of {subject}: {outcome}",
                app=app,
                host=hosts.pop() if len(hosts) == 1 else "",
                task_ids=ids,
                actor=actor or forcer or holder,
            )

    def _follow(self, changes: Changes) -> None:
        permits, apps = self.ledger.permits, dict.fromkeys(changes.apps)
        touched = permits if changes.connection else [task.id for task in changes.tasks]
        for task_id in list(filter(permits.__contains__, dict.fromkeys(touched))):
            task = self.mirror.live_task(task_id)
            if task is None or task.is_written_off:
                apps[permits[task_id].app] = None
                self._forget(permits[task_id])
            elif task.is_drained:
                self.permits_to_advance.soon(task_id)
        for app in apps:
            self.review_around(app)
        if changes.connection:
            self.review_everything()
