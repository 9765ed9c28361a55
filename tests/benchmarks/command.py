"""How long the command takes to start, beside the release's."""

import subprocess
from functools import partial

from tests.benchmarks.results import Figure, Row, seconds_for
from tests.end_to_end.deployment import BIN, RELEASE

_STARTS_IN_A_RUN = 5


def start_up(runs):
    for flag in ("--version", "--help"):
        samples = {BIN: [], RELEASE: []}
        for _ in range(runs * _STARTS_IN_A_RUN):
            for programs, times in samples.items():  # In turn, so that both meet the same load.
                command = [programs / "changeover", flag]
                start = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
                times.append(1000 * seconds_for(start))
        yield Row(
            f"`changeover {flag}`",
            Figure(samples[BIN], "ms"),
            at_least=3,
            other=Figure(samples[RELEASE], "ms"),
            other_is="0.1.0",
            times_faster=True,
        )
