"""What Tab offers in a shell: the names that the deployment knows, and files."""

from collections.abc import Callable, Iterable

import click
from click.shell_completion import CompletionItem, get_completion_class

from changeover import api
from changeover.cli.options import LocalCommand, client_tls, shared
from changeover.cli.output import natural, say
from changeover.client import Client
from changeover.client.location import locate

Names = Callable[[Client], Iterable[str]]
Completer = Callable[[click.Context, click.Parameter, str], list[str]]

_PATIENCE_SECONDS = 2


@click.command(cls=LocalCommand)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, apps, hosts and tasks in a shell.

    \b
    In ~/.bashrc:   eval "$(changeover completion bash)"
    In ~/.zshrc:    autoload -U compinit; compinit
                    eval "$(changeover completion zsh)"
    In config.fish: changeover completion fish | source
    """
    kind = get_completion_class(shell)
    assert kind
    say(kind(context.find_root().command, {}, "changeover", "_CHANGEOVER_COMPLETE").source())


def files(_: click.Context, __: click.Parameter, typed: str) -> list[CompletionItem]:
    """Leaves it to the shell."""
    return [CompletionItem(typed, type="file")]


def _from_deployment(*sources: Names) -> Completer:
    def complete(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
        try:
            with context.scope(cleanup=False), _connect() as client:
                names = {name for source in sources for name in source(client)}
        except Exception:  # Whatever is wrong, an error must not land in the line being typed.
            return []
        if parameter.nargs < 0:
            names.difference_update(context.params.get(str(parameter.name)) or ())
        return sorted((name for name in names if name.startswith(typed)), key=natural)

    return complete


def _connect() -> Client:
    found = locate(shared("address"), shared("config"), shared("token_file"), client_tls())
    return Client(
        found.addresses, found.token, tls=found.tls, timeout=_PATIENCE_SECONDS, retry_for=0
    )


def _apps(client: Client) -> Iterable[str]:
    """Their SLA records are small, and take in guarded workloads and other schedulers' apps."""
    pages = client.pages(client.sla.ListAppRecords, api.ListAppRecordsRequest())
    return (record.app for page in pages for record in page.records)


def _hosts(client: Client) -> Iterable[str]:
    pages = client.pages(client.cluster.ListHosts, api.ListHostsRequest())
    return (usage.host.name for page in pages for usage in page.hosts)


def _closed_hosts(client: Client) -> Iterable[str]:
    pages = client.pages(client.bounce.ListDrains, api.ListDrainsRequest())
    return (drain.host for page in pages for drain in page.drains)


def _tasks(client: Client) -> Iterable[str]:
    """One page, since a large cluster has too many to wait for."""
    page = client.cluster.ListTasks(api.ListTasksRequest(page_size=5000))
    return (task.id for task in page.tasks)


def _runs(client: Client) -> Iterable[str]:
    pages = client.pages(client.maintenance.ListRuns, api.ListRunsRequest())
    return (run.spec.name for page in pages for run in page.runs)


def _versions(client: Client) -> Iterable[str]:
    request = api.ListRolloutsRequest(name=click.get_current_context().params["app"])
    return client.bounce.ListRollouts(request).versions


apps = _from_deployment(_apps)
hosts = _from_deployment(_hosts)
apps_and_hosts = _from_deployment(_apps, _hosts)
closed_hosts = _from_deployment(_closed_hosts)
tasks = _from_deployment(_tasks)
runs = _from_deployment(_runs)
versions = _from_deployment(_versions)
