"""Speaks to the page's server as the page does, with no browser."""

import http.client
import json
from urllib.parse import urlsplit


class Viewer:
    def __init__(self, url, tls=None):
        self._address, self._tls = urlsplit(url).netloc, tls
        self.headers = {"Origin": url.rstrip("/"), "Content-Type": "application/json"}

    def request(self, method, path, body=None, headers=None):
        """A header that is given as None is left out."""
        if self._tls:
            connection = http.client.HTTPSConnection(self._address, timeout=120, context=self._tls)
        else:
            connection = http.client.HTTPConnection(self._address, timeout=120)
        sent = {**self.headers, "Connection": "close", **(headers or {})}
        connection.request(method, path, body, {k: v for k, v in sent.items() if v is not None})
        return connection.getresponse()

    def post(self, path, fields, headers=None):
        return self.request("POST", f"/api/{path}", json.dumps(fields), headers)

    def sign_in(self, token):
        with self.post("sign-in", {"token": token}) as response:
            assert response.status == 200, response.read()
            self.cookie = response.headers["Set-Cookie"]
            self.headers["Cookie"] = self.cookie.partition(";")[0]
            self.headers["Changeover-Session-Key"] = json.load(response)["key"]
        return self

    def watch(self, *topics):
        """Each line of the stream, until the server ends it."""
        with self.post("watch", {"topics": topics}) as response:
            assert response.status == 200, response.read()
            yield from response

    def first(self, topic):
        return next(news for line in self.watch(topic) for news in json.loads(line)["news"])
