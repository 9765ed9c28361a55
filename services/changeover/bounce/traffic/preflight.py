"""Looks at an app's balancers before anything is deployed, and changes nothing."""

import asyncio

from changeover import api
from changeover.bounce.traffic.balancer import BalancerError
from changeover.bounce.traffic.haproxy_api import Backend
from changeover.bounce.traffic.haproxy_file import ServerFile
from changeover.runtime.auth.audit import token_role
from changeover.runtime.auth.roles import OPERATORS
from changeover.specs.traffic import has_balancer


async def check_balancer(spec: api.AppSpec, forecast: api.Forecast) -> None:
    """Add what would keep every task from being admitted, or say that this is unknown."""
    if not has_balancer(spec.drain):
        return
    if spec.drain.method != api.DrainSettings.METHOD_HAPROXY:
        forecast.caveats.append(f"the balancer of {spec.name} can only be asked about a task")
    elif token_role.get() not in OPERATORS:  # A reader must not choose what we connect to.
        forecast.caveats.append(f"the HAProxy of {spec.name} is checked only for an operator")
    elif blockers := await _haproxy_blockers(spec):
        forecast.finishes = False
        forecast.blockers.extend(blockers)
    elif spec.task.haproxy_server_options:
        forecast.caveats.append("HAProxy judges haproxy_server_options only when a task is added")


async def _haproxy_blockers(spec: api.AppSpec) -> list[api.Blocker]:
    settings = spec.drain.haproxy
    looks = [_socket_trouble(Backend(address, settings.backend)) for address in settings.sockets]
    if settings.server_file:
        looks.append(_file_trouble(ServerFile(settings.server_file, spec.name, settings.backend)))
    return [
        api.Blocker(kind=api.Blocker.KIND_BALANCER, app=spec.name, message=trouble, stuck=True)
        for trouble in await asyncio.gather(*looks)
        if trouble
    ]


async def _socket_trouble(backend: Backend) -> str:
    try:
        await backend.servers()
        if backend.algorithm == "static-rr":
            raise BalancerError("`balance static-rr` lets no server be added at run time")
        if not await backend.may_be_changed():
            raise BalancerError("the socket needs `level admin`")
    except BalancerError as error:
        return f"HAProxy at {backend.address}: {error}"
    return ""


async def _file_trouble(file: ServerFile) -> str:
    try:
        await asyncio.to_thread(file.check)
    except BalancerError as error:
        return f"HAProxy's server_file {error}"
    return ""
