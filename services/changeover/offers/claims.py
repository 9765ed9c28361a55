"""Which slot of which app each of our reservations belongs to."""

from changeover import api
from changeover.runtime.environment import Environment
from changeover.runtime.work_queue import WorkQueue
from changeover.specs.clusters import amounts_to_reserve
from changeover.specs.resources import CLAIM_LABEL, DEPLOYMENT_LABEL, Room
from changeover.specs.units import nanos, timestamp


class Claims:
    """The stored claims. A released one stays until its reservation has been destroyed."""

    def __init__(self, env: Environment) -> None:
        self._env = env
        self.by_id = env.store.load("claim", api.Claim)
        self.to_review = WorkQueue(env.clock)  # Reservations that cleanup should look at.
        self._held: dict[tuple[str, str], dict[int, api.Claim]] = {}
        for claim in self.by_id.values():
            if claim.HasField("release_time"):
                self.to_review.soon(claim.id)
            else:
                self._held.setdefault((claim.app, claim.app_uid), {})[claim.slot] = claim

    def held_by(self, app: str, app_uid: str) -> dict[int, api.Claim]:
        """By slot."""
        return self._held.get((app, app_uid), {})

    def create(self, group: api.TaskGroup, slot: int, host: str, cluster: api.Cluster) -> api.Claim:
        name = f"{group.app}.{slot}.{self._env.new_id()}"[-128:].lstrip("._-")
        labels = {DEPLOYMENT_LABEL: self._env.config.offers.reservation_label, CLAIM_LABEL: name}
        claim = self.by_id[name] = api.Claim(
            id=name,
            owner=group.owner,
            app=group.app,
            app_uid=group.app_uid,
            slot=slot,
            cluster=group.cluster,
            host=host,
            reservation=api.Reservation(
                id=name,
                labels=labels,
                reserved=Room(amounts_to_reserve(cluster, group.spec)).capacity(),
                volumes=group.spec.volumes,
            ),
            create_time=timestamp(self._env.clock()),
        )
        self._held.setdefault((claim.app, claim.app_uid), {})[slot] = claim
        self._env.store.put("claim", name, claim)
        return claim

    def confirm(self, claim_id: str) -> None:
        claim = self.by_id.get(claim_id)
        if claim and not claim.confirmed:
            claim.confirmed = True
            self._env.store.put("claim", claim.id, claim)

    def follow(self, claim_id: str, host: str) -> None:
        """Its reservation has been seen on that host. One whose volumes can move goes with them."""
        claim = self.by_id.get(claim_id)
        if claim and claim.host != host:
            claim.host = host
            self._env.store.put("claim", claim.id, claim)

    def release(self, claim: api.Claim) -> None:
        if claim.HasField("release_time"):
            return
        slots = self._held[claim.app, claim.app_uid]
        del slots[claim.slot]
        if not slots:
            del self._held[claim.app, claim.app_uid]
        claim.release_time.CopyFrom(timestamp(self._env.clock()))
        self._env.store.put("claim", claim.id, claim)
        self.to_review.soon(claim.id)

    def restore(self, app: str, app_uid: str, released_after: int) -> list[api.Claim]:
        """Hold again each free slot's latest claim. Returns those."""
        released = [
            claim
            for claim in self.by_id.values()
            if (claim.app, claim.app_uid) == (app, app_uid) and claim.confirmed
            if claim.HasField("release_time") and nanos(claim.release_time) > released_after
        ]
        restored = []
        for claim in sorted(released, key=lambda claim: -nanos(claim.release_time)):
            if self._held.setdefault((app, app_uid), {}).setdefault(claim.slot, claim) is claim:
                claim.ClearField("release_time")
                self._env.store.put("claim", claim.id, claim)
                restored.append(claim)
        return restored

    def abandon(self, claim_id: str) -> None:
        """The launch that was to make its reservation certainly did not happen."""
        claim = self.by_id.get(claim_id)
        if claim and not claim.confirmed:
            self.release(claim)

    def forget(self, claim: api.Claim) -> None:
        self.release(claim)
        del self.by_id[claim.id]
        self._env.store.delete("claim", claim.id)
