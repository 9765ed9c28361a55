"""The config file: how it is read, its defaults and its limits."""

import json
import os
import re
from pathlib import Path

from google.protobuf.message import Message

from changeover import api
from changeover.internal.v1.config_pb2 import (
    AlertConfig,
    ClusterConfig,
    Config,
    OfferConfig,
    ReplicaConfig,
    ServiceConfig,
)
from changeover.runtime.config.capacity import complete_capacity
from changeover.runtime.config.kubernetes import complete_kubernetes
from changeover.runtime.config.mesos import complete_mesos
from changeover.runtime.wire import DEFAULT_PORT, SERVICES
from changeover.specs.addresses import is_host, is_http_url, split_address
from changeover.specs.resources import check_capacity
from changeover.specs.tasks import default
from changeover.specs.units import HOUR, MILLISECOND, MINUTE, SECOND, nanos
from changeover.specs.validation import Problems
from changeover.yamlfiles.binding import Binding, Shape, to_document
from changeover.yamlfiles.documents import Node, file_error, read_documents

METRICS_PORT_OFFSET = 100
MAX_LOCAL_HOSTS = 200
MAX_REPLICAS = 9
SQLITE = "sqlite:///"
_POSTGRESQL = ("postgresql://", "postgres://", "postgresql+psycopg://")


def _expand_port_range(node: Node) -> Node:
    match = isinstance(node.value, str) and re.fullmatch(r"(\d+)(?:\s*-\s*(\d+))?", node.value)
    if not match:
        raise ValueError("expected a port, or a range such as 31000-32000")
    return node.holding(
        {"first": node.holding(match[1]), "last": node.holding(match[2] or match[1])}
    )


_SHAPES = {
    "PortRange": Shape(_expand_port_range, lambda ports: f"{ports['first']}-{ports['last']}"),
    "Attributes": Shape(
        lambda node: node.holding({"values": node}), lambda fields: fields.get("values", {})
    ),
}


def service_config(config: Config, name: str) -> ServiceConfig:
    found: ServiceConfig = getattr(config.services, name)
    return found


def replicas_of(config: Config, name: str) -> list[ReplicaConfig]:
    service = service_config(config, name)
    sole = ReplicaConfig(address=service.address, listen=service.listen, metrics=service.metrics)
    return list(service.replicas) or [sole]


def addresses_of(config: Config, name: str) -> str:
    return ",".join(replica.address for replica in replicas_of(config, name))


def read_config(file: Path | None) -> Config:
    """The file as written, with no defaults filled in yet, but known to be valid with them."""
    config = Config()
    if file is None:
        return config
    documents = read_documents(str(file))
    if len(documents) > 1:
        raise file_error(documents[1].where, "a config file holds one document")
    for document in documents:
        binding = Binding(document, _SHAPES)
        binding.read_into(config)
        trial, problems = Config(), Problems()
        trial.CopyFrom(config)
        complete_config(trial, problems)
        binding.raise_for(problems.found)
    _anchor_paths(config, file.absolute().parent)
    return config


def _anchor_paths(message: Message, folder: Path) -> None:
    """An SQLite store, or a setting whose name ends in `_file`, is relative to the config file."""
    for field, value in message.ListFields():
        if field.name == "store" and value.startswith(SQLITE):
            setattr(message, field.name, f"{SQLITE}{folder / value.removeprefix(SQLITE)}")
        if field.name.endswith("_file"):
            setattr(message, field.name, str(folder / os.path.expanduser(value)))  # noqa: PTH111
        for child in value if field.is_repeated else [value]:
            if isinstance(child, Message):
                _anchor_paths(child, folder)


def config_text(config: Config) -> str:
    return json.dumps(to_document(config, _SHAPES), indent=2) + "\n"


def complete_config(config: Config, problems: Problems) -> None:
    """Fill in the defaults, in place, and report what is wrong."""
    for offset, name in enumerate(SERVICES):
        service = service_config(config, name)
        _complete_service(
            service, DEFAULT_PORT + offset, config.store, problems.under(f"services.{name}")
        )
    _check_store_and_token(config, problems)
    default(config, "lease", 4 * SECOND)
    problems.duration("lease", config.lease, least=SECOND)
    if config.HasField("tls"):
        for field in ("certificate_file", "key_file", "ca_file"):
            problems.require(getattr(config.tls, field), f"tls.{field}", "is required")
    if not config.clusters:
        config.clusters.add(driver=ClusterConfig.DRIVER_LOCAL)
    for index, cluster in enumerate(config.clusters):
        here = problems.under(f"clusters[{index}]")
        _complete_cluster(cluster, is_first=index == 0, problems=here)
        for earlier in config.clusters[:index]:
            here.require(cluster.name != earlier.name, "name", "is used by another cluster")
            here.require(
                cluster.host_prefix != earlier.host_prefix,
                "host_prefix",
                "is used by another cluster",
            )
    _complete_offers(config.offers, problems.under("offers"))

    _complete_alerts(config.alerts, problems.under("alerts"))
    complete_capacity(config.capacity, problems.under("capacity"))

    sla = config.sla
    default(sla, "abandoned_after", 10 * MINUTE)
    default(sla, "health_kill_window", 10 * SECOND)
    default(sla, "health_kill_percentage", 20)
    problems.duration("sla.abandoned_after", sla.abandoned_after)
    problems.duration("sla.health_kill_window", sla.health_kill_window)
    problems.between("sla.health_kill_percentage", sla.health_kill_percentage, 0, 100)
    default(sla, "mass_failure_percentage", 50)
    problems.between("sla.mass_failure_percentage", sla.mass_failure_percentage, 0, 100)


