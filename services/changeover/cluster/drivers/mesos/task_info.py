"""A task, as Mesos is told to run it."""

import shlex
from pathlib import PurePosixPath

from changeover import api
from changeover.cluster.drivers.mesos.calls import Json, id_of
from changeover.cluster.drivers.mesos.checks import agents_check
from changeover.specs.units import SECOND, nanos
from changeover.specs.variables import variables_of

# An executor kills a task that fails this many checks in a row, and takes 0 to mean 1. Only the
# SLA service may kill, so we count the failures ourselves.
_NEVER = 2**31 - 1


def objection(spec: api.TaskSpec) -> str:
    """Why Mesos would not run it as it is meant, or nothing."""
    for volume in spec.volumes:
        if "/" in volume.path:  # An agent logs a warning, and starts the task without it.
            return f"Mesos cannot mount a volume at {volume.path}: the path must have no slash"
    return ""


def task_info(assignment: api.Assignment, agent_id: str, resources: list[Json]) -> Json:
    task, spec = assignment.task, assignment.spec
    info = {
        "name": task.app,
        "task_id": id_of(task.id),
        "agent_id": id_of(agent_id),
        "resources": resources,
        "command": _command(assignment),
        # Here, because executors ignore the one in a KILL.
        "kill_policy": {"grace_period": {"nanoseconds": nanos(spec.kill_grace)}},
        "labels": labels({"changeover-app": task.app, "changeover-version": task.version}),
    }
    if spec.image:
        info["container"] = _container(assignment)
    if check := agents_check(spec):
        info["health_check"] = _health_check(assignment, check)
    return info


def labels(values: dict[str, str]) -> Json:
    return {"labels": [{"key": key, "value": value} for key, value in sorted(values.items())]}


def _command(assignment: api.Assignment) -> Json:
    spec = assignment.spec
    command: Json = {"shell": bool(spec.command), "environment": _environment(assignment)}
    if spec.working_dir and not spec.image:
        program = spec.command or f"exec {shlex.join(spec.args)}"
        command |= {"shell": True, "value": _in_working_dir(spec, program)}
    elif spec.command:
        command["value"] = spec.command
    elif spec.args:
        command["arguments"] = list(spec.args)
        if not spec.image:  # Docker would pass `value` to the entry point as one more argument.
            command["value"] = spec.args[0]
    if spec.fetch:
        command["uris"] = [_uri(download) for download in spec.fetch]
    return command


def _in_working_dir(spec: api.TaskSpec, script: str) -> str:
    """Mesos itself starts every command in the sandbox."""
    if not spec.working_dir or spec.image:
        return script
    is_inside = not PurePosixPath(spec.working_dir).is_absolute()
    path = shlex.quote("./" * is_inside + spec.working_dir)
    make = f"mkdir -p {path} && " * is_inside
    return f'export CHANGEOVER_TASK_DIR="$PWD"; {make}cd {path} || exit\n{script}'


def _environment(assignment: api.Assignment) -> Json:
    variables = variables_of(assignment, sandbox="")
    variables.pop("MESOS_SANDBOX", None)  # Only the agent knows it, and it sets it.
    return {"variables": [{"name": k, "value": v} for k, v in sorted(variables.items())]}


def _uri(download: api.Download) -> Json:
    uri = {"value": download.uri, "extract": download.extract, "executable": download.executable}
    return uri | ({"output_file": download.output_file} if download.output_file else {})


def _container(assignment: api.Assignment) -> Json:
    spec, container = assignment.spec, assignment.spec.container
    ours = {"workdir": spec.working_dir, "stop-signal": spec.kill_signal}
    options = [*container.parameters, *(f"{key}={value}" for key, value in ours.items() if value)]
    parameters = (option.partition("=") for option in options)
    mapped = zip(assignment.task.ports, container.ports, strict=False)
    return {
        "type": "DOCKER",
        "docker": {
            "image": spec.image,
            "network": "BRIDGE" if container.network == api.Container.NETWORK_BRIDGE else "HOST",
            "port_mappings": [
                {"host_port": port, "container_port": inside.port or port, "protocol": protocol}
                for port, inside in mapped
                for protocol in (inside.protocol or "tcp").split(",")
            ],
            "privileged": container.privileged,
            "force_pull_image": container.force_pull,
            "parameters": [{"key": key, "value": value} for key, _, value in parameters],
        },
        "volumes": [
            {
                "host_path": mount.host_path,
                "container_path": mount.container_path,
                "mode": "RO" if mount.read_only else "RW",
            }
            for mount in container.mounts
        ],
    }


def _health_check(assignment: api.Assignment, check: api.HealthCheck) -> Json:
    interval = nanos(check.interval) / SECOND
    return _probe(assignment, check) | {
        "delay_seconds": min(interval, 1),
        "interval_seconds": interval,
        "timeout_seconds": nanos(check.timeout) / SECOND,
        "grace_period_seconds": nanos(check.grace_period) / SECOND,
        "consecutive_failures": _NEVER,
    }


def _probe(assignment: api.Assignment, check: api.HealthCheck) -> Json:
    spec = assignment.spec
    if check.command:
        command: Json = {"shell": True, "value": _in_working_dir(spec, check.command)}
        if not spec.image:  # `docker exec` has the container's variables already.
            command["environment"] = _environment(assignment)
        return {"type": "COMMAND", "command": command}
    port = check.port
    if not port:
        # The probe is made inside the task's network namespace, so on a bridge, at the inner port.
        inside = spec.container.ports[check.port_index].port if spec.container.ports else 0
        port = inside or assignment.task.ports[check.port_index]
    if check.tcp:
        return {"type": "TCP", "tcp": {"port": port}}
    scheme = {"scheme": "https"} if check.https else {}
    return {"type": "HTTP", "http": {"port": port, "path": check.http or check.https, **scheme}}
