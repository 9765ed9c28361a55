"""A reservation's volumes, as PersistentVolumeClaims, and the nodes that can mount them."""

from collections.abc import Callable
from http import HTTPStatus

from google.protobuf.struct_pb2 import Struct

from changeover import api
from changeover.cluster.drivers.kubernetes import names
from changeover.cluster.drivers.kubernetes.api_client import ApiClient, ApiError
from changeover.cluster.drivers.kubernetes.manifests import claim_for
from changeover.cluster.drivers.kubernetes.workers import Workers
from changeover.internal.v1.kubernetes_pb2 import KubernetesConfig
from changeover.internal.v1.state_pb2 import HostReservation
from changeover.runtime.environment import Environment
from changeover.specs.affinities import all_of
from changeover.specs.pods import Json, plain
from changeover.specs.units import MINUTE, SECOND

_CLAIMS = "persistentvolumeclaims"
_AT_ONCE = 4
_UNTIL_BOUND = 5 * SECOND
_UNTIL_ALLOWED = 5 * MINUTE


class Volumes:
    """Makes each claim just before its first pod, and finds out whether it can leave that node."""

    def __init__(
        self,
        env: Environment,
        server: ApiClient,
        cluster: str,
        config: KubernetesConfig,
        on_change: Callable[[str], None],
    ) -> None:
        """`on_change` is told of each node whose volumes have changed."""
        self.workers = Workers(env, _AT_ONCE, self._find_affinity)
        self._log = env.log
        self._store = env.store
        self._server = server
        self._config = config
        self._on_change = on_change
        self._kind = f"kubernetes-claims/{cluster}"
        self._affinity_kind = f"kubernetes-affinities/{cluster}"
        # These are by reservation. The first tells a claim that is lost from one never made.
        self._made = env.store.load(self._kind, HostReservation)
        self._affinities = env.store.load(self._affinity_kind, Struct)  # Of those that can move.
        self._to_look_up: dict[str, list[str]] = {}  # Their claims' names.
        self._on_node: dict[str, set[str]] = {}
        for reservation_id, made in self._made.items():
            self._on_node.setdefault(made.host, set()).add(reservation_id)

    def nodes(self) -> list[str]:
        return list(self._on_node)

    def are_on(self, node: str) -> bool:
        return node in self._on_node

    def affinities_on(self, node: str) -> dict[str, Struct]:
        here = sorted(self._on_node.get(node, ()))
        return {name: self._affinities[name] for name in here if name in self._affinities}

    def affinity_of(self, reservation_id: str) -> Json:
        return dict(plain(self._affinities.get(reservation_id, Struct())))

    def follow(self, assignment: api.Assignment) -> None:
        """A live task's volumes are where it is."""
        task, reservation_id = assignment.task, assignment.task.reservation_id
        if reservation_id not in self._made:
            return
        if self._made[reservation_id].host != task.host:
            self._put(reservation_id, task.host)
        if reservation_id not in self._affinities and reservation_id not in self._to_look_up:
            claims = [names.claim_name(reservation_id, v.path) for v in assignment.spec.volumes]
            if claims:
                self._to_look_up[reservation_id] = claims
                self.workers.queue.soon(reservation_id)

    async def prepare(self, assignment: api.Assignment) -> str:
        """Returns why the task must not start, or nothing."""
        task, volumes = assignment.task, assignment.spec.volumes
        for volume in volumes:
            name = names.claim_name(task.reservation_id, volume.path)
            if await self._server.find(self._path(name)):
                continue
            if task.reservation_id in self._made:
                return (
                    f"its PersistentVolumeClaim, {name}, is gone; restore it, or start empty with "
                    f"`changeover reservations release {task.app} {task.slot}`"
                )
            await self._server.call("POST", self._path(), claim_for(task, volume, self._config))
        if volumes and task.reservation_id not in self._made:
            self._put(task.reservation_id, task.host)
            await self._store.settle()
        self.follow(assignment)
        return ""

    async def affinity_of_template(self, assignment: api.Assignment) -> Json | None:
        """Where the claims in its pod template can be mounted. None until that is settled.

        It does the scheduler's part for a claim that is waiting for its first consumer. What is
        missing or forbidden is left for the kubelet to complain of.
        """
        affinities = []
        for volume in plain(assignment.spec.pod_template).get("spec", {}).get("volumes", ()):
            source = volume.get("persistentVolumeClaim")
            name = source.get("claimName") if isinstance(source, dict) else None
            if not names.is_object_name(name):
                continue
            try:
                claim = await self._server.call("GET", self._path(name))
                if bound := await self._volume_of(claim):
                    affinities.append(_affinity_in(bound))
                elif await self._select_node(claim, assignment.task.host) != assignment.task.host:
                    return None
            except ApiError as error:
                if not error.is_refusal:
                    raise
        return all_of(affinities)

    async def destroy(self, reservation: api.Reservation) -> api.DestroyOutcome:
        try:
            for volume in reservation.volumes:
                await self._server.delete(self._path(names.claim_name(reservation.id, volume.path)))
        except ApiError as error:
            return api.DestroyOutcome(reservation_id=reservation.id, refusal=str(error))
        self._to_look_up.pop(reservation.id, None)
        if self._affinities.pop(reservation.id, None) is not None:
            self._store.delete(self._affinity_kind, reservation.id)
        self._leave_node(reservation.id)
        self._store.delete(self._kind, reservation.id)
        return api.DestroyOutcome(reservation_id=reservation.id)

    async def _select_node(self, claim: Json, node: str) -> str:
        """Returns the node that is selected, which may be another task's."""
        metadata = claim["metadata"]
        if selected := metadata.get("annotations", {}).get(names.SELECTED_NODE):
            return str(selected)
        annotations = {names.SELECTED_NODE: node}
        patch = {"resourceVersion": metadata["resourceVersion"], "annotations": annotations}
        await self._server.call("PATCH", self._path(metadata["name"]), {"metadata": patch})
        return node

    async def _find_affinity(self, reservation_id: str) -> None:
        volumes = []
        try:
            for name in self._to_look_up.get(reservation_id, ()):
                claim = await self._server.find(self._path(name))
                volumes.append(await self._volume_of(claim) if claim else None)
        except ApiError as error:
            if error.code != HTTPStatus.FORBIDDEN:
                raise
            self._log.warning("a volume stays with its node", id=reservation_id, reason=str(error))
            self.workers.queue.after(reservation_id, _UNTIL_ALLOWED)
            return
        bound = [volume for volume in volumes if volume]
        if reservation_id not in self._to_look_up:
            return
        if len(bound) < len(volumes):
            self.workers.queue.after(reservation_id, _UNTIL_BOUND)
        elif not any(map(_is_local, bound)):
            del self._to_look_up[reservation_id]
            affinity = self._affinities[reservation_id] = Struct()
            affinity.update(all_of([_affinity_in(volume) for volume in bound]))
            self._store.put(self._affinity_kind, reservation_id, affinity)
            self._on_change(self._made[reservation_id].host)

    async def _volume_of(self, claim: Json) -> Json | None:
        name = claim["spec"].get("volumeName")
        return await self._server.find(f"/api/v1/persistentvolumes/{name}") if name else None

    def _put(self, reservation_id: str, node: str) -> None:
        self._leave_node(reservation_id)
        self._made[reservation_id] = HostReservation(host=node)
        self._on_node.setdefault(node, set()).add(reservation_id)
        self._store.put(self._kind, reservation_id, self._made[reservation_id])
        self._on_change(node)

    def _leave_node(self, reservation_id: str) -> None:
        if made := self._made.pop(reservation_id, None):
            self._on_node[made.host].discard(reservation_id)
            if not self._on_node[made.host]:
                del self._on_node[made.host]
            self._on_change(made.host)

    def _path(self, *name: str) -> str:
        return names.path_of(self._config.namespace, _CLAIMS, *name)


def _affinity_in(volume: Json) -> Json:
    return dict(volume["spec"].get("nodeAffinity", {}).get("required", {}))


def _is_local(volume: Json) -> bool:
    """On another node, a host path that claims no affinity would hold other data, or none."""
    terms = _affinity_in(volume).get("nodeSelectorTerms", ())
    keys = {each["key"] for term in terms for part in term.values() for each in part}
    names_its_node = bool(keys & {names.HOSTNAME_LABEL, "metadata.name"})
    return names_its_node or ("hostPath" in volume["spec"] and not terms)
