"""Translates one Marathon app into our format."""

import math
import re
from decimal import Decimal
from typing import Any

from changeover.appfiles.foreign import Fields, Notes, number_of, translated
from changeover.appfiles.marathon.checks import read_checks
from changeover.appfiles.marathon.networks import read_network
from changeover.appfiles.native import Entry
from changeover.yamlfiles.documents import Node, file_error

_IGNORED = {
    "killSelection": "unhappy tasks go first, then the youngest",
    "role": "changeover has no roles",
    "storeUrls": "there is no artifact store",
    "tty": "tasks get no terminal",
    "residency": "a task with a volume is always waited for",
    "resourceLimits": "a task's limits are its requests",
    "executorResources": "changeover has no executor",
}
# Marathon adds these to the definitions that it returns.
REPORTED = (
    *("version", "versionInfo", "deployments", "tasks", "taskStats", "lastTaskFailure"),
    *("tasksRunning", "tasksStaged", "tasksHealthy", "tasksUnhealthy", "readinessCheckResults"),
)
_LABEL = "MARATHON_APP_LABEL"
_LONGEST_LABEL = 511  # Of a label's value, and of its variable's name. Marathon skips the rest.


def name_of(app_id: str) -> str:
    return app_id.strip("/").replace("/", ".")


def read_app(app: Fields, app_id: str, dependencies: list[str], notes: Notes) -> Entry:
    _check_what_runs_it(app)
    container = app.child("container")
    container.take("type")  # Docker's containerizer or Mesos's: either runs the image.
    docker = container.child("docker")
    image = docker.take("image")
    network = read_network(app, container, docker, has_image=image is not None)
    volumes, mounts = _volumes(container)
    settings = {
        **network.container_settings(),
        "mounts": mounts,
        "privileged": docker.flag("privileged"),
        "force_pull": docker.flag("forcePullImage"),
        "parameters": list(map(_parameter, docker.children("parameters"))),
    }
    for fields, key in (
        (docker, "credential"),
        (docker, "pullConfig"),
        (container, "appc"),
        (container, "linuxInfo"),
    ):
        fields.refuse(key, "is not supported")
    docker.finish()
    container.finish()

    instances = app.take("instances")
    is_contained = image or mounts or network.is_bridged
    env = _env(app)
    program = {
        "command": app.standing_for("cmd", app.take("cmd")),
        "args": app.standing_for("args", app.items("args")),
        **read_checks(app, network, notes),
    }
    labels = _label_variables(app, app.whole([program, env]))
    if (request := env.get(f"{_LABEL}S")) and not request.value:  # It only asks for them.
        del env[f"{_LABEL}S"]
    document = {
        "name": app.standing_for("id", name_of(app_id)),
        "instances": instances,
        **program,
        "env": {"MARATHON_APP_ID": app_id, **network.variables(), **labels, **env},
        "image": image,
        "container": app.standing_for("container", settings) if is_contained else None,
        "marathon_variables": True,
        "resources": {
            "cpus": app.take("cpus") or 1,
            "memory": app.mebibytes("mem", 128),
            "disk": app.mebibytes("disk", 0),
            "gpus": app.standing_for("gpus", gpus) if (gpus := app.number("gpus", 0)) else None,
            **network.resources(),
        },
        "constraints": app.standing_for("constraints", app.items("constraints")),
        "volumes": container.standing_for("volumes", volumes),
        "fetch": _downloads(app),
        "kill_grace": app.take("taskKillGracePeriodSeconds"),
        "backoff": {
            "initial": app.standing_for(
                "backoffSeconds", max(app.number("backoffSeconds", 1), Decimal("0.01"))
            ),
            "factor": app.take("backoffFactor") or "1.15",
            "max": app.take("maxLaunchDelaySeconds") or 300,
        },
        "lost_after": _lost_after(app),
        "dependencies": app.standing_for("dependencies", list(dict.fromkeys(dependencies))),
        **_upgrade_strategy(app, instances, is_resident=bool(volumes)),
    }
    app.finish(_IGNORED, REPORTED)
    return translated(document, app.where, notes)


def _check_what_runs_it(app: Fields) -> None:
    if (user := app.text("user")) == "root":
        app.warn("user", "is ignored: a task runs as its image's user, or else as its engine's")
    elif user:
        raise app.error("user", "tasks cannot be run as another user")
    app.refuse("secrets", "there is no secret store")
    if (executor := app.text("executor")) not in ("", "//cmd"):
        raise app.error("executor", f"{executor!r} cannot be run; only commands can")
    if (roles := [node.value for node in app.items("acceptedResourceRoles")]) not in ([], ["*"]):
        app.warn("acceptedResourceRoles", f"is ignored, so hosts outside {roles} may be used")


def _parameter(parameter: Fields) -> str:
    text = f"{parameter.text('key')}={parameter.text('value')}"
    parameter.finish()
    return text


