"""The RPCs of MaintenanceService by which a runner takes a host, keeps it, and gives it back."""

from changeover import api
from changeover.bounce.maintenance.foreign_workloads import waiting_for_others
from changeover.bounce.maintenance.runs.book import RunBook
from changeover.bounce.maintenance.runs.fleet import Fleet
from changeover.bounce.maintenance.runs.host_step import last_moment
from changeover.bounce.maintenance.runs.store import Runs
from changeover.runtime.environment import Environment
from changeover.runtime.errors import not_found, refused
from changeover.runtime.rpc.request_ids import RequestIds
from changeover.runtime.serving.dispatch import actor
from changeover.specs.predicates import is_draining
from changeover.specs.text import word
from changeover.specs.units import HOUR, SECOND, duration, nanos, timestamp
from changeover.specs.validation import Problems

RunHost = api.RunHost
Finish = api.FinishHostRequest


class HandoverServicer:
    """A host is checked and handed over with no await between, so it goes to one runner alone."""

    def __init__(self, env: Environment, runs: Runs, fleet: Fleet, request_ids: RequestIds) -> None:
        self._env = env
        self._runs = runs
        self._fleet = fleet
        self._request_ids = request_ids

    async def TakeHost(self, request: api.TakeHostRequest) -> api.TakeHostResponse:
        with Problems() as problems:
            problems.text("runner", request.runner, 256)
            if request.HasField("lease"):
                problems.duration("lease", request.lease, least=SECOND)
        self._runs.named(request.run)
        await self._fleet.gate.refresh_freeze()
        book, now = self._runs.named(request.run), self._env.clock()
        hosts = [_host_in(book, request.host)] if request.host else book.under_way.values()
        if self._request_ids.is_repeat(f"/take/{book.name}", request):
            working = (each for each in hosts if each.state == RunHost.STATE_WORKING)
            same = (each for each in working if each.handover.id == request.request_id)
            return api.TakeHostResponse(host=next(same, None))
        each = next((each for each in hosts if self._is_ready(book, each, now)), None)
        if each is None:
            return api.TakeHostResponse()
        self._request_ids.keep(f"/take/{book.name}", request)
        handover = api.Handover(
            id=request.request_id or self._env.new_id(),
            runner=request.runner or actor.get(),
            time=timestamp(now),
            lease=duration(nanos(request.lease) or HOUR),
        )
        each.handover.CopyFrom(handover)
        # The wait for a runner is no part of how long a host takes.
        each.begin_time.CopyFrom(timestamp(nanos(each.begin_time) + now - nanos(each.state_time)))
        self._runs.heard_at[each.host] = now
        self._runs.move(book, each, RunHost.STATE_WORKING, f"{handover.runner} has it")
        return api.TakeHostResponse(host=each)

    async def RenewHandover(self, request: api.RenewHandoverRequest) -> api.RenewHandoverResponse:
        book = self._runs.named(request.run)
        each = _host_in(book, request.host)
        if each.state != RunHost.STATE_WORKING or each.handover.id != request.handover_id:
            raise refused("NOT_HANDED_OVER", f"{each.host} is no longer this runner's")
        self._runs.heard_at[each.host] = self._env.clock()
        if each.handover.silent:
            each.handover.silent = False
            self._runs.save(each)
            self._runs.changed(book)
        return api.RenewHandoverResponse()

    async def FinishHost(self, request: Finish) -> api.FinishHostResponse:
        with Problems() as problems:
            problems.enum("outcome", Finish.Outcome, request.outcome)
            problems.text("message", request.message, 1024)
        book = self._runs.named(request.run)
        each = _host_in(book, request.host)
        if not self._request_ids.is_repeat(f"/finish/{book.name}", request):
            self._require_say(book, each, request)
            self._request_ids.keep(f"/finish/{book.name}", request)
            each.handover.silent = False
            del each.failed_task_ids[:]
            if request.outcome == Finish.OUTCOME_FAILED:
                why = request.message or f"{actor.get()} said so"
                self._runs.move(book, each, RunHost.STATE_FAILED, why)
            elif request.outcome == Finish.OUTCOME_REPLACED:
                self._runs.move(
                    book, each, RunHost.STATE_DONE, request.message or "it was replaced"
                )
            else:
                self._runs.move(book, each, RunHost.STATE_RETURNING, request.message)
        return api.FinishHostResponse(host=each)

    def _is_ready(self, book: RunBook, each: RunHost, now: int) -> bool:
        """By the mirror itself, since the loops may be a moment behind it."""
        fleet, name = self._fleet, each.host
        if each.state != RunHost.STATE_READY or not book.is_running or book.doubted:
            return False
        if fleet.gate.freeze_blocker("", now) or now >= last_moment(book, each, now):
            return False
        host = fleet.mirror.hosts.get(name)
        if host is None or host.unreachable or fleet.mirror.disconnection(each.cluster):
            return False
        is_closed = name in fleet.drains.by_host and is_draining(host)
        return is_closed and not (
            fleet.drains.left_on(name) or waiting_for_others(name, fleet.mirror)
        )

    def _require_say(self, book: RunBook, each: RunHost, request: Finish) -> None:
        """An operator may also speak of a host that is awaited, or has failed and been mended."""
        states = [RunHost.STATE_WORKING]
        if not request.handover_id:
            states += [RunHost.STATE_RETURNING]
            states += [RunHost.STATE_FAILED] * (request.outcome != Finish.OUTCOME_FAILED)
        if each.state not in states:
            state = word(RunHost.State, each.state)
            raise refused(
                "NOT_HANDED_OVER", f"{each.host} is not handed over: its state is {state}"
            )
        if request.handover_id not in ("", each.handover.id):
            raise refused("NOT_HANDED_OVER", f"{each.host} is now {each.handover.runner}'s")
        if (latest := self._runs.by_host.get(each.host, book)) is not book:
            raise refused("HOST_IN_RUN", f"{each.host} has since been in the run {latest.name}")


def _host_in(book: RunBook, host: str) -> RunHost:
    if host not in book.hosts:
        raise not_found(f"host in the run {book.name} named", host, book.hosts)
    return book.hosts[host]
