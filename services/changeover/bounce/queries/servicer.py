"""The RPCs of BounceService that explain, foresee or calculate, and change nothing."""

from changeover import api
from changeover.appfiles.differences import differences
from changeover.bounce.apps import edits
from changeover.bounce.guard.statuses import GuardStatuses
from changeover.bounce.maintenance.drains import Drains
from changeover.bounce.maintenance.requests import asked_drain, known_hosts
from changeover.bounce.queries import explain, stateless
from changeover.bounce.queries.forecast import Forecaster
from changeover.bounce.registry import AppRegistry
from changeover.runtime.environment import Environment
from changeover.runtime.errors import not_found
from changeover.runtime.serving.dispatch import actor
from changeover.specs.policies import record_floor
from changeover.specs.predicates import copy_of


class QueryServicer:
    def __init__(
        self,
        env: Environment,
        apps: AppRegistry,
        drains: Drains,
        guarded: GuardStatuses,
        forecaster: Forecaster,
    ) -> None:
        self._env = env
        self._apps = apps
        self._mirror = apps.mirror
        self._drains = drains
        self._guarded = guarded
        self._forecaster = forecaster

    async def PlanApp(self, request: api.PlanAppRequest) -> api.PlanAppResponse:
        before, spec = await self._apps.admit(request.spec)
        edits.require_not_deleting(before)
        after = copy_of(before)
        edits.apply(after, spec, request.allow_rolled_back, actor.get(), self._env.clock())
        return api.PlanAppResponse(
            differences=differences(before.app.spec, after.app.spec),
            from_version=before.app.version,
            to_version=after.app.version,
            floor=record_floor(edits.sla_record(after.app)),
            forecast=await self._forecaster.of_app(after),
        )

    async def PlanDrain(self, request: api.PlanDrainRequest) -> api.PlanDrainResponse:
        # The one has a subset of the other's fields, under the same numbers.
        in_earnest = api.DrainHostsRequest.FromString(request.SerializeToString())
        asked = asked_drain(in_earnest, self._env.new_id(), actor.get(), self._env.clock())
        hosts = await known_hosts(request.hosts, self._mirror, self._drains.by_host)
        return api.PlanDrainResponse(forecast=await self._forecaster.of_drain(asked, hosts))

    async def Explain(self, request: api.ExplainRequest) -> api.ExplainResponse:
        name = request.name.removeprefix("host/")
        if name not in self._apps.states and name not in self._drains.by_host:
            await self._mirror.reach()
        host, drain = self._mirror.hosts.get(name), self._drains.by_host.get(name)
        if request.name in self._apps.states:
            app = self._apps.described(self._apps.states[name])
            return api.ExplainResponse(
                summary=explain.app_summary(app), blockers=app.status.blockers
            )
        if guarded := self._guarded.by_app.get(request.name):
            summary = explain.workload_summary(guarded)
            return api.ExplainResponse(summary=summary, blockers=guarded.blockers)
        if not (host or drain):
            known = [*self._apps.states, *self._guarded.by_app, *self._mirror.hosts]
            raise not_found("app or host", name, known)
        tasks = self._mirror.tasks_on(name)
        blockers = list(drain.blockers) if drain else []
        for evicted in dict.fromkeys(task.app for task in tasks if task.eviction_requested):
            status = self._apps.statuses.get(evicted, api.AppStatus())
            blockers += [blocker for blocker in status.blockers if blocker not in blockers]
        if drain is None or drain.state != api.Drain.STATE_DRAINING:  # Or it has them already.
            blockers += self._guarded.blockers_on(name)
        summary = explain.host_summary(host or api.Host(name=name), drain, tasks)
        return api.ExplainResponse(summary=summary, blockers=blockers)

    async def CategorizeTasks(
        self, request: api.CategorizeTasksRequest
    ) -> api.CategorizeTasksResponse:
        return stateless.categorize(request, self._env.clock())

    async def DecideBounce(self, request: api.DecideBounceRequest) -> api.DecideBounceResponse:
        return stateless.decide(request)
