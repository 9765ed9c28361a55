"""Every service, the real driver and the stand-in master, over HTTP and on virtual time."""

import asyncio
from functools import partial

from changeover import api
from tests.mesos import ledger
from tests.mesos.executors import Pretend
from tests.mesos.master import Master
from tests.mesos.mesos import Mesos
from tests.mesos.stories import unknown_fields
from tests.simulation.world import World


class MesosWorld(World):
    def __init__(self, agents=3, ports=(5050,), offers=None, logins=None, **settings):
        """The last of the masters leads."""
        self.mesos = Mesos(partial(Pretend, self._observe), self.now)
        self.masters = [Master(self.mesos, port, logins=logins) for port in ports]
        self.mesos.leader = self.masters[-1]
        self.agents, self._dead = self.mesos.agents, []
        for number in range(1, agents + 1):
            self.add_agent(f"a{number}")
        section = {"masters": [master.url for master in self.masters], **settings}
        super().__init__({}, clusters=[{"driver": "mesos", "mesos": section}], offers=offers or {})

    def add_agent(self, hostname, port=5051, role=None, **amounts):
        amounts = {"cpus": 4, "mem": 4096, "disk": 1024, **amounts}
        total = ledger.of(range(31000, 31020), role, **amounts)
        return self.mesos.add_agent(hostname, total, port)

    async def __aenter__(self):
        for master in self.masters:
            await master.start()
        self._allocating = asyncio.create_task(self.mesos.keep_allocating(1))
        return await super().__aenter__()

    async def __aexit__(self, *failure):
        await super().__aexit__(*failure)
        self._allocating.cancel()
        for master in self.masters:
            await master.stop()
        assert not {field for call in self.calls() for field in unknown_fields(call)}

    async def _is_up(self):
        """Connected or not."""
        await self.offers.ListOffers(api.ListOffersRequest())
        return await self.is_connected() or await self.events("cluster", "cluster.failed")

    async def is_connected(self):
        return (await self.cluster.ListClusters(api.ListClustersRequest())).clusters[0].connected

    async def hosts(self):
        usages = (await self.cluster.ListHosts(api.ListHostsRequest())).hosts
        return {usage.host.name: usage.host for usage in usages}

    async def task(self, task_id):
        return (await self.cluster.GetTask(api.GetTaskRequest(task_id=task_id))).task

    async def once(self, look, condition, within=120):
        async def holds():
            return condition(await look())

        await self.until(holds, within)

    async def said(self, kind):
        return "\n".join(event.message for event in await self.events("cluster", kind))

    def calls(self, kind=None):
        calls = (call for master in self.masters for call, _ in master.requests)
        return [call for call in calls if kind in (None, call["type"])]

    def live(self, app="web"):
        """What really runs, whatever changeover or the master believes."""
        return [t for t in self.mesos.launched if t.info["name"] == app and not t.has_ended]

    def serving(self, app="web"):
        return [t for t in self.live(app) if t.executor.is_serving and t.agent not in self._dead]

    def kill_machine(self, agent):
        self._dead.append(agent)
        self.mesos.disconnect_agent(agent)
        self._observe()

    def builds(self, app="web"):
        return sorted(task.executor.env["BUILD"] for task in self.live(app))

    def watch(self, app):
        self.lowest[app], self.most_live[app] = len(self.serving(app)), len(self.live(app))

    def _observe(self):
        for app in self.lowest:
            self.lowest[app] = min(self.lowest[app], len(self.serving(app)))
            self.most_live[app] = max(self.most_live[app], len(self.live(app)))

    async def change_leader(self, successor, election=8, agents_take=5):
        """As recorded: until the election is over, standbys name the dead leader."""
        dead = self.mesos.leader
        await dead.stop()
        await asyncio.sleep(election)
        self.mesos.elect(successor)
        await dead.start()
        await asyncio.sleep(agents_take)
        for agent in self.agents:
            self.mesos.return_agent(agent)
