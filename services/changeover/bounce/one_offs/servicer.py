"""The RPCs of OneOffService."""

from changeover import api
from changeover.bounce.apps import edits, rollouts
from changeover.bounce.one_offs import step
from changeover.bounce.one_offs.registry import OneOffs
from changeover.bounce.registry import AppRegistry
from changeover.runtime.errors import refused
from changeover.runtime.rpc.paging import page
from changeover.runtime.rpc.request_ids import RequestIds
from changeover.runtime.serving.dispatch import actor
from changeover.specs.apps import check_one_off
from changeover.specs.units import HOUR, nanos
from changeover.specs.validation import Problems

_USUAL_TIMEOUT = HOUR


class OneOffServicer:
    """Stores what is asked for. The loop does the rest."""

    def __init__(self, apps: AppRegistry, one_offs: OneOffs, request_ids: RequestIds) -> None:
        self._apps = apps
        self._one_offs = one_offs
        self._request_ids = request_ids

    async def StartOneOff(self, request: api.StartOneOffRequest) -> api.StartOneOffResponse:
        with Problems() as problems:
            check_one_off(request, problems)
        if self._request_ids.is_repeat(request.name, request):
            for known in self._one_offs.of(request.name):
                if known.request_id == request.request_id:
                    return api.StartOneOffResponse(one_off=known.one_off)
            raise refused("ONE_OFF_FORGOTTEN", "it has been run, and its result is no longer kept")
        app = self._apps.named(request.name)
        edits.require_not_deleting(app)
        version = app.app.version
        if rollouts.was_given_up(app.app.rollout):
            version = rollouts.last_good_version(app) or version
        timeout = nanos(request.timeout) or _USUAL_TIMEOUT
        state = self._one_offs.create(app, version, request.command, timeout, actor.get())
        state.request_id = request.request_id
        self._one_offs.save(state)
        self._request_ids.keep(request.name, request)
        return api.StartOneOffResponse(one_off=state.one_off)

    async def GetOneOff(self, request: api.GetOneOffRequest) -> api.GetOneOffResponse:
        return api.GetOneOffResponse(one_off=self._one_offs.named(request.id).one_off)

    async def ListOneOffs(self, request: api.ListOneOffsRequest) -> api.ListOneOffsResponse:
        states = self._one_offs.of(request.app) if request.app else self._one_offs.by_id.values()
        found = {state.one_off.id: state.one_off for state in states}
        one_offs, token = page(found, request, found.__getitem__)
        return api.ListOneOffsResponse(one_offs=one_offs, next_page_token=token)

    async def CancelOneOff(self, request: api.CancelOneOffRequest) -> api.CancelOneOffResponse:
        state = self._one_offs.named(request.id)
        if step.is_live(state.one_off) and not state.one_off.stop_reason:
            state.one_off.stop_reason = f"was cancelled by {actor.get()}"
            self._one_offs.save(state)
        return api.CancelOneOffResponse(one_off=state.one_off)
