"""Bytes to trees: encodings, JSON read as JSON, and YAML's traps."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from changeover.yamlfiles.documents import FileError, parse_documents


def plain(node):
    if isinstance(node.value, dict):
        return {key: plain(child) for key, child in node.value.items()}
    return [plain(item) for item in node.value] if isinstance(node.value, list) else node.value


def read(text, file="file", encoding="utf-8"):
    [document] = parse_documents(text.encode(encoding), file)
    return document


@pytest.mark.parametrize("text", ['{"a": "é😀"}', "a: é😀\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"])
def test_every_unicode_encoding_is_read(text, encoding):
    assert plain(read(text, encoding=encoding)) == {"a": "é😀"}


TREES = st.recursive(
    st.none() | st.text() | st.sampled_from(["a\x85b", "\x7f", "a\u2028 b", '\\"{[', "k" * 2000]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(TREES, st.booleans(), st.sampled_from([None, 1, "\t"]))
def test_json_means_what_it_means_to_the_json_module(tree, escaped, indent):
    text = json.dumps({"tree": tree, "last": ""}, ensure_ascii=escaped, indent=indent)
    document = read(text)
    assert plain(document)["tree"] == tree
    assert document.value["last"].where.line == max(text.count("\n"), 1)


def test_json_scalars_stay_as_typed():
    assert plain(read("[1.10, 1e3, -0, true, null]")) == ["1.10", "1e3", "-0", "true", None]


def test_a_json_file_that_is_only_valid_as_yaml_is_still_read():
    assert plain(read('# Ours.\n{"a": 1,}', "app.json")) == {"a": "1"}


@pytest.mark.parametrize(
    ("text", "file", "message"),
    [
        ('{\n"a": 1\n"b": 2}', "<stdin>", ":3: is not valid JSON: expecting ',' delimiter at col"),
        ('["open', "a.json", ":1: is not valid JSON: unterminated string starting at column 2"),
        ('{\n// Why.\n"a": {"b": 2}}', "a.json", ":2: is not valid JSON: .* only YAML has them"),
        ('{"a": 1,\n"a": 2}', "a.json", ":2: 'a' is already set on line 1"),
        ('{"a": "\\ud800"}', "a.json", ":1: has a .u escape that is only half"),
        ("{a: [}", "a.yaml", ":1: is not valid YAML"),
        ("env: {PORT: 1, A:1}", "a.yaml", ":1: 'A:1' has no value; .* a space after each colon"),
        ("a: 1\nenv: {OPTS: a,b}", "a.yaml", ":2: 'b' has no value; .* quote a value"),
        ('{"env": {"A", "b"}}', "a.json", ":1: 'A' has no value"),
    ],
)
def test_a_mistake_is_named_in_the_words_of_its_format(text, file, message):
    with pytest.raises(FileError, match=message):
        read(text, file)


def test_a_null_that_was_meant_is_no_mistake():
    assert plain(read("é: {a: , b: ~, c : null, d: }")) == {"é": dict.fromkeys("abcd")}
