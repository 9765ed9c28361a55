"""Takes the looks at one canary step, and says what they show."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from changeover import api
from changeover.bounce.analysis import checks, sequential
from changeover.bounce.analysis.counters import Meter, Reading
from changeover.bounce.analysis.sequential import Look
from changeover.bounce.analysis.sources import HttpSources, SourceError, Subject, read_haproxy
from changeover.bounce.traffic.haproxy_api import Backend
from changeover.specs import promql
from changeover.specs.canaries import min_requests_of
from changeover.specs.predicates import copy_of


class Case(NamedTuple):
    """One step of one rollout, under one set of settings. What is found holds for no other."""

    subject: Subject
    rollout: int
    step: int
    settings: api.CanarySettings
    haproxy: api.HaproxyDrain


class Judge:
    """It keeps only the counters' last readings, so a restart loses one look and no evidence."""

    def __init__(self, case: Case, http: HttpSources) -> None:
        self.case = case
        self._http = http
        self._meters = defaultdict[str, Meter](Meter)  # By source.
        self._uncounted = defaultdict[str, Look](Look)

    async def look(
        self, before: api.CanaryProgress, versions: Mapping[str, str], now: int
    ) -> tuple[api.ErrorCounts, list[api.Evidence]]:
        """`versions` has each task's, by its id. Checks are made only once the hold has begun."""
        settings, counts = self.case.settings, copy_of(before.errors)
        looks = []
        if settings.HasField("compare_errors"):
            looks.append(self._compare(counts, versions, now))
        if before.HasField("hold_start_time"):
            failures = dict(enumerate(each.failures for each in before.evidence[len(looks) :]))
            looks += [self._check(i, failures.get(i, 0), now) for i in range(len(settings.checks))]
        return counts, await asyncio.gather(*looks)

    async def _compare(
        self, counts: api.ErrorCounts, versions: Mapping[str, str], now: int
    ) -> api.Evidence:
        """Adds to `counts`. A source that is down keeps a canary from passing, not from failing."""
        case, before, trouble = self.case, copy_of(counts), ""
        compare = case.settings.compare_errors
        for source in case.haproxy.sockets if compare.haproxy else ["prometheus"]:
            try:
                self._count(counts, source, await self._read(source, versions, now))
            except SourceError as error:
                trouble = str(error)
        has_failed = sequential.is_worse(counts)
        if not compare.haproxy:
            has_failed = counts != before and sequential.is_still_worse(before, counts)
        if trouble and not has_failed:
            return checks.undecided(trouble)
        return sequential.judge(counts, min_requests_of(case.settings), has_failed)

    async def _read(self, source: str, versions: Mapping[str, str], now: int) -> Reading:
        case, compare = self.case, self.case.settings.compare_errors
        if compare.haproxy:
            return await read_haproxy(Backend(source, case.haproxy.backend), versions, case.subject)
        return await self._http.counters(compare.prometheus, case.subject, now)

    def _count(self, counts: api.ErrorCounts, source: str, reading: Reading) -> None:
        """A look is carried over until both versions have had requests in it."""
        look = self._uncounted.pop(source, Look()).plus(self._meters[source].read(reading))
        if look.has_both:
            counts.CopyFrom(sequential.add(counts, look))
        elif reading.canary and reading.stable:
            self._uncounted[source] = look

    async def _check(self, index: int, failures: int, now: int) -> api.Evidence:
        check, subject = self.case.settings.checks[index], self.case.subject
        try:
            if check.http:
                answer = await self._http.verdict(check.http, subject, self.case.step)
                evidence = checks.of_verdict(answer.verdict, answer.message)
            else:
                query = promql.fill(check.prometheus.query, subject._asdict())
                values = await self._http.query(check.prometheus.url, query, now)
                evidence = checks.of_values(check, values.values(), failures)
        except SourceError as error:
            evidence = checks.undecided(str(error), failures)
        evidence.message = f"check {index + 1}: {evidence.message}"
        return evidence
