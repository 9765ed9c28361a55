"""A file's format is judged by what it holds, whatever it is called."""

import json

import pytest

from changeover.appfiles.loading import load
from changeover.cli import main
from changeover.yamlfiles.documents import FileError

NATIVE = "name: web\ncommand: serve\n"
MARATHON = '{"app": {"id": "/web", "cmd": "serve"}}'
MANIFEST = "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: web}\nspec: {replicas: 2}\n"
NAMES = ["service.yaml", "marathon-web.yaml", "kubernetes-web.yaml"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("text", [NATIVE, MARATHON, "- {name: web, command: serve}"])
def test_an_app_file_with_one_of_paastas_names_is_an_app_file(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    for path in (tmp_path, tmp_path / name):
        assert [entry.message.name for entry in load([str(path)]).entries] == ["web"]


def test_any_number_of_manifests_get_one_line_that_points_to_guarding(tmp_path):
    for name in NAMES:
        (tmp_path / name).write_text("---\n".join([MANIFEST] * 3))
    with pytest.raises(FileError) as caught:
        load([str(tmp_path)])
    [line] = str(caught.value).splitlines()
    assert "is a Kubernetes manifest" in line
    assert "`changeover guard check`" in line


def test_paastas_instances_under_another_name_are_called_that(tmp_path):
    (tmp_path / "shop.yaml").write_text("main: {instances: 3, mem: 100}\ncanary: {mem: 100}")
    with pytest.raises(FileError, match=r"^[^\n]*shop\.yaml:1: holds PaaSTA instances[^\n]*$"):
        load([str(tmp_path / "shop.yaml")])


def test_render_leaves_an_omitted_size_out_of_yaml_and_keeps_it_in_json(tmp_path, capsys):
    (file := tmp_path / "web.yaml").write_text(NATIVE)
    assert main.run(["render", str(file)]) == 0
    assert "instances" not in capsys.readouterr().out
    assert main.run(["render", str(file), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["instances"] == 1


def test_a_time_that_has_passed_schedules_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CHANGEOVER_HOME", str(tmp_path))
    assert main.run(["schedule", "h1", "--at", "2020-01-31T02:00Z"]) == 2
    assert "has passed; to drain the hosts now" in capsys.readouterr().err
