"""One object for a whole deployment: a typed stub for each service, and the common chores."""

import contextlib
import getpass
import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar, cast
from urllib.parse import quote

import grpc

from changeover import api
from changeover.client.channel import Backoff, ClientChannel, Patience
from changeover.client.location import locate
from changeover.client.waiting import NotDoneError, app_is_done, drains_are_done
from changeover.runtime.config.tls import Tls
from changeover.runtime.errors import Code, ServiceError
from changeover.runtime.rpc.paging import MAX_PAGE_SIZE, Request, Response
from changeover.runtime.rpc.route import Route
from changeover.runtime.wire import ACTOR_KEY, bearer
from changeover.v1.access_service_pb2_grpc import AccessServiceStub
from changeover.v1.alert_service_pb2_grpc import AlertServiceStub
from changeover.v1.bounce_service_pb2_grpc import BounceServiceStub
from changeover.v1.capacity_service_pb2_grpc import CapacityServiceStub
from changeover.v1.cluster_service_pb2_grpc import ClusterServiceStub
from changeover.v1.event_service_pb2_grpc import EventServiceStub
from changeover.v1.guard_service_pb2_grpc import GuardServiceStub
from changeover.v1.maintenance_service_pb2_grpc import MaintenanceServiceStub
from changeover.v1.offer_service_pb2_grpc import OfferServiceStub
from changeover.v1.one_off_service_pb2_grpc import OneOffServiceStub
from changeover.v1.rollout_service_pb2_grpc import RolloutServiceStub
from changeover.v1.sla_service_pb2_grpc import SlaServiceStub
from changeover.v1.timeline_service_pb2_grpc import TimelineServiceStub

T = TypeVar("T")


def _connector(route: Route, tls: Tls | None) -> Callable[[str], grpc.Channel]:
    if tls is None:
        return lambda address: grpc.insecure_channel(address, route.channel_options)
    credentials = tls.channel_credentials()
    return lambda address: grpc.secure_channel(address, credentials, route.channel_options)


