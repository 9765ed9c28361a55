"""The chart with two replicas on a real PostgreSQL, each container's command run as a process."""

import contextlib
import subprocess
import tempfile

import pytest

from changeover.client import Client, Tls
from changeover.runtime.wire import SERVICES
from tests.end_to_end.deployment import BIN, Deployment, free_port
from tests.on_kubernetes import chart
from tests.on_kubernetes.shop import names
from tests.on_postgres.conftest import Server


class Replicas(chart.Installation):
    """Each replica is at its own Service's address, which a hosts file gives as its pod's too."""

    def __init__(self, kubernetes, folder, url):
        self.kubernetes, self.processes, self._cleanup = kubernetes, {}, contextlib.ExitStack()
        Deployment.__init__(self, folder)
        self.install(guardOnly=True, replicas=2, postgresql={"url": url})
        self._addresses = {
            number: chart.installed(kubernetes, "services", f"guard-{number}")["spec"]["clusterIP"]
            for number in (1, 2)
        }

    def __enter__(self):
        hosts = [
            f"{at} guard-{n}.guard-peers.guard-system.svc\n" for n, at in self._addresses.items()
        ]
        (self.folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *hosts]))
        # In the mount namespace that `run` made.
        subprocess.run(["mount", "--bind", self.folder / "hosts", "/etc/hosts"], check=True)
        self._cleanup.callback(subprocess.run, ["umount", "/etc/hosts"])
        for number, address in self._addresses.items():
            chart.set_address("add", address)
            self._cleanup.callback(chart.set_address, "delete", address)
            config = self._start_pod(number, address)
        addresses = {
            name: ",".join(each["address"] for each in config["services"][name]["replicas"])
            for name in SERVICES
        }
        token, tls = (self.folder / "admin.token").read_text(), Tls(str(self.folder / "ca.crt"))
        self.client = self._cleanup.enter_context(Client(addresses, token, tls=tls, retry_for=60))
        return self

    def __exit__(self, *_):
        self._cleanup.close()
        chart.helm(self.kubernetes, "uninstall", chart.RELEASE)

    def _start_pod(self, number, address):
        config, _ = chart.as_its_pod_has_it(self.kubernetes, self.folder, address)
        for service in config["services"].values():  # Real pods would not share one loopback.
            service["replicas"][number - 1]["metrics"] = f"127.0.0.1:{free_port()}"
        environment = self.environment | {
            "CHANGEOVER_CONFIG": self.write(f"config-{number}.json", config),
            "CHANGEOVER_HOME": str(self.folder / f"home-{number}"),
        }
        pod = chart.installed(self.kubernetes, "statefulsets")["spec"]["template"]["spec"]
        for container in pod["containers"]:
            arguments = [each.replace("$(REPLICA)", str(number)) for each in container["args"]]
            with (self.folder / f"{container['name']}-{number}.log").open("w") as log:
                process = subprocess.Popen(
                    [BIN / "changeover", *arguments], env=environment, stderr=log
                )
            self.processes[container["name"], number] = process
            self._cleanup.callback(process.wait)
            self._cleanup.callback(process.kill)
        return config

    def leader(self, service):
        """Its number, once it has a standby."""
        health = list(self.client.replicas(service).values())
        return sorted(health) == ["not serving", "serving"] and health.index("serving") + 1


@pytest.fixture(scope="module")
def installation(kubernetes, tmp_path_factory):
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder)
        try:
            with Replicas(
                kubernetes, tmp_path_factory.mktemp("replicas"), server.new_database()
            ) as replicas:
                yield replicas
        finally:
            server.crash()


def test_guard_finishes_a_move_on_another_replica_when_the_leaders_pod_dies(shop):
    replicas = shop.installation
    shop.until(lambda: all(map(replicas.leader, SERVICES)))
    pod = shop.begin_a_move()
    with shop.history("web") as history:
        leader = shop.until(lambda: replicas.leader("cluster"))
        for name in SERVICES:
            replicas.processes[name, leader].kill()
        shop.let_in("web", 2)
        shop.wait_until_settled(web=1)
    assert min(history.serving) == 1
    assert names(shop.pods()) != names([pod])
    shop.ask_to_evict(shop.pods()[0])  # The other replica's webhook answers now.
