"""The admission webhook that keeps evictions from getting round the SLA gate.

It grants none. It asks for the task to be moved, and answers 429, as a disruption budget would, so
that the caller keeps asking until the pod has gone. For guarded pods it hears of deletions too.
"""

import asyncio
import ssl
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import NamedTuple

from aiohttp import web

from changeover.internal.v1.kubernetes_pb2 import EvictionWebhookConfig
from changeover.runtime.environment import Environment
from changeover.specs.addresses import split_address
from changeover.specs.pods import Json

PATH = "/evictions"  # For our own pods.
GUARD_PATH = "/guard"

_RETRY_SECONDS = 5
_RELOAD_SECONDS = 60


class Request(NamedTuple):
    """An eviction of a pod, or else a deletion."""

    is_eviction: bool
    namespace: str
    name: str
    uid: str = ""  # An eviction need not say which pod of that name it means.
    user: str = ""
    is_dry_run: bool = False


Judge = Callable[[Request], str]  # Why not, or nothing.


def _request_in(asked: Json) -> Request | None:
    if asked.get("subResource") == "eviction":
        # `kubectl drain --dry-run=server` says so only here.
        options = asked.get("object", {}).get("deleteOptions") or {}
        uid = (options.get("preconditions") or {}).get("uid")
    elif asked.get("operation") == "DELETE":
        options, uid = {}, asked["oldObject"]["metadata"]["uid"]
    else:
        return None
    return Request(
        is_eviction=asked.get("subResource") == "eviction",
        namespace=str(asked["namespace"]),
        name=str(asked.get("name", "")),
        uid=str(uid or ""),
        user=str(asked.get("userInfo", {}).get("username", "someone")),
        is_dry_run=bool(asked.get("dryRun") or options.get("dryRun")),
    )


def answer(review: Json, judge: Judge) -> Json:
    request = _request_in(review["request"])
    refusal = judge(request) if request else ""
    response = {"uid": review["request"]["uid"], "allowed": not refusal}
    if refusal:
        code = HTTPStatus.TOO_MANY_REQUESTS.value
        response["status"] = {"code": code, "reason": "TooManyRequests", "message": refusal}
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}


async def serve(
    env: Environment, config: EvictionWebhookConfig, judges: Mapping[str, Judge]
) -> None:
    """`judges` are by path."""

    async def handle(request: web.Request) -> web.Response:
        try:
            return web.json_response(answer(await request.json(), judges[request.path]))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise web.HTTPBadRequest(text="expected an AdmissionReview") from None

    application = web.Application()
    for path in judges:
        application.router.add_post(path, handle)
    host, port = split_address(config.listen)
    while True:
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
        try:
            tls = _tls(config)
            await runner.setup()
            await web.TCPSite(runner, host.strip("[]"), port, ssl_context=tls).start()
            while True:
                await asyncio.sleep(_RELOAD_SECONDS)
                tls.load_cert_chain(config.certificate_file, config.key_file)  # It may be renewed.
        except OSError as error:
            env.log.error(
                "the eviction webhook cannot serve",
                listen=config.listen,
                certificate_file=config.certificate_file,
                reason=str(error),
            )
        finally:
            await runner.cleanup()
        await asyncio.sleep(_RETRY_SECONDS)


def _tls(config: EvictionWebhookConfig) -> ssl.SSLContext:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(config.certificate_file, config.key_file)
    if config.client_ca_file:
        tls.load_verify_locations(config.client_ca_file)
        tls.verify_mode = ssl.CERT_REQUIRED
    return tls
