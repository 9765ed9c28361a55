"""Reads and writes our own format: a Budget, or an AppSpec with its task's keys at the top."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from changeover import api
from changeover.appfiles.pods import type_template
from changeover.specs.apps import complete_app_spec
from changeover.specs.policies import check_budget, complete_policy
from changeover.specs.tasks import MAX_INSTANCES, MAX_PORTS, port_count
from changeover.specs.validation import Problems
from changeover.specs.variables import overridden_variables
from changeover.yamlfiles.binding import Binding, Shape, key_of, to_document
from changeover.yamlfiles.documents import Location, Node

_TASK_KEYS = [key_of(field) for field in api.TaskSpec.DESCRIPTOR.fields]
# What people know these keys as from Kubernetes, Nomad, Compose and Marathon.
_APP_SYNONYMS = {
    "replicas": "instances",
    "count": "instances",
    "cmd": "command",
    "environment": "env",
    "cpu": "resources.cpus",
    "cpus": "resources.cpus",
    "mem": "resources.memory",
    "memory": "resources.memory",
    "ports": "resources.ports",
    "livenessProbe": "health_check",
    "readinessProbe": "readiness_checks",
    "depends_on": "dependencies",
}
# Marathon's names for what hosts here have as `hostname`, and as attributes.
_AT_FIELDS = ("@hostname", "@zone", "@region")


@dataclass(frozen=True)
class Entry:
    """One app or budget, with its defaults filled in, and the lines that it came from.

    An omitted `instances` stays unset, since only the server knows the size to keep.
    """

    message: api.AppSpec | api.Budget
    binding: Binding
    where: Location
    warnings: Sequence[str] = ()
    # Fields of the task that a translation added, and that a cluster may go without.
    optional: Collection[str] = ()


def _entries(node: Node) -> dict[str, Node]:
    if not isinstance(node.value, dict):
        raise ValueError("expected a mapping of keys to values")
    return dict(node.value)


def _expand_app(node: Node) -> Node:
    # A key that starts with `x-` or `_` is there to hold an anchor.
    entries = {k: v for k, v in _entries(node).items() if not k.startswith(("x-", "_"))}
    if "task" in entries:
        raise ValueError("write the keys under `task` at the top level instead")
    task = {key: entries.pop(key) for key in _TASK_KEYS if key in entries}
    return node.holding({**entries, "task": node.holding(task)})


def _shorten_app(fields: dict[str, Any]) -> dict[str, Any]:
    first = {key: fields.pop(key) for key in ("name", "instances") if key in fields}
    task = fields.pop("task", {})
    return {**first, **task, **{key: value for key, value in fields.items() if value != {}}}


def _expand_resources(node: Node) -> Node:
    entries = _entries(node)
    if gpus := entries.pop("gpus", None):
        others = _entries(entries["scalars"]) if "scalars" in entries else {}
        if others.get("gpus", gpus).value != gpus.value:
            raise ValueError("`gpus` and `scalars.gpus` disagree; keep one")
        entries["scalars"] = gpus.holding({**others, "gpus": gpus})
    return node.holding(entries)


def _expand_surge(node: Node) -> Node:
    if not isinstance(node.value, str):
        raise ValueError("expected a count such as 2, or a percentage such as 25%")
    return node.holding({"percentage" if node.value.strip().endswith("%") else "count": node})


def _expand_step(node: Node) -> Node:
    entries = _entries(node)
    if unknown := entries.keys() - {"instances", "hold"}:
        raise ValueError(f"unknown key {min(unknown)!r}; a step has `instances` and `hold`")
    if size := entries.pop("instances", None):
        entries |= _entries(_expand_surge(size))
    if "hold" in entries and entries["hold"].value == "manual":
        entries["manual"] = entries.pop("hold").holding("true")
    return node.holding(entries)


def _shorten_step(fields: dict[str, Any]) -> dict[str, Any]:
    return {"instances": _shorten_surge(fields), "hold": fields.get("hold", "manual")}


def _shorten_surge(fields: dict[str, Any]) -> Any:
    return fields["count"] if "count" in fields else f"{fields['percentage']}%"


def _expand_constraint(node: Node) -> Node:
    if not isinstance(node.value, list) or len(node.value) not in (2, 3):
        raise ValueError("expected [attribute, OPERATOR] or [attribute, OPERATOR, value]")
    attribute, *rest = node.value
    if isinstance(attribute.value, str) and attribute.value in _AT_FIELDS:
        attribute = attribute.holding(attribute.value.removeprefix("@"))
    keys = ("attribute", "operator", "value")
    return node.holding(dict(zip(keys, (attribute, *rest), strict=False)))


def _shorten_constraint(fields: dict[str, str]) -> list[str]:
    return list({**fields, "operator": fields["operator"].upper()}.values())


def _expand_budget(node: Node) -> Node:
    entries = _entries(node)
    if "name" in entries:
        raise ValueError("a budget's name goes under `budget`")
    return node.holding({"name": entries.pop("budget"), **entries})


_SHAPES = {
    "AppSpec": Shape(_expand_app, _shorten_app, other_keys=_TASK_KEYS, synonyms=_APP_SYNONYMS),
    "Resources": Shape(
        _expand_resources,
        lambda fields: fields,
        other_keys=["gpus"],
        synonyms={"cpu": "cpus", "mem": "memory"},
    ),
    "Surge": Shape(_expand_surge, _shorten_surge),
    "CanaryStep": Shape(_expand_step, _shorten_step),
    "Constraint": Shape(_expand_constraint, _shorten_constraint),
    "Coordinator": Shape(
        lambda node: node.holding({"url": node}) if isinstance(node.value, str) else node,
        lambda fields: fields,
    ),
    "Budget": Shape(_expand_budget, lambda fields: {"budget": fields.pop("name"), **fields}),
}


def read_entry(document: Node) -> Entry:
    binding = Binding(document, _SHAPES, "task.")
    if isinstance(document.value, dict) and "budget" in document.value:
        return Entry(_read_budget(binding), binding, document.where)
    spec = _read_app(binding)
    warnings = [f"{binding.where(field)}: {text}" for field, text in _surprises(spec.task)]
    return Entry(spec, binding, document.where, warnings)


def _read_budget(binding: Binding) -> api.Budget:
    budget, problems = api.Budget(), Problems()
    binding.read_into(budget)
    check_budget(budget, problems)
    binding.raise_for(problems.found)
    return budget


def _read_app(binding: Binding) -> api.AppSpec:
    spec, problems = api.AppSpec(), Problems()
    binding.read_into(spec)
    if spec.task.HasField("pod_template"):
        type_template(spec.task, problems.under("task"))
        binding.raise_for(problems.found)
    has_size = spec.HasField("instances")
    if not has_size:  # Judge the rest at the least size that it could be right for.
        spec.instances = min(max(spec.sla.count, 1), MAX_INSTANCES)
    complete_app_spec(spec, problems)
    binding.raise_for(problems.found)
    if not has_size:
        spec.ClearField("instances")
    return spec


def _surprises(task: api.TaskSpec) -> Iterator[tuple[str, str]]:
    """What is legal, and does not do what it seems to. Each comes with its field."""
    for name in overridden_variables(task):
        way_out = "; see resources.fixed_ports" if name.startswith("PORT") else ""
        yield f"task.env[{name}]", f"env.{name}: is ignored: changeover sets it{way_out}"
    if (ports := port_count(task)) > MAX_PORTS:
        text = f"resources: {ports} ports in all, fixed and free, are over the limit of {MAX_PORTS}"
        yield "task.resources", text


def read_policy(document: Node) -> api.SlaPolicy:
    """An app file's `sla` by itself, for an app whose size may change."""
    policy, binding, problems = api.SlaPolicy(), Binding(document, _SHAPES), Problems()
    binding.read_into(policy)
    complete_policy(policy, None, problems)
    binding.raise_for(problems.found)
    return policy


def document_of(message: api.AppSpec | api.Budget) -> dict[str, Any]:
    document: dict[str, Any] = to_document(message, _SHAPES)
    return document
