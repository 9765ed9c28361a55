"""Shows something again and again: in place on a terminal, and at each change in a pipe."""

import contextlib
import io
import shutil
import sys
import time
from collections.abc import Callable
from typing import NoReturn, Protocol

import click

from changeover.cli.output import complain, say
from changeover.client import ServiceError
from changeover.specs.units import format_time

_INTERVAL_SECONDS = 1
_HOME_AND_CLEAR = "\x1b[H\x1b[J"


class View(Protocol):
    """What was fetched at one moment. It equals another if nothing has changed."""

    def say(self) -> None: ...
    def say_json(self, on_one_line: bool) -> None: ...


def watch(fetch: Callable[[], View], as_json: bool) -> NoReturn:
    last = None
    while True:
        began = time.monotonic()
        try:
            view = fetch()
        except ServiceError as error:
            if not error.is_transient:
                raise
            complain(f"{error.message}; trying again")
            last = None
        else:
            if sys.stdout.isatty() and not as_json:
                _redraw(view)
            elif view != last:
                _log(view, as_json)
            last = view
        # A large deployment takes long to list, and should not spend most of its time on that.
        time.sleep(max(_INTERVAL_SECONDS, 4 * min(time.monotonic() - began, 2)))


def _log(view: View, as_json: bool) -> None:
    if as_json:
        view.say_json(on_one_line=True)
        return
    say(format_time(time.time_ns()))
    view.say()
    say()


def _redraw(view: View) -> None:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        view.say()
    lines = [f"{format_time(time.time_ns())}  Ctrl-C ends this", *printed.getvalue().splitlines()]
    room = max(shutil.get_terminal_size().lines - 1, 2)
    if len(lines) > room:
        lines[room - 1 :] = [f"and {len(lines) - room + 1} more lines"]
    click.echo(_HOME_AND_CLEAR + "\n".join(lines))
