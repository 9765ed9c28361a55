"""EventBridge's spot events, as they arrive in a queue. Pure."""

import json
import re
from datetime import datetime
from typing import Any, NamedTuple

from changeover.specs.units import SECOND

_IS_INTERRUPTION = {
    "EC2 Spot Instance Interruption Warning": True,
    "EC2 Instance Rebalance Recommendation": False,
}


class Notice(NamedTuple):
    """AWS's warning about one spot instance."""

    instance_id: str
    is_interruption: bool  # Otherwise it is a hint.
    time: int


def read_notice(body: str) -> Notice | None:
    """None for an event of another kind. Raises ValueError if it is malformed."""
    event = _mapping(body)
    if event.get("Type") == "Notification":  # It came by way of an SNS topic.
        event = _mapping(event.get("Message"))
    is_interruption = _IS_INTERRUPTION.get(str(event.get("detail-type")))
    if is_interruption is None or event.get("source") != "aws.ec2":
        return None
    detail = event.get("detail")
    instance_id = str(detail.get("instance-id")) if isinstance(detail, dict) else ""
    if not re.fullmatch(r"i-[0-9a-z]{1,32}", instance_id):
        raise ValueError("it names no instance")
    moment = datetime.fromisoformat(str(event.get("time")))
    if moment.tzinfo is None:
        raise ValueError("its time has no zone")
    return Notice(instance_id, is_interruption, int(moment.timestamp()) * SECOND)


def _mapping(text: object) -> dict[str, Any]:
    try:
        value = json.loads(str(text))
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    return value
