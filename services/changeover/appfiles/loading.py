"""Loads the apps and budgets in what a user names, judging each file's format by its content."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from changeover import api
from changeover.appfiles.marathon import is_marathon, read_marathon
from changeover.appfiles.native import Entry, read_entry
from changeover.appfiles.paasta import soa
from changeover.appfiles.paasta.instances import read_instance, team_of
from changeover.specs.apps import in_dependency_order
from changeover.yamlfiles.documents import FileError, Location, Node, file_error, read_documents

_SUFFIXES = (".yaml", ".yml", ".json")
_MANIFEST = (
    "is a Kubernetes manifest, which changeover guards and does not apply; "
    "see `changeover guard check`"
)
_INSTANCE_KEYS = {"instances", "max_instances", "mem", "deploy_group", "cmd"}
_STRAY_INSTANCES = (
    f"holds PaaSTA instances, which are read only from a service's {soa.file_names('CLUSTER')}"
)


@dataclass
class Loaded:
    """All that was read.

    PaaSTA's instances stand or fall one by one, as they do there. Files do so together.
    """

    entries: list[Entry] = field(default_factory=list)  # Budgets, then apps by their dependencies.
    undeployed: list[str] = field(default_factory=list)
    failures: list[api.ReportDeployFailureRequest] = field(default_factory=list)
    instances: set[str] = field(default_factory=set)  # The names that came from soa-configs.


def load(names: Sequence[str], soa_dir: Path | None = None, cluster: str | None = None) -> Loaded:
    """Files, folders and `-`; or, in a soa-configs folder, SERVICE.INSTANCE and SERVICE."""
    loaded = Loaded()
    names = list(dict.fromkeys(names))
    if soa_dir is None and _are_instances(names, cluster):
        soa_dir = soa.DEFAULT_ROOT
    if soa_dir is not None:
        _load_soa(soa_dir, names, cluster, loaded)
        names = []
    problems: list[tuple[Location, str]] = []
    for name in names:
        with _collecting(problems):
            _load_path(name, cluster, loaded, problems)

    seen: dict[tuple[type, str], Entry] = {}
    for entry in loaded.entries:
        first = seen.setdefault((type(entry.message), entry.message.name), entry)
        if first is not entry:
            problems.append(
                (entry.where, f"{entry.message.name} is already defined at {first.where}")
            )
    if problems:
        manifests = [problem for problem in problems if problem[1] == _MANIFEST]
        raise FileError(
            [problem for problem in problems if problem[1] != _MANIFEST] + manifests[:1]
        )
    order = in_dependency_order(
        e.message for e in loaded.entries if isinstance(e.message, api.AppSpec)
    )
    budgets = [entry for entry in loaded.entries if isinstance(entry.message, api.Budget)]
    loaded.entries = budgets + [seen[api.AppSpec, name] for name in order]
    return loaded


def _are_instances(names: list[str], cluster: str | None) -> bool:
    is_no_file = all(
        n != "-" and "/" not in n and not n.endswith(_SUFFIXES) and not Path(n).exists()
        for n in names
    )
    return is_no_file and (cluster is not None or soa.DEFAULT_ROOT.is_dir())


def _load_path(
    name: str, cluster: str | None, loaded: Loaded, problems: list[tuple[Location, str]]
) -> None:
    path = Path(name)
    if name == "-" or not path.is_dir():
        if own_cluster := soa.cluster_of(path):
            folder = path.absolute().parent
            _load_soa(folder.parent, [folder.name], own_cluster, loaded, only_file=path.name)
        else:
            _load_file(name, loaded, problems)
    elif soa.is_service(path):
        _load_soa(path.resolve().parent, [path.resolve().name], cluster, loaded)
    elif files := [
        f
        for f in sorted(path.iterdir())
        if f.suffix.lower() in _SUFFIXES and not f.name.startswith(".")
    ]:
        for file in files:
            with _collecting(problems):
                _load_file(str(file), loaded, problems)
    elif any(map(soa.is_service, filter(Path.is_dir, path.iterdir()))):
        _load_soa(path, [], cluster, loaded)
    else:
        raise file_error(Location(name), f"holds no {', '.join(_SUFFIXES)} file")


def _load_file(file: str, loaded: Loaded, problems: list[tuple[Location, str]]) -> None:
    documents = read_documents(file)
    nodes = [n for d in documents for n in (d.value if isinstance(d.value, list) else [d])]
    if not nodes:
        raise file_error(Location(file), "holds no app")
    for node in nodes:
        with _collecting(problems):
            loaded.entries += _read_any(node)


def _read_any(document: Node) -> list[Entry]:
    keys = document.value if isinstance(document.value, dict) else {}
    if "apiVersion" in keys and "kind" in keys:
        raise file_error(document.where, _MANIFEST)
    if is_marathon(document):
        return read_marathon(document)
    settings = [node.value for key, node in keys.items() if not key.startswith(("x-", "_"))]
    if settings and all(
        isinstance(each, dict) and _INSTANCE_KEYS & each.keys() for each in settings
    ):
        raise file_error(document.where, _STRAY_INSTANCES)
    return [read_entry(document)]


def _load_soa(
    root: Path, names: Sequence[str], cluster: str | None, loaded: Loaded, only_file: str = ""
) -> None:
    if not root.is_dir():
        raise file_error(Location(str(root)), "no such soa-configs folder; name one with -d")
    configs = soa.SoaConfigs(root, only_file)
    cluster = cluster or configs.default_cluster(
        [n.partition(".")[0] for n in names] or configs.services()
    )
    names = names or [name for name in configs.services() if configs.has_cluster(name, cluster)]
    if not names:
        raise file_error(Location(str(root)), f"no service has a {soa.file_names(cluster)}")
    for asked in names:
        service, _, only = asked.partition(".")
        with _failing_alone(asked, cluster, loaded):
            for name in [only] if only else configs.instance_names(service, cluster):
                with _failing_alone(f"{service}.{name}", cluster, loaded) as failure:
                    instance = configs.instance(service, name, cluster)
                    with contextlib.suppress(FileError):
                        failure.monitoring.CopyFrom(team_of(instance))
                    loaded.entries.append(read_instance(instance))
                    loaded.instances.add(failure.name)


@contextlib.contextmanager
def _failing_alone(
    name: str, cluster: str, loaded: Loaded
) -> Iterator[api.ReportDeployFailureRequest]:
    failure = api.ReportDeployFailureRequest(name=name, cluster=cluster)
    try:
        yield failure
    except soa.NotDeployedError as error:
        loaded.undeployed.append(str(error))
    except FileError as error:
        failure.message = str(error)[:2000]
        loaded.failures.append(failure)


@contextlib.contextmanager
def _collecting(problems: list[tuple[Location, str]]) -> Iterator[None]:
    try:
        yield
    except FileError as error:
        problems += error.problems
