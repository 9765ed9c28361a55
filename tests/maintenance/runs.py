"""Starts runs in a world, and works on their hosts as a runner would."""

import asyncio
import contextlib

from changeover import api

Run, RunHost = api.Run, api.RunHost


class Patching:
    def __init__(self, world, name="patch"):
        self.world, self.name, self.stub = world, name, world.maintenance
        self.taken, self.busy, self.together = [], set(), []

    async def start(self, **spec):
        everything = not {"hosts", "attributes"} & spec.keys()
        request = api.StartRunRequest(run_spec={"name": self.name, "all_hosts": everything, **spec})
        await self.stub.StartRun(request)
        return self

    async def run(self):
        return (await self.stub.GetRun(api.GetRunRequest(run=self.name, all_hosts=True))).run

    async def states(self):
        hosts = (await self.run()).hosts
        return {each.host: RunHost.State.Name(each.state)[6:].lower() for each in hosts}

    async def steer(self, action):
        await self.stub.SteerRun(api.SteerRunRequest(run=self.name, action=f"ACTION_{action}"))

    async def try_to_take(self, **fields):
        response = await self.stub.TakeHost(api.TakeHostRequest(run=self.name, **fields))
        return response.host if response.HasField("host") else None

    async def take(self, within=120, **fields):
        each = await self.world.until(lambda: self.try_to_take(**fields), within)
        assert not self.world.engine.live(host=each.host)
        self.taken.append(each.host)
        return each

    async def finish(self, each, outcome="DONE"):
        request = api.FinishHostRequest(
            run=self.name,
            host=each.host,
            handover_id=each.handover.id,
            outcome=f"OUTCOME_{outcome}",
        )
        await self.stub.FinishHost(request)

    async def reaches(self, state, within=600):
        async def has_reached():
            return (run := await self.run()).state == Run.State.Value(f"STATE_{state}") and run

        return await self.world.until(has_reached, within)

    async def says(self, text, within=120):
        async def is_said():
            return any(text in blocker.message for blocker in (await self.run()).blockers)

        await self.world.until(is_said, within)

    async def closed(self):
        await asyncio.sleep(0.1)
        listed = (await self.world.cluster.ListHosts(api.ListHostsRequest())).hosts
        return {usage.host.name for usage in listed if usage.host.maintenance.mode}

    @contextlib.asynccontextmanager
    async def runner(self, seconds=10, patch=lambda host: None):
        async def work(each):
            self.busy.add(each.host)
            self.together.append(set(self.busy))
            await asyncio.sleep(seconds)
            assert not self.world.engine.live(host=each.host)
            patch(each.host)
            self.busy.remove(each.host)
            await self.finish(each)

        async def keep_taking(group):
            while True:
                if each := await self.try_to_take():
                    self.taken.append(each.host)
                    group.create_task(work(each))
                else:
                    await asyncio.sleep(seconds / 10)

        async with asyncio.TaskGroup() as group:
            taking = group.create_task(keep_taking(group))
            yield
            taking.cancel()

    async def complete(self, within=600, **work):
        async with self.runner(**work):
            return await self.reaches("FINISHED", within)
