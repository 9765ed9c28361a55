"""One cluster's connection to its engine: whether it is up, and the way in and out."""

import asyncio
from collections.abc import Collection, Sequence

from changeover import api
from changeover.cluster.drivers.interface import Driver, PreviewsEvictions
from changeover.cluster.intake import Intake
from changeover.cluster.outbox import Outbox
from changeover.cluster.record import ClusterRecord
from changeover.cluster.surveys import Surveys
from changeover.runtime.environment import Environment
from changeover.specs.predicates import copy_of
from changeover.specs.text import counted


class Connection:
    """The Reporter that a driver is given. Reports go to `intake`, and operations to `outbox`."""

    def __init__(
        self, env: Environment, record: ClusterRecord, name: str, driver: Driver, is_default: bool
    ) -> None:
        self.driver = driver
        self.cluster = api.Cluster(
            name=name,
            driver=driver.name,
            engine_makes_offers=driver.makes_offers,
            runs_images=driver.runs_images,
            is_default=is_default,
        )
        self.destroy_outcomes: dict[str, asyncio.Future[str]] = {}
        self._ignored: dict[str, str] = {}  # By host: the cluster that has its name.
        self._env = env
        self._record = record
        self.outbox = Outbox(env, record, self.cluster, driver)
        self.intake = Intake(env, record, self.cluster, self.outbox)
        self.surveys = Surveys(self.outbox, env.epoch)
        # Apps are checked against its features, even while its engine is away.
        before = env.store.load("cluster", api.Cluster).get(name)
        if before and before.driver == driver.name:
            self.cluster.features.CopyFrom(before.features)
        record.put_cluster(self.cluster)

    async def run_driver(self) -> None:
        await self.driver.run(self)

    def connected(self, all_hosts: Collection[str] | None = None) -> None:
        if all_hosts is not None:
            self.intake.retire_hosts_except(all_hosts)
        self._set_connected(True)
        self.outbox.catch_up()

    def disconnected(self) -> None:
        self._set_connected(False)
        self.outbox.discard()
        self.intake.forget_offers()
        self._record.tasks.forget_health(self._record.tasks.live_in(self.cluster.name))
        self._record.publish()

    def report(self, report: api.Report) -> None:
        if report.HasField("features") and report.features != self.cluster.features:
            self._take_features(report.features)
        if report.HasField("admission") and report.admission != self.cluster.admission:
            self.cluster.admission.CopyFrom(report.admission)
            self._record.put_cluster(self.cluster)
        for host in report.hosts:
            self.intake.take_host(copy_of(host))
        if report.hosts or report.removed_hosts:
            self._note_owners(report.hosts, report.removed_hosts)
        for name in report.removed_hosts:
            self.intake.remove_host(name)
        for offer_id in report.rescinded_offer_ids:
            self.intake.void_offer(offer_id)
        for offer in report.offers:
            self.intake.take_offer(copy_of(offer))
        if report.tasks:
            self.intake.take_statuses(report)
        for app in report.removed_workloads:
            self.intake.remove_workload(app)
        for workload in report.workloads:
            self.intake.take_workload(copy_of(workload))
        for outcome in report.destroy_outcomes:
            awaited = self.destroy_outcomes.get(outcome.reservation_id)
            if awaited and not awaited.done():
                awaited.set_result(outcome.refusal)
        self.surveys.answered(report.surveyed)

    async def preview_evictions(
        self, request: api.PreviewEvictionsRequest
    ) -> api.PreviewEvictionsResponse:
        """For those of the hosts that are this cluster's."""
        known = filter(None, map(self._record.hosts.get, dict.fromkeys(request.hosts)))
        hosts = [host.name for host in known if host.cluster == self.cluster.name]
        if not (hosts and self.cluster.features.evacuations):
            return api.PreviewEvictionsResponse()
        if not (self.cluster.connected and isinstance(self.driver, PreviewsEvictions)):
            return api.PreviewEvictionsResponse(unchecked_hosts=hosts)
        return await self.driver.preview_evictions(
            api.PreviewEvictionsRequest(hosts=hosts, evict_protected_on=request.evict_protected_on)
        )

    def _note_owners(self, reported: Sequence[api.Host], removed: Sequence[str]) -> None:
        """Host names are unique across clusters, so another's are ignored. Say that they are."""
        for name in removed:
            self._ignored.pop(name, None)
        for host in reported:
            self._ignored.pop(host.name, None)
            if (owner := self._record.hosts[host.name].cluster) != self.cluster.name:
                self._ignored[host.name] = owner
        warning = ""
        if self._ignored:
            host_name, owner = min(self._ignored.items())
            warning = (
                f"cluster {self.cluster.name} cannot use {counted(len(self._ignored), 'host')}, "
                f"such as {host_name}, since cluster {owner} has hosts of the same names"
            )
        if warning != self.cluster.warning:
            self.cluster.warning = warning
            self._record.put_cluster(self.cluster)
            if warning:
                self._env.events.record("cluster.hosts_ignored", warning)

    def _set_connected(self, connected: bool) -> None:
        self.cluster.connected = connected
        self._record.put_cluster(self.cluster)
        change = "connected" if connected else "disconnected"
        self._env.events.record(f"cluster.{change}", f"cluster {self.cluster.name} {change}")

    def _take_features(self, features: api.Features) -> None:
        self.cluster.features.CopyFrom(features)
        stored = api.Cluster(driver=self.cluster.driver, features=features)
        self._env.store.put("cluster", self.cluster.name, stored)
        self._record.put_cluster(self.cluster)
        self.outbox.pass_on_drains()
