"""Every `reason` that a failed call can have. Each is public, and is never renamed or reused.

`make reference` writes the manual's page from this table, and a test holds the source to it.
"""

from typing import NamedTuple

from changeover.runtime.errors import Code


class Reason(NamedTuple):
    """One reason with one status code: what has happened, and what the caller should do."""

    name: str
    code: Code
    meaning: str
    remedy: str


def _refusal(name: str, meaning: str, remedy: str) -> Reason:
    return Reason(name, Code.FAILED_PRECONDITION, meaning, remedy)


def _plain(code: Code, meaning: str, remedy: str) -> Reason:
    """An error with nothing more particular to say has its code's name as its reason."""
    return Reason(code.name, code, meaning, remedy)


_ANY_CALL = (
    _plain(
        Code.INVALID_ARGUMENT,
        "The request is wrong. A `google.rpc.BadRequest` names the fields.",
        "Correct it. Nothing has changed.",
    ),
    _plain(Code.NOT_FOUND, "Nothing has that name.", "Check the name."),
    _plain(Code.ALREADY_EXISTS, "Something has that name already.", "Pick another."),
    _plain(
        Code.UNAUTHENTICATED,
        "The token is missing, wrong or revoked.",
        "Send `authorization: Bearer TOKEN`.",
    ),
    _plain(Code.PERMISSION_DENIED, "The token may not do this.", "Use one that may."),
    _plain(Code.RESOURCE_EXHAUSTED, "A limit has been reached.", "The message names it."),
    _plain(Code.UNIMPLEMENTED, "The cluster's driver cannot do this.", "Do not repeat it."),
    _plain(Code.FAILED_PRECONDITION, "The engine refused a task's log.", "The message says why."),
    _plain(Code.INTERNAL, "This is a bug in changeover.", "Report it, with the service's log."),
    _refusal(
        "REQUEST_ID_REUSED",
        "A different request has already used this `request_id`.",
        "Give each request its own.",
    ),
    _refusal(
        "STALE_EPOCH",
        "A later epoch of this `changeover-caller` has called.",
        "Stop: your process has been replaced.",
    ),
    Reason(
        "TOO_MANY_CALLS",
        Code.RESOURCE_EXHAUSTED,
        "The token has too many calls open, or the service is short of file descriptors.",
        "Wait, share connections, or raise the service's `ulimit -n`.",
    ),
)

_OUTAGES = (
    _plain(Code.UNAVAILABLE, "The service, or its engine, cannot be reached.", "Repeat the call."),
    _plain(
        Code.DEADLINE_EXCEEDED,
        "No answer came in time. A write may still happen.",
        "Repeat the call.",
    ),
    Reason(
        "NOT_LEADER",
        Code.UNAVAILABLE,
        "This replica is a standby, or has lost its lease.",
        "Call the address in the `ErrorInfo`'s `leader`, or else another replica.",
    ),
    Reason(
        "DEPENDENCY_UNAVAILABLE",
        Code.UNAVAILABLE,
        "This service cannot reach another that the call needs.",
        "Repeat the call, at the same address.",
    ),
    Reason(
        "NO_CLUSTER_VIEW",
        Code.UNAVAILABLE,
        "This service has no current view of the cluster's record.",
        "Repeat the call. If it lasts, check the cluster service.",
    ),
    Reason(
        "NO_TOKEN_LIST",
        Code.UNAVAILABLE,
        "Named tokens cannot be checked while the cluster service is out of reach.",
        "Repeat the call, or use the admin token.",
    ),
    Reason(
        "STORE_UNAVAILABLE",
        Code.UNAVAILABLE,
        "The service cannot write to its store.",
        "Free the disk, and repeat the call.",
    ),
    Reason(
        "LATE_CALL",
        Code.UNAVAILABLE,
        "Its `changeover-call` number has been used, or given up on.",
        "If you still want it done, send it under a new number.",
    ),
    Reason(
        "SLOW_WATCHER",
        Code.ABORTED,
        "The watcher fell too far behind, and was cut off.",
        "Watch again, from a new snapshot.",
    ),
)

