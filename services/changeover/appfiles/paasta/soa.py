"""Finds things in a PaaSTA soa-configs folder, and in PaaSTA's system config."""

import contextlib
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from changeover.specs.text import suggestion
from changeover.yamlfiles.documents import FileError, Location, Node, file_error, read_documents

DEFAULT_ROOT = Path("/nail/etc/services")
_DEFAULT_SYSTEM_CONFIG = "/etc/paasta"
_MARATHON = "marathon"
# An instance that two of these files define is taken from the first.
_ENGINES = (_MARATHON, "kubernetes", "eks")


class NotDeployedError(Exception):
    """The instance is defined, but no image has been marked for it yet."""


@dataclass(frozen=True)
class Instance:
    """One instance's own settings, and the files that it shares with its service."""

    service: str
    name: str
    cluster: str
    settings: Node
    service_yaml: Node
    monitoring_yaml: Node
    smartstack_yaml: Node
    deployments_json: Node
    system: Node
    is_on_marathon: bool
    shadowed: Location | None  # A second definition, which is not used.


def merged(*layers: Node) -> Node:
    """Mappings merge, and any other later value replaces an earlier one."""
    result = layers[0]
    for layer in layers[1:]:
        if isinstance(result.value, dict) and isinstance(layer.value, dict):
            below = result.value
            above = {k: merged(below[k], v) if k in below else v for k, v in layer.value.items()}
            result = layer.holding(below | above)
        elif layer.value is not None or not isinstance(result.value, dict):
            result = layer
    return result


def cluster_of(file: Path) -> str | None:
    """If it is PaaSTA's file of instances: named like `marathon-CLUSTER.yaml`, and holding them."""
    engine, _, cluster = file.stem.partition("-")
    is_named = engine in _ENGINES and file.suffix == ".yaml" and file.is_file()
    return cluster if is_named and cluster and _holds_instances(file) else None


def _holds_instances(file: Path) -> bool:
    """Its name alone could be that of an app file or a manifest. PaaSTA's holds only mappings."""
    with contextlib.suppress(FileError):  # It is reported when the instances are read.
        for document in read_documents(str(file)):
            if not isinstance(document.value, dict):
                return False
            for name, node in document.value.items():
                is_wrapped_app = name == "app" and "id" in (node.value or ())
                is_anchor = name.startswith("_")
                if is_wrapped_app or not (is_anchor or isinstance(node.value, dict | None)):
                    return False
    return True


def is_service(folder: Path) -> bool:
    return any(map(cluster_of, folder.glob("*-*.yaml"))) or _describes_service(folder)


def _describes_service(folder: Path) -> bool:
    """Whether it has a service.yaml that is neither an app, a budget nor a manifest."""
    if not (file := folder / "service.yaml").exists():
        return False
    try:
        keys = _read_mapping(file).value or ()
    except FileError:
        return False
    return not any(key in keys for key in ("name", "budget", "id", "app", "apps", "groups", "kind"))


