"""Translates one PaaSTA instance into an app in our format."""

import math
import re
import shlex
from collections.abc import Iterable
from typing import Any

from changeover import api
from changeover.appfiles.foreign import Fields, Notes, number_of, text_of, translated
from changeover.appfiles.native import Entry
from changeover.appfiles.paasta.constraints import read_constraints
from changeover.appfiles.paasta.soa import Instance, NotDeployedError, merged
from changeover.specs.traffic import HTTP_CALLS
from changeover.yamlfiles.binding import Binding
from changeover.yamlfiles.documents import Node, file_error

_IGNORED = {
    "autoscaling": "there is no autoscaler",
    "sfn_autoscaling": "there is no autoscaler",
    "min_instances": "there is no autoscaler",
    "bounce_priority": "every app that changed is planned at once",
    "bounce_method_params": "no method takes any",
    "marathon_shard": "an app runs on the cluster that it names",
    "previous_marathon_shards": "an app runs on the cluster that it names",
    "accepted_resource_roles": "changeover has no roles",
    "replication_threshold": "there is no replication check",
    "monitoring_blacklist": "there is no replication check",
    "cfs_period_us": "cpu limits are the engine's",
    "cpu_burst_pct": "cpu limits are the engine's",
    "cpu_burst_add": "cpu limits are the engine's",
    "dependencies_reference": "there is no firewall",
}
# Without one of these, an instance that PaaSTA runs on Kubernetes would be something else here.
_KUBERNETES_ONLY = (
    *("persistent_volumes", "aws_ebs_volumes", "secret_volumes", "projected_sa_volumes"),
    *("boto_keys", "crypto_keys", "datastore_credentials", "iam_role", "service_account_name"),
    *("node_selectors", "anti_affinity", "topology_spread_constraints", "fs_group"),
)
# PaaSTA raised these defaults in March 2020, while it still ran on Marathon.
_EARLY_DEFAULTS = {"cpus": "0.25", "mem": "1024"}
_LATER_DEFAULTS = {"cpus": "1", "mem": "4096"}
# service.yaml describes the service with these. They are not settings.
_DESCRIPTIVE = ("description", "external_link", "git_url", "smartstack", "monitoring", "deploy")


def monitoring_of(instance: Instance, notes: Notes) -> dict[str, Node]:
    """The instance's own beats monitoring.yaml, which beats service.yaml."""
    service, own = (Fields(node, "", notes) for node in (instance.service_yaml, instance.settings))
    layers = (service.take("monitoring"), instance.monitoring_yaml, own.take("monitoring"))
    fields = Fields(merged(*filter(None, layers)), "monitoring", notes)
    found = {field.name: fields.take(field.name) for field in api.Monitoring.DESCRIPTOR.fields}
    if (channels := found["irc_channels"]) and isinstance(channels.value, str):
        found["irc_channels"] = channels.holding([channels])
    fields.finish()
    return {key: node for key, node in found.items() if node}


def team_of(instance: Instance) -> api.Monitoring:
    """For telling the owner that the rest could not be read."""
    monitoring = api.Monitoring()
    Binding(instance.settings.holding(monitoring_of(instance, Notes())), {}).read_into(monitoring)
    return monitoring


