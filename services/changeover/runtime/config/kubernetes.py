"""Defaults and limits of the config's `kubernetes` section."""

import re

from changeover.internal.v1.kubernetes_pb2 import EvictionWebhookConfig, KubernetesConfig
from changeover.specs.addresses import split_address
from changeover.specs.tasks import default
from changeover.specs.units import MINUTE, SECOND
from changeover.specs.validation import Problems


def complete_kubernetes(config: KubernetesConfig, problems: Problems) -> None:
    """Fill in the defaults, in place, and report what is wrong."""
    config.namespace = config.namespace or "changeover-apps"
    problems.require(
        re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", config.namespace),
        "namespace",
        "must be at most 63 lower-case letters, digits and hyphens",
    )
    problems.text("default_image", config.default_image, 1024)
    default(config, "concurrent_requests", 32)
    problems.between("concurrent_requests", config.concurrent_requests, 1, 1000)
    default(config, "endpoints_delay", SECOND)
    default(config, "endpoints_timeout", MINUTE)
    default(config, "eviction_patience", 5 * MINUTE)
    problems.duration("endpoints_delay", config.endpoints_delay)
    problems.duration("endpoints_timeout", config.endpoints_timeout)
    problems.duration("eviction_patience", config.eviction_patience, least=SECOND)
    default(config, "placeholders", True)
    problems.require(
        config.placeholders or not config.autoscaled, "autoscaled", "needs `placeholders`"
    )
    if config.HasField("webhook"):
        _complete_webhook(config.webhook, problems.under("webhook"))
    if config.HasField("guard"):
        problems.require(
            config.HasField("webhook"), "guard", "needs `webhook`, to hear of evictions"
        )
        default(config.guard, "surge_patience", 5 * MINUTE)
        problems.duration("guard.surge_patience", config.guard.surge_patience, least=SECOND)


def _complete_webhook(webhook: EvictionWebhookConfig, problems: Problems) -> None:
    webhook.listen = webhook.listen or "127.0.0.1:7443"
    try:
        split_address(webhook.listen)
    except ValueError as error:
        problems.add("listen", str(error))
    for field in ("certificate_file", "key_file"):
        problems.require(getattr(webhook, field), field, "is required: Kubernetes calls over TLS")