class SoaConfigs:
    """A soa-configs folder, with the system config. Each file is read once."""

    def __init__(self, root: Path, only_file: str = "") -> None:
        """With `only_file`, instances are taken from files of that name alone."""
        self.root = root
        self._only_file = only_file
        self._read = cache(_read_mapping)
        self._files = cache(self._find_files)
        folder = Path(os.environ.get("PAASTA_SYSTEM_CONFIG_DIR") or _DEFAULT_SYSTEM_CONFIG)
        files = sorted(file for file in folder.rglob("*.json") if os.access(file, os.R_OK))
        self._system = merged(Node({}, Location(str(folder))), *map(_read_mapping, files))

    def services(self) -> list[str]:
        folders = (folder for folder in self.root.iterdir() if folder.is_dir())
        return sorted(f.name for f in folders if self._files(f.name) or _describes_service(f))

    def default_cluster(self, services: list[str]) -> str:
        """The system config's, or else the only one that these services have files for."""
        named = self._system.value.get("cluster") if isinstance(self._system.value, dict) else None
        if named and isinstance(named.value, str):
            return named.value
        files = [file for service in services for file in self._files(service)]
        clusters = sorted(set(map(_cluster_in_name, files)))
        on_marathon = {_cluster_in_name(file) for file in files if _is_marathons(file)}
        if len(candidates := list(on_marathon) or clusters) == 1:
            return candidates[0]
        where = Location(str(self.root / services[0] if len(services) == 1 else self.root))
        if not clusters:
            raise file_error(where, f"has no {file_names('CLUSTER')}, so it defines no instance")
        raise file_error(where, f"has files for {', '.join(clusters)}; choose one with --cluster")

    def instance_names(self, service: str, cluster: str) -> list[str]:
        folder = self.root / service
        if "/" in service or not folder.is_dir():
            known = self.services() if self.root.is_dir() else []
            raise file_error(Location(str(folder)), f"no such service{suggestion(service, known)}")
        if cluster not in (clusters := self._clusters(service)):
            others = f"; it has files for {', '.join(clusters)}" if clusters else ""
            raise file_error(Location(str(folder)), f"has no {file_names(cluster)}{others}")
        return [name for name in self._instances(service, cluster) if not name.startswith("_")]

    def has_cluster(self, service: str, cluster: str) -> bool:
        return cluster in self._clusters(service)

    def instance(self, service: str, name: str, cluster: str) -> Instance:
        folder = self.root / service
        if name not in (names := self.instance_names(service, cluster)):
            where = Location(str(self._files_for(service, cluster)[0]))
            raise file_error(where, f"has no instance {name!r}{suggestion(name, names)}")
        settings, *others = self._instances(service, cluster)[name]
        return Instance(
            service,
            name,
            cluster,
            settings.holding({}) if settings.value is None else settings,
            self._read(folder / "service.yaml"),
            self._read(folder / "monitoring.yaml"),
            self._read(folder / "smartstack.yaml"),
            self._read(folder / "deployments.json"),
            self._system,
            _is_marathons(Path(settings.where.file)),
            others[0].where if others else None,
        )

    def _find_files(self, service: str) -> list[Path]:
        folder = self.root / service
        named = (file for engine in _ENGINES for file in folder.glob(f"{engine}-*.yaml"))
        named = (file for file in named if self._only_file in ("", file.name))
        # Here no marathon-CLUSTER.yaml is an app file, so a bad one is reported, not passed over.
        return [file for file in named if _is_marathons(file) or cluster_of(file)]

    def _files_for(self, service: str, cluster: str) -> list[Path]:
        return [file for file in self._files(service) if _cluster_in_name(file) == cluster]

    def _clusters(self, service: str) -> list[str]:
        return sorted(set(map(_cluster_in_name, self._files(service))))

    def _instances(self, service: str, cluster: str) -> dict[str, list[Node]]:
        """Each one's definitions."""
        found: dict[str, list[Node]] = {}
        for file in self._files_for(service, cluster):
            defined = self._read(file).value
            if isinstance(defined, dict):
                for name, settings in defined.items():
                    found.setdefault(name, []).append(settings)
        return found


def file_names(cluster: str) -> str:
    return f"marathon-{cluster}.yaml or kubernetes-{cluster}.yaml"


def _cluster_in_name(file: Path) -> str:
    return file.stem.partition("-")[2]


def _is_marathons(file: Path) -> bool:
    return file.name.startswith(f"{_MARATHON}-")


def _read_mapping(file: Path) -> Node:
    """A missing or empty file is an empty mapping."""
    documents = read_documents(str(file)) if file.exists() else []
    if len(documents) > 1:
        raise file_error(documents[1].where, "PaaSTA's files hold one document each")
    if documents and not isinstance(documents[0].value, dict):
        raise file_error(documents[0].where, "expected a mapping")
    return documents[0] if documents else Node({}, Location(str(file)))
