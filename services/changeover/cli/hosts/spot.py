"""`changeover spot`: cloud groups, prices and savings."""

from typing import Any

import click

from changeover import api
from changeover.cli.options import Group, RemoteCommand, connect, json_option
from changeover.cli.output import one_line, say, say_json, say_table
from changeover.client import NotDoneError
from changeover.specs.markets import market_name
from changeover.specs.text import counted, word
from changeover.specs.units import format_time, nanos

_HOURS_IN_A_MONTH = 730

_groups = click.argument("groups", metavar="GROUP...", nargs=-1, required=True)


@click.group(cls=Group, invoke_without_command=True)
@json_option
def spot(as_json: bool) -> None:
    """Move auto scaling groups between on-demand and spot. Alone, it shows their status."""
    context = click.get_current_context()
    if not context.invoked_subcommand:
        context.invoke(status, group=None, as_json=as_json)


@spot.command(cls=RemoteCommand)
@click.argument("group", required=False)
@json_option
def status(group: str | None, as_json: bool) -> None:
    """Show each group's market, advice and swaps. Exits with 1 if anything is failing."""
    overview = connect().capacity.GetSpotSettings(api.GetSpotSettingsRequest())
    groups = _list_groups(group)
    errors = [*overview.errors, *(f"group {g.name}: {g.error}" for g in groups if g.error)]
    if as_json:
        say_json({"settings": overview.settings, "groups": groups, "errors": errors})
    else:
        _say_settings(overview.settings)
        seen = [each for each in groups if each.HasField("look_time")]
        if seen:
            say()
            headings = ("group", "launches", "advice", "spot", "on-demand", "ready", "state")
            say_table(headings, map(_group_row, seen), "")
        for each in seen:
            _say_details(each)
    if errors:
        raise NotDoneError("\n".join(map(one_line, errors)))


@spot.command(cls=RemoteCommand)
@click.argument("group", required=False)
@json_option
def instances(group: str | None, as_json: bool) -> None:
    """List instances, with their hosts, prices and savings."""
    client, request = connect(), api.ListCloudInstancesRequest(group=group or "")
    found = [
        i for p in client.pages(client.capacity.ListCloudInstances, request) for i in p.instances
    ]
    if as_json:
        say_json(found)
        return
    say_table(
        ("instance", "group", "host", "ready", "type", "zone", "market", "$/hour", "saves $/hour"),
        (
            (
                *(i.id, i.group, i.host, "yes" if i.ready else "no", i.instance_type, i.zone),
                market_name(i.market) if i.market else "",
                _dollars(i.cost.price, i.HasField("cost")),
                _dollars(i.cost.saving, i.HasField("cost")),
            )
            for i in sorted(found, key=lambda i: (i.group, nanos(i.launch_time)))
        ),
        "no instances",
    )


@spot.command(cls=RemoteCommand)
@click.argument("instance")
@json_option
def history(instance: str, as_json: bool) -> None:
    """Show what an instance has cost, for each of the last 24 hours."""
    found = connect().capacity.GetCloudInstance(api.GetCloudInstanceRequest(id=instance)).instance
    if as_json:
        say_json(found)
        return
    rows = (
        (format_time(nanos(s.time)), _dollars(s.price, s.HasField("price"))) for s in found.samples
    )
    say_table(("time", "$/hour"), rows, "no samples yet")


@spot.command(cls=RemoteCommand)
@json_option
def prices(as_json: bool) -> None:
    """List the current prices of the groups' instance types."""
    client = connect()
    pages = client.pages(client.capacity.ListInstancePrices, api.ListInstancePricesRequest())
    found = [price for page in pages for price in page.prices]
    if as_json:
        say_json(found)
        return
    say_table(
        ("type", "zone", "on-demand $/hour", "spot $/hour", "share"),
        (
            (
                price.instance_type,
                zone,
                _dollars(price.on_demand, price.HasField("on_demand")),
                _dollars(quote, bool(zone)),
                f"{quote / price.on_demand:.0%}" if zone and price.on_demand else "",
            )
            for price in found
            for zone, quote in sorted(price.spot.items()) or [("", 0.0)]
        ),
        "no prices",
    )