def _complete_service(service: ServiceConfig, port: int, store: str, problems: Problems) -> None:
    _check_store_and_token(service, problems)
    if not service.replicas:
        service.address = service.address or f"127.0.0.1:{port}"
        _complete_addresses(service, problems)
        return
    for field in ("address", "listen", "metrics"):
        problems.require(not getattr(service, field), field, "belongs in each of the replicas")
    problems.require(
        len(service.replicas) <= MAX_REPLICAS, "replicas", f"must be at most {MAX_REPLICAS}"
    )
    problems.require(
        len(service.replicas) == 1 or (service.store or store).startswith(_POSTGRESQL),
        "replicas",
        "need a PostgreSQL store: SQLite has one writer",
    )
    addresses = [replica.address for replica in service.replicas]
    problems.require(len(set(addresses)) == len(addresses), "replicas", "repeat an address")
    for index, replica in enumerate(service.replicas):
        here = problems.under(f"replicas[{index}]")
        if here.require(replica.address, "address", "is required"):
            _complete_addresses(replica, here)


def _check_store_and_token(settings: Config | ServiceConfig, problems: Problems) -> None:
    problems.require(
        not settings.store or settings.store.startswith((SQLITE, *_POSTGRESQL)),
        "store",
        "must be sqlite:///FILE or postgresql://USER@HOST/DATABASE",
    )
    problems.text("store", settings.store, 4096)
    problems.text("token_file", settings.token_file, 4096)
    problems.require(
        re.fullmatch("([0-9a-f]{64})?", settings.token_sha256),
        "token_sha256",
        "must be 64 hexadecimal digits, in lower case",
    )


def _complete_addresses(process: ServiceConfig | ReplicaConfig, problems: Problems) -> None:
    process.listen = process.listen or process.address
    for field in ("address", "listen", "metrics"):
        try:
            if getattr(process, field):
                host, port = split_address(getattr(process, field))
                if not is_host(host.removeprefix("[").removesuffix("]")):
                    raise ValueError(f"{host!r} is not a host's name or address")
        except ValueError as error:
            problems.add(field, str(error))
            return
    if not process.metrics:
        process.metrics = f"127.0.0.1:{port + METRICS_PORT_OFFSET}"
        problems.require(port + METRICS_PORT_OFFSET < 2**16, "metrics", "is required at this port")


def _complete_cluster(cluster: ClusterConfig, is_first: bool, problems: Problems) -> None:
    if not problems.enum("driver", ClusterConfig.Driver, cluster.driver, required=True):
        return
    driver = ClusterConfig.Driver.Name(cluster.driver).removeprefix("DRIVER_").lower()
    cluster.name = cluster.name or driver
    cluster.host_prefix = cluster.host_prefix or ("host" if is_first else cluster.name)
    problems.name("name", cluster.name)
    problems.name("host_prefix", cluster.host_prefix)
    if driver == "kubernetes":
        complete_kubernetes(cluster.kubernetes, problems.under(driver))
    if driver == "mesos":
        complete_mesos(cluster.mesos, problems.under(driver))
    for section in ("kubernetes", "mesos"):
        if driver != section and cluster.HasField(section):
            problems.add(section, f"needs `driver: {section}`")
    default(cluster, "hosts", 4)
    is_local = cluster.driver == ClusterConfig.DRIVER_LOCAL
    problems.between("hosts", cluster.hosts, 1, MAX_LOCAL_HOSTS if is_local else 10**6)

    capacity = cluster.host_capacity
    capacity.cpus = capacity.cpus or 8
    capacity.memory_bytes = capacity.memory_bytes or 16 * 2**30
    capacity.disk_bytes = capacity.disk_bytes or 100 * 2**30
    if not capacity.ports and not is_local:
        capacity.ports.append(api.PortRange(first=31000, last=32000))
    check_capacity(capacity, problems.under("host_capacity"))

    default(cluster, "max_log_size_bytes", 8 * 2**20)
    problems.between("max_log_size_bytes", cluster.max_log_size_bytes, 1024, 2**40)
    default(cluster, "start_time", SECOND)
    problems.duration("start_time", cluster.start_time)
    problems.duration("stop_time", cluster.stop_time)
    problems.between("failure_rate", cluster.failure_rate, 0, 1)


def _complete_alerts(alerts: AlertConfig, problems: Problems) -> None:
    alerts.sensu = alerts.sensu or "127.0.0.1:3030"
    try:
        if alerts.sensu != "off":
            split_address(alerts.sensu)
    except ValueError as error:
        problems.add("sensu", f"{error}; or `off`")
    for index, url in enumerate(alerts.alertmanagers):
        problems.require(
            is_http_url(url), f"alertmanagers[{index}]", "must be an http or https URL"
        )
    default(alerts, "stuck_after", 15 * MINUTE)
    problems.duration("stuck_after", alerts.stuck_after)
    default(alerts, "down_after", MINUTE)
    problems.duration("down_after", alerts.down_after)


def _complete_offers(offers: OfferConfig, problems: Problems) -> None:
    if not offers.order:
        offers.order.append(OfferConfig.ORDER_RANDOM)
    problems.require(len(set(offers.order)) == len(offers.order), "order", "must not repeat a key")
    offers.reservation_label = offers.reservation_label or "changeover"
    problems.name("reservation_label", offers.reservation_label)
    for field, length in (
        ("hold", 5 * MINUTE),
        ("refuse_for", 5 * SECOND),
        ("maintenance_lead", 6 * MINUTE),
        ("reservation_grace", HOUR),
    ):
        default(offers, field, length)
        problems.duration(field, getattr(offers, field))
    default(offers, "hold_jitter", nanos(offers.hold) // 5)
    problems.duration("hold_jitter", offers.hold_jitter)
    if offers.HasField("destroy_orphans_after"):
        problems.duration("destroy_orphans_after", offers.destroy_orphans_after, least=MILLISECOND)
