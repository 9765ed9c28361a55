"""Kubernetes' node selectors, by which a volume says where it can be mounted."""

from collections.abc import Callable, Iterable, Sequence
from itertools import product

from google.protobuf.struct_pb2 import Struct

from changeover import api
from changeover.specs.pods import Json, plain


def all_of(selectors: Sequence[Json]) -> Json:
    """The selector that a node meets by meeting each of these. An empty one is met by any."""
    choices = [selector["nodeSelectorTerms"] for selector in selectors if selector]
    terms = []
    for chosen in product(*choices):
        keys = sorted({key for term in chosen for key in term})
        terms.append({key: [r for term in chosen for r in term.get(key, ())] for key in keys})
    return {"nodeSelectorTerms": terms} if choices else {}


def is_selected(host: api.Host, selector: Json) -> bool:
    return not selector or any(_meets(host, term) for term in selector["nodeSelectorTerms"])


def unselected(hosts: Iterable[api.Host], affinity: Struct) -> list[str]:
    selector = plain(affinity)
    return [host.name for host in hosts if not is_selected(host, selector)]


def has_another_host(
    home: api.Host | None,
    reservation_id: str,
    hosts: Iterable[api.Host],
    is_draining: Callable[[str], bool],
) -> bool:
    """Whether the reservation's volumes could be mounted on some other host that is open."""
    if home is None or reservation_id not in home.volume_affinities:
        return False
    selector = plain(home.volume_affinities[reservation_id])
    return any(
        host.cluster == home.cluster
        and host.name != home.name
        and not (host.unreachable or host.cordoned or is_draining(host.name))
        and is_selected(host, selector)
        for host in hosts
    )


def _meets(host: api.Host, term: Json) -> bool:
    labels, fields = term.get("matchExpressions", ()), term.get("matchFields", ())
    return (
        bool(labels or fields)
        and all(_holds(each, host.attributes.get(each["key"])) for each in labels)
        and all(_holds(each, host.name) for each in fields)  # The name is the only field.
    )


def _holds(requirement: Json, value: str | None) -> bool:
    values = requirement.get("values", ())
    match requirement["operator"]:
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case "Gt" | "Lt" as operator if value and value.isdecimal() and values[0].isdecimal():
            return int(value) > int(values[0]) if operator == "Gt" else int(value) < int(values[0])
    return False
