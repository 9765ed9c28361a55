"""The Helm chart: what its account may do, what it renders, upgrading it and uninstalling it."""

import json
import os
import signal

import pytest

from changeover.runtime.config.loading import read_config
from changeover.runtime.wire import SERVICES
from tests.guard.manifests import NAMESPACE, deployment
from tests.on_kubernetes.chart import CHART, RELEASE, Installation, helm, installed
from tests.on_kubernetes.cluster import RefusedError
from tests.on_kubernetes.shop import PODS, names, sleeper


@pytest.fixture(scope="module")
def installation(kubernetes, tmp_path_factory):
    with Installation(kubernetes, tmp_path_factory.mktemp("chart"), guardOnly=True) as installation:
        yield installation


def test_guards_account_can_change_no_workload_and_no_pods_spec(shop):
    shop.apply(deployment(pod=sleeper()))
    shop.wait_until_available(web=1)
    [pod] = names(shop.pods())

    def refusal(method, path, body=None):
        try:
            shop.kubernetes.call(
                method, f"{path}?dryRun=All", body, token=shop.installation.account
            )
        except RefusedError as error:
            return str(error)
        return ""

    image = {"spec": {"containers": [{"name": "main", "image": "other"}]}}
    shop.until(lambda: "may not change a pod's spec" in refusal("PATCH", f"{PODS}/{pod}", image))
    web = f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments/web"
    assert "forbidden" in refusal("PATCH", web, {"spec": {"replicas": 2}})
    assert not refusal("DELETE", f"{PODS}/{pod}")
    shop.label(False)
    shop.until(lambda: "only in guarded namespaces" in refusal("DELETE", f"{PODS}/{pod}"))


@pytest.mark.parametrize(
    "values",
    [
        "guardOnly=true,drains=false,guard.namespaces={shop},persistence.enabled=false",
        "replicas=3,postgresql.url=postgresql://changeover@db/changeover,postgresql.passwordSecret=db",
    ],
    ids=["least", "replicas"],
)
def test_guard_chart_renders_what_kubernetes_and_changeover_accept(shop, values, tmp_path):
    kubernetes = shop.kubernetes
    rendered = helm(
        kubernetes, "template", "other", CHART, "--set", values, "--set=appsNamespace=shop"
    )
    dry_run = (
        "apply",
        "--server-side",
        "--force-conflicts",
        "--dry-run=server",
        "-ojson",
        "-f",
        "-",
    )
    made = json.loads(kubernetes.kubectl(*dry_run, stdin=rendered))["items"]
    [config] = [each["data"]["config.yaml"] for each in made if each["kind"] == "ConfigMap"]
    (tmp_path / "config.yaml").write_text(config)
    assert read_config(tmp_path / "config.yaml").clusters[0].kubernetes.HasField("guard")
    has_apps = any(each["kind"] == "Role" for each in made)
    assert has_apps == ("guardOnly" not in values)


def wait_for_the_garbage_collector(installation):
    """It takes up to half a minute to learn of a new kind, and only then frees held pods."""
    owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": "none", "uid": "none"}
    orphan = {
        "apiVersion": "guard.changeover.dev/v1",
        "kind": "Hold",
        "metadata": {"name": "orphan", "namespace": NAMESPACE, "ownerReferences": [owner]},
        "spec": {"replicas": 0, "pod": "none"},
    }
    installation.kubernetes.kubectl("create", "-f", "-", stdin=json.dumps(orphan))
    installation.kubernetes.until(lambda: "orphan" not in names(installation.holds()))


def test_guard_keeps_its_certificate_in_an_upgrade_and_frees_its_pod_when_uninstalled(shop):
    installation = shop.installation
    before = installed(shop.kubernetes, "secrets")["data"]
    helm(shop.kubernetes, "upgrade", RELEASE, CHART, "--values", installation.values)
    assert installed(shop.kubernetes, "secrets")["data"] == before

    pod = shop.begin_a_move()
    for name in ("up", *SERVICES):  # Its pod may be the first thing to go, so it cannot help.
        os.kill(installation.home.running(name).pid, signal.SIGSTOP)
    try:
        wait_for_the_garbage_collector(installation)
        helm(shop.kubernetes, "uninstall", RELEASE)
        shop.wait_until_settled(web=1)
    finally:
        for name in ("up", *SERVICES):
            os.kill(installation.home.running(name).pid, signal.SIGCONT)
    assert names(shop.pods()) == names([pod])
