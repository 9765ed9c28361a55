"""Reads YAML and JSON files as trees of text that remember their lines.

Scalars stay exactly as typed. Only the field that reads one knows whether `010` is a number.
"""

import json
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, nodes
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.scanner import Scanner

from changeover.yamlfiles.json_nodes import CORE_TAG, compose_json

MAX_FILE_BYTES = 4 * 2**20
MAX_DEPTH = 50
# With aliases expanded.
MAX_VALUES = 500_000
MAX_TEXT_BYTES = 32 * 2**20

_COLON = re.compile(r"\s*:")


@dataclass(frozen=True)
class Location:
    """A line of a file, or the whole file if the line is 0."""

    file: str
    line: int = 0
    key: str = ""  # What the user called the value here, if it was translated into our format.

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


class FileError(Exception):
    """One line for each thing that is wrong, starting with its file and line."""

    def __init__(self, problems: Sequence[tuple[Location, str]]) -> None:
        super().__init__("\n".join(f"{where}: {what}" for where, what in problems))
        self.problems = problems


def file_error(where: Location, what: str) -> FileError:
    return FileError([(where, what)])


@dataclass(frozen=True)
class Node:
    """One value of a document, and where it was written."""

    value: "str | list[Node] | dict[str, Node] | None"
    where: Location  # A mapping's value is placed at its key.

    def holding(self, value: "str | list[Node] | dict[str, Node] | None") -> "Node":
        return Node(value, self.where)


def read_documents(file: str) -> list[Node]:
    """From a file, or from standard input if it is `-`."""
    try:
        if file == "-":
            return parse_documents(sys.stdin.buffer.read(MAX_FILE_BYTES + 1), "<stdin>")
        with Path(file).open("rb") as opened:
            return parse_documents(opened.read(MAX_FILE_BYTES + 1), file)
    except OSError as error:
        raise file_error(Location(file), (error.strerror or str(error)).lower()) from None


def parse_documents(data: bytes, file: str) -> list[Node]:
    """The file's documents, without the empty ones."""
    if len(data) > MAX_FILE_BYTES:
        raise file_error(Location(file), f"is larger than {MAX_FILE_BYTES // 2**20} MiB")
    text = _decode(data, file)
    converter = _Converter(file, text)
    try:
        documents = [converter.convert(node, depth=0) for node in _compose(text, file)]
    except RecursionError:
        raise file_error(Location(file), f"is nested deeper than {MAX_DEPTH} levels") from None
    return [document for document in documents if document.value is not None]


def _compose(text: str, file: str) -> list[nodes.Node]:
    """JSON goes first, since YAML reads some valid JSON differently, and refuses some."""
    try:
        return [compose_json(text)]
    except json.JSONDecodeError as error:
        as_json = error
    try:
        return _compose_yaml(text, file)
    except FileError:
        if not (file.lower().endswith(".json") or re.match(r'[\s\[]*\{\s*"', text)):
            raise
    hint = _likely_cause(text.split("\n")[as_json.lineno - 1 : as_json.lineno])
    problem = as_json.msg[0].lower() + as_json.msg[1:].removesuffix(" at")
    raise file_error(
        Location(file, as_json.lineno),
        f"is not valid JSON: {problem} at column {as_json.colno}{hint}",
    )


def _compose_yaml(text: str, file: str) -> list[nodes.Node]:
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner = _Scanner
    yaml.composer.warn_double_anchors = False
    try:
        return list(yaml.compose_all(text))
    except MarkedYAMLError as error:
        where = Location(file, error.problem_mark.line + 1 if error.problem_mark else 0)
        # What it takes for an alias or a tag may be a password that wanted quotes.
        problem = re.sub(r"(alias|tag handle) .*", r"\1; quote the value", str(error.problem))
        hint = _likely_cause(text.splitlines()[max(where.line - 2, 0) : where.line])
        raise file_error(where, f"is not valid YAML: {problem}{hint}") from None
    except (YAMLError, ValueError, AssertionError, OverflowError) as error:
        problem = str(error).partition("\n")[0]
        raise file_error(Location(file), f"is not valid YAML: {problem}") from None


