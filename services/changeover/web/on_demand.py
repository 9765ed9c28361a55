"""Serves the page inside `changeover up`, from the first visit on."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Iterator, Mapping

from changeover.runtime.config.tls import Tls
from changeover.web.listener import Listener


@contextlib.contextmanager
def serving(listener: Listener, addresses: Mapping[str, str], tls: Tls | None) -> Iterator[None]:
    """In a thread, for as long as the block lasts. Until someone comes, it has cost nothing."""
    ours, theirs = socket.socketpair()

    async def serve_once_visited() -> None:
        await _readable(listener.socket)
        from changeover.web.server import serve  # Slow to import.

        await serve(listener, addresses, tls)

    async def until_told() -> None:
        async with asyncio.TaskGroup() as group:
            server = group.create_task(serve_once_visited())
            await _readable(theirs)
            server.cancel()

    thread = threading.Thread(target=lambda: asyncio.run(until_told()), name="web", daemon=True)
    thread.start()
    with listener.socket, theirs:
        try:
            yield
        finally:
            ours.close()
            thread.join()


async def _readable(watched: socket.socket) -> None:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(watched, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(watched)
