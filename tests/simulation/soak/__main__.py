"""Runs many seeds, or prints what happened in one."""

import multiprocessing
import sys
from functools import partial

import click
import structlog

from changeover.runtime.serving.server import collect_garbage_seldom
from tests.simulation.soak.guarded import run_guarded
from tests.simulation.soak.maintenance import run_with_maintenance
from tests.simulation.soak.previews import run_to_a_preview
from tests.simulation.soak.story import run

KINDS = {"guarded": run_guarded, "previews": run_to_a_preview, "maintenance": run_with_maintenance}


def violations_of(play, seed):
    return seed, play(seed).violations


@click.command()
@click.option("--seeds", default=200, help="How many to run.")
@click.option("--first", default=0, help="The first of them.")
@click.option("--jobs", default=multiprocessing.cpu_count(), help="How many at once.")
@click.option("--replay", type=int, help="Print this seed's trace instead.")
@click.option("--previews", is_flag=True, help="End each with a preview, and check that.")
@click.option("--guarded", is_flag=True, help="Guarded Kubernetes workloads, instead of apps.")
@click.option("--maintenance", is_flag=True, help="With a maintenance run, and windows.")
def main(seeds, first, jobs, replay, **kinds):
    kind = next((name for name in KINDS if kinds[name]), None)
    play = KINDS.get(kind, run)
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory(), processors=[lambda *_: ""])
    if replay is not None:
        checker = play(replay)
        print(*checker.trace, sep="\n")
        sys.exit(bool(checker.violations))
    collect_garbage_seldom()
    failed = 0
    with multiprocessing.get_context("fork").Pool(jobs) as pool:
        results = pool.imap_unordered(partial(violations_of, play), range(first, first + seeds))
        for seed, violations in results:
            if violations:
                failed += 1
                print(f"seed {seed}: {violations[0]}", flush=True)
    print(f"{seeds - failed} passed, {failed} failed")
    if failed:
        flag = f" {kind.upper()}=1" if kind else ""
        sys.exit(f"`make soak REPLAY=SEED{flag}` shows what happened")


main()
