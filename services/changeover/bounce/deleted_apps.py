"""Apps that were deleted and whose volumes are still kept, so that they can be brought back."""

from changeover.internal.v1.state_pb2 import AppState, DeletedApp
from changeover.runtime.environment import Environment
from changeover.runtime.errors import Code, ServiceError, refused
from changeover.specs.units import format_time, nanos, timestamp


class DeletedApps:
    """Keeps each for the grace period of its volumes."""

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._by_uid = env.store.load("deleted_app", DeletedApp)

    def keep(self, state: AppState) -> None:
        self._drop_expired()
        if state.app.spec.task.volumes:
            deleted = DeletedApp(state=state, delete_time=timestamp(self._env.clock()))
            self._by_uid[state.app.uid] = deleted
            self._env.store.put("deleted_app", state.app.uid, deleted)

    def drop(self, uid: str) -> None:
        self._by_uid.pop(uid, None)
        self._env.store.delete("deleted_app", uid)

    def find(self, name: str, uid: str) -> AppState:
        found = [each for each in self._named(name) if uid in ("", each.state.app.uid)]
        if not found:
            message = f"no data of a deleted app {name!r} is kept; apply its file to start it anew"
            raise ServiceError(Code.NOT_FOUND, message)
        if len(found) > 1:
            choices = ", ".join(
                f"{each.state.app.uid} (deleted at {format_time(nanos(each.delete_time))})"
                for each in found
            )
            raise refused("AMBIGUOUS", f"pick one by its uid, with --uid: {choices}")
        return found[0].state

    def warnings_for_new(self, name: str) -> list[str]:
        return [
            f"{name} starts empty. The data of the {name} that was deleted at "
            f"{format_time(nanos(each.delete_time))} is kept until {format_time(self._end(each))}: "
            f"to get it back, delete this one, then `changeover undelete {name} --uid "
            f"{each.state.app.uid}`"
            for each in self._named(name)
        ]

    def _named(self, name: str) -> list[DeletedApp]:
        self._drop_expired()
        return [each for each in self._by_uid.values() if each.state.app.spec.name == name]

    def _end(self, deleted: DeletedApp) -> int:
        return nanos(deleted.delete_time) + nanos(self._env.config.offers.reservation_grace)

    def _drop_expired(self) -> None:
        for uid, deleted in list(self._by_uid.items()):
            if self._end(deleted) <= self._env.clock():
                self.drop(uid)
