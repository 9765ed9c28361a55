"""One worker for each canary that is judged. It writes the evidence into the app's rollout.

The plan reads only that, so a slow source holds up nothing but its own canary's promotion.
"""

import asyncio

import aiohttp

from changeover import api
from changeover.bounce.analysis.judge import Case, Judge
from changeover.bounce.analysis.sources import HttpSources, Subject
from changeover.bounce.apps import canary_steps, rollouts
from changeover.bounce.registry import AppRegistry
from changeover.runtime.environment import Environment
from changeover.runtime.work_queue import WorkQueue
from changeover.specs.canaries import interval_of, is_judged
from changeover.specs.predicates import copy_of
from changeover.specs.units import SECOND, timestamp


class AnalysisLoop:
    """Looks at every canary at its interval, and rolls back one that has failed."""

    def __init__(self, env: Environment, apps: AppRegistry) -> None:
        self._env = env
        self._apps = apps
        self._changed = WorkQueue(env.clock)
        self._workers: dict[str, tuple[Case, asyncio.Task[None]]] = {}
        apps.listeners.append(self._changed.soon)

    async def run(self) -> None:
        connector = aiohttp.TCPConnector(force_close=True, limit=0)
        async with (
            aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar()) as web,
            asyncio.TaskGroup() as group,
        ):
            while True:
                for name in await self._changed.due():
                    case = self._case_of(name)
                    if name in self._workers and self._workers[name][0] != case:
                        self._workers.pop(name)[1].cancel()
                    if case and name not in self._workers:
                        work = self._work(Judge(case, HttpSources(web)))
                        self._workers[name] = case, group.create_task(work)

    def _case_of(self, name: str) -> Case | None:
        state = self._apps.states.get(name)
        if not (state and canary_steps.current(state.app) and is_judged(state.app.spec.canary)):
            return None
        app = state.app
        return Case(
            Subject(name, app.version, rollouts.last_good_version(state)),
            app.rollout.number,
            app.rollout.canary.step,
            copy_of(app.spec.canary),
            copy_of(app.spec.drain.haproxy),
        )

    async def _work(self, judge: Judge) -> None:
        name = judge.case.subject.app
        while self._case_of(name) == judge.case:
            with self._env.containing_bugs(app=name):
                await self._look(judge)
            await asyncio.sleep(interval_of(judge.case.settings) / SECOND)
        if self._workers.get(name, (None,))[0] is judge.case:
            del self._workers[name]
            self._changed.soon(name)

    async def _look(self, judge: Judge) -> None:
        subject, now = judge.case.subject, self._env.clock()
        tasks, app = self._apps.mirror.tasks_of(subject.app), self._apps.states[subject.app].app
        has_served = any(t.was_healthy and t.version == subject.canary_version for t in tasks)
        if not (has_served or canary_steps.is_holding(app)):
            return
        versions = {task.id: task.version for task in tasks}
        before = copy_of(app.rollout.canary)
        counts, evidence = await judge.look(before, versions, now)
        if self._case_of(subject.app) != judge.case:
            return
        state = self._apps.states[subject.app]
        progress, event = state.app.rollout.canary, None
        progress.errors.CopyFrom(counts)
        del progress.evidence[:]
        progress.evidence.extend(evidence)
        if before.HasField("hold_start_time"):  # Only then was every check made.
            progress.look_time.CopyFrom(timestamp(now))
        if failed := [e.message for e in evidence if e.result == api.Evidence.RESULT_FAILED]:
            # On a new state, as a request would: a pass that is under way must not act on the old.
            state = copy_of(state)
            event = canary_steps.reject(state, "; ".join(failed), self._env.clock())
        self._apps.save(state, event)
