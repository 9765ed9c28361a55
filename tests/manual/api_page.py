"""Writes the reference of calls and messages, from the descriptor set and the services' grants."""

import importlib
from importlib import resources

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet

from changeover.runtime.auth.roles import ROLES, is_write, roles_for
from changeover.runtime.wire import DEFAULT_PORT, SERVICES
from tests.manual.markdown import anchor, opening, page, prose, table

PACKAGE = "changeover.v1"
INTRODUCTION = f"""\
Everything here is in the package `{PACKAGE}`. Read [The API](../api.md) first, for tokens, retries,
paging and watches. [Error reasons](errors.md) lists the ways in which a call can fail."""


def render():
    protoset = (resources.files(PACKAGE) / "api.protoset").read_bytes()
    files = [f for f in FileDescriptorSet.FromString(protoset).file if f.package == PACKAGE]
    sources = [Source(file) for file in sorted(files, key=lambda file: file.name)]
    served = _served()
    blocks = opening("Calls and messages", "protos/changeover/v1", INTRODUCTION)
    ports = [(_link(name), ", ".join(each.ports)) for name, each in served.items()]
    blocks.append(table(("Service", "Default port"), ports))
    for name, each in served.items():
        source = next(s for s in sources if s.file.name == each.descriptor.file.name)
        blocks += [f"## {name}", *source.service(each)]
    for source in sources:
        blocks += source.types()
    return page(blocks)


class Served:
    """A gRPC service, with the ports that it is on and the grants that hold there."""

    def __init__(self, descriptor, grants):
        self.descriptor, self.grants, self.ports = descriptor, grants, []


def _served():
    served = {}
    for port, name in enumerate(SERVICES, DEFAULT_PORT):
        definition = importlib.import_module(f"changeover.{name}.service").DEFINITION
        for each in definition.apis:
            served.setdefault(each.name, Served(each, definition.grants)).ports.append(str(port))
    return dict(sorted(served.items()))


class Source:
    """One proto file, with its comments."""

    def __init__(self, file):
        self.file = file
        self._comments = {
            tuple(each.path): prose(each.leading_comments + each.trailing_comments)
            for each in file.source_code_info.location
        }

    def _members(self, parent, field, path=()):
        """Each entry of a descriptor's list, with the path that its comment is filed under."""
        number = parent.DESCRIPTOR.fields_by_name[field].number
        return [(each, (*path, number, index)) for index, each in enumerate(getattr(parent, field))]

    def service(self, served):
        service, path = self._members(self.file, "service")[served.descriptor.index]
        rows = []
        for method, at in self._members(service, "method", path):
            live = served.descriptor.methods_by_name[method.name]
            stream = "stream of " if method.server_streaming else ""
            types = f"{_link(method.input_type, 'request')}, "
            types += f"{stream}{_link(method.output_type, 'responses' if stream else 'response')}"
            access = "Writes" if is_write(live) else "Reads"
            who = _who(roles_for(live, served.grants))
            rows.append((f"`{method.name}`", self._comments[at], types, f"{access}; {who}"))
        return [self._comments[path], table(("Call", "Does", "Messages", "Who may"), rows)]

    def types(self):
        name = self.file.name
        yield f"## {name.rpartition('/')[2]}"
        yield f"From [{name}](../../protos/{name})."
        yield from self._types_in(self.file, "message_type", (), "")

    def _types_in(self, parent, messages, path, prefix):
        for message, at in self._members(parent, messages, path):
            if not message.options.map_entry:
                yield from (f"### {prefix}{message.name}", self._comments[at])
                yield self._fields(message, at)
                yield from self._types_in(message, "nested_type", at, f"{prefix}{message.name}.")
        for enum, at in self._members(parent, "enum_type", path):
            values = self._members(enum, "value", at)
            rows = [(f"`{value.name}`", self._comments[where]) for value, where in values]
            yield from (f"### {prefix}{enum.name}", self._comments[at])
            yield table(("Value", "Meaning"), rows)

    def _fields(self, message, path):
        rows = []
        for field, at in self._members(message, "field", path):
            kind = _field_type(field, message)
            if field.HasField("oneof_index") and not field.proto3_optional:
                kind += f", in the oneof `{message.oneof_decl[field.oneof_index].name}`"
            rows.append((f"`{field.name}`", kind, self._comments[at]))
        return table(("Field", "Type", "Meaning"), rows) if rows else "It has no fields."


def _who(roles):
    if set(ROLES) <= set(roles):
        return "any role"
    return ", ".join(role for role in roles if role in ROLES) or "only changeover's services"


def _field_type(field, message):
    for entry in message.nested_type:
        if entry.options.map_entry and field.type_name.endswith(f".{message.name}.{entry.name}"):
            return "map of " + " to ".join(_field_type(each, entry) for each in entry.field)
    scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    kind = _link(field.type_name) if field.type_name else scalar
    if field.label == FieldDescriptorProto.LABEL_REPEATED:
        return f"repeated {kind}"
    return f"optional {kind}" if field.proto3_optional else kind


def _link(full_name, text=""):
    if full_name.startswith(".google."):
        return full_name.removeprefix(".")
    name = full_name.removeprefix(f".{PACKAGE}.")
    return f"[{text or name}](#{anchor(name)})"
