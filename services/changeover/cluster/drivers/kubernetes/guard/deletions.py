"""Counts a pod as deleted from the moment that the webhook allows it, ahead of the watch.

A controller deletes in bursts. Each deletion would otherwise be judged, by the webhook and by the
gate, as if those before it had not happened.
"""

from collections.abc import Callable
from dataclasses import replace

from changeover.cluster.drivers.kubernetes.guard.pods import Pod
from changeover.cluster.drivers.kubernetes.informer import Key
from changeover.runtime.clock import Clock
from changeover.runtime.work_queue import WorkQueue
from changeover.specs.units import SECOND

_SHOWS_WITHIN = 5 * SECOND  # Or something after us has refused it.


class ExpectedDeletions:
    """Stands between the watch of pods and `put_pod`."""

    def __init__(self, clock: Clock, put_pod: Callable[[Key, Pod | None], None]) -> None:
        self._put_pod = put_pod
        self._as_watched: dict[Key, Pod] = {}
        self._overdue = WorkQueue(clock)

    def expect(self, pod: Pod) -> None:
        if not pod.is_deleted:
            key = (pod.namespace, pod.name)
            self._as_watched[key] = pod
            self._overdue.after("/".join(key), _SHOWS_WITHIN)
            self._put_pod(key, replace(pod, is_deleted=True))

    def see_pod(self, key: Key, pod: Pod | None) -> None:
        if expected := self._as_watched.pop(key, None):
            if pod and pod.uid == expected.uid and not pod.is_deleted:
                self._as_watched[key] = pod
                return
            self._overdue.cancel("/".join(key))
        self._put_pod(key, pod)

    async def run(self) -> None:
        while True:
            for path in await self._overdue.due():
                namespace, _, name = path.partition("/")
                if pod := self._as_watched.pop((namespace, name), None):
                    self._put_pod((namespace, name), pod)