@spot.command(cls=RemoteCommand)
@click.argument("group", required=False)
@json_option
def savings(group: str | None, as_json: bool) -> None:
    """Show each group's cost now, against its cost on demand."""
    rows = [
        (g.name, g.cost, g.unpriced_instances) for g in _list_groups(group) if g.HasField("cost")
    ]
    if as_json:
        say_json([{"group": name, "cost": cost, "unpriced_instances": n} for name, cost, n in rows])
        return
    if len(rows) > 1:
        total = api.Cost(
            price=sum(cost.price for _, cost, _ in rows),
            on_demand_price=sum(cost.on_demand_price for _, cost, _ in rows),
            saving=sum(cost.saving for _, cost, _ in rows),
        )
        rows.append(("(all)", total, sum(unpriced for *_, unpriced in rows)))
    say_table(
        ("group", "$/hour", "on demand", "saves", "share", "saves $/month", "unpriced"),
        (
            (
                name,
                *map(_dollars, (cost.price, cost.on_demand_price, cost.saving)),
                f"{cost.saving / cost.on_demand_price:.0%}" if cost.on_demand_price else "",
                f"{cost.saving * _HOURS_IN_A_MONTH:,.2f}",
                counted(unpriced, "instance") if unpriced else "",
            )
            for name, cost, unpriced in rows
        ),
        "no groups",
    )


@spot.command(cls=RemoteCommand)
@json_option
def on(as_json: bool) -> None:
    """Use spot wherever it is advised."""
    _update(as_json, enabled=True)


@spot.command(cls=RemoteCommand)
@json_option
def off(as_json: bool) -> None:
    """Return every group to on-demand, one host at a time."""
    _update(as_json, enabled=False)


@spot.command("dry-run", cls=RemoteCommand)
@click.argument("setting", type=click.Choice(["on", "off"]))
@json_option
def dry_run(setting: str, as_json: bool) -> None:
    """While on, say what would be done, and change nothing."""
    _update(as_json, dry_run=setting == "on")


@spot.command(cls=RemoteCommand)
@_groups
@json_option
def add(groups: tuple[str, ...], as_json: bool) -> None:
    """Manage more groups."""
    _update(as_json, add_groups=groups)


@spot.command(cls=RemoteCommand)
@_groups
@json_option
def remove(groups: tuple[str, ...], as_json: bool) -> None:
    """Stop managing groups. They keep their market, and get their own sizes back."""
    _update(as_json, remove_groups=groups)


def _update(as_json: bool, **changes: Any) -> None:
    request = api.UpdateSpotSettingsRequest(**changes)
    (say_json if as_json else _say_settings)(
        connect().capacity.UpdateSpotSettings(request).settings
    )


def _list_groups(name: str | None) -> list[api.ScalingGroup]:
    client = connect()
    if name is not None:
        return [client.capacity.GetScalingGroup(api.GetScalingGroupRequest(name=name)).group]
    pages = client.pages(client.capacity.ListScalingGroups, api.ListScalingGroupsRequest())
    return [group for page in pages for group in page.groups]


def _say_settings(settings: api.SpotSettings) -> None:
    mode = f"spot is {'on' if settings.enabled else 'off'}{', as a dry run' * settings.dry_run}"
    if settings.groups:
        say(one_line(f"{mode}; managing {', '.join(settings.groups)} in {settings.region}"))
    elif settings.region:
        say(f"{mode}; no group is managed: see `changeover spot add`")
    else:
        say(f"{mode}; no group is managed: the config file has no capacity.region")


def _group_row(group: api.ScalingGroup) -> tuple[object, ...]:
    state = "settled" if group.settled else "swapping" if group.swaps else "waiting"
    return (
        group.name,
        market_name(group.market),
        market_name(group.advice),
        group.spot_instances,
        group.on_demand_instances,
        f"{group.ready_instances}/{group.desired_size}",
        "failing" if group.error else state,
    )


def _say_details(group: api.ScalingGroup) -> None:
    say(f"\n{one_line(group.name)}: {one_line(group.advice_reason)}")
    for swap in group.swaps:
        state, since = word(api.Swap.State, swap.state), format_time(nanos(swap.state_time))
        reason = word(api.Swap.Reason, swap.reason)
        say(one_line(f"  {swap.instance_id}: {state} since {since} ({reason})"))
    for note in group.notes:
        say(f"  {one_line(note)}")
    if group.error:
        say(f"  last seen at {format_time(nanos(group.look_time))}")


def _dollars(amount: float, is_known: bool = True) -> str:
    return f"{amount:.4f}" if is_known else ""
