"""Every command, by the job that it is for. One is imported only when it is run."""

import importlib
from typing import NamedTuple

import click
from click.shell_completion import CompletionItem

from changeover.cli.shared_options import CONNECTION, VERBOSE, HasSharedOptions


class Entry(NamedTuple):
    """A command's name, its module under `changeover.cli`, and its line in the help."""

    name: str
    module: str
    summary: str


JOBS = {
    "Get started": [
        Entry("demo", "demo", "Watch a bounce, a drain and a rollback under traffic."),
        Entry("up", "running", "Run all the services on this machine."),
        Entry("down", "running", "Stop them, and the local tasks."),
        Entry("completion", "completion", "Set up Tab completion in your shell."),
    ],
    "Deploy": [
        Entry("apply", "apps.files", "Deploy apps and budgets from files."),
        Entry("plan", "apps.files", "Show what applying would do, step by step."),
        Entry("render", "apps.files", "Print files' apps, with every default filled in."),
        Entry("scale", "apps.steer", "Change an app's size."),
        Entry("restart", "apps.steer", "Replace every task of an app."),
        Entry("replace", "apps.steer", "Replace one task."),
        Entry("run", "apps.one_offs", "Run a command once, as an app would."),
        Entry("one-offs", "apps.one_offs", "List such commands, or cancel one."),
        Entry("delete", "apps.steer", "Stop an app's tasks and forget it."),
        Entry("undelete", "apps.steer", "Bring back a deleted app whose data is still kept."),
    ],
    "Steer a rollout": [
        Entry("wait", "apps.rollouts", "Wait for an app's last change."),
        Entry("pause", "apps.steer", "Hold a rollout."),
        Entry("resume", "apps.steer", "Let it go on."),
        Entry("promote", "apps.rollouts", "End the hold of a canary's step."),
        Entry("pulse", "apps.steer", "Keep a rollout that has a pulse_timeout going."),
        Entry("abort", "apps.steer", "End a rollout where it stands."),
        Entry("rollback", "apps.steer", "Return to an earlier version."),
    ],
    "See what is going on": [
        Entry("status", "views.status", "Show everything at a glance, or one app and its tasks."),
        Entry("web", "web", "Serve the web page."),
        Entry("explain", "views.status", "Say why an app or a host is waiting."),
        Entry("alerts", "views.alerts", "List the alerts that are firing."),
        Entry("logs", "views.tails", "Print the output of tasks."),
        Entry("events", "views.tails", "Show what the services did, and why."),
        Entry("history", "views.status", "List an app's rollouts."),
        Entry("diff", "views.specs", "Show how two versions of an app differ."),
        Entry("export", "views.specs", "Print apps' live specs, as a file."),
        Entry("endpoints", "views.status", "Print the addresses at which an app is serving."),
        Entry("guard", "views.guard", "List the guarded Kubernetes workloads, or check some."),
    ],
    "Work on hosts": [
        Entry("hosts", "views.hosts", "List the hosts, with their tasks and free room."),
        Entry("drain", "hosts.drains", "Move every task off hosts, replacements first."),
        Entry("schedule", "hosts.drains", "Mark hosts as due for maintenance."),
        Entry("undrain", "hosts.drains", "Put hosts back in service."),
        Entry("maintain", "hosts.runs", "Take hosts in turn: drain, work, put back."),
        Entry("maintenance", "hosts.runs", "List such runs, or steer one."),
        Entry("spot", "hosts.spot", "Move cloud groups between on-demand and spot."),
        Entry("offers", "views.hosts", "List the offers in hand."),
        Entry("reservations", "hosts.reservations", "List volumes' reservations, or give one up."),
    ],
    "Work the gate": [
        Entry("freeze", "admin.gate", "Stop all voluntary removals, or one app's."),
        Entry("unfreeze", "admin.gate", "Let removals go on."),
        Entry("permits", "admin.gate", "List permits and waiting kills, or release some."),
        Entry("budgets", "admin.gate", "List the budgets that apps share, or delete one."),
    ],
    "Run a deployment": [
        Entry("serve", "running", "Run one service."),
        Entry("replicas", "admin.access", "Show each service's replicas, and which leads."),
        Entry("tokens", "admin.access", "List the named tokens, issue one, or revoke one."),
        Entry("token", "running", "Print the admin's token."),
        Entry("protoset", "running", "Print the path of the API's descriptor set."),
        Entry("backup", "admin.backups", "Copy every service's state to a file."),
        Entry("restore", "admin.backups", "Put the state in a backup in place."),
        Entry("load", "admin.load", "Measure a running deployment."),
    ],
}
ENTRIES = {entry.name: entry for entries in JOBS.values() for entry in entries}


class Catalog(HasSharedOptions, click.Group):
    """The `changeover` command itself, which lists and completes the others without importing."""

    shared_options = (*CONNECTION, VERBOSE)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(ENTRIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in ENTRIES:
            return None
        module = importlib.import_module(f"changeover.cli.{ENTRIES[cmd_name].module}")
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        try:
            return super().resolve_command(ctx, args)
        except click.NoSuchCommand as error:  # click suggests only commands that are imported.
            raise click.NoSuchCommand(error.command_name, possibilities=ENTRIES, ctx=ctx) from None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, ENTRIES))
        for job, entries in JOBS.items():
            with formatter.section(job):
                formatter.write_dl([(each.name.ljust(width), each.summary) for each in entries])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        entries = [each for each in ENTRIES.values() if each.name.startswith(incomplete)]
        options = click.Command.shell_complete(self, ctx, incomplete)
        return [*(CompletionItem(each.name, help=each.summary) for each in entries), *options]
