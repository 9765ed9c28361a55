"""One seed's run of guarded workloads: people and faults at random, then calm.

It is judged by what happens to pods at the pretend API server, with none of the product's counting.
"""

import asyncio
import contextlib
import math
from dataclasses import dataclass, field
from random import Random

from changeover import api
from changeover.runtime.errors import ServiceError
from tests.guard import manifests
from tests.guard.server import CHANGEOVER
from tests.guard.world import GuardWorld
from tests.simulation.soak.faults import Faults
from tests.simulation.soak.story import checked

STEPS = 25
PATIENCE = 900
# How stale a service's knowledge may be, with watches that lag and disks that fill.
NEWS = 8
WATCH_DELAY = 0.5  # How far behind the webhook may be, which answers from memory.


@dataclass
class Terms:
    """What a workload's manifest asks for."""

    can_surge: bool
    percentage: int | None
    min_uptime: int
    rolled_at: float = -math.inf
    sizes: list[tuple[float, int]] = field(default_factory=list)  # With when each was asked for.

    def floor(self, since):
        """The lowest that it has been since then."""
        before = [size for at, size in self.sizes if at <= since][-1:]
        size = min(before + [size for at, size in self.sizes if at > since])
        if self.percentage is not None:
            return math.ceil(self.percentage * size / 100)
        return size - (not self.can_surge)


class Referee:
    """Checks each removal of a ready pod, at the moment that it begins."""

    def __init__(self, world, checker):
        self.terms = {}
        # When the webhook last failed open, and when the namespace last had no label.
        self.unheard_at = self.unlabelled_at = -math.inf
        self._world, self._checker = world, checker
        self._clock = asyncio.get_running_loop().time
        self._losses = []  # When each pod went in a way that no gate could hold, and whose it was.
        self._frozen_since = math.inf
        world.server.on_removal.append(self._check_removal)

    def lost(self, pod):
        self._losses.append((self._clock(), pod["metadata"]["labels"]["app"]))

    def set_frozen(self, is_frozen):
        self._frozen_since = min(self._frozen_since, self._clock()) if is_frozen else math.inf

    def _check_removal(self, removal):
        world, pod, lately = self._world, removal.pod, self._clock() - NEWS
        name, app = pod["metadata"]["name"], pod["metadata"]["labels"]["app"]
        self._checker.note(
            f"{removal.user} {'evicts' if removal.is_eviction else 'deletes'} {name}"
        )
        if not manifests.is_ready(pod):
            return
        may_pass = world.controllers.is_scaling_down or not world.server.judge
        may_pass |= self.unheard_at > lately
        is_unguarded = self.unlabelled_at > lately or not world.server.is_labelled
        if is_unguarded or (may_pass and removal.user != CHANGEOVER):
            self.lost(pod)
            return
        terms = self.terms[app]
        warm = [
            other
            for other in world.ready(app)
            if other is not pod
            and world.controllers.ready_at[other["metadata"]["uid"]] + terms.min_uptime
            <= self._clock()
        ]
        unheard_of = sum(at > lately and whose == app for at, whose in self._losses)
        floor = terms.floor(lately)
        details = f"{name} leaves {len(warm)} of {floor}"
        self._checker.require(len(warm) + unheard_of >= floor, "floor broken", details)
        # It may not have seen the pod turn ready, or take a new rollout's surplus for a scale-down.
        changed_at = max(world.controllers.ready_at[pod["metadata"]["uid"]], terms.rolled_at)
        is_unseen = removal.user != CHANGEOVER and self._clock() < changed_at + WATCH_DELAY
        is_frozen = self._frozen_since < lately and floor > 0 and not is_unseen
        self._checker.require(not is_frozen, "removed in a freeze", name)

    async def watch(self):
        """For what no single removal shows."""
        world = self._world
        while True:
            await asyncio.sleep(0.25)
            if not world.server.judge:
                self.unheard_at = self._clock()
            for name, since in world.controllers.refused_scale_downs.items():
                self._checker.require(self._clock() - since < NEWS, "a scale-down was held", name)


class GuardFaults(Faults):
    def __init__(self, world, checker, random, referee):
        super().__init__(world, checker, random)
        self._referee = referee

    def strike(self):
        faults = [self._sicken_pod, self._slow_a_watch, self._restart_service, self._fill_disk]
        self._start(self._random.choice([*faults, self._cut_watches])())

    async def _restart_service(self, after=0):
        await asyncio.sleep(after)
        if service := self._take(["cluster", "sla", "bounce"]):
            self._checker.note(f"fault: kill -9 {service}")
            if service == "cluster":  # Its webhook fails open.
                self._referee.unheard_at = asyncio.get_running_loop().time()
            await self._world.restart(service, down_for=self._random.choice([0, 0.3, 3]))
            self._busy.remove(service)

    async def _sicken_pod(self):
        if ready := list(filter(manifests.is_ready, self._world.server.all("pods").values())):
            pod = self._random.choice(ready)
            self._checker.note(f"fault: {pod['metadata']['name']} turns unready")
            self._referee.lost(pod)
            self._world.controllers.set_ready(pod, False)
            await asyncio.sleep(self._random.uniform(1, 20))
            self._world.controllers.set_ready(pod, True)

    async def _slow_a_watch(self):
        late = self._random.choice(["pods", "replicasets", "deployments", "statefulsets", "holds"])
        self._checker.note(f"fault: the watch of {late} lags")
        self._world.server.lag = lambda kind: 0.1 * (kind == late)
        await asyncio.sleep(self._random.uniform(1, 10))
        self._world.server.lag = lambda kind: 0


