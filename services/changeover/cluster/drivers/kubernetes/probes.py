"""A task's checks as a pod's probes, and the way it stops as hooks. Pure.

Only readiness probes are used, since a kubelet answers any other with a kill that the SLA gate has
not allowed. A container has just one, so each further check rides on an idle sidecar.
"""

import math

from google.protobuf.duration_pb2 import Duration

from changeover import api
from changeover.specs.checks import checks_of, health_checks_of
from changeover.specs.pods import MAIN_CONTAINER, Json
from changeover.specs.units import SECOND, nanos

# An init container of this name in the template is what the sidecars are made from.
_SIDECAR_PATTERN = "changeover-checks"
_IDLE = "trap 'exit 0' TERM; while :; do sleep 86400 & wait; done"
_IDLE_RESOURCES = {
    "requests": {"cpu": "0", "memory": "0"},
    "limits": {"cpu": "100m", "memory": "32Mi"},  # A quota may insist on some.
}
_USUAL_FAILURES = 3
_NO_LIMIT = 2**31 - 1


def whole_seconds(length: Duration) -> int:
    """Rounded up, and never 0: to a deletion that would mean forgetting a pod that still runs."""
    return max(math.ceil(nanos(length) / SECOND), 1)


def shell(command: str) -> list[str]:
    return ["/bin/sh", "-c", "--", literal(command)]


def literal(text: str) -> str:
    """The kubelet would expand `$(NAME)`, and read `$$` as `$`."""
    return text.replace("$", "$$")


def set_probes(main: Json, pod: Json, assignment: api.Assignment) -> None:
    given = pod.pop("initContainers", [])
    containers = [each for each in given if each.get("name") != _SIDECAR_PATTERN]
    pattern = next((each for each in given if each not in containers), None) or idle_like(main)
    for name, check in zip(_carriers(assignment.spec), checks_of(assignment.spec), strict=True):
        probe, period = _probe(check, assignment.task), whole_seconds(check.interval)
        failures = check.max_failures or _USUAL_FAILURES
        ready = {"readinessProbe": {**probe, "periodSeconds": period, "failureThreshold": failures}}
        if name != MAIN_CONTAINER:
            sidecar = {"name": name, "restartPolicy": "Always", "resources": _IDLE_RESOURCES}
            containers.append(pattern | sidecar | ready)
            continue
        main |= ready
        if period > 1:
            # Only to notice the first pass sooner. It never gives up, since that would be a kill.
            main["startupProbe"] = {**probe, "periodSeconds": 1, "failureThreshold": _NO_LIMIT}
    if containers:
        pod["initContainers"] = containers


def seconds_served_after_deletion(spec: api.TaskSpec) -> int:
    return math.ceil(nanos(spec.serve_after_deletion) / SECOND)


def set_stop_hooks(main: Json, pod: Json, spec: api.TaskSpec) -> None:
    """A container gets SIGTERM when its hook returns. The grace period has to cover both."""
    delay, grace = seconds_served_after_deletion(spec), whole_seconds(spec.kill_grace)
    pod["terminationGracePeriodSeconds"] = delay + grace
    if spec.kill_signal:  # This hook ends with the task, so that SIGTERM never follows.
        script = f"kill -s {spec.kill_signal.removeprefix('SIG')} 1 && exec sleep {grace}"
        hook = {"exec": {"command": shell(f"sleep {delay}; {script}" if delay else script)}}
        main.setdefault("lifecycle", {})["preStop"] = hook
    if delay:  # Requests may pass through any of them. Native sidecars outlast these anyway.
        for container in pod["containers"]:
            container.setdefault("lifecycle", {}).setdefault(
                "preStop", {"sleep": {"seconds": delay}}
            )


def note_on_checks(spec: api.TaskSpec) -> Json:
    """What the pod's status must be read with."""
    note: Json = {}
    if fatal := [check for check in health_checks_of(spec) if check.max_failures]:
        note["first_ready_within"] = max(
            whole_seconds(check.grace_period) + check.max_failures * whole_seconds(check.interval)
            for check in fatal
        )
        # A kubelet that restarts calls its pods unready until it has probed them again.
        note["ready_again_within"] = max(
            2 * whole_seconds(check.interval) + whole_seconds(check.timeout) for check in fatal
        )
    if not spec.HasField("health_check") or spec.readiness_checks:
        is_fatal = [bool(check.max_failures) for check in health_checks_of(spec)]
        is_fatal += [False] * len(spec.readiness_checks)
        carriers = zip(_carriers(spec), is_fatal, strict=True)
        if harmless := [name for name, can_fail in carriers if not can_fail]:
            note["readiness_containers"] = harmless
    return note


def _carriers(spec: api.TaskSpec) -> list[str]:
    """The container that has each check. A command must run in the task's own."""
    checks = checks_of(spec)
    in_main = next((index for index, check in enumerate(checks) if check.command), 0)
    return [
        MAIN_CONTAINER if index == in_main else f"changeover-check-{index + 1}"
        for index in range(len(checks))
    ]


def idle_like(main: Json) -> Json:
    """The task's own image is on the node already, and passes the same admission rules."""
    sidecar = {"image": main["image"], "command": shell(_IDLE)}
    if "securityContext" in main:
        context = main["securityContext"]
        sidecar["securityContext"] = {k: v for k, v in context.items() if k != "privileged"}
    return sidecar


def _probe(check: api.HealthCheck, task: api.Task) -> Json:
    probe: Json = {"timeoutSeconds": whole_seconds(check.timeout)}
    if check.command:
        return probe | {"exec": {"command": shell(check.command)}}
    port = check.port or task.ports[check.port_index]
    if check.tcp:
        return probe | {"tcpSocket": {"port": port}}
    if check.grpc:
        return probe | {"grpc": {"port": port, "service": check.grpc_service}}
    scheme = "HTTPS" if check.https else "HTTP"
    request: Json = {"port": port, "path": check.http or check.https, "scheme": scheme}
    if headers := sorted(check.headers.items()):
        request["httpHeaders"] = [{"name": name, "value": value} for name, value in headers]
    return probe | {"httpGet": request}
