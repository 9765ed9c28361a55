"""Gives the text of a pod template the types that Kubernetes declares for it.

As everywhere in an app file, only the field knows whether `010` is a number. So a label of `1.10`
needs no quotes, and a misspelt key is caught before anything is applied.
"""

import re
import typing
from functools import cache
from typing import Any

import msgspec

from changeover import api
from changeover.specs.pods import plain
from changeover.specs.text import suggestion
from changeover.specs.validation import Problems

_WHOLE = re.compile(r"-?[0-9]{1,15}")


def type_template(spec: api.TaskSpec, problems: Problems) -> None:
    # Slow to import, and most apps have no template.
    from lightkube.models.core_v1 import PodTemplateSpec

    typed = _typed(plain(spec.pod_template), PodTemplateSpec, "pod_template", problems)
    spec.pod_template.Clear()
    spec.pod_template.update(typed)


def _typed(value: Any, kind: Any, path: str, problems: Problems) -> Any:
    choices = [each for each in typing.get_args(kind) if each is not type(None)]
    if typing.get_origin(kind) is list:
        if problems.require(isinstance(value, list), path, "expected a list"):
            return [_typed(v, choices[0], f"{path}[{i}]", problems) for i, v in enumerate(value)]
    elif len(choices) == 1:
        return _typed(value, choices[0], path, problems)
    elif isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        if problems.require(isinstance(value, dict), path, "expected a mapping of keys to values"):
            return _typed_fields(value, _fields_of(kind), path, problems)
    elif kind is bool:
        if problems.require(
            str(value).lower() in ("true", "false"), path, "expected true or false"
        ):
            return value.lower() == "true"
    elif kind is int or int in choices:
        if _WHOLE.fullmatch(str(value)):
            return int(value)
        problems.require(choices, path, f"expected a whole number, not {value!r}")
    return value


def _typed_fields(
    given: dict[str, Any], fields: dict[str, Any], path: str, problems: Problems
) -> dict[str, Any]:
    for key in given:
        problems.require(key in fields, f"{path}.{key}", f"unknown key{suggestion(key, fields)}")
    return {k: _typed(v, fields.get(k, str), f"{path}.{k}", problems) for k, v in given.items()}


@cache
def _fields_of(model: type[msgspec.Struct]) -> dict[str, Any]:
    return {field.encode_name: field.type for field in msgspec.structs.fields(model)}
