"""An ending in which a maintenance run, with unreliable runners, goes through the storm."""

import asyncio
import itertools

from changeover import api
from changeover.specs.units import SECOND, duration
from tests.simulation.soak.maintenance_checker import WINDOWS, RunChecker
from tests.simulation.soak.story import STEPS, calm, converge, run, storm
from tests.simulation.soak.witness import witness_writes
from tests.simulation.world import BEGINNING

NAME = "patch"
PATIENCE = 3600  # Longer than a host that was passed over waits for its next try.
Finish = api.FinishHostRequest


def run_with_maintenance(seed):
    # Every fifth story has a cloud group, whose hosts come and go by themselves.
    return run(seed + seed // 4, lambda stage: Maintenance(stage).play(), steps=0)


def draw_spec(random):
    return api.RunSpec(
        name=NAME,
        all_hosts=True,
        max_parallel=random.randint(1, 3),
        max_failures=random.randint(1, 2),
        one_at_a_time=random.choice(["", "zone"]),
        windows=random.choice([[], WINDOWS]),
        host_time=duration(20 * SECOND),
        drain_patience=duration(random.choice([10, 120]) * SECOND),
        return_timeout=duration(random.choice([10, 120]) * SECOND),
    )


class Maintenance:
    """This is the run's operator and its runners."""

    def __init__(self, stage):
        self._stage, self._world, self._random = stage, stage.world, stage.random
        self._stub, self._call = stage.world.maintenance, stage.operator.call
        self._clock = asyncio.get_running_loop().time
        self._spec = draw_spec(stage.random)
        self._checker = RunChecker(stage.checker, self._spec, self._clock, BEGINNING)
        self._is_calm = self._is_over = False
        self._numbers = itertools.count(1)

    async def play(self):
        stage = self._stage
        self._watch()
        for name, intent in stage.operator.intents.items():
            if self._random.random() < 0.4:
                intent.settings["sla"]["windows"] = WINDOWS
                await stage.operator.apply(name, intent.build)
        await asyncio.sleep(self._random.uniform(0, 45))  # So that windows close at any stage.
        await self._call(self._stub.StartRun, api.StartRunRequest(run_spec=self._spec), self._spec)
        async with asyncio.TaskGroup() as group:
            for work in (self._be_a_runner, self._be_a_runner, self._steer_now_and_then):
                group.create_task(work())
            stage.coordinators.always_agree = False
            await storm(stage, STEPS)
            stage.coordinators.always_agree = True
            await self._see_it_through()
            self._is_over = True
        await self._reopen_the_failed()
        await calm(stage)

    def _watch(self):
        operator, undrain = self._stage.operator, self._stage.operator.undrain

        async def witnessed(hosts):
            self._checker.undraining(hosts, is_over=False)
            await undrain(hosts)
            self._checker.undraining(hosts, is_over=True)

        operator.undrain = witnessed
        self._world.engine.observers.append(self._checker.look)
        for service in ("bounce", "sla"):
            witness_writes(self._checker, service, self._world.databases[service])

    # The runners

    async def _be_a_runner(self):
        while not self._is_over:
            await asyncio.sleep(self._random.uniform(1, 5))
            request = api.TakeHostRequest(run=NAME, lease=duration(40 * SECOND))
            asked_at = self._clock()
            reply = await self._call(self._stub.TakeHost, request, "")
            if reply and reply.HasField("host"):
                await self._work_on(reply.host, asked_at)

    async def _work_on(self, each, asked_at):
        engine, host = self._world.engine, each.host
        mishaps = ["reboots", "reboots", "fails", "dies", "spoils", "", ""]
        mishap = "" if self._is_calm else self._random.choice(mishaps)
        self._checker.work_begins(host, asked_at)
        await asyncio.sleep(self._random.uniform(0, 8))
        (engine.cursed_hosts.add if mishap == "spoils" else engine.cursed_hosts.discard)(host)
        self._checker.work_ends(host, succeeded=mishap not in ("fails", "dies"))
        if mishap == "reboots":
            engine.set_reachable(host, False)
        if mishap != "dies":
            outcome = Finish.OUTCOME_FAILED if mishap == "fails" else Finish.OUTCOME_DONE
            request = Finish(run=NAME, host=host, handover_id=each.handover.id, outcome=outcome)
            await self._call(self._stub.FinishHost, request, f"{host} {mishap}")
        if mishap == "reboots":
            await asyncio.sleep(self._random.choice([2, 15]))
            engine.set_reachable(host, True)

    # The operator

    async def _steer_now_and_then(self):
        while not self._is_over:
            await asyncio.sleep(self._random.uniform(5, 30))
            run = await self._run()
            if not self._is_calm:
                actions = {"RETRY": 5, "RESUME": 4, "PAUSE": 2, "CANCEL": 0.5}
                await self._steer(*self._random.choices(list(actions), actions.values()))
            elif _needs_a_retry(run):
                await self._steer("RETRY")
            elif run.stuck and not run.hosts:
                # A failed host stays closed, though its pinned tasks may be too many for a retry.
                await self._reopen_the_closed()

    async def _steer(self, action):
        request = api.SteerRunRequest(run=NAME, action=f"ACTION_{action}")
        await self._call(self._stub.SteerRun, request, action)
        if action in ("RETRY", "RESUME"):
            self._checker.resuming()

    async def _run(self):
        return (await self._call(self._stub.GetRun, api.GetRunRequest(run=NAME), "")).run

    async def _see_it_through(self):
        """With no more faults it must finish, or say that it cannot."""
        stage, self._is_calm = self._stage, True
        if stage.other_scheduler:
            stage.other_scheduler.tidy_up()
        await asyncio.sleep(10)  # For the work under way.
        self._world.engine.cursed_hosts.clear()
        await stage.operator.undrain(list(stage.operator.drained))
        if (await self._run()).state != api.Run.STATE_CANCELLED:
            await converge(self._world, stage.operator)
        deadline = self._clock() + PATIENCE
        while _goes_on(run := await self._run()) and self._clock() < deadline:
            await asyncio.sleep(10)
        stage.checker.require(not _goes_on(run), "the run never ended", run)
        stage.checker.note(f"verdict: {'stuck' if run.stuck else api.Run.State.Name(run.state)}")
        await self._steer("CANCEL")

    async def _reopen_the_failed(self):
        """A host that was handed over is its operator's to reopen. No other may still be closed."""
        for each in (await self._run()).hosts:
            if each.state == api.RunHost.STATE_WORKING:  # Its runner has died.
                request = Finish(run=NAME, host=each.host, outcome=Finish.OUTCOME_FAILED)
                await self._call(self._stub.FinishHost, request, each.host)
        await asyncio.sleep(150)  # Longer than the wait for a host, or the doubt about one.
        await self._reopen_the_closed()

    async def _reopen_the_closed(self):
        drains = (await self._world.bounce.ListDrains(api.ListDrainsRequest())).drains
        hosts = [drain.host for drain in drains if drain.host not in self._stage.operator.drained]
        self._checker.require_handed_over(hosts)
        await self._stage.operator.undrain(hosts)


def _needs_a_retry(run):
    is_held = run.state in (api.Run.STATE_PAUSED, api.Run.STATE_STOPPED)
    has_lost_a_host = run.hosts_failed or any(each.handover.silent for each in run.hosts)
    return run.state != api.Run.STATE_CANCELLED and (is_held or has_lost_a_host)


def _goes_on(run):
    return _needs_a_retry(run) or (run.state == api.Run.STATE_RUNNING and not run.stuck)
