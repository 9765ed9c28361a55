"""Starts tasks so that none is ever started twice: each id is stored before it is used."""

import itertools
from collections.abc import Iterator, Sequence

from changeover import api
from changeover.bounce.planning.snapshot import AppSnapshot
from changeover.bounce.planning.starts import Start
from changeover.internal.v1.state_pb2 import AppLaunches, Launch
from changeover.runtime.environment import Environment
from changeover.runtime.errors import Code, ServiceError
from changeover.runtime.mirror import ClusterMirror


class Launches:
    """The tasks that have an id and have not been seen placed, by app."""

    def __init__(self, env: Environment, mirror: ClusterMirror) -> None:
        self._env = env
        self._mirror = mirror
        self._offers = env.peers.offers()
        self._pending: dict[str, dict[Start, str]] = {  # Each start's task id.
            app: dict(zip(map(Start, stored.slots, stored.versions), stored.task_ids, strict=True))
            for app, stored in env.store.load("launches", AppLaunches).items()
        }
        self._gather_single_launches()
        # Apps with launches that may or may not have happened. Nothing else is done to such an app
        # until the same launches have been asked for again, and answered.
        self.in_doubt = set(self._pending)

    async def start(
        self, wanted: Sequence[tuple[AppSnapshot, Sequence[Start]]]
    ) -> dict[str, api.Blocker]:
        """Returns once the mirror shows the new tasks, with why others were not placed."""
        request = api.PlaceTasksRequest(min_revision=self._mirror.revision)
        for app, starts in wanted:
            if app.name in self.in_doubt:
                starts = [s for s in self._pending[app.name] if s.version in app.state.versions]
            groups: dict[str, api.TaskGroup] = {}
            for (slot, version), task_id in self._keep_only(app.name, starts).items():
                if version not in groups:
                    request.groups.append(app.group(version))
                    groups[version] = request.groups[-1]
                groups[version].tasks.add(id=task_id, slot=slot)
        if not request.groups:
            return {}

        await self._env.store.commit()
        names = [group.app for group in request.groups]
        self.in_doubt.update(names)
        try:
            response = await self._offers.PlaceTasks(request)
        except ServiceError as error:
            if error.code != Code.INVALID_ARGUMENT or len(set(names)) > 1:
                raise
            self.in_doubt.difference_update(names)  # Or no corrected version could follow it.
            message = f"the tasks of {names[0]} were refused: {error.message}"
            return {names[0]: api.Blocker(kind=api.Blocker.KIND_ERROR, message=message, stuck=True)}
        await self._mirror.reach(response.revision)
        blockers = {}
        for name, placement in zip(names, response.groups, strict=True):
            self.in_doubt.discard(name)
            placed = {task.task_id for task in placement.placed[:]}
            pending = self._pending.get(name, {}).items()
            self._keep_only(name, [start for start, task_id in pending if task_id not in placed])
            if placement.unplaced_task_ids:
                blockers[name] = placement.blocker
        return blockers

    def _keep_only(self, app: str, starts: Sequence[Start]) -> dict[Start, str]:
        """A start that found no room keeps its id, so that a late copy of the call is harmless."""
        before, fresh = self._pending.get(app, {}), self._new_ids(app)
        after = {start: before.get(start) or next(fresh) for start in starts}
        if after != before:
            self._put(app, after)
        if not after:
            self.in_doubt.discard(app)
        return after

    def _new_ids(self, app: str) -> Iterator[str]:
        """In a row. Tasks that start together change together, and so share the store's pages."""
        for number in itertools.count(int(self._env.new_id(), 16)):
            yield f"{app}.{number % 2**48:012x}"

    def _put(self, app: str, launches: dict[Start, str]) -> None:
        if not launches:
            del self._pending[app]
            self._env.store.delete("launches", app)
            return
        self._pending[app] = launches
        slots, versions = zip(*launches, strict=True)
        stored = AppLaunches(task_ids=list(launches.values()), slots=slots, versions=versions)
        self._env.store.put("launches", app, stored)

    def _gather_single_launches(self) -> None:
        """The first release had a record for each task."""
        found: dict[str, dict[Start, str]] = {}
        for launch in self._env.store.load("launch", Launch).values():
            found.setdefault(launch.app, {})[Start(launch.slot, launch.version)] = launch.task_id
            self._env.store.delete("launch", launch.task_id)
        for app, launches in found.items():
            self._put(app, launches)
