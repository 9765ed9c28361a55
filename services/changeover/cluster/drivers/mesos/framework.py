"""What the framework does about each event and each operation. It makes no request itself."""

from collections.abc import Callable, Iterable
from functools import partial

from changeover import api
from changeover.cluster.drivers.interface import Reporter, ended
from changeover.cluster.drivers.mesos.agents import Agents
from changeover.cluster.drivers.mesos.calls import Calls, Json, id_of, tagged
from changeover.cluster.drivers.mesos.checks import OwnChecks
from changeover.cluster.drivers.mesos.offers import Bundle, Offers
from changeover.cluster.drivers.mesos.operations import plan_accept, plan_destroy
from changeover.cluster.drivers.mesos.resources import Stock, total
from changeover.cluster.drivers.mesos.tasks import ALIVE, Tasks
from changeover.internal.v1.mesos_pb2 import MesosConfig, MesosTask
from changeover.runtime.environment import Environment
from changeover.specs.predicates import copy_of
from changeover.specs.units import SECOND, nanos

# Mesos runs it for us, but it is not on record. Updates carry no labels to say whose it was.
STRAY_APP = "mesos-stray"

_UNWANTED_SECONDS = 5
_OPERATION_UNDER_WAY = ("OPERATION_PENDING", "OPERATION_UNREACHABLE", "OPERATION_RECOVERING")

Outcome = Callable[[str], None]  # Told why an operation failed, or nothing.


