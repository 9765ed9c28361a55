"""Defaults and limits of the config's `capacity` section."""

import re

from google.protobuf.message import Message

from changeover.internal.v1.capacity_pb2 import CapacityConfig
from changeover.specs.addresses import is_http_url
from changeover.specs.tasks import default
from changeover.specs.units import HOUR, MILLISECOND, MINUTE, SECOND
from changeover.specs.validation import Problems

LEAST_MAX_PRICE = 0.001  # AWS refuses a lower one.
HIGHEST_PRICE = 10_000

_SHORTEST_INTERVAL = 100 * MILLISECOND


def check_group_name(field: str, name: str, problems: Problems) -> None:
    is_valid = re.fullmatch(r"[^:]{1,255}", name) and name.isprintable()
    problems.require(is_valid, field, "must be a group's name, not its ARN: 1 to 255 characters")


def complete_capacity(config: CapacityConfig, problems: Problems) -> None:
    """Fill in the defaults, in place, and report what is wrong."""
    if config.region or config.groups or config.tags or config.notices.queue_url:
        is_region = re.fullmatch(r"[a-z]+(-[a-z]+)+-[0-9]+", config.region)
        problems.require(is_region, "region", "must name an AWS region, such as us-east-1")
    for field, url in (
        ("endpoint_url", config.endpoint_url),
        ("notices.queue_url", config.notices.queue_url),
    ):
        problems.require(not url or is_http_url(url), field, "must be an http or https URL")
    for index, name in enumerate(config.groups):
        check_group_name(f"groups[{index}]", name, problems)
    problems.require(all(config.tags), "tags", "must not have an empty key")
    config.instance_id_attribute = config.instance_id_attribute or "instance_id"
    _lengths(config, problems, _SHORTEST_INTERVAL, interval=MINUTE, busy_interval=10 * SECOND)
    _lengths(
        config.prices,
        problems.under("prices"),
        _SHORTEST_INTERVAL,
        spot_refresh=15 * MINUTE,
        on_demand_refresh=4 * HOUR,
    )
    _lengths(config.notices, problems.under("notices"), hint_timeout=20 * MINUTE)

    advice, here = config.advice, problems.under("advice")
    _percentages(advice, here, threshold_percentage=80, hysteresis_percentage=10)
    _lengths(advice, here, shortage_after=3 * MINUTE, cool_down=30 * MINUTE)
    if advice.HasField("max_price"):
        here.between("max_price", advice.max_price, LEAST_MAX_PRICE, HIGHEST_PRICE)

    swaps, here = config.swaps, problems.under("swaps")
    default(swaps, "max_parallel", 1)
    here.between("max_parallel", swaps.max_parallel, 1, 1000)
    here.between("fallback_percentage", swaps.fallback_percentage, 0, 100)
    _lengths(swaps, here, min_age=10 * MINUTE, gap=MINUTE)
    _lengths(swaps, here, SECOND, join_timeout=15 * MINUTE, drain_timeout=HOUR)

    monitor, here = config.monitor, problems.under("monitor")
    default(monitor, "enabled", True)
    _percentages(monitor, here, brake_percentage=50)
    _lengths(monitor, here, SECOND, min_age=25 * MINUTE, not_ready_for=15 * MINUTE)


def _lengths(section: Message, problems: Problems, least: int = 0, /, **defaults: int) -> None:
    for field, length in defaults.items():
        default(section, field, length)
        problems.duration(field, getattr(section, field), least)


def _percentages(section: Message, problems: Problems, /, **defaults: int) -> None:
    for field, percentage in defaults.items():
        default(section, field, percentage)
        problems.between(field, getattr(section, field), 0, 100)
