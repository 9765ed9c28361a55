"""`changeover guard check`, and the judgement that it shares with the live guard."""

import json

import pytest
from ruamel.yaml import YAML

from changeover.cli.main import run
from tests.guard.manifests import budget, claim, deployment, stateful_set

SOUND = {
    "containers": [{"readinessProbe": {}, "lifecycle": {"preStop": {"sleep": {"seconds": 5}}}}]
}
USES_DATA = {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]}


def web(replicas=3, sla=None, strategy="RollingUpdate", **pod):
    return deployment("web", replicas, sla=sla, pod=SOUND | pod, strategy={"type": strategy})


def apart(key, app="web"):
    term = {"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}}
    return {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


@pytest.fixture
def check(tmp_path, capsys):
    def check(*documents, text=None, status=0, flags=("--json",)):
        if text is None:
            YAML(typ="safe").dump_all(documents, tmp_path / "all.yaml")
        else:
            (tmp_path / "all.yaml").write_text(text)
        assert run(["guard", "check", str(tmp_path), *flags]) == status
        said = capsys.readouterr()
        return said.err if status else json.loads(said.out) if flags else said.out

    return check


@pytest.mark.parametrize(
    ("manifests", "method", "floor", "found"),
    [
        ([web()], "replace_first", 3, []),
        ([web(0), budget(minAvailable=1)], "replace_first", 0, []),
        ([web(1)], "replace_first", 1, ["one replica"]),
        ([web(1), budget(minAvailable=1)], "replace_first", 1, ["one replica", "autoscalers"]),
        ([web(), budget(minAvailable=4)], "replace_first", 3, ["allows nothing", "never end"]),
        ([web(), budget(maxUnavailable="34%")], "replace_first", 1, []),
        ([web(), budget(minAvailable="34%")], "replace_first", 2, []),
        ([web(), budget(namespace="other", minAvailable=1)], "replace_first", 3, []),
        (
            [web(), budget(minAvailable=1), budget("b", ["web"], minAvailable=2)],
            "replace_first",
            2,
            ["under several"],
        ),
        ([web(sla="{count: 1}"), budget(minAvailable=2)], "replace_first", 2, []),
        ([web(sla="{count: 9}")], "replace_first", 3, []),
        ([web(sla="{min_uptime: 1m}")], "replace_first", 3, []),
        ([web(sla="{percentage: 200}")], "replace_first", 3, ["must be between 0 and 100"]),
        ([web(sla="{count: ")], "replace_first", 3, ["is not valid YAML"]),
        ([web(sla="")], "replace_first", 3, ["expected one mapping"]),
        ([web(strategy="Recreate")], "gate_only", 2, ["Recreate"]),
        ([web(**USES_DATA), claim("data", "ReadWriteOnce")], "gate_only", 2, ["single-writer"]),
        ([web(**USES_DATA), claim("data", "ReadWriteMany")], "replace_first", 3, []),
        ([web(**USES_DATA)], "gate_only", 2, ["was not found"]),
        ([web(affinity=apart("kubernetes.io/hostname"))], "replace_first", 3, ["anti-affinity"]),
        ([web(affinity=apart("zone"))], "gate_only", 2, ["anti-affinity"]),
        ([web(affinity=apart("zone", app="db"))], "replace_first", 3, []),
        ([web(nodeName="n1")], "gate_only", 2, ["pinned"]),
        ([web(volumes=[{"name": "cache", "emptyDir": {}}])], "replace_first", 3, ["emptyDir"]),
        ([web(containers=[{}])], "replace_first", 3, ["no readiness probe", "no preStop sleep"]),
        ([stateful_set(replicas=1, pod=SOUND)], "gate_only", 0, ["guarded or not"]),
        ([stateful_set(pod=SOUND, sla="{percentage: 90}")], "gate_only", 3, ["whole size"]),
    ],
)
def test_each_workload_gets_its_method_floor_and_findings(check, manifests, method, floor, found):
    [checked] = check(*manifests)
    assert (checked["method"], checked["floor"]) == (method, floor)
    assert len(checked["findings"]) == len(found)
    assert all(part in finding for part, finding in zip(found, checked["findings"], strict=True))


def test_lists_are_opened_and_other_kinds_skipped(check):
    typed = {k: v for k, v in deployment("b").items() if k not in ("apiVersion", "kind")}
    checked = check(
        {"apiVersion": "v1", "kind": "List", "items": [deployment("a"), {"kind": "Service"}]},
        {"apiVersion": "apps/v1", "kind": "DeploymentList", "items": [typed]},
        stateful_set("theirs") | {"apiVersion": "apps.kruise.io/v1beta1"},
        [{"op": "add", "path": "/spec"}],
        "just text",
        stateful_set("c"),
    )
    assert [(each["name"], each["kind"], each["app"]) for each in checked] == [
        ("a", "Deployment", "shop.a"),
        ("b", "Deployment", "shop.b"),
        ("c", "StatefulSet", "shop.c"),
    ]


def test_a_size_that_is_left_to_an_autoscaler_is_its_minimum(check):
    spec = {"scaleTargetRef": {"kind": "Deployment", "name": "web"}, "minReplicas": 4}
    metadata = {"name": "any", "namespace": "shop"}
    kind = {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler"}
    [checked] = check(web(None), {**kind, "metadata": metadata, "spec": spec})
    assert checked["replicas"] == 4


def test_a_mistake_is_named_with_its_file_line_and_field(check):
    text = "kind: Service\n---\napiVersion: apps/v1\nkind: Deployment\nmetadata: {name: a}\n"
    said = check(text=text + "spec: {replicas: many}\n", status=2)
    assert "all.yaml:3: this Deployment is not valid" in said
    assert "spec.replicas" in said
    for head in ("kind: Deployment", "{apiVersion: apps/v1, kind: deployment}"):
        assert "did you mean apps/v1 Deployment?" in check(text=head, status=2)
    assert "all.yaml:2: is not valid YAML" in check(text="a: [\n", status=2)


def test_people_get_sentences_with_no_control_characters(check):
    said = check(deployment("a\x1b[2J", pod=SOUND), stateful_set(pod=SOUND), flags=())
    assert "Deployment shop/a\\x1b[2J: replaced first\n  floor 1 of 1, from its size\n" in said
    assert said.endswith("2 workloads: 1 replaced first, 1 gate only\n")


def test_with_no_manifest_and_no_kubeconfig_it_says_what_to_give(tmp_path, capsys):
    assert run(["guard", "check", "--kubeconfig", str(tmp_path / "none")]) == 2
    assert "there is no kubeconfig at" in capsys.readouterr().err
