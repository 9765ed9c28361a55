"""Everything public that a program can name, as lines of text.

Each line is one thing that works. A later release may add lines, and must lose none.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import pkgutil
import tempfile
from pathlib import Path
from unittest import mock

import click

from changeover import api, client, v1
from changeover.appfiles.loading import load
from changeover.cli.main import cli
from changeover.internal.v1.config_pb2 import Config
from changeover.runtime.config.loading import read_config
from changeover.runtime.wire import SERVICES
from changeover.yamlfiles.documents import FileError

PUBLIC_MODULES = ("client", "fastcore", "specs.resources", "specs.variables")
_WRITTEN_WITHOUT_KEYS = ("Duration", "Struct", "Surge", "Constraint")


def surface():
    return {*commands(cli, "changeover"), *file_keys(), *python_names()}


# Commands


def commands(command, path):
    yield f"command {path}"
    options = [each for each in command.params if isinstance(each, click.Option)]
    for option in options:
        for flag in (*option.opts, *option.secondary_opts):
            yield f"flag {path} {flag}" + ("" if option.is_flag else " VALUE")
            if option.multiple:
                yield f"flag {path} {flag}, repeated"
    for parameter in command.params:
        for choice in getattr(parameter.type, "choices", ()):
            yield f"choice {path} {parameter.opts[-1] if parameter in options else 'ARG'} {choice}"

    # A newly required flag or argument takes away one of these lines.
    required = [option.opts[-1] for option in options if option.required]
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    words = ["ARG..." if argument.nargs < 0 else "ARG" for argument in arguments]
    for count in range(sum(argument.required for argument in arguments), len(words) + 1):
        yield " ".join(["usage", path, *required, *words[:count]])
    if words[-1:] == ["ARG..."]:
        yield " ".join(["usage", path, *required, *words[:-1], "ARG"])
    if isinstance(command, click.Group):
        if command.invoke_without_command:
            yield f"command {path}, alone"
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), f"{path} {name}")


# Keys of files


def file_keys():
    """The messages only suggest keys. One counts if the reader of files then knows it."""
    app = [
        path[1:] if path[0] == "task" else path
        for path in _paths(api.AppSpec.DESCRIPTOR)
        if path != ("task",)
    ]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "file.json")
        for kind, read, base, paths in (
            ("app-key", _load, {"name": "a"}, [*app, ("resources", "gpus")]),
            ("budget-key", _load, {"budget": "a"}, _paths(api.Budget.DESCRIPTOR)),
            ("config-key", read_config, {}, _paths(Config.DESCRIPTOR)),
        ):
            for path in paths:
                file.write_text(json.dumps(base | _document(path)))
                if _is_known(read, file):
                    yield f"{kind} {'.'.join(path)}"


def _load(file):
    load([str(file)])


def _is_known(read, file):
    try:
        read(file)
    except FileError as error:
        return not any(words in str(error) for words in ("unknown key", "is not one of"))
    return True


def _paths(message):
    """`[]` stands for an item of a list, `*` for a key of one's choice, and `=` leads a value."""
    for field in message.fields:
        path = (field.name.removesuffix("_bytes"),)
        yield path
        if field.message_type and field.message_type.GetOptions().map_entry:
            path, field = (*path, "*"), field.message_type.fields_by_name["value"]
        elif field.is_repeated:
            path = (*path, "[]")
        if field.enum_type:
            unspecified, *values = (value.name for value in field.enum_type.values)
            prefix = unspecified.removesuffix("UNSPECIFIED")
            yield from ((*path, f"={value.removeprefix(prefix).lower()}") for value in values)
        elif field.message_type and field.message_type.name not in _WRITTEN_WITHOUT_KEYS:
            yield from ((*path, *rest) for rest in _paths(field.message_type))


def _document(path):
    if not path:
        return None
    if path[0].startswith("="):
        return path[0][1:]
    return [_document(path[1:])] if path[0] == "[]" else {path[0]: _document(path[1:])}


# Python


def python_names():
    # What is inside generated classes follows from the protos, which buf checks.
    generated = [f"v1.{module.name}" for module in pkgutil.iter_modules(v1.__path__)]
    for path in ("api", *generated):
        for name, value in vars(importlib.import_module(f"changeover.{path}")).items():
            is_ours = not inspect.ismodule(value) and not name.startswith(("_", "GRPC_"))
            if is_ours and name not in ("DESCRIPTOR", "first_version_is_lower"):
                yield f"python changeover.{path}.{name}"
    for path in PUBLIC_MODULES:
        module = importlib.import_module(f"changeover.{path}")
        for name in _exported(module):
            yield from _uses_of(getattr(module, name), f"changeover.{path}.{name}")
    for instance in (
        client.Client(dict.fromkeys(SERVICES, "unused"), "", connect=mock.Mock()),
        client.ServiceError(client.Code.INTERNAL, ""),
        client.NotDoneError(""),
    ):
        for name in _public(vars(instance)):
            yield f"python changeover.client.{type(instance).__name__}.{name}"


def _public(names):
    return [name for name in names if not name.startswith("_")]


def _exported(module):
    if hasattr(module, "__all__"):
        return [name for name in module.__all__ if hasattr(module, name)]
    return [
        name
        for name in _public(vars(module))
        if getattr(getattr(module, name), "__module__", None) == module.__name__
    ]


def _uses_of(value, path):
    yield f"python {path}"
    if inspect.isclass(value):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        yield from (f"python {path}.{name}" for name in _public(each.name for each in fields))
        if issubclass(value, enum.Enum):
            yield from (f"python {path}.{name}" for name in value.__members__)
            return
        for owner in value.__mro__:
            if owner.__module__.startswith("changeover."):
                for name in _public(vars(owner)):
                    yield from _uses_of(getattr(value, name), f"{path}.{name}")
    if callable(value):
        yield from _calls_of(value, path)


def _calls_of(function, path):
    """A parameter that is renamed, moved, dropped or newly required takes a line away."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # A compiled constructor has no signature to read.
        return
    by_place = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    by_name = [p for p in parameters if p.kind == p.KEYWORD_ONLY]
    required = [f"{p.name}=" for p in by_name if p.default is p.empty]
    for count in range(sum(p.default is p.empty for p in by_place), len(by_place) + 1):
        yield f"python {path}({', '.join([*(p.name for p in by_place[:count]), *required])})"
    for parameter in (*by_place, *by_name):
        if parameter.kind != parameter.POSITIONAL_ONLY:
            yield f"python {path}(..., {parameter.name}=)"
