"""Who depends on whom, indexed both ways, so that no change to one app has to look at all."""

from collections.abc import Iterable, Sequence

from changeover import api
from changeover.specs.apps import groups_of

_Index = dict[str, dict[str, None]]


class DependencyGraph:
    """A dependency is a name, which stands for the app of that name and for those under it."""

    def __init__(self, specs: Iterable[api.AppSpec]) -> None:
        self._dependencies: dict[str, Sequence[str]] = {}  # By app.
        self._members: _Index = {}  # By name: the apps that it stands for.
        self._dependents: _Index = {}  # By name: the apps that list it.
        for spec in specs:
            self.put(spec)

    def put(self, spec: api.AppSpec) -> None:
        name, dependencies = spec.name, spec.dependencies[:]
        if self._dependencies.get(name) != dependencies:
            self.remove(name)
            self._dependencies[name] = dependencies
            for index, keys in ((self._members, groups_of(name)), (self._dependents, dependencies)):
                for key in keys:
                    index.setdefault(key, {})[name] = None

    def remove(self, app: str) -> None:
        dependencies = self._dependencies.pop(app, ())
        for index, keys in ((self._members, groups_of(app)), (self._dependents, dependencies)):
            for key in keys:
                index.get(key, {}).pop(app, None)
                if not index.get(key):
                    index.pop(key, None)

    def depended_on(self, spec: api.AppSpec) -> dict[str, list[str]]:
        """The apps that each of its dependencies stands for."""
        return {
            wanted: [name for name in self._members.get(wanted, ()) if name != spec.name]
            for wanted in spec.dependencies
        }

    def dependents_of(self, app: str) -> list[str]:
        found = (name for group in groups_of(app) for name in self._dependents.get(group, ()))
        return [name for name in found if name != app]

    def could_share_a_circle_with(self, spec: api.AppSpec) -> list[str]:
        """The apps that depend on it, at any remove. None if it would depend on nothing new."""
        is_as_before = self._dependencies.get(spec.name) == spec.dependencies[:]
        if is_as_before or not any(self.depended_on(spec).values()):
            return []
        found, unvisited = dict[str, None](), [spec.name]
        while unvisited:
            fresh = [name for name in self.dependents_of(unvisited.pop()) if name not in found]
            found |= dict.fromkeys(fresh)
            unvisited += fresh
        return list(found)
