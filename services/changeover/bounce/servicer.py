"""The RPCs that read, change and wait for apps."""

import asyncio
from collections.abc import AsyncIterator, Callable

from changeover import api
from changeover.appfiles.differences import differences
from changeover.bounce.alerts.loop import AlertLoop
from changeover.bounce.apps import admission, canary_steps, edits, rollouts
from changeover.bounce.apps.rollouts import PendingEvent
from changeover.bounce.registry import AppRegistry
from changeover.internal.v1.state_pb2 import AppState
from changeover.runtime.environment import Environment
from changeover.runtime.errors import Code, ServiceError, not_found, refused
from changeover.runtime.rpc.paging import page
from changeover.runtime.rpc.request_ids import RequestIds
from changeover.runtime.rpc.watch import Part
from changeover.runtime.serving.dispatch import actor
from changeover.specs.apps import check_monitoring
from changeover.specs.outcomes import change_of, last_change_of, outcome_of
from changeover.specs.policies import check_force, freezes_in, freezes_on
from changeover.specs.predicates import copy_of
from changeover.specs.units import nanos
from changeover.specs.validation import Problems, invalid

_LONGEST_REASON = 1024
# These decide how a deploy ends, so it is still the deploy that is waited for.
_STEERING = (api.SteerRolloutRequest, api.RollBackAppRequest, api.PromoteCanaryRequest)


