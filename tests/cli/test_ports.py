"""The ports that `up --port 0` picks."""

from changeover.cli import supervisor
from changeover.internal.v1.config_pb2 import Config
from changeover.runtime.config.loading import service_config
from changeover.runtime.wire import SERVICES


def test_deployments_that_start_together_get_different_ports(monkeypatch):
    monkeypatch.setattr(supervisor, "_SPARE_PORTS", supervisor._SPARE_PORTS[:60])
    addresses = []
    for _ in range(30):  # None of them is listening yet.
        supervisor.assign_ports(config := Config(), 0)
        for name in SERVICES:
            service = service_config(config, name)
            addresses += [service.address, service.metrics]
    assert len(set(addresses)) == len(addresses)
