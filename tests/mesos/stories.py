"""The recordings, and what they say of the calls that a real master takes."""

import functools
import json
from pathlib import Path

FOLDER = Path(__file__).parent / "recordings"

_TASK = ".accept.operations.launch.task_infos"
_VARIABLES = {"environment.variables.name": str, "environment.variables.value": str}
# What the driver sends and no recording has, as include/mesos/v1/mesos.proto spells it.
UNRECORDED = {
    f"{_TASK}.{path}": kind
    for path, kind in {
        **{f"command.{path}": kind for path, kind in _VARIABLES.items()},
        **{f"health_check.command.{path}": kind for path, kind in _VARIABLES.items()},
        "command.arguments": str,
        "command.uris.value": str,
        "command.uris.extract": bool,
        "command.uris.executable": bool,
        "command.uris.output_file": str,
        "container.type": "DOCKER",
        "container.docker.image": str,
        "container.docker.network": str,
        "container.docker.port_mappings.host_port": float,
        "container.docker.port_mappings.container_port": float,
        "container.docker.port_mappings.protocol": str,
        "container.docker.privileged": bool,
        "container.docker.force_pull_image": bool,
        "container.docker.parameters.key": str,
        "container.docker.parameters.value": str,
        "container.volumes.host_path": str,
        "container.volumes.container_path": str,
        "container.volumes.mode": str,
        "health_check.command.shell": bool,
        "health_check.command.value": str,
        "health_check.http.scheme": str,
        "health_check.tcp.port": float,
    }.items()
}
_UNRECORDED_TYPES = {
    (".type", "GET_AGENTS"),
    (".subscribe.framework_info.capabilities.type", "GPU_RESOURCES"),
    (f"{_TASK}.health_check.type", "TCP"),
    (f"{_TASK}.health_check.type", "COMMAND"),
    (f"{_TASK}.resources.reservations.type", "STATIC"),
    (".accept.operations.create.volumes.reservations.type", "STATIC"),
    (".accept.operations.destroy.volumes.reservations.type", "STATIC"),
}


def story(number, replacing=("", "")):
    [file] = FOLDER.glob(f"{number:02}-*.jsonl")
    return [json.loads(line) for line in file.read_text().replace(*replacing).splitlines()]


def kind_of(line):
    return line.get("body", {}).get("type")


def shape(value, path=""):
    """Each leaf's path with its JSON type, or for a `type`, with the value itself."""
    if isinstance(value, dict):
        return {leaf for key, each in value.items() for leaf in shape(each, f"{path}.{key}")}
    if isinstance(value, list):
        return {leaf for each in value for leaf in shape(each, path)}
    kind = float if type(value) is int else type(value)
    return {(path, value if path.endswith(".type") else kind)}


@functools.cache
def _known_shapes():
    known = {*UNRECORDED.items(), *_UNRECORDED_TYPES}
    for number in {*range(1, 17)} - {14}:  # Which shows that misspelt fields get 202 as well.
        lines = story(number)
        taken = {line["id"] for line in lines if line.get("status") in (200, 202)}
        for line in lines:
            if line["dir"] == "request" and line["id"] in taken:
                known |= shape(line.get("body", {}))
    return known


def unknown_fields(call):
    """Mesos ignores a field that it does not know, so a misspelling would pass unseen."""
    return shape(call) - _known_shapes()
