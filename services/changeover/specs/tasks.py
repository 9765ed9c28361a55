"""Defaults, limits and the version of a task spec."""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

import re2
from google.protobuf import json_format
from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Value

from changeover import api
from changeover.specs.checks import checks_by_field, validate_check
from changeover.specs.pods import check_template
from changeover.specs.predicates import copy_of
from changeover.specs.redaction import placeholders_in
from changeover.specs.resources import MAX_BYTES, check_amounts
from changeover.specs.units import SECOND, duration
from changeover.specs.validation import Problems

MAX_CHECKS = 8
MAX_INSTANCES = 100_000
MAX_TASK_ID = 200
MAX_PORTS = 64
MAX_TEMPLATE_DEPTH = 20
MAX_TEXT = 64 * 1024
DEFAULT_GRACE_PERIOD = 60 * SECOND

_KILL_SIGNALS = ("TERM", "INT", "QUIT", "HUP", "USR1", "USR2", "WINCH", "ABRT", "KILL")

_QUIET_REGEX = re2.Options()
_QUIET_REGEX.log_errors = False


def default(message: Message, field: str, value: float | bool) -> None:
    """Set a field that was left out. A duration is given in nanoseconds."""
    if message.HasField(field):
        return
    current = getattr(message, field)
    if isinstance(current, Duration):
        current.CopyFrom(duration(int(value)))
    else:
        setattr(message, field, value)


def complete_task_spec(spec: api.TaskSpec, problems: Problems) -> None:
    """Fill in the defaults, in place, and report what is wrong."""
    runs_something = spec.command.strip() or spec.args or spec.image
    problems.require(runs_something, "command", "is required without an image")
    problems.require(not (spec.command and spec.args), "args", "cannot be set with a command")
    for index, argument in enumerate(spec.args):
        problems.text(f"args[{index}]", argument, MAX_TEXT)
    for index, download in enumerate(spec.fetch):
        problems.require(download.uri, f"fetch[{index}].uri", "is required")
    problems.text("command", spec.command, MAX_TEXT)
    problems.text("image", spec.image, 1024)
    _check_variables(spec, problems)
    default(spec, "kill_grace", 10 * SECOND)
    problems.duration("kill_grace", spec.kill_grace)
    problems.duration("serve_after_deletion", spec.serve_after_deletion)
    spec.placement = spec.placement or api.TaskSpec.PLACEMENT_SPREAD
    problems.enum("placement", api.TaskSpec.Placement, spec.placement)
    _complete_resources(spec.resources, problems.under("resources"))
    _complete_kill_signal(spec, problems)
    _check_working_dir(spec.working_dir, problems)
    _complete_checks(spec, problems)
    if spec.HasField("container"):
        _complete_container(spec, problems.under("container"))
    problems.require(len(spec.constraints) <= 32, "constraints", "must be at most 32")
    for index, constraint in enumerate(spec.constraints[:32]):
        _check_constraint(constraint, problems.under(f"constraints[{index}]"))
    check_volumes(spec.volumes, problems)
    if spec.HasField("pod_template") and problems.require(
        _is_json(spec.pod_template.fields.values(), MAX_TEMPLATE_DEPTH),
        "pod_template",
        f"must be JSON, with finite numbers and at most {MAX_TEMPLATE_DEPTH} levels",
    ):
        check_template(spec, problems.under("pod_template"))
    for field in placeholders_in(spec):
        problems.add(field, "is a placeholder from a read-only reply; give the real value")
    problems.require(spec.ByteSize() <= 2**19, "env", "makes the task larger than 512 KiB")


def with_defaults(stored: api.TaskSpec) -> api.TaskSpec:
    """For comparing with a spec that was completed today, when there may be more defaults.

    The stored one itself must stay as it is: its version names exactly that.
    """
    spec = copy_of(stored)
    complete_task_spec(spec, Problems())
    return spec


def port_count(spec: api.TaskSpec) -> int:
    return spec.resources.ports + len(spec.resources.fixed_ports)


