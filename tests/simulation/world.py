"""The real services' loops in one process, on the event loop's time, around a pretend engine."""

import asyncio
import contextlib
import importlib
import inspect
import json
import tempfile
import time
from pathlib import Path
from random import Random

import async_solipsism

from changeover import api
from changeover.appfiles.native import read_entry
from changeover.client.waiting import app_is_done
from changeover.runtime.auth.roles import ADMIN, roles_for
from changeover.runtime.config.home import Home
from changeover.runtime.config.loading import complete_config, read_config
from changeover.runtime.environment import Environment
from changeover.runtime.errors import ServiceError
from changeover.runtime.rpc.peers import StubChannel
from changeover.runtime.serving.dispatch import Dispatcher
from changeover.runtime.wire import ACTOR_KEY, CALLER_KEY, SERVICES, bearer
from changeover.specs.validation import Problems
from changeover.v1.access_service_pb2_grpc import AccessServiceStub
from changeover.v1.alert_service_pb2_grpc import AlertServiceStub
from changeover.v1.bounce_service_pb2_grpc import BounceServiceStub
from changeover.v1.capacity_service_pb2_grpc import CapacityServiceStub
from changeover.v1.cluster_service_pb2_grpc import ClusterServiceStub
from changeover.v1.event_service_pb2_grpc import EventServiceStub
from changeover.v1.maintenance_service_pb2_grpc import MaintenanceServiceStub
from changeover.v1.offer_service_pb2_grpc import OfferServiceStub
from changeover.v1.one_off_service_pb2_grpc import OneOffServiceStub
from changeover.v1.rollout_service_pb2_grpc import RolloutServiceStub
from changeover.v1.sla_service_pb2_grpc import SlaServiceStub
from changeover.v1.timeline_service_pb2_grpc import TimelineServiceStub
from changeover.yamlfiles.documents import parse_documents
from tests.simulation.engine import Engine
from tests.simulation.network import MemoryDatabase, Network

TOKEN = "a token"
BEGINNING = 1_800_000_000 * 10**9


def definition_of(service):
    return importlib.import_module(f"changeover.{service}.service").DEFINITION


def read(fields):
    """An app or budget, from what would be in its file."""
    [document] = parse_documents(json.dumps(fields).encode(), "test")
    return read_entry(document).message


def app_spec(name="web", build="1", env=None, **fields):
    checked = {"health_check": {"tcp": True}}
    env = {"BUILD": build, **(env or {})}
    return read({"name": name, "command": "exec sleep 600", "env": env, **checked, **fields})


class _AsWhoeverMay:
    def __init__(self, world, service, transport):
        self._world, self._transport = world, transport
        self._callers = {
            f"/{each.full_name}/{method.name}": roles_for(method, definition_of(service).grants)
            for each in definition_of(service).apis
            for method in each.methods
        }

    def call(self, path, request, metadata, timeout):
        return self._transport.call(path, request, (self._bearer(path), *metadata), timeout)

    def stream(self, path, request, metadata):
        return self._transport.stream(path, request, (self._bearer(path), *metadata))

    def _bearer(self, path):
        allowed = self._callers[path]
        return bearer(self._world.token_of(ADMIN if ADMIN in allowed else allowed[0]))


