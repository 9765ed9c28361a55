"""Everything that is printed comes through here, so that no one's text can steer a terminal."""

import io
import json
import re
import shutil
from collections.abc import Iterable, Sequence
from typing import Any

import click
from google.protobuf import json_format
from google.protobuf.message import Message
from ruamel.yaml import YAML

from changeover import api
from changeover.cli.tables import Column, lay_out, wrap
from changeover.specs.redaction import REDACTED

# Control characters other than tab and newline, and those that reorder text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: str) -> str:
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return safe(text).replace("\n", "\\n").replace("\t", " ")


def say(text: str = "", to_stderr: bool = False) -> None:
    click.echo(safe(text), err=to_stderr)


def complain(text: str) -> None:
    for line in text.split("\n"):
        say(line if line.startswith(" ") else f"error: {line}", to_stderr=True)


def say_wrapped(text: str, indent: str = "") -> None:
    """A terminal would break it in mid-word."""
    width = _terminal_width()
    for line in wrap(text, width - len(indent), indent="  ") if width else [text]:
        say(indent + line)


def waiting(message: str) -> str:
    return one_line(message if message.startswith("waiting ") else f"waiting: {message}")


def waits_for(blockers: Sequence[api.Blocker]) -> str:
    """For a column headed "waiting for"."""
    return blockers[0].message.removeprefix("waiting for ") if blockers else ""


def say_blockers(blockers: Iterable[api.Blocker], indent: str = "") -> None:
    for each in blockers:
        text = f"blocked: {one_line(each.message)}" if each.stuck else waiting(each.message)
        say_wrapped(text, indent)


def say_differences(differences: Sequence[api.Difference]) -> None:
    for each in differences:
        if each.before == each.after == REDACTED:
            change = "changed (a secret)"
        else:
            change = f"{each.before or '(unset)'} -> {each.after or '(unset)'}"
        say(one_line(f"  {each.field}: {change}"))


def say_table(headings: Sequence[str], rows: Iterable[Sequence[object]], if_empty: str) -> None:
    lines = [[one_line(str(cell)) for cell in row] for row in rows]
    if not lines:
        say(if_empty)
        return
    columns = [Column(*pair) for pair in zip(headings, zip(*lines, strict=True), strict=True)]
    say("\n".join(lay_out(columns, _terminal_width())))


def _terminal_width() -> int | None:
    """None in a pipe, unless COLUMNS is set: grep and awk want each row on one line."""
    return shutil.get_terminal_size(fallback=(0, 0)).columns or None


def say_yaml(documents: Sequence[object]) -> None:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = False, 2**20
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump_all(documents, text)
    if documents:
        say(text.getvalue().removesuffix("\n"))


def say_json(value: object, on_one_line: bool = False) -> None:
    """Messages, anywhere in the value, are written as the API's JSON with the protos' names."""

    def plain(message: Message) -> Any:
        return json_format.MessageToDict(
            message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )

    say(json.dumps(value, default=plain, indent=None if on_one_line else 2))


def natural(name: str) -> list[str | int]:
    """A sort key that puts host-2 before host-10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]+)", name))]