class Framework:
    """Turns Mesos's events into reports, and operations into calls."""

    def __init__(
        self, env: Environment, cluster: str, config: MesosConfig, reporter: Reporter
    ) -> None:
        self.calls = Calls()
        self.agents = Agents(env, cluster, config)
        self.tasks = Tasks(env, cluster, self.calls)
        self.checks = OwnChecks(self._report_checked)
        self._env = env
        self._config = config
        self._reporter = reporter
        self._offers = Offers(config.role)
        self._inverse_offers: dict[str, str] = {}  # Agents, by the id of the offer.
        self._outcomes: dict[str, Outcome] = {}  # By operation id.
        self._wants_offers = False
        self._is_looking = False

    def start_afresh(self) -> None:
        """A new subscription has no offers, and begins suppressed."""
        self.calls.clear()
        self._offers.clear()
        self._inverse_offers.clear()
        for agent_id in self.tasks.agent_ids():
            self.agents.doubt_schedule(agent_id)
        self._outcomes.clear()
        self.tasks.start_afresh()
        self._is_looking = False
        if self._wants_offers:
            self._ask_for_offers()

    def report(self, report: api.Report | None = None) -> None:
        """Along with whatever has changed about the hosts."""
        report, changes = report or api.Report(), self.agents.take_changes()
        report.hosts.extend(changes.hosts)
        for agent_id in changes.fallen_silent:
            report.tasks.extend(self.tasks.running_on(agent_id))
        for status in report.tasks:
            record = self.tasks.record_of(status.task_id)
            if record and status.state != api.Task.STATE_ENDED:
                status.eviction_requested = self.agents.is_leaving(record.agent_id)
            if record and record.has_own_checks:
                self.checks.amend(status)
            if record and status.state != api.Task.STATE_ENDED:
                self._doubt_if_silent(status, record.agent_id)
        if report.ListFields():
            self._reporter.report(report)
        # The answers will carry the news.
        for agent_id in dict.fromkeys(changes.leaving_or_staying + changes.heard_again):
            self.tasks.reconcile(self.tasks.live_on(agent_id))
        if changes.any_returned:  # Perhaps with tasks that we were told are gone.
            self.calls.add("RECONCILE", tasks=[])
        self._answer_inverse_offers()

    def _doubt_if_silent(self, status: api.TaskStatus, agent_id: str) -> None:
        """The master answers for such an agent with the last thing that it heard."""
        if why := self.agents.silence_of(agent_id):
            status.health, status.message = api.Task.HEALTH_UNKNOWN, why
            if not self.agents.is_reachable(agent_id):
                status.state = api.Task.STATE_UNREACHABLE

    def _report_checked(self, task_id: str) -> None:
        record = self.tasks.record_of(task_id)
        if record and self.agents.is_reachable(record.agent_id):
            status = api.TaskStatus(task_id=task_id, state=api.Task.STATE_RUNNING)
            self.report(api.Report(tasks=[status]))

    def visible_on(self, agent_id: str) -> api.Capacity:
        bundle = self._offers.on(agent_id)
        held = (
            part
            for task in self.tasks.live_on(agent_id).values()
            for part in (task.used, task.reserved)
        )
        return total([bundle.stock().capacity() if bundle else api.Capacity(), *held])

    def look(self, is_looking: bool) -> None:
        """Ask for offers only to learn from them."""
        self._is_looking = is_looking
        if not self._wants_offers:
            self._ask_for_offers()

    def _ask_for_offers(self) -> None:
        wanted = self._wants_offers or self._is_looking
        self.calls.add("REVIVE" if wanted else "SUPPRESS", roles=[self._config.role])

    # Operations

    def carry_out(self, operation: api.Operation) -> None:
        match operation.WhichOneof("kind"):
            case "accept":
                self._accept(operation.accept)
            case "decline":
                if bundle := self._offers.named(operation.decline.offer_id):
                    self.report(self._decline(bundle, nanos(operation.decline.refuse_for) / SECOND))
            case "kill":
                self.tasks.kill(operation.kill.task_id)
            case "destroy":
                self._destroy(operation.destroy)
            case "reconcile":
                for assignment in operation.reconcile.tasks:
                    if not self.tasks.record_of(assignment.task.id):  # Its launch was never sent.
                        agent_id = self.agents.id_of(assignment.task.host)
                        self.tasks.follow(assignment, agent_id, api.Capacity())
                    self.checks.follow(assignment)
                self.tasks.reconcile(each.task.id for each in operation.reconcile.tasks)
            case "demand":
                self._wants_offers = operation.demand.wanted
                self._ask_for_offers()

    def _accept(self, accept: api.Operation.Accept) -> None:
        accept, asked = copy_of(accept), accept.tasks
        del accept.tasks[:]
        accept.tasks.extend(each for each in asked if not self.tasks.record_of(each.task.id))
        bundle = self._offers.named(accept.offer_id)
        if bundle is None:
            lost, why = api.Task.END_REASON_OFFER_LOST, "Mesos took the offer back"
            self.report(api.Report(tasks=[ended(a.task.id, lost, why) for a in accept.tasks]))
            return
        plan = plan_accept(accept, bundle.stock(), bundle.agent_id, self._config)
        for assignment, reserved in plan.launched:
            self.tasks.follow(assignment, bundle.agent_id, reserved)
            self.checks.follow(assignment)
        operations = []
        for reservation_id, steps in plan.reserving.items():
            users = [a.task.id for a in accept.tasks if a.task.reservation_id == reservation_id]
            outcome = partial(self._reserved, reservation_id, accept.host, users)
            operations += [self._awaited(step, outcome) for step in steps]
        if plan.task_infos:
            operations.append(tagged("LAUNCH", {"task_infos": plan.task_infos}))
        report = self._use(bundle, operations, nanos(accept.refuse_for) / SECOND)
        report.tasks.extend(plan.refused)
        self.report(report)

    def _reserved(self, reservation_id: str, host: str, task_ids: list[str], failure: str) -> None:
        if failure:
            message = f"Mesos refused to make reservation {reservation_id}: {failure}"
            self._env.events.record("reservation.rejected", message, host=host, task_ids=task_ids)
            for task_id in task_ids:
                self.tasks.note_unreserved(task_id, message)

    def _destroy(self, destroy: api.Operation.Destroy) -> None:
        def conclude(failure: str, is_last: bool = True) -> None:
            if failure or is_last:
                outcome = api.DestroyOutcome(reservation_id=destroy.reservation.id, refusal=failure)
                self.report(api.Report(destroy_outcomes=[outcome]))

        bundle = self._offers.named(destroy.offer_id)
        pieces = (bundle.stock() if bundle else Stock()).reserved.get(destroy.reservation.id)
        steps = plan_destroy(pieces) if pieces else []
        if bundle:
            awaited = [self._awaited(s, partial(conclude, is_last=s is steps[-1])) for s in steps]
            self.report(self._use(bundle, awaited, refuse_seconds=0))
        if not steps:
            conclude("Mesos took the offer back")

    def _awaited(self, operation: Json, outcome: Outcome) -> Json:
        """Without an id, an operation fails in silence."""
        operation_id = f"{operation['type'].lower()}-{self._env.new_id()}"
        self._outcomes[operation_id] = outcome
        return operation | {"id": id_of(operation_id)}

    def _use(self, bundle: Bundle, operations: list[Json], refuse_seconds: float) -> api.Report:
        if not operations:
            return self._decline(bundle, refuse_seconds)
        self.calls.add("ACCEPT", operations=operations, **_answer_to(bundle, refuse_seconds))
        return self._offers.remove(bundle)

    def _decline(self, bundle: Bundle, refuse_seconds: float) -> api.Report:
        self.calls.add("DECLINE", **_answer_to(bundle, refuse_seconds))
        return self._offers.remove(bundle)

    def take_refusal(self, call: Json, why: str) -> None:
        """The master would not read this call, so its offers are unused and its tasks unborn."""
        self._env.events.record("cluster.call_refused", why)
        if accept := call.get("accept"):
            self.calls.add("DECLINE", offer_ids=accept["offer_ids"], filters=accept["filters"])
            for operation in accept["operations"]:
                if "id" in operation:
                    self._conclude(operation["id"]["value"], why)
                for info in operation.get("launch", {}).get("task_infos", []):
                    error = {"task_id": info["task_id"], "state": "TASK_ERROR", "message": why}
                    self._take_update(error)

    # Events

    def take_event(self, event: Json) -> None:
        """Kinds that are not known are ignored, as Mesos asks."""
        kind = event.get("type", "")
        body = event.get(kind.lower(), {})
        match kind:
            case "OFFERS":
                self._take_offers(body.get("offers", []))
            case "RESCIND":
                self._take_rescind(body["offer_id"]["value"])
            case "UPDATE":
                self._take_update(body["status"])
            case "UPDATE_OPERATION_STATUS":
                self._take_operation_status(body["status"])
            case "INVERSE_OFFERS":
                self._take_inverse_offers(body.get("inverse_offers", []))
            case "RESCIND_INVERSE_OFFER":
                agent_id = self._inverse_offers.pop(body["inverse_offer_id"]["value"], "")
                self.agents.doubt_schedule(agent_id)
            case "FAILURE" if "executor_id" not in body:
                self.agents.set_reachable(body["agent_id"]["value"], False)
        self.report()

    def _take_offers(self, offers: Iterable[Json]) -> None:
        report, bundles = api.Report(), {}
        for offer in offers:
            bundle = self._offers.add(offer)
            bundles[bundle.agent_id] = bundle
            self.agents.offered(offer, self.visible_on(bundle.agent_id))
        for agent_id, bundle in bundles.items():
            host = self.agents.name_of(agent_id)
            # Offers that nobody asked for go back, unless they complete one that is held.
            if host and (self._wants_offers or bundle.ids):
                report.MergeFrom(self._offers.announce(bundle, host))
            else:
                report.MergeFrom(self._decline(bundle, _UNWANTED_SECONDS))
        self.report(report)

    def _take_rescind(self, offer_id: str) -> None:
        if bundle := self._offers.named(offer_id):
            self._offers.rescind(bundle, offer_id)
            if bundle.resources:
                self.report(self._offers.announce(bundle, self.agents.name_of(bundle.agent_id)))
            else:
                self.report(self._offers.remove(bundle))

    def _take_update(self, update: Json) -> None:
        task_id, agent_id = update["task_id"]["value"], update.get("agent_id", {}).get("value", "")
        report, adoption = api.Report(), None
        if update["state"] in ALIVE:
            adoption = self._adoption(task_id, agent_id)
            if update.get("reason") == "REASON_AGENT_REREGISTERED":
                self.agents.set_reachable(agent_id, True)
        if status := self.tasks.read(update):
            status.MergeFrom(api.TaskStatus(adoption=adoption))
            report.tasks.append(status)
            if status.state == api.Task.STATE_ENDED and (record := self.tasks.record_of(task_id)):
                report.MergeFrom(self._vacate(record))
        self.report(report)
        if "uuid" in update:  # Like every call, it waits until what was just reported is stored.
            names = {key: update[key] for key in ("agent_id", "task_id", "uuid")}
            self.calls.add("ACKNOWLEDGE", **names)

    def _adoption(self, task_id: str, agent_id: str) -> api.Adoption | None:
        """For a task that may not be on record. Only the SLA service can be rid of it."""
        record, host = self.tasks.record_of(task_id), self.agents.name_of(agent_id)
        if not host or (record and not record.HasField("end_time")):
            return None
        if not record:
            stray = api.Assignment(task=api.Task(id=task_id, host=host))
            self.tasks.follow(stray, agent_id, api.Capacity())
            message = f"Mesos runs {task_id}, which was not on record; it is listed as {STRAY_APP}"
            self._env.events.record("task.adopted", message, host=host, task_ids=[task_id])
        return api.Adoption(app=STRAY_APP, host=host)

    def _vacate(self, task: MesosTask) -> api.Report:
        bundle = self._offers.on(task.agent_id)
        if bundle and task.reserved.ListFields():
            # An offer that lacks an idle reservation would be taken for proof that it is gone.
            return self._decline(bundle, refuse_seconds=0)
        return api.Report()

    def _take_operation_status(self, status: Json) -> None:
        if "operation_id" not in status:
            return
        if status["state"] not in _OPERATION_UNDER_WAY:
            is_done = status["state"] == "OPERATION_FINISHED"
            failure = "" if is_done else status.get("message") or status["state"]
            self._conclude(status["operation_id"]["value"], failure)
        if "uuid" in status:
            names = {key: status[key] for key in ("agent_id", "operation_id") if key in status}
            self.calls.add("ACKNOWLEDGE_OPERATION_STATUS", uuid=status["uuid"]["value"], **names)

    def _conclude(self, operation_id: str, failure: str) -> None:
        if outcome := self._outcomes.pop(operation_id, None):
            outcome(failure)

    def _take_inverse_offers(self, offers: Iterable[Json]) -> None:
        for offer in offers:
            if agent_id := offer.get("agent_id", {}).get("value"):
                self._inverse_offers[offer["id"]["value"]] = agent_id
                self.agents.schedule(agent_id, offer["unavailability"])

    def _answer_inverse_offers(self) -> None:
        """Accepting tells the operator that the machine may go, so it waits until that is true."""
        for offer_id, agent_id in list(self._inverse_offers.items()):
            if self.agents.is_leaving(agent_id) and not self.tasks.live_on(agent_id):
                del self._inverse_offers[offer_id]
                self.calls.add("ACCEPT_INVERSE_OFFERS", inverse_offer_ids=[id_of(offer_id)])


def _answer_to(bundle: Bundle, refuse_seconds: float) -> Json:
    offer_ids = [id_of(offer_id) for offer_id in bundle.resources]
    return {"offer_ids": offer_ids, "filters": {"refuse_seconds": refuse_seconds}}
