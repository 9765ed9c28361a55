"""The limit on the lists in any request. Millions of tiny entries fit in one message."""

from functools import cache
from typing import Any

from google.protobuf.message import Message

from changeover.specs.validation import invalid

# Where a page, or a part of a stream, is cut. Most clients refuse a message of over 4 MiB.
MAX_PART_BYTES = 2**20
MAX_ENTRIES = 1_000_000


def check_list_sizes(message: Message, byte_size: int, prefix: str = "") -> None:
    if byte_size <= MAX_ENTRIES:  # An entry takes at least a byte.
        return
    for field, value in message.ListFields():
        path = prefix + field.name
        if field.is_repeated and len(value) > MAX_ENTRIES:
            raise invalid(path, f"must have at most {MAX_ENTRIES:,} entries; send it in parts")
        if field.message_type and _can_hold_a_list(field.message_type):
            is_map = field.message_type.GetOptions().map_entry
            for child in value.values() if is_map else value if field.is_repeated else [value]:
                check_list_sizes(child, child.ByteSize(), f"{path}.")


@cache
def _can_hold_a_list(descriptor: Any) -> bool:
    """A type can contain itself only through a list, as a Struct does."""
    return any(field.is_repeated for field in descriptor.fields) or any(
        _can_hold_a_list(field.message_type) for field in descriptor.fields if field.message_type
    )
