"""Nothing that a release made public has gone, and each check of that fails on a planted break."""

import shutil

import click
import pytest

from changeover import api, client
from changeover.appfiles import native
from changeover.cli.main import cli
from changeover.specs import variables
from changeover.yamlfiles import binding
from tests.compatibility import surface
from tests.compatibility.protos import breaks, build_descriptors
from tests.compatibility.release import RELEASES
from tests.end_to_end.deployment import ROOT

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=str)


def gone(release, kinds, today):
    return [line for line in release.gone_from("surface.txt", {*today}) if line.startswith(kinds)]


def test_no_command_flag_key_or_python_name_has_gone(release):
    assert release.gone_from("surface.txt", surface.surface()) == []


def test_the_protos_are_compatible(release, tmp_path):
    build_descriptors(tmp_path / "now.binpb")
    assert breaks(release.folder / "protos.binpb.gz", tmp_path / "now.binpb") == []


def test_planted_breaks_of_the_protos_are_caught(release, tmp_path):
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    shutil.copy(ROOT / "buf.yaml", tmp_path)
    for name, old, new in (
        ("v1/policy.proto", "max_unavailable =", "most_unavailable ="),
        ("v1/access_service.proto", "rpc RevokeToken(", "rpc CancelToken("),
        ("internal/v1/state.proto", "string deploy_failure =", "int32 deploy_failure ="),
        ("internal/v1/state.proto", "failed_task_ids =", "failed_ids ="),  # Which is harmless.
    ):
        file = tmp_path / "protos/changeover" / name
        file.write_text(file.read_text().replace(old, new))
    build_descriptors(tmp_path / "now.binpb", tmp_path)
    said = "\n".join(breaks(release.folder / "protos.binpb.gz", tmp_path / "now.binpb"))
    assert all(name in said for name in ("max_unavailable", "RevokeToken", "deploy_failure"))
    assert "failed_ids" not in said


def test_planted_breaks_of_commands_are_caught(release, monkeypatch):
    def command(name):
        return cli.get_command(click.Context(cli), name)

    names = [name for name in cli.list_commands(click.Context(cli)) if name != "pulse"]
    monkeypatch.setattr(cli, "list_commands", lambda _: names)
    kept = [each for each in command("drain").params if "--dry-run" not in each.opts]
    monkeypatch.setattr(command("drain"), "params", kept)
    more = [*command("freeze").params, click.Option(["--ticket"], required=True)]
    monkeypatch.setattr(command("freeze"), "params", more)
    lost = gone(release, ("command", "flag", "usage"), surface.commands(cli, "changeover"))
    assert [line for line in lost if "pulse" not in line] == [
        "flag changeover drain --dry-run",
        "usage changeover freeze",
    ]
    assert "command changeover pulse" in lost


def test_planted_breaks_of_file_keys_are_caught(release, monkeypatch):
    usual, renamed = binding.key_of, {"lost_after": "gone_after", "token_file": "token_path"}
    monkeypatch.setattr(binding, "key_of", lambda field: renamed.get(field.name) or usual(field))
    monkeypatch.delitem(native._SHAPES, "Resources")
    lost = gone(release, ("app-key", "config-key"), surface.file_keys())
    assert {"app-key lost_after", "app-key resources.gpus", "config-key token_file"} <= {*lost}
    assert "app-key instances" not in lost


def test_planted_breaks_of_python_names_are_caught(release, monkeypatch):
    monkeypatch.delattr(api, "Budget")
    monkeypatch.delattr(client.ServiceError, "is_transient")
    monkeypatch.setattr(client.Client, "wait_for_app", lambda self, asked, seconds=None: None)
    monkeypatch.delattr(variables, "variables_of")
    lost = gone(release, "python", surface.python_names())
    assert [line for line in lost if "variables_of" not in line] == [
        "python changeover.api.Budget",
        "python changeover.client.Client.wait_for_app(..., timeout=)",
        "python changeover.client.Client.wait_for_app(self, asked, timeout)",
        "python changeover.client.ServiceError.is_transient",
    ]
    assert "python changeover.specs.variables.variables_of" in lost
