"""Pages of a listing. A token is the last key seen, so items that come and go shift nothing."""

import base64
import heapq
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Protocol, TypeVar

from changeover.specs.predicates import M
from changeover.specs.request_limits import MAX_PART_BYTES
from changeover.specs.validation import invalid

DEFAULT_PAGE_SIZE = 500
MAX_PAGE_SIZE = 5000


class PageRequest(Protocol):
    page_size: int
    page_token: str


class PageResponse(Protocol):
    next_page_token: str


Request = TypeVar("Request", bound=PageRequest)
Response = TypeVar("Response", bound=PageResponse)


def page(
    keys: Iterable[str], request: PageRequest, describe: Callable[[str], M]
) -> tuple[list[M], str]:
    """The requested page, in the order of the keys, and the next page's token."""
    after, size = bounds_of(request)
    items: list[M] = []
    size_bytes = 0
    for key in heapq.nsmallest(size + 1, (key for key in keys if key > after)):
        item = describe(key)
        size_bytes += item.ByteSize()
        if len(items) == size or (items and size_bytes > MAX_PART_BYTES):
            return items, base64.b64encode(after.encode()).decode()
        items.append(item)
        after = key
    return items, ""


def bounds_of(request: PageRequest) -> tuple[str, int]:
    """The key that the page comes after, and the most items that it may have."""
    if request.page_size < 0:
        raise invalid("page_size", "must not be negative")
    try:
        after = base64.b64decode(request.page_token, validate=True).decode()
    except ValueError:
        raise invalid("page_token", "is not a token from an earlier page") from None
    return after, min(request.page_size or DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE)


def numbered(number: int) -> str:
    """A key that sorts as its number does."""
    return f"{number:020}"


async def every_page(
    call: Callable[[Request], Awaitable[Response]], request: Request
) -> AsyncIterator[Response]:
    request.page_size = MAX_PAGE_SIZE
    while True:
        response = await call(request)
        yield response
        if not response.next_page_token:
            return
        request.page_token = response.next_page_token
