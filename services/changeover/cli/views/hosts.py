"""Commands that show hosts and their offers."""

import click

from changeover import api
from changeover.cli.options import RemoteCommand, connect, json_option
from changeover.cli.output import natural, say_json, say_table
from changeover.cli.views.overview import all_drains
from changeover.client import Client
from changeover.specs.resources import Room
from changeover.specs.text import word
from changeover.specs.units import format_time, nanos


@click.command(cls=RemoteCommand)
@json_option
def hosts(as_json: bool) -> None:
    """List the hosts, with their tasks and free room."""
    client = connect()
    pages = client.pages(client.cluster.ListHosts, api.ListHostsRequest())
    found = sorted((u for page in pages for u in page.hosts), key=lambda u: natural(u.host.name))
    if as_json:
        say_json(found)
        return
    queued = _queued_hosts(client)
    say_table(
        ("host", "cluster", "state", "tasks", *_ROOM_HEADINGS, "attributes"),
        (
            (
                usage.host.name,
                usage.host.cluster,
                _host_state(usage.host, queued),
                usage.tasks,
                *_room(usage.free),
                " ".join(f"{key}={value}" for key, value in sorted(usage.host.attributes.items())),
            )
            for usage in found
        ),
        if_empty="no hosts",
    )


@click.command(cls=RemoteCommand)
@click.option("--cluster", help="Only this cluster's.")
@json_option
def offers(cluster: str | None, as_json: bool) -> None:
    """List the offers in hand, the preferred first."""
    client = connect()
    every = (each.name for each in client.cluster.ListClusters(api.ListClustersRequest()).clusters)
    found = [
        held
        for name in ([cluster] if cluster else every)
        for page in client.pages(client.offers.ListOffers, api.ListOffersRequest(cluster=name))
        for held in page.offers
    ]
    if as_json:
        say_json(found)
        return
    queued = _queued_hosts(client)
    say_table(
        ("offer", "host", "cluster", "state", *_ROOM_HEADINGS, "held until"),
        (
            (
                held.offer.id,
                held.offer.host,
                held.offer.cluster,
                _host_state(held.host, queued),
                *_room(held.offer.free),
                format_time(nanos(held.expire_time)) if held.HasField("expire_time") else "",
            )
            for held in found
        ),
        if_empty="no offers",
    )


_ROOM_HEADINGS = ("free cpus", "memory", "disk", "ports")


def _room(free: api.Capacity) -> tuple[str, str, str, int]:
    ports = sum(last - first + 1 for first, last in Room.of(free).ports)
    memory, disk = (f"{size / 2**30:.1f}GiB" for size in (free.memory_bytes, free.disk_bytes))
    return f"{free.cpus:g}", memory, disk, ports


def _queued_hosts(client: Client) -> set[str]:
    """To the cluster they are scheduled. Only the bounce service knows that they await a turn."""
    drains = all_drains(client) if client.health("bounce") == "serving" else []
    return {drain.host for drain in drains if drain.state == api.Drain.STATE_QUEUED}


def _host_state(host: api.Host, queued: set[str]) -> str:
    mode = host.maintenance.mode
    usual = "cordoned" if host.cordoned else "tainted" if host.taints else "in service"
    state = word(api.Maintenance.Mode, mode) if mode else usual
    if host.name in queued:
        state = "queued"
    return f"{state}, unreachable" if host.unreachable else state
