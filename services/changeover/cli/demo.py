"""The whole story on real processes under live traffic, in a folder that is removed afterwards."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import click

from changeover import api
from changeover.cli import progress
from changeover.cli.demo_traffic import Traffic, judging
from changeover.cli.options import LocalCommand, json_option
from changeover.cli.output import say, say_json
from changeover.cli.supervisor import stop_everything
from changeover.client import Client, NotDoneError
from changeover.runtime.config.home import Home, SetupError, read_token
from changeover.runtime.wire import SERVICES
from changeover.specs.units import MILLISECOND, SECOND, duration

INSTANCES, FLOOR = 6, 5
_STEP_SECONDS = 120


@click.command(cls=LocalCommand)
@click.option("--keep", is_flag=True, help="Then leave it running, to look at in a browser.")
@json_option
def demo(keep: bool, as_json: bool) -> None:
    """Deploy, bounce, drain, roll back and catch a canary, on a real service under traffic."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that we still clean up.

    def step(text: str) -> None:
        say(f"\n== {text}", to_stderr=as_json)

    with (
        tempfile.TemporaryDirectory(prefix="changeover-demo-") as folder,
        _deployment(folder) as (client, page),
    ):
        journal = Path(folder) / "journal"

        def wait_for(app: api.App) -> None:
            progress.wait_for_apps(client, [app], _STEP_SECONDS, to_stderr=as_json)

        def watch_it_fail(spec: api.AppSpec) -> None:
            try:
                wait_for(client.apply(spec))
            except NotDoneError as outcome:
                say(str(outcome), to_stderr=as_json)

        if keep:
            say(_invitation(page, folder), to_stderr=as_json)
        step(f"Deploying {INSTANCES} instances of an HTTP service, with a floor of {FLOOR}")
        wait_for(client.apply(_spec("v1", journal)))
        with Traffic(client) as traffic:
            began = time.time_ns()
            step("Bouncing it to v2 under traffic, and draining host-2 in the middle")
            second = client.apply(_spec("v2", journal))
            traffic.wait_for_answer("v2", _STEP_SECONDS)
            client.bounce.DrainHosts(api.DrainHostsRequest(hosts=["host-2"], reason="the demo"))
            wait_for(second)
            progress.wait_for_drains(client, ["host-2"], _STEP_SECONDS, to_stderr=as_json)

            step("Deploying a v3 that crashes")
            third = _spec("v3", journal)
            third.task.command = "echo this build is broken; exit 1"
            watch_it_fail(third)

            step("Trying, on one canary, a v4 that passes its health check and fails all else")
            with judging(traffic, canary="v4", stable="v2") as judge:
                fourth = _spec("v4", journal)
                fourth.task.env["BROKEN"] = "yes"
                fourth.canary.steps.add(count=1, hold=duration(10 * SECOND))
                fourth.canary.checks.add(http=judge)
                fourth.canary.interval.CopyFrom(duration(200 * MILLISECOND))
                watch_it_fail(fourth)
        final = client.bounce.GetApp(api.GetAppRequest(name="web")).app
        lowest = lowest_serving(journal.read_text(), since=began)
        _report(traffic, lowest, final.version == second.version, as_json)
        if keep:
            step("It runs on until you press Ctrl-C")
            with contextlib.suppress(KeyboardInterrupt):
                say(_invitation(page, folder), to_stderr=as_json)
                signal.pause()


def _invitation(page: str, folder: str) -> str:
    home = f"CHANGEOVER_HOME={shlex.quote(folder)}"
    return (
        f"the page is at {page}#/apps/web\nsign in with what this prints: {home} changeover token"
    )


def _report(traffic: Traffic, lowest: int, is_at_good_version: bool, as_json: bool) -> None:
    sent, by_canary = traffic.answers.total(), traffic.errors["v4"]
    failed = traffic.errors.total() - by_canary
    if as_json:
        say_json(
            {
                "requests_sent": sent,
                "requests_failed": failed,
                "requests_failed_by_canary": by_canary,
                "lowest_availability": lowest,
                "floor": FLOOR,
            }
        )
    else:
        say("\n== Measured")
        answered = ", ".join(
            f"{count} answered by {v}" for v, count in traffic.answers.items() if v
        )
        say(f"requests sent: {sent} ({answered})")
        say(f"requests failed: {failed}, beside the {by_canary} that gave the canary away")
        say(f"lowest availability: {lowest} against a floor of {FLOOR}, by the tasks' own logs")
    if failed or lowest < FLOOR or not is_at_good_version:
        raise NotDoneError("a request failed, the floor was broken or a bad version stayed")


def lowest_serving(journal: str, since: int) -> int:
    """The fewest tasks that were serving at any moment from `since` on."""
    serving, lows = 0, []
    for when, event, _ in sorted(line.split() for line in journal.splitlines()):
        if int(when) >= since:
            lows.append(serving)
        serving += 1 if event == "serving" else -1
    return min([*lows, serving])


def _spec(greeting: str, journal: Path) -> api.AppSpec:
    program = Path(__file__).with_name("demo_app.py")
    return api.AppSpec(
        name="web",
        instances=INSTANCES,
        task=api.TaskSpec(
            command=f"exec {shlex.join([sys.executable, '-I', '-S', str(program)])}",
            env={"GREETING": greeting, "JOURNAL": str(journal)},
            health_check=api.HealthCheck(http="/health", interval=duration(SECOND)),
        ),
        bounce=api.BounceSettings(max_surge=api.Surge(count=2)),
        sla=api.SlaPolicy(count=FLOOR, min_uptime=duration(500 * MILLISECOND)),
        drain=api.DrainSettings(delay=duration(SECOND)),
        backoff=api.Backoff(initial=duration(200 * MILLISECOND)),
    )


@contextlib.contextmanager
def _deployment(folder: str) -> Iterator[tuple[Client, str]]:
    """A client of it, and its page's URL."""
    home = Home(Path(folder))
    environment = {k: v for k, v in os.environ.items() if not k.startswith("CHANGEOVER_")}
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "changeover", "up", "--port", "0"],
        env={**environment, "CHANGEOVER_HOME": folder},
        stdout=subprocess.PIPE,
        text=True,
    ) as up:
        try:
            page = next((line.split()[1] for line in up.stdout or () if line[:4] == "web "), "")
            if not any("is ready" in line for line in up.stdout or ()):
                raise SetupError("the services did not start")
            addresses = {name: found.address for name in SERVICES if (found := home.running(name))}
            with Client(addresses, read_token(home.token_file), actor="demo") as client:
                yield client, page
        finally:
            stop_everything(home)
            up.terminate()
