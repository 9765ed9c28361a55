"""Helps to read someone else's format: translate it into ours, and account for every key.

Values keep their nodes, so a mistake that only shows in our format still points at their line
and names their key.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from typing import Any

from changeover.appfiles.native import Entry, read_entry
from changeover.specs.text import suggestion
from changeover.yamlfiles.documents import FileError, Location, Node, file_error

_TRUE, _FALSE = ("true", "yes", "on"), ("false", "no", "off")


class Notes:
    """What a reader has to say about one app, besides the app itself."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.optional: set[str] = set()  # As in an Entry.

    def warn(self, where: Location, text: str) -> None:
        self.warnings.append(f"{where}: {text}")


class Fields:
    """A mapping whose keys are taken one by one. `finish` names any that nobody took."""

    def __init__(self, node: Node, path: str, notes: Notes, key: str = "") -> None:
        if not isinstance(node.value, dict | None):
            raise file_error(node.where, f"{path or 'the document'}: expected a mapping")
        self.where, self.key = node.where, key
        self._path = f"{path}." if path else ""
        self._notes = notes
        self._left = {
            key: _named(child, self._path + key)
            for key, child in (node.value or {}).items()
            if child.value is not None
        }
        self._places = {key: child.where for key, child in self._left.items()}
        self._known: list[str] = []

    def __contains__(self, key: str) -> bool:
        return key in self._left

    def take(self, key: str) -> Node | None:
        self._known.append(key)
        return self._left.pop(key, None)

    def place(self, key: str) -> Location:
        """The key's line, or the mapping's if the key was left out."""
        return self._places.get(key) or replace(self.where, key=self._path + key)

    def standing_for(self, key: str, value: Any) -> Node:
        """A value in our format that was worked out from this key, which answers for it."""
        return _node_of(value, self.place(key))

    def whole(self, value: Any) -> Node:
        """A value in our format that was worked out from the whole mapping."""
        return _node_of(value, replace(self.where, key=self._path.removesuffix(".")))

    def text(self, key: str, default: str = "") -> str:
        node = self.take(key)
        return default if node is None else text_of(node, self._path + key)

    def number(self, key: str, default: float) -> Decimal:
        node = self.take(key)
        return Decimal(str(default)) if node is None else number_of(node, self._path + key)

    def flag(self, key: str, default: bool = False) -> bool:
        node = self.take(key)
        if node is None:
            return default
        if (text := text_of(node, self._path + key).lower()) not in (*_TRUE, *_FALSE):
            raise file_error(node.where, f"{self._path}{key}: expected true or false")
        return text in _TRUE

    def mebibytes(self, key: str, default: int) -> Node | str:
        """A bare number of MiB, as both formats have it, or a size with its unit."""
        node = self.take(key)
        if node is None:
            return f"{default}MiB"
        if text_of(node, self._path + key).rstrip()[-1:].isalpha():
            return node
        return node.holding(f"{number_of(node, self._path + key):f}MiB")

    def items(self, key: str) -> list[Node]:
        node = self.take(key)
        items = [] if node is None else items_of(node, self._path + key)
        return [_named(item, f"{self._path}{key}[{index}]") for index, item in enumerate(items)]

    def child(self, key: str) -> "Fields":
        return self.within(self.take(key) or Node(None, self.where), key)

    def within(self, node: Node, key: str) -> "Fields":
        return Fields(node, self._path + key, self._notes, key)

    def children(self, key: str) -> list["Fields"]:
        return [self.within(node, f"{key}[{index}]") for index, node in enumerate(self.items(key))]

    def rest(self) -> dict[str, Node]:
        rest, self._left = self._left, {}
        return rest

    def warn(self, key: str, text: str, where: Location | None = None) -> None:
        self._notes.warn(where or self.place(key), f"{self._path}{key}: {text}")

    def error(self, key: str, why: str) -> FileError:
        return file_error(self.place(key), f"{self._path}{key}: {why}")

    def refuse(self, key: str, why: str) -> None:
        """For a setting without which something else would run."""
        if (node := self.take(key)) and not _is_empty(node):
            raise self.error(key, why)

    def finish(
        self, ignored: Mapping[str, str] | None = None, meaningless: Collection[str] = ()
    ) -> None:
        """`ignored` says why each known key has no effect. `meaningless` keys are not settings."""
        known = [*self._known, *(ignored or ())]
        for key, node in self.rest().items():
            if ignored and key in ignored:
                if not _is_empty(node):
                    self.warn(key, f"is ignored: {ignored[key]}", node.where)
            elif key not in meaningless:
                self.warn(key, f"is unknown, and ignored{suggestion(key, known)}", node.where)


def text_of(node: Node, path: str) -> str:
    if not isinstance(node.value, str):
        raise file_error(node.where, f"{path}: expected a single value")
    return node.value


def items_of(node: Node, path: str) -> list[Node]:
    if not isinstance(node.value, list):
        raise file_error(node.where, f"{path}: expected a list")
    return node.value


def number_of(node: Node, path: str) -> Decimal:
    try:
        number = Decimal(text_of(node, path))
    except InvalidOperation:
        number = Decimal("NaN")
    if not number.is_finite() or abs(number.adjusted()) > 18:
        raise file_error(node.where, f"{path}: expected a number, not {node.value!r}")
    return number


def translated(document: dict[str, Any], where: Location, notes: Notes) -> Entry:
    """From our own format as plain data, in which their nodes may stand for values."""
    entry = read_entry(_node_of(document, replace(where, key="")))
    return replace(entry, warnings=[*notes.warnings, *entry.warnings], optional=notes.optional)


def _named(node: Node, key: str) -> Node:
    return Node(node.value, replace(node.where, key=key))


def _node_of(value: Any, where: Location) -> Node:
    if isinstance(value, Node):
        return value
    if isinstance(value, dict):
        return Node({key: _node_of(item, where) for key, item in value.items()}, where)
    if isinstance(value, list):
        return Node([_node_of(item, where) for item in value], where)
    if isinstance(value, Decimal):
        return Node(f"{value.normalize():f}", where)
    return Node(None if value is None else str(value), where)


def _is_empty(node: Node) -> bool:
    return node.value in ("", "false", [], {})
