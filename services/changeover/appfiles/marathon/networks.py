"""Reads a Marathon app's network and ports, in whichever of their several forms it has them."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from changeover.appfiles.foreign import Fields, number_of

_NO_LABELS = {"labels": "changeover has no labels"}
_NO_SERVICE_PORTS = "there are no service ports; set requirePorts to have it on the host"
_HOST, _BRIDGE, _OWN_ADDRESS = "host", "container/bridge", "container"
_DOCKER_MODES = {"host": _HOST, "bridge": _BRIDGE, "user": _OWN_ADDRESS}
_MESOS_BRIDGE = "mesos-bridge"


class Port(NamedTuple):
    """One of a task's ports. A 0 on the host is picked freely."""

    on_host: Decimal
    name: str = ""
    inside: Decimal = Decimal(0)
    protocol: str = "tcp"
    is_inside_only: bool = False  # Marathon would have given it no port on the host.


@dataclass(frozen=True)
class Network:
    """An app's ports, and the key of its definition that lists them."""

    ports: list[Port]
    is_bridged: bool
    holder: Fields
    key: str

    def container_settings(self) -> dict[str, Any]:
        if not self.is_bridged:
            return {"network": "host"}
        ports = [{"port": port.inside, "protocol": port.protocol} for port in self.ports]
        return {"network": "bridge", "ports": self.holder.standing_for(self.key, ports)}

    def resources(self) -> dict[str, Any]:
        has_fixed = any(port.on_host for port in self.ports)
        names = [port.name for port in self.ports]
        found = {
            "ports": 0 if has_fixed else len(self.ports),
            "fixed_ports": [port.on_host for port in self.ports] if has_fixed else None,
            "port_names": names if any(names) else None,
        }
        return {key: self.holder.standing_for(self.key, value) for key, value in found.items()}

    def variables(self) -> dict[str, Decimal]:
        """With no port on the host, Marathon tells the task of the one inside its container."""
        variables = {}
        for index, port in enumerate(self.ports):
            if port.is_inside_only and port.inside and self.is_bridged:
                variables[f"PORT{index}"] = port.inside
                if port.name:
                    variables[f"PORT_{port.name.upper()}"] = port.inside
        return variables

    def index_of_inside(self, number: Decimal) -> int | None:
        """Of the port that stands in for this one on the task's own address."""
        matches = (i for i, p in enumerate(self.ports) if p.is_inside_only and p.inside == number)
        return next(matches, None)


def read_network(app: Fields, container: Fields, docker: Fields, has_image: bool) -> Network:
    address = app.child("ipAddress")
    mode, holder, key = _mode(app, docker, address)
    if mode == _HOST:
        address.finish(
            dict.fromkeys(("discovery", "groups", "labels"), "the network is the host's")
        )
        return _host_network(app, container, docker)
    network = _mapped_network(app, container, docker, address, mode)
    if mode == _BRIDGE:
        return network
    instead = "its ports are mapped to its host's" if has_image else "it listens on its host's"
    holder.warn(key, f"a task has an address of its own only on Kubernetes; elsewhere {instead}")
    if has_image:
        return network
    fixed = [port._replace(on_host=port.inside) for port in network.ports]
    return Network(fixed, False, network.holder, network.key)


def _mode(app: Fields, docker: Fields, address: Fields) -> tuple[str, Fields, str]:
    """And the key that chose it. Docker's word beats `ipAddress`, as in Marathon."""
    asks_for_address = any(
        key in address for key in ("discovery", "groups", "labels", "networkName")
    )
    is_on_the_bridge = address.text("networkName") == _MESOS_BRIDGE
    modes = set()
    for network in app.children("networks"):
        modes.add(network.text("mode", _OWN_ADDRESS).lower())
        network.finish({"name": "there is one network", **_NO_LABELS})
    if word := docker.text("network").lower():
        mode, holder, key = _DOCKER_MODES.get(word, word), docker, "network"
    elif modes:
        mode, holder, key = ", ".join(sorted(modes)), app, "networks"
    elif asks_for_address:
        mode, holder, key = _BRIDGE if is_on_the_bridge else _OWN_ADDRESS, app, "ipAddress"
    else:
        mode, holder, key = _HOST, app, "networks"
    mode = _DOCKER_MODES.get(mode, mode)
    if mode not in _DOCKER_MODES.values():
        raise holder.error(key, f"the mode {mode!r} is not supported; use host or bridge")
    return mode, holder, key


def _mapped_network(
    app: Fields, container: Fields, docker: Fields, address: Fields, mode: str
) -> Network:
    for key in ("ports", "portDefinitions", "requirePorts"):
        app.take(key)  # Marathon fills these in from the mappings.
    holder, key = docker if "portMappings" in docker else container, "portMappings"
    ports = []
    for mapping in (*container.children(key), *docker.children(key)):
        is_inside_only = mode == _OWN_ADDRESS and "hostPort" not in mapping
        on_host, inside = mapping.number("hostPort", 0), mapping.number("containerPort", 0)
        name, protocol = mapping.text("name"), mapping.text("protocol", "tcp")
        ports.append(Port(on_host, name, inside, protocol, is_inside_only))
        if mapping.number("servicePort", 0):
            mapping.warn("servicePort", "is ignored: there are no service ports")
        mapping.finish({"networkNames": "there is one network", **_NO_LABELS})

    discovery = address.child("discovery")
    for listed in discovery.children("ports"):
        holder, key = discovery, "ports"
        name, protocol = listed.text("name"), listed.text("protocol", "tcp")
        ports.append(Port(Decimal(0), name, listed.number("number", 0), protocol, True))
        listed.finish(_NO_LABELS)
    discovery.finish()
    address.finish({"groups": "there is one network", **_NO_LABELS})
    return Network(ports, True, holder, key)


def _host_network(app: Fields, container: Fields, docker: Fields) -> Network:
    for fields in (container, docker):
        if fields.items("portMappings"):
            fields.warn("portMappings", "is ignored on the host network")
    is_given, is_required = "ports" in app or "portDefinitions" in app, app.flag("requirePorts")
    numbers = [Port(number_of(node, "ports")) for node in app.items("ports")]
    defined = []
    for definition in app.children("portDefinitions"):
        defined.append(Port(definition.number("port", 0), definition.text("name")))
        definition.finish(_NO_LABELS, meaningless=["protocol"])
    if defined and numbers and [p.on_host for p in numbers] != [p.on_host for p in defined]:
        app.warn("ports", "is ignored, since `portDefinitions` is set")
    ports, key = (defined, "portDefinitions") if defined else (numbers, "ports")
    if not is_required and (named := [f"{port.on_host}" for port in ports if port.on_host]):
        app.warn(key, f"{', '.join(named)} is ignored: {_NO_SERVICE_PORTS}")
        ports = [port._replace(on_host=Decimal(0)) for port in ports]
    return Network(ports if is_given else [Port(Decimal(0))], False, app, key)
