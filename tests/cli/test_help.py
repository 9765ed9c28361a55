"""Help, and what the command does before it needs a deployment."""

import importlib
import pkgutil
import subprocess
import sys
from importlib import resources

import click
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool

import changeover.cli
from changeover.cli.main import cli, run


def commands_under(group, path=()):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield (*path, name), command
        if isinstance(command, click.Group):
            yield from commands_under(command, (*path, name))


def test_every_command_that_is_written_can_be_run_under_its_name():
    reachable = dict(commands_under(cli))
    assert all(command.name == path[-1] for path, command in reachable.items())
    for module in pkgutil.walk_packages(changeover.cli.__path__, "changeover.cli."):
        if not module.name.endswith("demo_app"):  # A program, which would start to serve.
            written = vars(importlib.import_module(module.name)).values()
            commands = {each for each in written if isinstance(each, click.Command)}
            assert commands <= {cli, *reachable.values()}, module.name


def test_no_help_is_cut_off_or_too_wide_and_only_the_first_page_has_the_connection_flags(
    capsys, monkeypatch
):
    monkeypatch.setenv("COLUMNS", "80")
    for path in [(), *dict(commands_under(cli))]:
        assert run([*path, "--help"]) == 0
        text = capsys.readouterr().out
        assert max(map(len, text.splitlines())) <= 80, path
        assert "...\n" not in text.partition("\n\n")[2], path
        assert ("--tls-ca-file" in text) == (not path), path


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_these_import_nothing_slow(flag):
    command = [sys.executable, "-X", "importtime", "-m", "changeover", flag]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert " click" in imported
    assert [name for name in ("grpc", "protobuf", "rich", "ruamel") if name in imported] == []


def test_a_mistyped_command_gets_a_suggestion(capsys):
    assert run(["rolback"]) == 2
    assert "'rollback'" in capsys.readouterr().err


def test_the_descriptor_set_alone_can_decode_an_error():
    shipped = (resources.files("changeover.v1") / "api.protoset").read_bytes()
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(shipped).file:
        pool.Add(file)
    assert "details" in pool.FindMessageTypeByName("google.rpc.Status").fields_by_name
    assert "reason" in pool.FindMessageTypeByName("google.rpc.ErrorInfo").fields_by_name
