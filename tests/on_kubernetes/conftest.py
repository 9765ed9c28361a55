"""One cluster of three real nodes for every test, with changeover under the shipped RBAC."""

import base64
import json
import shutil
from pathlib import Path

import pytest

from tests.end_to_end.deployment import Deployment, free_port
from tests.on_kubernetes.cluster import EXAMPLES, Kubernetes
from tests.on_kubernetes.shop import Shop
from tests.on_kubernetes.site import Site


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(600))


@pytest.fixture(scope="session")
def kubernetes():
    with Kubernetes(kubelets=3, scheduler_qps=50) as kubernetes:
        yield kubernetes


@pytest.fixture(scope="session")
def token(kubernetes):
    return kubernetes.admit_changeover()


@pytest.fixture(scope="session")
def by_kubeconfig(kubernetes, token):
    """A cluster's entry in changeover's config."""
    settings = {"kubeconfig_file": str(kubernetes.write_kubeconfig("changeover", token))}
    return {"name": "kubernetes", "driver": "kubernetes", "kubernetes": settings}


@pytest.fixture(scope="session")
def as_in_a_pod(kubernetes, token):
    """The variables and files that a pod is given. `run` has made this /run our own."""
    folder = Path("/var/run/secrets/kubernetes.io/serviceaccount")
    folder.mkdir(parents=True)
    shutil.copy(kubernetes.certificate, folder / "ca.crt")
    (folder / "token").write_text(token)
    (folder / "namespace").write_text("changeover")
    return {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(kubernetes.port)}


@pytest.fixture(scope="module")
def webhook(kubernetes):
    """The shipped registration, called by address since there is no kube-proxy; and its config."""
    listen = f"127.0.0.1:{free_port()}"
    shipped = kubernetes.kubectl(
        "create", "--dry-run=client", "-ojson", "-f", EXAMPLES / "webhook.yaml"
    )
    registration = json.loads(shipped)
    [hook] = registration["webhooks"]
    hook["clientConfig"] = {
        "url": f"https://{listen}{hook['clientConfig']['service']['path']}",
        "caBundle": base64.b64encode(kubernetes.certificate.read_bytes()).decode(),
    }
    kubernetes.apply(registration)
    files = {"certificate_file": str(kubernetes.certificate), "key_file": str(kubernetes.key)}
    yield {"listen": listen, **files}
    kubernetes.kubectl("delete", "-f", EXAMPLES / "webhook.yaml")


@pytest.fixture(scope="module")
def installed(kubernetes, as_in_a_pod, webhook, tmp_path_factory):
    # Long enough for the test's own stand-in for kube-proxy, on a machine that is very busy.
    settings = {"webhook": webhook, "endpoints_delay": "2s"}
    settings["storage_class"] = "ours"  # Or a claim that an installed chart left takes our volume.
    config = {"clusters": [{"driver": "kubernetes", "kubernetes": settings}]}
    deployment = Deployment(tmp_path_factory.mktemp("site"), config=config)
    deployment.environment |= as_in_a_pod
    kubernetes.kubectl("apply", "-f", EXAMPLES / "web-service.yaml")
    with deployment:
        site = Site(kubernetes, deployment)
        site.until(site.hosts)
        yield site


@pytest.fixture
def site(installed):
    yield installed
    installed.clear()


@pytest.fixture
def shop(installation):
    """In a module that has an `installation` of the chart."""
    shop = Shop(installation)
    shop.kubernetes.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}})
    shop.label(True)
    yield shop
    shop.clear()
