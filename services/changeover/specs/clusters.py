"""What a cluster's features mean for the tasks that run there."""

import itertools
from collections.abc import Iterator, Mapping

from changeover import api
from changeover.specs.checks import checks_by_field
from changeover.specs.pods import LIMITS, MAIN_CONTAINER, Json, plain
from changeover.specs.resources import Amounts, amounts_beyond, amounts_of, amounts_with_volumes
from changeover.specs.tasks import port_count
from changeover.specs.units import nanos
from changeover.specs.validation import Violation

FIRST_OWN_PORT = 8080
POD_SLOTS = "pods"  # A node runs only so many pods, however small they are.

_CHECK_FEATURES = {"headers": "check_headers", "statuses": "check_statuses", "grpc": "grpc_checks"}


def misfits(spec: api.TaskSpec, cluster: api.Cluster) -> Iterator[Violation]:
    """What the cluster could not honour. Nothing is ever dropped in silence."""
    features, name = cluster.features, f"cluster {cluster.name}"
    if features.guards_only:
        yield Violation("", f"{name} only guards workloads, and runs no apps")
    if spec.image and not cluster.runs_images:
        way_out = "; --without-images runs the command alone" if spec.command else ""
        yield Violation("image", f"{name} runs no images{way_out}")
    if features.needs_images and not spec.image:
        yield Violation("image", f"is required on {name}, which has no default image")
    if spec.fetch and (features.pods or not cluster.runs_images):
        way_out = "; put them in the image, or use an init container" if features.pods else ""
        yield Violation("fetch", f"{name} downloads no files{way_out}")
    if features.pods and spec.container.parameters:
        yield Violation("container.parameters", f"{name} does not run Docker; use `pod_template`")
    if spec.secret_env and not features.secrets:
        yield Violation("secret_env", f"{name} keeps no secrets")
    if spec.HasField("pod_template") and not features.pods:
        yield Violation("pod_template", f"{name} runs no pods")
    if nanos(spec.serve_after_deletion) and not features.pods:
        yield Violation("serve_after_deletion", f"{name} runs no pods; use `drain.delay`")
    for field, feature in _features_needed(spec):
        if not getattr(features, feature):
            yield Violation(field, f"{name} cannot honour it: its engine lacks `{feature}`")
    if cluster.driver in ("mesos", "kubernetes"):
        commands = [field for field, check in checks_by_field(spec).items() if check.command]
        for field in commands[1:]:
            yield Violation(f"{field}.command", f"{name} runs only one check command for a task")
    if cluster.driver == "mesos":
        yield from _misfits_on_mesos(spec, name)
    if cluster.driver == "kubernetes":
        yield from _misfits_on_kubernetes(spec, name)


def _misfits_on_kubernetes(spec: api.TaskSpec, name: str) -> Iterator[Violation]:
    pod = plain(spec.pod_template).get("spec", {})
    main: Json = next((c for c in pod.get("containers", ()) if c["name"] == MAIN_CONTAINER), {})
    if spec.working_dir and "workingDir" in main:
        yield Violation("working_dir", "is set in `pod_template` too")
    if nanos(spec.serve_after_deletion) and "preStop" in main.get("lifecycle", ()):
        yield Violation(
            "serve_after_deletion", "is a preStop hook, and `pod_template` sets one too"
        )
    if spec.kill_signal == "SIGKILL":
        yield Violation("kill_signal", f"cannot be SIGKILL on {name}; shorten `kill_grace`")
    elif spec.kill_signal and (
        pod.get("shareProcessNamespace") or pod.get("hostPID") or "lifecycle" in main
    ):
        yield Violation(
            "kill_signal",
            f"is sent to process 1 by a hook on {name}, so `pod_template` cannot set "
            "shareProcessNamespace, hostPID or the main container's lifecycle",
        )