_APPS = (
    Reason(
        "STALE_REVISION",
        Code.ABORTED,
        "The app has changed since the revision that you expected.",
        "Read it, and decide again.",
    ),
    _refusal(
        "ROLLED_BACK_VERSION",
        "This version was rolled back.",
        "Fix it, or set `allow_rolled_back`.",
    ),
    _refusal("DELETING", "The app is being deleted.", "Wait until it has gone."),
    Reason(
        "DELETING",
        Code.UNAVAILABLE,
        "The app to undelete has not quite gone yet.",
        "Repeat the call.",
    ),
    _refusal("AMBIGUOUS", "Several deleted apps had this name.", "Give the uid of one."),
    _refusal("NO_ROLLOUT", "The app has no rollout under way.", "See how its last one ended."),
    _refusal("NO_CANARY", "The app has no canary under way.", "See how its rollout stands."),
    _refusal(
        "NO_EARLIER_VERSION",
        "There is no earlier good version to roll back to.",
        "Apply one that works.",
    ),
    _refusal("SAME_VERSION", "The app is at that version already.", "Nothing needs doing."),
    _refusal("TASK_ENDED", "The task to replace has ended.", "Nothing needs doing."),
    _refusal(
        "OTHER_OWNER",
        "The app, the task or the SLA record is another scheduler's.",
        "Pick another name, or ask that scheduler.",
    ),
    _refusal(
        "ONE_OFF_FORGOTTEN",
        "This request has run its command, and the result is no longer kept.",
        "To run it again, use a new `request_id`.",
    ),
)

_MAINTENANCE = (
    _refusal(
        "RUN_EXISTS",
        "A run with this name has ended, or has other settings.",
        "Pick another name.",
    ),
    _refusal("RUN_ENDED", "The run is finished or cancelled.", "Start another."),
    _refusal("HOST_IN_RUN", "The host belongs to another run.", "Finish or cancel that one."),
    _refusal(
        "NOT_HANDED_OVER",
        "The host is not handed over, or not to this runner.",
        "Stop working on it.",
    ),
)

_SCHEDULERS = (
    Reason(
        "STALE_RECORD",
        Code.ABORTED,
        "The app's SLA record is not at the version that you cited.",
        "Read it, and decide again.",
    ),
    Reason("OFFER_GONE", Code.ABORTED, "The offer has been used or has changed.", "List again."),
    _refusal(
        "OFFER_GONE",
        "The offer that holds the reservation has gone.",
        "Repeat the call shortly.",
    ),
    _refusal("DOES_NOT_FIT", "The tasks do not fit on that offer.", "The message says why."),
    _refusal("CLAIMED", "A slot still claims the reservation.", "Release the claim first."),
    _refusal(
        "MALFORMED",
        "The reservation's labels do not prove that it is ours.",
        "If it must go, remove it with the engine's own tools.",
    ),
    _refusal(
        "NOT_ON_OFFER",
        "The reservation is in use, or its host is not on offer.",
        "Repeat the call shortly.",
    ),
    _refusal(
        "RESERVATION_BUSY",
        "The reservation is not idle in the offer.",
        "Repeat the call once its task has ended.",
    ),
    _refusal(
        "ENGINE_REFUSED",
        "The engine would not destroy the reservation.",
        "The message says why.",
    ),
)

_INTEGRATIONS = (
    _refusal("NOT_EXTERNAL", "The cluster's driver is not `external`.", "Check its name."),
    _refusal(
        "NOT_ATTACHED",
        "No integration is attached to the cluster.",
        "Call `AttachEngine`, and keep its stream open.",
    ),
    Reason(
        "DETACHED",
        Code.ABORTED,
        "The cluster service has ended the integration's stream.",
        "Attach again, unless the message says that another has.",
    ),
)

_CAPACITY = (
    _refusal("NO_REGION", "No cloud is configured.", "Set `capacity.region`, and restart."),
    _refusal("CLOUD_FAILED", "AWS refused a call, or did not answer.", "The message says why."),
)

REASONS = {
    "Any call": _ANY_CALL,
    "Outages and slow callers": _OUTAGES,
    "Apps": _APPS,
    "Maintenance runs": _MAINTENANCE,
    "Offers, reservations and SLA records": _SCHEDULERS,
    "Integrations": _INTEGRATIONS,
    "Spot capacity": _CAPACITY,
}