def _label_variables(app: Fields, definition: Node) -> dict[str, str]:
    """Only for an app that mentions them: they enter its version, so they would bounce the rest."""
    if not _mentions_labels(definition):
        if (labels := app.take("labels")) and labels.value:
            app.warn(
                "labels",
                f'is ignored: put "{_LABEL}S": "" in env to have them as {_LABEL}_*; '
                "`drain` connects an app to its balancer",
            )
        return {}
    values = {
        re.sub("[^a-zA-Z0-9_]+", "_", key).upper(): node.value
        for key, node in app.child("labels").rest().items()
        if isinstance(node.value, str)
        and max(len(f"{_LABEL}_{key}"), len(node.value)) <= _LONGEST_LABEL
    }
    return {f"{_LABEL}S": " ".join(values)} | {f"{_LABEL}_{k}": v for k, v in values.items()}


def _mentions_labels(node: Node) -> bool:
    if isinstance(node.value, dict):
        return f"{_LABEL}S" in node.value or any(map(_mentions_labels, node.value.values()))
    if isinstance(node.value, list):
        return any(map(_mentions_labels, node.value))
    return _LABEL in (node.value or "")


def _volumes(container: Fields) -> tuple[list[Node], list[Node]]:
    """The persistent ones, and the mounts. A relative hostPath may name one of the first."""
    volumes, mounts = [], []
    for volume in container.children("volumes"):
        volume.refuse("external", "external volumes are not supported")
        volume.refuse("secret", "there is no secret store")
        path = volume.standing_for("containerPath", volume.take("containerPath"))
        read_only = volume.text("mode", "RW").upper() == "RO"
        if "persistent" in volume:
            persistent = volume.child("persistent")
            if persistent.text("type", "root") != "root":
                raise persistent.error("type", "only root volumes are supported")
            persistent.refuse("constraints", "a volume's disk cannot be chosen")
            size = persistent.standing_for("size", persistent.mebibytes("size", 0))
            volumes.append(volume.whole({"path": path, "size": size}))
            persistent.finish()
        else:
            paths = {"host_path": volume.take("hostPath"), "container_path": path}
            mounts.append(volume.whole({**paths, "read_only": read_only}))
        volume.finish()
    return volumes, mounts


def _env(app: Fields) -> dict[str, Node]:
    variables = app.child("env").rest()
    for name, node in variables.items():
        if isinstance(node.value, dict):
            raise file_error(node.where, f"env.{name}: there is no secret store")
    return variables


def _downloads(app: Fields) -> list[dict[str, Any]]:
    downloads: list[dict[str, Any]] = []
    for item in app.children("fetch"):
        downloads.append(
            {
                "uri": item.take("uri"),
                "extract": item.flag("extract", True),
                "executable": item.flag("executable"),
                "output_file": item.take("destPath") or item.take("outputFile"),
            }
        )
        item.finish({"cache": "each task downloads its own"})
    uris: list[dict[str, Any]] = [{"uri": uri, "extract": True} for uri in app.items("uris")]
    # Marathon returns the same files under both.
    fetched = [download["uri"].value for download in downloads if download["uri"]]
    if downloads and any(each["uri"].value not in fetched for each in uris):
        app.warn("uris", "is ignored, since `fetch` is set; list every file there")
    return downloads or uris


def _lost_after(app: Fields) -> Node | str | None:
    node = app.take("unreachableStrategy")
    if node is None or isinstance(node.value, str):
        return node and node.holding("3650d")  # The only such value is `disabled`.
    strategy = app.within(node, "unreachableStrategy")
    lost_after = strategy.take("inactiveAfterSeconds")
    strategy.finish({"expungeAfterSeconds": "a replaced task is always killed if it returns"})
    return lost_after


def _upgrade_strategy(app: Fields, size: Node | None, is_resident: bool) -> dict[str, Any]:
    strategy = app.child("upgradeStrategy")
    keep = strategy.number("minimumHealthCapacity", 0.5 if is_resident else 1)
    over = strategy.number("maximumOverCapacity", 0 if is_resident else 1)
    strategy.finish()
    if not (0 <= keep <= 1 and 0 <= over <= 1):
        raise file_error(strategy.where, "upgradeStrategy: both capacities must be between 0 and 1")
    # Where the two leave no step, Marathon takes one anyway: down with a volume, otherwise up.
    instances = number_of(size, "instances") if size else 1
    surge: int | str = math.floor(instances * over)
    if not surge and not is_resident and math.ceil(instances * keep) == instances:
        surge = 1
    if over == 1 or (over and size is None and not is_resident):  # The live size is not known.
        surge = f"{(over * 100).normalize():f}%"
    return {
        "sla": {"percentage": keep * 100, "always_allow_one": is_resident},
        "bounce": {"max_surge": strategy.standing_for("maximumOverCapacity", surge)},
    }