def read_instance(instance: Instance) -> Entry:
    notes, name = Notes(), f"{instance.service}.{instance.name}"
    app = Fields(merged(instance.service_yaml, instance.settings), "", notes)
    system = Fields(instance.system, "", Notes())
    app.refuse("security", "there is no firewall to enforce it")
    if not instance.is_on_marathon:
        for key in _KUBERNETES_ONLY:
            app.refuse(key, "is not translated; `render` the rest, and add a `pod_template`")
    if instance.shadowed:
        notes.warn(instance.shadowed, f"{instance.name}: is ignored: {app.where.file} defines it")
    registrations = [text_of(node, "registrations") for node in app.items("registrations")]
    namespace = app.text("nerve_ns", instance.name)
    registrations = registrations or [f"{instance.service}.{namespace}"]
    smartstack = Fields(app.take("smartstack") or instance.smartstack_yaml, "smartstack", notes)
    routing = smartstack.child(registrations[0].partition(".")[2])
    is_routed = routing.take("proxy_port") is not None

    deployment = _deployment(instance, app)
    image = deployment.text("docker_image")
    registry = app.text("docker_registry") or system.text("docker_registry")
    if not registry:
        notes.warn(deployment.where, "no docker_registry is set, so the image has no prefix")
    controls = _in_deployments(
        instance, "controls", f"{instance.service}:{instance.cluster}.{instance.name}"
    )
    size = _size(app)
    count = number_of(size, "instances")
    is_bridged = _is_bridged(app)
    host_port, container_port = app.number("host_port", 0), app.take("container_port") or 8888
    has_health_params = "bounce_health_params" in app
    health, monitoring = app.child("bounce_health_params"), monitoring_of(instance, notes)
    discover = routing.text("discover", "region")
    mounts = _mounts([*system.children("volumes"), *app.children("extra_volumes")])
    document = {
        "name": name,
        "cluster": instance.cluster,
        # Never left unset, or an instance that was stopped would stay at 0 when it is started.
        "instances": size if _is_started(controls, notes) else 0,
        "command": _command(app, instance),
        "args": app.standing_for("args", app.items("args")),
        "image": f"{registry}/{image}" if registry else image,
        "container": {
            "network": "bridge" if is_bridged else "host",
            "ports": [{"port": container_port}] if is_bridged else [],
            "mounts": mounts,
            "parameters": _docker_parameters(app),
        },
        "env": {
            "PAASTA_SERVICE": instance.service,
            "PAASTA_INSTANCE": instance.name,
            "PAASTA_CLUSTER": instance.cluster,
            "PAASTA_DEPLOY_GROUP": deployment.key,
            "PAASTA_DOCKER_IMAGE": image,
            "PAASTA_MONITORING_TEAM": monitoring.get("team"),
            "PAASTA_FORCE_BOUNCE": controls.take("force_bounce"),  # So that changing it bounces.
            **_env(app),
        },
        "marathon_variables": True,
        "resources": {
            **_cpus_and_memory(app, instance),
            "disk": app.mebibytes("disk", 1024),
            "gpus": app.standing_for("gpus", gpus) if (gpus := app.number("gpus", 0)) else None,
            "fixed_ports": app.standing_for("host_port", [host_port] if host_port else None),
        },
        "fetch": _credentials_file(system, instance, notes),
        "kill_grace": None if instance.is_on_marathon else _kill_grace(app),
        "health_check": _health_check(app, routing, is_routed),
        "constraints": read_constraints(app, system, discover, count, instance.is_on_marathon),
        "bounce": _bounce(app, instance),
        "sla": {"min_uptime": health.take("min_task_uptime")},
        "drain": {
            **_drain(app, is_routed),
            "registrations": app.standing_for("registrations", registrations),
            "check_haproxy": health.flag("check_haproxy", is_routed and not has_health_params),
            "haproxy_stats_port": system.take("synapse_port"),
        },
        "backoff": {
            "initial": math.ceil(10 / count) if count > 0 else 1,
            "factor": app.take("backoff_factor"),
            "max": app.take("max_launch_delay_seconds"),
        },
        "monitoring": monitoring,
    }
    health.finish()
    app.finish(_IGNORED, _DESCRIPTIVE)
    return translated(document, instance.settings.where, notes)


def _in_deployments(instance: Instance, section: str, key: str) -> Fields:
    entries = Fields(instance.deployments_json, "", Notes()).child("v2").child(section)
    if key not in entries:
        where = instance.deployments_json.where
        lacks = (
            f"has no v2.{section}[{key!r}]"
            if instance.deployments_json.value
            else "is missing or empty"
        )
        raise NotDeployedError(
            f"{instance.service}.{instance.name} is not deployed yet: {where.file} {lacks}"
        )
    return entries.child(key)


def _deployment(instance: Instance, app: Fields) -> Fields:
    group = app.text("deploy_group", "{cluster}.{instance}")
    for placeholder in ("cluster", "service"):
        group = group.replace(f"{{{placeholder}}}", getattr(instance, placeholder))
    deployment = _in_deployments(
        instance, "deployments", group.replace("{instance}", instance.name)
    )
    if "docker_image" not in deployment:
        raise file_error(deployment.where, f"the deployment {deployment.key!r} has no docker_image")
    return deployment


def _is_started(controls: Fields, notes: Notes) -> bool:
    state = controls.text("desired_state", "start")
    if state not in ("start", "stop"):
        where = controls.place("desired_state")
        notes.warn(where, f"desired_state: {state!r} is not 'start', so no instance runs")
    return state == "start"


def _size(app: Fields) -> Node:
    instances, most = app.take("instances"), app.take("max_instances")
    if most:
        app.warn("max_instances", "there is no autoscaler, so the app runs this many")
    return most or instances or app.standing_for("instances", 1)


def _command(app: Fields, instance: Instance) -> Node:
    command = app.take("cmd")
    if command and isinstance(command.value, list) and not instance.is_on_marathon:
        words = [text_of(word, "cmd") for word in command.value]
        return command.holding(f"exec {shlex.join(words)}" if words else None)
    return app.standing_for("cmd", command)


def _cpus_and_memory(app: Fields, instance: Instance) -> dict[str, Any]:
    defaults = _EARLY_DEFAULTS if instance.is_on_marathon else _LATER_DEFAULTS
    for key, later in _LATER_DEFAULTS.items():
        if key not in app and defaults[key] != later:
            app.warn(key, f"is not set, so it is {defaults[key]}; since 2020 PaaSTA gives {later}")
    return {
        "cpus": app.take("cpus") or defaults["cpus"],
        "memory": app.mebibytes("mem", int(defaults["mem"])),
    }


