"""Works out the environment that a driver gives a task."""

from changeover import api

_MEBIBYTE = 2**20


def variables_of(assignment: api.Assignment, sandbox: str) -> dict[str, str]:
    task, spec = assignment.task, assignment.spec
    ours = {"CHANGEOVER_TASK_ID": task.id, "CHANGEOVER_HOST": task.host}
    if "CHANGEOVER_VERSION" not in spec.env:  # For the labels of its metrics.
        ours["CHANGEOVER_VERSION"] = task.version
    if spec.working_dir and sandbox:  # It starts elsewhere, and must still find its volumes.
        ours["CHANGEOVER_TASK_DIR"] = sandbox
    ports = _port_variables(task, spec)
    if not spec.marathon_variables:
        return {**spec.env, **ports, **ours}
    # These are worked out at launch, so they are no part of a version. As under Marathon, the
    # app's own variables come last.
    theirs = _marathon_variables(task, spec, sandbox) | _paasta_variables(spec)
    return {**theirs, **ports, **spec.env, **ours}


def overridden_variables(spec: api.TaskSpec) -> list[str]:
    """The names in `env` whose values a task would not see."""
    ports = [*spec.resources.fixed_ports, *[0] * spec.resources.ports]
    seen = variables_of(api.Assignment(task=api.Task(ports=ports), spec=spec), sandbox="?")
    return sorted(name for name, value in spec.env.items() if seen[name] != value)


def _port_variables(task: api.Task, spec: api.TaskSpec) -> dict[str, str]:
    ports = [str(port) for port in task.ports]
    variables = {f"PORT{index}": port for index, port in enumerate(ports)}
    if ports:
        variables["PORT"] = ports[0]
    for name, port in zip(spec.resources.port_names, ports, strict=False):
        if name:
            # Marathon keeps a hyphen, which no shell can read, so both spellings are set.
            variables[f"PORT_{name.upper()}"] = port
            variables[f"PORT_{name.upper().replace('-', '_').replace('.', '_')}"] = port
    return variables


def _marathon_variables(task: api.Task, spec: api.TaskSpec, sandbox: str) -> dict[str, str]:
    resources = spec.resources
    variables = {
        "HOST": task.address,
        "MESOS_SANDBOX": sandbox,
        "MESOS_TASK_ID": task.id,
        "PORTS": ",".join(map(str, task.ports)),
        "MARATHON_APP_VERSION": task.version,
        # Marathon writes the first three with a decimal point, as in 128.0.
        "MARATHON_APP_RESOURCE_CPUS": str(resources.cpus),
        "MARATHON_APP_RESOURCE_MEM": str(resources.memory_bytes / _MEBIBYTE),
        "MARATHON_APP_RESOURCE_DISK": str(resources.disk_bytes / _MEBIBYTE),
        "MARATHON_APP_RESOURCE_GPUS": _shortest(resources.scalars.get("gpus", 0)),
    }
    if spec.image:
        variables["MARATHON_APP_DOCKER_IMAGE"] = spec.image
    for index, port in enumerate(task.ports):
        inside = spec.container.ports[index].port if index < len(spec.container.ports) else 0
        variables[f"PORT_{inside or port}"] = str(port)
    return variables


def _paasta_variables(spec: api.TaskSpec) -> dict[str, str]:
    if "PAASTA_DOCKER_IMAGE" not in spec.env:
        return {}
    resources = spec.resources
    variables = {
        "PAASTA_GIT_SHA": spec.env["PAASTA_DOCKER_IMAGE"].rpartition("-")[2][:8],
        "PAASTA_RESOURCE_CPUS": _shortest(resources.cpus),
        "PAASTA_RESOURCE_MEM": _shortest(resources.memory_bytes / _MEBIBYTE),
        "PAASTA_RESOURCE_DISK": _shortest(resources.disk_bytes / _MEBIBYTE),
    }
    if "gpus" in resources.scalars:
        variables["PAASTA_RESOURCE_GPUS"] = _shortest(resources.scalars["gpus"])
    if spec.container.ports:
        variables["PAASTA_PORT"] = str(spec.container.ports[0].port)
    return variables


def _shortest(number: float) -> str:
    return str(number).removesuffix(".0")
