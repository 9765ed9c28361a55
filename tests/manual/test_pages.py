"""Holds the manual to itself, and to the source."""

import ast
import re
from functools import cache

from changeover.runtime.reasons import REASONS
from tests.manual import api_page
from tests.manual.__main__ import PAGES, refresh
from tests.manual.markdown import ROOT, anchors_in, links_in

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@cache
def source():
    paths = (ROOT / "services/changeover").rglob("*.py")
    return [ast.parse(path.read_text()) for path in paths if "_pb2" not in path.name]


def broken_links(page):
    anchors = cache(lambda path: anchors_in(path.read_text()))
    for link in links_in(page.read_text()):
        if not re.match(r"[a-z]+:", link):
            path, _, fragment = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (fragment and fragment not in anchors(target)):
                yield link


def test_every_link_and_anchor_resolves():
    assert [(page.name, link) for page in MANUAL for link in broken_links(page)] == []


def test_a_broken_link_is_found(tmp_path):
    (tmp_path / "a.md").write_text(
        "# The `x` of it, twice\n[a](#the-x-of-it-twice) [b](b.md) [c](a.md#comment)\n"
        "```sh\n# comment\n[d](d.md)\n```\n![e](e.png) `[f](f.md)` [g](https://example.com)\n"
    )
    assert list(broken_links(tmp_path / "a.md")) == ["b.md", "a.md#comment", "e.png"]


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / link.partition("#")[0] for link in links_in(index.read_text())}
    assert set(MANUAL) - listed == {index, ROOT / "README.md"}


def test_a_stale_reference_is_found_and_rewritten(tmp_path):
    assert refresh(tmp_path, check=False) == list(PAGES)
    (tmp_path / "errors.md").write_text("old")
    assert refresh(tmp_path, check=True) == ["errors.md"]
    assert (tmp_path / "errors.md").read_text() == "old"


def test_every_call_is_described():
    assert re.findall(r"^\| `(\w+)` \|  \| \[request", api_page.render(), re.MULTILINE) == []


def test_troubleshooting_quotes_real_messages():
    """In the first column of its tables, … stands for whatever varies."""
    nodes = (node for tree in source() for node in ast.walk(tree))
    said = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    cells = re.findall(r"^\| (.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    quotes = [quote for cell in cells for quote in re.findall(r"`(.*?)`", cell)]
    assert len(quotes) > 40
    assert [q for q in quotes if not all(part.strip() in said for part in q.split("…"))] == []


def reasons_raised(tree):
    """Each error that is made in this source, as its reason and its code."""
    for call in ast.walk(tree):
        match call:
            case ast.Call(ast.Name("refused") | ast.Attribute(attr="refused"), [reason, _]):
                yield spelt(reason), "FAILED_PRECONDITION"
            case ast.Call(ast.Name("ServiceError"), [code, _, *rest], keywords):
                rest += [each.value for each in keywords if each.arg == "reason"]
                yield spelt(rest[0] if rest else code), spelt(code)


def spelt(node):
    return ast.unparse(node).strip("'").removeprefix("Code.")


def test_the_table_of_reasons_has_those_that_are_raised_and_no_others():
    raised = {each for tree in source() for each in reasons_raised(tree)}
    # Three places pass on what they were given, so their spelling says nothing.
    raised.remove(("reason", "FAILED_PRECONDITION"))  # `refused` itself.
    raised.remove(("code", "code"))  # For a pod's log.
    raised.remove(("DEPENDENCY_UNAVAILABLE", "error.code"))
    raised.add(("DEPENDENCY_UNAVAILABLE", "UNAVAILABLE"))
    raised |= {(code, code) for code in ("FAILED_PRECONDITION", "UNAVAILABLE")}
    assert raised == {(r.name, r.code.name) for group in REASONS.values() for r in group}
