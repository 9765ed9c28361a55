"""Ten real processes, replaced one at a time."""

import sys

from changeover import api
from changeover.load.fleet import Fleet
from tests.benchmarks.results import Figure, Row, deployed

REPLICAS, START_SECONDS = 10, 2

# It listens 2 s after it was started, however long Python took to get going.
SERVER = f"""
import os, socket, time
with open("/proc/self/stat") as stat:
    started = int(stat.read().rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
time.sleep(max(started + {START_SECONDS} - time.clock_gettime(time.CLOCK_BOOTTIME), 0))
server = socket.create_server(("127.0.0.1", int(os.environ["PORT"])))
while True:
    server.accept()[0].close()
"""


def local(runs):
    template = api.AppSpec(
        instances=REPLICAS,
        task={"args": [sys.executable, "-ISc", SERVER], "health_check": {"tcp": True}},
        bounce={"max_surge": {"count": 1}},
    )
    with deployed() as deployment, Fleet(deployment.client, template, 1) as fleet:
        fleet.deploy()
        times = [fleet.deploy() for _ in range(runs)]
    work = f"Roll {REPLICAS} local processes one at a time, {START_SECONDS} s start"
    yield Row(work, Figure(times, "s"), at_most=REPLICAS * START_SECONDS + 1)
