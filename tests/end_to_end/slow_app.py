"""An HTTP app that drops whatever is in flight when it is signalled.

GET /hold is answered only once the file $RELEASE exists; GET /slow takes half a second, and
GET /slower one and a half. GET /task gives the task's id, and any other path $BUILD.
"""

import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

RELEASE, TASK = Path(os.environ["RELEASE"]), os.environ["CHANGEOVER_TASK_ID"]


class Handler(BaseHTTPRequestHandler):
    def handle(self):
        if "EXPECTS_PROXY" not in os.environ or self.rfile.readline().startswith(b"PROXY "):
            super().handle()

    def do_GET(self):
        time.sleep({"/slow": 0.5, "/slower": 1.5}.get(self.path, 0))
        if self.path == "/hold":
            RELEASE.with_name(f"holding.{TASK}").touch()
            while not RELEASE.exists():
                time.sleep(0.02)
        body = TASK if self.path == "/task" else os.environ["BUILD"]
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())


ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
