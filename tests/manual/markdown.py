"""The little Markdown that the generated pages are written in, and that the tests read."""

import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]


def opening(title, source, introduction):
    return [f"<!-- Written by `make reference` from {source}. -->", f"# {title}", introduction]


def prose(text):
    """A comment or a help text as one line, with nothing outside its code taken for markup."""
    pieces = re.split(r"(`[^`]*`)", " ".join(text.split()))
    pieces[::2] = [re.sub(r"([<*\[\\])", r"\\\1", piece) for piece in pieces[::2]]
    return "".join(pieces)


def table(headings, rows):
    lines = [
        "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |"
        for row in (headings, *rows)
    ]
    lines.insert(1, "|" + "---|" * len(headings))
    return "\n".join(lines)


def page(blocks):
    return "\n\n".join(block for block in blocks if block) + "\n"


def anchor(heading):
    """What GitHub calls a heading in a link."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def without_blocks(text):
    return re.sub(r"^ *```.*?^ *```", "", text, flags=re.DOTALL | re.MULTILINE)


def anchors_in(text):
    seen = Counter(map(anchor, re.findall(r"^#+ (.+)", without_blocks(text), re.MULTILINE)))
    repeats = {f"{name}-{n}" for name, count in seen.items() for n in range(1, count)}
    return seen.keys() | repeats


def links_in(text):
    text = re.sub(r"`[^`\n]*`", "code", without_blocks(text))
    return re.findall(r"\]\(([^)\s]+)", text) + re.findall(r'(?:src|srcset|href)="([^"]+)', text)