class Client:
    """A connection to a deployment's services.

    Calls raise ServiceError. One that finds its service unavailable is retried for a while.
    """

    def __init__(
        self,
        addresses: Mapping[str, str],
        token: str,
        *,
        actor: str | None = None,
        timeout: float = Patience.timeout,
        retry_for: float = Patience.retry_for,
        tls: Tls | None = None,
        connect: Callable[[str], grpc.Channel] | None = None,
    ) -> None:
        """Each service has an address, or its replicas' addresses with commas between."""
        self.addresses = dict(addresses)
        self._patience = Patience(timeout, retry_for)
        metadata = (bearer(token), (ACTOR_KEY, quote(actor or _login_name())))
        routes = {name: Route(name, address) for name, address in addresses.items()}
        self._channels = {
            name: ClientChannel(route, connect or _connector(route, tls), metadata, self._patience)
            for name, route in routes.items()
        }

        def channel(name: str) -> grpc.Channel:
            return cast(grpc.Channel, self._channels[name])

        self.cluster = ClusterServiceStub(channel("cluster"))
        self.access = AccessServiceStub(channel("cluster"))
        self.offers = OfferServiceStub(channel("offers"))
        self.sla = SlaServiceStub(channel("sla"))
        self.bounce = BounceServiceStub(channel("bounce"))
        self.rollouts = RolloutServiceStub(channel("bounce"))
        self.one_offs = OneOffServiceStub(channel("bounce"))
        self.alerts = AlertServiceStub(channel("bounce"))
        self.guard = GuardServiceStub(channel("bounce"))
        self.maintenance = MaintenanceServiceStub(channel("bounce"))
        self.timelines = TimelineServiceStub(channel("bounce"))
        self.capacity = CapacityServiceStub(channel("capacity"))
        self.events = {name: EventServiceStub(channel(name)) for name in addresses}

    @classmethod
    def from_environment(
        cls,
        address: str | None = None,
        config_file: Path | None = None,
        token_file: Path | None = None,
        tls: Tls | None = None,
    ) -> Self:
        """The deployment that the CLI would talk to."""
        found = locate(address, config_file, token_file, tls)
        return cls(found.addresses, found.token, tls=found.tls)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()

    def health(self, service: str) -> str:
        """`serving`, `not serving` or `unreachable`, as the best of its replicas is."""
        found = self.replicas(service).values()
        return next(word for word in ("serving", "not serving", "unreachable") if word in found)

    def replicas(self, service: str) -> dict[str, str]:
        """The health of each, by address. A standby is `not serving`."""
        return self._channels[service].health()

    # Listing and watching

    def pages(self, call: Callable[[Request], Response], request: Request) -> Iterator[Response]:
        request.page_size = request.page_size or MAX_PAGE_SIZE
        while True:
            yield (response := call(request))
            if not response.next_page_token:
                return
            request.page_token = response.next_page_token

    def tasks(self, app: str = "", host: str = "", show_ended: bool = False) -> list[api.Task]:
        request = api.ListTasksRequest(app=app, host=host, show_ended=show_ended)
        return [task for page in self.pages(self.cluster.ListTasks, request) for task in page.tasks]

    def follow(
        self, watch: Callable[..., Iterator[T]], request: object, timeout: float | None = None
    ) -> Generator[T]:
        """A watch that starts over when it is cut off or its service restarts.

        It ends when the timeout does. Once it has been answered, it waits out any downtime.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        backoff = Backoff(self._patience.retry_for)
        while (
            left := None if deadline is None else deadline - time.monotonic()
        ) is None or left > 0:
            try:
                with contextlib.closing(
                    cast(Generator[T], watch(request, timeout=left))
                ) as messages:
                    for message in messages:
                        yield message
                        backoff = Backoff(math.inf)
            except ServiceError as error:
                if error.code == Code.DEADLINE_EXCEEDED:
                    return
                if (
                    not (error.is_transient or error.reason == "SLOW_WATCHER")
                    or not backoff.pause()
                ):
                    raise

    def endpoints(self, app: str) -> Generator[list[api.Endpoint]]:
        """The app's endpoints now, and again each time they change."""
        last = None
        for update in self.follow(self.cluster.WatchEndpoints, api.WatchEndpointsRequest(app=app)):
            if update != last:
                last = update
                yield list(update.endpoints)

    # Changing, and waiting for the change

    def apply(self, spec: api.AppSpec, allow_rolled_back: bool = False) -> api.App:
        request = api.ApplyAppRequest(spec=spec, allow_rolled_back=allow_rolled_back)
        return self.bounce.ApplyApp(request).app

    def wait_for_apps(
        self,
        asked: Sequence[api.App],
        timeout: float | None = None,
        on_change: Callable[[api.App], None] = lambda _: None,
    ) -> None:
        """Until each app, as a write returned it, is in place. Raises NotDoneError."""
        waiting = {app.spec.name: app for app in asked}
        seen: dict[str, api.App] = {}
        failures: list[NotDoneError] = []
        fresh = True
        if not waiting:
            return
        request = api.WatchAppsRequest(names=waiting)
        for update in self.follow(self.bounce.WatchApps, request, timeout):
            if update.snapshot and fresh:
                seen.clear()
            fresh = not update.more
            for name in update.removed_names:
                seen.pop(name, None)
            for app in update.apps:
                seen[app.spec.name] = app
                if app.spec.name in waiting and app.status.observed_revision == app.revision:
                    on_change(app)
            if update.more:
                continue
            for name in list(waiting):
                try:
                    if app_is_done(waiting[name], seen.get(name)):
                        del waiting[name]
                except NotDoneError as failure:
                    failures.append(failure)
                    del waiting[name]
            if not waiting:
                break
        for name in waiting:
            blockers = seen[name].status.blockers if name in seen else []
            failures.append(
                NotDoneError(f"timed out waiting for {name}; the work goes on", blockers)
            )
        if failures:
            raise failures[0] if len(failures) == 1 else NotDoneError("\n".join(map(str, failures)))

    def wait_for_app(self, asked: api.App, timeout: float | None = None) -> None:
        self.wait_for_apps([asked], timeout)

    def wait_for_drains(
        self,
        hosts: Sequence[str],
        timeout: float | None = None,
        on_change: Callable[[api.Drain], None] = lambda _: None,
    ) -> None:
        """Until every host is empty. Raises NotDoneError."""
        seen: dict[str, api.Drain] = {}
        wanted = set(hosts)
        fresh = True
        for update in self.follow(self.bounce.WatchDrains, api.WatchDrainsRequest(), timeout):
            if update.snapshot and fresh:
                seen.clear()
            fresh = not update.more
            for host in update.removed_hosts:
                seen.pop(host, None)
            for drain in update.drains:
                seen[drain.host] = drain
                if drain.host in wanted:
                    on_change(drain)
            if not update.more and drains_are_done(hosts, seen):
                return
        blockers = {b.message: b for host in hosts if host in seen for b in seen[host].blockers}
        raise NotDoneError("timed out waiting for the drain; it goes on", [*blockers.values()])


def _login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "unnamed user"
