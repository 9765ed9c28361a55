"""What every request must pass and every response carries, and how errors reach the browser."""

from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from changeover.runtime.errors import Code, ServiceError

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no policy allowed, the browser itself refuses to turn a string into markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_STATUSES = {
    Code.INVALID_ARGUMENT: 400,
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.INTERNAL: 500,
    Code.UNIMPLEMENTED: 501,
    Code.UNAVAILABLE: 503,
    Code.DEADLINE_EXCEEDED: 504,
}
_CONFLICT = 409


def protection(names: Collection[str]) -> Middleware:
    @web.middleware
    async def protect(request: web.Request, handler: Handler) -> web.StreamResponse:
        host = request.headers.get("Host", "").lower()
        # Another site can point its own name at this address, and would then be our origin.
        if host not in names and host.rpartition(":")[0] not in names:
            raise web.HTTPMisdirectedRequest(
                text="The page is not served under that name. See `changeover web --host-name`.\n"
            )
        try:
            if _is_api(request) and not _is_from_the_page(request, host):
                raise ServiceError(Code.PERMISSION_DENIED, "requests from other sites are refused")
            return await handler(request)
        except ServiceError as error:
            body = {"code": error.code.name, "reason": error.reason, "message": error.message}
            return web.json_response(body, status=_STATUSES.get(error.code, _CONFLICT))

    return protect


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
    response.headers["Cache-Control"] = "no-store" if _is_api(request) else "no-cache"


def _is_api(request: web.Request) -> bool:
    return request.path.startswith("/api/")


def _is_from_the_page(request: web.Request, host: str) -> bool:
    """Every call is a POST of JSON, which no form can make, and whose origin browsers name."""
    return (
        request.headers.get("Origin", "").lower() in (f"http://{host}", f"https://{host}")
        and request.headers.get("Sec-Fetch-Site", "same-origin") == "same-origin"
        and request.content_type == "application/json"
    )
