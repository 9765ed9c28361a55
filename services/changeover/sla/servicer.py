"""The RPCs of SlaService."""

from collections.abc import AsyncIterator

from changeover import api
from changeover.runtime.environment import Environment
from changeover.runtime.errors import Code, ServiceError, not_found, refused
from changeover.runtime.rpc.paging import page
from changeover.runtime.rpc.request_ids import RequestIds
from changeover.runtime.rpc.watch import Part
from changeover.runtime.serving.dispatch import actor
from changeover.sla import permits, validation
from changeover.sla.approvals import Approvals
from changeover.sla.executor import Executor
from changeover.sla.freezes import Freezes
from changeover.sla.gate import Gate
from changeover.sla.ledger import NO_TASK, is_granted
from changeover.sla.stateless import evaluate
from changeover.sla.waiting_kills import WaitingKills
from changeover.specs.policies import (
    check_budget,
    complete_record,
)
from changeover.specs.predicates import copy_of
from changeover.specs.units import timestamp
from changeover.specs.validation import Problems


class SlaServicer:
    def __init__(
        self,
        env: Environment,
        gate: Gate,
        approvals: Approvals,
        kills: WaitingKills,
        executor: Executor,
        freezes: Freezes,
    ) -> None:
        self._env = env
        self._gate = gate
        self._ledger = gate.ledger
        self._mirror = gate.mirror
        self._approvals = approvals
        self._kills = kills
        self._executor = executor
        self._freezes = freezes
        self._request_ids = RequestIds(env.store)

    # Records and budgets

    async def SetAppRecord(self, request: api.SetAppRecordRequest) -> api.SetAppRecordResponse:
        record = copy_of(request.record)
        with Problems("record") as problems:
            complete_record(record, problems)
        self._require_owner(record.app, record.owner)
        if request.HasField("expected_version"):
            self._require_version(record.app, request.expected_version)
        record.version = self._version_of(record.app) + 1
        before = self._ledger.records.get(record.app, api.AppRecord())
        self._ledger.put_record(record)
        if record.own_tasks_only != before.own_tasks_only:
            self._mirror.refresh_app(record.app)
        self._gate.record_changed(record.app)
        return api.SetAppRecordResponse(record=record)

    async def GetAppRecord(self, request: api.GetAppRecordRequest) -> api.GetAppRecordResponse:
        await self._mirror.reach()
        app = self._gate.assess().availability(request.app)
        if app is None:
            raise not_found("record of the app", request.app, self._ledger.records)
        return api.GetAppRecordResponse(record=app.record, floor=app.floor, available=app.available)

    async def ListAppRecords(
        self, request: api.ListAppRecordsRequest
    ) -> api.ListAppRecordsResponse:
        records, token = page(self._ledger.records, request, self._ledger.records.__getitem__)
        return api.ListAppRecordsResponse(records=records, next_page_token=token)

    async def DeleteAppRecord(
        self, request: api.DeleteAppRecordRequest
    ) -> api.DeleteAppRecordResponse:
        self._require_owner(request.app, request.owner)
        self._ledger.delete_record(request.app)
        self._mirror.refresh_app(request.app)
        self._gate.record_changed(request.app)
        return api.DeleteAppRecordResponse()

    async def SetBudget(self, request: api.SetBudgetRequest) -> api.SetBudgetResponse:
        budget = copy_of(request.budget)
        with Problems("budget") as problems:
            check_budget(budget, problems)
        if self._request_ids.is_repeat(f"budget/{budget.name}", request):
            return api.SetBudgetResponse(budget=budget)
        self._request_ids.keep(f"budget/{budget.name}", request)
        if self._ledger.budgets.get(budget.name) != budget:
            self._ledger.set_budget(budget.name, budget)
            allows = f"{budget.max_unavailable} unavailable among {', '.join(budget.apps)}"
            self._changed("budget.set", f"budget {budget.name} allows {allows}")
        return api.SetBudgetResponse(budget=budget)

    async def ListBudgets(self, request: api.ListBudgetsRequest) -> api.ListBudgetsResponse:
        await self._mirror.reach()
        budgets, token = page(self._ledger.budgets, request, self._ledger.budgets.__getitem__)
        assessment, response = self._gate.assess(), api.ListBudgetsResponse(next_page_token=token)
        for budget in budgets:
            response.budgets.add(budget=budget, unavailable=assessment.use_of(budget).unavailable)
        return response

    async def DeleteBudget(self, request: api.DeleteBudgetRequest) -> api.DeleteBudgetResponse:
        if self._request_ids.is_repeat(f"budget/{request.name}", request):
            return api.DeleteBudgetResponse()
        if request.name not in self._ledger.budgets:
            raise not_found("budget", request.name, self._ledger.budgets)
        self._request_ids.keep(f"budget/{request.name}", request)
        self._ledger.set_budget(request.name, None)
        self._changed("budget.deleted", f"budget {request.name} was deleted")
        return api.DeleteBudgetResponse()

    # Questions

    async def CheckRemovals(self, request: api.CheckRemovalsRequest) -> api.CheckRemovalsResponse:
        return api.CheckRemovalsResponse(verdicts=permits.check(request, self._gate))

    async def PreviewRemovals(
        self, request: api.PreviewRemovalsRequest
    ) -> api.PreviewRemovalsResponse:
        validation.complete_preview(request)
        await self._mirror.reach()
        return permits.preview(request, self._gate)

    async def EvaluatePolicy(
        self, request: api.EvaluatePolicyRequest
    ) -> api.EvaluatePolicyResponse:
        return evaluate(request, self._env.clock())

    # Removals

    async def AcquirePermits(
        self, request: api.AcquirePermitsRequest
    ) -> api.AcquirePermitsResponse:
        await self._mirror.reach(request.min_revision)
        await self._gate.survey_hosts()
        asked = self._asked_permits(request, kill=False)
        verdicts = await permits.acquire(asked, self._gate, self._approvals)
        return api.AcquirePermitsResponse(verdicts=verdicts)

    async def KillTasks(self, request: api.KillTasksRequest) -> api.KillTasksResponse:
        await self._mirror.reach(request.min_revision)
        await self._gate.survey_hosts()
        asked = self._asked_permits(request, kill=True)
        named = {permit.task_id for permit in asked}
        for app in request.apps:
            waiting = self._ledger.waiting(app.app) if app.cancel_others else []
            others = [p for p in waiting if p.holder == request.holder and p.task_id not in named]
            self._executor.release(others, request.holder)
        held = self._kills.kill(asked)
        await self._executor.advance([p.task_id for p in held if is_granted(p)])
        return api.KillTasksResponse(permits=held, revision=self._mirror.revision)

    async def ReleasePermits(
        self, request: api.ReleasePermitsRequest
    ) -> api.ReleasePermitsResponse:
        found = filter(None, map(self._executor.permit_to_release, dict.fromkeys(request.task_ids)))
        held = [permit for permit in found if request.holder in ("", permit.holder)]
        released = [permit for permit in held if permit.state != api.Permit.STATE_KILLING]
        response = api.ReleasePermitsResponse(
            released_task_ids=[permit.task_id for permit in released],
            killing_task_ids=[p.task_id for p in held if p.state == api.Permit.STATE_KILLING],
        )
        self._executor.release(released, actor.get())
        await self._executor.advance(response.released_task_ids)
        response.revision.CopyFrom(self._mirror.revision)
        return response

    async def ListPermits(self, request: api.ListPermitsRequest) -> api.ListPermitsResponse:
        held = self._ledger.permits
        ids = (permit.task_id for permit in held.values() if request.app in ("", permit.app))
        permits, token = page(ids, request, held.__getitem__)
        return api.ListPermitsResponse(permits=permits, next_page_token=token)

    async def SetFreeze(self, request: api.SetFreezeRequest) -> api.SetFreezeResponse:
        with Problems() as problems:
            problems.text("reason", request.reason, 1024)
            problems.time("until_time", request.until_time)
            if request.app:
                problems.name("app", request.app)
        if not self._request_ids.is_repeat("freeze", request):
            if request.frozen:
                self._freezes.freeze(request, actor.get())
            else:
                self._freezes.lift(request.app, actor.get())
            self._request_ids.keep("freeze", request)
        return api.SetFreezeResponse(freeze=self._ledger.freezes.get(request.app))

    async def GetFreeze(self, _: api.GetFreezeRequest) -> api.GetFreezeResponse:
        return api.GetFreezeResponse(
            freeze=self._ledger.freezes.get(""), app_freezes=self._freezes.of_single_apps()
        )

    def WatchGate(self, _: api.WatchGateRequest) -> AsyncIterator[api.WatchGateResponse]:
        listed = self._ledger.for_holders_to_stop

        def describe(part: Part[str]) -> api.WatchGateResponse:
            return api.WatchGateResponse(
                snapshot=part.snapshot,
                more=part.more,
                freeze=self._ledger.freezes.get(""),
                app_freezes=self._freezes.of_single_apps(),
                permits=[listed[key] for key in part.keys if key in listed],
                removed_task_ids=[key for key in part.keys if key not in listed and key != NO_TASK],
            )

        return self._ledger.feed.watch(listed.keys, describe)

    def _asked_permits(
        self, request: api.AcquirePermitsRequest | api.KillTasksRequest, kill: bool
    ) -> list[api.Permit]:
        validation.complete_removals(request, self._mirror)
        for app in request.apps:
            if app.record_version:
                self._require_version(app.app, app.record_version)
        asked, now = [], timestamp(self._env.clock())
        for app in request.apps:
            falls_back = app.HasField("fallback_policy") and app.app not in self._ledger.records
            if falls_back:
                self._ledger.use_fallback_size(app.app, len(self._mirror.table.task_ids(app.app)))
            common = api.Permit(
                app=app.app,
                holder=request.holder,
                state=api.Permit.STATE_WAITING,
                kill=kill,
                request_time=now,
                fallback_policy=app.fallback_policy if falls_back else None,
            )
            asked += [self._permit_for(removal, common) for removal in app.removals[:]]
        return asked

    def _permit_for(self, removal: api.Removal, common: api.Permit) -> api.Permit:
        permit, task_id = copy_of(common), removal.task_id
        permit.task_id, permit.cause = task_id, removal.cause
        if task := self._mirror.tasks.get(task_id):
            permit.host = task.host
        if removal.HasField("force"):
            permit.force.CopyFrom(removal.force)
            permit.force.actor = permit.force.actor or actor.get()
        if removal.HasField("force_time"):
            permit.force_time.CopyFrom(removal.force_time)
        return permit

    def _version_of(self, app: str) -> int:
        return self._ledger.records[app].version if app in self._ledger.records else 0

    def _require_version(self, app: str, cited: int) -> None:
        if cited != (version := self._version_of(app)):
            message = f"the record of {app} is at version {version}, not {cited}"
            raise ServiceError(Code.ABORTED, message, "STALE_RECORD")

    def _require_owner(self, app: str, owner: str) -> None:
        known = self._ledger.records.get(app)
        if known and known.owner != owner:
            raise refused("OTHER_OWNER", f"{app} belongs to the scheduler {known.owner}")

    def _changed(self, kind: str, message: str) -> None:
        self._env.events.record(kind, message, actor=actor.get())
        self._gate.review_everything()
