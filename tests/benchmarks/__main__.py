"""Runs the benchmarks, and writes their table and its JSON to build/."""

import dataclasses
import json
import os
import platform
import re
from pathlib import Path

import click
import psutil

from tests.benchmarks import (
    calls,
    canaries,
    cliffs,
    command,
    core,
    crowds,
    guarding,
    maintenance,
    peers,
    rolling,
    scale,
    viewers,
)
from tests.benchmarks.results import table
from tests.end_to_end.deployment import ROOT

ALONE = (
    core.surveying,
    core.offers,
    calls.placement,
    calls.gate,
    rolling.local,
    scale.fleet,
    scale.one_app,
    canaries.canaries,
    command.start_up,
    *cliffs.ALL,
)
ON_REQUEST = (
    scale.million,
    crowds.watchers,
    crowds.local_tasks,
    maintenance.patching,
    maintenance.draining,
    viewers.page,
)
BESIDE_KUBERNETES = (peers.placement, peers.binding, peers.gate, peers.rolling, guarding.guard)


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{os.cpu_count()} cores ({model[1] if model else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}"
    )


@click.command()
@click.option("--peers", "with_peers", is_flag=True, help="Those that need Kubernetes.")
@click.option("--runs", type=click.IntRange(1), default=3, help="Each figure is their median.")
@click.argument("names", nargs=-1)
def main(with_peers, runs, names):
    usual = BESIDE_KUBERNETES if with_peers else ALONE
    known = {benchmark.__name__: benchmark for benchmark in (*usual, *ON_REQUEST)}
    if unknown := set(names) - set(known):
        raise click.UsageError(f"there is no {min(unknown)}; choose from {', '.join(known)}")
    rows = []
    for benchmark in map(known.get, names) if names else usual:
        print(f"{benchmark.__name__}...", flush=True)
        for row in benchmark(runs):
            print(f"  {'; '.join(filter(None, row.cells()))}", flush=True)
            rows.append(row)

    text = f"{table(rows)}\nMedians of {1 if names == ('million',) else runs} on {machine()}.\n"
    figures = [dataclasses.asdict(row) | {"value": row.value, "met": row.is_met} for row in rows]
    stem = ROOT / "build" / ("bench-peers" if with_peers else "bench")
    stem.parent.mkdir(exist_ok=True)
    stem.with_suffix(".md").write_text(text)
    stem.with_suffix(".json").write_text(
        json.dumps({"machine": machine(), "rows": figures}, indent=1)
    )
    print(f"\n{text}Written to build/{stem.name}.md and .json")


main()
