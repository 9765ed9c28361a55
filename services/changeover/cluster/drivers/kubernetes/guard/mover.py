"""Takes each pod one call nearer to what is wanted of it: held, released, nudged or removed."""

from collections.abc import Callable, Mapping
from http import HTTPStatus

from changeover.cluster.drivers.kubernetes.api_client import NO_ANSWER, ApiError
from changeover.cluster.drivers.kubernetes.guard.events import Events
from changeover.cluster.drivers.kubernetes.guard.inventory import Inventory
from changeover.cluster.drivers.kubernetes.guard.pods import Pod, Setback
from changeover.cluster.drivers.kubernetes.guard.tasks import GuardedPod
from changeover.cluster.drivers.kubernetes.guard.writer import GuardWriter
from changeover.cluster.drivers.kubernetes.informer import Key
from changeover.cluster.drivers.kubernetes.workers import Workers
from changeover.runtime.environment import Environment
from changeover.specs.pods import Json
from changeover.specs.units import MILLISECOND, SECOND

_AT_ONCE = 6  # More would lengthen each turn of the event loop, which the webhook shares.
# A budget's status trails its pods by a moment, so the first refusal is seldom the last word.
_FIRST_RETRY, _LONGEST_RETRY = 100 * MILLISECOND, 2 * SECOND
_REFUSALS_WORTH_AN_EVENT = 5
_NUDGE_DELAY = 250 * MILLISECOND  # Paces a controller that retries before our view has caught up.


class Mover:
    """A pod that is not among `tasks` is not guarded, so it is given back if it is held."""

    def __init__(
        self,
        env: Environment,
        writer: GuardWriter,
        events: Events,
        inventory: Inventory,
        tasks: Mapping[Key, GuardedPod],
        on_change: Callable[[GuardedPod], None],
    ) -> None:
        self.workers = Workers(env, _AT_ONCE, self._step)
        self._clock = env.clock
        self._writer = writer
        self._events = events
        self._inventory = inventory
        self._tasks = tasks
        self._on_change = on_change
        self._holds: dict[Key, str] = {}  # Each one's pod.
        self._holds_by_pod: dict[Key, set[str]] = {}
        self._to_nudge: set[Key] = set()
        self._put_off: set[Key] = set()  # Until there is a connection.
        self._is_connected = False

    def review(self, pod: Key) -> None:
        self.workers.queue.soon("/".join(pod))

    def nudge(self, pod: Key) -> None:
        self._to_nudge.add(pod)
        self.workers.queue.after("/".join(pod), _NUDGE_DELAY)

    def set_connected(self, is_connected: bool) -> None:
        self._is_connected = is_connected
        if is_connected:
            for pod in sorted({*self._holds_by_pod, *self._to_nudge, *self._put_off}):
                self.review(pod)
            self._put_off.clear()

    def see_pod(self, key: Key, pod: Pod | None) -> None:
        is_killed = key in self._tasks and self._tasks[key].is_killed
        if is_killed or key in self._holds_by_pod or (pod and pod.safe_to_evict_is_ours):
            self.review(key)

    def see_hold(self, key: Key, found: Json | None) -> None:
        namespace, name = key
        if key in self._holds:
            pod = (namespace, self._holds.pop(key))
            self._holds_by_pod[pod].remove(name)
            if not self._holds_by_pod[pod]:
                del self._holds_by_pod[pod]
        if found:
            self._holds[key] = found.get("spec", {}).get("pod", "")
            self._holds_by_pod.setdefault((namespace, self._holds[key]), set()).add(name)
            self.review((namespace, self._holds[key]))

    async def _step(self, path: str) -> None:
        namespace, _, name = path.partition("/")
        key = (namespace, name)
        if not self._is_connected:
            self._put_off.add(key)
            return
        pod, task = self._inventory.pods.get(key), self._tasks.get(key)
        if pod is None or pod.is_deleted:
            self._to_nudge.discard(key)
            if pod is None:
                await self._sweep_holds(key)
            return
        if task and task.pod.uid != pod.uid:
            task = None
        if task and task.is_killed:
            await self._remove(task)
        wants_hold = task.wants_hold if task else False
        if pod.is_held and wants_hold is False:
            if pod.replica_set_uid:  # With its ReplicaSet gone, the pod goes with the Hold.
                await self._writer.release(pod)
            await self._sweep_holds(key)
        elif task and not pod.is_held and wants_hold:
            await self._hold(task, pod)
        elif not pod.is_held:
            await self._sweep_holds(key)
            if pod.safe_to_evict_is_ours:
                await self._writer.unmark(pod)
        if key in self._to_nudge:
            await self._writer.nudge(pod, self._clock())
            self._to_nudge.discard(key)

    async def _hold(self, task: GuardedPod, pod: Pod) -> None:
        if task.is_killed:
            return
        try:
            await self._writer.hold(pod, task.owner.workload)
        except ApiError as error:
            if error.is_refusal and not task.hold_refusal:
                task.hold_refusal = Setback(self._clock(), f"{pod.name} cannot be held ({error})")
                self._events.warning(task.owner.workload, "HoldFailed", task.hold_refusal.message)
                self._on_change(task)
            raise
        task.hold_refusal = None

    async def _remove(self, task: GuardedPod) -> None:
        if task.removal_is_sent:
            return
        pod, is_rollout = task.pod, task.deletion_asked_at is not None
        try:
            # A budget has no say in a rollout. For anything else it has the last word.
            await (self._writer.delete(pod) if is_rollout else self._writer.evict(pod))
        except ApiError as error:
            if error.code == NO_ANSWER:
                raise
            if error.code != HTTPStatus.NOT_FOUND:
                self._try_again(task, str(error))
                return
        task.removal_is_sent, task.refusal = True, ""
        reason = "Deleted" if is_rollout else "Evicted"
        message = f"{reason} pod {pod.name} on {pod.node}, as its SLA allows"
        self._events.normal(task.owner.workload, reason, message)

    def _try_again(self, task: GuardedPod, why: str) -> None:
        wait = min(_FIRST_RETRY * 2 ** min(task.eviction_refusals, 10), _LONGEST_RETRY)
        self.workers.queue.after("/".join(task.key), wait)
        task.eviction_refusals += 1
        if task.eviction_refusals == _REFUSALS_WORTH_AN_EVENT:
            self._events.warning(task.owner.workload, "EvictionRefused", f"{task.pod.name}: {why}")
        if task.refusal != why:
            task.refusal = why
            self._on_change(task)

    async def _sweep_holds(self, pod: Key) -> None:
        """Those that it no longer needs, or that a crash kept from ever holding it."""
        for name in sorted(self._holds_by_pod.get(pod, ())):
            await self._writer.delete_hold(pod[0], name)
