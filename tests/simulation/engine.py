"""A pretend engine, attached through the external driver. It knows what really runs.

A task does what its environment says: START and STOP are seconds, and FAULT is `crash`,
`never_healthy`, or `turns_bad` after BAD_AFTER seconds. A command of the form
`sleep SECONDS; exit STATUS` does just that.
"""

import asyncio
import contextlib
import re
from collections import Counter
from dataclasses import dataclass, field

from changeover import api
from changeover.runtime.errors import ServiceError
from changeover.specs.resources import Room, amounts_of
from changeover.specs.units import SECOND, nanos

Task = api.Task

_BETWEEN_OFFERS = 0.3


@dataclass
class Process:
    task: Task
    env: dict
    state: int = Task.STATE_STARTING
    health: int = Task.HEALTH_UNKNOWN
    end_reason: int = 0
    exit_status: int | None = None
    signalled_at: float | None = None
    timers: list = field(default_factory=list)

    @property
    def is_live(self):
        return self.state != Task.STATE_ENDED

    @property
    def is_serving(self):
        healthy = self.is_live and self.health == Task.HEALTH_HEALTHY
        return healthy and self.signalled_at is None


class Engine:
    def __init__(self, stub, cluster, makes_offers):
        self.hosts = {}
        self.processes = {}
        self.reservations = {}  # By host, then id.
        self.offers = {}  # By host.
        self.operations = []
        self.wants_offers = False
        self.cursed_hosts = set()  # Every task there crashes.
        self.expiring_hosts = set()  # The next offer from there expires as it is accepted.
        self.turns_away = False  # Every launch finds its offer gone.
        self.offers_singly = False  # One host's at a time, in place of all at once.
        self.destroy_refusal = ""
        self.violations = []
        self.observers = []
        self._stub, self._cluster, self._makes_offers = stub, cluster, makes_offers
        self._loop = asyncio.get_running_loop()
        self._unsent, self._woken = api.Report(), asyncio.Event()
        self._refused_until = {}
        self._offers_made = 0
        self._is_cured = False
        self._unnoticed = set()  # Unreachable, and not yet reported as that.
        self._next_offer_at = 0
        self._features = None

    # What is true

    def live(self, app=None, host=None):
        return [
            p
            for p in self.processes.values()
            if p.is_live and app in (None, p.task.app) and host in (None, p.task.host)
        ]

    def serving(self, app):
        return [
            p for p in self.live(app) if p.is_serving and not self.hosts[p.task.host].unreachable
        ]

    def layout(self, app):
        return dict(Counter(process.task.host for process in self.live(app)))

    def launches(self, app):
        return [process for process in self.processes.values() if process.task.app == app]

    def kills(self, app):
        return [process for process in self.launches(app) if process.signalled_at is not None]

    def room(self, host):
        room = Room.of(self.hosts[host].capacity)
        for reservation in self.reservations.get(host, {}).values():
            room.take(amounts_of(reservation.reserved))
        for process in self.live(host=host):
            room.take(amounts_of(process.task.used), process.task.ports)
        return room

    # What happens to it

    def add_host(self, name, cpus=8, scalars=None, **attributes):
        capacity = api.Capacity(cpus=cpus, memory_bytes=2**34, disk_bytes=2**36, scalars=scalars)
        capacity.ports.add(first=31000, last=31099)
        self.hosts[name] = api.Host(name=name, capacity=capacity, attributes=attributes)
        self._report().hosts.append(self.hosts[name])

    def remove_host(self, name):
        """As when a node is deleted. Its tasks and volumes go with it."""
        for process in self.live(host=name):
            self.change(process, Task.STATE_ENDED, end_reason=Task.END_REASON_GONE)
        del self.hosts[name]
        self.offers.pop(name, None)
        self.reservations.pop(name, None)
        self._report().removed_hosts.append(name)

    def set_reachable(self, host, reachable):
        self.hosts[host].unreachable = not reachable
        self.offers.pop(host, None)
        if host not in self._unnoticed:
            self._report().hosts.append(self.hosts[host])
        self._observe()

    def lose_unnoticed(self, host):
        """Nothing is reported until `notice_losses`, or a survey."""
        self._unnoticed.add(host)
        self.set_reachable(host, False)

    def notice_losses(self):
        self._report().hosts.extend(self.hosts[host] for host in sorted(self._unnoticed))
        self._unnoticed.clear()

    def take_surveys(self):
        self._features = api.Features(surveys=True)
        self._report().features.CopyFrom(self._features)

    def cure_all(self):
        """From now on every task becomes healthy and stays so, whatever its FAULT."""
        self._is_cured = True
        for process in self.live():
            if process.signalled_at is None and process.health != Task.HEALTH_FAILING:
                for timer in process.timers:
                    timer.cancel()
                self.set_health(process, Task.HEALTH_HEALTHY)

    def crash(self, process):
        self.change(process, Task.STATE_ENDED, end_reason=Task.END_REASON_EXITED)

    def exit(self, process, status):
        if process.is_live:
            process.exit_status = status
            self.crash(process)

    def set_health(self, process, health):
        self.change(process, Task.STATE_RUNNING, health)

    def change(self, process, state, health=Task.HEALTH_UNKNOWN, end_reason=0):
        if process.is_live:
            process.state, process.health, process.end_reason = state, health, end_reason
            self._tell(process)
            self._observe()

    def adopt(self, task_id, app, host):
        """A task that some other scheduler launched."""
        process = self.processes[task_id] = Process(Task(id=task_id, app=app, host=host), {})
        self.set_health(process, Task.HEALTH_HEALTHY)
        return process

    def rescind(self, host):
        self._report().rescinded_offer_ids.append(self.offers.pop(host).id)

    def offer_now(self, host):
        self._offers_made += 1
        used = {process.task.reservation_id for process in self.live(host=host)}
        self.offers[host] = api.Offer(
            id=f"offer-{self._offers_made}",
            host=host,
            free=self.room(host).capacity(),
            reservations=[r for r in self.reservations.get(host, {}).values() if r.id not in used],
        )
        self._report().offers.append(self.offers[host])
        return self.offers[host]

    # Talking to changeover

    async def run(self):
        while True:
            with contextlib.suppress(ServiceError):
                await self._attach()
            await asyncio.sleep(0.1)

    async def _attach(self):
        stream = self._stub.AttachEngine(api.AttachEngineRequest(cluster=self._cluster))
        async with contextlib.aclosing(stream):
            first = await anext(stream)
            self.offers.clear()
            self._unsent = api.Report(hosts=self.hosts.values(), features=self._features)
            self._woken.set()
            reporting = asyncio.create_task(self._keep_reporting())
            try:
                self._carry_out(first.operations)
                async for message in stream:
                    self._carry_out(message.operations)
            finally:
                reporting.cancel()

    async def _keep_reporting(self):
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), 1 if self._makes_offers else None)
            self._make_offers()
            self._woken.clear()
            report, self._unsent = self._unsent, api.Report()
            while report.ByteSize():
                try:
                    await self._stub.ReportEngine(
                        api.ReportEngineRequest(cluster=self._cluster, report=report)
                    )
                    break
                except ServiceError as error:
                    if error.violations:
                        self.violations.append(f"the engine's report was refused: {error}")
                    await asyncio.sleep(0.1)

    def _make_offers(self):
        for name, host in self.hosts.items() if self._makes_offers and self.wants_offers else ():
            if host.unreachable or self._refused_until.get(name, 0) > self._loop.time():
                continue
            held = self.offers.get(name)
            is_due = not self.offers_singly or self._next_offer_at <= self._loop.time()
            if is_due and (held is None or held.free != self.room(name).capacity()):
                self.offer_now(name)  # As a second offer, if one is held.
                self._next_offer_at = self._loop.time() + _BETWEEN_OFFERS
                if self.offers_singly:
                    self._loop.call_later(_BETWEEN_OFFERS + 0.001, self._woken.set)

    def _report(self):
        self._woken.set()
        return self._unsent

    def _tell(self, process):
        task = process.task
        if task.host in self.hosts and not self.hosts[task.host].unreachable:
            status = self._report().tasks.add(
                task_id=task.id,
                state=process.state,
                health=process.health,
                end_reason=process.end_reason,
                exit_status=process.exit_status,
            )
            if not task.owner:
                status.adoption.app, status.adoption.host = task.app, task.host

    def _observe(self):
        for observer in self.observers:
            observer()

    def _carry_out(self, operations):
        for operation in operations:
            self.operations.append(operation)
            kind = operation.WhichOneof("kind")
            getattr(self, f"_on_{kind}")(getattr(operation, kind))

    def _take_offer(self, offer_id, refuse_for=None):
        host = next((host for host, offer in self.offers.items() if offer.id == offer_id), None)
        if host:
            del self.offers[host]
            self._refused_until[host] = self._loop.time() + (
                nanos(refuse_for) / SECOND if refuse_for else 0
            )
        return host is not None or not self._makes_offers

    def _on_accept(self, accept):
        is_valid = self._take_offer(accept.offer_id, accept.refuse_for) and not self.turns_away
        if accept.host in self.expiring_hosts:
            self.expiring_hosts.remove(accept.host)
            self._refused_until[accept.host], is_valid = float("inf"), False
        for reservation in accept.reservations if is_valid else ():
            self.reservations.setdefault(accept.host, {})[reservation.id] = reservation
        for assignment in accept.tasks:
            if is_valid:
                self._start(assignment)
            else:
                self._report().tasks.add(
                    task_id=assignment.task.id,
                    state=Task.STATE_ENDED,
                    end_reason=Task.END_REASON_OFFER_LOST,
                )

    def _start(self, assignment):
        task = assignment.task
        if task.id in self.processes:
            self.violations.append(f"{task.id} was launched twice")
        if short := self.room(task.host).lacks(amounts_of(task.used), task.ports):
            self.violations.append(f"{task.id} overcommits {short} on {task.host}")
        process = self.processes[task.id] = Process(task, dict(assignment.spec.env))
        start = float(process.env.get("START", 1))
        fault = None if self._is_cured else process.env.get("FAULT")

        def after(seconds, action, *arguments):
            process.timers.append(self._loop.call_later(seconds, action, process, *arguments))

        after(start / 10, self.set_health, Task.HEALTH_UNKNOWN)
        if ends := re.fullmatch(r"sleep (\d+); exit (\d+)", assignment.spec.command):
            after(float(ends[1]), self.exit, int(ends[2]))
        elif fault == "crash" or task.host in self.cursed_hosts:
            after(start / 2, self.crash)
        elif fault != "never_healthy":
            after(start, self.set_health, Task.HEALTH_HEALTHY)
        if fault == "turns_bad":
            after(start + float(process.env["BAD_AFTER"]), self.set_health, Task.HEALTH_FAILING)
        self._observe()

    def _on_kill(self, kill):
        process = self.processes.get(kill.task_id)
        if process is None or process.signalled_at is not None or self.hosts[kill.host].unreachable:
            return
        process.signalled_at = self._loop.time()
        for timer in process.timers:
            timer.cancel()
        stop = float(process.env.get("STOP", 0.1))
        self._loop.call_later(
            stop, self.change, process, Task.STATE_ENDED, 0, Task.END_REASON_KILLED
        )
        self._observe()

    def _on_reconcile(self, reconcile):
        for assignment in reconcile.tasks:
            if process := self.processes.get(assignment.task.id):
                self._tell(process)
            else:
                self._report().tasks.add(
                    task_id=assignment.task.id,
                    state=Task.STATE_ENDED,
                    end_reason=Task.END_REASON_GONE,
                )

    def _on_decline(self, decline):
        self._take_offer(decline.offer_id, decline.refuse_for)

    def _on_destroy(self, destroy):
        refusal = (
            self.destroy_refusal if self._take_offer(destroy.offer_id) else "the offer is gone"
        )
        if not refusal:
            # It may never have heard of it, if the launch that was to make it was lost.
            self.reservations.get(destroy.host, {}).pop(destroy.reservation.id, None)
        self._report().destroy_outcomes.add(reservation_id=destroy.reservation.id, refusal=refusal)

    def _on_demand(self, demand):
        self.wants_offers = demand.wanted
        if demand.wanted:
            self._refused_until = {
                h: t for h, t in self._refused_until.items() if t == float("inf")
            }
            self._woken.set()

    def _on_survey(self, survey):
        self.notice_losses()
        self._report().surveyed = survey.number

    def _on_evacuate(self, evacuate):
        pass

    def _on_forget(self, forget):
        pass
