"""Commands about the Kubernetes workloads that changeover guards, or could."""

import asyncio
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import click

from changeover import api
from changeover.cli import completion
from changeover.cli.options import FILE, Group, LocalCommand, connect, json_option
from changeover.cli.output import one_line, say, say_json, say_table, waits_for
from changeover.client import Client, Code, NotDoneError, ServiceError
from changeover.internal.v1.kubernetes_pb2 import KubernetesConfig
from changeover.specs.text import counted, listed, word


@click.group(cls=Group, invoke_without_command=True)
@json_option
@click.pass_context
def guard(context: click.Context, as_json: bool) -> None:
    """List the guarded Deployments and StatefulSets, and the moves under way."""
    if context.invoked_subcommand:
        context.meta["as_json"] = as_json
        return
    statuses = guarded_workloads(connect())
    (say_json if as_json else say_in_full)(statuses)


def guarded_workloads(client: Client) -> list[api.GuardStatus]:
    pages = client.pages(client.guard.ListGuardedWorkloads, api.ListGuardedWorkloadsRequest())
    try:
        return [status for page in pages for status in page.workloads]
    except ServiceError as error:
        if error.code != Code.UNIMPLEMENTED:  # An earlier release, which guards nothing.
            raise
        return []


def guarded_workload(client: Client, app: str) -> api.GuardStatus | None:
    try:
        return client.guard.GetGuardedWorkload(api.GetGuardedWorkloadRequest(app=app)).status
    except ServiceError as error:
        if error.code not in (Code.NOT_FOUND, Code.UNIMPLEMENTED):
            raise
        return None


def say_in_full(statuses: Sequence[api.GuardStatus]) -> None:
    say_workloads(statuses)
    if moves := [move for status in statuses for move in status.moves]:
        say()
        _say_moves(moves)
    warned: dict[str, list[str]] = {}
    for status in statuses:
        for warning in status.workload.warnings:
            warned.setdefault(warning, []).append(status.workload.app)
    for warning, apps in warned.items():
        say(f"warning: {listed(apps)}: {one_line(warning)}", to_stderr=True)


def say_workloads(statuses: Sequence[api.GuardStatus]) -> None:
    say_table(
        ("guarded", "kind", "method", "available", "floor", "floor from", "waiting for"),
        (
            (
                status.workload.app,
                status.workload.kind,
                word(api.GuardedWorkload.Method, status.workload.method),
                f"{status.available}/{status.workload.size}",
                status.floor,
                status.workload.floor_source,
                waits_for(status.blockers),
            )
            for status in statuses
        ),
        if_empty="no workload is guarded; label a namespace `changeover/guard=enabled`",
    )


def _say_moves(moves: Sequence[api.Move]) -> None:
    say_table(
        ("leaving", "host", "for", "stage"),
        (
            (m.task_id, m.host, word(api.Cause, m.cause), word(api.Move.Stage, m.stage))
            for m in moves
        ),
        if_empty="",
    )


@guard.command(cls=LocalCommand)
@click.argument("paths", metavar="[PATH]...", nargs=-1, shell_complete=completion.files)
@click.option("--kubeconfig", type=FILE, help="Default: KUBECONFIG, or else ~/.kube/config.")
@click.option("--context", "kube_context", default="", help="Default: the file's current one.")
@json_option
@click.pass_context
def check(
    context: click.Context,
    paths: tuple[str, ...],
    kubeconfig: Path | None,
    kube_context: str,
    as_json: bool,
) -> None:
    """Say what a drain would do to each workload. It needs no server, and changes nothing.

    It reads manifests (files, folders, or - for standard input), or with no PATH, the
    kubeconfig's cluster.
    """
    # These bring libraries that are slow to import, and of no use to other commands.
    from changeover.cluster.drivers.kubernetes.api_client import ApiError
    from changeover.cluster.drivers.kubernetes.guard import check as checking

    if paths and (kubeconfig or kube_context):
        raise click.UsageError("give manifests or a cluster, not both")
    if paths:
        found = checking.read_manifests(paths)
    else:
        config = KubernetesConfig(kubeconfig_file=_chosen(kubeconfig), context=kube_context)
        try:
            found = asyncio.run(checking.read_cluster(config))
        except ApiError as error:
            raise NotDoneError(f"the cluster cannot be read: {error}") from None
    checked = checking.check(found)
    if as_json or context.meta.get("as_json"):
        say_json([dataclasses.asdict(each) for each in checked])
        return
    for each in checked:
        how = f"gate only, as {each.reason}" if each.reason else "replaced first"
        say(one_line(f"{each.kind} {each.namespace}/{each.name}: {how}"))
        say(one_line(f"  floor {each.floor} of {each.replicas}, from {each.floor_source}"))
        for finding in each.findings:
            say(f"  - {one_line(finding)}")
        say()
    first = sum(not each.reason for each in checked)
    methods = f"{first} replaced first, {len(checked) - first} gate only"
    totals = f"{counted(len(checked), 'workload')}: {methods}"
    say(totals if checked else "no Deployment or StatefulSet was found")


def _chosen(kubeconfig: Path | None) -> str:
    """As kubectl chooses, except that of several files in KUBECONFIG only the first is read."""
    if kubeconfig:
        candidates = [str(kubeconfig)]
    else:
        named = os.environ.get("KUBECONFIG") or str(Path.home() / ".kube/config")
        candidates = named.split(os.pathsep)
    found = next((name for name in candidates if Path(name).is_file()), "")
    if not found and (kubeconfig or "KUBERNETES_SERVICE_HOST" not in os.environ):
        raise click.UsageError(f"there is no kubeconfig at {candidates[0]}; name one, or a PATH")
    return found
