"""Lays a table out in a given width, losing no cell and breaking no word. Pure.

It gives way in this order: empty columns go; the last column wraps, or moves under each row;
columns that are the same in every row are said once; and more columns move under each row.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len

_GAP = "  "
_NARROWEST_PROSE = 24


class Column(NamedTuple):
    """A heading, and the text under it in each row."""

    heading: str
    cells: Sequence[str]

    @property
    def width(self) -> int:
        return max(map(cell_len, (self.heading, *self.cells)))

    @property
    def least_width(self) -> int:
        """If its cells are wrapped."""
        words = (word for cell in self.cells for word in cell.split())
        return min(self.width, max(_NARROWEST_PROSE, *map(cell_len, (self.heading, *words))))


def lay_out(columns: Sequence[Column], width: int | None) -> list[str]:
    """With no width, each row is one line, however long."""
    if width is None or _width_of(columns) <= width:
        return _lines(columns, [], _width_of(columns))
    kept = [columns[0], *(column for column in columns[1:] if any(column.cells))]
    moved: list[Column] = []
    common: list[Column] = []

    def fits() -> bool:
        return len(kept) == 1 or _start_of_last(kept) + kept[-1].least_width <= width

    if not fits() and kept[-1].width > _NARROWEST_PROSE:
        moved.append(kept.pop())
    if len(kept[0].cells) > 1:
        for column in [each for each in kept[1:] if len(set(each.cells)) == 1]:
            if not fits():
                kept.remove(column)
                common.append(column)
    while not fits():
        moved.insert(0, kept.pop())
    notes = "; ".join(f"{column.heading} {column.cells[0]}" for column in common)
    return [*_lines(kept, moved, width), *wrap(f"in every row: {notes}" if notes else "", width)]


def wrap(text: str, width: int, indent: str = "") -> list[str]:
    """Lines after the first are indented. A word that is too long stays whole, to be copied."""
    if cell_len(text) <= width:
        return [text] if text else []
    lines: list[str] = []
    for word in text.split():
        if lines and cell_len(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(f"{indent}{word}" if lines else word)
    return lines


def _width_of(columns: Sequence[Column]) -> int:
    return _start_of_last(columns) + columns[-1].width


def _start_of_last(columns: Sequence[Column]) -> int:
    return sum(column.width + len(_GAP) for column in columns[:-1])


def _lines(columns: Sequence[Column], moved: Sequence[Column], width: int) -> list[str]:
    widths, start = [column.width for column in columns[:-1]], _start_of_last(columns)

    def row(cells: Sequence[str]) -> list[str]:
        *fixed, last = (cell or "-" for cell in cells)
        padded = (cell + " " * (w - cell_len(cell)) for cell, w in zip(fixed, widths, strict=True))
        first, *rest = wrap(last, width - start) or [""]
        return [_GAP.join([*padded, first]).rstrip(), *(" " * start + line for line in rest)]

    lines = row([column.heading.upper() for column in columns])
    for index in range(len(columns[0].cells)):
        lines += row([column.cells[index] for column in columns])
        for heading, cells in moved:
            if cells[index]:
                note = wrap(f"{heading}: {cells[index]}", width - len(_GAP), indent=_GAP)
                lines += (_GAP + line for line in note)
    return lines
