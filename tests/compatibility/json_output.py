"""Runs the commands that print JSON against a real deployment, and lists the keys they print.

Only the outer keys are the commands' own. Below those are the API's messages, which buf checks.
"""

import contextlib
import io
import json
import os
import shlex
from unittest import mock

import pytest

from changeover import api
from changeover.cli import main
from tests.capacity.aws import REGION, Aws
from tests.end_to_end.deployment import Deployment, until

_DEPTH = 2
_TYPES = {dict: "object", list: "list", str: "string", bool: "boolean", type(None): "null"}
_FEW = "--apps 1 --instances 2"
_IN_ORDER = f"""
    render web.json; plan web.json; apply web.json --wait; status; status web; explain web
    explain sim-1; endpoints web; hosts; offers; events; events --audit; replicas; reservations
    budgets; token; tokens issue ci --role operator; tokens; scale web 2 --wait
    apply newer.json --wait; rollback web --wait; restart web --wait
    history web; logs talker; freeze; unfreeze
    drain sim-1 --dry-run; drain sim-1 --wait; schedule sim-2 --in 1h; undrain sim-1 sim-2
    spot; spot status; spot instances; spot prices; spot savings; spot dry-run on; spot on
    spot off; spot add workers; backup state.backup
    load place {_FEW}; load check --instances 2 --calls 2; load permits --calls 2
    load bounce {_FEW} --floor 50
"""


def keys_of(value, path="", depth=_DEPTH):
    yield f"{path or '.'} {_TYPES.get(type(value), 'number')}"
    if isinstance(value, list):
        for item in value:
            yield from keys_of(item, f"{path}[]", depth)
    elif isinstance(value, dict) and depth:
        for key, item in value.items():
            yield from keys_of(item, f"{path}.{key}", depth - 1)


class Tour:
    """Commands run in this process, since starting one costs more than all that it does."""

    def __init__(self):
        self.keys = set()

    def run(self, command, name=None):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            assert main.run([*shlex.split(command), "--json"]) == 0, command
        value = json.loads(printed.getvalue())
        self.keys |= {f"{name or command}: {key}" for key in keys_of(value)}
        return value


def json_keys(folder):
    with pytest.MonkeyPatch.context() as patches, contextlib.closing(Aws(patches)) as aws:
        return _take_the_tour(folder, aws)


def _take_the_tour(folder, aws):
    aws.add_group(size=1)
    clusters = [
        {"driver": "sim", "hosts": 3, "host_prefix": "sim", "start_time": "10ms"},
        {"driver": "local"},
    ]
    capacity = {"region": REGION, "endpoint_url": aws.url, "groups": ["workers"], "dry_run": True}
    deployment = Deployment(folder, config={"clusters": clusters, "capacity": capacity})
    tour = Tour()
    with contextlib.chdir(folder), mock.patch.dict(os.environ, deployment.environment, clear=True):
        with deployment:
            _set_up(deployment)
            for command in _IN_ORDER.strip().replace("\n", ";").split(";"):
                tour.run(command.strip())
            _steer(tour, deployment)
            [instance] = aws.instances()
            tour.run(f"spot history {instance.id}", "spot history")
            tour.run("spot remove workers")
            tour.run("down")
        tour.run("restore state.backup")
        tour.run("demo")
    return tour.keys


def _set_up(deployment):
    deployment.write("web.json", {"name": "web", "command": "serve", "instances": 3})
    # One for each host, so that the drain of the first has something to move.
    deployment.write("newer.json", {"name": "web", "command": "serve anew", "instances": 3})
    others = [
        {"name": "talker", "command": "echo hello; exec sleep 600", "cluster": "local"},
        {"name": "db", "command": "serve", "volumes": [{"path": "data", "size": "1MiB"}]},
        {"budget": "shared", "apps": ["db", "talker"], "max_unavailable": 1},
    ]
    others[1]["constraints"] = [["hostname", "IS", "sim-3"]]
    deployment.run("apply", deployment.write("others.json", others), "--wait")
    capacity = deployment.client.capacity
    until(
        lambda: any(
            group.HasField("cost")
            for group in capacity.ListScalingGroups(api.ListScalingGroupsRequest()).groups
        )
    )


def _steer(tour, deployment):
    first = deployment.client.tasks("web")[0]
    tour.run(f"replace {first.id} --wait", "replace")
    removals = [{"app": "db", "removals": [{"task_id": deployment.client.tasks("db")[0].id}]}]
    request = api.AcquirePermitsRequest(holder="someone", apps=removals)
    until(lambda: deployment.client.sla.AcquirePermits(request).verdicts[0].allowed)
    until(lambda: len(deployment.json("permits")) == 1)
    [permit] = tour.run("permits")
    tour.run(f"permits release {permit['task_id']}", "permits release")

    held = {"name": "web", "command": "serve better", "bounce": {"pulse_timeout": "1h"}}
    deployment.run("apply", deployment.write("web.json", held | {"resources": {"cpus": 1000}}))
    for command in ("pause web", "resume web", "pulse web", "abort web", "delete web --wait"):
        tour.run(command)
