"""Works out where a PaaSTA instance may run, from its settings and the system's."""

from decimal import Decimal
from typing import Any, NamedTuple

from changeover.appfiles.foreign import Fields, items_of, text_of
from changeover.yamlfiles.documents import Node, file_error

_CALCULATED_FROM = ("extra_constraints", "deploy_blacklist", "deploy_whitelist", "pool")


class _DeployList(NamedTuple):
    """One entry of a blacklist, or a whole whitelist."""

    written: Node
    attribute: str
    values: list[str]
    allows: bool

    def passes(self, host: dict[str, Node]) -> bool:
        value = host[self.attribute].value if self.attribute in host else None
        return (value in self.values) == self.allows

    def constraint(self) -> Node:
        words = (self.attribute, "LIKE" if self.allows else "UNLIKE", "|".join(self.values))
        return self.written.holding(list(map(self.written.holding, words)))


def read_constraints(
    app: Fields, system: Fields, discover: str, size: Decimal, is_on_marathon: bool
) -> Node | list[Any]:
    if given := app.take("constraints"):
        for key in _CALCULATED_FROM:
            if app.take(key):
                app.warn(key, "is ignored, since `constraints` is set")
        return given
    lists = _deploy_lists(system, app)
    constraints: list[Any] = app.items("extra_constraints")
    if is_on_marathon and (count := _count_locations(app, system, discover, lists)):
        constraints.append([discover, "GROUP_BY", count])
    constraints += [each.constraint() for each in lists]
    constraints.append(app.standing_for("pool", ["pool", "LIKE", app.take("pool") or "default"]))
    if is_on_marathon and size <= system.number("auto_hostname_unique_size", -1):
        constraints.append(["hostname", "UNIQUE"])
    return constraints


def _count_locations(app: Fields, system: Fields, discover: str, lists: list[_DeployList]) -> int:
    """Of those that the instance may be deployed to."""
    hosts = [host.rest() for host in system.children("expected_slave_attributes")]
    allowed = [host for host in hosts if all(each.passes(host) for each in lists)]
    if hosts and not allowed:
        key = "deploy_whitelist" if any(each.allows for each in lists) else "deploy_blacklist"
        app.warn(key, "leaves no host among the system's expected_slave_attributes")
    located = [host[discover] for host in allowed or hosts if discover in host]
    return len({text_of(node, discover) for node in located} - {""})


def _deploy_lists(system: Fields, app: Fields) -> list[_DeployList]:
    lists = []
    for node in (*system.items("deploy_blacklist"), *app.items("deploy_blacklist")):
        attribute, value = _pair(node)
        lists.append(_DeployList(node, attribute, [text_of(value, node.where.key)], allows=False))
    for node in filter(None, (system.take("deploy_whitelist"), app.take("deploy_whitelist"))):
        attribute, values = _pair(node)
        choices = [text_of(value, node.where.key) for value in items_of(values, node.where.key)]
        lists.append(_DeployList(node, attribute, choices, allows=True))
    return lists


def _pair(node: Node) -> tuple[str, Node]:
    key = node.where.key
    if len(pair := items_of(node, key)) != 2:
        raise file_error(node.where, f"{key}: expected an attribute and what it is compared with")
    return text_of(pair[0], key), pair[1]
