"""The Helm chart, installed for real, with changeover running beside the cluster as its pod would.

No image can be pulled here. So the services run as processes, with the chart's own config,
certificate and service account, and answer at the address of its webhook's Service.
"""

import base64
import subprocess

from ruamel.yaml import YAML

from tests.end_to_end.deployment import ROOT, Deployment
from tests.on_kubernetes.cluster import RefusedError

CHART = ROOT / "charts/changeover"
RELEASE, NAMESPACE = "guard", "guard-system"
ALL_HOLDS = "/apis/guard.changeover.dev/v1/holds"


def helm(kubernetes, *arguments, status=0):
    program = kubernetes.tools / "conda/bin/helm"
    command = [program, f"--kubeconfig={kubernetes.kubeconfig}", f"--namespace={NAMESPACE}"]
    home = {"HOME": str(kubernetes.folder)}
    done = subprocess.run([*command, *arguments], capture_output=True, text=True, env=home)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def installed(kubernetes, plural, name=RELEASE):
    group = "/apis/apps/v1" if plural == "statefulsets" else "/api/v1"
    return kubernetes.get(f"{group}/namespaces/{NAMESPACE}/{plural}/{name}")


def set_address(verb, address):
    """In the network namespace that `run` made."""
    subprocess.run(["ip", "address", verb, f"{address}/32", "dev", "lo"], check=True)


def as_its_pod_has_it(kubernetes, folder, address):
    """Writes its Secret into the folder. Returns its config, and its account's token."""
    for name, data in installed(kubernetes, "secrets")["data"].items():
        (folder / name).write_bytes(base64.b64decode(data))
    text = installed(kubernetes, "configmaps")["data"]["config.yaml"]
    text = text.replace("/etc/changeover-credentials", str(folder)).replace("0.0.0.0", address)
    config = YAML(typ="safe").load(text)
    token = kubernetes.kubectl("-n", NAMESPACE, "create", "token", RELEASE).strip()
    settings = config["clusters"][0]["kubernetes"]
    settings["kubeconfig_file"] = str(kubernetes.write_kubeconfig(RELEASE, token))
    settings["webhook"]["listen"] = f"{address}:443"  # There is no kube-proxy to change the port.
    return config, token


class Installation(Deployment):
    def __init__(self, kubernetes, folder, **values):
        self.kubernetes = kubernetes
        self.install(**values)
        self.address = installed(kubernetes, "services")["spec"]["clusterIP"]
        config, self.account = as_its_pod_has_it(kubernetes, folder, self.address)
        super().__init__(folder, config=config)

    def __enter__(self):
        set_address("add", self.address)
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        set_address("delete", self.address)
        helm(self.kubernetes, "uninstall", RELEASE, "--ignore-not-found")

    def install(self, **values):
        self.values = self.kubernetes.write("values.json", values)
        flags = ("--create-namespace", "--values", self.values)
        helm(self.kubernetes, "install", RELEASE, CHART, *flags)

    def holds(self):
        try:
            return self.kubernetes.get(ALL_HOLDS)["items"]
        except RefusedError as error:
            if error.code != 404:
                raise
            return []
