"""The calls that a viewer makes in person. Each has that viewer's token, and is not shared."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from google.protobuf import json_format
from google.protobuf.message import Message

from changeover import api
from changeover.runtime.errors import Code, ServiceError, not_found
from changeover.web.upstream import Caller


class Call(NamedTuple):
    """One RPC that the page may make."""

    request_type: type[Message]
    stub_of: Callable[[Caller], Any]
    is_write: bool = True


# Only these, so that a session cannot do all that its token can, such as run a command.
CALLS = {
    "SteerRollout": Call(api.SteerRolloutRequest, lambda caller: caller.bounce),
    "RollBackApp": Call(api.RollBackAppRequest, lambda caller: caller.bounce),
    "PromoteCanary": Call(api.PromoteCanaryRequest, lambda caller: caller.rollouts),
    "DrainHosts": Call(api.DrainHostsRequest, lambda caller: caller.bounce),
    "UndrainHosts": Call(api.UndrainHostsRequest, lambda caller: caller.bounce),
    "SteerRun": Call(api.SteerRunRequest, lambda caller: caller.maintenance),
    "SetFreeze": Call(api.SetFreezeRequest, lambda caller: caller.sla),
    "PlanDrain": Call(api.PlanDrainRequest, lambda caller: caller.bounce, is_write=False),
    "ReadLog": Call(api.ReadLogRequest, lambda caller: caller.cluster, is_write=False),
}
_TIMEOUT_SECONDS = 60


async def make(caller: Caller, method: str, fields: dict[str, Any]) -> dict[str, Any]:
    """A write answers with nothing, since its reply would carry the app's secrets."""
    if method not in CALLS:
        raise not_found("call", method)
    call = CALLS[method]
    try:
        request = json_format.ParseDict(fields, call.request_type())
    except (json_format.ParseError, ValueError, TypeError) as error:
        raise ServiceError(Code.INVALID_ARGUMENT, str(error)) from None
    rpc: Callable[..., Awaitable[Message]] = getattr(call.stub_of(caller), method)
    response = await rpc(request, timeout=_TIMEOUT_SECONDS)
    return {} if call.is_write else json_format.MessageToDict(response)
