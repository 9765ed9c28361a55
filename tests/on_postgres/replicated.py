"""Two replicas of every service, each a `changeover serve` that no one restarts."""

import signal
import subprocess

from changeover.client import Client
from changeover.runtime.config.home import read_token
from changeover.runtime.wire import SERVICES
from tests.end_to_end.deployment import BIN, Deployment, free_port, until


class Replicated(Deployment):
    def __init__(self, folder, url, **settings):
        super().__init__(folder)
        self._replicas = {
            name: [
                {"address": f"127.0.0.1:{free_port()}", "metrics": f"127.0.0.1:{free_port()}"}
                for _ in range(2)
            ]
            for name in SERVICES
        }
        services = {name: {"replicas": replicas} for name, replicas in self._replicas.items()}
        config = {"store": url, "services": services, "alerts": {"sensu": "off"}, **settings}
        self.config = self.write("config.json", config)
        self.addresses = {
            name: ",".join(replica["address"] for replica in replicas)
            for name, replicas in self._replicas.items()
        }
        self.processes = {}  # By address.

    def __exit__(self, *_):
        self.client.close()
        for process in self.processes.values():
            process.send_signal(signal.SIGCONT)
        self.run("down")
        for process in self.processes.values():
            process.wait()
        assert "Traceback" not in self.logs()

    def start(self):
        self.revive()
        self.token = read_token(self.home.token_file)
        self.client = Client(self.addresses, self.token, retry_for=60)

    def revive(self):
        """Start each replica that is not running, and wait for a leader and a standby."""
        for name, replicas in self._replicas.items():
            for number, replica in enumerate(replicas, 1):
                running = self.processes.get(replica["address"])
                if running is None or running.poll() is not None:
                    command = ["serve", name, f"--replica={number}", f"--config={self.config}"]
                    with (self.folder / f"{name}.{number}.log").open("a") as log:
                        self.processes[replica["address"]] = subprocess.Popen(
                            [BIN / "changeover", *command], env=self.environment, stderr=log
                        )
        for name in SERVICES:
            self.leader_and_standby(name)

    def leader_and_standby(self, service):
        with Client(self.addresses, "") as client:

            def found():
                by_health = {health: at for at, health in client.replicas(service).items()}
                return set(by_health) == {"serving", "not serving"} and by_health

            settled = until(found)
        return settled["serving"], settled["not serving"]

    def signal_leaders(self, services, number):
        """Returns their addresses."""
        leaders = [self.leader_and_standby(service)[0] for service in services]
        for address in leaders:
            self.processes[address].send_signal(number)
        for address in leaders if number != signal.SIGSTOP else ():
            self.processes[address].wait()
        return leaders

    def only(self, address):
        """A client that has been told of this one replica, and does not retry."""
        return Client(dict.fromkeys(SERVICES, address), self.token, retry_for=0)

    def logs(self):
        return "".join(file.read_text() for file in self.folder.glob("*.log"))
