"""The stateless form of the floor rule, for schedulers that keep their own tasks."""

from changeover import api
from changeover.specs.policies import complete_policy, cutoff, policy_floor
from changeover.specs.tasks import MAX_INSTANCES
from changeover.specs.units import nanos
from changeover.specs.validation import Problems


def evaluate(request: api.EvaluatePolicyRequest, now: int) -> api.EvaluatePolicyResponse:
    _check(request)
    since = cutoff(request.policy, nanos(request.time) if request.HasField("time") else now)
    live, available = 1, 0
    for peers in request.peers:
        count = peers.count if peers.HasField("count") else 1
        live += count * (peers.state != api.Task.STATE_ENDED)
        if peers.state == api.Task.STATE_RUNNING and peers.HasField("healthy_time"):
            available += count * (nanos(peers.healthy_time) <= since)
    size = request.size if request.HasField("size") else live
    floor, clamped = policy_floor(request.policy, size)

    allowed = request.force or request.preemptible or available >= floor
    reason = f"{available} of {size} would stay available, and the floor is {floor}"
    if request.force or request.preemptible:
        reason = "the removal is forced" if request.force else "the task is preemptible"
    elif size < request.policy.exempt_below:
        reason = f"apps of fewer than {request.policy.exempt_below} instances are exempt"
    elif clamped:
        reason += ", lowered by always_allow_one"
    return api.EvaluatePolicyResponse(
        allowed=allowed, available=available, floor=floor, clamped=clamped, reason=reason
    )


def _check(request: api.EvaluatePolicyRequest) -> None:
    policy = request.policy
    with Problems() as problems:
        complete_policy(policy, None, problems.under("policy"))
        problems.require(
            (policy.HasField("count") or policy.HasField("percentage"))
            and not (policy.HasField("coordinator") or policy.one_at_a_time or policy.windows),
            "policy",
            "must have a count or a percentage, and no other rule",
        )
        problems.between("size", request.size, 0, MAX_INSTANCES)
        problems.time("time", request.time)
        problems.between("peers", sum(peers.count for peers in request.peers), 0, 10**9)
        for index, peers in enumerate(request.peers):
            problems.between(f"peers[{index}].count", peers.count, 0, MAX_INSTANCES)
            problems.enum(f"peers[{index}].state", api.Task.State, peers.state, required=True)