def _credentials_file(system: Fields, instance: Instance, notes: Notes) -> Node | None:
    """On Mesos, Docker reads the registry's password from a file that is fetched for the task."""
    uri = system.take("dockercfg_location")
    if not (uri and uri.value and instance.is_on_marathon):
        return None
    notes.optional.add("fetch")
    return system.standing_for("dockercfg_location", [{"uri": uri, "extract": True}])


def _kill_grace(app: Fields) -> Node | None:
    lifecycle = app.child("lifecycle")
    grace = lifecycle.take("termination_grace_period_seconds")
    lifecycle.finish({"pre_stop_command": "a task is drained, and then signalled"})
    return grace


def _bounce(app: Fields, instance: Instance) -> dict[str, Any]:
    method, margin = app.take("bounce_method"), app.take("bounce_margin_factor")
    if method and method.value != "crossover":
        if margin:
            app.warn("bounce_margin_factor", "is ignored: only crossover has a margin")
        return {"method": method}
    return {
        "method": method,
        "margin_factor": margin or (None if instance.is_on_marathon else 0.95),
    }


def _is_bridged(app: Fields) -> bool:
    if (network := app.text("net", "bridge")) not in ("bridge", "host"):
        raise app.error("net", f"{network!r} is not bridge or host")
    return network == "bridge"


def _mounts(volumes: list[Fields]) -> list[Node]:
    """Of two that have the same paths, the later one holds."""
    mounts = {}
    for volume in volumes:
        outside, inside = volume.text("hostPath"), volume.text("containerPath")
        read_only = volume.text("mode", "RO").upper() == "RO"
        mount = {"host_path": outside, "container_path": inside, "read_only": read_only}
        mounts[outside.rstrip("/"), inside.rstrip("/")] = volume.whole(mount)
        volume.finish()
    return list(mounts.values())


def _docker_parameters(app: Fields) -> list[str]:
    parameters = [f"cap-add={text_of(node, 'cap_add')}" for node in app.items("cap_add")]
    for name, node in app.child("ulimit").rest().items():
        limits = app.within(node, f"ulimit.{name}")
        parameters.append(
            f"ulimit={name}={':'.join(filter(None, (limits.text('soft'), limits.text('hard'))))}"
        )
    extras = app.child("extra_docker_args").rest()
    return parameters + [
        f"{key}={text_of(node, 'extra_docker_args')}" for key, node in extras.items()
    ]


def _env(app: Fields) -> dict[str, Node]:
    variables = app.child("env").rest()
    for name, node in variables.items():
        if re.fullmatch(r"(SHARED_)?SECRET\(.*\)", text_of(node, f"env.{name}")):
            raise file_error(node.where, f"env.{name}: there is no secret store")
    return variables


def _health_check(app: Fields, routing: Fields, is_routed: bool) -> dict[str, Any] | None:
    mode = app.text("healthcheck_mode") or routing.text("mode", "http" if is_routed else "")
    path = app.take("healthcheck_uri") or routing.take("healthcheck_uri") or "/status"
    probes = {"http": path, "https": path, "tcp": True, "cmd": app.take("healthcheck_cmd")}
    timing = {
        "grace_period": app.take("healthcheck_grace_period_seconds") or 60,
        "interval": app.take("healthcheck_interval_seconds") or 10,
        "timeout": app.take("healthcheck_timeout_seconds") or 10,
        "max_failures": app.take("healthcheck_max_consecutive_failures") or 30,
    }
    if not mode:
        return None
    if mode not in probes:
        raise app.error("healthcheck_mode", f"{mode!r} is not one of {', '.join(probes)}")
    if probes[mode] is None:
        raise app.error("healthcheck_cmd", "is required when healthcheck_mode is cmd")
    return {"command" if mode == "cmd" else mode: probes[mode], **timing}


def _drain(app: Fields, is_routed: bool) -> dict[str, Any]:
    method = app.take("drain_method") or Node("hacheck" if is_routed else "noop", app.where)
    is_default = is_routed and "drain_method_params" not in app
    params = app.child("drain_method_params")
    drain: dict[str, Any] = {"method": method}
    if method.value == "hacheck":
        drain["delay"] = 60 if is_default else params.take("delay")
        drain["hacheck"] = {
            "port": params.take("hacheck_port"),
            "expiration": params.take("expiration"),
        }
    elif method.value == "http":
        drain["http"] = _kept(params, HTTP_CALLS)
    elif method.value == "haproxy":
        drain["delay"] = params.take("delay")
        drain["haproxy"] = _kept(params, ("sockets", "backend"))
    params.finish()
    return drain


def _kept(params: Fields, keys: Iterable[str]) -> Node:
    """Keys that have the same names in our format."""
    return params.whole({key: params.standing_for(key, params.take(key)) for key in keys})