class Team:
    """The people who own the workloads and the nodes."""

    def __init__(self, world, checker, random, referee):
        self._world, self._checker, self._random, self._referee = world, checker, random, referee
        self._clock = asyncio.get_running_loop().time
        self._kubectl = {}  # Each `kubectl drain` under way, by node.
        self._nodes = list(world.server.all("nodes"))[1:]  # The first always has room.

    async def move_in(self):
        random, found = self._random, []
        for name, make in (
            ("web", manifests.deployment),
            ("api", manifests.deployment),
            ("db", manifests.stateful_set),
        ):
            can_surge = make is manifests.deployment
            percentage = random.choice([None, 50, 90] if can_surge else [None, 50])
            terms = self._referee.terms[name] = Terms(
                can_surge, percentage, random.choice([0, 5, 15])
            )
            terms.sizes.append((self._clock(), self._size(name)))
            rule = "" if percentage is None else f", percentage: {percentage}"
            found.append(
                make(name, terms.sizes[0][1], sla=f"{{min_uptime: {terms.min_uptime}s{rule}}}")
            )
            if percentage and random.random() < 0.5:
                found.append(manifests.budget(name, minAvailable=f"{percentage}%"))
        await self._world.install(*found)

    def _size(self, name):
        return self._random.choice(
            [1, 1, 2, 4, 7] if self._referee.terms[name].can_surge else [2, 3, 5]
        )

    async def do_something(self):
        actions = [self._kubectl_drain, self._our_drain, self._reopen, self._roll_out] * 2
        actions += [self._evict_once, self._scale, self._scale, self._freeze, self._relabel]
        action = self._random.choice(actions)
        node, name = (
            self._random.choice(self._nodes),
            self._random.choice(list(self._referee.terms)),
        )
        self._checker.note(f"{action.__name__.strip('_')}: {node} or {name}")
        await action(node, name)

    async def _insist(self, call):
        while True:
            with contextlib.suppress(ServiceError):
                return await call()
            await asyncio.sleep(0.2)

    async def _kubectl_drain(self, node, _):
        if node not in self._kubectl:
            self._kubectl[node] = asyncio.create_task(self._world.kubectl_drain(node))

    async def _our_drain(self, node, _):
        await self._insist(lambda: self._world.drain(node))

    async def _reopen(self, node, _):
        if node in self._kubectl:
            self._kubectl.pop(node).cancel()
        request = api.UndrainHostsRequest(hosts=[node])
        await self._insist(lambda: self._world.bounce.UndrainHosts(request))
        self._world.cordon(node, closed=False)

    async def _evict_once(self, _, name):
        if ready := self._world.ready(name):
            self._world.evict(self._random.choice(ready))

    async def _roll_out(self, _, name):
        self._referee.terms[name].rolled_at = self._clock()
        self._world.roll_out(self._random.choice("123"), name)

    async def _scale(self, _, name):
        size = 0 if self._random.random() < 0.15 else self._size(name)
        self._referee.terms[name].sizes.append((self._clock(), size))
        self._world.edit(name, spec={"replicas": size})

    async def _freeze(self, *_, frozen=None):
        frozen = self._random.random() < 0.4 if frozen is None else frozen
        self._referee.set_frozen(False)
        await self._insist(lambda: self._world.sla.SetFreeze(api.SetFreezeRequest(frozen=frozen)))
        self._referee.set_frozen(frozen)

    async def _relabel(self, *_):
        self._world.server.label(False)
        await asyncio.sleep(self._random.choice([0, 1, 10]))
        self._referee.unlabelled_at = self._clock()
        self._world.server.label(True)

    async def finish(self):
        """Lift what holds work up by design. Every drain that was not called off must then end."""
        world = self._world
        await self._freeze(frozen=False)
        await asyncio.wait_for(asyncio.gather(*self._kubectl.values()), PATIENCE)
        drains = (await world.bounce.ListDrains(api.ListDrainsRequest())).drains
        await world.drained(*(drain.host for drain in drains), within=PATIENCE)


def run_guarded(seed):
    return checked(lambda checker: _play(seed, checker))


async def _play(seed, checker):
    random = Random(seed)
    async with GuardWorld(nodes=random.randint(3, 5), seed=seed) as world:
        referee = Referee(world, checker)
        team, faults = (
            Team(world, checker, random, referee),
            GuardFaults(world, checker, random, referee),
        )
        await team.move_in()
        watching = asyncio.create_task(referee.watch())
        faults.begin()
        fault_share = random.choice([0.1, 0.3, 0.5])
        for _ in range(STEPS):
            if random.random() < fault_share:
                faults.strike()
            else:
                await team.do_something()
            await asyncio.sleep(random.expovariate(random.choice([0.1, 0.3, 1, 100])))
        await faults.end()
        checker.note("calm")
        await team.finish()
        await _check_the_end(world, checker)
        watching.cancel()


async def _check_the_end(world, checker):
    async def is_over():
        listed = await world.guard.ListGuardedWorkloads(api.ListGuardedWorkloadsRequest())
        is_idle = all(s.available == s.workload.size and not s.moves for s in listed.workloads)
        return is_idle and len(listed.workloads) == len(world.workloads()) and world.is_settled()

    # Sooner than a forgotten request would lapse, or a controller would end its back-off.
    await world.until(is_over, within=240)
    await asyncio.sleep(1)
    recorded = sorted(task.id.split(".")[1] for task in await world.tasks())
    checker.require(recorded == world.pods(), "the record and the truth differ", recorded)
    permits = (await world.sla.ListPermits(api.ListPermitsRequest())).permits
    checker.require(not permits, "permits were left", [permit.task_id for permit in permits])