def _misfits_on_mesos(spec: api.TaskSpec, name: str) -> Iterator[Violation]:
    if spec.image and spec.working_dir and not spec.working_dir.startswith("/"):
        yield Violation("working_dir", f"must be an absolute path for an image on {name}")
    for field in ("kill_signal", "kill_main_only"):
        if getattr(spec, field) and not spec.image:
            yield Violation(field, f"needs an image on {name}, or Mesos sends SIGTERM to all")
    for index, download in enumerate(spec.fetch):
        if flaw := _flaw_to_the_fetcher(download.uri):
            yield Violation(f"fetch[{index}].uri", f"{flaw}, or Mesos's fetcher refuses it")
        if download.output_file.startswith("/"):
            yield Violation(f"fetch[{index}].output_file", "must be relative to the sandbox")


def _flaw_to_the_fetcher(uri: str) -> str:
    _, has_scheme, rest = uri.partition("://")
    if set(uri) & set("\\'\0"):
        return "must have no backslash or single quote (write %5C or %27)"
    if has_scheme and not rest.partition("/")[2]:
        return "must have a path after its host"
    if uri.startswith("file://") and not rest.removeprefix("localhost").startswith("/"):
        return "must have an absolute path"
    return ""


def _features_needed(spec: api.TaskSpec) -> Iterator[tuple[str, str]]:
    """Each field that is set and that not every engine knows, with the feature that covers it."""
    if spec.health_checks:
        yield "health_checks", "several_checks"
    for field in ("readiness_checks", "kill_signal", "kill_main_only", "working_dir"):
        if getattr(spec, field):
            yield field, field
    for name, check in checks_by_field(spec).items():
        for field, feature in _CHECK_FEATURES.items():
            if getattr(check, field):
                yield f"{name}.{field}", feature


def all_task_options() -> api.Features:
    """The features of an engine that honours every kind of check and every way to stop."""
    return api.Features(
        several_checks=True,
        readiness_checks=True,
        check_headers=True,
        check_statuses=True,
        grpc_checks=True,
        kill_signal=True,
        kill_main_only=True,
        working_dir=True,
    )


def takes_surveys(cluster: api.Cluster) -> bool:
    return cluster.connected and cluster.features.surveys


def amounts_on(cluster: api.Cluster, amounts: Amounts) -> Amounts:
    """What a task with these amounts takes of a host there."""
    return {**amounts, POD_SLOTS: 1000} if cluster.features.pods else amounts


def amounts_to_reserve(cluster: api.Cluster, spec: api.TaskSpec) -> Amounts:
    """A pod's volumes come from a storage class, and not out of its node's own disk."""
    return amounts_of(spec.resources) if cluster.features.pods else amounts_with_volumes(spec)


def amounts_unreserved(
    cluster: api.Cluster, spec: api.TaskSpec, reservation: api.Reservation | None
) -> Amounts:
    """What a task takes of a host there, once its reservation is used up."""
    if not cluster.features.pods:
        return amounts_beyond(spec, reservation)
    reserved = amounts_of(reservation.reserved) if reservation else {}
    needed = amounts_of(spec.resources).items()
    return amounts_on(cluster, {name: max(n - reserved.get(name, 0), 0) for name, n in needed})


def version_key(app: str, version: str) -> str:
    return f"{app}/{version}"


def overhead_of(cluster: api.Cluster, app: str, version: str) -> Mapping[str, int]:
    needs = cluster.admission.needs.get(version_key(app, version))
    return needs.overhead if needs else {}


def with_overhead(cluster: api.Cluster, app: str, version: str, amounts: Amounts) -> Amounts:
    """What a task that asks for these amounts really takes of its host."""
    overhead = overhead_of(cluster, app, version).items()
    return amounts | {k: amounts.get(k, 0) + n for k, n in overhead if not k.startswith(LIMITS)}


def own_ports(spec: api.TaskSpec) -> list[int]:
    """The ports of a task that has an address to itself. All tasks of a version have the same."""
    inside = (mapping.port for mapping in spec.container.ports)
    pairs = itertools.zip_longest(range(port_count(spec)), inside, spec.resources.fixed_ports)
    asked = [mapped or fixed for _, mapped, fixed in pairs]
    free = (port for port in itertools.count(FIRST_OWN_PORT) if port not in asked)
    return [port or next(free) for port in asked]
