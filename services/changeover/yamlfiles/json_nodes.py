"""Reads JSON into the nodes that the YAML library makes, so that the rest is shared."""

import json
import re
from collections.abc import Iterator

from ruamel.yaml import nodes
from ruamel.yaml.error import StreamMark

CORE_TAG = "tag:yaml.org,2002:"

# In valid JSON: a line break, or the start of a key or value.
_TOKEN = re.compile(r'\n|[\[{]|"(?:[^"\\]|\\.)*+"|[^\s,:\]}]+')


def compose_json(text: str) -> nodes.Node:
    """Numbers stay as typed, and repeated keys are kept. Raises json.JSONDecodeError."""
    value = json.loads(
        text, object_pairs_hook=tuple, parse_int=str, parse_float=str, parse_constant=str
    )
    return _node_of(value, _marks(text))


def _marks(text: str) -> Iterator[StreamMark]:
    """Where each key and value starts, in order. The json module does not say."""
    line = 0
    for token in _TOKEN.finditer(text):
        if token[0] == "\n":
            line += 1
        else:
            yield StreamMark(None, token.start(), line, 0)


def _node_of(value: object, marks: Iterator[StreamMark]) -> nodes.Node:
    mark = next(marks)
    if isinstance(value, tuple):
        pairs = [(_node_of(key, marks), _node_of(item, marks)) for key, item in value]
        return nodes.MappingNode(f"{CORE_TAG}map", pairs, mark)
    if isinstance(value, list):
        return nodes.SequenceNode(f"{CORE_TAG}seq", [_node_of(item, marks) for item in value], mark)
    text = value if isinstance(value, str) else json.dumps(value)
    return nodes.ScalarNode(CORE_TAG + ("null" if value is None else "str"), text, mark)
