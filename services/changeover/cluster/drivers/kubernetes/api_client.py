"""Calls to the API server, in plain JSON.

A cluster's every pod passes through here, so nothing is turned into model objects.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import Self

import aiohttp
import msgspec

from changeover.cluster.drivers.kubernetes import names
from changeover.cluster.drivers.kubernetes.credentials import Credentials, CredentialsError
from changeover.specs.pods import Json

NO_ANSWER = 0
# For a reply, or for the next part of one. A watch is asked to end sooner than this.
SILENCE_SECONDS = 40

_PAGE_SIZE = 500
_CONNECT_SECONDS = 10
_RELOAD_SECONDS = 300
_THROTTLED_ATTEMPTS = 5
_LONGEST_PAUSE_SECONDS = 60


class ApiError(Exception):
    """`code` is the HTTP status, or NO_ANSWER."""

    def __init__(self, code: int, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.reason = reason

    @classmethod
    def from_status(cls, status: Json, code: int = NO_ANSWER) -> "ApiError":
        message = status.get("message") or f"HTTP status {code}"
        # Only the causes say which budget refused an eviction.
        causes = (cause.get("message", "") for cause in status.get("details", {}).get("causes", ()))
        message = " ".join([message, *(cause for cause in causes if cause not in message)])
        return cls(status.get("code", code), message[:1000], status.get("reason", ""))

    @property
    def is_refusal(self) -> bool:
        """The request took no effect, and asking again would not change the answer."""
        return self.code in (400, 403, 404, 413, 422) or self.reason == "AlreadyExists"


class ApiClient:
    """Calls and watches on one API server."""

    _http: aiohttp.ClientSession

    def __init__(self, load: Callable[[], Awaitable[Credentials]]) -> None:
        self._load = load
        self._loading = asyncio.Lock()
        self._credentials: Credentials | None = None
        self._reload_at = 0.0
        self._quiet_until = 0.0

    async def __aenter__(self) -> Self:
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # The callers bound themselves.
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS, sock_read=SILENCE_SECONDS),
            headers={"User-Agent": "changeover", "Accept": "application/json, */*"},
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def call(
        self, method: str, path: str, body: Json | None = None, **query: str | int
    ) -> Json:
        async with self._open(method, path, body, query) as response:
            return decoded(await response.read())

    async def find(self, path: str) -> Json | None:
        try:
            return await self.call("GET", path)
        except ApiError as error:
            if error.code != HTTPStatus.NOT_FOUND:
                raise
            return None

    async def pages(self, path: str, **filters: str) -> AsyncIterator[Json]:
        query: dict[str, str | int] = {"limit": _PAGE_SIZE, **filters}
        while query.get("continue") != "":
            page = await self.call("GET", path, None, **query)
            yield page
            query["continue"] = page["metadata"].get("continue", "")

    async def evict(self, namespace: str, pod: str, uid: str, dry_run: bool = False) -> None:
        # A StatefulSet's next pod has the same name, and may be on another node.
        options: Json = {"preconditions": {"uid": uid}}
        if dry_run:
            options["dryRun"] = ["All"]
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": namespace, "name": pod},
            "deleteOptions": options,
        }
        await self.call("POST", names.path_of(namespace, "pods", pod, "eviction"), eviction)

    async def delete(self, path: str, options: Json | None = None) -> None:
        """It is no error if the thing has gone already."""
        try:
            await self.call("DELETE", path, options)
        except ApiError as error:
            if error.code != HTTPStatus.NOT_FOUND:
                raise

    @contextlib.asynccontextmanager
    async def lines(self, path: str, **query: str | int) -> AsyncIterator[AsyncIterator[bytes]]:
        async with (
            self._open("GET", path, None, query) as response,
            contextlib.aclosing(_lines_of(response)) as lines,
        ):
            yield lines

    @contextlib.asynccontextmanager
    async def _open(
        self, method: str, path: str, body: Json | None, query: Mapping[str, str | int]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with await self._accepted(method, path, body, query) as response:
                yield response
        except (aiohttp.ClientError, OSError, CredentialsError) as error:
            raise ApiError(NO_ANSWER, str(error) or "the API server did not answer") from None

    async def _accepted(
        self, method: str, path: str, body: Json | None, query: Mapping[str, str | int]
    ) -> aiohttp.ClientResponse:
        loop = asyncio.get_running_loop()
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        data = None if body is None else msgspec.json.encode(body)
        for attempt in range(_THROTTLED_ATTEMPTS):
            while (pause := self._quiet_until - loop.time()) > 0:
                await asyncio.sleep(pause)
            credentials = await self._current_credentials()
            response = await self._http.request(
                method,
                credentials.url + path,
                params=query,
                data=data,
                headers={"Content-Type": f"application/{kind}", **credentials.headers},
                ssl=credentials.tls,
                allow_redirects=False,
            )
            if response.status < HTTPStatus.MULTIPLE_CHOICES:
                return response
            error = await _error_in(response)
            if error.code == HTTPStatus.UNAUTHORIZED and attempt == 0:
                if self._credentials is credentials:
                    self._credentials = None
            # To an eviction, 429 is a budget's answer and says nothing of the server's load.
            elif error.code == HTTPStatus.TOO_MANY_REQUESTS and not path.endswith("/eviction"):
                asked = response.headers.get("Retry-After", "")
                pause = min(int(asked) if asked.isdecimal() else 1, _LONGEST_PAUSE_SECONDS)
                self._quiet_until = max(self._quiet_until, loop.time() + pause)
            else:
                break
        raise error

    async def _current_credentials(self) -> Credentials:
        now = asyncio.get_running_loop().time()
        async with self._loading:
            if self._credentials is None or now > self._reload_at:
                self._credentials, self._reload_at = await self._load(), now + _RELOAD_SECONDS
            return self._credentials


def decoded(data: bytes) -> Json:
    try:
        return msgspec.json.decode(data, type=dict)
    except msgspec.DecodeError:
        raise ApiError(NO_ANSWER, "the API server's reply is not a JSON object") from None


async def _error_in(response: aiohttp.ClientResponse) -> ApiError:
    data = await response.read()
    try:
        return ApiError.from_status(decoded(data), response.status)
    except ApiError:  # From a proxy, or from the server's own flow control.
        text = data[:200].decode(errors="replace").strip()
        return ApiError(response.status, f"HTTP status {response.status}: {text}")


async def _lines_of(response: aiohttp.ClientResponse) -> AsyncGenerator[bytes]:
    """Each with its line end. aiohttp's own reader refuses a line as long as a large object."""
    unfinished = b""
    async for chunk in response.content.iter_any():
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        for line in lines:
            yield line + b"\n"
    if unfinished:
        yield unfinished
