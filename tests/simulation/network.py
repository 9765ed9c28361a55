"""Services in one process, with calls that can be lost, late or cut off by a crash."""

import asyncio
import contextlib

from changeover.runtime.errors import Code, ServiceError
from changeover.runtime.storage.store import StorageError

LATENCY = 0.0005

LOSE_REQUEST, LOSE_REPLY, DELIVER_LATE = "lose the request", "lose the reply", "deliver it late"
DELIVER_TWICE = "deliver it now, and again late"


class MemoryDatabase:
    def __init__(self):
        self.rows = {}
        self.is_full = False

    def read(self, kind):
        return {key: body for (its_kind, key), body in self.rows.items() if its_kind == kind}

    async def write(self, changes):
        await asyncio.sleep(LATENCY)
        if self.is_full:
            raise StorageError("the disk is full")
        for key, body in changes.items():
            if body is None:
                self.rows.pop(key, None)
            else:
                self.rows[key] = body


class Network:
    def __init__(self):
        self.dispatchers = {}
        self.fault = lambda method: None  # What to do to a call of this name.
        self.lateness = 3
        self.calls = []
        self.bugs = []
        self._in_flight = {}

    def connect(self, service):
        return Transport(self, service)

    async def cut_off(self, service):
        self.dispatchers.pop(service, None)
        await self.reset(service)

    async def reset(self, service):
        """End every call and stream that it is serving."""
        tasks = list(self._in_flight.pop(service, ()))
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def serve(self, service, work):
        """Run `work` as part of the service, so that it dies with it."""

        async def run():
            try:
                return await work(self.dispatchers[service])
            except ServiceError as error:
                if error.code == Code.INTERNAL:
                    self.bugs.append(error)
                return error

        if service not in self.dispatchers:
            raise unavailable(service)
        task = asyncio.create_task(run())
        running = self._in_flight.setdefault(service, {})
        running[task] = None
        task.add_done_callback(running.pop)
        return task

    def deliver_late(self, service, work):
        def deliver():
            with contextlib.suppress(ServiceError):
                self.serve(service, work)

        asyncio.get_running_loop().call_later(self.lateness, deliver)


class Transport:
    def __init__(self, network, service):
        self._network = network
        self._service = service

    async def call(self, path, request, metadata, timeout):
        network, method = self._network, path.rpartition("/")[2]
        network.calls.append(method)
        fault = network.fault(method)
        await asyncio.sleep(LATENCY)

        def work(dispatcher):
            return dispatcher.call(path, request, metadata)

        if fault in (DELIVER_LATE, DELIVER_TWICE):
            network.deliver_late(self._service, work)
        if fault in (LOSE_REQUEST, DELIVER_LATE):
            raise unavailable(self._service)
        task = network.serve(self._service, work)
        await asyncio.wait([task], timeout=timeout)
        if not task.done():
            task.cancel()
            raise ServiceError(Code.DEADLINE_EXCEEDED, f"{self._service} did not answer in time")
        await asyncio.sleep(LATENCY)
        if task.cancelled() or fault == LOSE_REPLY:
            raise unavailable(self._service)
        if isinstance(task.result(), ServiceError):
            raise task.result()
        return task.result()

    async def stream(self, path, request, metadata):
        await asyncio.sleep(LATENCY)
        messages = asyncio.Queue()

        async def pump(dispatcher):
            async with contextlib.aclosing(dispatcher.stream(path, request, metadata)) as stream:
                async for message in stream:
                    await asyncio.sleep(LATENCY)
                    messages.put_nowait(message)

        task = self._network.serve(self._service, pump)
        task.add_done_callback(lambda _: messages.put_nowait(None))
        try:
            while (message := await messages.get()) is not None:
                yield message
            raise unavailable(self._service) if task.cancelled() else task.result()
        finally:
            task.cancel()


def unavailable(service):
    return ServiceError(Code.UNAVAILABLE, f"cannot reach the {service} service")
