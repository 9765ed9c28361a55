"""Tokens that are limited to some apps, and the rules that say which apps a call is about.

Such a token may make a call only if the call has a rule, and the token covers every name that the
rule finds. So a new call is closed to it until someone has thought about that call.
"""

import fnmatch
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

from changeover import api
from changeover.specs.one_offs import app_behind
from changeover.specs.pods import plain
from changeover.specs.text import listed
from changeover.specs.validation import Problems

# From a request to the names that it touches. The empty name stands for what is no one app's.
Rule = Callable[[Any], Awaitable[Iterable[str]]]
Rules = Mapping[str, Rule]  # By the name of the RPC.

_MOST_PATTERNS = 32
_PATTERN = re.compile(r"[A-Za-z0-9*][A-Za-z0-9._*-]{0,127}")
_LIMITABLE = (api.ROLE_READ_ONLY, api.ROLE_OPERATOR, api.ROLE_SCHEDULER)
_REFERS_TO_A_SECRET = re.compile(r"secret|secretKeyRef|\w*[sS]ecretRef")


class Scope:
    """The apps that one token is limited to."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = list(patterns)

    def covers(self, name: str) -> bool:
        app = app_behind(name)
        return bool(app) and any(fnmatch.fnmatchcase(app, each) for each in self._patterns)

    async def objection(self, method: str, rule: Rule | None, request: Any) -> str | None:
        """The end of a sentence that begins with the token's name, unless the call may go on."""
        limit = f"is limited to {listed(self._patterns)}"
        if rule is None:
            return f"{limit}, and {method} needs one that is not limited to some apps"
        for name in dict.fromkeys(await rule(request)):
            if not self.covers(name):
                about = repr(name[:128]) if name else "more than those"
                return f"{limit}, and this {method} is about {about}"
        return None


def check_patterns(request: api.IssueTokenRequest, problems: Problems) -> None:
    if not request.apps:
        return
    may_be_limited = request.role in _LIMITABLE
    problems.require(may_be_limited, "apps", "can limit only read-only, operator or scheduler")
    is_few = len(request.apps) <= _MOST_PATTERNS
    problems.require(is_few, "apps", f"must have at most {_MOST_PATTERNS} patterns")
    for index, pattern in enumerate(request.apps[:_MOST_PATTERNS]):
        expected = "must be an app's name, in which * stands for any characters"
        problems.require(_PATTERN.fullmatch(pattern), f"apps[{index}]", expected)


def about(field: str, *methods: str) -> dict[str, Rule]:
    """For calls that name their one app in a field."""

    async def rule(request: Any) -> list[str]:
        return [attrgetter(field)(request)]

    return dict.fromkeys(methods, rule)


def harmless(*methods: str) -> dict[str, Rule]:
    """For calls that change no app, and show no log. Others' secrets in a reply are redacted."""

    async def rule(_: Any) -> list[str]:
        return []

    return dict.fromkeys(methods, rule)


def secrets_named_by(spec: api.TaskSpec) -> list[str]:
    """The cluster's secrets that a task is given. A limited token must not borrow another app's."""
    from_template = _secrets_in(plain(spec.pod_template))
    return [*(each.secret for each in spec.secret_env.values()), *from_template]


def _secrets_in(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _secrets_in(item)
    if not isinstance(value, dict):
        return
    for key, inner in value.items():
        if key == "secretName":
            yield str(inner)
        elif _REFERS_TO_A_SECRET.fullmatch(key) and isinstance(inner, dict) and "name" in inner:
            yield str(inner["name"])
        yield from _secrets_in(inner)
