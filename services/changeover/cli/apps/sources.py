"""Reads what `apply`, `plan` and `render` are given, and fits it to the deployment."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from changeover import api
from changeover.appfiles.fitting import fit
from changeover.appfiles.loading import Loaded, load
from changeover.appfiles.native import Entry
from changeover.cli import completion
from changeover.cli.output import complain, one_line, say
from changeover.client import Client, NotDoneError, ServiceError
from changeover.specs.text import listed
from changeover.yamlfiles.documents import FileError


def reads_apps(command: Callable[..., None]) -> Callable[..., None]:
    """Hands the command what was loaded, and fails it afterwards if some instance did."""

    @click.argument(
        "names", metavar="FILE...|SERVICE.INSTANCE...", nargs=-1, shell_complete=completion.files
    )
    @click.option("-d", "--soa-dir", type=click.Path(path_type=Path), help="A soa-configs folder.")
    @click.option("-c", "--cluster", help="The PaaSTA cluster whose files to read.")
    @click.option("--without-images", is_flag=True, help="Run each command outside its image.")
    @functools.wraps(command)
    def read_then_run(
        names: tuple[str, ...],
        soa_dir: Path | None,
        cluster: str | None,
        without_images: bool,
        **rest: Any,
    ) -> None:
        if not names and soa_dir is None:
            raise click.UsageError("name a file, or a soa-configs folder with -d")
        loaded = load(names, soa_dir, cluster)
        for entry in loaded.entries:
            _warn(entry.warnings)
            if without_images and isinstance(entry.message, api.AppSpec):
                entry.message.task.ClearField("image")
                entry.message.task.ClearField("container")
        for note in loaded.undeployed:
            say(one_line(note), to_stderr=True)
        for failure in loaded.failures:
            complain(failure.message)
        command(loaded, **rest)
        if loaded.failures:
            raise NotDoneError(
                f"failed: {listed([failure.name for failure in loaded.failures], 20)}"
            )

    return read_then_run


def fit_to_clusters(loaded: Loaded, client: Client) -> None:
    """For apps in other people's formats, which were written for other clusters than these."""
    if not loaded.instances and not any(entry.optional for entry in loaded.entries):
        return
    clusters = client.cluster.ListClusters(api.ListClustersRequest()).clusters
    by_name = {cluster.name: cluster for cluster in clusters}
    default = next((cluster.name for cluster in clusters if cluster.is_default), "")
    for entry in loaded.entries:
        if isinstance(spec := entry.message, api.AppSpec):
            # A deployment with one cluster need not have named it as PaaSTA does.
            if len(clusters) == 1 and spec.name in loaded.instances:
                spec.cluster = clusters[0].name
            if cluster := by_name.get(spec.cluster or default):
                _warn(fit(entry, spec.task, cluster))


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(f"warning: {one_line(warning)}", to_stderr=True)


@contextlib.contextmanager
def sending(entry: Entry, loaded: Loaded) -> Iterator[None]:
    """Give what only the server can find wrong its file and line too."""
    try:
        try:
            yield
        except ServiceError as error:
            fields = [v._replace(field=v.field.removeprefix("spec.")) for v in error.violations]
            entry.binding.raise_for(fields)
            raise
    except (FileError, ServiceError) as error:
        spec = entry.message
        is_down = isinstance(error, ServiceError) and error.is_transient
        if is_down or not isinstance(spec, api.AppSpec) or spec.name not in loaded.instances:
            raise
        complain(str(error))
        loaded.failures.append(
            api.ReportDeployFailureRequest(
                name=spec.name,
                cluster=spec.cluster,
                message=str(error)[:2000],
                monitoring=spec.monitoring,
            )
        )
