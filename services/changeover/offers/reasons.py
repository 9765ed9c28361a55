"""Why a task was not placed, in words."""

from collections.abc import Mapping

from google.protobuf.timestamp_pb2 import Timestamp

from changeover import api
from changeover.specs.text import counted
from changeover.specs.validation import Violation

_PHRASES = {
    "banned": "a ban on the offer refused {hosts}",
    "dedicated": "dedication to other work refused {hosts}",
    "maintenance": "maintenance refused {hosts}",
    "cordoned": "a cordon refused {hosts}",
    "taint": "the taint {subject} refused {hosts}",
    "volume": "the reach of its volume refused {hosts}",
    "constraint": "the constraint [{subject}] refused {hosts}",
    "resource": "lack of {subject} refused {hosts}",
}


def no_room(group: api.TaskGroup, tasks: int, vetoes: Mapping[tuple[str, str], int]) -> api.Blocker:
    if not vetoes:
        return not_offered(group.app, f"cluster {group.cluster}")
    blocker = api.Blocker(kind=api.Blocker.KIND_NO_ROOM, app=group.app)
    phrases = []
    for (kind, subject), hosts in vetoes.items():
        blocker.vetoes.add(kind=f"KIND_{kind.upper()}", subject=subject, hosts=hosts)
        phrases.append(_PHRASES[kind].format(subject=subject, hosts=counted(hosts, "host")))
    blocker.message = f"no room for {counted(tasks, 'task')} of {group.app}: {'; '.join(phrases)}"
    return blocker


def over_quota(group: api.TaskGroup, tasks: int, quota: api.Quota) -> api.Blocker:
    message = (
        f"no room for {counted(tasks, 'task')} of {group.app}: the quota {quota.name} has too "
        f"little left of {quota.resource}"
    )
    veto = api.Veto(kind=api.Veto.KIND_QUOTA, subject=quota.name)
    return api.Blocker(kind=api.Blocker.KIND_NO_ROOM, app=group.app, message=message, vetoes=[veto])


def not_offered(app: str, place: str) -> api.Blocker:
    message = f"{app} is waiting for an offer from {place}"
    return api.Blocker(kind=api.Blocker.KIND_NO_OFFER, app=app, message=message)


def room_not_offered(app: str, cluster: api.Cluster) -> api.Blocker:
    blocker = not_offered(app, f"cluster {cluster.name}")
    if cluster.driver == "mesos":
        blocker.message += "; its hosts have room, so if this lasts, check the role's quota"
    return blocker


def better_offers(group: api.TaskGroup, until: Timestamp) -> api.Blocker:
    blocker = not_offered(group.app, f"cluster {group.cluster} that spreads it better")
    blocker.until_time.CopyFrom(until)
    return blocker


def misfit(app: str, violation: Violation) -> api.Blocker:
    message = f"{app} cannot run as it is. {violation}"
    return api.Blocker(kind=api.Blocker.KIND_SETTINGS, app=app, message=message, stuck=True)


def pinned(claim: api.Claim, trouble: str, stuck: bool) -> api.Blocker:
    return api.Blocker(
        kind=api.Blocker.KIND_PINNED,
        app=claim.app,
        stuck=stuck,
        message=(
            f"slot {claim.slot} of {claim.app} has its data on {claim.host}, {trouble}; to start "
            f"it empty instead, run `changeover reservations release {claim.app} {claim.slot}`"
        ),
    )
