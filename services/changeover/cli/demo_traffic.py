"""The demo's callers, and a judge of canaries that goes by what they saw."""

import contextlib
import http.client
import json
import random
import threading
from collections import Counter
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer

from changeover import api
from changeover.client import Client, NotDoneError, ServiceError

_CALLERS = 3
_ENOUGH_TO_JUDGE = 5


class Traffic:
    """Callers that pick among the published endpoints, and never retry."""

    def __init__(self, client: Client) -> None:
        self.answers = Counter[str | None]()  # By version. None is for no answer.
        self.errors = Counter[str | None]()  # Those of them that failed.
        self._answered = threading.Condition()
        self._done = threading.Event()
        self._updates = client.follow(
            client.cluster.WatchEndpoints, api.WatchEndpointsRequest(app="web")
        )
        self._endpoints = next(self._updates).endpoints
        jobs = [self._watch, *[self._call] * _CALLERS]
        self._threads = [threading.Thread(target=job) for job in jobs]

    def __enter__(self) -> "Traffic":
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        for thread in self._threads[1:]:
            thread.join()

    def wait_for_answer(self, version: str, seconds: float) -> None:
        with self._answered:
            if not self._answered.wait_for(lambda: self.answers[version], seconds):
                raise NotDoneError(f"no request was answered by {version}")

    def _watch(self) -> None:
        with contextlib.suppress(ServiceError, ValueError):  # The client is closed at the end.
            for update in self._updates:
                self._endpoints = update.endpoints

    def _call(self) -> None:
        while not self._done.wait(0.01):
            answer, has_failed = None, True
            with contextlib.suppress(OSError, IndexError, http.client.HTTPException):
                target = random.choice(self._endpoints)
                connection = http.client.HTTPConnection(target.address, target.ports[0], timeout=10)
                with contextlib.closing(connection):
                    connection.request("GET", "/")
                    response = connection.getresponse()
                    answer, has_failed = response.read().decode(), response.status != 200
            with self._answered:
                self.answers[answer] += 1
                self.errors[answer] += has_failed
                self._answered.notify_all()


@contextlib.contextmanager
def judging(traffic: Traffic, canary: str, stable: str) -> Iterator[str]:
    """Yields the URL for a canary's `http` check."""

    class Judge(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"]))
            verdict = "wait"
            if traffic.answers[canary] >= _ENOUGH_TO_JUDGE:
                verdict = "fail" if traffic.errors[canary] else "pass"
            numbers = (
                f"{version} failed {traffic.errors[version]} of {traffic.answers[version]} requests"
                for version in (canary, stable)
            )
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps({"verdict": verdict, "message": ", and ".join(numbers)}).encode()
            )

        def log_message(self, format: str, *arguments: object) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
