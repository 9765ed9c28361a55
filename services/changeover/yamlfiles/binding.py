"""Reads a document into a protobuf message, and writes one back, in the forms that people type.

A key is its field's name, without any `_bytes`: those fields take sizes such as `64MiB`. Durations
are written as `10s`, and enum values in lower case without their prefix. A Shape gives one message
type a shorter form. A Struct takes any mapping, with its scalars as text.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Struct

from changeover.specs import units
from changeover.specs.pods import plain as plain_struct
from changeover.specs.text import enum_words, suggestion
from changeover.specs.validation import Violation
from changeover.yamlfiles.documents import FileError, Location, Node

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_MAX_FREE_DEPTH = 20  # Each level is three messages, and protobuf parses a hundred.


@dataclass(frozen=True)
class Shape:
    """A shorter form in which one message type may be written."""

    # From the short form to a mapping of the message's keys. Raises ValueError.
    expand: Callable[[Node], Node]
    # And back.
    shorten: Callable[[dict[str, Any]], Any]
    # Keys of the short form, to suggest for a misspelt one.
    other_keys: Sequence[str] = ()
    # Keys to suggest for other systems' words, which are not spelt like them.
    synonyms: Mapping[str, str] | None = None


Shapes = Mapping[str, Shape]  # By the message's name.


def key_of(field: Field) -> str:
    return field.name.removesuffix("_bytes")


class Binding:
    """Reads one document, and remembers the line of each field for later messages."""

    def __init__(self, document: Node, shapes: Shapes, hidden_prefix: str = "") -> None:
        self._document = document
        self._shapes = shapes
        self._hidden_prefix = hidden_prefix
        self._locations: dict[str, Location] = {}
        self._violations: list[Violation] = []

    def read_into(self, message: Message) -> None:
        with self._reading(self._document, ""):
            self._read_message(self._document, message, "")
        self.raise_for(self._violations)

    def raise_for(self, violations: Sequence[Violation]) -> None:
        if violations:
            located = [self._locate(violation) for violation in violations]
            raise FileError(sorted(located, key=lambda problem: problem[0].line))

    def where(self, field: str) -> Location:
        """The field's line, or that of the nearest thing around it that was written."""
        return next((place for _, place in self._written_around(field)), self._document.where)

    def _locate(self, violation: Violation) -> tuple[Location, str]:
        as_typed = violation.field.removeprefix(self._hidden_prefix)
        for path, place in self._written_around(violation.field):
            if place.key:
                as_typed = place.key + violation.field.removeprefix(path)
                break
        as_typed = re.sub(r"_bytes$", "", as_typed)
        return self.where(violation.field), str(violation._replace(field=as_typed))

    def _written_around(self, path: str) -> Iterator[tuple[str, Location]]:
        """From the field itself outwards."""
        while path:
            if path in self._locations:
                yield path, self._locations[path]
            path = path[: max(path.rfind("."), path.rfind("["), 0)]

    @contextlib.contextmanager
    def _reading(self, node: Node, path: str) -> Iterator[None]:
        """Note what is wrong with one value, and go on to the next."""
        self._locations[path] = node.where
        try:
            yield
        except ValueError as error:
            self._violations.append(Violation(path, str(error)))

    def _read_message(self, node: Node, message: Any, path: str) -> None:
        if isinstance(message, Duration):
            message.CopyFrom(units.duration(min(units.parse_duration(_text(node)), 2**63)))
            return
        if isinstance(message, Struct):
            _mapping(node)
            message.SetInParent()
            message.update(self._read_freely(node, path))
            return
        shape = self._shapes.get(message.DESCRIPTOR.name)
        fields = {key_of(field): field for field in message.DESCRIPTOR.fields}
        message.SetInParent()
        for key, child in _mapping(shape.expand(node) if shape else node).items():
            field = fields.get(key)
            child_path = ".".join(filter(None, (path, field.name if field else key)))
            with self._reading(child, child_path):
                if field is None:
                    raise ValueError(f"unknown key{_hint_for(key, list(fields), shape)}")
                if child.value is not None:
                    self._read_field(child, message, field, child_path)

    def _read_freely(self, node: Node, path: str) -> Any:
        self._locations[path] = node.where
        if path.count(".") + path.count("[") > _MAX_FREE_DEPTH and not isinstance(node.value, str):
            raise ValueError("is nested too deeply")
        if isinstance(node.value, list):
            return [self._read_freely(item, f"{path}[{i}]") for i, item in enumerate(node.value)]
        if isinstance(node.value, dict):
            given = {key: child for key, child in node.value.items() if child.value is not None}
            return {key: self._read_freely(child, f"{path}.{key}") for key, child in given.items()}
        return node.value

    def _read_field(self, node: Node, message: Any, field: Field, path: str) -> None:
        target = getattr(message, field.name)
        if field.containing_oneof and (other := message.WhichOneof(field.containing_oneof.name)):
            raise ValueError(f"cannot be set together with {other}")
        if entry_value := _map_value(field):
            for key, item in _mapping(node).items():
                with self._reading(item, item_path := f"{path}[{key}]"):
                    if entry_value.message_type:
                        self._read_message(item, target[key], item_path)
                    elif item.value is not None:
                        target[key] = _scalar(item, entry_value)
        elif field.is_repeated:
            for index, item in enumerate(_sequence(node)):
                with self._reading(item, item_path := f"{path}[{index}]"):
                    if field.message_type:
                        self._read_message(item, target.add(), item_path)
                    else:
                        target.append(_scalar(item, field))
        elif field.message_type:
            self._read_message(node, target, path)
        else:
            setattr(message, field.name, _scalar(node, field))


