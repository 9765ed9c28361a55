"""What a replica, or a backup, asks of a database. Every failure is a StorageError."""

from collections.abc import Sequence
from typing import Protocol

from changeover.runtime.storage.store import Database

Row = tuple[str, str, bytes]  # Kind, name and body.


class Lease(Database, Protocol):
    """The sole right to write a service's records. Once lost, it never comes back."""

    def is_held(self) -> bool:
        """Cheap enough to ask on every call."""

    async def lost(self) -> str:
        """Wait until it is, and say why."""

    def close(self) -> None:
        """Give it up."""


class Backend(Protocol):
    """One service's database."""

    # Whether a claim that fails is worth repeating, as a standby does.
    elects: bool
    # The holder's address, as of the last claim that found one.
    leader: str

    def claim(self, address: str) -> Lease | None:
        """None while another process holds it. It blocks, and brings the schema up to date."""

    def snapshot(self) -> Sequence[Row]:
        """The records at one moment, whoever is writing them."""

    def close(self) -> None: ...
