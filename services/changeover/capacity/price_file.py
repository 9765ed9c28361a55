"""The price file: for accounts with no Pricing API, or with prices of their own."""

import re

from changeover.internal.v1.capacity_pb2 import PriceFile
from changeover.runtime.config.capacity import HIGHEST_PRICE
from changeover.specs.validation import Problems
from changeover.yamlfiles.binding import Binding
from changeover.yamlfiles.documents import Location, file_error, read_documents

_LOWEST_PRICE = 0.00001


def read_price_file(file: str) -> PriceFile:
    """Raises FileError."""
    documents = read_documents(file)
    if len(documents) != 1:
        raise file_error(Location(file), "must hold one document, with the key `prices`")
    found, problems = PriceFile(), Problems()
    binding = Binding(documents[0], {})
    binding.read_into(found)
    for name, entry in sorted(found.prices.items()):
        here = problems.under(f"prices[{name}]")
        is_type = re.fullmatch(r"[a-z0-9-]+\.[a-z0-9-]+", name)
        here.require(is_type, "", "is not an instance type, such as m5.large")
        if entry.HasField("on_demand"):
            here.between("on_demand", entry.on_demand, _LOWEST_PRICE, HIGHEST_PRICE)
        for zone, price in sorted(entry.spot.items()):
            is_zone = re.fullmatch(r"[a-z]+(-[a-z]+)+-[0-9]+[a-z0-9-]+", zone)
            here.require(is_zone, f"spot[{zone}]", "is not a zone's name, such as us-east-1a")
            here.between(f"spot[{zone}]", price, _LOWEST_PRICE, HIGHEST_PRICE)
    binding.raise_for(problems.found)
    return found
