"""Writes the reference of commands, from the very objects that parse them."""

import inspect

import click

from changeover.cli.catalog import JOBS
from changeover.cli.main import cli
from changeover.cli.shared_options import CONNECTION
from tests.manual.markdown import anchor, opening, page, prose, table

INTRODUCTION = """\
`changeover COMMAND --help` prints the same.
[Operations](../operations.md#finding-the-deployment) says how a command finds
its deployment."""


def render():
    root = click.Context(cli, info_name="changeover", **cli.context_settings)
    blocks = opening("Commands", "services/changeover/cli", INTRODUCTION)
    contents = [
        (job, ", ".join(f"[`{each.name}`](#changeover-{anchor(each.name)})" for each in entries))
        for job, entries in JOBS.items()
    ]
    blocks.append(table(("Job", "Commands"), contents))
    blocks += ["## Every command", *_description(cli), _options(root, cli.params)]
    for job, entries in JOBS.items():
        blocks.append(f"## {job}")
        for entry in entries:
            blocks += _command(root, entry.name)
    return page(blocks)


def _command(parent, name):
    command = parent.command.get_command(parent, name)
    if command.hidden:
        return []
    context = click.Context(command, parent, info_name=name)
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    # --config is a shared option too, but some commands take it without the others.
    connects = CONNECTION[0] in command.params
    shared = [each for each in cli.params if connects or each not in CONNECTION]
    blocks = [
        f"### {context.command_path}",
        f"```text\n{usage}\n```",
        *_description(command),
        _options(context, [each for each in command.params if each not in shared]),
    ]
    if isinstance(command, click.Group):
        for child in command.list_commands(context):
            blocks += _command(context, child)
    return blocks


def _description(command):
    text = "\n\n".join(inspect.cleandoc(each or "") for each in (command.help, command.epilog))
    for paragraph in text.split("\n\n"):
        if paragraph.startswith("\b"):  # click's mark for lines that must stay as they are.
            yield f"```text{paragraph[1:]}\n```"
        else:
            yield prose(paragraph)


def _options(context, parameters):
    options = [each for each in parameters if isinstance(each, click.Option)]
    records = filter(None, (each.get_help_record(context) for each in options))
    rows = [(f"`{flags}`", prose(meaning)) for flags, meaning in records]
    return table(("Option", "Meaning"), rows) if rows else ""
