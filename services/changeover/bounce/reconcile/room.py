"""Which apps lack room, whether some is about to come, and when to try them again."""

from collections.abc import Sequence

from changeover import api
from changeover.bounce.planning.planner import trial_group
from changeover.bounce.planning.snapshot import AppSnapshot
from changeover.bounce.reconcile.snapshots import Snapshots
from changeover.bounce.registry import AppRegistry
from changeover.runtime.environment import Environment
from changeover.runtime.mirror import Changes
from changeover.specs.units import MILLISECOND

_FEW = 20
_PAUSE_PER_APP = 5 * MILLISECOND


class Room:
    """Asks the offer service what would fit, and wakes the apps that wait for room."""

    def __init__(self, env: Environment, apps: AppRegistry, snapshots: Snapshots) -> None:
        self.lacking: dict[str, api.Blocker] = {}  # By app: why its tasks were not placed.
        self._env = env
        self._apps = apps
        self._snapshots = snapshots
        self._offers = env.peers.offers()
        self._woken_at = 0
        # Of the current pass.
        self._may_have_grown = False
        self._borrowed: dict[str, list[str]] | None = None
        apps.mirror.listeners.append(self._follow)

    def begin_pass(self) -> None:
        self._may_have_grown, self._borrowed = False, None

    def note(self, app: str, placement: api.Blocker | None) -> None:
        self.lacking.pop(app, None)
        if placement:
            self.lacking[app] = placement
            if self._may_have_grown:
                self._apps.to_plan.soon(app)

    async def preview(self, group: api.TaskGroup, ended: Sequence[str]) -> api.GroupPlacement:
        request = api.PreviewPlacementRequest(
            groups=[group], ended_task_ids=ended, min_revision=self._apps.mirror.revision
        )
        return (await self._offers.PreviewPlacement(request)).groups[0]

    async def is_coming(self, app: AppSnapshot, placement: api.Blocker) -> bool:
        """Whether a task would fit on new hosts, or once other apps give up their surplus."""
        cluster = self._apps.mirror.clusters.get(app.spec.cluster, api.Cluster())
        if cluster.features.autoscaled and all(v.kind != v.KIND_QUOTA for v in placement.vetoes):
            return True
        if self._borrowed is None:
            self._borrowed = self._surplus_by_app()
        others = [task for name, ids in self._borrowed.items() if name != app.name for task in ids]
        if not others:
            return False
        group = trial_group(app, app.survey.vacant_slots[:1] or [0])
        return bool((await self.preview(group, others)).placed)

    def _surplus_by_app(self) -> dict[str, list[str]]:
        """Tasks that apps will give up by themselves, so their room is only borrowed."""
        surplus = {}
        for name, state in self._apps.states.items():
            if not self._may_have_surplus(name):
                continue
            with self._env.containing_bugs(app=name):
                app = self._snapshots.of(state)
                survey = app.survey
                going = [*survey.draining, *survey.broken, *app.leaving, *app.staying]
                if extra := going[: max(survey.live - app.size, len(survey.draining))]:
                    surplus[name] = extra
        return surplus

    def _may_have_surplus(self, name: str) -> bool:
        app, status = self._apps.states[name].app, self._apps.statuses.get(name)
        if name in self.lacking and status and not (status.draining or app.deleting):
            return len(self._apps.mirror.table.task_ids(name)) > app.spec.instances
        return not self._apps.is_steady(name)

    def _follow(self, changes: Changes) -> None:
        has_ended = not all(task.is_live for task in changes.tasks)
        if changes.hosts or changes.offers or changes.admission or has_ended:
            self._may_have_grown = True
            self._wake_the_lacking()

    def _wake_the_lacking(self) -> None:
        """A few at once; a crowd after a pause, in which more news may come."""
        if len(self.lacking) <= _FEW:
            for name in self.lacking:
                self._apps.to_plan.soon(name)
        elif self._woken_at <= (now := self._env.clock()):
            self._woken_at = now + len(self.lacking) * _PAUSE_PER_APP
            for name in self.lacking:
                self._apps.to_plan.at(name, self._woken_at)
