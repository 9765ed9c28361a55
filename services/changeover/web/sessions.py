"""Who has signed in. A token stays in this process, and the browser gets two secrets for it."""

import asyncio
import secrets
import time
from dataclasses import dataclass, field

from changeover.runtime.errors import Code, ServiceError
from changeover.web.upstream import Caller

IDLE_SECONDS = 12 * 3600
MOST_SESSIONS = 1000
RECHECK_SECONDS = 5


@dataclass(eq=False)
class Session:
    """One browser's sign-in.

    Scripts cannot read the cookie, but a browser sends it to every port of this host, where tasks
    may listen. The key is kept for this origin alone, and sent in a header. A request needs both.
    """

    caller: Caller
    cookie: str = field(default_factory=lambda: secrets.token_urlsafe(32), repr=False)
    key: str = field(default_factory=lambda: secrets.token_urlsafe(32), repr=False)
    used_at: float = field(default_factory=time.monotonic)
    checked_at: float = field(default_factory=time.monotonic)
    has_ended: bool = False

    async def keep_alive(self) -> None:
        """End it if its token has been revoked. Shared reads would not show that."""
        now = self.used_at = time.monotonic()
        if now - self.checked_at >= RECHECK_SECONDS:
            try:
                await asyncio.wait_for(self.caller.check_token(), RECHECK_SECONDS)
            except TimeoutError:
                pass
            except ServiceError as error:
                self.has_ended |= error.code == Code.UNAUTHENTICATED
            self.checked_at = time.monotonic()


class Sessions:
    """The sessions, by cookie. They end with the process."""

    def __init__(self) -> None:
        self._by_cookie: dict[str, Session] = {}

    def begin(self, caller: Caller) -> Session:
        if len(self._by_cookie) >= MOST_SESSIONS:
            self.end(min(self._by_cookie.values(), key=lambda session: session.used_at))
        session = Session(caller)
        self._by_cookie[session.cookie] = session
        return session

    def find(self, cookie: str, key: str) -> Session:
        session = self._by_cookie.get(cookie)
        if session and (session.has_ended or time.monotonic() - session.used_at > IDLE_SECONDS):
            self.end(session)
        elif session and key.isascii() and secrets.compare_digest(key, session.key):
            return session
        raise signed_out()

    def end(self, session: Session) -> None:
        session.has_ended = True
        self._by_cookie.pop(session.cookie, None)


def signed_out() -> ServiceError:
    return ServiceError(Code.UNAUTHENTICATED, "your session has ended; sign in again")
