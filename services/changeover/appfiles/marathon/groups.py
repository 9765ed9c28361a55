"""Finds the apps in a Marathon definition, with their full ids and inherited dependencies."""

import posixpath
from collections.abc import Iterator

from changeover.appfiles.foreign import Fields, Notes, text_of
from changeover.appfiles.marathon.apps import REPORTED, name_of, read_app
from changeover.appfiles.native import Entry
from changeover.yamlfiles.documents import Node, file_error


def is_marathon(document: Node) -> bool:
    keys = document.value if isinstance(document.value, dict) else {}
    return any(key in keys for key in ("id", "app", "apps", "groups")) and not (
        "name" in keys or "budget" in keys
    )


def read_marathon(document: Node) -> list[Entry]:
    if isinstance(document.value, dict) and list(document.value) == ["app"]:
        document = document.value["app"]  # As GET /v2/apps/ID wraps it.
    found = list(_apps_in(document, "/", [], Notes()))
    if not found:
        raise file_error(document.where, "holds no app")
    ids = [app_id for app_id, *_ in found]
    return [
        read_app(fields, app_id, [_resolve(*each, ids) for each in needs], notes)
        for app_id, fields, needs, notes in found
    ]


_Need = tuple[str, str]  # A dependency as written, and the id of whatever declared it.


def _apps_in(
    node: Node, parent: str, inherited: list[_Need], notes: Notes
) -> Iterator[tuple[str, Fields, list[_Need], Notes]]:
    is_group = isinstance(node.value, dict) and bool({"apps", "groups", "pods"} & node.value.keys())
    fields = Fields(node, "", notes)
    if not is_group and "id" not in fields:
        raise file_error(node.where, "id: is required")
    own_id = posixpath.normpath(posixpath.join(parent, fields.text("id")))
    needs = inherited + [(text_of(n, "dependencies"), own_id) for n in fields.items("dependencies")]
    if not is_group:
        yield own_id, fields, needs, notes
        return
    fields.refuse("pods", "pods are not supported")
    members = [*fields.items("apps"), *fields.items("groups")]
    fields.finish({"enforceRole": "changeover has no roles"}, REPORTED)
    for index, member in enumerate(members):  # The group's own warnings go with its first app.
        yield from _apps_in(member, own_id, needs, Notes() if index else notes)


def _resolve(written: str, declared_by: str, ids: list[str]) -> str:
    """Against the parent; or, as Marathon's own examples write `../`, against the id itself."""
    readings = [
        posixpath.normpath(posixpath.join(base, written))
        for base in (posixpath.dirname(declared_by), declared_by)
    ]
    in_file = (path for path in readings if any(f"{each}/".startswith(f"{path}/") for each in ids))
    return name_of(next(in_file, readings[0]))
