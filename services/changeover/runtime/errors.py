"""The one error that crosses a call, and its form on the wire."""

import re
from collections.abc import Callable, Iterable, Sequence

import grpc
from google.protobuf.any_pb2 import Any
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from changeover.specs.text import suggestion
from changeover.specs.validation import Violation

Code = grpc.StatusCode

NOT_LEADER = "NOT_LEADER"

_DETAILS_KEY = "grpc-status-details-bin"
# Details travel in the trailers, which most clients cap at 8 KiB.
_LONGEST_MESSAGE = 600
_LONGEST_VIOLATION = 200
_MOST_VIOLATIONS = 8


class ServiceError(Exception):
    """A failed call. `reason` is for programs, and is in reasons.py; `message` is for people."""

    def __init__(
        self,
        code: Code,
        message: str,
        reason: str = "",
        violations: Sequence[Violation] = (),
        leader: str = "",
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.reason = reason or code.name
        self.violations = violations
        self.leader = leader  # The address to call instead, if a standby knows it.

    @property
    def is_transient(self) -> bool:
        """The call may or may not have taken effect, and repeating it may succeed."""
        return self.code in (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED, Code.CANCELLED)

    @property
    def is_misdirected(self) -> bool:
        """The replica that was called is a standby, or out of reach. Another may answer."""
        return self.reason in (NOT_LEADER, Code.UNAVAILABLE.name)

    def to_status(self) -> grpc.Status:
        facts = {"leader": self.leader} if self.leader else {}
        details: list[Message] = [
            error_details_pb2.ErrorInfo(reason=self.reason, domain="changeover", metadata=facts)
        ]
        if self.violations:
            violations = [
                error_details_pb2.BadRequest.FieldViolation(
                    field=_shortened(field, _LONGEST_VIOLATION),
                    description=_shortened(description, _LONGEST_VIOLATION),
                )
                for field, description in self.violations[:_MOST_VIOLATIONS]
            ]
            details.append(error_details_pb2.BadRequest(field_violations=violations))
        status = status_pb2.Status(
            code=self.code.value[0],
            message=_shortened(self.message, _LONGEST_MESSAGE),
            details=[_packed(detail) for detail in details],
        )
        return rpc_status.to_status(status)

    @classmethod
    def from_status(
        cls,
        code: Code,
        message: str,
        trailers: Iterable[tuple[str, str | bytes]] | None,
        source: str,
    ) -> "ServiceError":
        info, bad_request = error_details_pb2.ErrorInfo(), error_details_pb2.BadRequest()
        for key, value in trailers or ():
            if key == _DETAILS_KEY:
                for detail in status_pb2.Status.FromString(value).details:
                    if not detail.Unpack(info):
                        detail.Unpack(bad_request)
        violations = [Violation(v.field, v.description) for v in bad_request.field_violations]
        if not info.reason:  # It came from gRPC itself, whose wording is not for people.
            if code == Code.UNAVAILABLE:
                is_tls = re.search("ssl|tls|certificate|peer name", message, re.IGNORECASE)
                message = f"cannot reach {source}" + (
                    ": the TLS handshake failed" if is_tls else ""
                )
            elif code == Code.DEADLINE_EXCEEDED:
                message = f"{source} did not answer in time"
            else:
                message = f"{source}: {message}"
        return cls(code, message, info.reason, violations, info.metadata.get("leader", ""))


def not_found(kind: str, name: str, known: Iterable[str] = ()) -> ServiceError:
    return ServiceError(Code.NOT_FOUND, f"there is no {kind} {name!r}{suggestion(name, known)}")


def refused(reason: str, message: str) -> ServiceError:
    return ServiceError(Code.FAILED_PRECONDITION, message, reason)


def require_leading(leads: Callable[[], bool]) -> None:
    """For a leader that wakes from a freeze: in the moment before its loops stop, none may act."""
    if not leads():
        raise ServiceError(Code.UNAVAILABLE, "this replica no longer leads", NOT_LEADER)


def _packed(message: Message) -> Any:
    packed = Any()
    packed.Pack(message)
    return packed


def _shortened(text: str, longest: int) -> str:
    data = text.encode(errors="replace")
    return data[:longest].decode(errors="ignore") + ("..." if len(data) > longest else "")
