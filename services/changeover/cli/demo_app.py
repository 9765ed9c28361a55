"""The HTTP service that the demo deploys. It notes in $JOURNAL when it starts and stops.

With $BROKEN set, it fails every request but its health check.
"""

import os
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        body = os.environ["GREETING"].encode()
        is_broken = "BROKEN" in os.environ and self.path != "/health"
        self.send_response(500 if is_broken else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: object) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    daemon_threads = False  # So that closing waits for the requests in flight.


def note(event: str) -> None:
    line = f"{time.time_ns()} {event} {os.environ['CHANGEOVER_TASK_ID']}"
    with Path(os.environ["JOURNAL"]).open("a") as journal:
        journal.write(f"{line}\n")
    print(line, flush=True)


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    with Server(("127.0.0.1", int(os.environ["PORT"])), Handler) as server:
        note("serving")
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        signal.sigwait({signal.SIGTERM})
        note("stopping")
        server.shutdown()


if __name__ == "__main__":
    main()
