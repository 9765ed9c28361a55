"""Commands that list volumes' reservations, and give them up."""

import click

from changeover import api
from changeover.cli import completion
from changeover.cli.options import COUNT, Group, RemoteCommand, connect, json_option
from changeover.cli.output import say, say_json, say_table
from changeover.runtime.errors import not_found
from changeover.specs.text import word
from changeover.specs.units import format_size, format_time, nanos


@click.group(cls=Group, invoke_without_command=True)
@json_option
def reservations(as_json: bool) -> None:
    """List reservations and their volumes, release a slot's, or destroy an orphan."""
    if click.get_current_context().invoked_subcommand:
        return
    client = connect()
    pages = client.pages(client.offers.ListReservations, api.ListReservationsRequest())
    found = [status for page in pages for status in page.reservations]
    if as_json:
        say_json(found)
        return
    say_table(
        ("reservation", "host", "owner", "volumes", "verdict", "destroyed from"),
        (
            (
                s.reservation.id,
                s.host,
                f"{s.claim.app} slot {s.claim.slot} ({s.claim.owner})" if s.claim.id else "",
                ", ".join(f"{v.path} {format_size(v.size_bytes)}" for v in s.reservation.volumes),
                word(api.ReservationStatus.Verdict, s.verdict),
                format_time(nanos(s.destroy_time)) if s.HasField("destroy_time") else "",
            )
            for s in found
        ),
        if_empty="no reservations",
    )


@reservations.command("release", cls=RemoteCommand)
@click.argument("app", shell_complete=completion.apps)
@click.argument("slot", type=COUNT)
def release_slot(app: str, slot: int) -> None:
    """Give up one slot's data. Its next task starts empty, on any host."""
    claims = connect().offers.ReleaseClaims(api.ReleaseClaimsRequest(app=app, slot=slot)).claims
    if not claims:
        raise not_found(f"claim by slot {slot} of", app)
    for claim in claims:
        say(f"{claim.id}: released; its data on {claim.host} goes after the grace period")


@reservations.command(cls=RemoteCommand)
@click.argument("reservation")
def destroy(reservation: str) -> None:
    """Destroy an orphaned or released reservation, and its data, now."""
    connect().offers.DestroyReservation(api.DestroyReservationRequest(reservation_id=reservation))
    say(f"{reservation}: destroyed")
