"""Named tokens. The cluster service keeps them, and the others follow its list."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterable

from changeover import api
from changeover.runtime.auth.audit import actor
from changeover.runtime.auth.credentials import digest_of
from changeover.runtime.auth.roles import ADMIN, ROLES, Identity
from changeover.runtime.auth.scopes import Scope, check_patterns
from changeover.runtime.clock import wait_for_event
from changeover.runtime.environment import Environment
from changeover.runtime.errors import Code, ServiceError, not_found
from changeover.runtime.rpc.paging import page
from changeover.runtime.rpc.request_ids import reused
from changeover.runtime.rpc.watch import Feed, Part, keep_watching
from changeover.runtime.wire import SERVICES
from changeover.specs.units import MINUTE, SECOND, timestamp
from changeover.specs.validation import Problems

PREFIX = "changeover_"  # Marks a token as a named one, for us and for secret scanners.
MAX_TOKENS = 5000

# A list that is any older may have missed a revocation.
_TRUSTED_FOR = MINUTE
_FIRST_LIST_WAIT = 5 * SECOND
_NEWS_WAIT = SECOND // 2
_ROLE_WORDS = {number: word for word, number in ROLES.items()}


def _identities(tokens: Iterable[api.Token]) -> dict[str, Identity]:
    return {
        t.sha256: Identity(t.name, _ROLE_WORDS[t.role], Scope(t.apps) if t.apps else None)
        for t in tokens
        if t.role in _ROLE_WORDS
    }


class TokenRegister:
    """The RPCs of AccessService."""

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._tokens = env.store.load("token", api.Token)
        self._identities = _identities(self._tokens.values())
        self._feed = Feed[None](env.clock)

    def identify(self, digest: str) -> Identity | None:
        return self._identities.get(digest)

    async def catch_up(self) -> None:
        """This is the list itself."""

    async def run(self) -> None:
        """It has nothing to follow."""

    async def IssueToken(self, request: api.IssueTokenRequest) -> api.IssueTokenResponse:  # noqa: N802
        with Problems() as problems:
            problems.name("name", request.name, longest=64)
            problems.require(request.name not in (ADMIN, *SERVICES), "name", "is reserved")
            problems.enum("role", api.Role, request.role, required=True)
            problems.text("request_id", request.request_id, 128)
            check_patterns(request, problems)
        known = self._tokens.get(request.name)
        if known and not (request.request_id and request.request_id == known.request_id):
            message = f"there is a token {request.name!r} already; revoke it, or pick another name"
            raise ServiceError(Code.ALREADY_EXISTS, message)
        if known and (known.role, known.apps) != (request.role, request.apps):
            raise reused(request.request_id)
        if not known and len(self._tokens) >= MAX_TOKENS:
            message = f"there are {MAX_TOKENS} tokens already; revoke some"
            raise ServiceError(Code.RESOURCE_EXHAUSTED, message)
        secret = PREFIX + secrets.token_hex(32)
        self._tokens[request.name] = token = api.Token(
            name=request.name,
            role=request.role,
            apps=request.apps,
            issue_time=timestamp(self._env.clock()),
            actor=actor.get(),
            sha256=digest_of(secret),
            request_id=request.request_id,
        )
        self._changed(request.name)
        return api.IssueTokenResponse(token=token, secret=secret)

    async def ListTokens(self, request: api.ListTokensRequest) -> api.ListTokensResponse:  # noqa: N802
        tokens, token = page(self._tokens, request, self._tokens.__getitem__)
        return api.ListTokensResponse(tokens=tokens, next_page_token=token)

    async def RevokeToken(self, request: api.RevokeTokenRequest) -> api.RevokeTokenResponse:  # noqa: N802
        if not self._tokens.pop(request.name, None):
            raise not_found("token", request.name, self._tokens)
        self._changed(request.name)
        return api.RevokeTokenResponse()

    def WatchTokens(self, _: api.WatchTokensRequest) -> AsyncIterator[api.WatchTokensResponse]:  # noqa: N802
        def describe(part: Part[None]) -> api.WatchTokensResponse:
            tokens = self._tokens.values() if part.keys else ()
            return api.WatchTokensResponse(snapshot=bool(part.keys), tokens=tokens)

        return self._feed.watch(lambda: [None], describe)

    def _changed(self, name: str) -> None:
        self._env.store.put("token", name, self._tokens.get(name))
        self._identities = _identities(self._tokens.values())
        self._feed.touch(None)


class TokenFollower:
    """It starts to watch when it first meets a named token, so where there are none it is idle."""

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._identities: dict[str, Identity] = {}
        self._trusted_until = 0
        self._wanted = asyncio.Event()
        self._heard = asyncio.Event()

    def identify(self, digest: str) -> Identity | None:
        return self._identities.get(digest) if self._is_current() else None

    async def catch_up(self) -> None:
        """Before a token is called wrong: the news of it may be just behind it."""
        self._wanted.set()
        await wait_for_event(self._heard, _NEWS_WAIT if self._is_current() else _FIRST_LIST_WAIT)
        if not self._is_current():
            raise ServiceError(
                Code.UNAVAILABLE,
                f"the {self._env.name} service cannot check named tokens while the cluster service "
                "is out of its reach; the admin token still works",
                "NO_TOKEN_LIST",
            )

    async def run(self) -> None:
        await self._wanted.wait()
        stub = self._env.peers.access()
        await keep_watching(lambda: stub.WatchTokens(api.WatchTokensRequest()), self._take)

    def _take(self, update: api.WatchTokensResponse) -> None:
        self._trusted_until = self._env.clock() + _TRUSTED_FOR
        if update.snapshot:
            self._identities = _identities(update.tokens)
            self._heard.set()
            self._heard.clear()

    def _is_current(self) -> bool:
        return self._env.clock() < self._trusted_until
