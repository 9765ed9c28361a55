import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from changeover.appfiles.loading import load
from changeover.appfiles.native import document_of, read_entry
from changeover.yamlfiles.documents import FileError, parse_documents
from tests.end_to_end.deployment import ROOT

CLEAN = "name: web\ncommand: |\n  echo é\n  serve\nresources: {memory: 512MiB}\n"
BASE = "name: web\ncommand: serve\n"


def read(data):
    data = data.encode() if isinstance(data, str) else data
    return [read_entry(document).message for document in parse_documents(data, "app.yaml")]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("MiB", "M"),
        CLEAN.replace("512MiB", "0.5 Gi"),
        f"---\n# A comment.\n---\n{CLEAN}sla:\nenv: ~\ninstances: null\n...\n",
        CLEAN.replace(
            "name: web", "x-base: &base {name: web, lost_after: 9}\n<<: *base\nlost_after: 5m"
        ),
        json.dumps(
            {"name": "web", "command": "echo é\nserve\n", "resources": {"memory": "512mb"}},
            indent="\t",
        ),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(saved):
    assert read(saved) == read(CLEAN)


def test_env_values_stay_as_typed():
    [spec] = read(BASE + 'env: {A: 1.10, B: 010, C: no, D: 2026-01-01, E: "", F: "\\ud83d\\ude00"}')
    assert dict(spec.task.env) == {
        "A": "1.10",
        "B": "010",
        "C": "no",
        "D": "2026-01-01",
        "E": "",
        "F": "😀",
    }


@pytest.mark.parametrize("file", ["web.yaml", "stateful.yaml"])
def test_what_render_prints_reads_back_as_the_same_app(file):
    for entry in load([str(ROOT / "examples" / file)]).entries:
        assert read(json.dumps(document_of(entry.message))) == [entry.message]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("instnces: 2", ":3: instnces: unknown key; did you mean 'instances'?"),
        ("helth_check: {tcp: true}", ":3: helth_check: unknown key; did you mean 'health_check'?"),
        ("resources:\n  cpu: 1", ":4: resources.cpu: unknown key; did you mean 'cpus'?"),
        ("resources:\n  memory: 512", ":4: resources.memory: expected a size with a unit"),
        ("resources:\n  cpus: 0.0001", ":4: resources.cpus: must be a multiple of 0.001"),
        ("instances: two", ":3: instances: expected a whole number, not 'two'"),
        ("instances: -1", ":3: instances: must be between 0 and 100000"),
        ("instances: 99999999999", ":3: instances: is too large"),
        ("name: other", ":3: 'name' is already set on line 1"),
        ("bounce:\n  method: crosover", ":4: bounce.method: 'crosover' is not one of"),
        ("bounce:\n  margin_factor: 0", ":4: bounce.margin_factor: must be above 0"),
        (
            "bounce: {method: upthendown, max_surge: 0}",
            ":3: bounce.method: upthendown starts all 1",
        ),
        (
            "sla:\n  count: 2\ninstances: 1",
            ":4: sla.count: a floor of 2 can never hold with 1 instances",
        ),
        ("sla: {coordinator: 'file:///etc'}", ":3: sla.coordinator.url: must be an http"),
        ("kill_grace: soon", ":3: kill_grace: expected a duration"),
        (
            "health_check: {http: /, tcp: true}",
            ":3: health_check.tcp: cannot be set together with http",
        ),
        ("health_check: {http: '@evil/'}", ":3: health_check.http: must be a path"),
        ("health_check: {tcp: true}\nresources: {ports: 0}", ":3: health_check.port_index"),
        (
            "constraints:\n- [a, UNIQUE]\n- [a, LIKE, '(']",
            ":5: constraints[1].value: is not an RE2",
        ),
        ("constraints: [hostname, UNIQUE]", ":3: constraints[0]: expected [attribute, OPERATOR]"),
        ("volumes:\n- {path: ../x, size: 1G}", ":4: volumes[0].path: must be a relative path"),
        ("env:\n  A: [1]", ":4: env[A]: expected a single value"),
        ("env: {A: !secret b}", ":3: YAML tags are not supported"),
        ("env: {A: 'open", "is not valid YAML"),
        ("x-loop: &a [*a]", "is nested deeper than 50 levels"),
    ],
)
def test_a_mistake_is_named_with_its_line(more, message):
    with pytest.raises(FileError, match=re.escape(message)):
        read(BASE + more)


def test_aliases_cannot_blow_a_small_file_up():
    lines = [f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}' if n else 'x'] * 10)}]" for n in range(9)]
    with pytest.raises(FileError, match="expands to more than"):
        read(BASE + "\n".join(lines))


def test_every_file_is_checked_and_an_app_cannot_be_defined_twice(tmp_path):
    for name, text in {"a.yaml": BASE, "b.yml": BASE, "c.json": "{}", "notes.txt": "?"}.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(FileError) as raised:
        load([str(tmp_path), str(tmp_path / "missing")])
    assert str(raised.value).replace(f"{tmp_path}/", "").splitlines() == [
        "c.json:1: name: is required",
        "c.json:1: command: is required without an image",
        "missing: no such file or directory",
        "b.yml:1: web is already defined at a.yaml:1",
    ]


KEYS = st.sampled_from(
    [
        "instances",
        "env",
        "resources",
        "gpus",
        "scalars",
        "ports",
        "bounce",
        "max_surge",
        "sla",
        "coordinator",
        "count",
        "percentage",
        "constraints",
        "volumes",
        "health_check",
        "http",
        "kill_grace",
        "budget",
        "apps",
        "task",
    ]
)
VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(
    st.dictionaries(KEYS, VALUES, max_size=3).map(
        lambda d: json.dumps({"name": "a", "command": "b", **d})
    )
    | st.binary()
)
def test_any_file_is_read_or_refused_with_its_name(data):
    try:
        outcome = {message.name for message in read(data)} <= {"a"}
    except FileError as error:
        outcome = str(error).startswith("app.yaml")
    assert outcome


def test_an_omitted_size_is_left_to_the_server_whatever_the_floor():
    [spec] = read(BASE + "sla: {count: 3}")
    assert not spec.HasField("instances")
    assert read(BASE + "instances: 0")[0].HasField("instances")


@pytest.mark.parametrize(
    ("more", "warnings"),
    [
        ("env:\n  PORT: 22800", [":4: env.PORT: is ignored: changeover sets it; see resources."]),
        ("env: {CHANGEOVER_HOST: a}", [":3: env.CHANGEOVER_HOST: is ignored"]),
        ("env: {PORT_ADMIN: 1, PORT1: 2}\nresources: {port_names: [admin]}", ["env.PORT_ADMIN"]),
        ("env: {PORT: 22800}\nresources: {fixed_ports: [22800]}", []),
        ("env: {PORT: 22800}\nresources: {ports: 0}", []),
        (f"resources: {{ports: 64, fixed_ports: {[0] * 64}}}", [":3: resources: 128 ports in all"]),
    ],
)
def test_a_setting_that_does_not_do_what_it_seems_to_is_named(more, warnings):
    entry = read_entry(*parse_documents((BASE + more).encode(), "app.yaml"))
    assert all(part in said for part, said in zip(warnings, entry.warnings, strict=True))


def test_two_counts_of_gpus_are_refused():
    with pytest.raises(FileError, match=r"`gpus` and `scalars\.gpus` disagree"):
        read(BASE + "resources: {gpus: 1, scalars: {gpus: 2}}")
