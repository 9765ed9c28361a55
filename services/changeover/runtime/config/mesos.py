"""Defaults and limits of the config's `mesos` section."""

import re
from urllib.parse import urlsplit

from changeover.internal.v1.mesos_pb2 import MesosConfig
from changeover.specs.addresses import is_http_url
from changeover.specs.tasks import default
from changeover.specs.units import DAY, HOUR, MINUTE
from changeover.specs.validation import Problems

_ROLE_PART = r"(?!-|\.\.?(/|$))[A-Za-z0-9._-]+"


def complete_mesos(config: MesosConfig, problems: Problems) -> None:
    """Fill in the defaults, in place, and report what is wrong."""
    problems.require(config.masters, "masters", "is required, such as [http://master1:5050]")
    for index, master in enumerate(config.masters):
        _check_master(master, problems.under(f"masters[{index}]"))

    config.framework_name = config.framework_name or "changeover"
    config.role = config.role or "changeover"
    config.user = config.user or "nobody"
    for field in ("framework_name", "role", "user", "principal"):
        problems.text(field, getattr(config, field), 255)
    problems.require(
        re.fullmatch(rf"\*|{_ROLE_PART}(/{_ROLE_PART})*", config.role),
        "role",
        "must be a Mesos role, such as web, eng/web or *",
    )
    # When this runs out, Mesos kills every task.
    default(config, "failover_timeout", 365 * DAY)
    problems.duration("failover_timeout", config.failover_timeout, least=MINUTE)
    default(config, "vacate_before", HOUR)
    problems.duration("vacate_before", config.vacate_before)
    default(config, "operator_api", True)

    if config.secret_file:
        problems.require(config.principal, "principal", "is required with a secret_file")
        problems.require(":" not in config.principal, "principal", "must not contain a colon")
    if config.key_file:
        problems.require(config.certificate_file, "certificate_file", "is required with a key_file")
    uses_tls = any(master.lower().startswith("https:") for master in config.masters)
    for field in ("ca_file", "certificate_file"):
        problems.require(uses_tls or not getattr(config, field), field, "needs https masters")


def _check_master(master: str, problems: Problems) -> None:
    if master.startswith("zk:"):
        problems.add("", "must name a master, not ZooKeeper: list each as http://HOST:5050")
    elif problems.require(is_http_url(master), "", "must be an http or https URL"):
        url = urlsplit(master)
        problems.require("@" not in url.netloc, "", "must hold no login; set a secret_file")
        problems.require(not (url.query or url.fragment), "", "must have no query or fragment")
