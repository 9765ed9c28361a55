"""Keeps the framework subscribed, and runs its loops for as long as it is.

Any doubt about a call ends the subscription. Subscribing again voids the old stream and its
offers, so an ACCEPT that was on its way can no longer land, and reconciliation gives the last word
on its tasks.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator, Sequence

from changeover import api
from changeover.cluster.drivers.interface import Reporter
from changeover.cluster.drivers.mesos.calls import Json, id_of, tagged
from changeover.cluster.drivers.mesos.connection import (
    FrameworkError,
    InvalidCallError,
    MasterError,
    Masters,
    Subscription,
    explained,
)
from changeover.cluster.drivers.mesos.framework import Framework
from changeover.cluster.drivers.mesos.resources import total
from changeover.internal.v1.config_pb2 import ClusterConfig
from changeover.internal.v1.mesos_pb2 import MesosFramework
from changeover.runtime.clock import wait_for_event
from changeover.runtime.environment import Environment
from changeover.specs.clusters import all_task_options
from changeover.specs.units import MINUTE, SECOND, nanos

_CAPABILITIES = ("MULTI_ROLE", "RESERVATION_REFINEMENT", "PARTITION_AWARE", "TASK_KILLING_STATE")
_REMOVED = "Framework has been removed"
_FRAMEWORKS = "mesos_framework"

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 5
# After an ERROR, which needs a person. It may also be a second copy of us, not to be fought with.
_REFUSED_PAUSE_SECONDS = 30
_SURVEY_SECONDS = 30
_SILENCE_CHECK = 5 * SECOND
_LOOK_SECONDS = 5
_SURVEYS_PER_AGEING = 3  # Two of these periods must be well within a rollout's patience.
_RECONCILE_SECONDS = 600
_OFFERS_AT_ONCE = 50


class MesosDriver:
    """The Driver for one Mesos cluster."""

    name = "mesos"
    makes_offers = True
    runs_images = True

    _reporter: Reporter
    _framework: Framework

    def __init__(self, env: Environment, config: ClusterConfig) -> None:
        self._env = env
        self._cluster = config.name
        self._config = config.mesos
        self._masters = Masters(config.mesos)
        self._stored = env.store.load(_FRAMEWORKS, MesosFramework).get(
            config.name, MesosFramework()
        )
        self._is_surveying = False
        self._one_survey = asyncio.Lock()
        self._survey_number = 0  # The last that the cluster service asked for.
        self._survey_wanted = asyncio.Event()
        self._complaints: dict[str, str] = {}  # The last of each kind, so as not to repeat it.

    async def run(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._framework = Framework(self._env, self._cluster, self._config, reporter)
        features = all_task_options()
        features.surveys = self._config.operator_api
        reporter.report(api.Report(features=features))
        pause = _FIRST_PAUSE_SECONDS
        while True:
            began = self._env.clock()
            error = await self._until_failure()
            self._complain("cluster.failed", f"cluster {self._cluster}: {error}")
            if self._env.clock() - began > MINUTE:
                pause = _FIRST_PAUSE_SECONDS
            if isinstance(error, FrameworkError) and str(error) == _REMOVED and self._stored.id:
                self._abandon_framework()
            elif isinstance(error, FrameworkError):
                await asyncio.sleep(_REFUSED_PAUSE_SECONDS)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def submit(self, operations: Sequence[api.Operation]) -> None:
        for operation in operations:
            if operation.HasField("survey"):
                self._survey_number = operation.survey.number
                self._survey_wanted.set()
            else:
                self._framework.carry_out(operation)

    async def read_log(self, task_id: str, offset: int | None, max_bytes: int) -> None:
        return None

    # One subscription

    async def _until_failure(self) -> MasterError:
        try:
            async with self._masters.subscribe(self._subscribe_call()) as subscription:
                return await self._serve(subscription)
        except MasterError as error:
            return error

    def _subscribe_call(self) -> Json:
        config = self._config
        capabilities = [*_CAPABILITIES, *(["GPU_RESOURCES"] if config.gpu_agents else [])]
        info: Json = {
            "user": config.user,
            "name": config.framework_name,
            "roles": [config.role],
            "checkpoint": True,  # Or restarting an agent kills its tasks.
            "failover_timeout": nanos(config.failover_timeout) / SECOND,
            "capabilities": [{"type": capability} for capability in capabilities],
        }
        if config.principal:
            info["principal"] = config.principal
        call = tagged("SUBSCRIBE", {"framework_info": info, "suppressed_roles": [config.role]})
        if self._stored.id:
            call["framework_id"] = info["id"] = id_of(self._stored.id)
        return call

    def _store_framework_id(self, framework_id: str) -> None:
        self._stored = MesosFramework(id=framework_id)
        self._env.store.put(_FRAMEWORKS, self._cluster, self._stored)

    def _abandon_framework(self) -> None:
        message = (
            f"Mesos has removed framework {self._stored.id} and killed its tasks; "
            f"cluster {self._cluster} subscribes as a new one"
        )
        self._env.events.record("cluster.framework_removed", message)
        self._store_framework_id("")

    async def _serve(self, subscription: Subscription) -> MasterError:
        framework = self._framework
        if subscription.framework_id != self._stored.id:
            self._store_framework_id(subscription.framework_id)
        framework.start_afresh()
        await self._survey(subscription)  # First, or for a moment there would seem to be no room.
        self._reporter.connected(framework.agents.names())
        self._complaints.pop("cluster.failed", None)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(framework.checks.run())
                group.create_task(self._read_events(subscription))
                group.create_task(self._send_calls(subscription))
                group.create_task(self._watch_agents(subscription))
                group.create_task(self._watch_for_silence(subscription))
                group.create_task(self._watch_tasks())
                group.create_task(self._report_settled_tasks())
                group.create_task(framework.tasks.run_retries())
        except* MasterError as failures:
            # The stream has the better explanation, when a call has failed as well.
            errors = [error for error in failures.exceptions if isinstance(error, MasterError)]
            failure = max(errors, key=lambda error: isinstance(error, FrameworkError))
        self._reporter.disconnected()
        return failure

    async def _read_events(self, subscription: Subscription) -> None:
        while True:
            event = await subscription.next_event()
            with explained(subscription.master):
                for part in _in_parts(event):
                    self._framework.take_event(part)
                    await asyncio.sleep(0)

    async def _send_calls(self, subscription: Subscription) -> None:
        """One at a time, so that a KILL or a RECONCILE cannot overtake its task's launch."""
        while True:
            calls = await self._framework.calls.take()
            # The framework's id, each task's agent, and what each acknowledged update said.
            await self._env.store.settle()
            for call in calls:
                try:
                    await subscription.call(call)
                except InvalidCallError as error:
                    self._framework.take_refusal(call, str(error))

    async def _report_settled_tasks(self) -> None:
        while True:
            self._framework.report(api.Report(tasks=await self._framework.tasks.settled()))

    async def _watch_tasks(self) -> None:
        """What the master itself says of a task is sent only once, and may be missed."""
        framework = self._framework
        while True:
            framework.calls.add("RECONCILE", tasks=[])  # For tasks that we do not know of.
            await asyncio.sleep(_RECONCILE_SECONDS)
            live = framework.tasks.live()
            framework.tasks.reconcile(live)
            framework.tasks.forget_long_ended()
            removed = framework.agents.remove_long_lost({task.host for task in live.values()})
            framework.report(api.Report(removed_hosts=removed))

    async def _watch_agents(self, subscription: Subscription) -> None:
        """Nobody asks for offers where there seems to be no room, so we must look for ourselves."""
        framework = self._framework
        for count in itertools.count(1):
            if not self._is_surveying or framework.agents.any_is_due_for_maintenance():
                framework.look(True)
                await asyncio.sleep(_LOOK_SECONDS)
                framework.look(False)
            await asyncio.sleep(_SURVEY_SECONDS)
            if not self._is_surveying and count % _SURVEYS_PER_AGEING == 0:
                framework.agents.age_estimates(framework.visible_on)
            framework.agents.review_schedules()
            await self._survey(subscription)

    async def _watch_for_silence(self, subscription: Subscription) -> None:
        """Every few seconds, and whenever a task is about to leave service."""
        agents = self._framework.agents
        while True:
            await wait_for_event(self._survey_wanted, _SILENCE_CHECK)
            self._survey_wanted.clear()
            number, began = self._survey_number, self._env.clock()
            if self._is_surveying:
                # The next whole survey says what is wrong, should it last.
                with contextlib.suppress(MasterError), explained(subscription.master):
                    async with self._one_survey:
                        agents.begin_survey()
                        agents.note_silences(await subscription.get_agents())
            self._framework.report(api.Report(surveyed=number))
            # A large cluster's master must have time for other things.
            await asyncio.sleep((self._env.clock() - began) / SECOND)

    async def _survey(self, subscription: Subscription) -> None:
        if self._config.operator_api:
            try:
                async with self._one_survey:
                    await self._ask_about_agents(subscription)
            except MasterError as error:
                self._is_surveying = False
                self._framework.agents.forget_silences()
                message = f"cluster {self._cluster} estimates its capacity from offers: {error}"
                self._complain("cluster.estimating", message)
            else:
                self._is_surveying = True
                self._complaints.pop("cluster.estimating", None)
        self._framework.report()

    async def _ask_about_agents(self, subscription: Subscription) -> None:
        agents, tasks = self._framework.agents, self._framework.tasks
        before = {agent_id: dict(tasks.live_on(agent_id)) for agent_id in tasks.agent_ids()}

        def ours(agent_id: str) -> api.Capacity:
            """A task that began or ended meanwhile must not be taken for someone else's."""
            either = {**before.get(agent_id, {}), **tasks.live_on(agent_id)}
            return total(task.used for task in either.values())

        agents.begin_survey()
        answer = await subscription.get_agents()
        with explained(subscription.master):
            await agents.surveyed(answer, subscription.master_info, ours)

    def _complain(self, kind: str, message: str) -> None:
        if self._complaints.get(kind) != message:
            self._complaints[kind] = message
            self._env.events.record(kind, message)


def _in_parts(event: Json) -> Iterator[Json]:
    """One event can offer a whole cluster, which would keep the service from all else."""
    if event.get("type") != "OFFERS":
        yield event
    offers = event.get("offers", {}).get("offers", [])
    for start in range(0, len(offers), _OFFERS_AT_ONCE):
        yield tagged("OFFERS", {"offers": offers[start : start + _OFFERS_AT_ONCE]})
