"""An HTTP service whose health check always passes. One in $FAILS_EVERY other requests fails."""

import itertools
import os
from http.server import BaseHTTPRequestHandler, HTTPServer

numbers = itertools.count(1)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        fails = self.path != "/health" and next(numbers) % int(os.environ["FAILS_EVERY"]) == 0
        body = os.environ["CHANGEOVER_VERSION"].encode()
        self.send_response(500 if fails else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