def _likely_cause(lines: list[str]) -> str:
    """What the parser trips over only some way further on, and cannot name."""
    if any("\xa0" in line for line in lines):
        return "; there is a non-breaking space here, so retype the spaces"
    if any(line.lstrip().startswith("//") for line in lines):
        return "; a comment starts with #, not //, and only YAML has them"
    return ""


def _decode(data: bytes, file: str) -> str:
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        where = Location(file, data.count(b"\n", 0, error.start) + 1)
        raise file_error(where, "is not UTF-8 or UTF-16 text; save it as UTF-8") from None


class _Scanner(Scanner):
    """Stops at the depth limit. The library takes many seconds over a line of open brackets."""

    def fetch_flow_collection_start(self, *arguments: Any, **settings: Any) -> None:
        if self.flow_level > MAX_DEPTH:
            raise RecursionError
        super().fetch_flow_collection_start(*arguments, **settings)


class _Converter:
    """Turns the library's nodes into ours, expanding aliases and merges within the limits."""

    def __init__(self, file: str, source: str) -> None:
        self._file = file
        self._source = source
        self._values = 0
        self._text = 0

    def convert(self, node: nodes.Node, depth: int) -> Node:
        where = Location(self._file, node.start_mark.line + 1)
        self._values += 1
        if depth > MAX_DEPTH:
            raise file_error(where, f"is nested deeper than {MAX_DEPTH} levels")
        if self._values > MAX_VALUES:
            raise file_error(where, f"expands to more than {MAX_VALUES:,} values")
        if not str(node.tag).startswith(CORE_TAG):
            raise file_error(where, "YAML tags are not supported; quote a value that has a !")
        if isinstance(node, nodes.MappingNode):
            return Node(self._mapping(node, depth + 1), where)
        if isinstance(node, nodes.SequenceNode):
            return Node([self.convert(item, depth + 1) for item in node.value], where)
        if node.tag == f"{CORE_TAG}null":
            return Node(None, where)
        self._text += len(node.value)
        if self._text > MAX_TEXT_BYTES:
            raise file_error(where, f"expands to more than {MAX_TEXT_BYTES // 2**20} MiB")
        try:  # As in JSON, some characters are written as two escapes, which YAML leaves apart.
            return Node(node.value.encode("utf-16", "surrogatepass").decode("utf-16"), where)
        except UnicodeDecodeError:
            raise file_error(where, "has a \\u escape that is only half of a character") from None

    def _mapping(self, node: nodes.MappingNode, depth: int) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for key_node, value_node in node.value:
            key, value = self.convert(key_node, depth), self.convert(value_node, depth)
            name = key_node.value if key.value is None else key.value
            if key_node.tag == f"{CORE_TAG}merge":
                for source in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(source.value, dict):
                        raise file_error(key.where, "only mappings can be merged with <<")
                    merged = source.value | merged
            elif not isinstance(name, str):
                raise file_error(key.where, "a key must be plain text")
            elif node.flow_style and self._lacks_colon(key_node, value_node):
                raise file_error(
                    key.where,
                    f"{name!r} has no value; between {{ and }}, put a space after each colon, "
                    "and quote a value that has a comma",
                )
            elif name in own:
                raise file_error(
                    key.where, f"{name!r} is already set on line {own[name].where.line}"
                )
            else:
                own[name] = replace(value, where=key.where)
        return merged | own

    def _lacks_colon(self, key: nodes.Node, value: nodes.Node) -> bool:
        """YAML reads `{A:1}`, and the `b` of `{A: a,b}`, as keys whose values are null."""
        if value.tag != f"{CORE_TAG}null" or value.value:
            return False
        return not _COLON.match(self._source, key.end_mark.index)
