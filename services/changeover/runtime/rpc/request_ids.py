"""Remembers which requests have been carried out, so that a repeat, however late, does nothing."""

import hashlib
import json
from typing import Any

from google.protobuf import json_format

from changeover.internal.v1.state_pb2 import DoneRequest
from changeover.runtime.errors import ServiceError, refused
from changeover.runtime.storage.store import Store
from changeover.specs.validation import Problems

KEPT_REQUEST_IDS = 10_000


class RequestIds:
    """The latest ids. One counts within its `subject`, so it can cover a change to many apps.

    A request is any message with a `request_id`.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        stored = store.load("receipt", DoneRequest)
        self._done = dict(sorted(stored.items(), key=lambda item: item[1].number))
        self._issued = max((done.number for done in stored.values()), default=0)

    def is_repeat(self, subject: str, request: Any) -> bool:
        """Refuses a different request under the same id, which would otherwise be lost unseen."""
        with Problems() as problems:
            problems.text("request_id", request.request_id, 128)
        done = self._done.get(f"{subject}/{request.request_id}")
        if done and done.digest and done.digest != _digest(request):
            raise reused(request.request_id)
        return done is not None

    def keep(self, subject: str, request: Any) -> None:
        """With no await between this and the change, so that both are stored together."""
        if not request.request_id:
            return
        self._issued += 1
        key = f"{subject}/{request.request_id}"
        self._done[key] = DoneRequest(number=self._issued, digest=_digest(request))
        self._store.put("receipt", key, self._done[key])
        if len(self._done) > KEPT_REQUEST_IDS:
            del self._done[oldest := next(iter(self._done))]
            self._store.delete("receipt", oldest)


def reused(request_id: str) -> ServiceError:
    message = f"the request id {request_id!r} was used for a different request; take a new one"
    return refused("REQUEST_ID_REUSED", message)


def _digest(request: Any) -> bytes:
    # JSON, because protobuf's binary form may differ from one release of it to the next.
    text = json.dumps([request.DESCRIPTOR.name, json_format.MessageToDict(request)], sort_keys=True)
    return hashlib.sha256(text.encode()).digest()[:16]
