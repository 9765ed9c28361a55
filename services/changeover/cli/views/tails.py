"""Commands that print what has happened: events, and the tasks' logs."""

import codecs
import queue
import threading
import time
from collections.abc import Iterator, Sequence

import click

from changeover import api
from changeover.cli import completion
from changeover.cli.options import COUNT, RemoteCommand, connect, json_option, since_option
from changeover.cli.output import one_line, say, say_json
from changeover.cli.views.status import require_known_app
from changeover.client import Client, Code, ServiceError
from changeover.runtime.auth.roles import ADMIN
from changeover.specs.predicates import is_live
from changeover.specs.units import format_time, nanos

_LOG_POLL_SECONDS = 0.5
_LOG_BYTES = 2**20
_ENDED_TASKS_SHOWN = 3
_EVENTS_SHOWN = 100

_follow = click.option("-f", "--follow", is_flag=True, help="Keep printing as more comes.")


@click.command(cls=RemoteCommand)
@click.argument("app", required=False, shell_complete=completion.apps)
@click.option("--host", default="", shell_complete=completion.hosts, help="Only this host's.")
@click.option("-n", "--limit", type=COUNT, help="0 for all. Default: 100, or all with --since.")
@since_option
@click.option("--audit", is_flag=True, help="Show who asked for which change instead.")
@_follow
@json_option
def events(
    app: str | None,
    host: str,
    limit: int | None,
    since: int,
    audit: bool,
    follow: bool,
    as_json: bool,
) -> None:
    """Show what the services did, and why."""
    client, wanted = connect(), api.EventFilter(app=app or "", host=host, audit=audit)
    past: list[api.Event] = []
    services = [name for name in client.addresses if client.health(name) != "unreachable"]
    for name in client.addresses:
        if services and name not in services:
            say(f"warning: the {name} service is unreachable; its events are left out", True)
            continue
        pages = client.pages(client.events[name].ListEvents, api.ListEventsRequest(filter=wanted))
        past += (event for page in pages for event in page.events)
    if limit is None:
        limit = 0 if since else _EVENTS_SHOWN
    recent = (event for event in past if nanos(event.time) >= since)
    shown = sorted(recent, key=lambda event: nanos(event.time))[-limit:]
    if as_json and not follow:
        say_json(shown)
        return

    def show(event: api.Event) -> None:
        if as_json:
            say_json(event, on_one_line=True)
            return
        app_name = f"{event.app}: " if event.app else ""
        # The admin's actor is only a claim, so the trail shows that it was the admin's.
        who = (
            f"{ADMIN} ({event.actor})"
            if audit and event.token_name == ADMIN != event.actor
            else event.actor
        )
        by = f" [{who}]" if who else ""
        say(
            one_line(f"{format_time(nanos(event.time))} {event.type} {app_name}{event.message}{by}")
        )

    for event in shown:
        show(event)
    if follow:
        for event in _new_events(client, services, wanted, past):
            show(event)


def _new_events(
    client: Client, services: Sequence[str], wanted: api.EventFilter, past: list[api.Event]
) -> Iterator[api.Event]:
    arrivals: queue.Queue[api.Event | Exception] = queue.Queue()

    def watch(name: str) -> None:
        last = max((event.sequence for event in past if event.service == name), default=0)
        request = api.WatchEventsRequest(filter=wanted, after_sequence=last)
        try:
            for update in client.follow(client.events[name].WatchEvents, request):
                for event in update.events:
                    request.after_sequence = event.sequence  # Where a restarted watch resumes.
                    arrivals.put(event)
        except (ServiceError, ValueError) as error:  # The latter, once the client is closed.
            arrivals.put(error)

    for name in services:
        threading.Thread(target=watch, args=[name], daemon=True).start()
    while not isinstance(arrival := arrivals.get(), Exception):
        yield arrival
    raise arrival


class Tail:
    """One task's log, as whole lines."""

    def __init__(self, task_id: str, offset: int | None = None) -> None:
        """With no offset, it begins near the end."""
        self._request = api.ReadLogRequest(task_id=task_id, offset=offset, max_bytes=_LOG_BYTES)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished = ""

    @property
    def offset(self) -> int:
        return self._request.offset

    def read(self, client: Client, is_last: bool) -> list[str]:
        response = client.cluster.ReadLog(self._request)
        self._request.offset = response.next_offset
        text = self._unfinished + self._decoder.decode(response.data)
        *lines, self._unfinished = text.replace("\r\n", "\n").split("\n")
        if self._unfinished and (is_last or len(self._unfinished) > _LOG_BYTES):
            lines.append(self._unfinished)
            self._unfinished = ""
        return lines


@click.command(cls=RemoteCommand)
@click.argument("name", metavar="APP_OR_TASK", shell_complete=completion.apps)
@click.option("-n", "--lines", type=COUNT, default=100, show_default=True, help="For each task.")
@_follow
@json_option
def logs(name: str, lines: int, follow: bool, as_json: bool) -> None:
    """Print the output of an app's tasks, and of the last few that failed."""
    client = connect()
    tails: dict[str, Tail] = {}
    finished: set[str] = set()
    while True:
        for task in _tasks_to_read(client, name, reading=set(tails)):
            if task.id in finished:
                continue
            is_first = task.id not in tails
            tail = tails.setdefault(task.id, Tail(task.id))
            found = tail.read(client, is_last=not (follow and is_live(task)))
            for line in found[max(len(found) - lines, 0) :] if is_first else found:
                if as_json:
                    say_json({"task_id": task.id, "line": line}, on_one_line=True)
                else:
                    say(line if task.id == name else f"{task.id} | {line}")
            if not is_live(task):
                finished.add(task.id)
        if not follow or name in finished:
            return
        time.sleep(_LOG_POLL_SECONDS)


def _tasks_to_read(client: Client, name: str, reading: set[str]) -> list[api.Task]:
    tasks = client.tasks(name, show_ended=True) if name else []
    if not tasks:
        try:
            return [client.cluster.GetTask(api.GetTaskRequest(task_id=name)).task]
        except ServiceError as error:
            if error.code != Code.NOT_FOUND:
                raise
        require_known_app(client, name)
    tasks.sort(key=lambda task: nanos(task.create_time))
    failed = [
        task.id
        for task in tasks
        if task.end_reason == api.Task.END_REASON_EXITED
        or task.withdrawal.cause == api.CAUSE_HEALTH
    ]
    wanted = reading.union(failed[-_ENDED_TASKS_SHOWN:])
    return [task for task in tasks if is_live(task) or task.id in wanted]
