"""The HTTP server: the static files, signing in, one stream of topics for each page, and calls."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

from aiohttp import web

from changeover.runtime.config.home import SetupError, checked_token
from changeover.runtime.config.tls import Tls
from changeover.runtime.errors import Code, ServiceError
from changeover.web import calls
from changeover.web.listener import Listener
from changeover.web.protection import add_headers, protection
from changeover.web.sessions import RECHECK_SECONDS, Session, Sessions, signed_out
from changeover.web.topics import Topics, Viewer
from changeover.web.upstream import Caller, Upstream

STATIC = Path(__file__).with_name("static")
KEY_HEADER = "Changeover-Session-Key"
_CONTENT_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
_MOST_REQUEST_BYTES = 64 * 1024
_MOST_TOPICS_A_PAGE = 32
_LONGEST_TOPIC = 400
_LONGEST_TOKEN = 4096
_HEARTBEAT_SECONDS = 2
_BATCH_SECONDS = 0.2


async def serve(listener: Listener, addresses: Mapping[str, str], tls: Tls | None) -> None:
    """Until it is cancelled. `tls` is for calling the services."""
    upstream, topics = Upstream(addresses, tls), Topics()
    handlers = _Handlers(upstream, topics, cookie_name=f"changeover-{listener.port}")
    app = web.Application(
        middlewares=[protection(listener.names)], client_max_size=_MOST_REQUEST_BYTES
    )
    app.on_response_prepare.append(add_headers)
    app.router.add_post("/api/sign-in", handlers.sign_in)
    app.router.add_post("/api/sign-out", handlers.sign_out)
    app.router.add_post("/api/watch", handlers.watch)
    app.router.add_post("/api/call/{method}", handlers.call)
    app.router.add_get("/{path:.*}", handlers.file)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener.socket, ssl_context=listener.tls).start()
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()
        await topics.close()
        await upstream.close()


class _Handlers:
    def __init__(self, upstream: Upstream, topics: Topics, cookie_name: str) -> None:
        self._upstream = upstream
        self._topics = topics
        self._cookie_name = cookie_name
        self._sessions = Sessions()
        self._files = {
            file.relative_to(STATIC).as_posix(): (file.read_bytes(), _CONTENT_TYPES[file.suffix])
            for file in STATIC.rglob("*")
            if file.suffix in _CONTENT_TYPES
        }

    async def file(self, request: web.Request) -> web.Response:
        if not (found := self._files.get(request.match_info["path"] or "index.html")):
            raise web.HTTPNotFound
        return web.Response(body=found[0], headers={"Content-Type": found[1]})

    async def sign_in(self, request: web.Request) -> web.Response:
        given = str((await _fields_of(request)).get("token", ""))
        try:
            caller = Caller(self._upstream, checked_token(given[:_LONGEST_TOKEN], "it"))
        except SetupError:
            raise _bad_request("a token is one line of ASCII") from None
        await caller.check_token()
        session = self._sessions.begin(caller)
        response = web.json_response({"key": session.key})
        is_secure = request.headers["Origin"].startswith("https:")  # A proxy may have ended TLS.
        response.set_cookie(
            self._cookie_name, session.cookie, httponly=True, samesite="Strict", secure=is_secure
        )
        return response

    async def sign_out(self, request: web.Request) -> web.Response:
        self._sessions.end(self._session_of(request))
        response = web.json_response({})
        response.del_cookie(self._cookie_name)
        return response

    async def call(self, request: web.Request) -> web.Response:
        session, method = self._session_of(request), request.match_info["method"]
        answer = await calls.make(session.caller, method, await _fields_of(request))
        if calls.CALLS[method].is_write:
            self._topics.refresh(session)
        return web.json_response(answer)

    async def watch(self, request: web.Request) -> web.StreamResponse:
        """Answers with a line of JSON for each batch of news, and one every few seconds anyway."""
        session, names = self._session_of(request), _topics_in(await _fields_of(request))
        await session.keep_alive()
        if session.has_ended:
            raise signed_out()
        headers = {"Content-Type": "application/x-ndjson", "X-Accel-Buffering": "no"}
        response = web.StreamResponse(headers=headers)
        with self._topics.viewing(session, names) as viewer, contextlib.suppress(ConnectionError):
            await response.prepare(request)
            async with _kept_alive(session):
                while not session.has_ended:
                    await response.write(_line_for(viewer))
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(viewer.woken.wait(), _HEARTBEAT_SECONDS)
                    await asyncio.sleep(_BATCH_SECONDS if viewer.has_seen_all else 0)
        return response

    def _session_of(self, request: web.Request) -> Session:
        cookie = request.cookies.get(self._cookie_name, "")
        return self._sessions.find(cookie, request.headers.get(KEY_HEADER, ""))


@contextlib.asynccontextmanager
async def _kept_alive(session: Session) -> AsyncIterator[None]:
    """Beside the stream, whose heartbeats must not wait for a slow service."""

    async def keep() -> None:
        while True:
            await asyncio.sleep(RECHECK_SECONDS)
            await session.keep_alive()

    task = asyncio.create_task(keep())
    try:
        yield
    finally:
        task.cancel()


def _line_for(viewer: Viewer) -> bytes:
    # With our time, since a laptop's clock may be minutes off.
    return f'{{"now":{time.time() * 1000:.0f},"news":[{",".join(viewer.take_news())}]}}\n'.encode()


async def _fields_of(request: web.Request) -> dict[str, Any]:
    try:
        fields = await request.json()
    except (ValueError, LookupError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise _bad_request("the request must be a JSON object")
    return fields


def _topics_in(fields: dict[str, Any]) -> list[str]:
    names = fields.get("topics")
    if not isinstance(names, list) or len(names) > _MOST_TOPICS_A_PAGE:
        raise _bad_request(f"`topics` must be a list of at most {_MOST_TOPICS_A_PAGE}")
    for name in names:
        if not (isinstance(name, str) and name.isprintable() and len(name) <= _LONGEST_TOPIC):
            raise _bad_request("that is not the name of anything")
    return names


def _bad_request(message: str) -> ServiceError:
    return ServiceError(Code.INVALID_ARGUMENT, message)
