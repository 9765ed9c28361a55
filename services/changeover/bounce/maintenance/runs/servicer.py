"""The RPCs of MaintenanceService that start, foresee, show and steer runs."""

import hashlib

from changeover import api
from changeover.bounce.maintenance.runs import requests, status
from changeover.bounce.maintenance.runs.book import RunBook
from changeover.bounce.maintenance.runs.dry_run import DrainForecast, foresee
from changeover.bounce.maintenance.runs.fleet import Fleet
from changeover.bounce.maintenance.runs.store import Runs
from changeover.runtime.environment import Environment
from changeover.runtime.errors import refused
from changeover.runtime.rpc.paging import page
from changeover.runtime.rpc.request_ids import RequestIds
from changeover.runtime.serving.dispatch import actor
from changeover.specs.text import word
from changeover.specs.validation import Problems, invalid
from changeover.specs.windows import ever_overlap

Run = api.Run
RunHost = api.RunHost
Steer = api.SteerRunRequest


class RunServicer:
    def __init__(
        self,
        env: Environment,
        runs: Runs,
        fleet: Fleet,
        request_ids: RequestIds,
        forecast: DrainForecast,
    ) -> None:
        self._env = env
        self._runs = runs
        self._fleet = fleet
        self._request_ids = request_ids
        self._forecast = forecast

    async def StartRun(self, request: api.StartRunRequest) -> api.StartRunResponse:
        # A repeat of the request makes up the same name.
        made_up = hashlib.sha256((request.request_id or self._env.new_id()).encode()).hexdigest()
        spec = requests.completed(request.run_spec, f"run-{made_up[:8]}", self._env.clock())
        await self._fleet.mirror.reach()
        if self._request_ids.is_repeat(f"/run/{spec.name}", request):
            book = self._runs.named(spec.name)
        elif known := self._runs.books.get(spec.name):
            if known.has_ended or known.spec != spec:
                why = "has ended" if known.has_ended else "has other settings"
                raise refused("RUN_EXISTS", f"the run {spec.name} {why}; take another name")
            book = known
        else:
            book = self._runs.start(spec, self._admit(spec), actor.get())
            self._request_ids.keep(f"/run/{spec.name}", request)
        return api.StartRunResponse(run=self._described(book))

    async def PlanRun(self, request: api.PlanRunRequest) -> api.PlanRunResponse:
        spec = requests.completed(request.run_spec, "dry-run", self._env.clock())
        await self._fleet.mirror.reach()
        await self._fleet.refresh_budgets()
        book = RunBook(Run(spec=spec), self._admit(spec))
        return await foresee(book, self._fleet, self._forecast, self._env.clock())

    async def GetRun(self, request: api.GetRunRequest) -> api.GetRunResponse:
        return api.GetRunResponse(
            run=self._described(self._runs.named(request.run), request.all_hosts)
        )

    async def ListRuns(self, request: api.ListRunsRequest) -> api.ListRunsResponse:
        books = self._runs.books
        runs, token = page(books, request, lambda name: self._described(books[name]))
        return api.ListRunsResponse(runs=runs, next_page_token=token)

    async def SteerRun(self, request: Steer) -> api.SteerRunResponse:
        with Problems() as problems:
            problems.enum("action", Steer.Action, request.action, required=True)
        book = self._runs.named(request.run)
        if not self._request_ids.is_repeat(f"/steer/{book.name}", request):
            self._steer(book, request.action)
            self._request_ids.keep(f"/steer/{book.name}", request)
        return api.SteerRunResponse(run=self._described(book))

    def _admit(self, spec: api.RunSpec) -> list[RunHost]:
        hosts = requests.hosts_for(spec, self._fleet.mirror.hosts)
        for each in hosts:
            if (other := self._runs.by_host.get(each.host)) and other.claims(each.host):
                message = f"{each.host} is in the run {other.name}; finish or cancel that first"
                raise refused("HOST_IN_RUN", message)
        if spec.windows:
            self._require_common_windows(spec, hosts)
        return hosts

    def _require_common_windows(self, spec: api.RunSpec, hosts: list[RunHost]) -> None:
        look, by_windows = self._fleet.look(), dict[tuple[str, ...], str]()
        for app in sorted({app for each in hosts for app in look.apps_on(each.host)}):
            if (record := self._fleet.record_of(app)) and record.policy.windows:
                by_windows.setdefault(tuple(record.policy.windows), app)
        for windows, app in by_windows.items():
            if not ever_overlap(spec.windows, windows, self._env.clock()):
                raise invalid("windows", f"they never meet those of {app}: {'; '.join(windows)}")

    def _steer(self, book: RunBook, action: Steer.Action.ValueType) -> None:
        wanted = {
            Steer.ACTION_PAUSE: Run.STATE_PAUSED,
            Steer.ACTION_CANCEL: Run.STATE_CANCELLED,
        }.get(action, Run.STATE_RUNNING)
        state = book.run.state
        can_retry = action == Steer.ACTION_RETRY and state == Run.STATE_FINISHED and book.failed
        if book.has_ended and state != wanted and not can_retry:
            raise refused("RUN_ENDED", f"the run {book.name} is {word(Run.State, state)}")
        if wanted == Run.STATE_PAUSED and state == Run.STATE_STOPPED:
            return
        if wanted == Run.STATE_RUNNING:
            self._resume(book, retry=action == Steer.ACTION_RETRY)
        self._runs.set_state(book, wanted, actor.get())

    def _resume(self, book: RunBook, retry: bool) -> None:
        if book.run.failures >= book.spec.max_failures:
            book.run.failures = 0
        if book.hold and book.hold.stuck:
            book.run.ClearField("host_time")
        book.hold = None
        for each in book.passed_over.values():
            each.ClearField("retry_time")
            each.stuck = False
        if not retry:
            return
        silent = [each for each in book.under_way.values() if each.handover.silent]
        for each in (*book.failed.values(), *silent):
            if self._runs.by_host.get(each.host) is not book:
                continue  # A later run has had it.
            if each.handover.silent:  # It may be half patched, so it must not reopen unawares.
                self._runs.keep_closed(book, each.host)
            each.ClearField("handover")
            del each.failed_task_ids[:]
            self._runs.move(book, each, RunHost.STATE_PENDING)
            book.put_first(each)

    def _described(self, book: RunBook, all_hosts: bool = False) -> Run:
        run = status.described(book, self._fleet.drains.by_host, self._env.clock())
        run.hosts.extend((book.hosts if all_hosts else book.under_way | book.failed).values())
        return run
