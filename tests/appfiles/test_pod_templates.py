import json

import pytest

from changeover import api
from changeover.appfiles.native import document_of, read_entry
from changeover.specs.pods import plain
from changeover.specs.tasks import complete_task_spec
from changeover.specs.validation import Problems
from changeover.yamlfiles.documents import FileError, parse_documents


def read(text):
    [document] = parse_documents(text.encode(), "app.yaml")
    return read_entry(document).message


def test_each_value_gets_the_type_that_kubernetes_wants_and_is_written_back():
    app = read("""
name: web
image: web
pod_template:
  metadata: {labels: {release: 1.10, canary: true}}
  spec:
    automountServiceAccountToken: false
    securityContext: {runAsUser: 1000, supplementalGroups: [5]}
    containers:
      - name: proxy
        env: [{name: LEVEL, value: 3}]
        resources: {requests: {cpu: 0.05}}
        readinessProbe: {tcpSocket: {port: 90}}
        livenessProbe: {tcpSocket: {port: admin}}
""")
    proxy = {
        "env": [{"name": "LEVEL", "value": "3"}],
        "livenessProbe": {"tcpSocket": {"port": "admin"}},
        "name": "proxy",
        "readinessProbe": {"tcpSocket": {"port": 90}},
        "resources": {"requests": {"cpu": "0.05"}},
    }
    expected = {
        "metadata": {"labels": {"canary": "true", "release": "1.10"}},
        "spec": {
            "automountServiceAccountToken": False,
            "containers": [proxy],
            "securityContext": {"runAsUser": 1000, "supplementalGroups": [5]},
        },
    }
    assert json.dumps(plain(app.task.pod_template)) == json.dumps(expected)
    assert read(json.dumps(document_of(app))) == app


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("spec: {tolerashuns: []}", "tolerashuns: unknown key; did you mean"),
        ("spec: {tolerations: all}", "expected a list"),
        ("spec: {priority: high}", "expected a whole number"),
        ("spec: {hostPID: [a]}", "expected true or false"),
        ("spec: {nodeSelector: {a: b}}", "use `constraints`"),
        ("spec: {containers: [{name: main, livenessProbe: {}}]}", "without asking the SLA gate"),
        ("spec: {containers: [{image: a}]}", "name: is required"),
        ("spec: {containers: [{name: a, resources: {requests: {cpu: 1}}}]}", "more cpus than"),
        ("spec: {containers: [{name: a, resources: {limits: {cpu: lots}}}]}", "not a quantity"),
        ("metadata: {name: mine}", "metadata.name: cannot be set"),
        ("metadata: {labels: {changeover/app: a}}", "is for changeover to set"),
    ],
)
def test_a_mistake_is_reported_with_its_line(line, complaint):
    with pytest.raises(FileError, match=r"^app\.yaml:4: pod_template") as raised:
        read(f"name: web\nimage: web\npod_template:\n  {line}\n")
    assert complaint in str(raised.value)


@pytest.mark.parametrize(
    "template",
    [
        {"spec": 1},
        {"spec": {"tolerations": [None]}},
        {"spec": {"containers": [{"name": "a", "resources": []}]}},
        {"metadata": {"labels": "a"}},
        {"kind": "Pod"},
        {"spec": {"priority": float("nan")}},
    ],
)
def test_the_api_refuses_a_template_of_the_wrong_shape(template):
    problems = Problems()
    complete_task_spec(api.TaskSpec(image="web", pod_template=template), problems)
    assert [found.field.partition(".")[0] for found in problems.found] == ["pod_template"]