def to_document(message: Message, shapes: Shapes) -> Any:
    """Plain data that reads back as the same message."""
    if isinstance(message, Duration):
        return units.format_duration(units.nanos(message))
    if isinstance(message, Struct):
        return plain_struct(message)

    def plain(value: Any, field: Field) -> Any:
        if field.message_type:
            return to_document(value, shapes)
        if field.enum_type:
            return enum_words(field.enum_type)[value]
        if field.name.endswith("_bytes"):
            return units.format_size(value)
        return int(value) if isinstance(value, float) and value.is_integer() else value

    document: dict[str, Any] = {}
    for field, value in message.ListFields():
        if entry_value := _map_value(field):
            document[key_of(field)] = {key: plain(value[key], entry_value) for key in sorted(value)}
        elif field.is_repeated:
            document[key_of(field)] = [plain(item, field) for item in value]
        else:
            document[key_of(field)] = plain(value, field)
    shape = shapes.get(message.DESCRIPTOR.name)
    return shape.shorten(document) if shape else document


def _map_value(field: Any) -> Any:
    entry = field.message_type
    return entry.fields_by_name["value"] if entry and entry.GetOptions().map_entry else None


def _hint_for(key: str, known: list[str], shape: Shape | None) -> str:
    if shape and shape.synonyms and key in shape.synonyms:
        return f"; did you mean {shape.synonyms[key]!r}?"
    known = [*known, *(shape.other_keys if shape else ())]
    return suggestion(key, known) or f"; expected one of {', '.join(known)}"


def _mapping(node: Node) -> dict[str, Node]:
    if not isinstance(node.value, dict):
        raise ValueError("expected a mapping of keys to values")
    return node.value


def _sequence(node: Node) -> list[Node]:
    if not isinstance(node.value, list):
        raise ValueError("expected a list")
    return node.value


def _text(node: Node) -> str:
    if not isinstance(node.value, str):
        raise ValueError("expected a single value")
    return node.value


def _scalar(node: Node, field: Field) -> str | float | bool:
    if field.type == Field.TYPE_STRING:
        return _text(node)
    text = _text(node).strip()
    if field.enum_type:
        numbers = {word: number for number, word in enum_words(field.enum_type).items() if number}
        if text.lower() not in numbers:
            choices = ", ".join(numbers)
            raise ValueError(f"{text!r} is not one of {choices}{suggestion(text, numbers)}")
        return numbers[text.lower()]
    if field.type == Field.TYPE_BOOL:
        if text.lower() not in _BOOLEANS:
            raise ValueError(f"expected true or false, not {text!r}")
        return _BOOLEANS[text.lower()]
    if field.name.endswith("_bytes"):
        return min(units.parse_size(text), 2**63 - 1)  # Then refused as out of range.
    if field.name == "cpus" and re.fullmatch(r"[0-9]{1,15}m", text):  # As Kubernetes has them.
        return int(text[:-1]) / 1000
    if field.type == Field.TYPE_DOUBLE:
        number = text.removesuffix("%").strip() if field.name.endswith("percentage") else text
        if not re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", number):
            raise ValueError(f"expected a number, not {text!r}")
        return float(number)
    if not re.fullmatch(r"[-+]?[0-9]{1,18}(\.0+)?", text):
        raise ValueError(f"expected a whole number, not {text!r}")
    if abs(whole := int(text.partition(".")[0])) >= 2**31:
        raise ValueError("is too large")
    return whole
