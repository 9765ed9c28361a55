"""Writes into each app's state which of its tasks have failed or ended."""

from changeover import api
from changeover.bounce.apps import backoff
from changeover.bounce.registry import AppRegistry
from changeover.fastcore import TaskFacts
from changeover.internal.v1.state_pb2 import AppState
from changeover.runtime.environment import Environment
from changeover.runtime.mirror import Changes
from changeover.specs.text import counted

_MOST_EVENTS = 20  # For one app at one time. Or a mass failure would push out all other events.


def note_failures(env: Environment, apps: AppRegistry, changes: Changes) -> None:
    unwell: dict[str, list[TaskFacts]] = {}
    live_task, failing = apps.mirror.live_task, api.Task.HEALTH_FAILING
    for task in changes.tasks:
        if (task.health == failing or not live_task(task.id)) and apps.owns(task):
            unwell.setdefault(task.app, []).append(task)
    for name, tasks in unwell.items():
        with env.containing_bugs(app=name):
            _note(env, apps, apps.states[name], tasks)


def _note(env: Environment, apps: AppRegistry, state: AppState, tasks: list[TaskFacts]) -> None:
    mirror, replaced = apps.mirror, []
    if state.replacements:
        replaced = [
            t.id for t in tasks if t.id in state.replacements and not mirror.live_task(t.id)
        ]
    for task_id in replaced:
        del state.replacements[task_id]
    failed = backoff.count_failures(apps.streaks_of(state), tasks, mirror.tasks, env.clock())
    if replaced or failed:
        apps.save(state)
    launched = [task for task in failed if task.end_reason != api.Task.END_REASON_OFFER_LOST]
    for task in launched[:_MOST_EVENTS]:
        why = task.record().message or "no reason given"
        message = f"{task.id} (version {task.version}) failed: {why}"
        env.events.record("task.failed", message, app=task.app, host=task.host, task_ids=[task.id])
    if others := launched[_MOST_EVENTS:]:
        message = f"{counted(len(others), 'more task')} failed at the same time"
        env.events.record("task.failed", message, app=state.app.spec.name)
