"""Asks HAProxy, Prometheus and judges over HTTP about a canary."""

import asyncio
import json
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import aiohttp
import msgspec
from yarl import URL

from changeover import api
from changeover.bounce.analysis.counters import Reading
from changeover.bounce.analysis.sequential import Traffic
from changeover.bounce.traffic.balancer import BalancerError
from changeover.bounce.traffic.haproxy_api import Backend, requests_and_errors_of
from changeover.specs import promql
from changeover.specs.units import SECOND

_TIMEOUT_SECONDS = 10
_MAX_REPLY_BYTES = 8 * 2**20
_INGESTION = SECOND  # A scrape that is still being stored must not show in one query of several.


class SourceError(Exception):
    """A source could not be read, or has nothing to say. The text is for the app's owner."""


class Subject(NamedTuple):
    """What is judged. The names are those of the variables in queries."""

    app: str
    canary_version: str
    stable_version: str


class Verdict(msgspec.Struct):
    """The answer of a judge over HTTP."""

    verdict: Literal["pass", "fail", "wait"]
    message: str = ""


async def read_haproxy(backend: Backend, versions: Mapping[str, str], subject: Subject) -> Reading:
    """`versions` has each task's, by its id."""
    try:
        servers = await backend.servers()
        process = await backend.process_id()
        canary, stable = (
            {
                name: Traffic(*requests_and_errors_of(row))
                for name, row in servers.items()
                if versions.get(name) == version
            }
            for version in (subject.canary_version, subject.stable_version)
        )
    except BalancerError as error:
        raise SourceError(f"HAProxy at {backend.address} cannot be read: {error}") from None
    return Reading(canary, stable, process)


class HttpSources:
    """Prometheus and the judges. No message repeats a URL, which may hold a password."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def counters(self, source: api.PrometheusCounters, subject: Subject, now: int) -> Reading:
        sides, has_errors = [], False
        for version in (subject.canary_version, subject.stable_version):
            values = {**subject._asdict(), "version": version}
            requests = await self.query(source.url, promql.fill(source.requests, values), now)
            errors = await self.query(source.url, promql.fill(source.errors, values), now)
            if not requests:
                raise SourceError(f"the `requests` query has no data for version {version}")
            if not all(map(math.isfinite, (*requests.values(), *errors.values()))):
                raise SourceError(f"a query for version {version} gave NaN or infinity")
            has_errors |= bool(errors)
            # A series of errors often appears only with the first one, so they are taken together.
            counters = {labels: Traffic(requests=value) for labels, value in requests.items()}
            sides.append({**counters, "errors": Traffic(errors=sum(errors.values()))})
        if not has_errors:
            raise SourceError(
                "the `errors` query has no data for either version (if that means no errors, "
                "end it with `or vector(0)`)"
            )
        # The errors of a task that is new in this reading could not be set against its requests.
        return Reading(sides[0], sides[1], generation=str([sorted(side) for side in sides]))

    async def query(self, url: str, query: str, now: int) -> dict[str, float]:
        """Each series' value, by its labels."""
        form = {"query": query, "time": f"{(now - _INGESTION) / SECOND:.3f}"}
        status, body = await self._post("Prometheus", url, "api/v1/query", data=form)
        try:
            reply = json.loads(body)
            if reply["status"] != "success":
                raise SourceError(f"Prometheus refused the query: {reply['error'][:200]}")
            kind, result = reply["data"]["resultType"], reply["data"]["result"]
            if kind == "scalar":
                return {"": float(result[1])}
            if kind != "vector":
                raise SourceError("the query must give an instant vector or a scalar")
            return {str(sorted(each["metric"].items())): float(each["value"][1]) for each in result}
        except (ValueError, LookupError, TypeError, AttributeError):
            raise SourceError(f"Prometheus answered {status}, with no query result") from None

    async def verdict(self, url: str, subject: Subject, step: int) -> Verdict:
        status, body = await self._post("the judge", url, json={**subject._asdict(), "step": step})
        if status != 200:
            raise SourceError(f"the judge answered {status}")
        try:
            return msgspec.json.decode(body, type=Verdict)
        except ValueError:
            raise SourceError("the judge's answer has no `verdict` of pass, fail or wait") from None

    async def _post(self, who: str, url: str, path: str = "", **body: Any) -> tuple[int, bytes]:
        try:
            target = URL(url).joinpath(path).with_query(URL(url).query) if path else URL(url)
            async with (
                asyncio.timeout(_TIMEOUT_SECONDS),
                self._session.post(target, allow_redirects=False, **body) as response,
            ):
                reply = bytearray()
                async for piece in response.content.iter_any():
                    reply += piece
                    if len(reply) > _MAX_REPLY_BYTES:
                        raise SourceError(f"{who} sent more than 8 MiB")
                return response.status, bytes(reply)
        except TimeoutError:
            raise SourceError(f"{who} did not answer within {_TIMEOUT_SECONDS}s") from None
        except aiohttp.ClientConnectorError as error:
            raise SourceError(f"{who} cannot be reached at {error.host}:{error.port}") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise SourceError(f"{who} cannot be read ({type(error).__name__})") from None
