"""An HTTP app that drops whatever is in flight when it is signalled.

GET /hold is answered only once the file $RELEASE exists; GET /slow takes half a second, and
GET /slower one and a half. GET /task gives the task's id, and any other path $BUILD.
With $CERTIFICATE, a file that has its key too, it speaks TLS.
"""

import os
import ssl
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
server = ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler)
if "CERTIFICATE" in os.environ:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(os.environ["CERTIFICATE"])
    server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
server.serve_forever()
