"""Whether an app may be applied: its spec by itself, on its cluster, and among other apps."""

from collections.abc import Mapping

from changeover import api
from changeover.bounce import OWNER
from changeover.bounce.apps.dependency_graph import DependencyGraph
from changeover.internal.v1.state_pb2 import AppState
from changeover.runtime.errors import refused
from changeover.runtime.mirror import ClusterMirror
from changeover.specs.apps import complete_app_spec, in_dependency_order
from changeover.specs.clusters import misfits
from changeover.specs.predicates import copy_of
from changeover.specs.text import suggestion
from changeover.specs.validation import Problems, invalid


def completed(given: api.AppSpec, known: AppState | None) -> api.AppSpec:
    spec = copy_of(given)
    if known and not spec.HasField("instances"):  # Whoever scales it has the last word.
        spec.instances = known.app.spec.instances
    with Problems("spec") as problems:
        complete_app_spec(spec, problems)
    return spec


def check_among(
    spec: api.AppSpec, states: Mapping[str, AppState], graph: DependencyGraph, mirror: ClusterMirror
) -> None:
    in_dependency_order(
        [*(states[n].app.spec for n in graph.could_share_a_circle_with(spec)), spec]
    )
    if spec.name not in states and any(task.owner != OWNER for task in mirror.tasks_of(spec.name)):
        raise refused("OTHER_OWNER", f"another scheduler runs tasks of an app named {spec.name}")


def fit_to_cluster(spec: api.AppSpec, mirror: ClusterMirror) -> None:
    """Name the default cluster in place, and refuse what the cluster could not honour."""
    clusters = mirror.clusters
    if spec.cluster and spec.cluster not in clusters:
        hint = suggestion(spec.cluster, clusters) or f"; the clusters are {', '.join(clusters)}"
        raise invalid("spec.cluster", f"there is no cluster {spec.cluster!r}{hint}")
    cluster = mirror.cluster_named(spec.cluster)
    spec.cluster = cluster.name
    with Problems("spec.task") as problems:
        for misfit in misfits(spec.task, cluster):
            problems.add(*misfit)
        if cluster.driver == "mesos" and any("/" in volume.path for volume in spec.task.volumes):
            problems.add("volumes", "Mesos mounts no volume whose path has a slash")
    if attribute := spec.sla.one_at_a_time:
        hosts = (host for host in mirror.hosts.values() if host.cluster == cluster.name)
        known = set[str]()
        for host in hosts:
            known.update(("hostname", *host.attributes))
            if attribute in known:
                return
        if known:
            lacks = f"no host has the attribute {attribute!r}{suggestion(attribute, known)}"
            raise invalid("spec.sla.one_at_a_time", lacks)
