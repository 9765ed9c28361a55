"""What both ends of a connection agree on."""

from collections.abc import Sequence

from changeover.specs.addresses import split_address

SERVICES = ("cluster", "offers", "sla", "bounce", "capacity")  # In port order.
DEFAULT_PORT = 7400

AUTHORIZATION_KEY = "authorization"
ACTOR_KEY = "changeover-actor"
CALLER_KEY = "changeover-caller"
MAX_MESSAGE_BYTES = 64 * 2**20

Metadata = Sequence[tuple[str, str]]


def bearer(token: str) -> tuple[str, str]:
    return AUTHORIZATION_KEY, f"Bearer {token}"


def addresses_from(first: str) -> dict[str, str]:
    """Each service's address, when ports count up from the first's. Commas separate replicas."""
    replicas = [split_address(address.strip()) for address in first.split(",")]
    return {
        name: ",".join(f"{host}:{port + offset}" for host, port in replicas)
        for offset, name in enumerate(SERVICES)
    }