class World:
    def __init__(self, hosts=3, *, makes_offers=False, services=SERVICES, seed=0, **config):
        if isinstance(hosts, int):
            hosts = {f"h{number}": {} for number in range(1, hosts + 1)}
        external = {"name": "main", "driver": "external", "standing_offers": not makes_offers}
        self._settings = {"clusters": [external], "alerts": {"sensu": "off"}, **config}
        self._hosts, self._services, self._makes_offers = hosts, services, makes_offers
        self._random = Random(seed)
        self._running = {}
        self.network = Network()
        self.databases = {name: MemoryDatabase() for name in SERVICES}
        self.environments = {}
        self.lowest, self.most_live = {}, {}
        self.bugs, self.expects_bugs = 0, False  # Exceptions that a service caught, and outlived.
        self.make_engine = Engine
        self.cluster = ClusterServiceStub(self.channel("cluster"))
        self.access = AccessServiceStub(self.channel("cluster"))
        self.offers = OfferServiceStub(self.channel("offers"))
        self.sla = SlaServiceStub(self.channel("sla"))
        self.bounce = BounceServiceStub(self.channel("bounce"))
        self.rollouts = RolloutServiceStub(self.channel("bounce"))
        self.one_offs = OneOffServiceStub(self.channel("bounce"))
        self.alerts = AlertServiceStub(self.channel("bounce"))
        self.maintenance = MaintenanceServiceStub(self.channel("bounce"))
        self.timelines = TimelineServiceStub(self.channel("bounce"))
        self.capacity = CapacityServiceStub(self.channel("capacity"))
        self.builders = {}  # By service, for one that is not to be built as `serve` would.

    async def __aenter__(self):
        self._cleanup = contextlib.AsyncExitStack()
        self.home = Home(Path(self._cleanup.enter_context(tempfile.TemporaryDirectory())))
        (self.home.path / "config.json").write_text(json.dumps(self._settings))
        self.home.token_file.write_text(TOKEN)
        for name in SERVICES:
            (self.home.folder("credentials") / name).write_text(self.token_of(name))
        self.config = read_config(self.home.path / "config.json")
        complete_config(self.config, Problems())
        as_engine = self.channel("cluster", bearer(TOKEN), (CALLER_KEY, "engine/1"))
        self.engine = self.make_engine(ClusterServiceStub(as_engine), "main", self._makes_offers)
        self.engine.observers.append(self._observe)
        for name, settings in self._hosts.items():
            self.engine.add_host(name, **settings)
        for name in self._services:
            self.start(name)
        if self._settings["clusters"][0]["driver"] == "external":
            self.start("engine")
        await self.until(self._is_up)
        return self

    async def __aexit__(self, *_):
        async with self._cleanup:
            for name in list(self._running):
                await self.kill(name)
        assert not self.network.bugs
        assert self.expects_bugs or not self.bugs
        assert not self.engine.violations

    async def _is_up(self):
        hosts = (await self.cluster.ListHosts(api.ListHostsRequest())).hosts
        clusters = (await self.cluster.ListClusters(api.ListClustersRequest())).clusters
        if "offers" in self._services:
            await self.offers.ListOffers(api.ListOffersRequest())
        return clusters[0].connected and len(hosts) >= len(self._hosts)

    def channel(self, service, *metadata):
        """With no metadata it is the admin's, but for calls that only a service may make."""
        transport = self.network.connect(service)
        if metadata:
            return StubChannel(transport, metadata)
        return StubChannel(_AsWhoeverMay(self, service, transport), ((ACTOR_KEY, "tester"),))

    def token_of(self, name):
        """The admin's, or a service's."""
        return TOKEN if name == ADMIN else f"the token of {name}"

    def now(self):
        if not isinstance(asyncio.get_running_loop(), async_solipsism.EventLoop):
            return time.time_ns()
        return BEGINNING + round(asyncio.get_running_loop().time() * 10**9)

    # Services

    def start(self, name):
        if name == "engine":
            self._running[name] = asyncio.create_task(self.engine.run())
            return
        random = Random(self._random.random())
        env = self.environments[name] = Environment(
            name,
            self.config,
            self.home,
            self.now,
            random,
            self.databases[name],
            self.network.connect,
        )
        definition = definition_of(name)
        service = self.builders.get(name, definition.build)(env)
        self._running[name] = asyncio.create_task(self._serve(env, definition, service))

    async def _serve(self, env, definition, service):
        if service.load:
            await service.load()
        dispatcher = self.network.dispatchers[env.name] = Dispatcher(env, definition, service)
        await dispatcher.run()

    async def kill(self, name):
        """As by `kill -9`: whatever was not stored is lost."""
        task = self._running.pop(name)
        if name in self.environments:
            self.bugs += self.metric(name, "changeover_bugs_total")
        task.cancel()
        await self.network.cut_off(name)
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()

    async def restart(self, *names, down_for=0.5):
        for name in names:
            await self.kill(name)
        await asyncio.sleep(down_for)
        for name in names:
            self.start(name)

    def metric(self, service, name, **labels):
        return self.environments[service].metrics.get_sample_value(name, labels) or 0

    async def events(self, service, kind=None, audit=False):
        stub = EventServiceStub(self.channel(service))
        request = api.ListEventsRequest(page_size=5000, filter={"audit": audit})
        found = (await stub.ListEvents(request)).events
        return [event for event in found if kind in (None, event.type)]

    # Waiting

    async def until(self, condition, within=120):
        """Return what the condition gives, once that is true."""
        loop = asyncio.get_running_loop()
        began = loop.time()
        while True:
            for task in self._running.values():
                if task.done():
                    task.result()
            try:
                result = condition()
                result = await result if inspect.isawaitable(result) else result
            except ServiceError as error:
                if not error.is_transient:
                    raise
                result = None
            if result:
                return result
            waited = loop.time() - began
            assert waited < within, f"not true within {within}s: {await self._what_waits()}"
            await asyncio.sleep(max(0.01, waited / 50))

    async def _what_waits(self):
        with contextlib.suppress(ServiceError):
            apps = (await self.bounce.ListApps(api.ListAppsRequest())).apps
            return "\n".join(f"{app.spec.name}: {app.rollout}{app.status}" for app in apps)

    # Apps and hosts

    async def apply(self, name="web", build="1", allow_rolled_back=False, **fields):
        spec = app_spec(name, build, **fields)
        request = api.ApplyAppRequest(spec=spec, allow_rolled_back=allow_rolled_back)
        return (await self.bounce.ApplyApp(request)).app

    async def deploy(self, name="web", build="1", **fields):
        """Apply, wait, and start watching for the app's lowest and highest counts."""
        app = await self.done(await self.apply(name, build, **fields))
        self.watch(name)
        return app

    async def done(self, asked, within=120):
        """Wait as the client does."""

        async def is_done():
            apps = (await self.bounce.ListApps(api.ListAppsRequest())).apps
            app = next((app for app in apps if app.spec.name == asked.spec.name), None)
            return app_is_done(asked, app) and (app or asked)

        return await self.until(is_done, within)

    async def app(self, name="web"):
        return (await self.bounce.GetApp(api.GetAppRequest(name=name))).app

    async def steady(self, name="web", within=120):
        async def is_steady():
            app = await self.app(name)
            is_current = app.status.observed_revision == app.revision
            return is_current and app.status.phase == api.AppStatus.PHASE_STEADY and app

        await asyncio.sleep(0.05)  # For news that is already on its way.
        return await self.until(is_steady, within)

    async def steer(self, action, name="web"):
        request = api.SteerRolloutRequest(name=name, action=f"ACTION_{action.upper()}")
        return await self.bounce.SteerRollout(request)

    async def scale(self, instances, name="web"):
        return (await self.bounce.ScaleApp(api.ScaleAppRequest(name=name, instances=instances))).app

    async def drain(self, *hosts, **fields):
        return (await self.bounce.DrainHosts(api.DrainHostsRequest(hosts=hosts, **fields))).drains

    async def drain_of(self, host):
        drains = (await self.bounce.ListDrains(api.ListDrainsRequest())).drains
        return next((drain for drain in drains if drain.host == host), api.Drain())

    async def drained(self, *hosts, within=120):
        async def are_drained():
            return all([(await self.drain_of(h)).state == api.Drain.STATE_DRAINED for h in hosts])

        await self.until(are_drained, within)

    async def firing(self):
        alerts = (await self.alerts.ListAlerts(api.ListAlertsRequest())).alerts
        return {alert.name.removeprefix("Changeover") for alert in alerts}

    async def explain(self, name):
        response = await self.bounce.Explain(api.ExplainRequest(name=name))
        return "\n".join([response.summary, *(blocker.message for blocker in response.blockers)])

    async def says(self, name, text, within=120):
        async def is_said():
            return text in await self.explain(name)

        await self.until(is_said, within)

    async def tasks(self, app=""):
        return (await self.cluster.ListTasks(api.ListTasksRequest(app=app, page_size=5000))).tasks

    def builds(self, app="web"):
        return sorted(process.env["BUILD"] for process in self.engine.live(app))

    def watch(self, app):
        self.lowest[app] = len(self.engine.serving(app))
        self.most_live[app] = len(self.engine.live(app))

    def _observe(self):
        for app in self.lowest:
            self.lowest[app] = min(self.lowest[app], len(self.engine.serving(app)))
            self.most_live[app] = max(self.most_live[app], len(self.engine.live(app)))


async def failure(call):
    """The error that a call must end in."""
    try:
        response = await call
    except ServiceError as error:
        return error
    raise AssertionError(f"the call succeeded: {response}")