class AppServicer:
    def __init__(
        self, env: Environment, apps: AppRegistry, alerts: AlertLoop, request_ids: RequestIds
    ) -> None:
        self._env = env
        self._apps = apps
        self._alerts = alerts
        self._mirror = apps.mirror
        self._request_ids = request_ids
        self._waiters: dict[str, asyncio.Event] = {}  # By app.
        apps.listeners.append(self._wake_waiters)

    # Apps

    async def ApplyApp(self, request: api.ApplyAppRequest) -> api.ApplyAppResponse:
        before, spec = await self._apps.admit(request.spec)
        if self._request_ids.is_repeat(spec.name, request):
            return api.ApplyAppResponse(app=self._as_it_is(spec.name))
        if (
            request.HasField("expected_revision")
            and request.expected_revision != before.app.revision
        ):
            message = (
                f"{spec.name} is at revision {before.app.revision}, not {request.expected_revision}"
            )
            raise ServiceError(Code.ABORTED, message, "STALE_REVISION")
        app = self._edit(
            spec.name,
            request,
            lambda state, now: edits.apply(
                state, spec, request.allow_rolled_back, actor.get(), now
            ),
            keep=not request.validate_only,
            before=before,
        )
        if not request.validate_only:
            self._alerts.clear_report(spec.name)
        return api.ApplyAppResponse(
            app=app,
            differences=differences(before.app.spec, app.spec),
            warnings=[] if before.app.version else self._apps.deleted.warnings_for_new(spec.name),
        )

    async def GetApp(self, request: api.GetAppRequest) -> api.GetAppResponse:
        return api.GetAppResponse(app=self._apps.described(self._apps.named(request.name)))

    async def ListApps(self, request: api.ListAppsRequest) -> api.ListAppsResponse:
        states = self._apps.states
        apps, token = page(states, request, lambda name: self._apps.described(states[name]))
        return api.ListAppsResponse(apps=apps, next_page_token=token)

    def WatchApps(self, request: api.WatchAppsRequest) -> AsyncIterator[api.WatchAppsResponse]:
        states, wanted = self._apps.states, set(request.names)

        def describe(part: Part[str]) -> api.WatchAppsResponse:
            names = [name for name in part.keys if not wanted or name in wanted]
            return api.WatchAppsResponse(
                snapshot=part.snapshot,
                more=part.more,
                apps=[self._apps.described(states[name]) for name in names if name in states],
                removed_names=[name for name in names if name not in states],
            )

        return self._apps.feed.watch(states.keys, describe)

    async def ScaleApp(self, request: api.ScaleAppRequest) -> api.ScaleAppResponse:
        if request.HasField("instances") == request.HasField("by"):
            raise invalid("instances", "is required, or else `by`, but not both")

        def scale(state: AppState, _: int) -> PendingEvent | None:
            if request.HasField("by"):
                return edits.scale_by(state, request.by)
            return edits.scale(state, request.instances)

        return api.ScaleAppResponse(app=self._edit(request.name, request, scale))

    async def RestartApp(self, request: api.RestartAppRequest) -> api.RestartAppResponse:
        app = self._edit(request.name, request, lambda s, now: edits.restart(s, actor.get(), now))
        return api.RestartAppResponse(app=app)

    async def DeleteApp(self, request: api.DeleteAppRequest) -> api.DeleteAppResponse:
        self._alerts.clear_report(request.name)
        app = self._edit(request.name, request, edits.delete, while_deleting=True)
        return api.DeleteAppResponse(app=app)

    async def UndeleteApp(self, request: api.UndeleteAppRequest) -> api.UndeleteAppResponse:
        name = request.name
        if self._request_ids.is_repeat(name, request):
            return api.UndeleteAppResponse(app=self._as_it_is(name))
        await self._mirror.reach()
        state = self._apps.states.get(name)
        if state and state.is_releasing_data:
            raise ServiceError(Code.UNAVAILABLE, f"{name} is nearly gone; try again", "DELETING")
        if not (state and state.app.deleting and request.uid in ("", state.app.uid)):
            state = await self._recover(name, request.uid)
        app = self._edit(
            name, request, lambda s, _: edits.undelete(s), while_deleting=True, before=state
        )
        self._apps.deleted.drop(app.uid)
        return api.UndeleteAppResponse(app=app)

    async def ReportDeployFailure(
        self, request: api.ReportDeployFailureRequest
    ) -> api.ReportDeployFailureResponse:
        with Problems() as problems:
            problems.name("name", request.name)
            problems.text("message", request.message, 8192)
            problems.text("cluster", request.cluster, 128)
            check_monitoring(request.monitoring, problems.under("monitoring"))
        self._alerts.report(request)
        return api.ReportDeployFailureResponse()

    async def ReplaceTask(self, request: api.ReplaceTaskRequest) -> api.ReplaceTaskResponse:
        force = copy_of(request.force) if request.HasField("force") else None
        if force is not None:
            with Problems("force") as problems:
                check_force(force, problems)
            force.actor = force.actor or actor.get()
        await self._mirror.reach()
        task = self._mirror.tasks.get(request.task_id)
        if task is None:
            raise not_found("task", request.task_id)
        if not self._apps.owns(task):
            raise refused("OTHER_OWNER", f"{task.id} belongs to another scheduler")

        def mark(state: AppState, _: int) -> PendingEvent:
            if not self._mirror.live_task(task.id):
                raise refused("TASK_ENDED", f"{task.id} has ended already")
            return edits.mark_for_replacement(state, task.id, force)

        app = self._edit(task.app, request, mark, while_deleting=True)
        return api.ReplaceTaskResponse(app=app)

    # Rollouts

    async def SteerRollout(self, request: api.SteerRolloutRequest) -> api.SteerRolloutResponse:
        with Problems() as problems:
            problems.enum("action", api.SteerRolloutRequest.Action, request.action, required=True)
            problems.text("reason", request.reason, _LONGEST_REASON)
        app = self._edit(
            request.name,
            request,
            lambda state, now: rollouts.steer(state, request.action, request.reason, now),
        )
        return api.SteerRolloutResponse(app=app, finished=not rollouts.is_live(app.rollout))

    async def RollBackApp(self, request: api.RollBackAppRequest) -> api.RollBackAppResponse:
        with Problems() as problems:
            problems.text("reason", request.reason, _LONGEST_REASON)
        reason = request.reason or f"{actor.get()} asked for it"
        gate = api.GetFreezeResponse()
        if request.despite_freeze:
            gate = await self._env.peers.sla().GetFreeze(api.GetFreezeRequest())

        def roll_back(state: AppState, now: int) -> PendingEvent | None:
            event = rollouts.roll_back(state, request.version, reason, actor.get(), now)
            if freezes := freezes_on(request.name, freezes_in(gate), now):
                latest = max(freezes, key=lambda freeze: nanos(freeze.time))
                return rollouts.pass_freeze(state.app, latest, event)
            return event

        return api.RollBackAppResponse(app=self._edit(request.name, request, roll_back))

    async def ListRollouts(self, request: api.ListRolloutsRequest) -> api.ListRolloutsResponse:
        state = self._apps.named(request.name)
        return api.ListRolloutsResponse(
            name=request.name,
            rollouts=[state.app.rollout, *reversed(state.history)],
            versions={name: version.task for name, version in state.versions.items()},
        )

    async def PromoteCanary(self, request: api.PromoteCanaryRequest) -> api.PromoteCanaryResponse:
        app = self._edit(request.name, request, lambda s, _: canary_steps.promote(s, request.all))
        return api.PromoteCanaryResponse(app=app)

    async def WaitForApp(self, request: api.WaitForAppRequest) -> api.WaitForAppResponse:
        name, change = request.name, request.change
        if not request.HasField("change"):
            change = copy_of(last_change_of(self._apps.named(name).app))
        elif not (change.uid and change.version):
            raise invalid("change", "must be the `last_change` of an app that a write returned")
        while True:
            state = self._apps.states.get(name)
            app = self._apps.described(state) if state else None
            if outcome := outcome_of(name, change, app):
                return api.WaitForAppResponse(
                    outcome=outcome.kind, message=outcome.message, app=app
                )
            await self._waiters.setdefault(name, asyncio.Event()).wait()

    def _wake_waiters(self, name: str) -> None:
        if waiters := self._waiters.pop(name, None):
            waiters.set()

    def _edit(
        self,
        name: str,
        request: object,
        change: Callable[[AppState, int], PendingEvent | None],
        keep: bool = True,
        while_deleting: bool = False,
        before: AppState | None = None,
    ) -> api.App:
        """Make a change on a copy, so that one that fails half way changes nothing."""
        if self._request_ids.is_repeat(name, request):
            return self._as_it_is(name)
        before = before or self._apps.named(name)
        if not while_deleting:
            edits.require_not_deleting(before)
        after = copy_of(before)
        event = change(after, self._env.clock())
        if keep:  # Even if it changes nothing now: a late copy of it could undo a later change.
            self._request_ids.keep(name, request)
        if after != before:
            after.app.revision += 1
            is_same_rollout = after.app.rollout.number == before.app.rollout.number
            if not (isinstance(request, _STEERING) and is_same_rollout):
                after.app.last_change.CopyFrom(change_of(after.app))
            if keep:
                self._apps.save(after, event, actor.get())
        return self._apps.described(after)

    async def _recover(self, name: str, uid: str) -> AppState:
        """A deleted app, with its claims held again."""

        def require_name_is_free() -> None:
            if name in self._apps.states:
                message = (
                    f"there is an app {name} now; to bring back an earlier one, delete it first"
                )
                raise ServiceError(Code.ALREADY_EXISTS, message)
            admission.check_among(state.app.spec, self._apps.states, self._apps.graph, self._mirror)

        if name in self._apps.states and not uid:
            raise ServiceError(Code.ALREADY_EXISTS, f"{name} is not deleted")
        state = self._apps.deleted.find(name, uid)
        require_name_is_free()
        request = api.RestoreClaimsRequest(app=name, app_uid=state.app.uid)
        if not (await self._env.peers.offers().RestoreClaims(request)).claims:
            raise ServiceError(Code.NOT_FOUND, f"the data of {name} has been destroyed")
        require_name_is_free()
        return state

    def _as_it_is(self, name: str) -> api.App:
        """The answer to a repeated request. The app may have been deleted since."""
        state = self._apps.states.get(name)
        return (
            self._apps.described(state)
            if state
            else api.App(spec=api.AppSpec(name=name), deleting=True)
        )