def version_of(spec: api.TaskSpec, *extras: str) -> str:
    # JSON, because protobuf's binary form may differ from one release of it to the next.
    text = json.dumps([json_format.MessageToDict(spec), *extras], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _is_json(values: Iterable[Value], levels: int) -> bool:
    """A Struct can hold what JSON cannot, and can nest too deep to be read back from a store."""
    return all(
        levels > 0
        and value.WhichOneof("kind") is not None
        and math.isfinite(value.number_value)
        and _is_json([*value.struct_value.fields.values(), *value.list_value.values], levels - 1)
        for value in values
    )


def _check_variables(spec: api.TaskSpec, problems: Problems) -> None:
    for field in ("env", "secret_env"):
        for name in sorted(getattr(spec, field)):
            is_name = re.fullmatch(r"[^=\0]{1,256}", name)
            problems.require(is_name, f"{field}[{name}]", "is not a variable's name")
    for name, value in sorted(spec.env.items()):
        problems.text(f"env[{name}]", value, MAX_TEXT)
    for name in sorted(spec.secret_env):
        here, source = problems.under(f"secret_env[{name}]"), spec.secret_env[name]
        here.require(name not in spec.env, "", "is set in `env` too")
        here.name("secret", source.secret, 253)
        is_key = re.fullmatch(r"[A-Za-z0-9._-]{1,253}", source.key)
        here.require(is_key, "key", "is required, in letters, digits and . _ -")


def _complete_resources(resources: api.Resources, problems: Problems) -> None:
    default(resources, "cpus", 0.1)
    default(resources, "memory_bytes", 64 * 2**20)
    default(resources, "ports", 0 if resources.fixed_ports else 1)
    check_amounts(resources, problems)
    fixed = resources.fixed_ports
    problems.between("ports", resources.ports, 0, MAX_PORTS)
    problems.require(len(fixed) <= MAX_PORTS, "fixed_ports", f"must be at most {MAX_PORTS}")
    exact = list(filter(None, fixed))
    problems.require(len(set(exact)) == len(exact), "fixed_ports", "must not repeat a port")
    names = resources.port_names
    problems.require(
        len(names) <= resources.ports + len(fixed), "port_names", "outnumber the ports"
    )
    for index, name in enumerate(names):
        if name:
            problems.name(f"port_names[{index}]", name)
    for index, port in enumerate(fixed):
        problems.between(f"fixed_ports[{index}]", port, 0, 65535)


def _complete_container(spec: api.TaskSpec, problems: Problems) -> None:
    container = spec.container
    container.network = container.network or api.Container.NETWORK_HOST
    problems.require(spec.image, "", "needs an image")
    problems.enum("network", api.Container.Network, container.network)
    mapped = port_count(spec) if container.network == api.Container.NETWORK_BRIDGE else 0
    problems.require(len(container.ports) == mapped, "ports", f"must list {mapped} on this network")
    for index, port in enumerate(container.ports):
        problems.between(f"ports[{index}].port", port.port, 0, 65535)
    for index, mount in enumerate(container.mounts):
        problems.require(
            mount.host_path and mount.container_path, f"mounts[{index}]", "needs both paths"
        )


def _complete_kill_signal(spec: api.TaskSpec, problems: Problems) -> None:
    name = spec.kill_signal.upper().removeprefix("SIG") if spec.kill_signal else "TERM"
    choices = ", ".join(f"SIG{each}" for each in _KILL_SIGNALS)
    if problems.require(name in _KILL_SIGNALS, "kill_signal", f"must be one of {choices}"):
        # Spelling out the default makes no new version.
        spec.kill_signal = "" if name == "TERM" else f"SIG{name}"


def _check_working_dir(working_dir: str, problems: Problems) -> None:
    problems.text("working_dir", working_dir, 1024)
    path = PurePosixPath(working_dir)
    problems.require(
        (path.is_absolute() or ".." not in path.parts) and not working_dir.startswith("~"),
        "working_dir",
        "must be an absolute path, or a relative one inside the task's directory",
    )


def _complete_checks(spec: api.TaskSpec, problems: Problems) -> None:
    if spec.HasField("health_check") and spec.health_checks:
        problems.add("health_checks", "cannot be set with `health_check`; list them all here")
    for field in ("health_checks", "readiness_checks"):
        if len(getattr(spec, field)) > MAX_CHECKS:
            problems.add(field, f"must be at most {MAX_CHECKS}")
            return
    for index, check in enumerate(spec.readiness_checks):
        default(check, "max_failures", 1)
        problems.require(
            check.max_failures, f"readiness_checks[{index}].max_failures", "must be at least 1"
        )
    for field, check in checks_by_field(spec).items():
        default(check, "interval", 10 * SECOND)
        default(check, "timeout", 5 * SECOND)
        default(check, "grace_period", DEFAULT_GRACE_PERIOD)
        default(check, "max_failures", 3)
        problems.text(f"{field}.command", check.command, MAX_TEXT)
        validate_check(check, port_count(spec), problems.under(field))
    if len(spec.health_checks) == 1 and not problems.found:  # Every engine can run this form.
        spec.health_check.CopyFrom(spec.health_checks.pop())


def _check_constraint(constraint: api.Constraint, problems: Problems) -> None:
    problems.require(constraint.attribute, "attribute", "is required")
    problems.text("attribute", constraint.attribute, 512)
    problems.text("value", constraint.value, 4096)
    if not problems.enum("operator", api.Constraint.Operator, constraint.operator, required=True):
        return
    value = constraint.value
    is_count = re.fullmatch(r"[0-9]{1,6}", value)
    match constraint.operator:
        case api.Constraint.OPERATOR_UNIQUE:
            problems.require(not value, "value", "UNIQUE takes no value")
        case api.Constraint.OPERATOR_MAX_PER | api.Constraint.OPERATOR_LIMIT:
            problems.require(is_count and int(value), "value", "must be a whole number above 0")
        case api.Constraint.OPERATOR_GROUP_BY:
            problems.require(is_count or not value, "value", "must be a whole number, if given")
        case api.Constraint.OPERATOR_CLUSTER:
            pass
        case _:
            problems.require(value, "value", "is required")
    if constraint.operator in (api.Constraint.OPERATOR_LIKE, api.Constraint.OPERATOR_UNLIKE):
        try:
            re2.compile(value, _QUIET_REGEX)
        except re2.error as error:
            reason = error.args[0].decode(errors="replace")
            problems.add("value", f"is not an RE2 regular expression: {reason}")


def check_volumes(volumes: Sequence[api.Volume], problems: Problems) -> None:
    problems.require(len(volumes) <= 16, "volumes", "must be at most 16")
    earlier: list[PurePosixPath] = []
    for index, volume in enumerate(volumes[:16]):
        here = problems.under(f"volumes[{index}]")
        path = PurePosixPath(volume.path)
        here.text("path", volume.path, 200)
        here.between("size_bytes", volume.size_bytes, 1, MAX_BYTES)
        if here.require(
            path.parts and not path.is_absolute() and ".." not in path.parts,
            "path",
            "must be a relative path inside the task's directory",
        ):
            overlaps = any(path.is_relative_to(e) or e.is_relative_to(path) for e in earlier)
            here.require(not overlaps, "path", "overlaps another volume")
            earlier.append(path)
            volume.path = str(path)
