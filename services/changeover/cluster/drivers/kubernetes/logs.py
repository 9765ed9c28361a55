"""A pod's log. Kubernetes cannot seek in one by bytes, so our offset is a time, in nanoseconds."""

import re
from collections import deque
from datetime import UTC, datetime

from changeover import api
from changeover.cluster.drivers.kubernetes.api_client import ApiClient
from changeover.specs.units import SECOND

_TAIL_LINES = 10_000
_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[-+]\d\d:\d\d) ")


async def read_log(
    server: ApiClient, path: str, container: str, offset: int | None, max_bytes: int
) -> api.ReadLogResponse:
    query: dict[str, str | int] = {"container": container, "timestamps": "true"}
    if offset is None:
        query["tailLines"] = _TAIL_LINES
    else:
        query["sinceTime"] = f"{datetime.fromtimestamp(offset // SECOND, UTC):%Y-%m-%dT%H:%M:%SZ}"
    kept, size, next_offset = deque[bytes](), 0, offset or 0
    async with server.lines(path, **query) as lines:
        async for line in lines:
            stamp = _STAMP.match(line)
            if stamp is None or (time := _time_of(stamp)) < (offset or 0):
                continue
            text = line[stamp.end() :][:max_bytes]
            if offset is not None and size + len(text) > max_bytes:
                break
            kept.append(text)
            size, next_offset = size + len(text), max(next_offset, time + 1)
            while size > max_bytes:
                size -= len(kept.popleft())
    return api.ReadLogResponse(data=b"".join(kept), next_offset=next_offset)


def _time_of(stamp: re.Match[bytes]) -> int:
    whole = datetime.fromisoformat((stamp[1] + stamp[3]).decode())
    return int(whole.timestamp()) * SECOND + int((stamp[2] or b"").ljust(9, b"0"))
