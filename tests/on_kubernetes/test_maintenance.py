"""A maintenance run over real nodes, which our own app shares with other people's workloads."""

import contextlib
import shlex

import pytest

from tests.guard.manifests import deployment, stateful_set
from tests.on_kubernetes.chart import Installation
from tests.on_kubernetes.kubelets import IMAGE
from tests.on_kubernetes.shop import server, service, sleeper
from tests.on_kubernetes.site import example
from tests.on_kubernetes.witnesses import History, traffic

APPS = "patched-apps"


@pytest.fixture(scope="module")
def installation(kubernetes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("maintenance")
    with Installation(kubernetes, folder, appsNamespace=APPS) as installation:
        yield installation


def own_app(installation, greeting):
    # The delay is long enough for the test's own stand-in for kube-proxy, on a very busy machine.
    changes = {"image": IMAGE, "instances": 2, "drain": {"delay": "2s"}}
    app = example("web.yaml") | changes | {"env": {"GREETING": greeting}}
    return installation.write("web.json", app)


def noting_what_runs(kubernetes):
    """A command that asks the API server for its node's pods, at its start and at its end."""
    kubectl = [kubernetes.tools / "conda/bin/kubectl", f"--kubeconfig={kubernetes.kubeconfig}"]
    live = "status.phase!=Succeeded,status.phase!=Failed,spec.nodeName=$CHANGEOVER_HOST"
    look = f'{shlex.join(map(str, kubectl))} get pods -A -oname --field-selector "{live}"'
    return f'{{ echo "$CHANGEOVER_HOST" && {look} && sleep 1 && {look}; }} >> patched'


def test_every_node_is_patched_during_a_deploy_with_no_gap_for_any_workload(shop):
    kubernetes, installation = shop.kubernetes, shop.installation
    unguarded = deployment("batch", pod=sleeper())
    unguarded["metadata"]["annotations"] = {"changeover/guard": "disabled"}
    db = stateful_set(sla="{count: 2}", pod=sleeper(), podManagementPolicy="Parallel")
    shop.apply(deployment("cart", pod=server(pre_stop=3)), service("cart"), db, unguarded)
    kubernetes.apply(example("web-service.yaml") | {"metadata": {"name": "web", "namespace": APPS}})
    shop.run("apply", own_app(installation, "one"), "--wait", "--timeout", "5m")
    shop.wait_until_available(cart=1, db=3)

    with contextlib.ExitStack() as watching:
        own = watching.enter_context(History(kubernetes, "web", APPS))
        cart, db = (watching.enter_context(shop.history(name)) for name in ("cart", "db"))
        shop.until(lambda: len(own.published) == 2 and cart.published)
        answers = [watching.enter_context(traffic(history)) for history in (own, cart)]
        shop.run("maintain", "--all", "--name", "patch")
        shop.run("apply", own_app(installation, "two"))
        command = noting_what_runs(kubernetes)
        shop.run("maintenance", "resume", "patch", "--run", command, "--timeout", "8m")
        shop.run("wait", "web", "--timeout", "1m")
        shop.wait_until_settled(cart=1, db=3, batch=1)

    assert sorted((installation.folder / "patched").read_text().split()) == list(kubernetes.nodes)
    assert [min(history.serving) for history in (own, cart, db)] == [2, 1, 2]
    assert [set(each) for each in answers] == [{"one", "two"}, {"hello"}]
    shop.until(lambda: "SchedulingDisabled" not in shop.kubectl("get", "nodes"))
    shop.run("delete", "web", "--wait")
